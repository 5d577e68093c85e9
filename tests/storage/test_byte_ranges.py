"""Small reads ask the file system for their own bytes, and not for a whole block of it."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.support import write
from tokprep.storage.arrays import FileArray
from tokprep.storage.byte_ranges import read_range, read_records
from tokprep.storage.local_store import LocalStore

CONTENT = bytes(range(250)) * 400
KERNEL_COUNTERS = Path("/proc/thread-self/io")

READERS = {
    "range": lambda path: read_range(path, 50_001, 50_011).tobytes(),
    "records": lambda path: read_records(path, [50_001, 50_006], 5),
    "array": lambda path: FileArray(path, np.dtype("<u2"), 1, 40_000)[25_000:25_005].tobytes(),
    "store": lambda path: LocalStore(path.parent).read(path.name, 50_001, 50_011),
}


def bytes_read_by(function):
    """Count the bytes that the kernel returns to a function's reads. Reading the counter counts too."""
    before = KERNEL_COUNTERS.read_bytes()
    function()
    after = KERNEL_COUNTERS.read_bytes()
    return int(after.split()[1]) - int(before.split()[1]) - len(before)


@pytest.mark.skipif(not os.path.exists(KERNEL_COUNTERS), reason="the kernel does not count reads")
@pytest.mark.parametrize("reader", READERS)
def test_a_read_of_ten_bytes_fetches_ten_bytes(reader):
    path = write("file", CONTENT)
    assert READERS[reader](path) == CONTENT[50_001:50_011]
    assert bytes_read_by(lambda: READERS[reader](path)) == 10


def test_a_range_ends_with_its_file():
    path = write("file", b"abcdef")
    assert [read_range(path, start, 9).tobytes() for start in (4, 6, 8, 10)] == [b"ef", b"", b"", b""]
