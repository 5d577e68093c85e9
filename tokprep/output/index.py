"""The index of a shard: where each segment ends, and where it came from.

A *segment* is a run of tokens that belong to one document, or a run of padding. A document that is cut at the end of a
row or a shard has several. This module also puts a record's origin into words, for messages and logs.
"""

import os
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tokprep.batch import Batch
from tokprep.inputs import Input
from tokprep.storage.archives import member_of, name_of_member
from tokprep.storage.arrays import npy_header
from tokprep.storage.file_names import format_of
from tokprep.tables import PADDING, Array, count_up

SEGMENT = np.dtype(
    [
        ("end", "<u8"),  # The index in the shard of the first token after the segment.
        ("record", "<u8"),  # The number of the document's line or row in its input.
        ("after_byte", "<u8"),  # The byte of the input from which `record` counts.
        ("input", "<u4"),  # The input's number, or `PADDING`.
        ("position", "<u4"),  # The index in the document of the segment's first token.
    ]
)
HEADER_BYTES = len(npy_header(SEGMENT, 0))
IGNORED_LABEL = -100  # PyTorch's cross entropy leaves this label out of the loss.

_BLOCK_BYTES = 1 << 20


def segments_of(batch: Batch, start: int) -> Array:
    """Return the index's rows for a batch that is written after `start` tokens of its shard."""
    segments = np.empty(len(batch), SEGMENT)
    segments["end"] = start + batch.offsets[1:]
    for column in ("record", "after_byte", "input", "position"):
        segments[column] = batch.table[column]
    return segments


def first_ending_after(segments: Array, token: int) -> int:
    """Return the index of the segment that holds a token, or the number of segments if none does."""
    return bisect_right(segments["end"], token)  # NumPy's own search would copy the column of a mapped file.


def overlapping(segments: Array, start: int, stop: int) -> tuple[Array, Array]:
    """Return the segments that hold the tokens from `start` up to `stop`, cut to fit, and their lengths."""
    first = first_ending_after(segments, start)
    last = first_ending_after(segments, stop - 1)
    start_of_first = int(segments["end"][first - 1]) if first else 0
    clipped = segments[first : last + 1].copy()
    clipped["position"][0] += start - start_of_first
    clipped["end"][-1] = stop
    return clipped, np.diff(clipped["end"].astype(np.int64), prepend=start)


def continues(earlier: Array, earlier_lengths: Array, later: Array) -> Array:
    """Return, for each `i`, whether the segment `later[i]` continues the document of `earlier[i]` without a gap."""
    is_same_record = (earlier["input"] == later["input"]) & (earlier["record"] == later["record"])
    is_adjacent = earlier["position"] + earlier_lengths == later["position"]
    return is_same_record & is_adjacent & (later["input"] != PADDING)


class Boundaries(NamedTuple):
    """How the tokens of some rows divide into runs. A run lies within one document, or is all padding."""

    lengths: Array
    is_padding: Array

    def edges(self, row_starts: Array) -> Array:
        """Return the indexes at which the runs start and end, once they are also cut at the start of each row."""
        return np.union1d(row_starts, np.cumsum(self.lengths))

    def position_ids(self, row_starts: Array) -> Array:
        """Number the tokens, starting again from 0 at each run and at each row.

        >>> Boundaries(np.array([3, 3]), np.array([False, False])).position_ids(np.array([0, 4])).tolist()
        [0, 1, 2, 0, 0, 1]
        """
        return count_up(np.diff(self.edges(row_starts)))

    def labels(self, ids: Array, position_ids: Array | None = None, mask: Array | None = None) -> Array:
        """Return the ids as labels, with `IGNORED_LABEL` for padding and wherever `mask` is 0.

        With `position_ids`, the first token of each run is ignored too, as it would be predicted from another document.
        """
        ignored = np.repeat(self.is_padding, self.lengths)
        if mask is not None:
            ignored |= mask == 0
        if position_ids is not None:
            ignored |= position_ids == 0
        return np.where(ignored, IGNORED_LABEL, ids.astype(np.int64))


def origin(path: str, record: int, after_byte: int, noun: str = "record") -> str:
    """Say in words where a record is. Record 0 stands for the file as a whole.

    `noun` is what the record's number counts, such as "line". Within an archive, the number also holds that of the
    member, and a reader may begin `noun` with the member's name.

    >>> origin("a.zip", 2 << 40 | 7, 0), origin("a.zip", 2 << 40 | 7, 0, "b.jsonl, line")
    ('a.zip, member 2, record 7', 'a.zip, b.jsonl, line 7')
    """
    member, record = member_of(record)
    if not record:
        return path
    noun_names_member = "," in noun or noun == "member"
    file = f"{path}, member {member}" if member and not noun_names_member else path
    counted_from = f" after byte {after_byte}" if after_byte else ""
    return f"{file}, {noun} {record}{counted_from}"


def locate(inputs: Sequence[Input], entry: Array, noun: str = "record") -> str:
    """Say in words where the record of a table's entry is, as `exact_origin` does."""
    return exact_origin(inputs[int(entry["input"])].path, int(entry["record"]), int(entry["after_byte"]), noun)


def exact_origin(path: str, record: int, after_byte: int, noun: str = "record") -> str:
    """Say where a record is, as `origin` does, but read a local file to name its member or count lines from its top.

    >>> exact_origin("a.csv", 7, 0), exact_origin("a.parquet", 7, 0)
    ('a.csv, line 7', 'a.parquet, record 7')
    """
    member, _ = member_of(record)
    if noun == "record" and member and (name := name_of_member(path, member)):
        noun = f"{name}, {noun}"
    elif noun == "record" and format_of(path) in ("csv", "tsv"):
        noun = "line"  # A row is known by the line on which it starts, and may have several.
    if not after_byte or not os.path.isfile(path):
        return origin(path, record, after_byte, noun)
    return origin(path, record + lines_before(path, after_byte), 0, noun)


def lines_before(path: str, after_byte: int) -> int:
    """Count the lines of a local file that begin before a byte, and so belong to earlier units."""
    return _lines_before(path, after_byte, os.stat(path).st_mtime_ns)


@lru_cache(4096)
def _lines_before(path: str, after_byte: int, modified_ns: int) -> int:
    """Count the lines. `modified_ns` is only part of the cache's key, so that a changed file is read again."""
    stop = after_byte - 1  # A newline in the last byte would begin a line at `after_byte`, and not before it.
    with open(path, "rb") as file:
        blocks = (file.read(min(_BLOCK_BYTES, stop - start)) for start in range(0, stop, _BLOCK_BYTES))
        return 1 + sum(block.count(b"\n") for block in blocks)
