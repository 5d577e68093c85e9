"""`action=search`: find a text in an output. Workers decode the ids to bytes and compare those, so no index is needed.

A worker decodes its range of a shard a block at a time, and searches each *run* of the block: a piece of one document.
That misses a match if a row, a shard or a block cuts the document in the middle of it. Say the text is "tide", and
`best_fit` has put the two pieces of "low tide" into rows that are far apart:

    row 3   | l o w _ t i |
    row 9   | . . . . | d e |

For each run that is cut, the worker also reports a `_Piece`:

    row 3   ends at the cut (record 7, position 6). It ends with "ti", so a match of 2 bytes has begun.
    row 9   starts at the cut (record 7, position 6). Its head is "de".

The main process pairs the pieces that name the same cut, and sees whether a head completes a match that has begun:

>>> cut = _Cut(input=0, record=7, after_byte=0, position=6)
>>> begun = _Match(token=22, byte=0, before=b"low ", after=b"")
>>> joiner = _PieceJoiner(b"tide", window=100)
>>> joiner.add([_Piece(ends_at=cut, begun=[(2, begun)]), _Piece(starts_at=cut, head=b"de")], documents=1)
[]
>>> joiner.finish() == [begun]
True
"""

import zipfile
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from heapq import nsmallest
from itertools import islice, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from tokprep.errors import TokprepError, explained, few, visible
from tokprep.reading.output import Output
from tokprep.reading.readers import Span, SplitReader, batch_bounds
from tokprep.reading.segments import Runs, Segments
from tokprep.runtime import Resources
from tokprep.runtime.pool import Backlog, Pool
from tokprep.settings import count, optional_count
from tokprep.storage.store import Location
from tokprep.tables import Array
from tokprep.tokenization.token_bytes import ByteDecoder

LONGEST_TEXT_BYTES = 4096
CONTEXT_BYTES = 120  # How much of the document a hit shows on each side.

_TEXT_ROWS_WARNING = (
    "sink=text does not store where a row's documents end. So a hit may span two and then has no origin, "
    "and one that a row cuts may be missed. For exact results, search an output that has ids."
)


class Hit(msgspec.Struct, frozen=True, kw_only=True):
    """One occurrence of the text.

    Attributes:
        split: The split that has it.
        row: The row in which it begins, from 0. If the output has no rows, this is the document's number.
        token: The token in which it begins, counted from the start of the split.
        file: The shard that holds it.
        origin: Where its document came from, in words. The next four attributes say the same as data.
        input: The document's input file.
        record: The document's line or table row, from 1.
        member: If the input is an archive, the number of the member that has the record.
        after_byte: The byte from which `record` counts. It is 0 unless the input is no longer there.
        kept: The document's fields, as `source.keep` names them.
        before: Up to 120 bytes of the document before the occurrence.
        after: Up to 120 bytes of the document after it.
    """

    split: str
    row: int
    token: int
    file: str
    origin: str | None = None
    input: str | None = None
    record: int | None = None
    member: int = 0
    after_byte: int = 0
    kept: dict[str, Any] = {}
    before: str
    after: str


class SearchResult(msgspec.Struct, frozen=True, kw_only=True):
    """What `search` returns.

    Attributes:
        text: The text that was searched for, after any change by the tokenizer.
        count: The number of all occurrences.
        hits: The first few occurrences.
        row_noun: "row", or "document" if the output has no rows.
        warnings: Reasons why the result may not be what you expect.
    """

    folder: str
    text: str
    count: int
    hits: list[Hit]
    row_noun: str
    warnings: list[str]


