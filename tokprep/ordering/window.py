"""`shuffle=window`: the documents of each window, in the order of their keys."""

from collections.abc import Callable
from typing import Any

from tokprep.batch import Batch
from tokprep.ordering.stream import Stream, Window, by_key


class WindowShuffle:
    """Its state is where the window began and how much of it was consumed, so resuming reads that window again."""

    def __init__(self, open_upstream: Callable[[Any], Stream], documents: int, state: Any) -> None:
        self._start = state[0] if state else None
        self._consumed: int = state[1] if state else 0
        self._upstream, self._documents = open_upstream(self._start), documents
        # At once, even if no more of it is needed, so that the counts are those of a run that was not interrupted.
        self._window = self._read_window() if state and state[2] else None

    def peek(self) -> Batch | None:
        if self._window is None or self._consumed == len(self._window):
            self._start, self._consumed = self._upstream.state(), 0
            self._window = self._read_window()
        return self._window[self._consumed :] if len(self._window) else None

    def advance(self, count: int) -> None:
        self._consumed += count

    def state(self) -> Any:
        return self._start, self._consumed, self._window is not None

    def _read_window(self) -> Batch:
        return by_key(Window(self._documents).fill(self._upstream))
