"""The interface between the stages that order documents."""

from typing import Any, Protocol

import numpy as np

from tokprep.batch import Batch

WINDOW_TOKENS = 32_000_000
"""A window also closes when it holds this many. Shuffled orders follow from it, so it may never change."""


class Stream(Protocol):
    """Looking and consuming are apart, so that nothing depends on where chunks end, or on what lies past a budget."""

    def peek(self) -> Batch | None:
        """Some of the next documents; None at the end. An empty batch means: work was done, so ask again."""

    def advance(self, count: int) -> None:
        """Consume the first documents of the last `peek`."""

    def state(self) -> Any:
        """Plain data from which a new stream goes on with the first document that was not consumed."""


class Window:
    """Counts documents until there are enough of them, or of their tokens."""

    def __init__(self, documents: int, tokens: int = WINDOW_TOKENS) -> None:
        self._documents, self._tokens = documents, tokens

    @property
    def is_full(self) -> bool:
        return self._documents <= 0 or self._tokens <= 0

    def room_in(self, batch: Batch) -> int:
        return min(self._documents, int(np.searchsorted(batch.offsets, self._tokens)), len(batch))

    def add(self, batch: Batch) -> None:
        self._documents -= len(batch)
        self._tokens -= len(batch.ids)

    def fill(self, stream: Stream) -> Batch:
        batches = []
        while not self.is_full and (batch := stream.peek()) is not None:
            batches.append(batch[: self.room_in(batch)])
            stream.advance(len(batches[-1]))
            self.add(batches[-1])
        return Batch.join(batches)


def by_key(batch: Batch) -> Batch:
    return batch.take(np.argsort(batch.table["key"], kind="stable"))
