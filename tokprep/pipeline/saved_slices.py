"""Slices that wait as files, in a folder for each shard, until a task on another machine gathers their ids.

Workers `save` and `load` them, as they are tables of some size. The other functions look only at their names.
"""

import shutil
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokprep.ordering.shards import Slice
from tokprep.output.checkpoint import Extent
from tokprep.output.logs import lost
from tokprep.output.raw import RawShards
from tokprep.storage import durable


class _Span(NamedTuple):
    """Where a slice lies in its shard, as its file's name tells."""

    after: Extent  # The part of the shard that comes before it.
    end: int  # In ids.

    @classmethod
    def of(cls, path: Path) -> "_Span":
        split, number = path.parent.stem.split("-")
        length, segments, kept_bytes, tokens = map(int, path.stem.split("-"))
        return cls(Extent(split, int(number), length, segments, kept_bytes), length + tokens)


def save(raw: RawShards, slice_: Slice) -> None:
    after = slice_.after
    folder = raw.path(after, "slices")
    folder.mkdir(exist_ok=True)
    path = folder / f"{after.length}-{after.segments}-{after.kept_bytes}-{slice_.table['length'].sum()}.npy"
    np.save(path, slice_.table)
    durable.sync_existing([path, folder])


def load(path: Path) -> Slice:
    try:
        return Slice(_Span.of(path).after, np.load(path))
    except (ValueError, EOFError):
        raise lost(path) from None


def waiting(raw: RawShards, extent: Extent) -> list[Path]:
    """Return a shard's saved slices in order. If it has any, check that they and its raw files cover `extent`."""
    paths = sorted(raw.path(extent, "slices").glob("*.npy"), key=lambda path: _Span.of(path).end)
    if spans := [_Span.of(path) for path in paths]:
        raw.check(spans[0].after)
        has_gap = any(earlier.end != later.after.length for earlier, later in pairwise(spans))
        if has_gap or spans[-1].end < extent.length:
            raise lost(paths[0].parent)
    return paths


def clear(raw: RawShards, extent: Extent) -> None:
    """Remove a shard's slices in a single step, once they are written into its raw files."""
    folder = raw.path(extent, "slices")
    if folder.exists():
        durable.sync_existing([*(array.path for array in raw.arrays(extent).values()), raw.folder])
        gathered = raw.path(extent, "gathered")
        shutil.rmtree(gathered, ignore_errors=True)
        shutil.rmtree(folder.rename(gathered))
        durable.sync(raw.folder)


def cut_back(raw: RawShards, open_shards: Iterable[Extent]) -> None:
    """Remove the slices that were saved after the checkpoint which has these open shards."""
    committed = {shard.split: (shard.number, shard.length) for shard in open_shards}
    for path in list(raw.folder.glob("*.slices/*.npy")):
        after = _Span.of(path).after
        if (after.number, after.length) >= committed[after.split]:
            path.unlink()
