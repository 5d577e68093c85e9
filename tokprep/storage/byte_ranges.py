"""Read parts of a local file, and ask the file system for those bytes alone.

A file from `open` has a buffer as large as the file system's blocks, and so has `numpy.fromfile`. On a cluster those
are up to 4 MiB, all of which would be fetched to read one row. So whatever is not read from start to end is read here.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tokprep.tables import Array


def read_range(path: Path, start: int, stop: int) -> Array:
    """Return a range of a file's bytes as a new array. It is shorter if the file ends before `stop`."""
    content = np.empty(max(stop - start, 0), np.uint8)
    filled = 0
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while filled < len(content) and (size := file.readinto(content.data[filled:])):
            filled += size
    return content[:filled]


def read_records(path: Path, starts: Iterable[int], size: int) -> bytes:
    """Read `size` bytes at each of many offsets, and join them. Unlike a memory map, this keeps no pages."""
    with path.open("rb", buffering=0) as file:
        descriptor = file.fileno()
        return b"".join([os.pread(descriptor, size, start) for start in starts])
