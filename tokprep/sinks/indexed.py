"""Formats that are bare ids, with an index of documents beside them."""

import csv
import gzip
import io
import shlex
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokprep.arrays import BLOCK_ITEMS
from tokprep.batch import PADDING
from tokprep.errors import TokprepError, visible
from tokprep.output.manifest import TOKENIZER, Manifest
from tokprep.sinks.base import Layout, Request, Sink, padding_note, shard_glob
from tokprep.sinks.raw import RawShard

MEGATRON_HEADER = struct.Struct("<9sQBQQ")
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_TYPES = {1: "uint8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}


@dataclass(kw_only=True)
class Megatron(Sink):
    shard_tokens: int | None = 10_000_000_000

    format = "megatron"
    id_types = ("uint16", "int32")
    keeps_documents_whole = True
    trainer_cuts_rows = True

    def write(self, shard: RawShard) -> None:
        shard.keep_ids(".bin")
        code = next(code for code, name in MEGATRON_TYPES.items() if name == shard.ids.dtype.name)
        count = len(shard.segments)
        with shard.create(".idx").open("wb") as file:
            file.write(MEGATRON_HEADER.pack(MEGATRON_MAGIC, 1, code, count, count + 1))
            file.writelines((ends - starts).astype("<i4").data for _, starts, ends in shard.spans())
            file.writelines((starts * shard.ids.dtype.itemsize).astype("<i8").data for _, starts, _ in shard.spans())
            for first in range(0, count + 1, BLOCK_ITEMS):  # each document is one sequence
                file.write(np.arange(first, min(first + BLOCK_ITEMS, count + 1), dtype="<i8").data)

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        flags = {"train": "--train-data-path", "val": "--valid-data-path"}
        lines = []
        for split in manifest.splits:
            prefixes = [
                str(folder / shard.file).removesuffix(".bin") for shard in manifest.shards if shard.split == split
            ]
            lines.append(f"{flags[split] if 'val' in manifest.splits else '--data-path'} {shlex.join(prefixes)}")
        if "val" not in manifest.splits:
            lines.append("--split 100,0,0 --eval-iters 0")  # by default, it holds out 3.1%
        lines.append(f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {shlex.quote(str(folder / TOKENIZER))}")
        return lines + [f"--seq-length {manifest.seq_len}"] * bool(manifest.seq_len)


@dataclass(kw_only=True)
class Datatrove(Sink):
    """For nanotron. A row has one token more than `seq_len`, as the reader steps by that."""

    format = "datatrove"
    id_types = ("uint16", "uint32")
    keeps_documents_whole = True
    extra_row_tokens = 1

    def write(self, shard: RawShard) -> None:
        shard.keep_ids(".ds")
        with shard.create(".ds.index").open("wb") as file:
            file.writelines(ends.astype("<u8").data for _, _, ends in shard.spans())
        name, tokens = visible(shard.tokenizer_name).replace("|", "_"), len(shard.ids)
        shard.create(".ds.metadata").write_bytes(
            f"{name}|{shard.ids.dtype.itemsize}\n{tokens}\n{_metric(tokens)}".encode()
        )

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        place, _, pattern = shard_glob(manifest, folder).replace("/**", "").rpartition("/")
        id_bytes = np.dtype(manifest.dtype).itemsize
        lines = [
            f"DatatroveFolderDataset({place!r}, seq_len={manifest.seq_len or 2048}, filename_pattern={pattern!r}, "
            f"token_size={id_bytes})"
        ]
        if not _name_gives_the_tokenizer(manifest):
            return [
                *lines,
                "# nanotron insists on the tokenizer named in .metadata, and that name does not load this one: link "
                "only the training .ds and .ds.index files into a new folder, LINKS",
                f"{{dataset_folder: LINKS, tokenizer_name: {str(folder / TOKENIZER)!r}, "
                f"vocab_size: {manifest.tokenizer.size}, token_size_in_bytes: {id_bytes}}}  # nanotron",
                *padding_note(manifest),
            ]
        if "val" in manifest.splits and not manifest.config["per_file"]:
            lines.append("# nanotron reads every .ds in its dataset_folder: move val_* elsewhere first")
        return [*lines, f"dataset_folder: {place}  # nanotron", *padding_note(manifest)]


def _name_gives_the_tokenizer(manifest: Manifest) -> bool:
    """Whether `AutoTokenizer` comes to the same vocabulary from the name alone."""
    name, settings = manifest.tokenizer.name, manifest.config["tokenizer"]
    return not (settings["extra_tokens"] or settings["revision"] or name == "bytes" or name.endswith(".json"))


def _metric(tokens: int) -> str:
    """
    >>> [_metric(tokens) for tokens in (18, 1234, 999_999, 10**10)]
    ['18.0 T', '1.23 kT', '1.00 MT', '10.0 GT']
    """
    thousands, shift = divmod(int(f"{tokens:.2e}".partition("e")[2]), 3)
    return f"{tokens / 1000**thousands:.{2 - shift}f} {['', 'k', 'M', 'G', 'T'][thousands]}T"


@dataclass(kw_only=True)
class Olmo(Sink):
    """Bare ids named .npy, as dolma writes them."""

    format = "olmo"
    id_types = ("uint16", "uint32")
    keeps_documents_whole = True

    def layout(self, request: Request) -> Layout:
        if not request.add_eos:
            raise TokprepError("OLMo finds documents by searching for the EOS. Set tokenizer.add_eos=true.")
        return super().layout(request)

    def write(self, shard: RawShard) -> None:
        shard.keep_ids(".npy")
        with (
            shard.create(".csv.gz").open("wb") as file,
            gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed,
            io.TextIOWrapper(packed, encoding="utf-8", newline="") as text,
        ):
            for block, starts, ends in shard.spans():
                real = block["input"] != PADDING
                # OLMo reads by physical line, so a path may hold no line break.
                paths = {
                    number: visible(shard.inputs[number].path) for number in np.unique(block["input"][real]).tolist()
                }
                columns = (column[real].tolist() for column in (starts, ends, *(block[key] for key in _ORIGIN)))
                csv.writer(text).writerows(
                    (
                        start,
                        end,
                        f"doc-{number}-{after}-{record}",
                        paths[number] + f"#byte={after}" * bool(after),
                        record,
                    )
                    for start, end, number, after, record in zip(*columns, strict=True)
                )

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        tokenizer = manifest.tokenizer
        return [
            f"NumpyFSLDatasetConfig.glob({shard_glob(manifest, folder)!r}, sequence_length={manifest.seq_len or 2048}, "
            f"dtype=NumpyDatasetDType.{manifest.dtype}, tokenizer=TokenizerConfig(vocab_size={tokenizer.size}, "
            f"eos_token_id={tokenizer.eos_id}, pad_token_id={tokenizer.pad_id}))",
            *padding_note(manifest),
        ]


_ORIGIN = ("input", "after_byte", "record")