def search(
    folder: Location,
    text: str,
    *,
    hits: int = 20,
    seq_len: int | None = None,
    workers: int | str = "auto",
    trust_remote_code: bool = False,
) -> SearchResult:
    """Count how often a text occurs in the documents of all splits, and describe the first occurrences.

    A match may begin or end within a token, and cross rows and shards. It never runs from one document into the next.

    Args:
        folder: The output's path, or its `s3://` URL.
        text: The exact text to look for, of at most 4,096 bytes.
        hits: How many occurrences to describe. All are counted.
        seq_len: Count rows of this length, in place of the stored ones.
        workers: The number of processes. By default, there is one for each core.
        trust_remote_code: Allow a tokenizer that comes with its own code to run.

    Examples:
        ```python
        for hit in tokprep.search("outputs/web", "low tide").hits:
            print(hit.row, hit.origin, hit.before, hit.after)
        ```
    """
    _check_text(text)
    max_hits = count("hits", hits, minimum=0)
    seq_len = optional_count("seq_len", seq_len)
    with explained():
        output = Output.open(folder)
        manifest = output.manifest
        if not output.has_ids and not output.has_texts:
            raise TokprepError(f"tokprep cannot read the format {manifest.format} back. Search an output of sink=npy.")
        decoder = ByteDecoder(output.tokenizer(), trust_remote_code)
        stored_text = decoder.as_stored(text)
        if not stored_text:
            raise TokprepError(f"The tokenizer keeps nothing of the text '{few([text])}'. Search for some words.")

        warnings = []
        if manifest.row_tokens and not output.has_ids:
            warnings.append(_TEXT_ROWS_WARNING)
        if stored_text != text:
            warnings.append(
                f"The tokenizer stores that text as '{few([stored_text])}', so that was searched for. You need not act."
            )

        row_length = output.row_length(seq_len)
        scanner = _Scanner(output, decoder, stored_text.encode(), max_hits)
        total = 0
        first_hits: list[Hit] = []
        with Pool(Resources(workers=workers).worker_count, scanner.scan) as pool:
            for name, split in scanner.splits.items():
                matches = _search_split(pool, scanner, name)
                total += matches.count
                wanted = max_hits - len(first_hits)
                first_hits += [_describe(output, split, match, row_length) for match in matches.first[:wanted]]
                if matches.uncertain_cuts:
                    warnings.append(_uncertain_cuts_warning(name, matches.uncertain_cuts))
    return SearchResult(
        folder=str(output.path),
        text=stored_text,
        count=total,
        hits=first_hits,
        row_noun="row" if row_length else "document",
        warnings=warnings,
    )


def _check_text(text: object) -> None:
    if not isinstance(text, str) or not text:
        raise TokprepError("There is no text to search for. Give one, as in action=search 'text=some words'.")
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise TokprepError("The text to search for is not valid UTF-8. Check the terminal's encoding.") from None
    if size > LONGEST_TEXT_BYTES:
        raise TokprepError(f"The text has {size:,} bytes. Search for a part of it, of at most {LONGEST_TEXT_BYTES:,}.")


def _uncertain_cuts_warning(split: str, cuts: int) -> str:
    return (
        f"The text may also cross {cuts:,} cut(s) in the {split} split, where the packer has put apart the pieces of "
        "several documents of one record. Search for each half of it."
    )


# What the workers report


class _Match(NamedTuple):
    """An occurrence of the text. Matches sort by their position."""

    token: int  # The token in which it begins, counted from the start of the split.
    byte: int  # The byte of that token at which it begins.
    before: bytes
    after: bytes


class _Cut(NamedTuple):
    """Where a document is cut. The pieces on both sides of a cut give it the same name."""

    input: int
    record: int
    after_byte: int
    position: int  # The position in its document of the first token after the cut.


class _Piece(msgspec.Struct, kw_only=True):
    """A run whose document may continue elsewhere, at either end."""

    documents_begun: int = 0  # How many documents begin up to this run. It tells how far apart two pieces are.
    starts_at: _Cut | None = None  # None if the document begins here, or once the piece before has been looked for.
    ends_at: _Cut | None = None  # None if the document ends here.
    continues_previous: bool = False  # Whether it is sure to continue the piece that was reported just before it.
    head: bytes = b""  # Its first bytes: enough for the rest of a match, and its context.
    tail_hash: int = 0  # The hash of its last bytes. Pieces with the same tail can stand in for each other.
    begun: list[tuple[int, _Match]] = []  # Possible matches that its end cuts off, as (bytes matched so far, match).
    next: "_Piece | None" = None  # The piece that continues it, once that is known.


@dataclass
class _ScanResult:
    """What a worker has found in one range."""

    count: int = 0  # The number of matches that lie within one run.
    matches: list[_Match] = field(default_factory=list)  # The first few of these matches.
    pieces: list[_Piece] = field(default_factory=list)
    documents: int = 0  # How many documents begin in the range.


# The main process


@dataclass
class _SplitMatches:
    count: int = 0
    first: list[_Match] = field(default_factory=list)
    uncertain_cuts: int = 0


