"""The part of `action=search` that runs in the workers. It decodes a range of a shard, and searches its bytes.

A `Scanner` counts the matches that lie within one run, which is a piece of one document. It cannot see a match that a
row, a shard or a block cuts in two. So it also reports each run that is cut, as a `Piece`, and `search.py` pairs those.
"""

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from tokprep.errors import TokprepError, visible
from tokprep.reading.output import Output
from tokprep.reading.readers import Span, SplitReader, batch_bounds
from tokprep.reading.segments import Runs, Segments
from tokprep.tables import Array
from tokprep.tokenization.token_bytes import ByteDecoder

CONTEXT_BYTES = 120  # How much of the document a hit shows on each side.


class Match(NamedTuple):
    """An occurrence of the text. Matches sort by their position."""

    token: int  # The token in which it begins, counted from the start of the split.
    byte: int  # The byte of that token at which it begins.
    before: bytes
    after: bytes


class Cut(NamedTuple):
    """Where a document is cut. The pieces on both sides of a cut give it the same name."""

    input: int
    record: int
    after_byte: int
    position: int  # The position in its document of the first token after the cut.


class Piece(msgspec.Struct, kw_only=True):
    """A run whose document may continue elsewhere, at either end."""

    documents_begun: int = 0  # How many documents begin up to this run. It tells how far apart two pieces are.
    starts_at: Cut | None = None  # None if the document begins here, or once the piece before has been looked for.
    ends_at: Cut | None = None  # None if the document ends here.
    continues_previous: bool = False  # Whether it is sure to continue the piece that was reported just before it.
    head: bytes = b""  # Its first bytes: enough for the rest of a match, and its context.
    tail_hash: int = 0  # The hash of its last bytes. Pieces with the same tail can stand in for each other.
    begun: list[tuple[int, Match]] = []  # Possible matches that its end cuts off, as (bytes matched so far, match).
    next: "Piece | None" = None  # The piece that continues it, once that is known.


@dataclass
class ScanResult:
    """What a worker has found in one range."""

    count: int = 0  # The number of matches that lie within one run.
    matches: list[Match] = field(default_factory=list)  # The first few of these matches.
    pieces: list[Piece] = field(default_factory=list)
    documents: int = 0  # How many documents begin in the range.


class _DecodedBlock(NamedTuple):
    """Some consecutive tokens as text."""

    start: int  # In tokens from the start of the split.
    runs: Runs
    text: Array  # Its bytes, without padding and without the EOS and BOS around documents.
    token_offsets: Array  # Where each token starts in `text`, and where the last one ends.
    run_starts: Array  # Where each run starts in `text`.
    run_stops: Array
    may_continue: Array  # For each run, whether its document may go on after it.


