"""MDS, for MosaicML's `streaming` and LLM Foundry: a sample for each row, with tokens, and maybe loss_mask."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tokprep.arrays import BLOCK_ITEMS, FileArray
from tokprep.errors import TokprepError
from tokprep.output.manifest import Manifest, Shard
from tokprep.schema import MASK
from tokprep.sinks.layout import Layout, Request
from tokprep.sinks.raw import RawShard
from tokprep.sinks.recipes import for_each_source, padding_note
from tokprep.sinks.streamed import Streamed
from tokprep.tables import Array, as_bytes


@dataclass(kw_only=True)
class Mds(Streamed):
    format = "mds"
    suffixes = (".mds",)
    takes_mask = encodes_ids = True

    def layout(self, request: Request) -> Layout:
        if not request.seq_len:
            raise TokprepError("sink=mds has a sample for each row. Set their length, as in seq_len=2048.")
        return super().layout(request)

    def write(self, shard: RawShard) -> None:
        width = shard.layout.row_tokens or 1
        rows, mask = len(shard.ids) // width, shard.columns.get(MASK.name)
        description = _description(shard.ids.dtype.name, width, has_mask=mask is not None)
        text = json.dumps(description, sort_keys=True).encode()
        first = 4 * (rows + 2) + len(text)
        starts = first + np.arange(rows + 1) * sum(description["column_sizes"])
        with shard.create(".mds").open("wb") as file:
            file.writelines([np.append(rows, starts).astype("<u4").data, text])
            if mask is None:
                shard.offset = first
                file.writelines(block.data for block in shard.ids.blocks())
            for some in shard.rows() if mask is not None else ():
                columns = (
                    as_bytes(np.asarray(values)).reshape(len(some.inputs), -1) for values in (some.mask, some.ids)
                )
                file.write(np.hstack([*columns]).data)

    @classmethod
    def decode_ids(cls, path: Path) -> Iterator[Array]:
        """With a mask, the ids lie apart."""
        with path.open("rb") as file:
            rows, first = np.fromfile(file, "<u4", 2).tolist()
            file.seek(4 * (rows + 2))
            encodings = json.loads(file.read(first - file.tell()))["column_encodings"]
        fields = (encoding.split(":") for encoding in encodings)
        row = np.dtype([(str(place), dtype, int(width)) for place, (_, dtype, width) in enumerate(fields)])
        samples, step = FileArray(path, row, first, rows), BLOCK_ITEMS // row.itemsize + 1
        return (samples[start : start + step]["1"].ravel() for start in range(0, rows, step))

    def _index(self, manifest: Manifest, shards: Sequence[Shard]) -> Any:
        width = manifest.row_tokens or 1
        entries = [
            _description(manifest.dtype, width, has_mask=manifest.has_mask)
            | {
                "samples": shard.length // width,
                "raw_data": {"basename": PurePosixPath(shard.file).name, "bytes": shard.size, "hashes": {}},
                "zip_data": None,
            }
            for shard in shards
        ]
        return {"shards": entries, "version": 2}

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        place = f"remote={str(folder)!r}, local=CACHE" if "://" in str(folder) else f"local={str(folder)!r}"

        def load(name: str) -> str:
            return f"streaming.StreamingDataset({place}, split={name!r}, batch_size=BATCH)"

        return [load("train"), *for_each_source(manifest, load), *padding_note(manifest)]


def _description(dtype: str, width: int, *, has_mask: bool) -> dict[str, Any]:
    types = ({"loss_mask": "uint8"} if has_mask else {}) | {"tokens": dtype}  # in the order of their names
    return {
        "version": 2,
        "format": "mds",
        "compression": None,
        "hashes": [],
        "size_limit": None,
        "column_names": list(types),
        "column_encodings": [f"ndarray:{name}:{width}" for name in types.values()],
        "column_sizes": [width * np.dtype(name).itemsize for name in types.values()],
    }
