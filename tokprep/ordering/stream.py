"""The interface between the stages that order one source's documents, and the base of those that work in windows."""

from collections.abc import Callable, Iterator
from typing import ClassVar, Protocol

from msgspec.structs import replace

from tokprep import tables
from tokprep.output.checkpoint import Counts, StreamState
from tokprep.tables import Array

UNLIMITED = 1 << 62
"""Stands for "no limit" in a count. It leaves room for sums within 64 bits."""

WINDOW_TOKENS = 32_000_000
"""A window also closes when it holds this many tokens. Shuffled orders depend on it, so it must never change."""

_PEEK_DOCUMENTS = 16_384


class Stream(Protocol):
    """One pass over a source, as tables of its documents.

    Peeking and consuming are separate calls. So no result depends on where a table happens to end, or on what lies
    past a budget.
    """

    def peek(self) -> Array | None:
        """Return some of the next documents, or None at the end. An empty table means "not yet, so ask again"."""

    def advance(self, count: int) -> None:
        """Consume the first `count` documents of the last `peek`."""

    def state(self) -> StreamState:
        """Return the state from which a new stream continues with the first document that was not consumed."""

    def counts(self) -> Counts:
        """Return the totals of the records that have been read so far."""

    def progress(self) -> tuple[int, float]:
        """Return the tokens received from the workers and the fraction of the input read, for a progress display."""

    def spent_blocks(self) -> list[int]:
        """Return the blocks of the store to which no later document refers. Each block is returned once."""

    def close(self) -> list[int]:
        """Stop reading, and return the blocks that `spent_blocks` has not returned."""


class Window:
    """Counts documents until it has reached a number of documents or a number of tokens."""

    def __init__(self, documents: int, tokens: int = WINDOW_TOKENS) -> None:
        self._documents_left = documents
        self._tokens_left = tokens
        self.is_empty = True

    @property
    def is_full(self) -> bool:
        return self._documents_left <= 0 or self._tokens_left <= 0

    def fitting(self, table: Array) -> Array:
        """Return the first documents of a table, up to and including the one that fills the window."""
        table = table[: self._documents_left]
        return table[: tables.offsets(table).searchsorted(self._tokens_left)]

    def add(self, table: Array) -> None:
        """Count a table's documents. The window does not keep them."""
        self._documents_left -= len(table)
        self._tokens_left -= int(table["length"].sum())
        if len(table):
            self.is_empty = False


class Windowed:
    """The base of a `Stream` that has to read a whole window of another one before it can emit any of it.

    Its saved state is where the current window began, and how many of the window's documents it has emitted.

    On resuming, it reads that window again at once, even if no more of it is needed, so that the counts are those of
    a run that was not interrupted. It begins the next window only when a document is asked for.
    """

    _STATE_FIELD: ClassVar[str]
    """The field of `StreamState` in which the subclass saves how many documents it has emitted."""

    def __init__(self, upstream: Stream, state: StreamState, new_window: Callable[[], Window]) -> None:
        self._upstream = upstream
        self._upstream_ended = False
        self._new_window = new_window
        self._ready = tables.EMPTY  # The documents that `peek` offers.
        self._spent: list[int] = []
        self._results: Iterator[Array] | None  # The window's tables after `_ready`. None while it is being read.
        self._emitted: int | None  # None while a new window is being read.
        self._begin_window(getattr(state, self._STATE_FIELD))
        if self._emitted is not None:
            while self._results is None:
                self._read_more()

    def _add_to_window(self, table: Array) -> None:
        """Keep some more documents of the current window."""
        raise NotImplementedError

    def _emit_window(self, skip: int) -> Iterator[Array]:
        """Yield the stage's result for the complete window, without its first `skip` documents."""
        raise NotImplementedError

    def peek(self) -> Array | None:
        if self._results is None:
            self._read_more()
        if self._results is not None and not len(self._ready):
            table = next(self._results, None)
            if table is not None:
                self._ready = table
            elif self._upstream_ended:
                return None
            else:
                self._spent += self._spent_upstream()
                self._begin_window(emitted=None)
        return self._ready[:_PEEK_DOCUMENTS]

    def advance(self, count: int) -> None:
        if count:
            self._ready = self._ready[count:]
            self._emitted = (self._emitted or 0) + count

    def state(self) -> StreamState:
        return replace(self._window_start, **{self._STATE_FIELD: self._emitted})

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
        """Peek at the upstream stage. A subclass may override this to end the window early."""
        return self._upstream.peek()

    def _spent_upstream(self) -> list[int]:
        """Return the blocks that are spent once the window is consumed. A subclass may free some of them sooner."""
        return self._upstream.spent_blocks()

    def _begin_window(self, emitted: int | None) -> None:
        self._window = self._new_window()
        self._window_start = self._upstream.state()
        self._emitted = emitted
        self._results = None

    def _read_more(self) -> None:
        """Add one table from upstream to the window, and compute the results if that completes it."""
        table = self._peek_upstream()
        if table is not None:
            table = self._window.fitting(table)
            self._add_to_window(table)
            self._window.add(table)
            self._upstream.advance(len(table))
        self._upstream_ended = table is None
        if self._upstream_ended or self._window.is_full:
            self._emitted = self._emitted or 0
            self._results = self._emit_window(self._emitted)
