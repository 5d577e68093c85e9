"""Getting written bytes onto the disk, so that they outlive a crash of the machine."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO


def sync(path: Path, *, evict: bool = False) -> None:
    """Flush a file, or a folder's list of names, to disk. With `evict`, also drop the file from the page cache."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if evict and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


def start_sync(file: IO[bytes], start: int, size: int) -> None:
    """Start writing a range of a file to disk in the background, so that a later `sync` has little to wait for."""
    file.flush()
    if hasattr(os, "posix_fadvise"):  # For dirty pages, Linux takes this advice as a request to write them.
        os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)


def sync_existing(paths: Iterable[Path]) -> None:
    """Flush files and folders to disk, and skip any that do not exist."""
    for path in paths:
        with suppress(FileNotFoundError):
            sync(path)
