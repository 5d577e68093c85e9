"""Choosing the reader for one file, by its name and its first bytes."""

import re
from collections.abc import Iterator
from typing import IO

from tokprep.inputs import Damage, Note, Records, Unit
from tokprep.sources.fields import JOINED
from tokprep.sources.options import ReadOptions
from tokprep.sources.readers import csv, json_arrays, jsonl, text
from tokprep.storage import streams
from tokprep.storage.streams import HEAD_BYTES, ByteStream
from tokprep.tables import Status

ALONE = "alone"
"""The `detail` of one of few local files, which has to keep several workers busy by itself."""

_PARQUET, _ARROW = (b"PAR1",), (b"ARROW1", b"\xff\xff\xff\xff")
_HTML = re.compile(rb"(?i)\s*<(!doctype html|html[\s>]|\?xml[^>]*>\s*<error>)")
_WET_RECORD = re.compile(rb"(?im)^WARC-Type: *conversion")
_IS_BINARY = (
    "this is a binary file in a format that tokprep does not read; extract its text first "
    "(if it is UTF-16 text, set source.format=text source.encoding=utf-16-le)"
)


def read_file(file: IO[bytes], unit: Unit, options: ReadOptions) -> Iterator[Records]:
    """Damage that ends the reading becomes a last record."""
    last = Records(numbers=[0], from_unit_start=True, noun="line")
    try:
        found = (records for records in _read(file, unit, options) if records.texts)
        for records in of_one_joined_record(found, file, unit):
            records.position = records.position or file.tell()
            numbers = records.numbers  # whoever takes the records may change them
            last = Records(numbers=numbers, from_unit_start=records.from_unit_start, noun=records.noun)
            yield records
    except Damage as damage:
        numbers = [last.numbers[-1] + 1] if last.numbers else None
        yield Records([b""], numbers, {0: (Status.DAMAGED, str(damage))}, unit.end, last.from_unit_start, last.noun)


def _read(file: IO[bytes], unit: Unit, options: ReadOptions) -> Iterator[Records]:
    if not unit.input.size:
        return
    kind = options.format_of(unit.input)
    # A remote Parquet file is known by its end, which is needed anyway. That saves a request for each unit.
    head = _PARQUET[0] if kind == "parquet" and unit.input.is_remote else file.read(HEAD_BYTES)
    if head.startswith(_PARQUET + _ARROW) and kind != "text":
        from tokprep.sources.readers import arrow, parquet

        if head.startswith(_PARQUET):
            found = parquet.read_parquet(file, unit, options.fields, slice_groups=unit.input.detail == ALONE)
            yield from of_unused_keys(found, "parquet", options)
        elif not unit.start:
            found = arrow.read_arrow(file, options.fields, is_stream=not head.startswith(_ARROW[0]))
            yield from of_unused_keys(found, "arrow", options)
    elif _is_plain_lines(head, kind, options):
        lines = streams.whole_lines(file, unit.start, unit.end)
        found = _read_text(lines, head, kind, options, is_start=not unit.start)
        for records in of_unused_keys(found, kind or "json", options):
            records.from_unit_start = True
            yield records
    elif not unit.start:
        yield from of_unused_keys(_read_whole(file, head, kind, options), kind or "json", options)


def _read_whole(file: IO[bytes], head: bytes, kind: str | None, options: ReadOptions) -> Iterator[Records]:
    file.seek(0)
    stream = streams.decompressed(file, head) if streams.is_compressed(head) else streams.blocks(file)
    head, stream = streams.peek(stream, HEAD_BYTES)
    if encoding := streams.encoding_of(head, options.encoding):
        head, stream = streams.peek(streams.transcoded(stream, encoding), HEAD_BYTES)
    if problem := _problem(head, kind, options):
        raise Damage(problem)
    yield from _read_text(streams.without_bom(stream), head, kind, options, is_start=True)


def _read_text(
    stream: ByteStream, head: bytes, kind: str | None, options: ReadOptions, *, is_start: bool
) -> Iterator[Records]:
    fields, end, by_lines = options.fields, b"\n", _by_lines(head, kind, options)
    if is_start and (by_lines or (kind == "text" and options.document_per == "paragraph")):
        end, stream = streams.detect_line_end(stream, fields.max_bytes)
    if kind in ("csv", "tsv"):
        return csv.read(stream, options, tabs_first=kind == "tsv")
    if kind == "wet":
        from tokprep.sources.readers import wet

        return wet.read(stream, fields)
    if kind != "text":
        return jsonl.read(stream, fields, end) if by_lines else json_arrays.read(stream, fields, options.records)
    if options.separator:
        found = text.read_separated(stream, fields, str(options.separator).encode())
    elif options.document_per == "file":
        found = text.read_file(stream, fields)
    else:
        found = (text.read_lines if by_lines else text.read_paragraphs)(stream, fields, end)
    return text.of_plain_text(found, head, is_named=options.format == "text") if is_start else found


