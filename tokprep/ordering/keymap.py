"""A map from well-mixed 64-bit keys to numbers, most of which may be on disk. No answer depends on the sizes here.

The newest keys are in a hash table. A full table becomes a run: a sorted file with a Bloom filter in memory.
"""

import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, pairwise
from pathlib import Path

import numpy as np

from tokprep.tables import Array, as_bytes

ABSENT = -1
TABLE_BITS = 22
"""The table has two to this many slots, of which it fills half."""

_PAIR = np.dtype([("key", "<u8"), ("value", "<i8")])
_PAGE = 128  # pairs that are read to look one up
_RUNS_IN_A_MERGE = 4
_MERGED_AT_ONCE = 1 << 18
_MOST_FILTER_BYTES = 256 << 20


class KeyMap:
    """No key is 0, and none is added twice."""

    def __init__(self, folder: Path) -> None:
        self._paths = (folder / str(number) for number in count())
        self._table, self._filled = np.zeros(1 << TABLE_BITS, _PAIR), 0
        self._levels: list[list[_Run]] = []  # the runs of each are as large as a merge of those of the one before

    def get(self, keys: Array) -> Array:
        """This is quickest if they are sorted."""
        values, waiting, slots = np.full(len(keys), ABSENT), np.arange(len(keys)), self._slots(keys)
        while len(waiting):
            held = self._table.take(slots, mode="wrap")
            found = held["key"] == keys[waiting]
            values[waiting[found]] = held["value"][found]
            goes_on = ~found & (held["key"] != 0)
            waiting, slots = waiting[goes_on], slots[goes_on] + 1
        for run in (run for level in self._levels for run in level):
            run.look_up(keys, values)
        return values

    def add(self, keys: Array, values: Array) -> None:
        while len(keys):
            room = len(self._table) // 2 - self._filled
            self._insert(keys[:room], values[:room])
            keys, values = keys[room:], values[room:]
            if self._filled == len(self._table) // 2:
                self._spill()

    def _slots(self, keys: Array) -> Array:
        """By the low bits, as any stretch of sorted keys has to spread over the table."""
        return (keys & np.uint64(len(self._table) - 1)).astype(np.int64)

    def _insert(self, keys: Array, values: Array) -> None:
        self._filled += len(keys)
        held, slots = self._table["key"], self._slots(keys)
        while len(keys):
            is_free = held[slots] == 0
            held[slots[is_free]] = keys[is_free]
            won = held[slots] == keys  # several may have wanted one slot
            self._table["value"][slots[won]] = values[won]
            keys, values, slots = keys[~won], values[~won], (slots[~won] + 1) % len(held)

    def _spill(self) -> None:
        slots = np.flatnonzero(self._table["key"])
        slots = slots.take(np.argsort(self._table["key"][slots]))
        pieces = np.array_split(slots, len(slots) // _MERGED_AT_ONCE + 1)
        run = _Run(next(self._paths), map(self._table.take, pieces), len(slots))
        self._table.view(np.uint8).fill(0)
        self._filled = 0
        for level in self._levels:
            level.append(run)
            if len(level) < _RUNS_IN_A_MERGE:
                return
            run = _Run.merge(next(self._paths), level)
            level.clear()
        self._levels.append([run])


class _Run:
    def __init__(self, path: Path, pieces: Iterable[Array], size: int) -> None:
        """`size` is a multiple of a page, or less than one."""
        self._path, self._size, self._page = path, size, min(_PAGE, size)
        # In pages of its own: on the heap, a filter that a merge has freed would leave a hole.
        self._filter = np.frombuffer(mmap.mmap(-1, _filter_bytes(size) // 8 * 8 + 8, mmap.MAP_PRIVATE), np.uint64)
        fences, written = [], 0
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for pairs in pieces:
                file.write(as_bytes(pairs).data)
                np.bitwise_or.at(self._filter, *self._marks(np.ascontiguousarray(pairs["key"])))
                fences.append(pairs["key"][-written % self._page :: self._page].copy())
                written += len(pairs)
        self._fences = np.concatenate(fences)  # the first key of each page

    @classmethod
    def merge(cls, path: Path, runs: Sequence["_Run"]) -> "_Run":
        """This uses them up."""
        size = sum(run._size for run in runs)
        stretches = size // _MERGED_AT_ONCE + 1
        edges = [(1 << 64) * number // stretches for number in range(stretches + 1)]

        def pieces() -> Iterator[Array]:
            for low, stop in pairwise(edges):
                pairs = np.concatenate([run._between(np.uint64(low), np.uint64(stop - 1)) for run in runs]).view(_PAIR)
                yield pairs.take(np.argsort(pairs["key"], kind="stable"))

        for run in runs:
            del run._filter
        merged = cls(path, pieces(), size)
        for run in runs:
            run._path.unlink()
        return merged

    def look_up(self, keys: Array, values: Array) -> None:
        """Fill in the values of those keys that it has."""
        words, bits = self._marks(keys)
        if not len(maybe := np.flatnonzero(self._filter.take(words) & bits == bits)):
            return
        pages = np.maximum(self._fences.searchsorted(keys[maybe], "right") - 1, 0)
        pairs = read_rows(self._path, np.dtype((_PAIR, self._page)), pages)
        asked, places = np.nonzero(pairs["key"] == keys[maybe, None])
        values[maybe[asked]] = pairs["value"][asked, places]

    def _between(self, low: np.uint64, high: np.uint64) -> Array:
        """As bytes, which are quicker to join."""
        first, stop = max(int(self._fences.searchsorted(low)) - 1, 0), int(self._fences.searchsorted(high, "right"))
        pairs = np.fromfile(self._path, _PAIR, (stop - first) * self._page, offset=first * self._page * _PAIR.itemsize)
        return as_bytes(pairs[pairs["key"].searchsorted(low) : pairs["key"].searchsorted(high, "right")])

    def _marks(self, keys: Array) -> tuple[Array, Array]:
        """Each key sets four bits in one word of the filter."""
        words = (keys >> np.uint64(32)) * np.uint64(len(self._filter)) >> np.uint64(32)
        return words.view(np.int64), _BITS.take(keys.astype(np.uint16)) | _BITS.take((keys >> 12).astype(np.uint16))


def _filter_bytes(keys: int) -> int:
    """Large runs hold nearly all keys and get a look-up no more often, so their filters are the ones to spare."""
    bits_for_a_key = 12 if keys < 1 << 25 else 8 if keys < 1 << 27 else 6  # about 1%, 3% and 7% of absent keys pass
    return min(keys * bits_for_a_key // 8, _MOST_FILTER_BYTES)


_BITS = np.bitwise_or(*(np.uint64(1) << (np.arange(1 << 16, dtype=np.uint64) >> shift) % 64 for shift in (0, 6)))


def read_rows(path: Path, dtype: np.dtype[np.void], rows: Array) -> Array:
    """Unlike a mapping, this leaves none of the file's pages in the process."""
    with path.open("rb", buffering=0) as file:
        descriptor, size = file.fileno(), dtype.itemsize
        return np.frombuffer(b"".join([os.pread(descriptor, size, at) for at in (rows * size).tolist()]), dtype)
