"""A piece is the stretch of a remote file that one request fetches ahead of its reader."""

from collections.abc import Iterable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass

from tokprep.inputs import Input
from tokprep.storage.remote.file import RemoteFile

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

    def _receive(self, stop: int) -> memoryview:
        if self._piece.is_dropped:  # or its retries would keep a connection from the others for minutes
            raise CancelledError
        return super()._receive(stop)

    def _request(self, stop: int) -> None:
        super()._request(stop)
        if self._ignores_ranges and self._piece.start:
            raise NoRanges
