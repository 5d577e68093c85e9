"""Interleaving sources so that each has its share of the tokens at every point."""

from collections.abc import Mapping, Sequence

import numpy as np

from tokprep import tables
from tokprep.ordering.epochs import Epochs, training_lengths
from tokprep.tables import Array


class Mixer:
    """The next document is always that of the source which is furthest behind its weight."""

    def __init__(self, sources: Sequence[Epochs], weights: Mapping[int, float]) -> None:
        self.sources, self._weights = sources, weights
        self.due = 0  # after `peek` gave None: the source that ran out
        self._merged, self._owners = tables.EMPTY, np.empty(0, np.int64)

    def peek(self) -> Array | None:
        if len(self._merged):
            return self._merged
        if not (present := [number for number, source in enumerate(self.sources) if not source.now.ran_out]):
            return None
        # Only the source that is due is made to read, so that no error is met before its turn.
        self.due = min(present, key=lambda number: self.sources[number].now.tokens / self._weights[number])
        due = self.sources[self.due]
        if not len(due.ahead) and ((table := due.peek()) is None or not len(table)):
            return table
        if len(present) == 1:
            self._merged, self._owners = due.ahead, np.full(len(due.ahead), self.due)
        else:
            self._merge(present)
        return self._merged

    def advance(self, count: int) -> None:
        for number, taken in enumerate(np.bincount(self._owners[:count]).tolist()):
            if taken:
                self.sources[number].advance(taken)
        self._merged, self._owners = self._merged[count:], self._owners[count:]

    def _merge(self, present: list[int]) -> None:
        """Order what has been peeked at, up to the first moment at which a source would have to read on."""
        times = {number: self._times(number) for number in present}
        horizon, first_empty = min((due[-1], number) for number, due in times.items())
        counts = {
            number: int(due[:-1].searchsorted(horizon, "right" if number <= first_empty else "left"))
            for number, due in times.items()
        }
        order = np.argsort(np.concatenate([times[number][:count] for number, count in counts.items()]), kind="stable")
        self._merged = tables.join([self.sources[number].ahead[:count] for number, count in counts.items()]).take(order)
        self._owners = np.repeat(list(counts), list(counts.values()))[order]

    def _times(self, number: int) -> Array:
        """When each of a source's documents ahead is due, and then the first one beyond."""
        source = self.sources[number]
        reached = np.concatenate([[0], np.cumsum(training_lengths(source.ahead))])
        return (source.now.tokens + reached) / self._weights[number]
