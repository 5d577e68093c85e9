"""`sink=megatron`. A shard's `.bin` has bare ids, and its `.idx` has a header and three arrays:

    int32[]    the length of each sequence
    int64[]    the byte at which each sequence starts
    int64[]    the sequence with which each document starts, and then the number of sequences

tokprep writes each document as one sequence. Other tools may write several, such as one for each sentence.
"""

import shlex
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokprep.output.manifest import TOKENIZER, Manifest
from tokprep.sinks.base import Sink, TokenFile, sized_array
from tokprep.sinks.raw import RawShard
from tokprep.storage.arrays import BLOCK_ITEMS

_HEADER = struct.Struct("<9sQBQQ")  # The magic, a version, the id type, and the lengths of the first and last array.
_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_TYPES = {1: "uint8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}  # By Megatron's code for each.


@dataclass(kw_only=True)
class Megatron(Sink):
    """Megatron-LM's indexed dataset. Megatron shuffles and cuts rows by itself, so a packer that pads is refused.

    Args:
        shard_tokens: The most tokens in a shard, as in `"1B"`.
        dtype: `"uint16"` or `"int32"`. `"auto"` takes the first that fits.

    Examples:
        ```python
        Job(source="data/", sink=Megatron(shard_tokens="1B"), output_dir="outputs/web").run()
        ```
    """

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
            file.write(_HEADER.pack(_MAGIC, _VERSION, code, count, count + 1))
            file.writelines((ends - starts).astype("<i4").data for _, starts, ends in shard.spans())
            file.writelines((starts * shard.ids.dtype.itemsize).astype("<i8").data for _, starts, _ in shard.spans())
            for first in range(0, count + 1, BLOCK_ITEMS):
                file.write(np.arange(first, min(first + BLOCK_ITEMS, count + 1), dtype="<i8").data)

    @classmethod
    def open_file(cls, path: Path, id_bytes: int | None = None) -> TokenFile | None:
        index = path.with_suffix(".idx")
        if path.suffix != ".bin" or not index.exists():
            return None
        with index.open("rb") as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
            magic, version, code, sequences, document_edges = _HEADER.unpack(header)
            expected_size = _HEADER.size + (4 + 8) * sequences + 8 * document_edges
            if (magic, version) != (_MAGIC, _VERSION) or index.stat().st_size < expected_size:
                raise ValueError("the .idx is cut off, or is not Megatron's")
            lengths = np.fromfile(file, "<i4", sequences)
            first_sequences = np.fromfile(file, "<i8", document_edges, offset=8 * sequences)
        sequence_edges = np.append(0, np.cumsum(lengths, dtype=np.int64))
        ids = sized_array(path, np.dtype(_TYPES[code]).newbyteorder("<"), 0, int(sequence_edges[-1]))
        edges = np.append(sequence_edges[first_sequences], len(ids))
        return TokenFile(ids, ends=np.unique(edges[edges != 0]))

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        has_val = "val" in manifest.splits
        flags = {"train": "--train-data-path", "val": "--valid-data-path"} if has_val else {"train": "--data-path"}
        lines = []
        for split in manifest.splits:
            paths = [str(folder / shard.file) for shard in manifest.shards if shard.split == split]
            prefixes = [path.removesuffix(".bin") for path in paths]
            lines.append(f"{flags[split]} {shlex.join(prefixes)}")
        if len(manifest.validated_sources) > 1:
            lines.append("--multiple-validation-sets  # Add this to get a loss for each validation file.")
        if not has_val:
            lines.append("--split 100,0,0 --eval-iters 0")  # By default, Megatron holds out 3.1%.
        lines.append(f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {shlex.quote(str(folder / TOKENIZER))}")
        if manifest.seq_len:
            lines.append(f"--seq-length {manifest.seq_len}")
        return lines
