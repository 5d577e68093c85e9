"""Interleaving sources so that each has its share of the tokens at every point, and repeating those that may be."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from tokprep.batch import Array, Batch
from tokprep.ordering.stream import Stream


class _Progress(msgspec.Struct, array_like=True):
    epoch: int = 0
    tokens: int = 0  # consumed, the held-out ones aside
    size: int | None = None  # the tokens of one epoch, once known
    left: bool = False  # the mix goes on without it
    stream: Any = None


class Member:
    """One source of a mix, through all of its epochs."""

    def __init__(self, open_epoch: Callable[[int, Any], Stream], weight: float, max_epochs: float, state: Any) -> None:
        self.weight, self._max_epochs, self._open_epoch = weight, max_epochs, open_epoch
        self.progress = msgspec.convert(state or [], _Progress)
        self._stream = open_epoch(self.progress.epoch, self.progress.stream)
        self.ahead = Batch.of([])  # peeked at, and not yet consumed

    def peek(self) -> Batch | None:
        progress = self.progress
        while (batch := self._stream.peek()) is None:
            progress.size = progress.tokens if progress.size is None else progress.size
            if progress.epoch + 1 >= self._max_epochs or not progress.size:
                return None
            progress.epoch += 1
            self._stream = self._open_epoch(progress.epoch, None)
        if progress.size is not None and progress.epoch:  # the last epoch may be a partial one
            if (allowed := int(self._max_epochs * progress.size) - progress.tokens) <= 0:
                return None
            batch = batch[: int(np.searchsorted(batch.offsets, allowed))]
        self.ahead = batch
        return batch

    def advance(self, count: int) -> None:
        self.progress.tokens += int(training_lengths(self.ahead[:count]).sum())
        self.ahead = self.ahead[count:]
        self._stream.advance(count)

    def times(self) -> Array:
        """When each document ahead is due, and then the first one beyond."""
        return (self.progress.tokens + np.concatenate([[0], np.cumsum(training_lengths(self.ahead))])) / self.weight

    def state(self) -> Any:
        self.progress.stream = self._stream.state()
        return msgspec.to_builtins(self.progress)


class Mixer:
    """The next document is always that of the source which is furthest behind its weight."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = members
        self.ran_out = 0  # after `peek` gave None: which member did
        self._merged, self._owners = Batch.of([]), np.empty(0, np.int64)

    def peek(self) -> Batch | None:
        if len(self._merged):
            return self._merged
        present = {number: member for number, member in enumerate(self.members) if not member.progress.left}
        if not present:
            return None
        # Only the source that is due is made to read, so that no error is met before its turn.
        due = min(present, key=lambda number: present[number].progress.tokens / present[number].weight)
        if not len(present[due].ahead) and not (batch := present[due].peek()):
            self.ran_out = due
            return batch
        if len(present) == 1:
            self._merged, self._owners = present[due].ahead, np.full(len(present[due].ahead), due)
        else:
            self._merge(present)
        return self._merged

    def advance(self, count: int) -> None:
        for number, taken in enumerate(np.bincount(self._owners[:count]).tolist()):
            if taken:
                self.members[number].advance(taken)
        self._merged, self._owners = self._merged[count:], self._owners[count:]

    def state(self) -> list[Any]:
        return [member.state() for member in self.members]

    def _merge(self, present: dict[int, Member]) -> None:
        """Order what has been peeked at, up to the first moment at which a source would have to read on."""
        times = {number: member.times() for number, member in present.items()}
        horizon, first_empty = min((due[-1], number) for number, due in times.items())
        counts = {
            number: int(np.searchsorted(due[:-1], horizon, "right" if number <= first_empty else "left"))
            for number, due in times.items()
        }
        order = np.argsort(np.concatenate([times[number][:count] for number, count in counts.items()]), kind="stable")
        self._merged = Batch.join([present[number].ahead[:count] for number, count in counts.items()]).take(order)
        self._owners = np.repeat(list(counts), list(counts.values()))[order]


def training_lengths(batch: Batch) -> Array:
    return np.where(batch.table["held_out"], 0, batch.table["length"])
