"""What a sink works on. A `Layout` says how ids are cut, and a `RawShard` is a full shard that has no format yet."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tokprep.batch import cut_into_lists
from tokprep.inputs import Input
from tokprep.output import index
from tokprep.output.compat import FORMAT_VERSION
from tokprep.output.sidecars import MASK, KeptFields
from tokprep.storage.arrays import BLOCK_ITEMS, FileArray
from tokprep.tables import PADDING, Array

if TYPE_CHECKING:  # `TokenDataset` imports the sinks, and must work without a tokenizer library.
    from tokprep.tokenization.encoder import Encoder


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a sink wants the ids cut, and its shards named.

    In `Sink.layout`, change the result of `super().layout(request)` with `dataclasses.replace`.

    Attributes:
        dtype: The type of the ids.
        row_tokens: The length of a row, or None if there are no rows.
        shard_tokens: The most tokens in a shard, or None if there is no limit.
        whole_documents: Whether a shard may end only between documents.
        limits_cut_documents: If false, the document that reaches `max_tokens` is written in full.
        header_bytes: How much room to leave before the ids, for `RawShard.keep_ids` to fill.
        separator_first: Whether to move each EOS to the front of its document.
        stems: Each split's file name without a suffix, for a format that has one file for each split.
        split_folders: Whether each split's shards are in a folder of its name.
        per_file_suffix: With `per_file`, this is added to the name of each shard.
    """

    dtype: np.dtype[Any]
    row_tokens: int | None
    shard_tokens: int | None
    whole_documents: bool = False
    limits_cut_documents: bool = True
    header_bytes: int = 0
    separator_first: bool = False
    stems: Mapping[str, str] | None = None
    split_folders: bool = False
    per_file_suffix: str = ""


@dataclass(frozen=True)
class Rows:
    """Some consecutive rows, as flat arrays. If the job has no rows, each document counts as one."""

    ids: Array
    offsets: Array  # Where each row starts in `ids`, and where the last one ends.
    inputs: Array  # The number of the input from which each row's first token came.
    boundaries: index.Boundaries
    mask: Array | None = None  # If the job has a loss mask: 1 for each id that is trained.

    def position_ids(self) -> Array:
        """Return each token's position. It restarts at each document and at each row."""
        return self.boundaries.position_ids(self.offsets)

    def labels(self, position_ids: Array | None = None) -> Array:
        """Return the ids with -100 for padding, for what is not trained, and wherever `position_ids` restart."""
        return self.boundaries.labels(self.ids, position_ids, self.mask)

    def seq_lengths(self) -> tuple[Array, Array]:
        """Return the lengths of the rows' documents, and each row's offset among them. Padding counts as a document."""
        edges = self.boundaries.edges(self.offsets)
        return np.diff(edges), np.searchsorted(edges, self.offsets)

    def lists(self, values: Array) -> list[list[int]]:
        """Cut an array that has one value for each token into a list for each row."""
        return cut_into_lists(values, self.offsets)


class SegmentBlock(NamedTuple):
    """Consecutive entries of a shard's index, with the token at which each starts and ends."""

    segments: Array
    starts: Array
    ends: Array


@dataclass(kw_only=True)
class RawShard:
    """A full shard, as `Sink.write` gets it. A user's sink may use `rows`, `create`, `keep_ids` and the following.

    Attributes:
        ids: The shard's ids. `len(shard.ids)` counts them, and a slice is a NumPy array.
        segments: The shard's index, which is read in the same way. It has an entry for each piece of a document, and
            for each run of padding.

    Examples:
        ```python
        with shard.create(".txt").open("w") as file:
            for rows in shard.rows():
                for ids in rows.lists(rows.ids):
                    print(*ids, file=file)
        ```
    """

    ids: FileArray
    segments: FileArray
    columns: Mapping[str, FileArray] = field(default_factory=dict)  # The sidecars, such as the loss mask, by name.
    kept: KeptFields | None = None
    kept_names: Sequence[str] = ()  # The fields that any source of the job keeps.
    layout: Layout
    stem: str  # The shard's name without a suffix.
    pads: bool
    inputs: Sequence[Input]
    subsets: Sequence[str]  # For each input: the name of its source in a mix, or else its top folder.
    encoder: "Encoder"
    tokenizer_name: str
    threads: int  # How many threads the sink may use.
    format_version: int = FORMAT_VERSION

    # Writing the shard fills these in.
    drafts: dict[str, Path] = field(default_factory=dict)  # Each file by its final name. The first is the data file.
    offset: int | None = None  # The byte at which the ids start in the data file, if they are a plain array.
    counts: Counter[str] = field(default_factory=Counter)  # These are added to the manifest's counts.

    def create(self, suffix: str) -> Path:
        """Return a path to write to. The file is later renamed to the shard's name plus `suffix`.

        The first file that a sink creates is the shard's data file. A sink must write to no other paths.
        """
        return self.drafts.setdefault(self.stem + suffix, self.ids.path.with_suffix(f".draft{len(self.drafts)}"))

    def keep_ids(self, suffix: str, header: bytes = b"") -> None:
        """Use the file of raw ids as the data file, without a copy. `header` must have `Layout.header_bytes`.

        tokprep can read a user's format back only if it is written in this way. `TokenDataset`, `source=tokens`,
        `search` and the decoded rows of `inspect` depend on that.
        """
        if len(header) != self.ids.offset:
            raise ValueError(f"The layout left {self.ids.offset} bytes for a header, not {len(header)}.")
        with self.ids.path.open("r+b") as file:
            file.write(header)
        self.drafts[self.stem + suffix] = self.ids.path
        self.offset = len(header)

    def rows(self) -> Iterator[Rows]:
        """Yield all rows, about a million tokens at a time. Without `seq_len`, each document counts as a row.

        Each item has the flat arrays `ids` and `mask`. The mask is None if the job has none. The item's method
        `lists(array)` cuts either array into a list for each row.
        """
        all_segments = self.segments.map()
        mask = self.columns.get(MASK.name)
        row_tokens = self.layout.row_tokens
        start = 0
        while start < len(self.ids):
            stop = self._end_of_block(all_segments, start)
            segments, lengths = index.overlapping(all_segments, start, stop)
            ends = np.cumsum(lengths)
            offsets = np.arange(0, stop - start + 1, row_tokens) if row_tokens else np.append(0, ends)
            first_segments = np.searchsorted(ends, offsets[:-1], "right")
            yield Rows(
                ids=self.ids[start:stop],
                offsets=offsets,
                inputs=segments["input"][first_segments],
                boundaries=index.Boundaries(lengths, segments["input"] == PADDING),
                mask=None if mask is None else mask[start:stop],
            )
            start = stop

    def spans(self) -> Iterator[SegmentBlock]:
        """Yield the index a block at a time, with the start and the end of each segment."""
        reached = 0
        for segments in self.segments.blocks():
            ends = segments["end"].astype(np.int64)
            yield SegmentBlock(segments, np.concatenate([[reached], ends[:-1]]), ends)
            reached = ends[-1]

    def _end_of_block(self, segments: Array, start: int) -> int:
        """Return the end of a row, or else of a document, about `BLOCK_ITEMS` tokens after `start`."""
        if row_tokens := self.layout.row_tokens:
            rows = max(BLOCK_ITEMS // row_tokens, 1)
            return min(start + rows * row_tokens, len(self.ids))
        last_token = min(start + BLOCK_ITEMS, len(self.ids)) - 1
        return int(segments["end"][index.first_ending_after(segments, last_token)])
