"""Repeat each source for its epochs, and interleave the sources so that each has its share of tokens at every point."""

import heapq
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from tokprep import tables
from tokprep.errors import TokprepError
from tokprep.ordering.stream import Stream
from tokprep.output.checkpoint import Counts, SourceState, StreamState, over_epochs
from tokprep.tables import Array


class Epochs:
    """One source's documents, over all of the passes that its `max_epochs` allows.

    `open_epoch` makes the stream of one pass, from the epoch's number and a state to continue from. The methods
    mean what those of `Stream` mean.
    """

    def __init__(self, open_epoch: Callable[[int, StreamState], Stream], max_epochs: float, state: SourceState) -> None:
        self._open_epoch = open_epoch
        self._max_epochs = max_epochs
        self._stream = open_epoch(state.epoch, state.stream)
        self._spent: list[int] = []
        self.current = replace(state)  # Kept up to date, except for its `stream`.
        self.peeked = tables.EMPTY  # The documents of the last `peek` that are not yet consumed.

    def peek(self) -> Array | None:
        current = self.current
        while (table := self._stream.peek()) is None:
            if current.size is None:
                current.size = current.tokens
            if current.epoch + 1 >= self._max_epochs or not current.size:
                return None
            self._begin_next_epoch()
        if current.size is not None and current.epoch:  # The last epoch may be a partial one.
            tokens_left = int(min(self._max_epochs * current.size, sys.maxsize)) - current.tokens
            if tokens_left <= 0:
                return None
            table = table[: tables.offsets(table).searchsorted(tokens_left)]
        self.peeked = table
        return table

    def advance(self, count: int) -> None:
        self.current.tokens += int(_training_lengths(self.peeked[:count]).sum())
        self.peeked = self.peeked[count:]
        self._stream.advance(count)

    def state(self) -> SourceState:
        return replace(self.current, stream=self._stream.state())

    def counts(self) -> Counts:
        return over_epochs(self.current.earlier_epochs, self._stream.counts())

    def look_for_end(self) -> None:
        """Record the source's size, if its last document happens to have been consumed."""
        with suppress(TokprepError):
            while self.current.size is None and self.current.tokens and not len(self.peeked):
                table = self._stream.peek()
                if table is None:
                    self.current.size = self.current.tokens
                elif len(table):
                    return

    def progress(self) -> tuple[int, float]:
        """Return the tokens received from the workers, and how many passes over the source they make."""
        tokens, fraction = self._stream.progress()
        return self.current.earlier_epochs.get("tokens", 0) + tokens, self.current.epoch + fraction

    def spent_blocks(self) -> list[int]:
        spent, self._spent = self._spent, []
        return spent + self._stream.spent_blocks()

    def close(self) -> list[int]:
        return self.spent_blocks() + self._stream.close()

    def _begin_next_epoch(self) -> None:
        self.current.earlier_epochs = self.counts()
        self.current.epoch += 1
        self._spent += self._stream.close()
        self._stream = self._open_epoch(self.current.epoch, StreamState())


class Mixer:
    """Interleaves sources: the next document is always from the source that is furthest behind its weight.

    Each document has a due time: the training tokens of its source before it, divided by the source's weight.
    Documents come in the order of their due times, and the earlier source wins a tie. With 6 tokens in each document:

        source a, weight 2    a0 at 0    a1 at 3    a2 at 6    a3 at 9
        source b, weight 1    b0 at 0               b1 at 6
        the mix               a0 b0      a1         a2 b1      a3

    `weights` has an entry for the index of each source that takes part.
    """

    def __init__(self, sources: Sequence[Epochs], weights: Mapping[int, float]) -> None:
        self.sources = sources
        self._weights = weights
        self.due = 0  # The index of the source whose turn it is. After `peek` returned None, that one has run out.
        self._merged = tables.EMPTY
        self._source_indices = np.empty(0, np.int64)  # The source of each document in `_merged`.
        self._queue: list[tuple[float, int]] = []  # A heap of each source's next due time and its index.
        self._unqueued = list(weights)  # The sources that are out of the queue while `_merged` is consumed.

    def peek(self) -> Array | None:
        """Return some of the next documents, an empty table for "not yet", or None if the due source has run out."""
        if len(self._merged):
            return self._merged
        self._update_queue()
        if not self._queue:
            return None
        # Only the source that is due is made to read, so that no error is raised before its turn.
        _, self.due = self._queue[0]
        source = self.sources[self.due]
        if not len(source.peeked):
            table = source.peek()
            if table is None or not len(table):
                return table
        if len(self._queue) == 1:
            self._queue.clear()
            self._unqueued = [self.due]
            self._merged = source.peeked
            self._source_indices = np.full(len(source.peeked), self.due)
        else:
            self._merge()
        return self._merged

    def advance(self, count: int) -> None:
        """Consume the first `count` documents of the last `peek`."""
        taken = np.bincount(self._source_indices[:count])
        for index in np.flatnonzero(taken).tolist():
            self.sources[index].advance(int(taken[index]))
        self._merged = self._merged[count:]
        self._source_indices = self._source_indices[count:]

    def _update_queue(self) -> None:
        """Queue the sources of the last merge again, and drop those at the front that have run out."""
        for index in self._unqueued:
            heapq.heappush(self._queue, (self.sources[index].current.tokens / self._weights[index], index))
        self._unqueued = []
        while self._queue:
            _, first = self._queue[0]
            if not self.sources[first].current.ran_out:
                return
            heapq.heappop(self._queue)

    def _merge(self) -> None:
        """Interleave the peeked documents, up to the first due time at which a source would have to read more."""
        due_times = {}
        horizon, first_to_read = math.inf, len(self.sources)
        # The horizon is the earliest time at which a popped source runs out of peeked documents. It only shrinks.
        # Of a thousand sources, only a few may be due before the horizon. The others stay in the queue.
        while self._queue and self._queue[0] < (horizon, first_to_read):
            _, index = heapq.heappop(self._queue)
            if self.sources[index].current.ran_out:
                continue
            due_times[index] = self._due_times(index)
            horizon, first_to_read = min((horizon, first_to_read), (due_times[index][-1], index))
        self._unqueued = sorted(due_times)
        # A document that is due exactly at the horizon is included if its source wins the tie.
        counts = {
            index: int(due_times[index][:-1].searchsorted(horizon, "right" if index <= first_to_read else "left"))
            for index in self._unqueued
        }
        times = np.concatenate([due_times[index][:count] for index, count in counts.items()])
        documents = tables.join([self.sources[index].peeked[:count] for index, count in counts.items()])
        order = np.argsort(times, kind="stable")
        self._merged = documents.take(order)
        self._source_indices = np.repeat(list(counts), list(counts.values()))[order]

    def _due_times(self, index: int) -> Array:
        """Return the due time of each of a source's peeked documents, and then that of its next document."""
        source = self.sources[index]
        tokens_before = np.concatenate([[0], np.cumsum(_training_lengths(source.peeked))])
        return (source.current.tokens + tokens_before) / self._weights[index]


def _training_lengths(table: Array) -> Array:
    """Return each document's length, or 0 if it is held out for validation."""
    if not len(table):  # An empty table may lack the field `held_out`.
        return table["length"]
    return np.where(table["held_out"], 0, table["length"])
