"""Sort a table of any size by its field `key`, in bounded memory. The result depends on none of the sizes here."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tokprep import tables
from tokprep.storage.arrays import FileArray
from tokprep.storage.fencing import make_folder
from tokprep.storage.labelled_folders import LabelledFolder
from tokprep.tables import Array

_KEY_BITS = 64
_ENTRIES_PER_TABLE = 1 << 16


class Sorter:
    """A stable external radix sort.

    Up to `in_memory` entries are sorted in memory. Beyond that, they are spilled into 256 bucket files under `scratch`,
    by the key's first byte: 0x01ff... goes into file 1, and 0x0200... into file 2. Each file is then sorted in turn
    by another `Sorter`, which spills by the second byte if it has to. `depth` is the number of bytes already used.
    With fewer `bucket_bits`, there are fewer files, and each level uses less than a byte.
    """

    def __init__(self, scratch: LabelledFolder, in_memory: int, bucket_bits: int = 8, depth: int = 0) -> None:
        self._scratch = scratch
        self._in_memory = in_memory
        self._bucket_bits = bucket_bits
        self._bucket_count = 1 << bucket_bits
        self._depth = depth
        self._held: list[Array] = []
        self._held_count = 0
        self._spilled_counts = np.zeros(self._bucket_count, np.int64)  # The entries in each bucket's file.
        self._dtype = tables.ENTRY

    def add(self, table: Array) -> None:
        """Add entries to those that are to be sorted."""
        if len(table):
            self._held.append(table)
        self._held_count += len(table)
        has_unused_bits = self._depth * self._bucket_bits < _KEY_BITS
        if self._held_count > self._in_memory and has_unused_bits:
            self._spill()

    def in_order(self, skip: int = 0) -> Iterator[Array]:
        """Yield the sorted entries as tables, without the first `skip`. The sorter is empty afterwards."""
        if self._spilled_counts.any():
            yield from self._sort_buckets(skip)
            return
        table = self._take_held()
        if len(table):
            order = np.argsort(table["key"], kind="stable")
            for start in range(skip, len(table), _ENTRIES_PER_TABLE):
                yield table.take(order[start : start + _ENTRIES_PER_TABLE])

    def clear(self) -> None:
        """Remove the bucket files."""
        if self._spilled_counts.any():
            shutil.rmtree(self._scratch.folder, ignore_errors=True)
        self._spilled_counts[:] = 0

    def _sort_buckets(self, skip: int) -> Iterator[Array]:
        self._spill()
        for bucket, count in enumerate(self._spilled_counts.tolist()):
            if skip < count:
                inner = Sorter(self._scratch / "bucket", self._in_memory, self._bucket_bits, self._depth + 1)
                stored = FileArray(self._bucket_path(bucket), self._dtype, 0, count)
                for start in range(0, count, self._in_memory):
                    inner.add(stored[start : start + self._in_memory])
                yield from inner.in_order(skip)
            skip = max(skip - count, 0)
        self.clear()

    def _spill(self) -> None:
        """Append the entries in memory to their buckets' files."""
        table = self._take_held()
        if not len(table):
            return
        shift = np.uint64(_KEY_BITS - self._bucket_bits * (self._depth + 1))
        buckets = (table["key"] >> shift).astype(np.uint8) & (self._bucket_count - 1)
        table = table.take(np.argsort(buckets, kind="stable"))
        counts = np.bincount(buckets, minlength=self._bucket_count)
        pieces = np.split(table, np.cumsum(counts)[:-1])
        self._append_to_buckets({bucket: entries for bucket, entries in enumerate(pieces) if len(entries)})
        self._spilled_counts += counts
        self._dtype = table.dtype

    def _bucket_path(self, bucket: int) -> Path:
        return self._scratch.folder / str(bucket)

    def _append_to_buckets(self, by_bucket: dict[int, Array]) -> None:
        with self._scratch.named_in_errors():
            make_folder(self._scratch.folder)
            for bucket, entries in by_bucket.items():
                with self._bucket_path(bucket).open("ab") as file:
                    file.write(tables.as_bytes(entries).data)

    def _take_held(self) -> Array:
        held, self._held = self._held, []
        self._held_count = 0
        return tables.join(held)
