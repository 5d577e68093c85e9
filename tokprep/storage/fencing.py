"""Keeps a process that has lost its lease from changing anything that its successor reads.

The *holder* of a lease may stall for minutes, be replaced, and then wake up. Checking the lease before each write is
not enough, as it may stall right after a check. Two things stop it, whatever it is doing:

1. It reaches the hidden folder only through its own symbolic link, such as `.tokprep-part-0.5f3a9c01 -> .tokprep`. A
   successor removes that link. From then on, the old holder can open, rename and delete nothing. It cannot publish
   either, as that renames a file from the hidden folder.
2. The old holder may still have files open. So before the successor appends to a file, it replaces the file by a copy.
"""

import errno
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

from tokprep.storage import durable

WORK = ".tokprep"
"""The hidden folder of an output, for everything that only resuming, repairing and growing need."""

STALLED = f"{WORK}/stalled"
"""This folder marks that a lease was taken from a holder that may still be alive. Finishing the output removes it."""

_LINK_NAME = re.compile(rf"{re.escape(WORK)}-[\w-]+\.[0-9a-f]{{8}}")
_MAX_CACHING_SECONDS = 60  # NFS remembers that a name is missing for up to this long.
_NO_SYMBOLIC_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


def make_link(folder: Path, lease_name: str) -> str:
    """Make a new holder's symbolic link to `WORK`, and return its name. Without such links, return `WORK` itself."""
    name = f"{WORK}-{lease_name}.{uuid.uuid4().hex[:8]}"
    try:
        (folder / name).symlink_to(WORK)
    except OSError as error:
        if error.errno not in _NO_SYMBOLIC_LINKS:
            raise
        return WORK
    return name


def links(folder: Path, lease_name: str = "*") -> list[Path]:
    """Return the links of a lease's holders, or by default those of all leases."""
    return [path for path in folder.glob(f"{WORK}-{lease_name}.*") if _LINK_NAME.fullmatch(path.name)]


def make_folder(path: Path) -> None:
    """Make a folder for work files or shards, with its parents.

    If the path leads through a holder's link that was removed, this raises `FileNotFoundError`. A folder with the
    link's name would let the old holder write again.

    Another machine may have just made the folder, while this machine still has "no such file" in its cache. The
    function then waits until the folder is visible here.
    """
    if path.is_dir():
        return
    if _LINK_NAME.fullmatch(path.name):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
    make_folder(path.parent)
    try:
        os.mkdir(path)
    except FileExistsError:
        deadline = time.monotonic() + _MAX_CACHING_SECONDS
        while not os.path.lexists(path) and time.monotonic() < deadline:
            time.sleep(0.1)
        if not path.is_dir():
            raise


def remove(path: Path) -> None:
    """Remove a file, a link or a folder. In a copy of an output, a link may have become a folder."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def replace_by_copies(paths: Iterable[Path]) -> None:
    """Give each file a new inode, so that writes through a descriptor which is still open no longer reach it."""
    files = [path for path in paths if path.is_file() and path.suffix != ".copy"]  # A kill may have left a copy.
    for path in files:
        copy = path.with_name(f".{path.name}.copy")
        copy.unlink(missing_ok=True)
        shutil.copyfile(path, copy)
        durable.sync(copy)
        os.replace(copy, path)
    durable.sync_existing({path.parent for path in files})
