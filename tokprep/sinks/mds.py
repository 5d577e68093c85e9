"""`sink=mds`. A shard's file has four sections:

uint32      the number of samples
uint32[]    the byte at which each sample starts, and at which the last one ends
JSON        a description of the columns
samples     each with its columns side by side
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tokprep.errors import TokprepError
from tokprep.output.manifest import Manifest, Shard
from tokprep.output.sidecars import MASK
from tokprep.sinks.base import Request
from tokprep.sinks.raw import Layout, RawShard, Rows
from tokprep.sinks.recipes import padding_note, validation_lines
from tokprep.sinks.streamed import Streamed
from tokprep.storage.arrays import BLOCK_ITEMS, FileArray
from tokprep.storage.byte_ranges import read_range
from tokprep.tables import Array, as_bytes


@dataclass(kw_only=True)
class Mds(Streamed):
    """MDS, for MosaicML's `streaming` and LLM Foundry. A sample is a row, so the job needs a `seq_len`.

    The columns are `tokens`, and `loss_mask` if there are conversations.

    Args:
        shard_tokens: The most tokens in a shard. A shard holds at most 3 GiB.
        dtype: `"int32"` or `"uint16"`. `"auto"` takes the first that fits.

    Examples:
        ```python
        Job(source="data/", sink=Mds(), seq_len=2048, output_dir="outputs/web").run()
        ```
    """

    format = "mds"
    suffixes = (".mds",)
    takes_mask = True
    encodes_ids = True

    def layout(self, request: Request) -> Layout:
        if not request.seq_len:
            raise TokprepError("sink=mds has a sample for each row. Set their length, as in seq_len=2048.")
        return super().layout(request)

    def write(self, shard: RawShard) -> None:
        row_tokens = shard.layout.row_tokens or 1
        samples = len(shard.ids) // row_tokens
        has_mask = MASK.name in shard.columns
        description = _description(shard.ids.dtype.name, row_tokens, has_mask=has_mask)
        description_json = json.dumps(description, sort_keys=True).encode()
        samples_start = _description_start(samples) + len(description_json)
        offsets = samples_start + np.arange(samples + 1) * sum(description["column_sizes"])
        with shard.create(".mds").open("wb") as file:
            file.write(np.append(samples, offsets).astype("<u4").data)
            file.write(description_json)
            if has_mask:
                file.writelines(_samples_with_mask(rows).data for rows in shard.rows())
            else:  # Samples of one column are a plain array of ids.
                shard.offset = samples_start
                file.writelines(block.data for block in shard.ids.blocks())

    @classmethod
    def decode_ids(cls, path: Path) -> Iterator[Array]:
        """Yield the ids of a shard that has a loss mask. There, each row's mask and ids alternate."""
        count, samples_start = read_range(path, 0, 8).view("<u4").tolist()
        description = json.loads(read_range(path, _description_start(count), samples_start).tobytes())
        fields = []
        for name, encoding in zip(description["column_names"], description["column_encodings"], strict=True):
            _, dtype, length = encoding.split(":")
            fields.append((name, dtype, int(length)))
        samples = FileArray(path, np.dtype(fields), samples_start, count)
        step = BLOCK_ITEMS // samples.dtype.itemsize + 1
        for start in range(0, count, step):
            yield samples[start : start + step]["tokens"].ravel()

    def _index(self, manifest: Manifest, shards: Sequence[Shard]) -> Any:
        row_tokens = manifest.row_tokens or 1
        entries = [
            _description(manifest.dtype, row_tokens, has_mask=manifest.has_mask)
            | {
                "samples": shard.length // row_tokens,
                "raw_data": {"basename": PurePosixPath(shard.file).name, "bytes": shard.size, "hashes": {}},
                "zip_data": None,
            }
            for shard in shards
        ]
        return {"shards": entries, "version": 2}

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        is_url = "://" in str(folder)
        location = f"remote={str(folder)!r}, local=CACHE" if is_url else f"local={str(folder)!r}"

        def load(name: str) -> str:
            return f"streaming.StreamingDataset({location}, split={name!r}, batch_size=BATCH)"

        return [load("train"), *validation_lines(manifest, load), *padding_note(manifest)]


def _description_start(samples: int) -> int:
    """Return the size in bytes of a file's first two sections."""
    return 4 + 4 * (samples + 1)


def _samples_with_mask(rows: Rows) -> Array:
    """Return the bytes of each row's mask, followed by those of its ids."""
    row_count = len(rows.inputs)
    return np.hstack([as_bytes(np.asarray(column)).reshape(row_count, -1) for column in (rows.mask, rows.ids)])


def _description(dtype: str, row_tokens: int, *, has_mask: bool) -> dict[str, Any]:
    """Describe the columns, for a shard's header and for index.json. MDS sorts them by name."""
    types = {"loss_mask": "uint8", "tokens": dtype} if has_mask else {"tokens": dtype}
    return {
        "version": 2,
        "format": "mds",
        "compression": None,
        "hashes": [],
        "size_limit": None,
        "column_names": list(types),
        "column_encodings": [f"ndarray:{name}:{row_tokens}" for name in types.values()],
        "column_sizes": [row_tokens * np.dtype(name).itemsize for name in types.values()],
    }