class Scanner:
    """Searches ranges of an output's splits. Each worker inherits it."""

    def __init__(self, output: Output, decoder: ByteDecoder, needle: bytes, max_matches: int) -> None:
        self.output = output
        self.splits = {name: output.split(name) for name in output.manifest.splits}
        self.needle = needle
        self.max_matches = max_matches
        self._decoder = decoder
        self._row_tokens = output.manifest.row_tokens or 1
        self._block_tokens = output.store.sizes.search_block_tokens

    def scan(self, split_name: str, start: int, stop: int) -> ScanResult:
        """Search a range that lies within one shard."""
        split = self.splits[split_name]
        decode = self._blocks_from_ids if self.output.has_ids else self._blocks_from_texts
        result = ScanResult()
        try:
            for block in decode(split, start, stop):
                self._scan_block(block, result)
        except (IndexError, ValueError, OverflowError, zipfile.BadZipFile):
            (shard_range,) = split.shard_ranges(start, stop)
            path = f"{self.output.path}/{visible(shard_range.shard.entry.file)}"
            raise TokprepError(f"{path} or its index is damaged. Find the bad file with action=verify.") from None
        return result

    def _scan_block(self, block: _DecodedBlock, result: ScanResult) -> None:
        offsets = _find_all(block.text, self.needle)
        runs = block.run_stops.searchsorted(offsets, "right")
        is_within_run = (block.run_starts[runs] <= offsets) & (offsets + len(self.needle) <= block.run_stops[runs])
        result.count += int(is_within_run.sum())
        for number in np.flatnonzero(is_within_run)[: self.max_matches - len(result.matches)]:
            result.matches.append(self._match(block, runs[number], int(offsets[number])))

        begins_document = (block.runs.positions == 0) & ~block.runs.is_padding
        result.pieces += self._pieces(block, result.documents + np.cumsum(begins_document))
        result.documents += int(begins_document.sum())

    def _match(self, block: _DecodedBlock, run: int, offset: int) -> Match:
        """Describe the match that begins at `offset` in the block's text."""
        token = int(block.token_offsets.searchsorted(offset, "right")) - 1
        end = offset + len(self.needle)
        return Match(
            token=block.start + token,
            byte=offset - int(block.token_offsets[token]),
            before=block.text[max(offset - CONTEXT_BYTES, block.run_starts[run]) : offset].tobytes(),
            after=block.text[end : min(end + CONTEXT_BYTES, block.run_stops[run])].tobytes(),
        )

    def _pieces(self, block: _DecodedBlock, documents_begun: Array) -> Iterator[Piece]:
        """Yield a piece for each run that starts or ends at a cut."""
        segments = block.runs.segments
        first_segments = block.runs.first_segments
        last_segments = block.runs.last_segments
        starts_at_cut = block.runs.positions > 0
        ends_at_cut = block.may_continue.copy()
        if self.output.scatters_documents:
            # As in `_continuations`, a short piece at the start of a row may belong to another document.
            starts_within_row = block.start % self._row_tokens > 0
            continues_last_block = starts_within_row or segments.lengths[0] >= self._row_tokens
        else:
            ends_at_cut[:-1] = False  # Documents are stored in order, so only the block's last run can be cut.
            continues_last_block = True

        for run in np.flatnonzero(starts_at_cut | ends_at_cut).tolist():
            start = int(block.run_starts[run])
            stop = int(block.run_stops[run])
            piece = Piece(documents_begun=int(documents_begun[run]))
            if starts_at_cut[run]:
                piece.starts_at = _cut_in(segments.table[first_segments[run]], tokens=0)
                piece.continues_previous = run == 0 and bool(continues_last_block)
                piece.head = block.text[start : min(start + len(self.needle) + CONTEXT_BYTES, stop)].tobytes()
            if ends_at_cut[run]:
                last = last_segments[run]
                tail = block.text[max(stop - len(self.needle) + 1, start) : stop].tobytes()
                piece.ends_at = _cut_in(segments.table[last], int(segments.lengths[last]))
                piece.tail_hash = xxhash.xxh3_64_intdigest(tail)
                piece.begun = [(size, self._match(block, run, stop - size)) for size in _overlaps(tail, self.needle)]
            yield piece

    def _continuations(self, segments: Segments) -> Array:
        """Return `segments.continuations()`, without the joins that a packer may have made by chance."""
        continuations = segments.continuations()
        if self.output.scatters_documents:
            # The short last piece of a document may happen to follow a piece of another document of the same record.
            continuations &= segments.lengths[1:] >= self._row_tokens
        return continuations

    def _blocks_from_ids(self, split: SplitReader, start: int, stop: int) -> Iterator[_DecodedBlock]:
        block_starts = range(start, stop, self._block_tokens)
        for block_start, span in zip(block_starts, split.read_each([*block_starts, stop]), strict=True):
            yield self._decode(block_start, span)

    def _decode(self, start: int, span: Span) -> _DecodedBlock:
        """Decode a block of ids. Padding, BOS and EOS are first replaced by `silent_id`, which decodes to no bytes."""
        tokenizer = self.output.manifest.tokenizer
        silent_id = self._decoder.silent_id
        runs = span.segments.runs(self._continuations(span.segments))
        edges = runs.edges
        is_padding = runs.is_padding
        ids = span.ids.astype(np.uint32)

        if is_padding.any():
            ids[np.repeat(is_padding, runs.lengths)] = silent_id
        has_leading_token = tokenizer.add_bos or tokenizer.eos_first
        if has_leading_token:
            firsts = edges[:-1][runs.positions == 0]
            is_separator = (ids[firsts] == tokenizer.bos_id) | (ids[firsts] == tokenizer.eos_id)
            ids[firsts[is_separator]] = silent_id
        lasts = edges[1:] - 1
        ends_with_eos = np.zeros(len(lasts), bool)
        if tokenizer.add_eos and not tokenizer.eos_first:
            ends_with_eos = ids[lasts] == tokenizer.eos_id
            ids[lasts[ends_with_eos]] = silent_id

        text, token_offsets = self._decoder.table.join(ids)
        run_starts = token_offsets[edges[:-1]]
        run_stops = token_offsets[edges[1:]]
        if self._decoder.adds_space:  # The tokenizer has put a space before each document, which must not match.
            has_first_word = (runs.positions <= int(has_leading_token)) & (run_starts < run_stops)
            starts_with_space = text[run_starts[has_first_word]] == ord(" ")
            run_starts[has_first_word] += starts_with_space
        may_continue = ~(ends_with_eos | is_padding)
        return _DecodedBlock(start, runs, text, token_offsets, run_starts, run_stops, may_continue)

    def _blocks_from_texts(self, split: SplitReader, start: int, stop: int) -> Iterator[_DecodedBlock]:
        """Read a whole shard of `sink=text`.

        The bytes of each token are unknown. So a row's first token gets all of the row's text, and the others get none.
        """
        (shard_range,) = split.shard_ranges(start, stop)
        texts = shard_range.shard.texts()
        if self.output.manifest.row_tokens:
            row_edges = np.arange(start, stop + 1, self._row_tokens)
        else:
            row_edges = start + split.segments(start, stop).edges
        for first_row, stop_row in pairwise(batch_bounds(row_edges, self._block_tokens)):
            edges = row_edges[first_row : stop_row + 1]
            rows = [text.encode() for text in islice(texts, stop_row - first_row)]
            text = np.frombuffer(b"".join(rows), np.uint8)
            token_offsets = np.append(0, np.repeat(np.cumsum([len(row) for row in rows]), np.diff(edges)))

            segments = split.segments(int(edges[0]), int(edges[-1]))
            starts_within_row = segments.edges[1:-1] % self._row_tokens > 0
            runs = segments.runs(self._continuations(segments) | starts_within_row)
            run_edges = token_offsets[runs.edges]
            may_continue = ~segments.is_padding[runs.last_segments]
            yield _DecodedBlock(int(edges[0]), runs, text, token_offsets, run_edges[:-1], run_edges[1:], may_continue)


