"""`action=search`: find a text in an output. Workers decode the ids to bytes and compare those, so no index is needed.

A worker (`search_scanner.py`) decodes its range a block at a time, and searches each *run*: a piece of one document.
That misses a match if a row, a shard or a block cuts the document in the middle of it. Say the text is "tide", and
`best_fit` has put the two pieces of "low tide" into rows that are far apart:

    row 3   | l o w _ t i |
    row 9   | . . . . | d e |

For each run that is cut, the worker also reports a `Piece`:

    row 3   ends at the cut (record 7, position 6). It ends with "ti", so a match of 2 bytes has begun.
    row 9   starts at the cut (record 7, position 6). Its head is "de".

The main process pairs the pieces that name the same cut, and sees whether a head completes a match that has begun:

>>> cut = Cut(input=0, record=7, after_byte=0, position=6)
>>> begun = Match(token=22, byte=0, before=b"low ", after=b"")
>>> joiner = _PieceJoiner(b"tide", window=100)
>>> joiner.add([Piece(ends_at=cut, begun=[(2, begun)]), Piece(starts_at=cut, head=b"de")], documents=1)
[]
>>> joiner.finish() == [begun]
True
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from heapq import nsmallest
from typing import Any

import msgspec
import numpy as np

from tokprep.actions.search_scanner import CONTEXT_BYTES, Cut, Match, Piece, Scanner, ScanResult
from tokprep.errors import TokprepError, explained, few
from tokprep.reading.output import Output
from tokprep.reading.readers import SplitReader
from tokprep.runtime import Resources
from tokprep.runtime.backlog import Backlog
from tokprep.runtime.pool import Pool
from tokprep.settings import count, optional_count
from tokprep.storage.store import Location
from tokprep.tokenization.token_bytes import ByteDecoder

LONGEST_TEXT_BYTES = 4096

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
        scanner = Scanner(output, decoder, stored_text.encode(), max_hits)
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


@dataclass
class _SplitMatches:
    count: int = 0
    first: list[Match] = field(default_factory=list)
    uncertain_cuts: int = 0


def _search_split(pool: Pool, scanner: Scanner, split: str) -> _SplitMatches:
    """Combine the matches within runs, which the workers find, with the matches across cuts."""
    joiner = _PieceJoiner(scanner.needle, scanner.output.manifest.config["shuffle_window"])
    matches = _SplitMatches()

    def record(match_count: int, candidates: list[Match]) -> None:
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


def _scan_in_workers(pool: Pool, scanner: Scanner, split: str) -> Iterator[ScanResult]:
    """Yield the workers' results in the order of the split."""
    backlog = Backlog[None](pool)
    for start, stop in scanner.splits[split].work_ranges(scanner.output.store.sizes.search_task_tokens):
        backlog.add(None, [pool.call(scanner.scan, split, start, stop)])
        yield from (result for _, (result,) in backlog.finished())
    yield from (result for _, (result,) in backlog.finished(wait=True))


def _describe(output: Output, split: SplitReader, match: Match, row_length: int | None) -> Hit:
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
        self._held: deque[Piece] = deque()
        self._documents = 0
        self.uncertain_cuts = 0  # Cuts that a match may cross, but whose two sides cannot be paired.

    def add(self, pieces: Iterable[Piece], documents: int) -> list[Match]:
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

    def finish(self) -> list[Match]:
        """Return the remaining matches, at the end of the split."""
        return self._release(self._documents + 3 * self._window)  # This makes every piece old enough.

    def _release(self, documents_seen: int) -> list[Match]:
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
        ending_at = defaultdict[Cut, list[Piece]](list)
        starting_at = defaultdict[Cut, list[Piece]](list)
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

    def _text_after(self, piece: Piece) -> bytes:
        """Return the start of the text that follows a piece. It may take several short pieces to complete a match."""
        text = b""
        following = piece.next
        while following and len(text) < len(self._needle) + CONTEXT_BYTES:
            text += following.head
            following = following.next
        return text
