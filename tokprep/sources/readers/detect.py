"""Choosing the reader for a file, by its name and its first bytes.

Parquet, Arrow, compression and byte order marks are recognised by content. The text formats go by the file's name or by
`source.format`, and a file with neither is read as JSON if it begins like JSON. In this module, `head` is a file's
first bytes, and `file_format` is None if neither the name nor the setting gives a format.
"""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, NamedTuple

from tokprep.inputs import Damage, Input, Note, Records, Unit
from tokprep.sources.fields import JOINED
from tokprep.sources.options import ReadOptions
from tokprep.sources.readers import csv, json_arrays, jsonl, text
from tokprep.sources.readers.collector import with_warnings
from tokprep.sources.readers.json_bulk import read_in_bulk
from tokprep.storage import streams
from tokprep.storage.file_names import is_compressed
from tokprep.storage.streams import HEAD_BYTES, ByteStream
from tokprep.tables import Status

ALONE = "alone"
"""The `detail` of an input whose source has so few files that each has to keep several workers busy."""

_SMALL_FILE_BYTES = 256 << 10  # For a larger file, recognising its format takes no time to speak of.
_PARQUET_MAGIC = b"PAR1"
_ARROW_FILE_MAGIC = b"ARROW1"
_ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"
_COLUMNAR_MAGICS = (_PARQUET_MAGIC, _ARROW_FILE_MAGIC, _ARROW_STREAM_MAGIC)
_ZIP_MAGIC = b"PK\x03\x04"
_TAR_MAGICS = (b"ustar\0", b"ustar  \0")  # POSIX's and GNU's. Without the NUL, a text's "mustard" would match.
_WEB_PAGE = re.compile(rb"(?i)\s*<(!doctype html|html[\s>]|\?xml[^>]*>\s*<error>)")
_WET_RECORD = re.compile(rb"(?im)^WARC-Type: *conversion")
_MUCH_IS_LOST = (
    "The reading broke off here, so what counts as one damaged record may be all the rest of this file. "
    "If you need that text, see skipped.log for the cause, and for any other such file"
)
_ONE_DOCUMENT = "A whole JSON file became one document, joined from a list. For one of each item, set source.join=null"


class _Format(NamedTuple):
    title: str
    keys: set[str]  # The format-specific keys of `source` that have an effect on this format.


_TABLE_KEYS = {"text_key", "join", "encoding", "header", "delimiter", "quoted", "escape"}
_FORMATS = {
    "json": _Format("JSON", {"text_key", "join", "encoding", "records"}),
    "parquet": _Format("Parquet", {"text_key", "join"}),
    "arrow": _Format("Arrow", {"text_key", "join"}),
    "csv": _Format("CSV", _TABLE_KEYS),
    "tsv": _Format("TSV", _TABLE_KEYS),
    "wet": _Format("WET", {"text_key", "join", "encoding"}),
    "text": _Format("plain text", {"encoding", "document_per", "separator"}),
}


def read_small_json_lines(file: IO[bytes], unit: Unit, options: ReadOptions) -> Records | None:
    """Return the one batch of a small local file in which each line has a text. For any other file, return None.

    `read_file` gives the same records, but spends longer on recognising such a file than on parsing it.
    """
    size = unit.input.size
    is_small = unit.start == 0 and 0 < size <= min(unit.end, _SMALL_FILE_BYTES, options.fields.max_bytes)
    if not is_small or unit.input.is_remote or not _expects_plain_json(unit.input, options):
        return None
    lines = io.BytesIO(file.read(size)).readlines()
    records = read_in_bulk(lines, range(1, len(lines) + 1), options.fields, "line")
    if records is None:
        file.seek(0)
        return None
    records.position = size
    records.from_unit_start = True
    return records


def _expects_plain_json(file: Input, options: ReadOptions) -> bool:
    """Tell whether a file's name and the settings suggest uncompressed JSON that can be read in bulk."""
    if options.format_of(file) != "json" or is_compressed(file.name) or not options.fields.plain_keys:
        return False
    return {"text_key", "join"}.issuperset(options.changed_keys)  # Any other key changes the reading, or is warned of.


