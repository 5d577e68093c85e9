"""The options of `shuffle`. Each tells the other stages what it needs, and reorders one source's stream.

A worker gives every document a pseudo-random key. Shuffling is sorting by that key.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from tokprep.ordering.sorting import Sorter
from tokprep.ordering.stream import UNLIMITED, Stream, Window, Windowed
from tokprep.output.checkpoint import StreamState
from tokprep.tables import Array


@dataclass(frozen=True)
class Shuffle:
    """`shuffle=none`, which keeps the order. It is also the base of the other options."""

    seed: int
    window: int  # In documents.

    uses_keys: ClassVar[bool] = False  # Whether the workers have to give each document a key.
    reads_everything: ClassVar[bool] = False  # Whether it reads the whole source before it emits a document.
    moves_units: ClassVar[bool] = False  # Whether the source's units are read in a random order.

    @property
    def extra_documents(self) -> int:
        """The number of documents that it may read beyond those that are consumed."""
        return 0

    def unit_order(self, epoch: int) -> tuple[int, int] | None:
        """Return the seed of the order in which an epoch reads its units, or None for their own order."""
        return (self.seed, epoch) if self.moves_units else None

    def apply(self, stream: Stream, state: StreamState, sorter: Sorter) -> Stream:
        """Return the stream in shuffled order, continuing from `state`."""
        return stream


class WindowShuffle(Shuffle):
    """`shuffle=window`: read the units in a random order, and sort each window of documents by key."""

    uses_keys = True
    moves_units = True

    @property
    def extra_documents(self) -> int:
        return self.window

    def apply(self, stream: Stream, state: StreamState, sorter: Sorter) -> Stream:
        return _SortedByKey(stream, state, lambda: Window(self.window), sorter)


class GlobalShuffle(Shuffle):
    """`shuffle=global`: sort all documents by key, as one window without a limit."""

    uses_keys = True
    reads_everything = True

    def apply(self, stream: Stream, state: StreamState, sorter: Sorter) -> Stream:
        return _AllSortedByKey(stream, state, lambda: Window(UNLIMITED, UNLIMITED), sorter)


SHUFFLES: dict[str, type[Shuffle]] = {"none": Shuffle, "window": WindowShuffle, "global": GlobalShuffle}


class _SortedByKey(Windowed):
    """A stream that emits each window's documents in the order of their keys."""

    _STATE_FIELD = "handed_on"

    def __init__(self, upstream: Stream, state: StreamState, new_window: Callable[[], Window], sorter: Sorter) -> None:
        self._sorter = sorter
        super().__init__(upstream, state, new_window)

    def close(self) -> list[int]:
        self._sorter.clear()
        return super().close()

    def _add_to_window(self, table: Array) -> None:
        self._sorter.add(table)

    def _emit_window(self, skip: int) -> Iterator[Array]:
        return self._sorter.in_order(skip)


class _AllSortedByKey(_SortedByKey):
    """Its only window begins with the source, even if an earlier process has given the sorter a part of it."""

    def state(self) -> StreamState:
        return StreamState(handed_on=self._emitted)
