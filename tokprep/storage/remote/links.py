"""Share the download links of a job's remote files between its workers.

A file's URL often redirects to a signed link on a CDN. The Hub counts each such redirect against a rate limit, so the
first worker that needs a file stores its link for the others. A signed link is a secret, and stays in shared memory.

Every job imports this module, so it imports no HTTP library itself.
"""

import mmap
import multiprocessing
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from tokprep.inputs import Input

_SLOT_BYTES = 8 << 10  # Servers accept no longer URL.
_MAX_SLOTS = 1 << 15  # With more files than this, several take turns in a slot.
_MAX_LOCKS = 64


@dataclass
class Link:
    """The cached download link of one file.

    Its slot holds the file's number, a space, the URL and a zero byte. The number shows whether another file has
    taken the slot since.
    """

    slot: memoryview
    lock: AbstractContextManager[Any]
    file_number: int = 0

    def get(self) -> str:
        """Return the link, or "" if none is known."""
        with self.lock:
            return self._read()

    def get_or_find(self, find: Callable[[], str]) -> str:
        """Return the link, and call `find` for it if none is known. Other workers wait for that call's result."""
        with self.lock:
            url = self._read()
            if not url:
                url = find()
                self._write(url)
            return url

    def forget(self, url: str) -> None:
        """Remove a link that no longer works, unless another worker has replaced it already."""
        with self.lock:
            if self._read() == url:
                self._write("")

    def _read(self) -> str:
        text = bytes(self.slot).partition(b"\0")[0].decode()
        number, _, url = text.partition(" ")
        return url if number == str(self.file_number) else ""

    def _write(self, url: str) -> None:
        content = f"{self.file_number} {url}\0".encode()
        if len(content) <= _SLOT_BYTES:
            self.slot[: len(content)] = content


class _LinkTable:
    """The links of one job, in memory that forked workers share."""

    def __init__(self, paths: list[str]) -> None:
        self._file_numbers = {path: number for number, path in enumerate(paths)}
        self._memory = memoryview(mmap.mmap(-1, min(len(paths), _MAX_SLOTS) * _SLOT_BYTES))
        self._locks = [multiprocessing.get_context("fork").Lock() for _ in paths[:_MAX_LOCKS]]

    def link_of(self, path: str) -> Link | None:
        number = self._file_numbers.get(path)
        if number is None:
            return None
        start = number % _MAX_SLOTS * _SLOT_BYTES
        return Link(self._memory[start : start + _SLOT_BYTES], self._locks[number % _MAX_LOCKS], number)


_tables: list[_LinkTable] = []


@contextmanager
def sharing(inputs: Iterable[Input]) -> Iterator[None]:
    """Make the workers that are forked in this block share the inputs' links, and agree on signing S3 requests."""
    paths = [file.path for file in inputs if file.is_remote]
    if not paths:
        yield
        return
    if any(path.startswith("s3://") for path in paths):
        from tokprep.storage.remote import s3

        s3.decide_on_signing()  # A job that runs one part may not have listed its inputs.
    table = _LinkTable(paths)
    _tables.append(table)
    try:
        yield
    finally:
        _tables.remove(table)


def link_of(path: str) -> Link:
    """Return a file's shared link. For a file of no running job, return a new link that only the caller has."""
    for table in reversed(_tables):
        if link := table.link_of(path):
            return link
    return Link(memoryview(bytearray(_SLOT_BYTES)), threading.Lock())
