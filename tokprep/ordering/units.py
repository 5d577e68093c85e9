"""Cutting inputs into units, and sharing those between parts. The cuts depend on sizes and settings alone."""

from collections.abc import Sequence
from itertools import pairwise

import msgspec
import numpy as np

from tokprep.batch import Array, count_up
from tokprep.hashing import scramble
from tokprep.sources.base import Input, Unit

UnitId = tuple[int, int]
"""An input's number, and a piece of it."""

# Shuffled orders follow from these, so they may never change.
_UNITS_WANTED = 32
_LOCAL_STRIDES = 64 << 10, 8 << 20
_REMOTE_STRIDES = 4 << 20, 32 << 20


class Share(msgspec.Struct, omit_defaults=True):
    """The units of one source that a partition reads."""

    first: UnitId
    stop: UnitId
    stride: int  # bytes to a piece
    key_range: tuple[int, int] | None = None  # keep only the documents whose key is in this one of so many ranges

    def unit(self, inputs: Sequence[Input], unit_id: UnitId) -> Unit:
        file, start = inputs[unit_id[0]], unit_id[1] * self.stride
        return Unit(file, start, start + self.stride) if file.splittable else Unit(file, 0, file.size)

    def keeps(self, keys: Array) -> Array:
        part, parts = self.key_range or (0, 1)
        return (keys >> np.uint64(32)) * np.uint64(parts) >> np.uint64(32) == part


def whole(inputs: Sequence[Input], first: int, stop: int, parts: int = 1) -> Share:
    """All of the inputs from `first` up to `stop`, cut finely enough to keep workers and parts busy."""
    chosen = inputs[first:stop]
    least, most = _REMOTE_STRIDES if any(file.is_remote for file in chosen) else _LOCAL_STRIDES
    ideal = max(sum(file.size for file in chosen) // (_UNITS_WANTED * parts), 1)
    return Share((first, 0), (stop, 0), min(max(1 << (ideal.bit_length() - 1), least), most))


class Units:
    """The units of a share, in the order in which they are read."""

    def __init__(self, inputs: Sequence[Input], share: Share, shuffle: tuple[int, int] | None = None) -> None:
        """`shuffle` is a seed and an epoch."""
        chosen = inputs[share.first[0] : share.stop[0] + bool(share.stop[1])]
        file_sizes = np.array([file.size for file in chosen], np.int64)
        splittable = np.array([file.splittable for file in chosen], bool)
        counts = np.where(splittable, np.maximum(-(-file_sizes // share.stride), 1), 1)
        local, pieces = np.repeat(np.arange(len(chosen)), counts), count_up(counts)
        numbers = local + share.first[0]
        left = file_sizes[local] - pieces * share.stride
        sizes = np.where(splittable[local], np.minimum(left, share.stride), left)
        order = np.flatnonzero(
            ((numbers > share.first[0]) | (pieces >= share.first[1]))
            & ((numbers < share.stop[0]) | (pieces < share.stop[1]))
        )
        if shuffle:  # by a hash, so that a unit keeps its place among the others when a mended file grows
            order = order[np.argsort(scramble(*shuffle, numbers[order], pieces[order]), kind="stable")]
        self.inputs, self.pieces, self.sizes = numbers[order], pieces[order], sizes[order]
        self.is_whole_file = counts[local][order] == 1

    def __len__(self) -> int:
        return len(self.inputs)

    def ids(self, start: int, stop: int) -> list[UnitId]:
        return list(zip(self.inputs[start:stop].tolist(), self.pieces[start:stop].tolist(), strict=True))

    def place_of(self, unit_id: UnitId) -> int | None:
        found = np.flatnonzero((self.inputs == unit_id[0]) & (self.pieces == unit_id[1]))
        return int(found[0]) if len(found) else None


def divide(inputs: Sequence[Input], share: Share, parts: int) -> list[Share]:
    """Consecutive runs of units of about equal size. No run is empty while there are units enough."""
    units = Units(inputs, share)
    starts = np.concatenate([[0], np.cumsum(units.sizes)])
    middles = (starts[:-1] + starts[1:]) / 2
    cuts = [0]
    for part in range(1, parts):
        nearest = int(np.searchsorted(middles, starts[-1] * part / parts))
        cuts.append(min(max(min(nearest, len(units) - (parts - part)), cuts[-1] + 1), len(units)))
    edges = [units.ids(cut, cut + 1)[0] if cut < len(units) else share.stop for cut in cuts]
    return [Share(first, stop, share.stride) for first, stop in pairwise([*edges, share.stop])]


def apportion(total: int, weights: Sequence[int], step: int = 1) -> list[int]:
    """Divide `total` exactly, in multiples of `step` but for the last share that is not empty.

    >>> apportion(103, [1, 2, 0], step=10)
    [30, 73, 0]
    """
    weights = weights if any(weights) else [1] * len(weights)
    reached = np.cumsum([0, *weights]).tolist()
    edges = [total if weight == reached[-1] else total // step * weight // reached[-1] * step for weight in reached]
    return [stop - start for start, stop in pairwise(edges)]
