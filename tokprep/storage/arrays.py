"""Read arrays in local files a slice at a time, so that memory stays flat however large they are."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tokprep.errors import TokprepError
from tokprep.storage.byte_ranges import read_range
from tokprep.tables import Array

BLOCK_ITEMS = 1 << 20


@dataclass(frozen=True)
class FileArray:
    """An array of `count` items that starts at byte `offset` of a file. Slicing it reads them into a NumPy array."""

    path: Path
    dtype: np.dtype[Any]
    offset: int
    count: int

    @property
    def end(self) -> int:
        """The byte of the file at which the array ends."""
        return self.offset + self.count * self.dtype.itemsize

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, items: slice) -> Array:
        start, stop, _ = items.indices(self.count)
        first_byte = self.offset + start * self.dtype.itemsize
        size = max(stop - start, 0) * self.dtype.itemsize
        content = read_range(self.path, first_byte, first_byte + size)
        if len(content) < size:
            raise TokprepError(f"{self.path} is shorter than it should be. Copy or build it again.")
        return content.view(self.dtype)

    def blocks(self) -> Iterator[Array]:
        """Yield the whole array in slices of `BLOCK_ITEMS`. Items of over 8 bytes come in shorter slices."""
        step = BLOCK_ITEMS * 8 // max(self.dtype.itemsize, 8)
        return (self[start : start + step] for start in range(0, self.count, step))

    def map(self) -> Array:
        """Return the whole array, memory-mapped and read-only."""
        if not self.count:  # An empty range cannot be mapped.
            return np.empty(0, self.dtype)
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, (self.count,)))


def npy_header(dtype: np.dtype[Any], count: int) -> bytes:
    """Return the header that `numpy.save` writes for a flat array.

    NumPy leaves room for the count to grow, so the header's length depends on `dtype` alone.
    """
    npy: Any = np.lib.format  # It has no annotations before NumPy 2.4.
    header = io.BytesIO()
    description = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": (count,)}
    npy.write_array_header_1_0(header, description)
    return header.getvalue()