def read_file(file: IO[bytes], unit: Unit, options: ReadOptions) -> Iterator[Records]:
    """Yield the records of a unit of an open file. Damage that ends the reading becomes one last, damaged record."""
    # A damaged record continues the numbering of the batch before it. The next three variables remember that
    # numbering. They are set before a batch is yielded, because the caller may change the batch.
    last_number: int | None = 0
    from_unit_start = True
    noun = "line"
    try:
        batches = (records for records in _read(file, unit, options) if records.texts)
        for records in _warn_if_one_joined_record(batches, file, unit):
            records.position = records.position or file.tell()
            last_number = records.numbers[-1] if records.numbers else None
            from_unit_start = records.from_unit_start
            noun = records.noun
            yield records
    except Damage as damage:
        yield Records(
            texts=[b""],
            numbers=None if last_number is None else [last_number + 1],
            skips={0: (Status.DAMAGED, str(damage))},
            notes=[(0, Note("warning", _MUCH_IS_LOST))],
            position=unit.end,
            from_unit_start=from_unit_start,
            noun=noun,
        )


def _read(file: IO[bytes], unit: Unit, options: ReadOptions) -> Iterator[Records]:
    if not unit.input.size:
        return
    file_format = options.format_of(unit.input)
    # A remote Parquet file is checked by its footer, which is needed anyway. That saves a request for each unit.
    is_remote_parquet = file_format == "parquet" and unit.input.is_remote
    head = _PARQUET_MAGIC if is_remote_parquet else file.read(HEAD_BYTES)

    if head.startswith(_COLUMNAR_MAGICS) and file_format != "text":
        file_format = "parquet" if head.startswith(_PARQUET_MAGIC) else "arrow"
        batches = _read_columnar(file, unit, head, options)
    elif _can_start_anywhere(head, file_format, options):
        batches = _read_lines_of_unit(file, unit, head, file_format, options)
    elif unit.start == 0:
        batches = _read_whole_file(file, head, file_format, options)
    else:
        return  # The file's first unit reads all of it.
    is_one_document = file_format == "text" and options.document_per == "file" and not options.separator
    if is_one_document:
        batches = (replace(records, path=unit.input.name) for records in batches)
    yield from with_warnings(batches, _unused_key_warnings(file_format or "json", options))


def _read_columnar(file: IO[bytes], unit: Unit, head: bytes, options: ReadOptions) -> Iterator[Records]:
    from tokprep.sources.readers import arrow, parquet  # pyarrow is slow to import.

    if head.startswith(_PARQUET_MAGIC):
        yield from parquet.read(file, unit, options.fields, slice_groups=unit.input.detail == ALONE)
    elif unit.start == 0:
        yield from arrow.read(file, options.fields, is_stream=head.startswith(_ARROW_STREAM_MAGIC))


def _read_lines_of_unit(
    file: IO[bytes], unit: Unit, head: bytes, file_format: str | None, options: ReadOptions
) -> Iterator[Records]:
    stream = streams.whole_lines(file, unit.start, unit.end)
    for records in _read_text_format(stream, head, file_format, options, is_file_start=unit.start == 0):
        records.from_unit_start = True
        yield records


def _read_whole_file(file: IO[bytes], head: bytes, file_format: str | None, options: ReadOptions) -> Iterator[Records]:
    """Decompress a file and convert it to UTF-8 as needed, and read it from start to end."""
    file.seek(0)
    stream = streams.decompressed(file, head) if streams.is_compressed(head) else streams.blocks(file)
    head, stream = streams.peek(stream, HEAD_BYTES)
    if encoding := streams.encoding_of(head, options.encoding):
        head, stream = streams.peek(streams.transcoded(stream, encoding), HEAD_BYTES)
    if problem := _problem_with(head, file_format, options):
        raise Damage(problem)
    yield from _read_text_format(streams.without_bom(stream), head, file_format, options, is_file_start=True)


def _read_text_format(
    stream: ByteStream, head: bytes, file_format: str | None, options: ReadOptions, *, is_file_start: bool
) -> Iterator[Records]:
    """Pass a stream of UTF-8 to the reader for its format."""
    fields = options.fields
    if file_format in ("csv", "tsv"):
        return csv.read(stream, options, tabs_first=file_format == "tsv")
    if file_format == "wet":
        from tokprep.sources.readers import wet  # warcio is slow to import.

        return wet.read(stream, fields)

    has_record_per_line = _has_record_per_line(head, file_format, options)
    has_paragraphs = file_format == "text" and options.document_per == "paragraph"
    line_end = b"\n"
    if is_file_start and (has_record_per_line or has_paragraphs):
        line_end, stream = streams.detect_line_end(stream, fields.max_bytes)

    if file_format == "text":
        warnings = text.warnings_about(head, options) if is_file_start else []
        return with_warnings(text.read(stream, options, line_end), warnings)
    if has_record_per_line:
        return jsonl.read(stream, fields, line_end)
    return json_arrays.read(stream, fields, options.records)


