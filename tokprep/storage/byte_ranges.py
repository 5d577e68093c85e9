"""Read parts of a local file, and ask the file system for those bytes alone.

Both `open` and `numpy.fromfile` read through a buffer as large as the file system's blocks. On a cluster a block has
up to 4 MiB, all of which would be fetched to read one row. So use this module unless a file is read from start to end.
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
    """Read `size` bytes at each of many offsets, and join them. Unlike a memory map, this holds on to no memory."""
    with path.open("rb", buffering=0) as file:
        descriptor = file.fileno()
        return b"".join([os.pread(descriptor, size, start) for start in starts])
