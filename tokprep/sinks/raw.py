"""A finished shard before it has a format, as a sink sees it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tokprep.arrays import BLOCK_ITEMS, FileArray
from tokprep.batch import cut_into_lists
from tokprep.inputs import Input
from tokprep.output import index
from tokprep.output.kept import KeptFields
from tokprep.output.manifest import FORMAT_VERSION
from tokprep.schema import MASK
from tokprep.sinks.layout import Layout
from tokprep.tables import PADDING, Array
from tokprep.tokenization.encoder import Encoder


@dataclass(frozen=True)
class Rows:
    """Some whole rows; or documents, if the job has no rows."""

    ids: Array
    offsets: Array
    inputs: Array  # where each row's first token came from
    boundaries: index.Boundaries
    mask: Array | None = None  # if the job has conversations: 1 for each id that is trained

    def position_ids(self) -> Array:
        return self.boundaries.position_ids(self.offsets)

    def labels(self, position_ids: Array | None = None) -> Array:
        """The ids with -100 for padding, for what is not trained, and wherever `position_ids` restart."""
        return self.boundaries.labels(self.ids, position_ids, self.mask)

    def seq_lengths(self) -> tuple[Array, Array]:
        """The lengths of the rows' documents, and each row's offset among them. Padding counts as a document."""
        edges = self.boundaries.edges(self.offsets)
        return np.diff(edges), np.searchsorted(edges, self.offsets)

    def lists(self, values: Array) -> list[list[int]]:
        """Cut an array with one value for each token into rows."""
        return cut_into_lists(values, self.offsets)


@dataclass(kw_only=True)
class RawShard:
    """A user's sink may rely on `ids`, `segments`, `rows`, `create` and `keep_ids`."""

    ids: FileArray
    segments: FileArray
    columns: Mapping[str, FileArray] = field(default_factory=dict)  # with a value for each id, or for each segment
    kept: KeptFields | None = None
    layout: Layout
    stem: str
    pads: bool
    inputs: Sequence[Input]
    subsets: Sequence[str]  # by input
    encoder: Encoder
    tokenizer_name: str
    threads: int
    format_version: int = FORMAT_VERSION
    drafts: dict[str, Path] = field(default_factory=dict)  # by final name; the first has the data
    offset: int | None = None  # of the ids in the data file, if they are stored as they are
    counts: Counter[str] = field(default_factory=Counter)

    def create(self, suffix: str) -> Path:
        """Where to write the file that will be named like the shard, plus `suffix`."""
        return self.drafts.setdefault(self.stem + suffix, self.ids.path.with_suffix(f".draft{len(self.drafts)}"))

    def keep_ids(self, suffix: str, header: bytes = b"") -> None:
        """Make the raw file itself the data file. `header` fills the room that the layout asked for."""
        if len(header) != self.ids.offset:
            raise ValueError(f"The layout left {self.ids.offset} bytes for a header, not {len(header)}.")
        with self.ids.path.open("r+b") as file:
            file.write(header)
        self.drafts[self.stem + suffix], self.offset = self.ids.path, len(header)

    def rows(self) -> Iterator[Rows]:
        """The whole shard, about a million tokens at a time."""
        segments, width, start = self.segments.map(), self.layout.row_tokens, 0
        while start < len(self.ids):
            stop = min(start + max(BLOCK_ITEMS // (width or 1), 1) * (width or 1), len(self.ids))
            if not width:
                stop = int(segments["end"][index.first_ending_after(segments, stop - 1)])
            found, lengths = index.overlapping(segments, start, stop)
            ends = np.cumsum(lengths)
            offsets = np.arange(0, stop - start + 1, width) if width else np.concatenate([[0], ends])
            inputs = found["input"][np.searchsorted(ends, offsets[:-1], "right")]
            boundaries, mask = index.Boundaries(lengths, found["input"] == PADDING), self.columns.get(MASK.name)
            yield Rows(self.ids[start:stop], offsets, inputs, boundaries, None if mask is None else mask[start:stop])
            start = stop

    def spans(self) -> Iterator[tuple[Array, Array, Array]]:
        """The segments a block at a time, with their starts and ends."""
        reached = 0
        for block in self.segments.blocks():
            ends = block["end"].astype(np.int64)
            yield block, np.concatenate([[reached], ends[:-1]]), ends
            reached = ends[-1]
