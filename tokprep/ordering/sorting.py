"""Sorting a table of any size by its keys. The order depends on none of the sizes here."""

import shutil
from collections.abc import Iterator

import numpy as np

from tokprep import tables
from tokprep.arrays import FileArray
from tokprep.storage.places import Place
from tokprep.tables import Array

_BITS = 8
_BUCKETS = 1 << _BITS
_AT_ONCE = 1 << 16


class Sorter:
    """A radix sort. Beyond `in_memory` entries, it deals them into files by the next bits of the key."""

    def __init__(self, place: Place, in_memory: int, depth: int = 0) -> None:
        self._place, self._in_memory, self._depth = place, in_memory, depth
        self._held: list[Array] = []
        self._held_count = 0
        self._dealt = np.zeros(_BUCKETS, np.int64)
        self._dtype = tables.ENTRY

    def add(self, table: Array) -> None:
        self._held += [table] if len(table) else []
        self._held_count += len(table)
        if self._held_count > self._in_memory and self._depth * _BITS < 64:
            self._deal()

    def in_order(self, skip: int = 0) -> Iterator[Array]:
        """All that was added. After that, it is empty."""
        if not self._dealt.any():
            table = self._take_held()
            order = np.argsort(table["key"], kind="stable") if len(table) else table
            yield from (table.take(order[start : start + _AT_ONCE]) for start in range(skip, len(table), _AT_ONCE))
            return
        self._deal()
        for bucket, count in enumerate(self._dealt.tolist()):
            if skip < count:
                inner = Sorter(self._place / "bucket", self._in_memory, self._depth + 1)
                stored = FileArray(self._place.folder / str(bucket), self._dtype, 0, count)
                for start in range(0, count, self._in_memory):
                    inner.add(stored[start : start + self._in_memory])
                yield from inner.in_order(skip)
            skip = max(skip - count, 0)
        self.clear()

    def clear(self) -> None:
        if self._dealt.any():
            shutil.rmtree(self._place.folder, ignore_errors=True)
        self._dealt[:] = 0

    def _deal(self) -> None:
        if not len(table := self._take_held()):
            return
        buckets = (table["key"] >> np.uint64(64 - _BITS * (self._depth + 1))).astype(np.uint8)
        table, counts = table.take(np.argsort(buckets, kind="stable")), np.bincount(buckets, minlength=_BUCKETS)
        with self._place.named_in_errors():
            self._place.folder.mkdir(parents=True, exist_ok=True)
            for bucket, entries in enumerate(np.split(table, np.cumsum(counts)[:-1])):
                if len(entries):
                    with (self._place.folder / str(bucket)).open("ab") as file:
                        file.write(tables.as_bytes(entries).data)
        self._dealt += counts
        self._dtype = table.dtype

    def _take_held(self) -> Array:
        held, self._held, self._held_count = self._held, [], 0
        return tables.join(held)
