"""Arrays in files, read a slice at a time so that memory stays flat."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tokprep.errors import TokprepError
from tokprep.tables import Array

BLOCK_ITEMS = 1 << 20


@dataclass(frozen=True)
class FileArray:
    path: Path
    dtype: np.dtype[Any]
    offset: int  # in bytes
    count: int

    @property
    def end(self) -> int:
        """In bytes."""
        return self.offset + self.count * self.dtype.itemsize

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, items: slice) -> Array:
        start, stop, _ = items.indices(self.count)
        found = np.fromfile(
            self.path, self.dtype, max(stop - start, 0), offset=self.offset + start * self.dtype.itemsize
        )
        if len(found) < stop - start:
            raise TokprepError(f"{self.path} is shorter than it should be. Copy or build it again.")
        return found

    def blocks(self) -> Iterator[Array]:
        """Items that are wider than ids come in smaller numbers."""
        step = BLOCK_ITEMS * 8 // max(self.dtype.itemsize, 8)
        return (self[start : start + step] for start in range(0, self.count, step))

    def map(self) -> Array:
        if not self.count:
            return np.empty(0, self.dtype)
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, (self.count,)))


def npy_header(dtype: np.dtype[Any], count: int) -> bytes:
    """As `numpy.save` writes it. NumPy leaves room for the count to grow, so the length depends on `dtype` alone."""
    npy: Any = np.lib.format  # which has no annotations before NumPy 2.4
    header = io.BytesIO()
    description = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": (count,)}
    npy.write_array_header_1_0(header, description)
    return header.getvalue()
