"""A table has an entry for each record that was read, or for each run of tokens. It is a structured array."""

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
        ("length", "<i8"),  # in tokens
        ("position", "<i8"),  # of the first of these tokens in its document
        ("record", "<u8"),  # line or row, counted from 1 ...
        ("after_byte", "<u8"),  # ... from this byte of the input
        ("ordinal", "<u8"),  # place among the entries of its unit
        ("hash", "<u8"),  # of the text as it was read
        ("input", "<u4"),  # place in the job's list of inputs
        ("piece", "<u4"),  # which unit of that input
        ("text_bytes", "<u4"),
        ("status", "u1"),
        ("opens_record", "?"),  # a record may hold several documents
        ("special_text", "?"),  # the text spells a special token
    ]
)
"""The fields that every table has. A job's columns follow them."""

EMPTY = np.zeros(0, ENTRY)


class Status(IntEnum):
    """What became of a record. Every record has an entry, so counts and errors take effect when they are reached."""

    KEPT = 0
    BLANK = 1  # it has a number, but is not counted as a record
    HEADER = 2
    NULL = 3
    EMPTY = 4
    FILTERED = 5
    DAMAGED = 6
    OTHER_PART = 7  # another part of the job keeps and counts it
    UNTRAINED = 8  # a conversation with nothing to train on
    TOO_LONG = 9  # for a row
    HELD_OUT = 10  # from training, under `val_per_source`, where another partition reads the validation set
    EARLIER = 11  # in an output that the job comes `after`


def offsets(table: Array) -> Array:
    """Where each entry's tokens start, and where the last one's end."""
    found = np.zeros(len(table) + 1, np.int64)
    table["length"].cumsum(out=found[1:])
    return found


def tokens(table: Array) -> int:
    """The ids that are not padding."""
    return int(table["length"][table["input"] != PADDING].sum())


def convert(table: Array, dtype: np.dtype[Any]) -> Array:
    """The same entries with other fields. Those that are new hold zeros."""
    if table.dtype == dtype:
        return table
    converted = np.zeros(len(table), dtype)
    for name in set(dtype.names or ()) & set(table.dtype.names or ()):
        converted[name] = table[name]
    return converted


def join(tables: Sequence[Array]) -> Array:
    tables = [table for table in tables if len(table)]
    if len(tables) < 2:
        return tables[0] if tables else EMPTY
    widest = max((table.dtype for table in tables), key=lambda dtype: dtype.itemsize)
    # As bytes, NumPy copies a table whole rather than field by field.
    return np.concatenate([as_bytes(convert(table, widest)) for table in tables]).view(widest)


def where(table: Array, mask: Array) -> Array:
    return table if mask.all() else table.take(np.flatnonzero(mask))


def split(table: Array, count: int) -> tuple[Array, Array]:
    """Cut after `count` tokens, inside an entry if need be."""
    starts = offsets(table)
    count = min(count, starts[-1])
    entry = int(starts.searchsorted(count))
    if not (excess := starts[entry] - count):
        return table[:entry], table[entry:]
    head, tail = table.take(np.arange(entry)), table.take(np.arange(entry - 1, len(table)))
    head["length"][-1] -= excess
    tail["length"][0] = excess
    tail["position"][0] += head["length"][-1]
    return head, tail


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).view(np.uint8)


def count_up(lengths: Array) -> Array:
    """Count from zero within each of several runs.

    >>> count_up(np.array([2, 0, 3])).tolist()
    [0, 1, 0, 1, 2]
    """
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
