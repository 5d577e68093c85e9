"""For Megatron-LM: bare ids, and an index of documents beside them."""

import shlex
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokprep.arrays import BLOCK_ITEMS
from tokprep.output.manifest import TOKENIZER, Manifest
from tokprep.sinks.base import Sink
from tokprep.sinks.raw import RawShard
from tokprep.sinks.token_file import TokenFile, sized_array

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_TYPES = {1: "uint8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}


@dataclass(kw_only=True)
class Megatron(Sink):
    shard_tokens: int | None = 10_000_000_000

    format = "megatron"
    suffixes = (".bin", ".idx")
    describes_itself = True
    id_types = ("uint16", "int32")
    keeps_documents_whole = True
    trainer_cuts_rows = True

    def write(self, shard: RawShard) -> None:
        shard.keep_ids(".bin")
        code = next(code for code, name in _TYPES.items() if name == shard.ids.dtype.name)
        count = len(shard.segments)
        with shard.create(".idx").open("wb") as file:
            file.write(_HEADER.pack(_MAGIC, 1, code, count, count + 1))
            file.writelines((ends - starts).astype("<i4").data for _, starts, ends in shard.spans())
            file.writelines((starts * shard.ids.dtype.itemsize).astype("<i8").data for _, starts, _ in shard.spans())
            for first in range(0, count + 1, BLOCK_ITEMS):  # each document is one sequence
                file.write(np.arange(first, min(first + BLOCK_ITEMS, count + 1), dtype="<i8").data)

    @classmethod
    def open_file(cls, path: Path, id_bytes: int | None = None) -> TokenFile | None:
        if path.suffix != ".bin" or not (index := path.with_suffix(".idx")).exists():
            return None
        with index.open("rb") as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
            magic, version, code, sequences, entries = _HEADER.unpack(header)
            if (magic, version) != (_MAGIC, 1) or index.stat().st_size < len(header) + 12 * sequences + 8 * entries:
                raise ValueError("the .idx is cut off, or is not Megatron's")
            starts = np.concatenate([[0], np.cumsum(np.fromfile(file, "<i4", sequences), dtype=np.int64)])
            ends = starts[np.fromfile(file, "<i8", entries, offset=8 * sequences)]
        ids = sized_array(path, np.dtype(_TYPES[code]).newbyteorder("<"), 0, int(starts[-1]))
        return TokenFile(ids, np.setdiff1d(np.append(ends, len(ids)), [0]))

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        flags = {"train": "--train-data-path", "val": "--valid-data-path"}
        lines = []
        for split in manifest.splits:
            prefixes = [
                str(folder / shard.file).removesuffix(".bin") for shard in manifest.shards if shard.split == split
            ]
            lines.append(f"{flags[split] if 'val' in manifest.splits else '--data-path'} {shlex.join(prefixes)}")
        if len(manifest.validated_sources) > 1:
            lines.append("--multiple-validation-sets  # a loss for each file above")
        if "val" not in manifest.splits:
            lines.append("--split 100,0,0 --eval-iters 0")  # by default, it holds out 3.1%
        lines.append(f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {shlex.quote(str(folder / TOKENIZER))}")
        return lines + [f"--seq-length {manifest.seq_len}"] * bool(manifest.seq_len)
