"""Tokens on their way through a job: one flat array of ids, and a table with an entry for each run of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

PADDING = 0xFFFFFFFF
"""The `input` of a run of padding."""

ENTRY = np.dtype(
    [
        ("length", "<i8"),  # in tokens
        ("position", "<i8"),  # of the first of these tokens in its document
        ("record", "<u8"),  # line or row, counted from 1 ...
        ("after_byte", "<u8"),  # ... from this byte of the input
        ("ordinal", "<u8"),  # place among the entries of its unit
        ("hash", "<u8"),  # of the text
        ("key", "<u8"),  # where a shuffle puts it
        ("input", "<u4"),  # place in the job's list of inputs
        ("piece", "<u4"),  # which unit of that input
        ("text_bytes", "<u4"),
        ("fate", "u1"),
        ("opens_record", "?"),  # a record may hold several documents
        ("special_text", "?"),  # the text spells a special token
        ("held_out", "?"),
    ]
)


class Fate(IntEnum):
    """What became of a record. Every record has an entry, so counts and errors take effect when they are reached."""

    KEPT = 0
    BLANK = 1  # a blank line, which is no record but has a number
    HEADER = 2
    NULL = 3
    EMPTY = 4
    FILTERED = 5
    DAMAGED = 6


@dataclass(frozen=True)
class Batch:
    """Documents, or after packing the segments of rows. `table["length"]` cuts `ids` into them."""

    ids: Array
    table: Array

    @classmethod
    def of(cls, documents: Sequence[Sequence[int]]) -> "Batch":
        table = np.zeros(len(documents), ENTRY)
        table["length"] = [len(document) for document in documents]
        return cls(np.array([token for document in documents for token in document], np.uint32), table)

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> "Batch":
        batches = [batch for batch in batches if len(batch)]
        if len(batches) < 2:
            return batches[0] if batches else cls.of([])
        # As bytes, NumPy copies a table whole rather than column by column.
        table = np.concatenate([batch.table.view(np.uint8) for batch in batches]).view(ENTRY)
        return cls(np.concatenate([batch.ids for batch in batches]), table)

    @cached_property
    def offsets(self) -> Array:
        """Where each entry starts in `ids`, and where the last one ends."""
        offsets = np.zeros(len(self.table) + 1, np.int64)
        self.table["length"].cumsum(out=offsets[1:])
        return offsets

    @property
    def tokens(self) -> int:
        """The ids that are not padding."""
        return int(self.table["length"][self.table["input"] != PADDING].sum())

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, entries: slice) -> "Batch":
        start, stop, _ = entries.indices(len(self.table))
        if stop - start == len(self.table):  # the usual case, and it keeps the offsets
            return self
        return Batch(self.ids[self.offsets[start] : self.offsets[stop]], self.table[start:stop])

    def tolist(self) -> list[list[int]]:
        return cut_into_lists(self.ids, self.offsets)

    def take(self, order: Array) -> "Batch":
        """Copy entries in the given order.

        >>> Batch.of([[1], [2, 2], [3]]).take(np.array([1, 2, 0])).tolist()
        [[2, 2], [3], [1]]
        """
        if not len(order):
            return self[:0]
        breaks = np.flatnonzero(np.diff(order) != 1)  # neighbours are copied in one go
        starts = self.offsets[order[np.concatenate([[0], breaks + 1])]].tolist()
        stops = self.offsets[order[np.concatenate([breaks, [-1]])] + 1].tolist()
        view = self.ids.data
        ids = b"".join([view[start:stop] for start, stop in zip(starts, stops, strict=True)])
        return Batch(np.frombuffer(ids, self.ids.dtype), self.table.take(order))

    def where(self, mask: Array) -> "Batch":
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def split(self, tokens: int) -> tuple["Batch", "Batch"]:
        """Cut after a number of tokens, inside an entry if need be.

        >>> [half.tolist() for half in Batch.of([[1], [2, 3, 4]]).split(2)]
        [[[1], [2]], [[3, 4]]]
        """
        tokens = min(tokens, len(self.ids))
        entry = int(self.offsets.searchsorted(tokens))
        if not (excess := self.offsets[entry] - tokens):
            return self[:entry], self[entry:]
        head, tail = self.table[:entry].copy(), self.table[entry - 1 :].copy()
        head["length"][-1] -= excess
        tail["length"][0] = excess
        tail["position"][0] += head["length"][-1]
        return Batch(self.ids[:tokens], head), Batch(self.ids[tokens:], tail)

    def move_separator(self, separator: int, *, to_front: bool) -> "Batch":
        """Move the separator to the other end of each document that has one.

        >>> Batch.of([[5, 6, 0], [7, 0], [8]]).move_separator(0, to_front=True).tolist()
        [[0, 5, 6], [0, 7], [8]]
        """
        filled = self.table["length"] > 0
        firsts, lasts = self.offsets[:-1][filled], self.offsets[1:][filled] - 1
        old, new = (lasts, firsts) if to_front else (firsts, lasts)
        found = self.ids[old] == separator
        leaves, stays = np.ones(len(self.ids), bool), np.ones(len(self.ids), bool)
        leaves[old[found]] = stays[new[found]] = False
        ids = np.full_like(self.ids, separator)
        ids[stays] = self.ids[leaves]
        return Batch(ids, self.table)


def count_up(lengths: Array) -> Array:
    """Count from zero within each of several runs.

    >>> count_up(np.array([2, 0, 3])).tolist()
    [0, 1, 0, 1, 2]
    """
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def cut_into_lists(values: Array, offsets: Array) -> list[list[int]]:
    return [values[start:stop].tolist() for start, stop in pairwise(offsets.tolist())]
