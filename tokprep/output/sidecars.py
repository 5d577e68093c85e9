"""The table of sidecars: the files beside a shard that have a value for each of its tokens or segments.

Gathering, formatting, rewinding, clearing, collecting and reading all loop over `SIDECARS`. To store a further column,
add an entry here, and have a transform fill a `Column` of the same name.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from tokprep.errors import TokprepError
from tokprep.output import index
from tokprep.output.checkpoint import Extent
from tokprep.output.manifest import Shard
from tokprep.storage.arrays import FileArray
from tokprep.storage.store import OutputStore
from tokprep.tables import Array

NO_FIELDS = b"{}\n"
"""The line of a segment that has no kept fields."""

_LINES_AT_A_TIME = 1024
_decode_fields = msgspec.json.Decoder(dict[str, Any]).decode


class Per(Enum):
    """What a sidecar has one value for."""

    TOKEN = "token"
    SEGMENT = "segment"
    KEPT_BYTE = "kept byte"


@dataclass(frozen=True)
class Sidecar:
    """One kind of file beside a shard. It is a bare array, after a header of `header_bytes`."""

    name: str  # The name of the column that fills it, and the suffix of its raw file.
    dtype: np.dtype[Any]
    per: Per
    pattern: str  # Its published name, in which {} stands for the shard's name without extension.
    header_bytes: int = 0
    counted_as: str | None = None  # The key of `Shard.counts` under which its values that are not 0 are counted.

    @property
    def is_for_trainers(self) -> bool:
        """Whether it belongs with the data files, and not with the index."""
        return not self.pattern.startswith("index/")

    def file_name(self, stem: str) -> str:
        return self.pattern.format(stem)

    def count_in(self, extent: Extent) -> int:
        """Return the number of this sidecar's values in a raw shard of the given extent."""
        return {Per.TOKEN: extent.length, Per.SEGMENT: extent.segments, Per.KEPT_BYTE: extent.kept_bytes}[self.per]

    def file_of(self, shard: Shard) -> str | None:
        """Return the name of this sidecar's file for a published shard, or None if the shard has no such file."""
        name = self.file_name(shard.stem)
        # A user's sink may have made a file of the same name. Only for our own file does the shard have a count.
        is_ours = self.counted_as is None or self.counted_as in shard.counts
        return name if name in shard.files and is_ours else None

    def open(self, store: OutputStore, shard: Shard) -> FileArray | None:
        """Return this sidecar's values for a published shard, or None if the shard has no such file."""
        if (name := self.file_of(shard)) is None:
            return None
        extent = Extent(shard.split, length=shard.length, segments=shard.segments, kept_bytes=shard.files[name].size)
        return store.array(name, self.dtype, self.header_bytes, self.count_in(extent))


SEGMENTS = Sidecar("segments", index.SEGMENT, Per.SEGMENT, "index/{}.segments", header_bytes=index.HEADER_BYTES)
HASHES = Sidecar("hash", np.dtype("<u8"), Per.SEGMENT, "index/{}.hashes")
MASK = Sidecar("mask", np.dtype("u1"), Per.TOKEN, "{}.mask", counted_as="trained")
KEPT_LINES = Sidecar("kept", np.dtype("u1"), Per.KEPT_BYTE, "index/{}.kept")
KEPT_ENDS = Sidecar("kept_ends", np.dtype("<u8"), Per.SEGMENT, "index/{}.kept_ends")

SIDECARS = [
    SEGMENTS,  # Where each segment ends, and where it came from.
    HASHES,  # The hash of each segment's document, as that was read.
    MASK,  # 1 for each token that is trained, if there are conversations.
    KEPT_LINES,  # The fields of `source.keep`, as a line of JSON for each segment.
    KEPT_ENDS,  # Where each of those lines ends.
]


def sidecars_of(shard: Shard) -> dict[Sidecar, str]:
    """Return the sidecars that a published shard has, with their file names."""
    return {sidecar: name for sidecar in SIDECARS if (name := sidecar.file_of(shard))}


def line_sizes(table: Array) -> Array:
    """Return the size in bytes of each entry's line of kept fields. They are 0 if the job keeps no fields."""
    if "kept_bytes" not in (table.dtype.names or ()):
        return np.zeros(len(table), np.int64)
    return np.maximum(table["kept_bytes"].astype(np.int64), len(NO_FIELDS))


@dataclass(frozen=True)
class KeptFields:
    """The fields of `source.keep` in a shard, read from their two sidecars. Slicing gives a dict for each segment."""

    lines: FileArray
    ends: FileArray

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for first in range(0, len(self.ends), _LINES_AT_A_TIME):
            yield from self[first : first + _LINES_AT_A_TIME]

    def __getitem__(self, segments: slice) -> list[dict[str, Any]]:
        first, stop, _ = segments.indices(len(self.ends))
        edges = self.ends[first - 1 : stop].tolist() if first else [0, *self.ends[:stop].tolist()]
        content = self.lines[edges[0] : edges[-1]].data
        try:
            return [_decode_fields(content[start - edges[0] : end - edges[0]]) for start, end in pairwise(edges)]
        except (ValueError, RecursionError):
            raise TokprepError(f"{self.lines.path} is damaged. Find the bad files with action=verify.") from None
