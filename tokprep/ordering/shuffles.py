"""The options of `shuffle`. Each says what it needs of the other stages, and puts a source's stream into its order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from tokprep.ordering.sorting import Sorter
from tokprep.ordering.stream import UNLIMITED, Stream, Window
from tokprep.ordering.windows import Windowed
from tokprep.output.checkpoint import StreamState
from tokprep.tables import Array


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

    def apply(self, stream: Stream, state: StreamState, sorter: Sorter) -> Stream:
        return stream


class WindowShuffle(Shuffle):
    """The units in a random order, and then the documents of each window in the order of their keys."""

    uses_keys = moves_units = True

    @property
    def extra_documents(self) -> int:
        return self.window

    def apply(self, stream: Stream, state: StreamState, sorter: Sorter) -> Stream:
        return _Shuffled(stream, state, lambda: Window(self.window), sorter)


class GlobalShuffle(Shuffle):
    """All documents in the order of their keys: one window without end."""

    uses_keys = reads_everything = True

    def apply(self, stream: Stream, state: StreamState, sorter: Sorter) -> Stream:
        return _Shuffled(stream, state, lambda: Window(UNLIMITED, UNLIMITED), sorter)


SHUFFLES: dict[str, type[Shuffle]] = {"none": Shuffle, "window": WindowShuffle, "global": GlobalShuffle}


class _Shuffled(Windowed):
    """Hands each window on in the order of its keys."""

    _FIELD = "handed_on"

    def __init__(self, upstream: Stream, state: StreamState, new_window: Callable[[], Window], sorter: Sorter) -> None:
        self._sorter = sorter
        super().__init__(upstream, state, new_window)

    def close(self) -> list[int]:
        self._sorter.clear()
        return super().close()

    def _take_in(self, table: Array) -> None:
        self._sorter.add(table)

    def _hand_on(self, skip: int) -> Iterator[Array]:
        return self._sorter.in_order(skip)
