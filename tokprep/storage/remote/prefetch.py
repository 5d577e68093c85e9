"""Download the bytes that a worker is going to read, in threads of that worker.

A `Prefetcher` is given the units that will be read, each of which is a file or a part of one. For each unit it asks
the file's format which byte ranges the reader needs, cuts the ranges into pieces, and downloads the first pieces in
parallel. Whenever the reader takes a piece, more are started.

Prefetching never changes a result. The reader downloads for itself whatever was not foreseen or has not started yet,
and a failed download raises its error only when the reader gets there.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import IO, cast

from tokprep.inputs import Input, Unit
from tokprep.storage.remote.file import RemoteFile
from tokprep.storage.remote.http import Response

FindRanges = Callable[[IO[bytes]], Iterable[range]]
"""Given the open file, return the byte ranges that its reader will ask for, in that order."""

_MIN_PIECE_BYTES = 64 << 10
_NEGLIGIBLE_GAP_BYTES = 16 << 10  # Downloading a gap this small is cheaper than another request.
_PIECES_PER_CONNECTION = 4
_MOST_SMALL_PIECES_PER_PIECE = 8  # Small files fill the memory as if they were larger, which keeps the queues short.
_RECENT_PIECES = 4  # So many stay in memory, as readers return to a file's header and alternate between its columns.

current_prefetcher: ContextVar["Prefetcher | None"] = ContextVar("current_prefetcher", default=None)
"""The pipeline sets this around a source's `read`, so that sources need not know about prefetching."""


def open_unit(unit: Unit) -> RemoteFile:
    """Open a unit's remote file, with its prefetched pieces if it has any."""
    prefetcher = current_prefetcher.get()
    prefetched_file = prefetcher.open(unit) if prefetcher else None
    return prefetched_file or RemoteFile(unit.input, unit.end)


