"""`action=inspect`: what an output holds."""

import zipfile
from collections.abc import Iterator
from itertools import accumulate, islice

import numpy as np

from tokprep.actions.contents import Contents, Row, Segment, Unfinished
from tokprep.actions.removed import removed_examples
from tokprep.actions.unfinished import progress, unfinished_plan
from tokprep.chat.showing import stretches
from tokprep.errors import TokprepError, explained, few
from tokprep.output import index
from tokprep.output.files import Location, files_at
from tokprep.output.folder import Folder
from tokprep.output.manifest import Shard
from tokprep.output.origins import Origin, origins_of
from tokprep.settings import optional_count
from tokprep.sinks.stored import has_ids, read_ids, stored_texts
from tokprep.tables import PADDING, Array
from tokprep.tokenization.decoder import Decoder

_EDGES = np.array([0, *(1 << power for power in range(33))])
_MOST_SEGMENTS = 50_000_000  # beyond this, the histogram is made from some of the shards
_TOTALS = ("format", "dtype", "tokens", "documents", "seq_len", "splits", "skipped", "dropped", "counts", "stopped_by")

Span = tuple[Shard, int, int]


def inspect(
    folder: Location,
    *,
    split: str = "train",
    row: int | None = None,
    seq_len: int | None = None,
    trust_remote_code: bool = False,
) -> Contents | Unfinished:
    """An output's totals, and its first, middle and last rows, or the one `row`.

    Rows are as stored, or `seq_len` long if that is given. An output that has no rows shows documents.
    """
    row, seq_len = optional_count("row", row, minimum=0), optional_count("seq_len", seq_len)
    with explained():
        if plan := unfinished_plan(files := files_at(folder)):
            return progress(files, plan)
        return _contents(Folder.open(folder), str(split), row, seq_len, trust_remote_code)


