"""The interface between the stages that order documents."""

from typing import Protocol

from tokprep import tables
from tokprep.output.checkpoint import Counts, StreamState
from tokprep.tables import Array

UNLIMITED = 1 << 62
WINDOW_TOKENS = 32_000_000
"""A window also closes when it holds this many. Shuffled orders follow from it, so it may never change."""

CLEANING_WINDOW = 2048, 2_000_000
"""In documents and in tokens. Which copy of a document stays follows from it, so it may never change either."""


class Stream(Protocol):
    """One pass over a source, as a table of its documents.

    Looking and consuming are apart, so that nothing depends on where chunks end, or on what lies past a budget.
    """

    def peek(self) -> Array | None:
        """Some of the next documents; None at the end. An empty table means: not yet, so ask again."""

    def advance(self, count: int) -> None:
        """Consume the first documents of the last `peek`."""

    def state(self) -> StreamState:
        """From this, a new stream goes on with the first document that was not consumed."""

    def counts(self) -> Counts:
        """Of the records read so far."""

    def progress(self) -> tuple[int, float]:
        """The tokens that have come from the workers, and the fraction of the input. It is only for show."""

    def spent_blocks(self) -> list[int]:
        """Blocks of the store to which no later document refers. Each is named once."""

    def close(self) -> list[int]:
        """Stop reading. Gives the rest of its blocks."""


class Window:
    """Counts documents until there are enough of them, or of their tokens."""

    def __init__(self, documents: int, tokens: int = WINDOW_TOKENS) -> None:
        self._documents, self._tokens, self.is_empty = documents, tokens, True

    @property
    def is_full(self) -> bool:
        return self._documents <= 0 or self._tokens <= 0

    def fitting(self, table: Array) -> Array:
        table = table[: self._documents]
        return table[: tables.offsets(table).searchsorted(self._tokens)]

    def add(self, table: Array) -> None:
        self._documents -= len(table)
        self._tokens -= int(table["length"].sum())
        self.is_empty &= not len(table)