def _cut_in(segment: Array, tokens: int) -> Cut:
    """Return the cut that lies `tokens` tokens after the start of a segment."""
    _end, record, after_byte, input_number, position = segment.item()
    return Cut(input_number, record, after_byte, position + tokens)


def _find_all(text: Array, needle: bytes) -> Array:
    """Return every offset at which `needle` starts, overlaps included, without a step of Python for each match.

    >>> _find_all(np.frombuffer(b"banana", np.uint8), b"ana").tolist()
    [1, 3]
    """
    # Three bytes of the needle rule out nearly all offsets. Only the rest are compared byte by byte.
    candidates = max(len(text) - len(needle) + 1, 0)
    may_start = np.ones(candidates, bool)
    for position in {0, len(needle) // 2, len(needle) - 1}:
        may_start &= text[position : position + candidates] == needle[position]
    offsets = np.flatnonzero(may_start)
    for position, byte in enumerate(needle):
        offsets = offsets[text[position:][offsets] == byte]
        if not len(offsets):
            break
    return offsets


def _overlaps(tail: bytes, needle: bytes) -> Iterator[int]:
    """Yield the length of each suffix of `tail` that is a prefix of `needle`.

    >>> list(_overlaps(b"xaba", b"abacus"))
    [3, 1]
    """
    offset = tail.find(needle[0])
    while offset >= 0:
        if needle.startswith(tail[offset:]):
            yield len(tail) - offset
        offset = tail.find(needle[0], offset + 1)
