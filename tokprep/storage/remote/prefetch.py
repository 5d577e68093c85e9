"""Downloading in threads of a worker what that worker is going to decode.

It is only ever a short cut. What was not foreseen, or has not yet begun, the reader fetches by itself; and a failed
download keeps its error until the reader gets there.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import IO, cast

from tokprep.inputs import Input, Unit
from tokprep.storage.remote.file import RemoteFile
from tokprep.storage.remote.http import Response

MOST_BYTES = 2 << 20
_LEAST_BYTES = 64 << 10
_FREE_GAP_BYTES = 16 << 10


class NoRanges(Exception):
    """The server sends the whole file for every piece."""


@dataclass(eq=False)
class Piece:
    start: int
    stop: int
    content: Future[bytes] | None = None
    is_dropped: bool = False

    def fetch(self, file: Input) -> bytes:
        with _PieceOfFile(file, self) as remote:
            remote.seek(self.start)
            return remote.read(self.stop - self.start)

    def drop(self) -> None:
        self.is_dropped = True
        if self.content:
            self.content.cancel()


def cut(ranges: Iterable[range], expected_bytes: float) -> list[Piece]:
    """Join neighbours where the gap adds little, and cut what is long. Pieces start small if little is expected.

    >>> found = cut([range(0, 9), range(20, 30), range(10**6, 4 * 10**6)], float("inf"))
    >>> [(piece.start, piece.stop) for piece in found]
    [(0, 30), (1000000, 3097152), (3097152, 4000000)]
    """
    joined: list[range] = []
    for wanted in filter(None, ranges):
        if joined and 0 <= wanted.start - joined[-1].stop <= max(len(wanted) // 8, _FREE_GAP_BYTES):
            wanted = range(joined.pop().start, wanted.stop)
        joined.append(wanted)
    pieces, done = [], 0
    for wanted in joined:
        while wanted:
            size = min(int(min(max(expected_bytes / 4, done / 4, _LEAST_BYTES), MOST_BYTES)), len(wanted))
            pieces.append(Piece(wanted.start, wanted.start + size))
            wanted, done = wanted[size:], done + size
    return pieces


class _PieceOfFile(RemoteFile):
    def __init__(self, file: Input, piece: Piece) -> None:
        super().__init__(file, piece.stop)
        self._piece = piece

    def _try_read_part(self, stop: int) -> memoryview:
        if self._piece.is_dropped:  # or its retries would keep a connection from the others for minutes
            raise CancelledError
        return super()._try_read_part(stop)

    def _check_response(self, response: Response) -> None:
        if not response.is_range and self._piece.start:
            response.close()
            raise NoRanges


_BYTES_FOR_A_CONNECTION = 4 * MOST_BYTES
_USUAL_SHARES = 4
_KEPT_PIECES = 4  # readers come back to a file's head, and go to and fro between columns

current: ContextVar["Ahead | None"] = ContextVar("ahead", default=None)
"""Set around a source's `read`, which need not know of it."""


def open_unit(unit: Unit) -> RemoteFile:
    ahead = current.get()
    return (ahead and ahead.open(unit)) or RemoteFile(unit.input, unit.end)


class Downloads:
    """One worker's threads, and the memory that its reads share. The reader's own connection counts as one."""

    def __init__(self, connections: int) -> None:
        self.threads = ThreadPoolExecutor(connections - 1)
        self.begun: set[Ahead] = set()
        self._bytes = connections * _BYTES_FOR_A_CONNECTION

    @property
    def share(self) -> int:
        return self._bytes // max(len(self.begun), _USUAL_SHARES)


@dataclass(eq=False)
class _Download:
    unit: Unit
    find_ranges: Callable[[IO[bytes]], Iterable[range]]
    pieces: Future[list[Piece]] | None = None  # those that the reader has not yet touched

    @property
    def known_pieces(self) -> list[Piece] | None:
        plan = self.pieces
        return plan.result() if plan and plan.done() and not plan.cancelled() and not plan.exception() else None


