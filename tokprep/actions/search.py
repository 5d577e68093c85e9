"""`action=search`: where an output holds a text. Workers spell the ids out again, so it needs no index."""

from bisect import bisect_right
from collections.abc import Iterator
from heapq import nsmallest
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np

from tokprep.actions.scanning import Scanned, Scanner, Stretch
from tokprep.actions.seams import Match, Seams
from tokprep.actions.sieve import Sieve
from tokprep.actions.spelled import Spelled
from tokprep.errors import TokprepError, explained, few
from tokprep.output import index
from tokprep.output.files import Location
from tokprep.output.folder import Folder
from tokprep.output.manifest import Shard
from tokprep.output.origins import origins_of
from tokprep.runtime import Resources
from tokprep.runtime.backlog import Backlog
from tokprep.runtime.pool import Pool
from tokprep.settings import count, optional_count
from tokprep.sinks.stored import has_ids
from tokprep.tables import PADDING
from tokprep.tokenization.spelling import Speller

LONGEST_TEXT_BYTES = 4096
STRETCH_TOKENS = 1 << 23

_TEXT_ROWS = (
    "sink=text does not store where a row's documents end. So a hit may span two and then has no origin, "
    "and one that a row cuts may be missed. For exact results, search an output that has ids."
)


class Hit(msgspec.Struct, frozen=True, kw_only=True):
    split: str
    row: int  # in which it begins, as `action=inspect` counts: a document's number, if there are no rows
    token: int  # in which it begins, counted from the start of the split
    file: str
    origin: str | None = None  # the next four in words
    input: str | None = None
    record: int | None = None
    member: int = 0  # its number in an archive
    after_byte: int = 0  # from which `record` counts, if the input is not at hand to count from its top
    kept: dict[str, Any] = {}
    before: str  # some of the text around it, from the same document
    after: str


class Found(msgspec.Struct, frozen=True, kw_only=True):
    folder: str
    text: str  # as the tokenizer stores it
    count: int  # of all hits
    hits: list[Hit]  # the first few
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
) -> Found:
    """Count the places at which a document of either split has `text`, and describe the first `hits` of them.

    Rows are as stored, or `seq_len` long if that is given.
    """
    _check(text)
    limit, seq_len = count("hits", hits, minimum=0), optional_count("seq_len", seq_len)
    with explained():
        opened = Folder.open(folder)
        manifest, speller = opened.manifest, Speller(opened.tokenizer(), trust_remote_code)
        if not (has_ids(opened) or manifest.format == "text"):
            raise TokprepError(f"tokprep cannot read the format {manifest.format} back. Search an output of sink=npy.")
        if not (stored := speller.as_stored(text)):
            raise TokprepError(f"The tokenizer keeps nothing of the text '{few([text])}'. Search for some words.")
        warnings = [_TEXT_ROWS] if manifest.row_tokens and not has_ids(opened) else []
        if stored != text:
            warnings.append(f"The tokenizer stores that text as '{few([stored])}', so that was searched for.")
        width = (seq_len if has_ids(opened) else None) or manifest.row_tokens or manifest.seq_len
        spelled = Spelled(opened, speller, Sieve(speller.spellings.each, stored.encode()))
        scanner, total, found = Scanner(spelled, stored.encode(), limit), 0, list[Hit]()
        with Pool(Resources(workers=workers).worker_count, scanner.scan) as pool:
            for split in manifest.splits:
                shards, seams = opened.shards(split), Seams(scanner.needle, manifest.config["shuffle_window"])
                first: list[Match] = []
                for number, matches in _matches(pool, scanner, shards, seams):
                    total, first = total + number, nsmallest(limit - len(found), first + matches)
                found += [_hit(opened, shards, match, width) for match in first]
                if seams.doubtful:
                    warnings.append(_doubt(split, seams.doubtful))
    noun = "row" if width else "document"
    return Found(folder=str(opened.path), text=stored, count=total, hits=found, row_noun=noun, warnings=warnings)


def _check(text: object) -> None:
    if not isinstance(text, str) or not text:
        raise TokprepError("There is no text to search for. Give one, as in action=search 'text=some words'.")
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise TokprepError("The text to search for is not valid UTF-8. Check the terminal's encoding.") from None
    if size > LONGEST_TEXT_BYTES:
        raise TokprepError(f"The text has {size:,} bytes. Search for a part of it, of at most {LONGEST_TEXT_BYTES:,}.")


def _doubt(split: str, cuts: int) -> str:
    return (
        f"The text may also cross {cuts:,} cut(s) in the {split} split, where the packer has put apart the pieces of "
        "several documents of one record. Search for each half of it."
    )


def _matches(pool: Pool, scanner: Scanner, shards: list[Shard], seams: Seams) -> Iterator[tuple[int, list[Match]]]:
    """Counts of matches, each with at least the first of them."""
    for scanned in _scanned(pool, scanner, shards):
        crossing = list(seams.add(scanned.pieces, scanned.documents))
        yield scanned.count + len(crossing), scanned.matches + crossing
    yield len(crossing := list(seams.finish())), crossing


def _scanned(pool: Pool, scanner: Scanner, shards: list[Shard]) -> Iterator[Scanned]:
    backlog = Backlog[None](pool)
    for shard, before in zip(shards, accumulate((shard.length for shard in shards), initial=0), strict=False):
        step = shard.length if shard.offset is None else STRETCH_TOKENS
        for start in range(0, shard.length, step):
            backlog.add(None, [pool.call(scanner.scan, Stretch(shard, before, start, min(start + step, shard.length)))])
            yield from (scanned for _, (scanned,) in backlog.finished())
    yield from (scanned for _, (scanned,) in backlog.finished(wait=True))


def _hit(folder: Folder, shards: list[Shard], match: Match, width: int | None) -> Hit:
    starts = [0, *accumulate(shard.length for shard in shards)]
    number = bisect_right(starts, match.token) - 1
    shard, token = shards[number], match.token - starts[number]
    segments = folder.segments(shard).map()
    place = index.first_ending_after(segments, token)
    (origin,) = origins_of(folder, shard, place, place + 1)
    if width and not has_ids(folder):
        is_shared = np.count_nonzero(index.overlapping(segments, token, token + width)[0]["input"] != PADDING) > 1
        origin = None if is_shared else origin
    # Without rows, only a shard's first segment can carry on a document.
    document = sum(one.documents for one in shards[: number + 1]) - (shard.segments - place)
    return Hit(
        split=shard.split,
        row=match.token // width if width else document,
        token=match.token,
        file=shard.file,
        before=match.before.decode(errors="ignore"),
        after=match.after.decode(errors="ignore"),
        **({"origin": str(origin), **origin._asdict()} if origin else {}),
    )
