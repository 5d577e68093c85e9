"""Reads ranges of a finished output's tokens, with their segments, sidecars and origins.

A `SplitReader`, which `Output.split` gives, treats a split's shards as one sequence of tokens. It divides each range
among its `ShardReader`s, each of which opens the files of one shard.
"""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from tokprep.batch import Batch
from tokprep.errors import TokprepError
from tokprep.output import index
from tokprep.output.manifest import Manifest, Shard
from tokprep.output.sidecars import KEPT_ENDS, KEPT_LINES, SEGMENTS, KeptFields, Per, Sidecar, sidecars_of
from tokprep.reading.origins import Origin, origin_of
from tokprep.reading.segments import Segments
from tokprep.sinks.base import Sink, built_in
from tokprep.storage.arrays import BLOCK_ITEMS, FileArray
from tokprep.storage.store import OutputStore, inside
from tokprep.tables import ENTRY, PADDING, Array

_BATCH_TOKENS = 1 << 18  # About a megabyte of ids, which is what a source yields at a time.
_LOOK_AHEAD_TOKENS = 1 << 18  # How much of the index one step of the search for a document's start covers.


class Span(NamedTuple):
    """A range of a split's tokens."""

    ids: Array
    segments: Segments
    columns: dict[str, Array]  # Every sidecar that has a value for each token, such as the loss mask, by name.


@dataclass(frozen=True)
class DocumentBatch:
    """Consecutive whole documents that begin in one shard. A run of padding has an entry too."""

    batch: Batch  # The ids and columns. An EOS is at its document's end, even if the format stores it in front.
    shard: "ShardReader"
    segment_numbers: Array  # The index of each document's first segment in the shard.
    is_padding: Array
    may_be_cut: Array  # Whether each document may be only the start of its text, as a limit or a packer has cut it.
    end: int  # Where the last document ends, in tokens from the start of the shard.

    def __iter__(self) -> Iterator[tuple[Array, bool]]:
        """Yield each document's ids, and whether it may have been cut. Padding is left out."""
        offsets = self.batch.offsets
        for number in np.flatnonzero(~self.is_padding).tolist():
            yield self.batch.ids[offsets[number] : offsets[number + 1]], bool(self.may_be_cut[number])

    def kept_fields(self) -> list[dict[str, Any]]:
        """Read the fields of `source.keep` for each entry."""
        first = int(self.segment_numbers[0])
        fields = self.shard.kept_fields(first, int(self.segment_numbers[-1]) + 1)
        return [fields[number - first] for number in self.segment_numbers.tolist()]


def sink_of(manifest: Manifest) -> type[Sink]:
    """Return the class that reads a format back. For a user's format it is `Sink`, which knows only `keep_ids`."""
    return next((sink for sink in built_in() if sink.format == manifest.format), Sink)


class Mappable(Protocol):
    """Something that `MappedFiles` can hold, usually a `FileArray`."""

    def map(self) -> Array: ...