@dataclass(eq=False)
class Ahead:
    """The downloads for some units that will be read in order. They begin when told to, or when one is opened."""

    downloads: Downloads
    expected_bytes: float  # after these, the reading may well stop
    _waiting: deque[_Download] = field(default_factory=deque)
    _taken_bytes: int = 0
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def add(self, unit: Unit, find_ranges: Callable[[IO[bytes]], Iterable[range]]) -> None:
        """`find_ranges` names the bytes that the reader will ask for, in their order. It may look into the file."""
        self._waiting.append(_Download(unit, find_ranges))

    def begin(self) -> None:
        self.downloads.begun.add(self)
        self._fill()

    def open(self, unit: Unit) -> RemoteFile | None:
        download = next((download for download in self._waiting if download.unit == unit), None)
        if not download:
            return None
        self._drop(until=download)
        self.begin()
        assert download.pieces
        if download.pieces.cancel():
            download.pieces = _done(self._plan(download))
            self._fill()
        return _FetchedFile(unit, self, download.pieces.result())

    def take(self, unit: Unit, pieces: list[Piece], piece: Piece, asked_bytes: int) -> bytes:
        with self._lock:
            pieces.remove(piece)
            self._taken_bytes += piece.stop - piece.start
            has_begun = piece.content and not piece.content.cancel()
            self._fill(asked_bytes)
        return piece.content.result() if has_begun and piece.content else piece.fetch(unit.input)

    def close(self) -> None:
        self._drop(until=None)
        self.downloads.begun.discard(self)

    def _fill(self, asked_bytes: int = 0) -> None:
        """Past what was expected, it stays ahead by a quarter of what has been read."""
        with self._lock:
            useful = max(self.expected_bytes - self._taken_bytes, self._taken_bytes / 4, asked_bytes, 1)
            room, submit = min(useful, self.downloads.share), self.downloads.threads.submit
            for download in self._waiting:
                if room <= 0:
                    return
                if not download.pieces:
                    download.pieces = submit(self._plan, download)
                    download.pieces.add_done_callback(lambda plan: None if plan.cancelled() else self._fill())
                if (pieces := download.known_pieces) is None:
                    room -= download.unit.size
                for piece in pieces or ():
                    if room <= 0:
                        return
                    piece.content = piece.content or submit(piece.fetch, download.unit.input)
                    room -= piece.stop - piece.start

    def _plan(self, download: _Download) -> list[Piece]:
        source = download.unit.input
        with RemoteFile(source, download.unit.end) as file:
            ranges = download.find_ranges(cast(IO[bytes], file))
            return cut((range(max(one.start, 0), min(one.stop, source.size)) for one in ranges), self.expected_bytes)

    def _drop(self, until: _Download | None) -> None:
        with self._lock:
            while self._waiting and self._waiting[0] is not until:
                download = self._waiting.popleft()
                if download.pieces:
                    download.pieces.cancel()
                for piece in download.known_pieces or ():
                    piece.drop()


class _FetchedFile(RemoteFile):
    def __init__(self, unit: Unit, ahead: Ahead, pieces: list[Piece]) -> None:
        super().__init__(unit.input, unit.end)
        self._unit, self._ahead, self._pieces = unit, ahead, pieces
        self._kept: deque[tuple[int, bytes]] = deque(maxlen=_KEPT_PIECES)

    def _read_part(self, stop: int) -> memoryview:
        position = self._position
        for start, content in self._kept:
            if start <= position < start + len(content):
                return memoryview(content)[position - start : stop - start]
        if piece := next((piece for piece in self._pieces if piece.start <= position < piece.stop), None):
            with suppress(NoRanges):
                self._kept.appendleft(
                    (piece.start, self._ahead.take(self._unit, self._pieces, piece, stop - piece.stop))
                )
                return self._read_part(stop)
            self._ahead.close()
            self._pieces = []
        return super()._read_part(stop)


def _done(pieces: list[Piece]) -> Future[list[Piece]]:
    future: Future[list[Piece]] = Future()
    future.set_result(pieces)
    return future