def _contents(folder: Folder, split: str, row: int | None, seq_len: int | None, trust_remote_code: bool) -> Contents:
    manifest, shards = folder.manifest, folder.shards(split)
    width = (seq_len if has_ids(folder) else None) or manifest.row_tokens or manifest.seq_len
    total = sum(shard.length for shard in shards) // width if width else sum(shard.documents for shard in shards)
    if row is not None and row >= total:
        raise TokprepError(f"row={row} is past the end: the {split} split has {total:,}, counted from 0.")
    numbers = sorted({0, total // 2, total - 1})[-total:] if row is None else [row]
    decoder = Decoder(folder.tokenizer(), trust_remote_code) if has_ids(folder) else None
    try:
        rows = [_row(folder, shards, number, width, decoder) for number in numbers if total]
        removed = removed_examples(folder) if row is None else []
    except (IndexError, ValueError, OverflowError, zipfile.BadZipFile):
        raise TokprepError(f"{folder.path} is damaged. Find the bad file with action=verify.") from None
    return Contents(
        folder=str(folder.path),
        **{key: getattr(manifest, key) for key in (*_TOTALS, "warnings", "tokenizer", "sources")},
        split=split,
        tokens_by_source=_tokens_by_source(folder, split, shards),
        histogram=_histogram(folder, shards),
        row_noun="row" if width else "document",
        rows=rows,
        removed=removed,
    )


def _tokens_by_source(folder: Folder, split: str, shards: list[Shard]) -> dict[str, int]:
    sources = folder.manifest.sources
    if split == "train":
        return {source.name: source.tokens for source in sources}
    stops, tokens = np.array([source.inputs[1] for source in sources]), np.zeros(len(sources) + 1)  # and padding
    for block, lengths in (pair for shard in shards for pair in _with_lengths(folder, shard)):
        tokens += np.bincount(stops.searchsorted(block["input"], "right"), lengths, len(tokens))
    return {source.name: int(count) for source, count in zip(sources, tokens, strict=False)}


def _with_lengths(folder: Folder, shard: Shard) -> Iterator[tuple[Array, Array]]:
    reached = 0
    for block in folder.segments(shard).blocks():
        yield block, np.diff(block["end"].astype(np.int64), prepend=reached)
        reached = int(block["end"][-1])


def _histogram(folder: Folder, shards: list[Shard]) -> list[dict[str, int]]:
    """A document is longer than n if one of its segments holds its token n. So segments need not be joined."""
    longer = np.zeros(len(_EDGES), np.int64)
    for shard in shards[:: sum(shard.segments for shard in shards) // _MOST_SEGMENTS + 1]:
        for block, lengths in _with_lengths(folder, shard):
            real = block["input"] != PADDING
            starts = block["position"][real].astype(np.int64)
            longer += np.searchsorted(np.sort(starts), _EDGES, "right")
            longer -= np.searchsorted(np.sort(starts + lengths[real]), _EDGES, "right")
    counts = np.maximum(-np.diff(longer), 0)
    filled = np.flatnonzero(counts)
    return (
        [
            {"from": int(_EDGES[bucket]) + 1, "to": int(_EDGES[bucket + 1]), "documents": int(counts[bucket])}
            for bucket in range(filled[0], filled[-1] + 1)
        ]
        if len(filled)
        else []
    )


def _row(folder: Folder, shards: list[Shard], number: int, width: int | None, decoder: Decoder | None) -> Row:
    start, stop = (number * width, (number + 1) * width) if width else _document(folder, shards, number)
    segments: list[Segment] = []
    spans = list(_spans(shards, start, stop))
    for shard, first, last in spans:
        found, lengths = index.overlapping(folder.segments(shard).map(), first, last)
        runs = (
            np.split(read_ids(folder, shard, first, last), np.cumsum(lengths)[:-1]) if decoder else [None] * len(found)
        )
        place = index.first_ending_after(folder.segments(shard).map(), first)
        columns = origins_of(folder, shard, place, place + len(found)), found["position"].tolist(), lengths.tolist()
        made = [_segment(*parts, decoder) for parts in zip(*columns, runs, strict=True)]
        if decoder and (mask := folder.mask(shard)) is not None:
            for segment, flags in zip(made, np.split(mask[first:last], np.cumsum(lengths)[:-1]), strict=True):
                segment.stretches = stretches(np.array(segment.ids), flags, decoder) if segment.ids else None
        segments += made
    row = Row(row=number, file=few(shard.file for shard, _, _ in spans), segments=segments)
    shard, first, _ = spans[0]
    if not decoder:
        place = first // width if width else index.first_ending_after(folder.segments(shard).map(), first)
        row.text = next(islice(stored_texts(folder, shard), place, None), None)
    return row


def _document(folder: Folder, shards: list[Shard], number: int) -> tuple[int, int]:
    """Where a document starts and ends in the split, if shards are all that cuts documents."""

    def start_of(wanted: int) -> int:
        before = 0
        for shard in shards:
            if wanted < shard.documents:
                place = shard.segments - shard.documents + wanted
                return before + (int(folder.segments(shard)[place - 1 : place]["end"][0]) if place else 0)
            wanted, before = wanted - shard.documents, before + shard.length
        return before

    return start_of(number), start_of(number + 1)


def _spans(shards: list[Shard], start: int, stop: int) -> Iterator[Span]:
    for shard, end in zip(shards, accumulate(shard.length for shard in shards), strict=True):
        begin = end - shard.length
        if start < end and begin < stop:
            yield shard, max(start - begin, 0), min(stop, end) - begin


def _segment(origin: Origin | None, position: int, tokens: int, ids: Array | None, decoder: Decoder | None) -> Segment:
    if not origin:
        return Segment(tokens=tokens, origin="padding", kept={}, position=0, text=None, ids=None)
    return Segment(
        tokens=tokens,
        origin=str(origin),
        kept=origin.kept,
        position=position,
        text=decoder.decode([ids.tolist()])[0] if decoder and ids is not None else None,
        ids=None if ids is None else ids.tolist(),
    )