class MappedFiles:
    """A cache of memory maps. Each map holds a file open, so the oldest is closed when there are too many."""

    def __init__(self, limit: int = 2) -> None:
        self._limit = limit
        # An array's id is quicker to hash than the array. Holding on to the array keeps that id its own.
        self._maps: OrderedDict[int, tuple[Mappable, Array]] = OrderedDict()

    def get(self, array: Mappable) -> Array:
        entry = self._maps.get(id(array))
        if entry is None:
            if len(self._maps) >= self._limit:
                self._maps.popitem(last=False)
            entry = self._maps[id(array)] = (array, array.map())
        return entry[1]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle an empty cache, as a pickled map would be a copy of its whole file."""
        return MappedFiles, (self._limit,)


class ShardReader:
    """The files of one shard. Tokens are counted from the start of the shard."""

    def __init__(self, store: OutputStore, manifest: Manifest, shard: Shard, maps: MappedFiles | None = None) -> None:
        self.store = store
        self.manifest = manifest
        self.entry = shard  # What the manifest says of it.
        self._maps = maps or MappedFiles()

    @cached_property
    def ids(self) -> FileArray | None:
        """The ids as an array in the data file, or None if the format encodes them or does not store them."""
        if self.entry.offset is None:
            return None
        dtype = np.dtype(self.manifest.dtype).newbyteorder("<")
        return self.store.array(self.entry.file, dtype, self.entry.offset, self.entry.length)

    @cached_property
    def sidecars(self) -> dict[Sidecar, FileArray]:
        """The values of each sidecar that the shard has."""
        opened = {sidecar: sidecar.open(self.store, self.entry) for sidecar in sidecars_of(self.entry)}
        return {sidecar: values for sidecar, values in opened.items() if values is not None}

    @cached_property
    def index(self) -> FileArray:
        """The segments, which every shard has."""
        return self.store.array(self.entry.index, SEGMENTS.dtype, SEGMENTS.header_bytes, self.entry.segments)

    def id_blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        """Yield the ids from `start` up to `stop`, by default all. A format that encodes them is read from its top."""
        if self.ids is not None:
            stop = len(self.ids) if stop is None else stop
            for first in range(start, stop, BLOCK_ITEMS):
                yield self.ids[first : min(first + BLOCK_ITEMS, stop)]
            return
        with self._local_data_file() as path:
            reached = 0
            for block in sink_of(self.manifest).decode_ids(path):
                if reached + len(block) > start:
                    yield block[max(start - reached, 0) : None if stop is None else stop - reached]
                reached += len(block)
                if stop is not None and reached >= stop:
                    return

    def texts(self) -> Iterator[str]:
        """Yield the text of each row or document, if the format stores text and no ids."""
        with self._local_data_file() as path:
            yield from sink_of(self.manifest).stored_texts(path) or ()

    def segment_at(self, token: int) -> int:
        """Return the index of the segment that holds a token."""
        return index.first_ending_after(self._maps.get(self.index), token)

    def segment_start(self, number: int) -> int:
        """Return the token at which a segment starts."""
        return int(self._maps.get(self.index)["end"][number - 1]) if number else 0

    def segments(self, start: int, stop: int) -> Segments:
        return Segments(*index.overlapping(self._maps.get(self.index), start, stop))

    def segment_blocks(self) -> Iterator[Segments]:
        """Yield all segments, a few megabytes of the index at a time."""
        reached = 0
        for block in self.index.blocks():
            yield Segments(block, np.diff(block["end"].astype(np.int64), prepend=reached))
            reached = int(block["end"][-1])

    def last_document_end(self) -> int:
        """Return the length of the shard without the padding at its end."""
        inputs = self._maps.get(self.index)["input"]
        count = len(inputs)
        while count and inputs[count - 1] == PADDING:
            count -= 1
        return self.segment_start(count)

    def kept_fields(self, first: int, stop: int) -> list[dict[str, Any]]:
        """Read the fields of `source.keep` for the segments from `first` up to `stop`. Without any, each gets `{}`."""
        if KEPT_LINES not in self.sidecars:
            return [{} for _ in range(first, stop)]
        return KeptFields(self.sidecars[KEPT_LINES], self.sidecars[KEPT_ENDS])[first:stop]

    def origins(self, start: int, stop: int) -> list[Origin | None]:
        """Return the origin of each segment from token `start` up to `stop`, or None for padding."""
        entries = self.segments(start, stop).table[["input", "record", "after_byte"]].tolist()
        first = self.segment_at(start)
        all_fields = self.kept_fields(first, first + len(entries))
        return [
            origin_of(self.manifest, *entry, kept=fields) for entry, fields in zip(entries, all_fields, strict=True)
        ]

    @contextmanager
    def _local_data_file(self) -> Iterator[Path]:
        with self.store.on_disk([self.entry.file]) as copy:
            yield inside(copy, self.entry.file)


class ShardRange(NamedTuple):
    """The piece of a split's range that lies in one shard."""

    shard: ShardReader
    shard_start: int  # Where the shard starts in the split.
    start: int  # This and `stop` count from the start of the shard.
    stop: int


