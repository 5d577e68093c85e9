"""Slices that wait as files for another machine to gather them, in a folder for each shard.

Workers `save` and `load` them, which are tables of some size. The other functions look at their names alone.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tokprep.ordering.shards import Slice
from tokprep.output.checkpoint import Extent
from tokprep.output.raw import RawShards, lost
from tokprep.storage import durable


def save(raw: RawShards, slice_: Slice) -> None:
    after, folder = slice_.after, raw.path(slice_.after, "slices")
    folder.mkdir(exist_ok=True)
    path = folder / f"{after.length}-{after.segments}-{after.kept_bytes}-{slice_.table['length'].sum()}.npy"
    np.save(path, slice_.table)
    durable.sync_existing([path, folder])


def load(path: Path) -> Slice:
    try:
        return Slice(_place(path)[0], np.load(path))
    except (ValueError, EOFError):
        raise lost(path) from None


def waiting(raw: RawShards, extent: Extent) -> list[Path]:
    """A shard's slices, once it is known that they and the raw files leave no gap in `extent`."""
    paths = sorted(raw.path(extent, "slices").glob("*.npy"), key=lambda path: _place(path)[1])
    if paths:
        raw.check(_place(paths[0])[0])
        starts, ends = zip(*((after.length, end) for after, end in map(_place, paths)), strict=True)
        if starts[1:] != ends[:-1] or ends[-1] < extent.length:
            raise lost(paths[0].parent)
    return paths


def clear(raw: RawShards, extent: Extent) -> None:
    """Remove a shard's slices, all at once, when they have been gathered."""
    if (folder := raw.path(extent, "slices")).exists():
        durable.sync_existing([*(array.path for array in raw.arrays(extent).values()), raw.folder])
        shutil.rmtree(gathered := raw.path(extent, "gathered"), ignore_errors=True)
        shutil.rmtree(folder.rename(gathered))
        durable.sync(raw.folder)


def cut_back(raw: RawShards, open_shards: Iterable[Extent]) -> None:
    """Remove the slices that were saved after a checkpoint."""
    reached = {shard.split: (shard.number, shard.length) for shard in open_shards}
    for path in list(raw.folder.glob("*.slices/*.npy")):
        if ((after := _place(path)[0]).number, after.length) >= reached[after.split]:
            path.unlink()


def _place(path: Path) -> tuple[Extent, int]:
    """What precedes a slice, and where it ends."""
    split, number = path.parent.stem.split("-")
    length, segments, kept_bytes, tokens = map(int, path.stem.split("-"))
    return Extent(split, int(number), length, segments, kept_bytes), length + tokens
