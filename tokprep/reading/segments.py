"""Joins the entries of an output's index into documents again.

A shard's index lists *segments*: pieces of one document, or of padding. Rows and shards can cut a document into several
segments. This module is the one that joins them again, into *runs*:

    shards    |  a  a  b  b  |  b  c  c  -  |      (- is padding)
    segments  |  0     1     |  0  1     2  |
    runs      |  0     1           2     3  |
"""

from typing import NamedTuple

import numpy as np

from tokprep.output import index
from tokprep.tables import PADDING, Array


class Segments(NamedTuple):
    """Consecutive segments, possibly of several shards. The first and the last are cut to the range that was read."""

    table: Array  # Entries of `index.SEGMENT`. Each `end` counts from the start of its own shard.
    lengths: Array

    @property
    def is_padding(self) -> Array:
        return self.table["input"] == PADDING

    @property
    def edges(self) -> Array:
        """Where each segment starts and where the last one ends, in tokens from the start of the first."""
        return np.append(0, np.cumsum(self.lengths))

    def continuations(self) -> Array:
        """Return a mask over all segments but the first, of those that continue the previous segment's document."""
        return index.continues(self.table[:-1], self.lengths[:-1], self.table[1:])

    def runs(self, joined: Array | None = None) -> "Runs":
        """Join each segment to the one before where `joined` is true. By default, that is `continuations()`."""
        if joined is None:
            joined = self.continuations()
        return Runs(self, np.flatnonzero(np.append(True, ~joined)))


class Runs(NamedTuple):
    """Segments that are joined into runs. A run lies within one document, or is padding."""

    segments: Segments
    first_segments: Array  # For each run, an index into `segments`.

    @property
    def last_segments(self) -> Array:
        return np.append(self.first_segments[1:], len(self.segments.lengths)) - 1

    @property
    def lengths(self) -> Array:
        return np.add.reduceat(self.segments.lengths, self.first_segments)

    @property
    def edges(self) -> Array:
        """Where each run starts and where the last one ends, in tokens from the start of the first."""
        return np.append(0, np.cumsum(self.lengths))

    @property
    def positions(self) -> Array:
        """The position of each run's first token in its document."""
        return self.segments.table["position"][self.first_segments]

    @property
    def is_padding(self) -> Array:
        return self.segments.table["input"][self.first_segments] == PADDING
