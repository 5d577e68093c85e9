"""Tables describe documents without holding their ids, so the job's own process can order them cheaply.

A table is a structured NumPy array. As it leaves a reader, it has an *entry* for each record, even for one that is
skipped. After packing, it has an entry for each piece of a document and for each run of padding.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

PADDING = 0xFFFFFFFF
"""The `input` of a run of padding."""

ENTRY = np.dtype(
    [
        ("length", "<i8"),  # In tokens.
        ("position", "<i8"),  # The index of the first of these tokens in its document.
        ("record", "<u8"),  # The line or row, counted from 1 at `after_byte`.
        ("after_byte", "<u8"),  # The byte of the input at which that count starts.
        ("ordinal", "<u8"),  # The entry's index among those of its unit.
        ("hash", "<u8"),  # The hash of the text as it was read.
        ("input", "<u4"),  # An index into the job's list of inputs.
        ("piece", "<u4"),  # The unit's index among those of that input.
        ("text_bytes", "<u4"),
        ("status", "u1"),  # A `Status`.
        ("opens_record", "?"),  # True for the first document of a record, and False for any further ones.
        ("special_text", "?"),  # Whether the document contains a special token's text.
    ]
)
"""The fields that every table has. A job's columns follow them."""

EMPTY = np.zeros(0, ENTRY)


class Status(IntEnum):
    """What became of a record: it was kept, or it was skipped for one of these reasons.

    A skipped record still has an entry. So it is counted, or raises its error, only if the job reads as far as that.
    """

    KEPT = 0
    BLANK = 1  # A blank line. It has a number, but is not counted as a record.
    HEADER = 2
    NULL = 3
    EMPTY = 4
    FILTERED = 5
    DAMAGED = 6
    OTHER_PART = 7  # Another part of the job keeps and counts it.
    UNTRAINED = 8  # A conversation with nothing to train on.
    TOO_LONG = 9  # It does not fit into a row.
    HELD_OUT = 10  # It is for validation, and with `val_per_source` another partition writes it.
    EARLIER = 11  # It is already in one of the outputs that `after` names.


def offsets(table: Array) -> Array:
    """Return the number of tokens before each entry, and then their total."""
    starts = np.zeros(len(table) + 1, np.int64)
    table["length"].cumsum(out=starts[1:])
    return starts


def tokens(table: Array) -> int:
    """Count the tokens that are not padding."""
    return int(table["length"][table["input"] != PADDING].sum())


def convert(table: Array, dtype: np.dtype[Any]) -> Array:
    """Return the same entries with the fields of `dtype`. New fields hold zeros."""
    if table.dtype == dtype:
        return table
    converted = np.zeros(len(table), dtype)
    for name in set(dtype.names or ()) & set(table.dtype.names or ()):
        converted[name] = table[name]
    return converted


def join(tables: Sequence[Array]) -> Array:
    """Concatenate tables. The result has the fields of the table with the largest entries."""
    tables = [table for table in tables if len(table)]
    if len(tables) < 2:
        return tables[0] if tables else EMPTY
    widest = max((table.dtype for table in tables), key=lambda dtype: dtype.itemsize)
    # As bytes, NumPy copies a table whole rather than field by field.
    return np.concatenate([as_bytes(convert(table, widest)) for table in tables]).view(widest)


def where(table: Array, mask: Array) -> Array:
    """Return the entries for which `mask` is true. If that is all of them, nothing is copied."""
    return table if mask.all() else table.take(np.flatnonzero(mask))


def split(table: Array, count: int) -> tuple[Array, Array]:
    """Cut a table in two after `count` tokens. An entry that lies across the cut is divided between the two."""
    starts = offsets(table)
    count = min(count, starts[-1])
    head_entries = int(starts.searchsorted(count))
    tokens_past_cut = starts[head_entries] - count
    if not tokens_past_cut:
        return table[:head_entries], table[head_entries:]
    head = table.take(np.arange(head_entries))  # `take` copies, so the caller's table stays as it is.
    tail = table.take(np.arange(head_entries - 1, len(table)))
    head["length"][-1] -= tokens_past_cut
    tail["length"][0] = tokens_past_cut
    tail["position"][0] += head["length"][-1]
    return head, tail


def as_bytes(array: Array) -> Array:
    """View an array as bytes. It is copied only if it is not contiguous."""
    return np.ascontiguousarray(array).view(np.uint8)


def count_up(lengths: Array) -> Array:
    """Count from zero within each of several runs.

    >>> count_up(np.array([2, 0, 3])).tolist()
    [0, 1, 0, 1, 2]
    """
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