class DownloadPool:
    """The download threads of one worker, and the memory that its prefetchers share.

    Args:
        connections: How many requests may be in flight. The reader's own counts as one.
        piece_bytes: The most that one request asks for.
    """

    def __init__(self, connections: int, piece_bytes: int) -> None:
        self.threads = ThreadPoolExecutor(connections - 1)
        self.piece_bytes = piece_bytes
        self.lock = threading.RLock()  # It guards the prefetchers too.
        self._memory_bytes = connections * _PIECES_PER_CONNECTION * piece_bytes
        self._active: dict[int, list[Prefetcher]] = {}  # By source, in the order in which they began.

    def add(self, prefetcher: "Prefetcher") -> None:
        with self.lock:
            of_source = self._active.setdefault(prefetcher.source, [])
            if prefetcher not in of_source:
                of_source.append(prefetcher)

    def remove(self, prefetcher: "Prefetcher") -> None:
        with self.lock:
            others = [other for other in self._active.pop(prefetcher.source, []) if other is not prefetcher]
            if others:
                self._active[prefetcher.source] = others

    def start_downloads(self, source: int) -> None:
        """Fill a source's share of the memory with the pieces that will be read first.

        Sources have equal shares. A source's prefetchers are usually read in the order in which they began, so the
        earlier ones are served first. One that is read out of turn gets an equal part of the share all the same.
        """
        with self.lock:
            prefetchers = list(self._active.get(source, ()))
            share = self._memory_bytes // max(len(self._active), 1)
            room = share
            for prefetcher in prefetchers:
                least = share // len(prefetchers) if prefetcher.is_being_read else 0
                # Even the first prefetcher leaves memory for the sources that begin after it.
                room -= prefetcher.fill(min(max(room, least), self._memory_bytes // 2))


@dataclass(eq=False)
class _Piece:
    """The range of a file that one request downloads."""

    start: int
    stop: int
    content: Future[bytes] | None = None  # None until a thread has been asked to download it.
    is_cancelled: bool = False

    @property
    def size(self) -> int:
        return self.stop - self.start

    def download(self, file: Input) -> bytes:
        with _PieceFile(file, self) as remote:
            remote.seek(self.start)
            return remote.read(self.size)

    def cancel(self) -> None:
        self.is_cancelled = True
        if self.content:
            self.content.cancel()


def _cut_into_pieces(ranges: Iterable[range], expected_bytes: float, max_bytes: int) -> list[_Piece]:
    """Join ranges that nearly touch, and cut those that are too long for one request.

    Here the first two ranges are joined, and the third is cut:

    >>> ranges = [range(0, 9), range(20, 30), range(1_000_000, 4_000_000)]
    >>> [(piece.start, piece.stop) for piece in _cut_into_pieces(ranges, float("inf"), 2_000_000)]
    [(0, 30), (1000000, 3000000), (3000000, 4000000)]

    If few bytes are expected to be read, the pieces start small and grow, so that little is downloaded in vain.
    """
    pieces = []
    bytes_so_far = 0
    for span in _join_neighbours(ranges):
        start = span.start
        while start < span.stop:
            preferred_size = max(expected_bytes / 4, bytes_so_far / 4, _MIN_PIECE_BYTES)
            size = int(min(preferred_size, max_bytes, span.stop - start))
            pieces.append(_Piece(start, start + size))
            start += size
            bytes_so_far += size
    return pieces


def _join_neighbours(ranges: Iterable[range]) -> list[range]:
    """Join each range to the one before it if the gap between them adds little. Empty ranges are left out."""
    joined: list[range] = []
    for span in filter(None, ranges):
        max_gap = max(len(span) // 8, _NEGLIGIBLE_GAP_BYTES)
        if joined and 0 <= span.start - joined[-1].stop <= max_gap:
            joined[-1] = range(joined[-1].start, span.stop)
        else:
            joined.append(span)
    return joined


@dataclass(eq=False)
class _QueuedUnit:
    """A unit that waits to be read. Finding its ranges may take requests too, so a thread plans its pieces."""

    unit: Unit
    find_ranges: FindRanges
    plan: Future[list[_Piece]] | None = None  # The reader removes each piece from this list as it takes it.

    @property
    def pieces(self) -> list[_Piece] | None:
        """The pieces that the reader has not taken yet, or None if planning has not succeeded so far."""
        plan = self.plan
        if plan is None or not plan.done() or plan.cancelled() or plan.exception():
            return None
        return plan.result()


class Prefetcher:
    """The downloads for some units that will be read in order.

    Args:
        pool: The worker's threads and memory.
        source: The number of the source to which the units belong.
        expected_bytes: How much will probably be read before the job has enough. It may be infinite.
    """

    def __init__(self, pool: DownloadPool, source: int, expected_bytes: float) -> None:
        self.source = source
        self.is_being_read = False
        self._pool = pool
        self._expected_bytes = expected_bytes
        self._queue: deque[_QueuedUnit] = deque()
        self._taken_bytes = 0
        self._requested_bytes = 0  # What the reader has asked for past the piece that it took last.

    def add(self, unit: Unit, find_ranges: FindRanges) -> None:
        """Append a unit to those that will be read."""
        self._queue.append(_QueuedUnit(unit, find_ranges))

    def begin(self) -> None:
        """Start downloading. Opening a unit does this too."""
        self._pool.add(self)
        self._pool.start_downloads(self.source)

    def open(self, unit: Unit) -> RemoteFile | None:
        """Open a unit and cancel those before it. Return None if it is not in the queue."""
        queued = next((queued for queued in self._queue if queued.unit == unit), None)
        if not queued:
            return None
        self._cancel_units(before=queued)
        self.is_being_read = True
        self.begin()
        assert queued.plan
        if queued.plan.cancel():  # No thread has begun the plan, so it is quicker to make it here.
            plan: Future[list[_Piece]] = Future()
            plan.set_result(self._plan_pieces(queued))
            queued.plan = plan
            self._pool.start_downloads(self.source)
        return _PrefetchedFile(unit, self, queued.plan.result())

    def take(self, file: Input, pieces: list[_Piece], piece: _Piece, further_bytes: int) -> bytes:
        """Remove a piece from its unit's `pieces`, and return its content.

        `further_bytes` is how much the reader has already asked for past this piece.
        """
        with self._pool.lock:
            pieces.remove(piece)
            self._taken_bytes += piece.size
            if piece.content and piece.content.cancel():  # No thread has begun it, so it is downloaded here.
                piece.content = None
            self._requested_bytes = further_bytes
            self._pool.start_downloads(self.source)
        return piece.content.result() if piece.content else piece.download(file)

    def close(self) -> None:
        """Cancel all remaining downloads, and leave the memory to other prefetchers."""
        self._cancel_units(before=None)
        self._pool.remove(self)

    def fill(self, memory_bytes: int) -> int:
        """Make sure that the next pieces are being downloaded, as far ahead as is useful and fits in `memory_bytes`.

        Return how much of that memory they take. The caller holds the pool's lock.
        """
        expected_rest = self._expected_bytes - self._taken_bytes
        # Once more was read than expected, stay ahead by a quarter of what was read.
        useful_bytes = max(expected_rest, self._taken_bytes / 4, self._requested_bytes, 1)
        ahead_bytes = 0
        charged_bytes = 0
        sizes = self._start_each_download()
        while ahead_bytes < useful_bytes and charged_bytes < memory_bytes:
            size = next(sizes, None)
            if size is None:
                break
            ahead_bytes += size
            charged_bytes += max(size, self._pool.piece_bytes // _MOST_SMALL_PIECES_PER_PIECE)
        return charged_bytes

    def _start_each_download(self) -> Iterator[int]:
        """Yield the size of each piece in turn, after starting its download if that has not been done."""
        for queued in list(self._queue):  # The garbage collector may close this prefetcher meanwhile.
            if not queued.plan:
                queued.plan = self._pool.threads.submit(self._plan_pieces, queued)
                queued.plan.add_done_callback(self._after_planning)
            pieces = queued.pieces
            if pieces is None:
                yield queued.unit.size  # Until its ranges are known, assume that all of it is needed.
                continue
            for piece in pieces:
                if not piece.content:
                    piece.content = self._pool.threads.submit(piece.download, queued.unit.input)
                yield piece.size

    def _plan_pieces(self, queued: _QueuedUnit) -> list[_Piece]:
        file = queued.unit.input
        with RemoteFile(file, queued.unit.end) as remote:
            ranges = queued.find_ranges(cast(IO[bytes], remote))
            within_file = (range(max(span.start, 0), min(span.stop, file.size)) for span in ranges)
            return _cut_into_pieces(within_file, self._expected_bytes, self._pool.piece_bytes)

    def _after_planning(self, plan: Future[list[_Piece]]) -> None:
        if not plan.cancelled():
            self._pool.start_downloads(self.source)

    def _cancel_units(self, before: _QueuedUnit | None) -> None:
        """Remove the units before this one from the queue, or all if it is None, and cancel their downloads."""
        with self._pool.lock:
            while self._queue and self._queue[0] is not before:
                queued = self._queue.popleft()
                if queued.plan:
                    queued.plan.cancel()
                for piece in queued.pieces or ():
                    piece.cancel()


class _RangesIgnored(Exception):
    """The server sends the whole file for every piece, so prefetching would only waste bytes."""


class _PieceFile(RemoteFile):
    """The file through which one piece is downloaded."""

    def __init__(self, file: Input, piece: _Piece) -> None:
        super().__init__(file, piece.stop)
        self._piece = piece

    def _try_read_part(self, stop: int) -> memoryview:
        if self._piece.is_cancelled:  # Otherwise its retries could hold a thread for minutes.
            raise CancelledError
        return super()._try_read_part(stop)

    def _check_response(self, response: Response) -> None:
        if not response.is_range and self._piece.start > 0:
            response.close()
            raise _RangesIgnored


class _PrefetchedFile(RemoteFile):
    """A remote file that reads from prefetched pieces where it can, and sends its own requests elsewhere."""

    def __init__(self, unit: Unit, prefetcher: Prefetcher, pieces: list[_Piece]) -> None:
        super().__init__(unit.input, unit.end)
        self._prefetcher = prefetcher
        self._pieces = pieces
        self._recent: deque[tuple[int, bytes]] = deque(maxlen=_RECENT_PIECES)  # The offset and content of each.

    def _read_part(self, stop: int) -> memoryview:
        position = self._position
        for start, content in self._recent:
            if start <= position < start + len(content):
                return memoryview(content)[position - start : stop - start]
        piece = next((piece for piece in self._pieces if piece.start <= position < piece.stop), None)
        if piece is None:
            return super()._read_part(stop)
        try:
            content = self._prefetcher.take(self._file, self._pieces, piece, stop - piece.stop)
        except _RangesIgnored:
            self._prefetcher.close()
            self._pieces = []
            return super()._read_part(stop)
        self._recent.appendleft((piece.start, content))
        return memoryview(content)[position - piece.start : stop - piece.start]
