"""For litdata's `TokensLoader`: chunks that each hold one item, which is all of their ids."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from tokprep.hashing import fingerprint
from tokprep.output.manifest import Manifest, Shard
from tokprep.sinks.layout import Layout, Request
from tokprep.sinks.raw import RawShard
from tokprep.sinks.recipes import for_each_source, padding_note
from tokprep.sinks.streamed import Streamed

_HEADER = struct.Struct("<3I")  # the number of items, and where the one starts and ends
_TENSOR_TYPES = {"int32": 16, "uint16": 20}
_ONE_TENSOR = '[1, {"type": null, "context": null, "children_spec": []}]'


@dataclass(kw_only=True)
class Litdata(Streamed):
    format = "litdata"
    suffixes = (".bin",)

    def layout(self, request: Request) -> Layout:
        return replace(super().layout(request), header_bytes=_HEADER.size)

    def write(self, shard: RawShard) -> None:
        shard.keep_ids(".bin", _HEADER.pack(1, _HEADER.size, shard.ids.end))

    def _index(self, manifest: Manifest, shards: Sequence[Shard]) -> Any:
        chunks = [
            {
                "filename": PurePosixPath(shard.file).name,
                "chunk_bytes": shard.size,
                "chunk_size": 1,
                "dim": shard.length,
            }
            for shard in shards
        ]
        config = {
            "item_loader": "TokensLoader",
            "data_format": [f"no_header_tensor:{_TENSOR_TYPES[manifest.dtype]}"],
            "data_spec": _ONE_TENSOR,
            "chunk_size": max(shard.length for shard in shards),
            **dict.fromkeys(("chunk_bytes", "compression", "encryption")),
        }
        # The reader names its cache after `updated_at`, so that has to differ when the ids do, and only then.
        return {
            "chunks": chunks,
            "config": config,
            "updated_at": str(int(fingerprint([s.ids_xxh3 for s in shards])[:12], 16)),
        }

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        loader = f"litdata.TokensLoader(block_size={manifest.seq_len or 2048})"

        def load(name: str) -> str:
            return f"litdata.StreamingDataset({f'{folder}/{name}'!r}, item_loader={loader})"

        return [load("train"), *for_each_source(manifest, load), *padding_note(manifest)]
