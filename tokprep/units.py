"""Cutting inputs into units, and sharing those between parts. The cuts depend on sizes and settings alone."""

from collections.abc import Sequence
from itertools import pairwise

import msgspec
import numpy as np

from tokprep.hashing import scramble
from tokprep.inputs import Input, Unit
from tokprep.tables import Array, count_up

UnitId = tuple[int, int]
"""An input's number, and a piece of it."""

# Shuffled orders follow from these, so they may never change.
_UNITS_WANTED = 32
_LOCAL_STRIDES = 64 << 10, 8 << 20
_REMOTE_STRIDES = 4 << 20, 32 << 20

_MOST_UNITS_IN_A_GROUP = 512


class Share(msgspec.Struct, omit_defaults=True):
    """The units of one source that a partition reads."""

    first: UnitId
    stop: UnitId
    stride: int  # bytes to a piece
    key_range: tuple[int, int] | None = None  # keep only the documents whose key is in this one of so many ranges
    held_out_only: bool = False  # keep only those for validation

    def unit(self, inputs: Sequence[Input], unit_id: UnitId) -> Unit:
        file, start = inputs[unit_id[0]], unit_id[1] * self.stride
        return Unit(file, start, start + self.stride) if file.splittable else Unit(file, 0, file.size)

    @property
    def input_numbers(self) -> range:
        """The inputs of which it has any unit."""
        return range(self.first[0], self.stop[0] + bool(self.stop[1]))

    def files(self, inputs: Sequence[Input]) -> Sequence[Input]:
        return inputs[self.input_numbers.start : self.input_numbers.stop]


def whole(inputs: Sequence[Input], first: int, stop: int, parts: int = 1) -> Share:
    """All of the inputs from `first` up to `stop`, cut finely enough to keep workers and parts busy."""
    chosen = inputs[first:stop]
    least, most = _REMOTE_STRIDES if any(file.is_cut_as_remote for file in chosen) else _LOCAL_STRIDES
    ideal = max(sum(file.size for file in chosen) // (_UNITS_WANTED * parts), 1)
    return Share((first, 0), (stop, 0), min(max(1 << (ideal.bit_length() - 1), least), most))


class Units:
    """The units of a share, in the order in which they are read."""

    def __init__(self, inputs: Sequence[Input], share: Share, shuffle: tuple[int, int] | None = None) -> None:
        """`shuffle` is a seed and an epoch."""
        chosen = share.files(inputs)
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
        self.starts = np.concatenate([[0], np.cumsum(self.sizes)])  # in bytes; the last is the total

    def __len__(self) -> int:
        return len(self.inputs)

    def ids(self, start: int, stop: int) -> list[UnitId]:
        return list(zip(self.inputs[start:stop].tolist(), self.pieces[start:stop].tolist(), strict=True))

    def place_of(self, unit_id: UnitId) -> int | None:
        found = np.flatnonzero((self.inputs == unit_id[0]) & (self.pieces == unit_id[1]))
        return int(found[0]) if len(found) else None

    def groups(self, size: int) -> Array:
        """Where to cut the units into runs of about `size` bytes. A file that grows a little moves few of the cuts."""
        middles = (self.starts[:-1] + self.sizes // 2) // size
        opens = (np.diff(middles, prepend=-1) != 0) | (np.arange(len(self)) % _MOST_UNITS_IN_A_GROUP == 0)
        return np.append(np.flatnonzero(opens), len(self))


def digests(table: Array) -> list[tuple[UnitId, int]]:
    """A digest for each unit's run of entries. The digests of consecutive runs add up, modulo 2**64."""
    inputs, pieces = table["input"], table["piece"]
    starts = np.flatnonzero(np.concatenate([[True], (inputs[1:] != inputs[:-1]) | (pieces[1:] != pieces[:-1])]))
    sums = np.add.reduceat(scramble(table["hash"] + table["ordinal"]), starts)
    return list(zip(zip(inputs[starts].tolist(), pieces[starts].tolist(), strict=True), sums.tolist(), strict=True))


def divide(inputs: Sequence[Input], share: Share, parts: int) -> list[Share]:
    """Consecutive runs of units of about equal size. No run is empty while there are units enough."""
    units = Units(inputs, share)
    starts = units.starts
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
