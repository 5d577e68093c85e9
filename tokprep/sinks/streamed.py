"""The base of `mds` and `litdata`, which trainers stream from buckets."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokprep.errors import TokprepError
from tokprep.output.manifest import Manifest, Shard
from tokprep.sinks.base import Request, Sink
from tokprep.sinks.raw import Layout

_MAX_BYTES = 3 << 30  # Offsets have 32 bits, and a header needs room too.


@dataclass(kw_only=True)
class Streamed(Sink):
    """Gives each split a folder, with an index.json that lists its shards."""

    shard_tokens: int | None = 1 << 24  # Readers fetch and shuffle whole shards, and expect about 64 MiB.

    id_types = ("int32", "uint16")
    is_read_by_glob = False
    is_read_from_buckets = True

    def layout(self, request: Request) -> Layout:
        layout = super().layout(request)
        bytes_per_token = layout.dtype.itemsize + (1 if request.has_mask else 0)
        if not layout.shard_tokens or layout.shard_tokens * bytes_per_token > _MAX_BYTES:
            raise TokprepError(
                f"A shard of sink={self.format} holds at most 3 GiB. Set sink.shard_tokens=16Mi per_file=false."
            )
        return replace(layout, split_folders=True)

    def index_files(self, manifest: Manifest) -> dict[str, bytes]:
        return {
            f"{split}/index.json": json.dumps(self._index(manifest, shards), sort_keys=True).encode()
            for split, shards in manifest.sets.items()
        }

    def _index(self, manifest: Manifest, shards: Sequence[Shard]) -> Any:
        """Return the content of the index.json that lists these shards."""
        raise NotImplementedError