def _can_start_anywhere(head: bytes, file_format: str | None, options: ReadOptions) -> bool:
    """Tell whether a reader can start at any byte of a file, and find the next record after the next line feed."""
    if streams.is_compressed(head) or streams.encoding_of(head, options.encoding):
        return False
    return _has_record_per_line(head, file_format, options) and not _problem_with(head, file_format, options)


def _has_record_per_line(head: bytes, file_format: str | None, options: ReadOptions) -> bool:
    if file_format == "text":
        return options.document_per == "line"
    if file_format in ("csv", "tsv", "wet"):
        return False
    return not options.records and not json_arrays.spans_lines(head.removeprefix(streams.BOM))


def _problem_with(head: bytes, file_format: str | None, options: ReadOptions) -> str | None:
    """Say why a file that begins like this, once decompressed and decoded, cannot be read. Return None if it can."""
    head = head.removeprefix(streams.BOM)
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the data; fetch that with `git lfs pull`"
    if _WEB_PAGE.match(head) and options.format != "text":
        return (
            "this is a web page, probably an error from a failed download (if it is the data, set source.format=text)"
        )
    is_tar = head.startswith(_TAR_MAGICS, 257)
    if is_tar or (head.startswith((*_COLUMNAR_MAGICS, _ZIP_MAGIC)) and file_format != "text"):
        return "this is an archive not named .zip or .tar, or a compressed Parquet or Arrow file; rename or unpack it"
    if head.startswith(b"WARC/") and file_format not in ("text", "wet"):
        from tokprep.sources.readers import wet

        return "this is a WET file; set source.format=wet" if _WET_RECORD.search(head) else wet.IS_WARC

    may_be_json = head.lstrip()[:1] in (b"{", b"[", b"")
    if may_be_json or file_format in ("json", "csv", "tsv", "text", "wet"):
        return None
    if file_format:
        return f"this does not begin as {file_format.capitalize()} files do; get the file again"
    if head.startswith(b"%PDF-") or b"\0" in head:
        return (
            "this is a binary file in a format that tokprep does not read; extract its text first "
            "(if it is UTF-16 text, set source.format=text source.encoding=utf-16-le)"
        )
    return "neither its name nor its content tells the format; set source.format to json, csv, tsv or text"


def _unused_key_warnings(file_format: str, options: ReadOptions) -> list[str]:
    """Return a warning for each key that the user has set, and that has no effect on this format.

    A reader sees only one file, so it cannot tell whether the source's other files need the key.
    """
    title, used_keys = _FORMATS[file_format]
    return [
        f"source.{key} has no effect on this file, which is read as {title}. "
        "If you set it for other files, there is nothing to do. "
        "If this file has another format, name that in source.format"
        for key in options.changed_keys
        if key not in used_keys
    ]


def _warn_if_one_joined_record(batches: Iterator[Records], file: IO[bytes], unit: Unit) -> Iterator[Records]:
    """Warn if a whole file is one record whose list of texts was joined, and remove the readers' `JOINED` notes.

    The user probably wanted a document for each item. To see whether another record follows, this reads a batch ahead.
    """
    for records in batches:
        starts_with_joined = unit.start == 0 and (0, JOINED) in records.notes and records.noun != "row"
        _remove_joined_notes(records)
        if not starts_with_joined or any(records.texts[1:]):
            yield records
            continue
        records.position = file.tell()
        try:
            next_records = next(batches, None)
        except Damage:
            yield records
            raise
        if next_records is None and file.tell() >= unit.input.size:
            records.notes.append((0, Note("warning", _ONE_DOCUMENT)))
        yield records
        if next_records is not None:
            _remove_joined_notes(next_records)
            yield next_records


def _remove_joined_notes(records: Records) -> None:
    records.notes = [(index, note) for index, note in records.notes if note != JOINED]