def _search_split(pool: Pool, scanner: "_Scanner", split: str) -> _SplitMatches:
    """Combine the matches within runs, which the workers find, with the matches across cuts."""
    joiner = _PieceJoiner(scanner.needle, scanner.output.manifest.config["shuffle_window"])
    matches = _SplitMatches()

    def record(match_count: int, candidates: list[_Match]) -> None:
        matches.count += match_count
        matches.first = nsmallest(scanner.max_matches, matches.first + candidates)

    for result in _scan_in_workers(pool, scanner, split):
        record(result.count, result.matches)
        crossing = joiner.add(result.pieces, result.documents)
        record(len(crossing), crossing)
    crossing = joiner.finish()
    record(len(crossing), crossing)
    matches.uncertain_cuts = joiner.uncertain_cuts
    return matches


def _scan_in_workers(pool: Pool, scanner: "_Scanner", split: str) -> Iterator[_ScanResult]:
    """Yield the workers' results in the order of the split."""
    backlog = Backlog[None](pool)
    for start, stop in scanner.splits[split].work_ranges(scanner.output.store.sizes.search_task_tokens):
        backlog.add(None, [pool.call(scanner.scan, split, start, stop)])
        yield from (result for _, (result,) in backlog.finished())
    yield from (result for _, (result,) in backlog.finished(wait=True))


def _describe(output: Output, split: SplitReader, match: _Match, row_length: int | None) -> Hit:
    token = match.token
    (shard_range,) = split.shard_ranges(token, token + 1)
    (origin,) = split.origins(token, token + 1)
    if row_length and not output.has_ids:
        # With `sink=text`, a match is known only by its row. If the row has several documents, it may be in any.
        documents_in_row = np.count_nonzero(~split.segments(token, token + row_length).is_padding)
        if documents_in_row > 1:
            origin = None
    hit = Hit(
        split=shard_range.shard.entry.split,
        row=token // row_length if row_length else split.document_at(token),
        token=token,
        file=shard_range.shard.entry.file,
        before=match.before.decode(errors="ignore"),
        after=match.after.decode(errors="ignore"),
    )
    if origin is None:
        return hit
    fields = {name: value for name, value in origin._asdict().items() if name in Hit.__struct_fields__}
    return msgspec.structs.replace(hit, origin=str(origin), **fields)


class _PieceJoiner:
    """Finds the matches that cross cuts. It takes the pieces of a split in order, and holds only the recent ones.

    A packer works on `window` documents at a time, so the pieces of one document lie at most that many documents apart.
    A piece's age is the number of documents that have begun since. Once a piece is one window old, the piece before it
    in its document has been seen. Once it is two windows old, the later pieces of its document have been paired too.
    """

    def __init__(self, needle: bytes, window: int) -> None:
        self._needle = needle
        self._window = window
        self._held: deque[_Piece] = deque()
        self._documents = 0
        self.uncertain_cuts = 0  # Cuts that a match may cross, but whose two sides cannot be paired.

    def add(self, pieces: Iterable[_Piece], documents: int) -> list[_Match]:
        """Take the pieces of the next range, in which `documents` begin. Return the matches that are now certain."""
        for piece in pieces:
            piece.documents_begun += self._documents
            if piece.continues_previous and self._held and self._held[-1].ends_at == piece.starts_at:
                self._held[-1].next = piece
                piece.starts_at = None
            self._held.append(piece)
        self._documents += documents
        # Pairing looks at all held pieces, so it waits until a whole window of them can be released.
        if self._held and self._held[0].documents_begun < self._documents - 3 * self._window:
            return self._release(self._documents)
        return []

    def finish(self) -> list[_Match]:
        """Return the remaining matches, at the end of the split."""
        return self._release(self._documents + 3 * self._window)  # This makes every piece old enough.

    def _release(self, documents_seen: int) -> list[_Match]:
        """Let go of the pieces that are two windows old, and return the matches that begin in them."""
        self._pair(before_document=documents_seen - self._window)
        matches = []
        while self._held and self._held[0].documents_begun < documents_seen - 2 * self._window:
            piece = self._held.popleft()
            following = self._text_after(piece) if piece.begun else b""
            for length, match in piece.begun:
                rest = self._needle[length:]
                if following.startswith(rest):
                    matches.append(match._replace(after=following[len(rest) : len(rest) + CONTEXT_BYTES]))
        return matches

    def _pair(self, before_document: int) -> None:
        """Link each piece that starts at a cut to a piece that ends there, up to the document with this number.

        Several pieces can end at the same cut, as the index does not tell the documents of one record apart, nor the
        epochs of one document. If all have the same tail, any pairing gives the same matches. If not, none is made.
        """
        ending_at = defaultdict[_Cut, list[_Piece]](list)
        starting_at = defaultdict[_Cut, list[_Piece]](list)
        for piece in self._held:
            if piece.ends_at and not piece.next:
                ending_at[piece.ends_at].append(piece)
            if piece.starts_at and piece.documents_begun < before_document:
                starting_at[piece.starts_at].append(piece)
                piece.starts_at = None
        for cut, later_pieces in starting_at.items():
            earlier_pieces = ending_at[cut]
            if len({piece.tail_hash for piece in earlier_pieces}) == 1:
                for earlier, later in zip(earlier_pieces, later_pieces, strict=False):
                    earlier.next = later
            else:
                # A match may be lost where a later piece starts with the rest of one that an earlier piece has begun.
                rests = tuple({self._needle[length:] for piece in earlier_pieces for length, _ in piece.begun})
                self.uncertain_cuts += sum(piece.head.startswith(rests) for piece in later_pieces)

    def _text_after(self, piece: _Piece) -> bytes:
        """Return the start of the text that follows a piece. It may take several short pieces to complete a match."""
        text = b""
        following = piece.next
        while following and len(text) < len(self._needle) + CONTEXT_BYTES:
            text += following.head
            following = following.next
        return text


