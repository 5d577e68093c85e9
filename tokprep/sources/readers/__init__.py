"""Reading a unit of a file: recognise what the file holds, and hand it to the reader for that."""

import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from tokprep.inputs import Damage, Input, Records, Unit
from tokprep.sources.fields import Fields
from tokprep.sources.readers import json_lines, json_values, plain_text, streams, tables
from tokprep.storage.found import vanished
from tokprep.storage.local import check_unchanged
from tokprep.storage.names import format_of, split_name
from tokprep.tables import Status

ALONE = "alone"
"""The `detail` of one of few local files, which has to keep several workers busy by itself."""

_HEAD_BYTES = 16 << 10
_PARQUET, _ARROW = (b"PAR1",), (b"ARROW1", b"\xff\xff\xff\xff")
_HTML = re.compile(rb"(?i)\s*<(!doctype html|html[\s>]|\?xml[^>]*>\s*<error>)")


@dataclass(frozen=True)
class ReadOptions:
    fields: Fields
    format: str = "auto"
    encoding: str | None = None
    document_per: str = "file"
    quoted: bool = True

    def format_of(self, file: Input) -> str | None:
        return format_of(file.name) if self.format == "auto" else self.format


def may_split(file: Input, options: ReadOptions) -> bool:
    """Going by its name. If the content turns out otherwise, the first unit reads all of it and the others nothing."""
    kind = options.format_of(file)
    by_lines = kind in ("json", None) or (kind == "text" and options.document_per == "line")
    return kind == "parquet" or (by_lines and not split_name(file.name)[2] and not options.encoding)


def read_unit(unit: Unit, options: ReadOptions) -> Iterator[Records]:
    last = Records(numbers=[0], from_unit_start=True, noun="line")
    with _open(unit) as file:
        try:
            for records in _read(file, unit, options):
                _check_unchanged(unit.input, file)
                if records.texts:
                    records.position = records.position or file.tell()
                    yield (last := records)
        except Damage as damage:
            _check_unchanged(unit.input, file)
            numbers = [last.numbers[-1] + 1] if last.numbers else None
            skips = {0: (Status.DAMAGED, str(damage))}
            yield Records([b""], numbers, skips, unit.end, last.from_unit_start, last.noun)
        _check_unchanged(unit.input, file)


def _open(unit: Unit) -> IO[bytes]:
    if unit.input.is_remote:
        from tokprep.storage.remote.file import RemoteFile

        return RemoteFile(unit.input, unit.end)  # type: ignore[return-value]
    try:
        return open(unit.input.path, "rb", _HEAD_BYTES)
    except FileNotFoundError:
        raise vanished(unit.input) from None


def _check_unchanged(expected: Input, file: IO[bytes]) -> None:
    if isinstance(file, io.BufferedReader):
        check_unchanged(expected, os.fstat(file.fileno()))


def _read(file: IO[bytes], unit: Unit, options: ReadOptions) -> Iterator[Records]:
    if not unit.input.size:
        return
    kind = options.format_of(unit.input)
    # A remote Parquet file is known by its end, which is needed anyway. That saves a request for each unit.
    head = _PARQUET[0] if kind == "parquet" and unit.input.is_remote else file.read(_HEAD_BYTES)
    if head.startswith(_PARQUET + _ARROW) and kind != "text":
        from tokprep.sources.readers import columns

        if head.startswith(_PARQUET):
            yield from columns.read_parquet(file, unit, options.fields, slice_groups=unit.input.detail == ALONE)
        elif not unit.start:
            yield from columns.read_arrow(file, options.fields, is_stream=not head.startswith(_ARROW[0]))
    elif _is_plain_lines(head, kind, options):
        for records in _read_lines(streams.whole_lines(file, unit.start, unit.end), head, kind, options):
            records.from_unit_start = True
            yield records
    elif not unit.start:
        yield from _read_whole(file, head, kind, options)


def _read_whole(file: IO[bytes], head: bytes, kind: str | None, options: ReadOptions) -> Iterator[Records]:
    file.seek(0)
    stream = streams.decompressed(file, head) if streams.is_compressed(head) else streams.plain(file)
    head, stream = streams.peek(stream, _HEAD_BYTES)
    if encoding := streams.encoding_of(head, options.encoding):
        head, stream = streams.peek(streams.transcoded(stream, encoding), _HEAD_BYTES)
    if problem := _problem(head, kind, options):
        raise Damage(problem)
    stream = streams.without_bom(stream)
    if _by_lines(head, kind, options):
        yield from _read_lines(stream, head, kind, options)
    elif kind in ("csv", "tsv"):
        yield from tables.read(stream, options.fields, tabs_first=kind == "tsv", quoted=options.quoted)
    elif kind == "text" and options.document_per == "paragraph":
        yield from plain_text.read_paragraphs(stream, options.fields, streams.line_end(head))
    elif kind == "text":
        yield from plain_text.read_file(stream, options.fields)
    else:
        yield from json_values.read(stream, options.fields)


def _is_plain_lines(head: bytes, kind: str | None, options: ReadOptions) -> bool:
    """Whether any byte of the file leads to the next record by a search for a line feed."""
    encoded = (
        streams.is_compressed(head) or streams.encoding_of(head, options.encoding) or streams.line_end(head) != b"\n"
    )
    return not encoded and _by_lines(head, kind, options) and not _problem(head, kind, options)


def _by_lines(head: bytes, kind: str | None, options: ReadOptions) -> bool:
    if kind in ("text", "csv", "tsv"):
        return kind == "text" and options.document_per == "line"
    return not json_values.spans_lines(head.removeprefix(streams.BOM))


def _read_lines(stream: Iterator[bytes], head: bytes, kind: str | None, options: ReadOptions) -> Iterator[Records]:
    reader = plain_text.read_lines if kind == "text" else json_lines.read
    return reader(stream, options.fields, streams.line_end(head))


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
        return "this is an archive, or a compressed Parquet or Arrow file; unpack it first"
    if head[:200].count(0) > len(head[:200]) // 4 and head[:200].strip(b"\0") and b"\0\0\0\0" not in head[:200]:
        return "this looks like UTF-16 or UTF-32 without a byte order mark; name it, as in source.encoding=utf-16-le"
    if kind not in ("json", "csv", "tsv", "text") and head.lstrip()[:1] not in b"{[":
        if kind:
            return f"this does not begin as {kind.capitalize()} files do; get the file again"
        return "neither its name nor its content tells the format; set source.format to json, csv, tsv or text"
    return None
