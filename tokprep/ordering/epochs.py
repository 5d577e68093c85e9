"""One source of a job, through all of the passes that its `max_epochs` allows."""

import sys
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from tokprep import tables
from tokprep.errors import TokprepError
from tokprep.ordering.stream import Stream
from tokprep.output.checkpoint import Counts, SourceState, StreamState, over_epochs
from tokprep.tables import Array


class Epochs:
    def __init__(self, open_epoch: Callable[[int, StreamState], Stream], max_epochs: float, state: SourceState) -> None:
        self._open_epoch, self._max_epochs = open_epoch, max_epochs
        self.now = replace(state)
        self._stream = open_epoch(state.epoch, state.stream)
        self._spent: list[int] = []
        self.ahead = tables.EMPTY  # peeked at, and not yet consumed

    def peek(self) -> Array | None:
        now = self.now
        while (table := self._stream.peek()) is None:
            now.size = now.tokens if now.size is None else now.size
            if now.epoch + 1 >= self._max_epochs or not now.size:
                return None
            now.epoch, now.earlier_epochs = now.epoch + 1, self.counts()
            self._spent += self._stream.close()
            self._stream = self._open_epoch(now.epoch, StreamState())
        if now.size is not None and now.epoch:  # the last epoch may be a partial one
            if (allowed := int(min(self._max_epochs * now.size, sys.maxsize)) - now.tokens) <= 0:
                return None
            table = table[: tables.offsets(table).searchsorted(allowed)]
        self.ahead = table
        return table

    def advance(self, count: int) -> None:
        self.now.tokens += int(training_lengths(self.ahead[:count]).sum())
        self.ahead = self.ahead[count:]
        self._stream.advance(count)

    def state(self) -> SourceState:
        return replace(self.now, stream=self._stream.state())

    def counts(self) -> Counts:
        return over_epochs(self.now.earlier_epochs, self._stream.counts())

    def look_for_end(self) -> None:
        """Learn its size, if its last document happens to have been consumed."""
        with suppress(TokprepError):
            while self.now.size is None and self.now.tokens and not len(self.ahead):
                if (table := self._stream.peek()) is None:
                    self.now.size = self.now.tokens
                elif len(table):
                    return

    def progress(self) -> tuple[int, float]:
        """The tokens that have come from the workers, and how many passes over the source they are."""
        tokens, fraction = self._stream.progress()
        return self.now.earlier_epochs.get("tokens", 0) + tokens, self.now.epoch + fraction

    def spent_blocks(self) -> list[int]:
        spent, self._spent = self._spent, []
        return spent + self._stream.spent_blocks()

    def close(self) -> list[int]:
        return self.spent_blocks() + self._stream.close()


def training_lengths(table: Array) -> Array:
    return np.where(table["held_out"], 0, table["length"]) if len(table) else table["length"]
