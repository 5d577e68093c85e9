"""Warnings about a file that can be read, but probably not as it was meant."""

from collections.abc import Iterator
from contextlib import suppress
from typing import IO

import msgspec

from tokprep.inputs import Damage, Note, Records, Unit
from tokprep.sources.fields import JOINED
from tokprep.sources.options import ReadOptions
from tokprep.storage.streams import BOM, HEAD_BYTES

_ONE_DOCUMENT = "A whole JSON file became one document, joined from a list. For one of each item, set source.join=null"
_IS_JSON = "A text file begins with a JSON object, and is taken as it is. For its records, set source.format=json"
_HAS_NUL = "A text file has NUL characters. If it is UTF-16, name that, as in source.encoding=utf-16-le"
IS_WARC = (
    "this is a WARC file, which holds raw pages with their HTTP headers and HTML; read the crawl's WET files "
    "(.warc.wet.gz) instead, or extract the text first"
)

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


def of_plain_text(found: Iterator[Records], head: bytes, *, is_named: bool) -> Iterator[Records]:
    """`is_named` says that the user has asked for plain text."""
    warnings = [_HAS_NUL] * (b"\0" in head) + [_IS_JSON] * (not is_named and _begins_as_json(head))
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


def _begins_as_json(head: bytes) -> bool:
    line = head.removeprefix(BOM).lstrip().partition(b"\n")[0]
    with suppress(ValueError, RecursionError):
        return isinstance(msgspec.json.decode(line), dict)
    return line.startswith(b'{"') and len(line) > HEAD_BYTES // 2
