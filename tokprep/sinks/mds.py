"""MDS, for MosaicML's `streaming` and LLM Foundry: a sample for each row, with a column named tokens."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tokprep.errors import TokprepError
from tokprep.output.manifest import Manifest, Shard
from tokprep.sinks.layout import Layout, Request
from tokprep.sinks.raw import RawShard
from tokprep.sinks.recipes import padding_note
from tokprep.sinks.streamed import Streamed


@dataclass(kw_only=True)
class Mds(Streamed):
    format = "mds"
    suffixes = (".mds",)

    def layout(self, request: Request) -> Layout:
        if not request.seq_len:
            raise TokprepError("sink=mds has a sample for each row. Set their length, as in seq_len=2048.")
        return super().layout(request)

    def write(self, shard: RawShard) -> None:
        width = shard.layout.row_tokens or 1
        rows, description = len(shard.ids) // width, _description(shard.ids.dtype.name, width)
        text = json.dumps(description, sort_keys=True).encode()
        shard.offset = 4 * (rows + 2) + len(text)
        starts = shard.offset + np.arange(rows + 1) * width * shard.ids.dtype.itemsize
        with shard.create(".mds").open("wb") as file:
            file.writelines([np.append(rows, starts).astype("<u4").data, text])
            file.writelines(block.data for block in shard.ids.blocks())

    def _index(self, manifest: Manifest, shards: Sequence[Shard]) -> Any:
        width = manifest.row_tokens or 1
        entries = [
            _description(manifest.dtype, width)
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
        return [f"streaming.StreamingDataset({place}, split='train', batch_size=BATCH)", *padding_note(manifest)]


def _description(dtype: str, width: int) -> dict[str, Any]:
    return {
        "version": 2,
        "format": "mds",
        "compression": None,
        "hashes": [],
        "size_limit": None,
        "column_names": ["tokens"],
        "column_encodings": [f"ndarray:{dtype}:{width}"],
        "column_sizes": [width * np.dtype(dtype).itemsize],
    }
