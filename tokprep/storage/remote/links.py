"""Where a file's bytes really are. The Hub counts each redirect against a limit, so a job's workers share them.

A link is signed, which makes it a secret. So it is kept in memory alone.
"""

import mmap
import multiprocessing
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from tokprep.inputs import Input

_SLOT_BYTES = 8 << 10  # servers take no longer URL
_MOST_SLOTS = 1 << 15  # further files share them
_MOST_LOCKS = 64


@dataclass
class Link:
    """Its slot holds the file's number and the URL."""

    slot: memoryview
    lock: AbstractContextManager[Any]
    number: int = 0

    def get(self, find: Callable[[], str] = str) -> str:
        """The known URL, or else the one from `find`. Whoever else needs it waits for that."""
        with self.lock:
            return self._read() or self._write(find())

    def forget(self, url: str) -> None:
        """Unless another has replaced it already."""
        with self.lock:
            if self._read() == url:
                self._write("")

    def _read(self) -> str:
        number, _, url = bytes(self.slot).partition(b"\0")[0].decode().partition(" ")
        return url if number == str(self.number) else ""

    def _write(self, url: str) -> str:
        if len(content := f"{self.number} {url}\0".encode()) <= _SLOT_BYTES:
            self.slot[: len(content)] = content
        return url


class _Table:
    def __init__(self, paths: list[str]) -> None:
        self.numbers = {path: number for number, path in enumerate(paths)}
        self._memory = memoryview(mmap.mmap(-1, min(len(paths), _MOST_SLOTS) * _SLOT_BYTES))
        self._locks = [multiprocessing.get_context("fork").Lock() for _ in paths[:_MOST_LOCKS]]

    def link(self, number: int) -> Link:
        start = number % _MOST_SLOTS * _SLOT_BYTES
        return Link(self._memory[start : start + _SLOT_BYTES], self._locks[number % _MOST_LOCKS], number)


_tables: list[_Table] = []


@contextmanager
def sharing(inputs: Iterable[Input]) -> Iterator[None]:
    """Enter it before the workers are forked."""
    if not (paths := [file.path for file in inputs if file.is_remote]):
        yield
        return
    _tables.append(table := _Table(paths))
    try:
        yield
    finally:
        _tables.remove(table)


def link_of(path: str) -> Link:
    """Outside a job, it is the caller's own."""
    for table in reversed(_tables):
        if (number := table.numbers.get(path)) is not None:
            return table.link(number)
    return Link(memoryview(bytearray(_SLOT_BYTES)), threading.Lock())
