"""A raw shard: its ids, its index and its columns as bare arrays in the work folder, before it has a format."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tokprep.arrays import FileArray
from tokprep.batch import Batch
from tokprep.errors import TokprepError
from tokprep.output import index, kept
from tokprep.output.checkpoint import Extent
from tokprep.schema import Column
from tokprep.storage import durable
from tokprep.tables import as_bytes


@dataclass(frozen=True)
class RawShards:
    """Those of one partition. Any worker may write any stretch of them, in any order, and more than once."""

    folder: Path
    dtype: np.dtype[Any]
    header_bytes: int  # room before the ids
    columns: Sequence[Column]
    keeps_fields: bool = False

    def path(self, extent: Extent, suffix: str) -> Path:
        return self.folder / f"{extent.split}-{extent.number}.{suffix}"

    def arrays(self, extent: Extent) -> dict[str, FileArray]:
        shapes = {
            "ids": (self.dtype, self.header_bytes, extent.length),
            "segments": (index.SEGMENT, index.HEADER_BYTES, extent.segments),
        }
        for column in self.columns:
            shapes[column.name] = np.dtype(column.dtype), 0, extent.length if column.per_token else extent.segments
        if self.keeps_fields:
            shapes[kept.LINES] = kept.LINE_TYPE, 0, extent.kept_bytes
            shapes[kept.ENDS] = kept.END_TYPE, 0, extent.segments
        return {name: FileArray(self.path(extent, name), *shape) for name, shape in shapes.items()}

    def write(self, after: Extent, batch: Batch, kept_lines: Sequence[bytes] = ()) -> None:
        values = {"ids": batch.ids, "segments": index.segments_of(batch, after.length), **batch.columns}
        values[kept.LINES] = np.frombuffer(b"".join(kept_lines), kept.LINE_TYPE)
        values[kept.ENDS] = after.kept_bytes + np.fromiter(map(len, kept_lines), np.int64).cumsum()
        for name, before in self.arrays(after).items():
            content = as_bytes(np.asarray(values[name] if name in values else batch.table[name], before.dtype))
            with open(os.open(before.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.seek(before.end)
                file.write(content.data)
                durable.start_sync(file, before.end, len(content))

    def check(self, extent: Extent) -> None:
        """A stretch that is missing would read as zeros, once something is written after it."""
        for array in self.arrays(extent).values() if extent.length else ():
            if not array.path.exists() or array.path.stat().st_size < array.end:
                raise lost(array.path)

    def cut_back(self, extent: Extent) -> None:
        """Drop whatever was written beyond `extent`."""
        self.check(extent)
        for array in self.arrays(extent).values():
            os.truncate(array.path, array.end)


def lost(path: Path) -> TokprepError:
    return TokprepError(f"The work file {path} was deleted or cut short. Start again with overwrite=true.")
