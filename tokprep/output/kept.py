"""The kept fields of a shard: a line of JSON for each segment, and where each line ends."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from tokprep.arrays import FileArray
from tokprep.errors import TokprepError
from tokprep.tables import Array

LINES, ENDS = "kept", "kept_ends"
"""The suffixes of its two files."""

LINE_TYPE, END_TYPE = np.dtype("u1"), np.dtype("<u8")
NO_FIELDS = b"{}\n"

_LINES_AT_A_TIME = 1024
_decode = msgspec.json.Decoder(dict[str, Any]).decode


def file_names(index_name: str) -> tuple[str, str]:
    """
    >>> file_names("index/train_000000.segments")
    ('index/train_000000.kept', 'index/train_000000.kept_ends')
    """
    stem = index_name.removesuffix("segments")
    return stem + LINES, stem + ENDS


def line_sizes(table: Array) -> Array:
    """Of each entry's line in a shard. They are zero if the job keeps nothing."""
    if "kept_bytes" not in (table.dtype.names or ()):
        return np.zeros(len(table), np.int64)
    return np.maximum(table["kept_bytes"].astype(np.int64), len(NO_FIELDS))


def field_lines(fields: dict[str, Any]) -> list[str]:
    """For people to read.

    >>> field_lines({"id": "a", "tags": ["b", None]})
    ['id: a', 'tags: ["b",null]']
    """
    return [
        f"{name}: {value if isinstance(value, str) else msgspec.json.encode(value).decode()}"
        for name, value in fields.items()
    ]


@dataclass(frozen=True)
class KeptFields:
    """A slice of it is a dict for each of those segments."""

    lines: FileArray
    ends: FileArray

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for first in range(0, len(self.ends), _LINES_AT_A_TIME):
            yield from self[first : first + _LINES_AT_A_TIME]

    def __getitem__(self, segments: slice) -> list[dict[str, Any]]:
        first, stop, _ = segments.indices(len(self.ends))
        edges = [0] * (not first) + self.ends[max(first - 1, 0) : stop].tolist()
        content = self.lines[edges[0] : edges[-1]].data
        try:
            return [_decode(content[start - edges[0] : end - edges[0]]) for start, end in pairwise(edges)]
        except (ValueError, RecursionError):
            raise TokprepError(f"{self.lines.path} is damaged. Find the bad files with action=verify.") from None
