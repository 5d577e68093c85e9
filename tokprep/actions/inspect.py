"""`action=inspect`: report an output's totals and document lengths, and decode some of its rows."""

import zipfile
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any, Literal

import msgspec
import numpy as np

from tokprep.actions.overview import Overview, overview
from tokprep.actions.verify import read_input_records
from tokprep.building.launches import statuses_under_way
from tokprep.building.leases import running_parts
from tokprep.building.progress import fraction_done
from tokprep.building.task_status import PhaseCounts, count_states, current_phase, slurm_ids
from tokprep.chat.showing import Stretch, stretches
from tokprep.errors import TokprepError, explained, few
from tokprep.output.journal import load_journals, published_shards, unfinished_parts
from tokprep.output.logs import origin_in_words
from tokprep.output.manifest import REMOVED, SourceReport, Split, TokenizerReport
from tokprep.output.plan import Plan
from tokprep.output.sidecars import MASK
from tokprep.reading.output import Output
from tokprep.reading.readers import Span, SplitReader
from tokprep.settings import optional_count
from tokprep.storage.locate import open_store
from tokprep.storage.store import Location, OutputStore
from tokprep.tokenization.decoder import Decoder

_HISTOGRAM_EDGES = np.array([0, *(1 << power for power in range(33))])
_MOST_SEGMENTS_IN_HISTOGRAM = 50_000_000  # Beyond this, the histogram is made from some of the shards.

_EXAMPLES_PER_TRANSFORM = 3
_EXAMPLE_CHARACTERS = 300
_MOST_REMOVED_LINES = 1_000_000  # How far into removed.log to look for examples.


