"""Cutting a split's ids into raw shards. This is all that the job's own process writes: formats come later."""

import os
from collections.abc import Container
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from tokprep.batch import Batch
from tokprep.errors import TokprepError
from tokprep.output import durable, index
from tokprep.output.journal import Extent
from tokprep.sinks.base import Layout


def raw_paths(folder: Path, extent: Extent) -> tuple[Path, Path]:
    stem = folder / f"{extent.split}-{extent.number}"
    return stem.with_suffix(".ids"), stem.with_suffix(".segments")


def raw_sizes(extent: Extent, layout: Layout) -> tuple[int, int]:
    """Both files keep room for a header."""
    ids = layout.header_bytes + extent.length * layout.dtype.itemsize
    return ids, index.HEADER_BYTES + extent.segments * index.SEGMENT.itemsize


def cut_back(folder: Path, extent: Extent, layout: Layout) -> None:
    """Drop whatever was written beyond `extent`."""
    for path, size in zip(raw_paths(folder, extent), raw_sizes(extent, layout), strict=True):
        if not path.exists() or path.stat().st_size < size:
            raise TokprepError(f"The work file {path} was deleted or cut short. Start again with overwrite=true.")
        os.truncate(path, size)


class ShardWriter:
    def __init__(self, folder: Path, layout: Layout, start: Extent, only: Container[int] | None = None) -> None:
        """With `only`, the other shards are counted but not written."""
        self._folder, self._layout, self._only = folder, layout, only
        self.open_shard = replace(start)
        self.closed: list[Extent] = []
        self._files: list[durable.GrowingFile] = []
        if start.length and self._is_wanted:
            cut_back(folder, start, layout)

    @property
    def room(self) -> int:
        """Tokens until the open shard is full."""
        return (self._layout.shard_tokens or 1 << 62) - self.open_shard.length

    def append(self, batch: Batch) -> None:
        while len(batch):
            if self._layout.whole_documents:
                fitting = int(np.searchsorted(batch.offsets, self.room, "right")) - 1
                fitting = max(fitting, not self.open_shard.length)  # a document larger than a shard gets its own
                head, batch = batch[:fitting], batch[fitting:]
            else:
                head, batch = batch.split(self.room)
            self._write(head)
            if len(batch) or self.room <= 0:
                self._close_shard()

    def finish(self) -> int:
        """Close the last shard. Gives the tokens of the last short row, which are left out."""
        short = self.open_shard.length % (self._layout.row_tokens or 1)
        self.open_shard.length -= short
        if self.open_shard.length:
            self._close_shard()
        self.close_files()
        self.open_shard.segments = 0
        return short

    def sync(self) -> None:
        for file in self._files:
            file.sync()
        durable.sync(self._folder)

    def close_files(self) -> None:
        while self._files:
            self._files.pop().close()

    @property
    def _is_wanted(self) -> bool:
        return self._only is None or self.open_shard.number in self._only

    def _write(self, batch: Batch) -> None:
        shard = self.open_shard
        if self._is_wanted:
            if not self._files:
                for path, size in zip(raw_paths(self._folder, shard), raw_sizes(shard, self._layout), strict=True):
                    self._files.append(durable.GrowingFile(path, size, is_new=not shard.length))
            self._files[0].write(batch.ids.astype(self._layout.dtype, copy=False).data)
            self._files[1].write(index.segments_of(batch, shard.length).data)
        shard.length += len(batch.ids)
        shard.segments += len(batch)

    def _close_shard(self) -> None:
        self.sync()
        self.close_files()
        if self._is_wanted:
            self.closed.append(self.open_shard)
        self.open_shard = Extent(self.open_shard.split, self.open_shard.number + 1)
