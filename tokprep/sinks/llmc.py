"""For llm.c and modded-nanogpt: the ids behind a header of 1,024 bytes."""

import struct
from dataclasses import dataclass, replace
from pathlib import Path

from tokprep.errors import TokprepError
from tokprep.output.manifest import Manifest
from tokprep.sinks.base import Sink
from tokprep.sinks.layout import Layout, Request
from tokprep.sinks.raw import RawShard
from tokprep.sinks.recipes import for_each_source, padding_note, shard_glob
from tokprep.sinks.token_file import TokenFile, sized_array

_HEADER = struct.Struct("<3i1012x")
_MAGIC = {2: (20240520, 1), 4: (20240801, 7)}  # and version, by bytes to an id
_MOST_BYTES = 2**31 - 1 - _HEADER.size  # its C loader seeks with 32 bits
_MODDED_SEPARATOR = 50256
_MODDED_VAL_TOKENS = 10_485_762  # modded-nanogpt scores 10 x 2^20, and leaves a shard that has not two more


@dataclass(kw_only=True)
class Llmc(Sink):
    format = "llmc"
    suffixes = (".bin",)
    describes_itself = True
    id_types = ("uint16", "uint32")

    def layout(self, request: Request) -> Layout:
        if not (request.add_eos or request.add_bos):
            raise TokprepError("sink=llmc needs a separator before each document. Set tokenizer.add_eos=true.")
        layout = super().layout(request)
        _check_size(layout.shard_tokens or 0, layout.dtype.itemsize)
        return replace(layout, header_bytes=_HEADER.size, separator_first=True)

    def write(self, shard: RawShard) -> None:
        _check_size(len(shard.ids), shard.ids.dtype.itemsize)
        shard.keep_ids(".bin", _HEADER.pack(*_MAGIC[shard.ids.dtype.itemsize], len(shard.ids)))

    @classmethod
    def open_file(cls, path: Path, id_bytes: int | None = None) -> TokenFile | None:
        with path.open("rb") as file:
            magic, version, count = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
        width = next((width for width, mark in _MAGIC.items() if mark == (magic, version)), None)
        return TokenFile(sized_array(path, f"<u{width}", _HEADER.size, count), separator_first=True) if width else None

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
            lines += _validation_note(manifest)
        smallest = min(shard.length for shard in manifest.shards)
        return [
            *lines,
            *for_each_source(manifest, lambda name: f'--input_val_bin "{shard_glob(manifest, folder, name)}"'),
            f"# keep ranks x batch x length below {smallest:,}, the smallest shard",
            *padding_note(manifest),
        ]


def _validation_note(manifest: Manifest) -> list[str]:
    first = next((shard for shard in manifest.shards if shard.split == "val"), None)
    if first is None:
        return ["# train_gpt2cu (-j) and modded-nanogpt also need validation shards: build with val_tokens=11M"]
    if manifest.tokenizer.eos_id == _MODDED_SEPARATOR and first.length < _MODDED_VAL_TOKENS:
        return [f"# modded-nanogpt needs {_MODDED_VAL_TOKENS:,} tokens in {first.file}: build with val_tokens=11M"]
    return []


def _check_size(tokens: int, id_bytes: int) -> None:
    if tokens > (most := _MOST_BYTES // id_bytes):
        raise TokprepError(
            f"llm.c reads no shard of over {most:,} such ids. Set sink.shard_tokens=100M per_file=false."
        )
