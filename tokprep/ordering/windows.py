"""A stage that needs a whole window of a stream before it can hand any of it on."""

from collections.abc import Callable, Iterator
from typing import ClassVar

from msgspec.structs import replace

from tokprep import tables
from tokprep.ordering.stream import Stream, Window
from tokprep.output.checkpoint import Counts, StreamState
from tokprep.tables import Array

_PEEK_DOCUMENTS = 16_384


class Windowed:
    """Its state is where the window began, and how much of it was handed on.

    Resuming reads the window again at once, even if no more of it is needed, so that the counts are those of a run
    that was not interrupted. The next window is begun only when a document is asked for.
    """

    _FIELD: ClassVar[str]  # its own, of `StreamState`

    def __init__(self, upstream: Stream, state: StreamState, new_window: Callable[[], Window]) -> None:
        self._upstream, self._new_window = upstream, new_window
        self._ready, self._upstream_ended = tables.EMPTY, False
        self._spent: list[int] = []
        self._results: Iterator[Array] | None  # None until the window is read
        self._handed_on: int | None
        self._begin_window(handed_on := getattr(state, self._FIELD))
        while handed_on is not None and self._results is None:
            self._read_on()

    def _take_in(self, table: Array) -> None:
        raise NotImplementedError

    def _hand_on(self, skip: int) -> Iterator[Array]:
        """What becomes of all that was taken in, but for the first documents."""
        raise NotImplementedError

    def peek(self) -> Array | None:
        if self._results is None:
            self._read_on()
        if self._results is not None and not len(self._ready):
            if (table := next(self._results, None)) is not None:
                self._ready = table
            elif self._upstream_ended:
                return None
            else:
                self._spent += self._spent_upstream()
                self._begin_window(None)
        return self._ready[:_PEEK_DOCUMENTS]

    def advance(self, count: int) -> None:
        if count:
            self._ready, self._handed_on = self._ready[count:], (self._handed_on or 0) + count

    def state(self) -> StreamState:
        return replace(self._start, **{self._FIELD: self._handed_on})

    def counts(self) -> Counts:
        return self._upstream.counts()

    def progress(self) -> tuple[int, float]:
        return self._upstream.progress()

    def spent_blocks(self) -> list[int]:
        spent, self._spent = self._spent, []
        return spent

    def close(self) -> list[int]:
        return self.spent_blocks() + self._upstream.close()

    def _peek_upstream(self) -> Array | None:
        return self._upstream.peek()

    def _spent_upstream(self) -> list[int]:
        return self._upstream.spent_blocks()

    def _begin_window(self, handed_on: int | None) -> None:
        self._window, self._start, self._handed_on = self._new_window(), self._upstream.state(), handed_on
        self._results = None

    def _read_on(self) -> None:
        if (table := self._peek_upstream()) is not None:
            self._take_in(table := self._window.fitting(table))
            self._window.add(table)
            self._upstream.advance(len(table))
        self._upstream_ended = table is None
        if self._upstream_ended or self._window.is_full:
            self._handed_on = self._handed_on or 0
            self._results = self._hand_on(self._handed_on)
