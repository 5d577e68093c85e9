"""The options of `shuffle`. Each says what it needs of the other stages, and puts a source's stream into its order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from tokprep import tables
from tokprep.ordering.sorting import Sorter
from tokprep.ordering.stream import UNLIMITED, Stream, Window
from tokprep.output.checkpoint import Counts, StreamState
from tokprep.tables import Array

_PEEK_DOCUMENTS = 16_384


@dataclass(frozen=True)
class Shuffle:
    """`shuffle=none`, and what the others have in common with it."""

    seed: int
    window: int  # in documents

    uses_keys: ClassVar[bool] = False
    reads_everything: ClassVar[bool] = False  # before it hands on the first document
    moves_units: ClassVar[bool] = False

    @property
    def extra_documents(self) -> int:
        """How far it reads beyond what is asked of it."""
        return 0

    def unit_order(self, epoch: int) -> tuple[int, int] | None:
        return (self.seed, epoch) if self.moves_units else None

    def apply(self, stream: Stream, handed_on: int | None, sorter: Sorter) -> Stream:
        return stream


class WindowShuffle(Shuffle):
    """The units in a random order, and then the documents of each window in the order of their keys."""

    uses_keys = moves_units = True

    @property
    def extra_documents(self) -> int:
        return self.window

    def apply(self, stream: Stream, handed_on: int | None, sorter: Sorter) -> Stream:
        return _Shuffled(stream, handed_on, lambda: Window(self.window), sorter)


class GlobalShuffle(Shuffle):
    """All documents in the order of their keys: one window without end."""

    uses_keys = reads_everything = True

    def apply(self, stream: Stream, handed_on: int | None, sorter: Sorter) -> Stream:
        return _Shuffled(stream, handed_on, lambda: Window(UNLIMITED, UNLIMITED), sorter)


SHUFFLES: dict[str, type[Shuffle]] = {"none": Shuffle, "window": WindowShuffle, "global": GlobalShuffle}


class _Shuffled:
    """Reads a window of its upstream, and then hands that on in the order of its keys.

    Its state is where the window began, and how much of it was handed on. Resuming reads the window again at once,
    even if no more of it is needed, so that the counts are those of a run that was not interrupted.
    """

    def __init__(
        self, upstream: Stream, handed_on: int | None, new_window: Callable[[], Window], sorter: Sorter
    ) -> None:
        self._upstream, self._new_window, self._sorter = upstream, new_window, sorter
        self._ready, self._upstream_ended = tables.EMPTY, False
        self._spent: list[int] = []
        self._sorted: Iterator[Array] | None  # None until the window is read
        self._handed_on: int | None
        self._begin_window(handed_on)
        while handed_on is not None and self._sorted is None:
            self._read_on()

    def peek(self) -> Array | None:
        if self._sorted is None:
            self._read_on()
        if self._sorted is not None and not len(self._ready):
            if (table := next(self._sorted, None)) is not None:
                self._ready = table
            elif self._upstream_ended:
                return None
            else:
                self._spent += self._upstream.spent_blocks()
                self._begin_window(None)
        return self._ready[:_PEEK_DOCUMENTS]

    def advance(self, count: int) -> None:
        if count:
            self._ready, self._handed_on = self._ready[count:], (self._handed_on or 0) + count

    def state(self) -> StreamState:
        return StreamState(self._start, self._handed_on)

    def counts(self) -> Counts:
        return self._upstream.counts()

    def progress(self) -> tuple[int, float]:
        return self._upstream.progress()

    def spent_blocks(self) -> list[int]:
        spent, self._spent = self._spent, []
        return spent

    def close(self) -> list[int]:
        self._sorter.clear()
        return self.spent_blocks() + self._upstream.close()

    def _begin_window(self, handed_on: int | None) -> None:
        self._window, self._start, self._handed_on = self._new_window(), self._upstream.state().reader, handed_on
        self._sorted = None

    def _read_on(self) -> None:
        if (table := self._upstream.peek()) is not None:
            self._sorter.add(table := self._window.fitting(table))
            self._window.add(table)
            self._upstream.advance(len(table))
        self._upstream_ended = table is None
        if self._upstream_ended or self._window.is_full:
            self._handed_on = self._handed_on or 0
            self._sorted = self._sorter.in_order(skip=self._handed_on)