# The workers


class _DecodedBlock(NamedTuple):
    """Some consecutive tokens as text."""

    start: int  # In tokens from the start of the split.
    runs: Runs
    text: Array  # Its bytes, without padding and without the EOS and BOS around documents.
    token_offsets: Array  # Where each token starts in `text`, and where the last one ends.
    run_starts: Array  # Where each run starts in `text`.
    run_stops: Array
    may_continue: Array  # For each run, whether its document may go on after it.


class _Scanner:
    """Searches ranges of an output's splits. Each worker inherits it."""

    def __init__(self, output: Output, decoder: ByteDecoder, needle: bytes, max_matches: int) -> None:
        self.output = output
        self.splits = {name: output.split(name) for name in output.manifest.splits}
        self.needle = needle
        self.max_matches = max_matches
        self._decoder = decoder
        self._row_tokens = output.manifest.row_tokens or 1
        self._block_tokens = output.store.sizes.search_block_tokens

    def scan(self, split_name: str, start: int, stop: int) -> _ScanResult:
        """Search a range that lies within one shard."""
        split = self.splits[split_name]
        decode = self._blocks_from_ids if self.output.has_ids else self._blocks_from_texts
        result = _ScanResult()
        try:
            for block in decode(split, start, stop):
                self._scan_block(block, result)
        except (IndexError, ValueError, OverflowError, zipfile.BadZipFile):
            (shard_range,) = split.shard_ranges(start, stop)
            path = f"{self.output.path}/{visible(shard_range.shard.entry.file)}"
            raise TokprepError(f"{path} or its index is damaged. Find the bad file with action=verify.") from None
        return result

    def _scan_block(self, block: _DecodedBlock, result: _ScanResult) -> None:
        offsets = _find_all(block.text, self.needle)
        runs = block.run_stops.searchsorted(offsets, "right")
        is_within_run = (block.run_starts[runs] <= offsets) & (offsets + len(self.needle) <= block.run_stops[runs])
        result.count += int(is_within_run.sum())
        for number in np.flatnonzero(is_within_run)[: self.max_matches - len(result.matches)]:
            result.matches.append(self._match(block, runs[number], int(offsets[number])))

        begins_document = (block.runs.positions == 0) & ~block.runs.is_padding
        result.pieces += self._pieces(block, result.documents + np.cumsum(begins_document))
        result.documents += int(begins_document.sum())

    def _match(self, block: _DecodedBlock, run: int, offset: int) -> _Match:
        """Describe the match that begins at `offset` in the block's text."""
        token = int(block.token_offsets.searchsorted(offset, "right")) - 1
        end = offset + len(self.needle)
        return _Match(
            token=block.start + token,
            byte=offset - int(block.token_offsets[token]),
            before=block.text[max(offset - CONTEXT_BYTES, block.run_starts[run]) : offset].tobytes(),
            after=block.text[end : min(end + CONTEXT_BYTES, block.run_stops[run])].tobytes(),
        )

    def _pieces(self, block: _DecodedBlock, documents_begun: Array) -> Iterator[_Piece]:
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
            piece = _Piece(documents_begun=int(documents_begun[run]))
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
        """For each segment except the first, tell whether it is sure to continue the one before."""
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


def _cut_in(segment: Array, tokens: int) -> _Cut:
    """Return the cut that lies `tokens` tokens after the start of a segment."""
    _end, record, after_byte, input_number, position = segment.item()
    return _Cut(input_number, record, after_byte, position + tokens)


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
