"""Files appear whole, by rename after fsync, or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO

from tokprep.errors import TokprepError, visible

WORK = ".tokprep"
"""The hidden folder for everything that only resuming and repairing need."""


def sync(path: Path, *, evict: bool = False) -> None:
    """Flush a file, or a folder's list of names. With `evict`, it then leaves the page cache."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if evict and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


def start_sync(file: IO[bytes], start: int, size: int) -> None:
    """Have the disk begin on what was just written, so that a later `sync` has little to wait for."""
    file.flush()
    if hasattr(os, "posix_fadvise"):  # on dirty pages, Linux takes this advice to mean that
        os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)


def sync_existing(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            sync(path)


@contextmanager
def writing(folder: Path, name: str) -> Iterator[IO[bytes]]:
    """Write a file of an output. The caller holds the folder's lock."""
    draft, target = folder / WORK / "draft", inside(folder, name)
    with draft.open("wb") as file:
        yield file
    sync(draft)
    target.parent.mkdir(parents=True, exist_ok=True)
    os.replace(draft, target)
    sync(target.parent)


def write(folder: Path, name: str, content: bytes) -> None:
    with writing(folder, name) as file:
        file.write(content)


def has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def inside(folder: Path, name: str) -> Path:
    """A file that a manifest or a journal names. Those may come from a stranger, so it must not lead elsewhere."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts or not relative.parts or "\0" in name:
        raise _leads_out(folder, name)
    path = folder
    for part in relative.parts:
        path /= part
        # A download from the Hub is a folder of links into a `blobs` folder of the same repository.
        if path.is_symlink() and not any(path.resolve().is_relative_to(root) for root in _homes(folder.resolve())):
            raise _leads_out(folder, name)
    return path


def _homes(folder: Path) -> Iterable[Path]:
    return [folder, *(parent.parent / "blobs" for parent in folder.parents if parent.name == "snapshots")]


def _leads_out(folder: Path, name: str) -> TokprepError:
    return TokprepError(f"{folder} names a file outside itself, {visible(name)}. Get a sound copy of the folder.")