class SplitReader:
    """Consecutive shards as one sequence of tokens, padding included. `start` and `stop` count those tokens."""

    def __init__(
        self, store: OutputStore, manifest: Manifest, shards: Sequence[Shard], maps: MappedFiles | None = None
    ) -> None:
        self.store = store
        self.manifest = manifest
        self.shard_edges = [0, *accumulate(shard.length for shard in shards)]
        self._entries = shards
        self._maps = maps or MappedFiles()

    @cached_property
    def shards(self) -> list[ShardReader]:
        return [ShardReader(self.store, self.manifest, shard, self._maps) for shard in self._entries]

    def __len__(self) -> int:
        return self.shard_edges[-1]

    def sharing(self, maps: MappedFiles) -> "SplitReader":
        """Return a reader of the same shards that keeps its maps in another cache."""
        return SplitReader(self.store, self.manifest, self._entries, maps)

    def shard_ranges(self, start: int, stop: int) -> Iterator[ShardRange]:
        """Divide a range among the shards that hold it."""
        while start < stop:
            number = bisect_right(self.shard_edges, start) - 1
            shard_start = self.shard_edges[number]
            end = min(stop, self.shard_edges[number + 1])
            yield ShardRange(self.shards[number], shard_start, start - shard_start, end - shard_start)
            start = end

    def work_ranges(self, tokens: int) -> Iterator[tuple[int, int]]:
        """Cut the split into ranges for workers, each within one shard and of at most `tokens`.

        A shard that can only be read from its top is one range, however long it is.
        """
        for shard, (start, stop) in zip(self.shards, pairwise(self.shard_edges), strict=True):
            step = stop - start if shard.entry.offset is None else tokens
            for first in range(start, stop, step):
                yield first, min(first + step, stop)

    def read(self, start: int, stop: int) -> Span:
        """Read the ids, segments and columns of a range."""
        (span,) = self.read_each([start, stop])
        return span

    def read_each(self, edges: Sequence[int]) -> Iterator[Span]:
        """Read the range between each two neighbours of `edges`. Unlike `read` in a loop, this decodes a shard once."""
        for (start, stop), ids in zip(pairwise(edges), self._ids_between(edges), strict=True):
            yield Span(ids, self.segments(start, stop), self.columns(start, stop))

    def segments(self, start: int, stop: int) -> Segments:
        """Read only the segments of a range."""
        pieces = [shard.segments(first, end) for shard, _, first, end in self.shard_ranges(start, stop)]
        if len(pieces) == 1:
            return pieces[0]
        return Segments(_join([piece.table for piece in pieces]), _join([piece.lengths for piece in pieces]))

    def columns(self, start: int, stop: int) -> dict[str, Array]:
        """Read only the sidecars of a range that have a value for each token."""
        pieces: dict[str, list[Array]] = {}
        for shard, _, first, end in self.shard_ranges(start, stop):
            for sidecar, values in shard.sidecars.items():
                if sidecar.per is Per.TOKEN:
                    pieces.setdefault(sidecar.name, []).append(values[first:end])
        return {name: _join(arrays) for name, arrays in pieces.items()}

    def origins(self, start: int, stop: int) -> list[Origin | None]:
        """Return the origin of each segment of a range, with its kept fields, or None for padding."""
        return [
            origin for shard, _, first, end in self.shard_ranges(start, stop) for origin in shard.origins(first, end)
        ]

    def documents(self, start: int, stop: int) -> Iterator[DocumentBatch]:
        """Yield the documents that begin in a range, each up to its end, even if that is in a later shard.

        So ranges that cover the split give each document once. Pieces that the packer has put apart stay apart.
        """
        for shard, shard_start, first, end in self.shard_ranges(start, stop):
            documents_start = self._next_run_start(shard_start + first, limit=shard_start + end)
            if documents_start < shard_start + end:
                documents_stop = self._next_run_start(shard_start + end, limit=len(self))
                yield from self._document_batches(shard, shard_start, documents_start, documents_stop)

    def document_start(self, number: int) -> int:
        """Return the token at which a document starts, or the split's length if it has no more documents.

        This and `document_at` are for an output without rows. There, every segment starts a document, except that
        a shard's first one may continue the shard before.
        """
        for shard, shard_start in zip(self.shards, self.shard_edges, strict=False):
            if number < shard.entry.documents:
                continued_segments = shard.entry.segments - shard.entry.documents
                return shard_start + shard.segment_start(continued_segments + number)
            number -= shard.entry.documents
        return len(self)

    def document_at(self, token: int) -> int:
        """Return the number of the document that holds a token, in an output without rows."""
        number = bisect_right(self.shard_edges, token) - 1
        shard = self.shards[number]
        documents_up_to_shard_end = sum(earlier.entry.documents for earlier in self.shards[: number + 1])
        segments_up_to_shard_end = shard.entry.segments - shard.segment_at(token - self.shard_edges[number])
        return documents_up_to_shard_end - segments_up_to_shard_end

    def _ids_between(self, edges: Sequence[int]) -> Iterator[Array]:
        """Yield the ids between each two neighbours of `edges`, in one pass over the shards."""
        ranges = self.shard_ranges(edges[0], edges[-1])
        blocks = (block for shard, _, start, stop in ranges for block in shard.id_blocks(start, stop))
        unused: Array = np.empty(0, np.uint8)
        for start, stop in pairwise(edges):
            pieces = []
            while start < stop:
                if not len(unused):
                    if (block := next(blocks, None)) is None:
                        raise TokprepError(
                            f"{self.store.location} has too few ids. Find the bad file with action=verify."
                        )
                    unused = block
                pieces.append(unused[: stop - start])
                unused = unused[stop - start :]
                start += len(pieces[-1])
            yield _join(pieces)

    def _next_run_start(self, token: int, limit: int) -> int:
        """Return the first token from `token` on at which a document or padding begins, or else `limit`."""
        while 0 < token < limit:
            # The first run is the one that holds the token before, so the second is the one that is wanted.
            stop = min(token + _LOOK_AHEAD_TOKENS, limit)
            lengths = self.segments(token - 1, stop).runs().lengths
            if len(lengths) > 1:
                return token - 1 + int(lengths[0])
            token = stop
        return token

    def _document_batches(self, shard: ShardReader, shard_start: int, start: int, stop: int) -> Iterator[DocumentBatch]:
        """Yield the documents from `start` up to `stop`, which are edges of documents. All begin in `shard`."""
        tokenizer = self.manifest.tokenizer
        runs = self.segments(start, stop).runs()
        edges = start + runs.edges
        is_padding = runs.is_padding
        segment_numbers = shard.segment_at(start - shard_start) + runs.first_segments
        ends_at_a_limit = self._ends_at_a_limit(edges)
        # A conversation ends as its template likes, so only plain text is sure to end with the EOS.
        eos_marks_the_end = tokenizer.add_eos and not tokenizer.eos_first and not tokenizer.chat_template

        bounds = batch_bounds(edges)
        for (first, end), ids in zip(pairwise(bounds), self._ids_between(edges[bounds].tolist()), strict=True):
            batch = batch_of(ids, edges[first : end + 1], self.columns(int(edges[first]), int(edges[end])))
            if tokenizer.eos_first and tokenizer.eos_id is not None:
                batch = batch.move_separator(tokenizer.eos_id, to_front=False)
            lacks_eos = batch.ids[batch.offsets[1:] - 1] != tokenizer.eos_id
            yield DocumentBatch(
                batch=batch,
                shard=shard,
                segment_numbers=segment_numbers[first:end],
                is_padding=is_padding[first:end],
                may_be_cut=lacks_eos if eos_marks_the_end else ends_at_a_limit[first:end],
                end=int(edges[end]) - shard_start,
            )

    def _ends_at_a_limit(self, edges: Array) -> Array:
        """Return a mask of the documents between `edges` that end where a job may have cut them short.

        A packer cuts after whole rows. A limit on tokens cuts the last document of a partition, and any shard may be
        the last of its partition.
        """
        ranges = self.shard_ranges(int(edges[0]), int(edges[-1]))
        ends_a_shard = np.isin(
            edges[1:], [shard_start + shard.last_document_end() for shard, shard_start, *_ in ranges]
        )
        row_tokens = self.manifest.row_tokens
        if not row_tokens:
            return ends_a_shard
        return ends_a_shard | (np.diff(edges) % row_tokens == 0)


def batch_bounds(edges: Array, tokens: int = _BATCH_TOKENS) -> list[int]:
    """Group the documents between `edges` into batches of about `tokens`, and return the indexes between these.

    >>> batch_bounds(np.array([0, 10, 120, 130]), tokens=100)
    [0, 2, 3]
    """
    bounds = [0]
    while bounds[-1] < len(edges) - 1:
        full_at = int(np.searchsorted(edges, edges[bounds[-1]] + tokens))
        bounds.append(min(full_at, len(edges) - 1))
    return bounds


def batch_of(ids: Array, edges: Array, columns: dict[str, Array]) -> Batch:
    """Make a batch of the documents between `edges`."""
    table = np.zeros(len(edges) - 1, ENTRY)
    table["length"] = np.diff(edges)
    return Batch(ids, table, columns)


def _join(arrays: Sequence[Array]) -> Array:
    """Concatenate arrays, without copying one that is alone."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
