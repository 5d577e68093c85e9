"""A raw shard is a shard's ids and sidecars as bare arrays in the work folder, before the sink gives it a format."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tokprep.batch import Batch
from tokprep.output import index
from tokprep.output.checkpoint import Extent
from tokprep.output.logs import lost
from tokprep.output.sidecars import KEPT_ENDS, KEPT_LINES, SEGMENTS, Sidecar
from tokprep.storage import durable
from tokprep.storage.arrays import FileArray
from tokprep.tables import as_bytes

IDS = "ids"


@dataclass(frozen=True)
class RawShards:
    """The raw shards of one partition. Any worker may write any range of them, in any order, and more than once."""

    folder: Path
    dtype: np.dtype[Any]
    header_bytes: int  # The room before the ids, for the sink's header.
    sidecars: Sequence[Sidecar]

    @property
    def keeps_fields(self) -> bool:
        return KEPT_LINES in self.sidecars

    def path(self, extent: Extent, suffix: str) -> Path:
        return self.folder / f"{extent.split}-{extent.number}.{suffix}"

    def arrays(self, extent: Extent) -> dict[str, FileArray]:
        """Return the files of a raw shard up to `extent`: its ids under `IDS`, and each sidecar under its name."""
        arrays = {IDS: FileArray(self.path(extent, IDS), self.dtype, self.header_bytes, extent.length)}
        for sidecar in self.sidecars:
            path = self.path(extent, sidecar.name)
            arrays[sidecar.name] = FileArray(path, sidecar.dtype, sidecar.header_bytes, sidecar.count_in(extent))
        return arrays

    def write(self, written: Extent, batch: Batch, kept_lines: Sequence[bytes] = ()) -> None:
        """Write a batch into a raw shard's files. `written` says which shard, and how much of it precedes the batch."""
        values = {
            IDS: batch.ids,
            SEGMENTS.name: index.segments_of(batch, written.length),
            KEPT_LINES.name: np.frombuffer(b"".join(kept_lines), KEPT_LINES.dtype),
            KEPT_ENDS.name: written.kept_bytes + np.fromiter(map(len, kept_lines), np.int64).cumsum(),
            **batch.columns,
        }
        for name, array in self.arrays(written).items():
            column = values[name] if name in values else batch.table[name]
            content = as_bytes(np.asarray(column, array.dtype))
            with open(os.open(array.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.seek(array.end)
                file.write(content.data)
                durable.start_sync(file, array.end, len(content))

    def check(self, extent: Extent) -> None:
        """Raise an error if a file is shorter than `extent`. The gap would read as zeros after a later write."""
        if not extent.length:
            return
        for array in self.arrays(extent).values():
            if not array.path.exists() or array.path.stat().st_size < array.end:
                raise lost(array.path)

    def cut_back(self, extent: Extent) -> None:
        """Drop whatever was written beyond `extent`."""
        self.check(extent)
        for array in self.arrays(extent).values():
            os.truncate(array.path, array.end)

    def remove(self, extent: Extent) -> None:
        for array in self.arrays(extent).values():
            array.path.unlink(missing_ok=True)
