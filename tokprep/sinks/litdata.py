"""`sink=litdata`. Each shard is a chunk that holds one item, which is a tensor of all its ids."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from tokprep.hashing import fingerprint
from tokprep.output.manifest import Manifest, Shard
from tokprep.sinks.base import Request
from tokprep.sinks.raw import Layout, RawShard
from tokprep.sinks.recipes import padding_note, validation_lines
from tokprep.sinks.streamed import Streamed

_HEADER = struct.Struct("<3I")  # The number of items, and the bytes at which the only item starts and ends.
_TENSOR_TYPES = {"int32": 16, "uint16": 20}  # litdata's codes for them.
_ONE_TENSOR = '[1, {"type": null, "context": null, "children_spec": []}]'  # A serialised pytree that is a single leaf.


@dataclass(kw_only=True)
class Litdata(Streamed):
    """Chunks for litdata's `StreamingDataset` with a `TokensLoader`, which can stream them from a bucket.

    Args:
        shard_tokens: The most tokens in a shard. A shard holds at most 3 GiB.
        dtype: `"int32"` or `"uint16"`. `"auto"` takes the first that fits.

    Examples:
        ```python
        Job(source="data/", sink=Litdata(), seq_len=2048, output_dir="outputs/web").run()
        ```
    """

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
            "chunk_bytes": None,
            "compression": None,
            "encryption": None,
        }
        # The reader names its cache after `updated_at`, so that has to differ when the ids do, and only then.
        ids_hash = fingerprint([shard.ids_xxh3 for shard in shards])
        return {"chunks": chunks, "config": config, "updated_at": str(int(ids_hash[:12], 16))}

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        loader = f"litdata.TokensLoader(block_size={manifest.seq_len or 2048})"

        def load(name: str) -> str:
            return f"litdata.StreamingDataset({f'{folder}/{name}'!r}, item_loader={loader})"

        return [load("train"), *validation_lines(manifest, load), *padding_note(manifest)]