def _is_plain_lines(head: bytes, kind: str | None, options: ReadOptions) -> bool:
    """Whether any byte of the file leads to the next record by a search for a line feed."""
    encoded = streams.is_compressed(head) or streams.encoding_of(head, options.encoding)
    return not encoded and _by_lines(head, kind, options) and not _problem(head, kind, options)


def _by_lines(head: bytes, kind: str | None, options: ReadOptions) -> bool:
    if kind in ("text", "csv", "tsv", "wet"):
        return kind == "text" and options.document_per == "line"
    return not options.records and not json_arrays.spans_lines(head.removeprefix(streams.BOM))


def _problem(head: bytes, kind: str | None, options: ReadOptions) -> str | None:
    """What is wrong with a file that, once decompressed and decoded, begins like this."""
    head = head.removeprefix(streams.BOM)
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the data; fetch that with `git lfs pull`"
    if _HTML.match(head) and options.format != "text":
        return (
            "this is a web page, probably an error from a failed download (if it is the data, set source.format=text)"
        )
    if (head.startswith((*_PARQUET, *_ARROW, b"PK\x03\x04")) and kind != "text") or head[257:262] == b"ustar":
        return "this is an archive not named .zip or .tar, or a compressed Parquet or Arrow file; rename or unpack it"
    if head.startswith(b"WARC/") and kind not in ("text", "wet"):
        from tokprep.sources.readers import wet

        return "this is a WET file; set source.format=wet" if _WET_RECORD.search(head) else wet.IS_WARC
    if kind is None and head.lstrip()[:1] not in b"{[" and (head.startswith(b"%PDF-") or b"\0" in head):
        return _IS_BINARY
    if kind not in ("json", "csv", "tsv", "text", "wet") and head.lstrip()[:1] not in b"{[":
        if kind:
            return f"this does not begin as {kind.capitalize()} files do; get the file again"
        return "neither its name nor its content tells the format; set source.format to json, csv, tsv or text"
    return None


_ONE_DOCUMENT = "A whole JSON file became one document, joined from a list. For one of each item, set source.join=null"

_TABLE_KEYS = {"text_key", "join", "encoding", "header", "delimiter", "quoted", "escape"}
_KEYS_BY_FORMAT = {
    "json": ("JSON", {"text_key", "join", "encoding", "records"}),
    "parquet": ("Parquet", {"text_key", "join"}),
    "arrow": ("Arrow", {"text_key", "join"}),
    "csv": ("CSV", _TABLE_KEYS),
    "tsv": ("TSV", _TABLE_KEYS),
    "wet": ("WET", {"text_key", "join", "encoding"}),
    "text": ("plain text", {"encoding", "document_per", "separator"}),
}


def of_unused_keys(found: Iterator[Records], kind: str, options: ReadOptions) -> Iterator[Records]:
    title, used = _KEYS_BY_FORMAT.get(kind, _KEYS_BY_FORMAT["json"])
    warnings = [
        f"source.{key} has no effect on this file, which is read as {title}. "
        "If the file has another format, name that in source.format"
        for key in options.changed_keys
        if key not in used
    ]
    for records in found:
        if records.texts:
            records.notes += [(0, Note("warning", warning)) for warning in warnings]
            warnings = []
        yield records


def of_one_joined_record(found: Iterator[Records], file: IO[bytes], unit: Unit) -> Iterator[Records]:
    """Readers note that their first record was joined from a list. That is worth a warning if no other follows."""
    for records in found:
        following = []
        if (0, JOINED) in records.notes and records.noun != "row" and not any(records.texts[1:]) and not unit.start:
            records.position = file.tell()
            try:
                following = [one for one in [next(found, None)] if one]
            except Damage:
                yield _without_joined(records)
                raise
            if not following and file.tell() >= unit.input.size:
                records.notes.append((0, Note("warning", _ONE_DOCUMENT)))
        yield from map(_without_joined, [records, *following])


def _without_joined(records: Records) -> Records:
    records.notes = [(place, note) for place, note in records.notes if note != JOINED]
    return records
