"""The index of a shard: where each segment ends, and where it came from."""

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tokprep.batch import Batch
from tokprep.inputs import Input
from tokprep.storage.archives import member_of, name_of_member
from tokprep.storage.arrays import npy_header
from tokprep.tables import PADDING, Array, count_up

SEGMENT = np.dtype(
    [
        ("end", "<u8"),  # exclusive, in tokens from the shard's start
        ("record", "<u8"),
        ("after_byte", "<u8"),
        ("input", "<u4"),
        ("position", "<u4"),
    ]
)
HEADER_BYTES = len(npy_header(SEGMENT, 0))
IGNORED_LABEL = -100


def segments_of(batch: Batch, start: int) -> Array:
    segments = np.empty(len(batch), SEGMENT)
    segments["end"] = start + batch.offsets[1:]
    for column in ("record", "after_byte", "input", "position"):
        segments[column] = batch.table[column]
    return segments


def first_ending_after(segments: Array, token: int) -> int:
    """A binary search that, unlike NumPy's, does not copy a column of a mapped file."""
    low, high, ends = 0, len(segments), segments["end"]
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ends[middle] <= token else (low, middle)
    return low


def overlapping(segments: Array, start: int, stop: int) -> tuple[Array, Array]:
    """The segments that hold the tokens from `start` up to `stop`, cut to fit, and their lengths."""
    first = first_ending_after(segments, start)
    found = segments[first : first_ending_after(segments, stop - 1) + 1].copy()
    found["position"][0] += start - (int(segments["end"][first - 1]) if first else 0)
    found["end"][-1] = stop
    return found, np.diff(found["end"].astype(np.int64), prepend=start)


def continues(earlier: Array, earlier_lengths: Array, later: Array) -> Array:
    """Whether each of `later` carries on the document of the same element of `earlier`."""
    same = (earlier["input"] == later["input"]) & (earlier["record"] == later["record"])
    return same & (earlier["position"] + earlier_lengths == later["position"]) & (later["input"] != PADDING)


class Boundaries(NamedTuple):
    """The runs of some rows, each within one document or all padding."""

    lengths: Array
    is_padding: Array

    def edges(self, row_starts: Array) -> Array:
        """Where the runs start and end, once they are cut at each row."""
        return np.union1d(row_starts, np.cumsum(self.lengths))

    def position_ids(self, row_starts: Array) -> Array:
        """
        >>> Boundaries(np.array([3, 3]), np.array([False, False])).position_ids(np.array([0, 4])).tolist()
        [0, 1, 2, 0, 0, 1]
        """
        return count_up(np.diff(self.edges(row_starts)))

    def labels(self, ids: Array, position_ids: Array | None = None, mask: Array | None = None) -> Array:
        """Padding is ignored, and what `mask` leaves out.

        With `position_ids`, so is each first token, which another document would predict.
        """
        ignored = np.repeat(self.is_padding, self.lengths)
        if mask is not None:
            ignored |= mask == 0
        if position_ids is not None:
            ignored |= position_ids == 0
        return np.where(ignored, IGNORED_LABEL, ids.astype(np.int64))


def origin(path: str, record: int, after_byte: int, noun: str = "record") -> str:
    """Within an archive, a reader's `noun` begins with the member's name. Record 0 is the file as a whole.

    >>> origin("a.zip", 2 << 40 | 7, 0), origin("a.zip", 2 << 40 | 7, 0, "b.jsonl, line")
    ('a.zip, member 2, record 7', 'a.zip, b.jsonl, line 7')
    """
    member, record = member_of(record)
    place = f"{path}, member {member}" if member and "," not in noun and noun != "member" else path
    return f"{place}, {noun} {record}" + (f" after byte {after_byte}" if after_byte else "") if record else path


def locate(inputs: Sequence[Input], entry: Array, noun: str = "record") -> str:
    return exact_origin(inputs[int(entry["input"])].path, int(entry["record"]), int(entry["after_byte"]), noun)


def exact_origin(path: str, record: int, after_byte: int, noun: str = "record") -> str:
    """Like `origin`, but with a member's name, or with lines counted from the top, if the file is at hand to read."""
    if noun == "record" and (member := member_of(record)[0]) and (name := name_of_member(path, member)):
        noun = f"{name}, {noun}"
    if not after_byte or not os.path.isfile(path):
        return origin(path, record, after_byte, noun)
    return origin(path, record + lines_before(path, after_byte), 0, noun)


def lines_before(path: str, after_byte: int) -> int:
    """Those that begin before a byte, and so belong to earlier units."""
    return _lines_before(path, after_byte, os.stat(path).st_mtime_ns)


@lru_cache(4096)
def _lines_before(path: str, after_byte: int, stamp: int) -> int:
    with open(path, "rb") as file:
        blocks = (file.read(min(1 << 20, after_byte - 1 - start)) for start in range(0, after_byte - 1, 1 << 20))
        return 1 + sum(block.count(b"\n") for block in blocks)