class Segment(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A piece of one document in a row, or padding.

    Attributes:
        tokens: Its length in tokens.
        origin: Its file and record, or "padding".
        kept: Its document's fields, as `source.keep` names them.
        position: The position of its first token in its document.
        text: Its decoded text.
        ids: Its ids.
        stretches: If there is a loss mask, its text in trained and untrained parts.
    """

    tokens: int
    origin: str
    kept: dict[str, Any]
    position: int
    text: str | None
    ids: list[int] | None
    stretches: list[Stretch] | None = None


class Row(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A decoded row, or a document if the output has no rows.

    Attributes:
        row: Its number in the split, from 0.
        file: The shard that holds it.
        segments: Its pieces of documents, and any padding.
        text: Its text, only if the format stores text instead of ids.
    """

    row: int
    file: str
    segments: list[Segment]
    text: str | None = None


class Removed(msgspec.Struct, kw_only=True):
    """A document that a transform has removed."""

    transform: str
    rule: str | None  # If the transform names one.
    origin: str
    reason: str
    matched: str | None  # The origin of the earlier document of which it is a copy.
    kept: dict[str, Any]
    text: str | None  # Its first characters, if its input is still there.


class Contents(msgspec.Struct, kw_only=True):
    """What `inspect` returns for a finished output.

    It has the manifest's totals, such as `tokens`, `documents` and `skipped`, and these attributes.

    Attributes:
        split: The split that the next four attributes describe.
        tokens_by_source: The tokens that each source has in it.
        histogram: The documents' lengths. Each bin has a range of tokens (`from`, `to`) and its number of `documents`.
        row_noun: "row", or "document" if the output has no rows.
        rows: The decoded rows.
        removed: A few documents that each transform has removed.
    """

    folder: str
    finished: Literal[True] = True
    format: str
    dtype: str
    tokens: int
    documents: int
    seq_len: int | None
    splits: dict[str, Split]
    skipped: dict[str, int]
    dropped: dict[str, int]
    counts: dict[str, int]
    stopped_by: str | None
    warnings: list[str]
    tokenizer: TokenizerReport
    sources: list[SourceReport]
    split: str
    tokens_by_source: dict[str, int]
    histogram: list[dict[str, int]]
    row_noun: str
    rows: list[Row]
    removed: list[Removed]


class Unfinished(msgspec.Struct, kw_only=True):
    """What `inspect` returns for an output that is not finished.

    Attributes:
        fraction: An estimate of how much of the input has been read.
        shards: The number of finished training shards.
        tokens: The tokens in those shards.
        documents: The documents in those shards.
        damaged: The number of records that were skipped as damaged.
        missing_parts: The parts that are not finished.
        running: Whether any process is building the output, or any task is queued for it.
        tasks: The state of the current phase's tasks, with `resources=slurm` or `resources=parallel`.
        slurm_jobs: The ids of its tasks, as `scancel` takes them.
    """

    folder: str
    finished: Literal[False] = False
    fraction: float
    shards: int
    tokens: int
    documents: int
    damaged: int
    parts: int
    missing_parts: list[int]
    running: bool
    tasks: PhaseCounts | None
    slurm_jobs: list[str]


def inspect(
    folder: Location,
    *,
    split: str = "train",
    row: int | None = None,
    seq_len: int | None = None,
    trust_remote_code: bool = False,
) -> Contents | Unfinished | Overview:
    """Report an output's totals, and decode its first, middle and last rows. An output without rows shows documents.

    Args:
        folder: The output's path, or its `s3://` URL. It may also be a folder that holds outputs.
        split: `"train"`, `"val"`, or `"val_SOURCE"` for one source's validation set.
        row: Decode only this row, counted from 0.
        seq_len: Cut rows of this length, in place of the stored ones.
        trust_remote_code: Allow a tokenizer that comes with its own code to run.

    Returns:
        `Contents` for a finished output, and `Unfinished` for another. Their attribute `finished` tells them apart.
            For a folder of outputs, the result is an `Overview`, which lists them in `outputs`.

    Examples:
        ```python
        contents = tokprep.inspect("outputs/web", row=1234)
        for segment in contents.rows[0].segments:
            print(segment.origin, segment.text)
        ```
    """
    row = optional_count("row", row, minimum=0)
    seq_len = optional_count("seq_len", seq_len)
    with explained():
        store = open_store(folder)
        if plan := Plan.read_if_unfinished(store):
            return _progress(store, plan)
        if listing := overview(store):
            if row is not None:
                raise TokprepError(
                    f"row={row} is for one output, and {store} is a folder of outputs. Name one of them."
                )
            return listing
        return _contents(Output.open(store), str(split), row, seq_len, trust_remote_code)


def _progress(store: OutputStore, plan: Plan) -> Unfinished:
    journals = load_journals(store, plan.partitions)
    checkpoints = [journal.checkpoint for journal in journals if journal.checkpoint]
    shards = [shard for shard in published_shards(store) if shard.split == "train"]
    tasks = statuses_under_way(store)
    return Unfinished(
        folder=str(store),
        fraction=round(fraction_done(plan, journals), 4),
        shards=len(shards),
        tokens=sum(shard.length - shard.padding for shard in shards),
        documents=sum(shard.documents for shard in shards),
        damaged=sum(consumed.damaged for checkpoint in checkpoints for consumed in checkpoint.consumed),
        parts=plan.config["parts"],
        missing_parts=unfinished_parts(store, plan),
        running=bool(tasks or running_parts(store)),
        tasks=count_states(current_phase(tasks)) if tasks else None,
        slurm_jobs=slurm_ids(tasks),
    )


def field_lines(fields: dict[str, Any]) -> list[str]:
    """Format a document's kept fields for people, one to a line.

    >>> field_lines({"id": "a", "tags": ["b", None]})
    ['id: a', 'tags: ["b",null]']
    """
    return [
        f"{name}: {value if isinstance(value, str) else msgspec.json.encode(value).decode()}"
        for name, value in fields.items()
    ]


def segment_heading(segment: dict[str, Any]) -> str:
    """Say how long a `Segment` is and where it came from.

    >>> segment_heading({"tokens": 1200, "origin": "a.jsonl, record 7", "position": 30})
    '1,200 tokens: a.jsonl, record 7, from its token 30'
    """
    noun = "token" if segment["tokens"] == 1 else "tokens"
    heading = f"{segment['tokens']:,} {noun}: {segment['origin']}"
    return f"{heading}, from its token {segment['position']:,}" if segment["position"] else heading


def removed_heading(example: dict[str, Any]) -> str:
    """Say where a `Removed` document came from, and why it was removed."""
    heading = f"{example['origin']}: {example['reason']}"
    return f"{heading}, {example['matched']}" if example["matched"] else heading


def _contents(
    output: Output, split_name: str, row: int | None, seq_len: int | None, trust_remote_code: bool
) -> Contents:
    manifest = output.manifest
    split = output.split(split_name)
    row_length = output.row_length(seq_len)
    total = len(split) // row_length if row_length else sum(shard.entry.documents for shard in split.shards)
    if row is None:
        numbers = sorted({0, total // 2, total - 1}) if total else []
    elif row < total:
        numbers = [row]
    else:
        raise TokprepError(f"row={row} is past the end: the {split_name} split has {total:,}, counted from 0.")
    decoder = Decoder(output.tokenizer(), trust_remote_code) if output.has_ids else None
    try:
        rows = [_read_row(split, number, row_length, decoder) for number in numbers]
        removed = _removed_examples(output) if row is None else []
    except (IndexError, ValueError, OverflowError, zipfile.BadZipFile):
        raise TokprepError(f"{output.path} is damaged. Find the bad file with action=verify.") from None
    if split_name == "train":
        tokens_by_source = {source.name: source.tokens for source in manifest.sources}
    else:
        tokens_by_source = _count_tokens_by_source(split)
    return Contents(
        folder=str(output.path),
        format=manifest.format,
        dtype=manifest.dtype,
        tokens=manifest.tokens,
        documents=manifest.documents,
        seq_len=manifest.seq_len,
        splits=manifest.splits,
        skipped=manifest.skipped,
        dropped=manifest.dropped,
        counts=manifest.counts,
        stopped_by=manifest.stopped_by,
        warnings=manifest.warnings,
        tokenizer=manifest.tokenizer,
        sources=manifest.sources,
        split=split_name,
        tokens_by_source=tokens_by_source,
        histogram=_histogram(split),
        row_noun="row" if row_length else "document",
        rows=rows,
        removed=removed,
    )


def _count_tokens_by_source(split: SplitReader) -> dict[str, int]:
    """Count each source's tokens in the index. The manifest has these numbers only for the training split."""
    sources = split.manifest.sources
    input_stops = np.array([source.inputs[1] for source in sources])
    tokens = np.zeros(len(sources) + 1)  # The last entry collects the padding.
    for shard in split.shards:
        for segments in shard.segment_blocks():
            source_numbers = input_stops.searchsorted(segments.table["input"], "right")
            tokens += np.bincount(source_numbers, segments.lengths, len(tokens))
    return {source.name: int(count) for source, count in zip(sources, tokens[:-1], strict=True)}


def _histogram(split: SplitReader) -> list[dict[str, int]]:
    """Count the documents by length, in bins that double in size.

    A document is longer than n if one of its segments holds its token n. So the segments need not be joined, and may
    even lie apart.
    """
    total_segments = sum(shard.entry.segments for shard in split.shards)
    step = total_segments // _MOST_SEGMENTS_IN_HISTOGRAM + 1
    longer_than_edge = np.zeros(len(_HISTOGRAM_EDGES), np.int64)
    for shard in split.shards[::step]:
        for segments in shard.segment_blocks():
            is_text = ~segments.is_padding
            starts = segments.table["position"][is_text].astype(np.int64)
            stops = starts + segments.lengths[is_text]
            longer_than_edge += np.searchsorted(np.sort(starts), _HISTOGRAM_EDGES, "right")
            longer_than_edge -= np.searchsorted(np.sort(stops), _HISTOGRAM_EDGES, "right")
    counts = np.maximum(-np.diff(longer_than_edge), 0)
    filled = np.flatnonzero(counts)
    if not len(filled):
        return []
    edges = _HISTOGRAM_EDGES.tolist()
    return [
        {"from": edges[number] + 1, "to": edges[number + 1], "documents": int(counts[number])}
        for number in range(filled[0], filled[-1] + 1)
    ]


def _read_row(split: SplitReader, number: int, row_length: int | None, decoder: Decoder | None) -> Row:
    """Describe a row, or a document if there is no `row_length`. Without a decoder, the format stores text."""
    if row_length:
        start, stop = number * row_length, (number + 1) * row_length
    else:
        start, stop = split.document_start(number), split.document_start(number + 1)
    shard_ranges = list(split.shard_ranges(start, stop))
    files = few(piece.shard.entry.file for piece in shard_ranges)
    row = Row(row=number, file=files, segments=_describe_segments(split, start, stop))
    if decoder:
        _decode_segments(row.segments, split.read(start, stop), decoder)
    else:
        shard, _, first_token, _ = shard_ranges[0]
        text_number = first_token // row_length if row_length else shard.segment_at(first_token)
        row.text = next(islice(shard.texts(), text_number, None), None)
    return row


def _describe_segments(split: SplitReader, start: int, stop: int) -> list[Segment]:
    """Describe the segments of a range, so far without their text and ids."""
    segments = split.segments(start, stop)
    columns = split.origins(start, stop), segments.lengths.tolist(), segments.table["position"].tolist()
    described = []
    for origin, length, position in zip(*columns, strict=True):
        if origin is None:
            segment = Segment(tokens=length, origin="padding", kept={}, position=0, text=None, ids=None)
        else:
            segment = Segment(
                tokens=length, origin=str(origin), kept=origin.kept, position=position, text=None, ids=None
            )
        described.append(segment)
    return described


def _decode_segments(segments: list[Segment], span: Span, decoder: Decoder) -> None:
    """Fill in the ids and the text of each segment that is not padding."""
    mask = span.columns.get(MASK.name)
    ranges = pairwise(span.segments.edges.tolist())
    for segment, (start, stop), is_padding in zip(segments, ranges, span.segments.is_padding, strict=True):
        if is_padding:
            continue
        ids = span.ids[start:stop]
        segment.ids = ids.tolist()
        (segment.text,) = decoder.decode([ids.tolist()])
        if mask is not None:
            segment.stretches = stretches(ids, mask[start:stop], decoder)


class _TransformOfLine(msgspec.Struct):
    """The fields of a line of removed.log that tell whether the rest is worth decoding."""

    transform: str
    rule: str | None = None


def _removed_examples(output: Output) -> list[Removed]:
    """Return the first few documents that each transform has removed, or the first of each of its rules."""
    totals = Counter[tuple[str, str | None]]()
    for source in output.manifest.sources:
        for name, count in source.removed.items():
            by_rule = source.rules.get(name, {})
            totals.update({(name, rule): rule_count for rule, rule_count in by_rule.items()})
            totals[name, None] += count - sum(by_rule.values())
    examples: dict[str, list[Removed]] = {name: [] for name, _ in totals}
    still_wanted = Counter({key: min(total, 1 if key[1] else _EXAMPLES_PER_TRANSFORM) for key, total in totals.items()})
    for line in islice(_removed_lines(output), _MOST_REMOVED_LINES):
        transform, rule = msgspec.structs.astuple(msgspec.json.decode(line, type=_TransformOfLine))
        if still_wanted[transform, rule]:
            examples[transform].append(_removed_example(output, msgspec.json.decode(line)))
            still_wanted[transform, rule] -= 1
            if not still_wanted.total():
                break
    return [example for group in examples.values() for example in group]


def _removed_lines(output: Output) -> Iterator[bytes]:
    """Yield the lines of removed.log, which may be large and in a bucket, without reading ahead much."""
    size = output.store.size(REMOVED)
    if not size:
        return
    unfinished_line = b""
    for block in output.store.array(REMOVED, np.dtype(np.uint8), 0, size).blocks():
        *lines, unfinished_line = (unfinished_line + block.tobytes()).split(b"\n")
        yield from lines


def _removed_example(output: Output, line: dict[str, Any]) -> Removed:
    """Describe a line of removed.log. That has no text, so the text is read from the input, if that is still there."""
    text = None
    if "member" not in line:
        input_number = [file.path for file in output.manifest.inputs].index(line["input"])
        record = line["record"]
        texts = read_input_records(output.manifest, input_number, line.get("after_byte", 0), {record}).get(record, [])
        if len(texts) == 1:  # If the record has several documents, the line does not say which was removed.
            text = texts[0].decode()[:_EXAMPLE_CHARACTERS]
    return Removed(
        transform=line["transform"],
        rule=line.get("rule"),
        origin=origin_in_words(line),
        reason=line["reason"],
        matched=origin_in_words(line["matched"]) if "matched" in line else None,
        kept=line.get("kept", {}),
        text=text,
    )
