"""Formats that are the ids back to back, with at most a header."""

import struct
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tokprep.arrays import npy_header
from tokprep.errors import TokprepError, log
from tokprep.output.manifest import Manifest
from tokprep.sinks.base import Layout, Request, Sink, padding_note, shard_glob
from tokprep.sinks.raw import RawShard

LLMC_HEADER = struct.Struct("<3i1012x")
LLMC_MAGIC = {2: (20240520, 1), 4: (20240801, 7)}  # and version, by bytes to an id
_LLMC_MOST_BYTES = 2**31 - 1 - LLMC_HEADER.size  # its C loader seeks with 32 bits
_MODDED_SEPARATOR = 50256
_MODDED_VAL_TOKENS = 10_485_762  # modded-nanogpt scores 10 x 2^20, and leaves a shard that has not two more


@dataclass(kw_only=True)
class Npy(Sink):
    format = "npy"

    def layout(self, request: Request) -> Layout:
        layout = super().layout(request)
        return replace(layout, header_bytes=len(npy_header(layout.dtype, 0)))

    def write(self, shard: RawShard) -> None:
        shard.keep_ids(".npy", npy_header(shard.ids.dtype, len(shard.ids)))

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        return [f"tokprep.TokenDataset({str(folder)!r}{'' if manifest.seq_len else ', seq_len=1024'})"]


@dataclass(kw_only=True)
class Llmc(Sink):
    """For llm.c and modded-nanogpt."""

    format = "llmc"
    id_types = ("uint16", "uint32")

    def layout(self, request: Request) -> Layout:
        if not (request.add_eos or request.add_bos):
            raise TokprepError("sink=llmc needs a separator before each document. Set tokenizer.add_eos=true.")
        layout = super().layout(request)
        _check_llmc_size(layout.shard_tokens or 0, layout.dtype.itemsize)
        return replace(layout, header_bytes=LLMC_HEADER.size, separator_first=True)

    def write(self, shard: RawShard) -> None:
        _check_llmc_size(len(shard.ids), shard.ids.dtype.itemsize)
        shard.keep_ids(".bin", LLMC_HEADER.pack(*LLMC_MAGIC[shard.ids.dtype.itemsize], len(shard.ids)))

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        values = {split: f'"{shard_glob(manifest, folder, split)}"' for split in manifest.splits}
        if manifest.seq_len:
            values["length"] = str(manifest.seq_len)

        def flags(**names: str) -> str:
            return " ".join(f"{names[key]} {value}" for key, value in values.items())

        for_python = flags(train="--input_bin", val="--input_val_bin", length="--sequence_length")
        if manifest.dtype == "uint32":
            lines = [f"{for_python}  # train_llama3.py; the C trainer and modded-nanogpt read no 32-bit ids"]
        else:
            lines = [f"{for_python}  # train_gpt2.py", f"{flags(train='-i', val='-j', length='-t')}  # train_gpt2cu"]
            lines += _llmc_validation_note(manifest)
        smallest = min(shard.length for shard in manifest.shards)
        return [
            *lines,
            f"# keep ranks x batch x length below {smallest:,}, the smallest shard",
            *padding_note(manifest),
        ]


def _llmc_validation_note(manifest: Manifest) -> list[str]:
    first = next((shard for shard in manifest.shards if shard.split == "val"), None)
    if first is None:
        return ["# train_gpt2cu (-j) and modded-nanogpt also need validation shards: build with val_tokens=11M"]
    if manifest.tokenizer.eos_id == _MODDED_SEPARATOR and first.length < _MODDED_VAL_TOKENS:
        return [f"# modded-nanogpt needs {_MODDED_VAL_TOKENS:,} tokens in {first.file}: build with val_tokens=11M"]
    return []


def _check_llmc_size(tokens: int, id_bytes: int) -> None:
    if tokens > (most := _LLMC_MOST_BYTES // id_bytes):
        raise TokprepError(
            f"llm.c reads no shard of over {most:,} such ids. Set sink.shard_tokens=100M per_file=false."
        )


@dataclass(kw_only=True)
class NanoGpt(Sink):
    """train.bin and val.bin. nanoGPT takes no shards, so `shard_tokens` does not apply."""

    shard_tokens: int | None = None

    format = "nanogpt"
    id_types = ("uint16",)
    trainer_cuts_rows = True

    def layout(self, request: Request) -> Layout:
        if request.per_file:
            raise TokprepError("nanoGPT reads one train.bin. Set per_file=false.")
        if self.shard_tokens:
            log.warning("sink.shard_tokens has no effect: nanoGPT reads one train.bin. For shards, set sink=llmc.")
        return replace(super().layout(request), shard_tokens=None, stems={"train": "train", "val": "val"})

    def write(self, shard: RawShard) -> None:
        shard.keep_ids(".bin")

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        lines = [f"--dataset={folder}" + (f" --block_size={manifest.seq_len}" if manifest.seq_len else "")]
        if "val" not in manifest.splits:
            lines.append("# nanoGPT also needs val.bin: build with val_fraction=0.0005")
        if manifest.tokenizer.size > 50304:
            lines.append(f"# nanoGPT assumes 50,304 ids: add a meta.pkl that has vocab_size={manifest.tokenizer.size}")
        return lines


@dataclass(kw_only=True)
class Torch(Sink):
    """A tensor for `torch.load`. Without `shard_tokens` there is one, named `<label>.<lang>.<split>.<model_id>`."""

    shard_tokens: int | None = None

    format = "torch"
    id_types = ("int64", "int32")

    def layout(self, request: Request) -> Layout:
        layout = super().layout(request)
        if layout.shard_tokens or request.per_file:
            return layout
        parts = {split: (request.label, request.lang, split, request.model_id) for split in ("train", "val")}
        return replace(layout, stems={split: ".".join(filter(None, parts[split])).replace("/", "_") for split in parts})

    def write(self, shard: RawShard) -> None:
        import torch

        path = shard.create("" if shard.layout.stems else ".pt")
        with path.open("wb") as file:  # given a path, torch would write the draft's name into the archive
            torch.save(torch.from_numpy(np.memmap(shard.ids.path, shard.ids.dtype, "c")), file)
        shard.offset = _storage_offset(path)

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        return [f"torch.load({str(folder / manifest.shards[0].file)!r}, mmap=True)"]


def _storage_offset(path: Path) -> int:
    """Where the ids lie in the archive. They can then be mapped, and nothing need ever be unpickled."""
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        header_offset = archive.getinfo("archive/data/0").header_offset
        file.seek(header_offset)
        return header_offset + 30 + sum(struct.unpack("<26xHH", file.read(30)))
