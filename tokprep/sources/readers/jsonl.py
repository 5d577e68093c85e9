"""The reader for JSON Lines, and the parsing of records that it shares with `json_arrays.py`.

The reader only cuts a file into `RawLines`, so that another process can parse them.

A batch of lines is first tried in bulk, by `json_bulk.py`, which takes only the text of each record. If any record
needs more than that, all of the batch's records go through `parse_and_add`, one at a time.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from tokprep.errors import few, visible
from tokprep.inputs import Records
from tokprep.sources.fields import Fields, Unreadable, is_conversation
from tokprep.sources.readers.collector import Collector, damaged_records
from tokprep.sources.readers.json_bulk import read_in_bulk
from tokprep.sources.readers.raw import RawRecords
from tokprep.storage import streams
from tokprep.storage.nesting import is_json_too_deep, room_to_recurse
from tokprep.storage.streams import BOM, ByteStream
from tokprep.tables import Status

RECORDS_ADVICE = "; or if it holds a list of records, set source.records to that list's key"
"""Appended to the cause of a record that is too large, where that may be a wrapper around the real records."""

_TOO_DEEP = "the record is nested too deeply"
_WHITESPACE = re.compile(r"[ \t\r\n\ufeff]*")
_MAX_LIST_DEPTH = 3  # How deep in a record to look for a list of records, for advice.


@dataclass(kw_only=True)
class RawLines(RawRecords):
    """Lines that have yet to be parsed, each with its `line_end`."""

    line_end: bytes

    def have_one_entry_each(self) -> bool:
        return super().have_one_entry_each() and not any(map(_may_have_several_objects, self.texts))

    def _documents(self) -> Records:
        assert self.numbers
        records = read_in_bulk(self.texts, self.numbers, self.fields, self.noun)
        if records is not None:
            return records
        collector = Collector(self.fields, self.noun, explain_layout)
        with room_to_recurse():
            for number, line in zip(self.numbers, self.texts, strict=True):
                parse_and_add(collector, number, line.removesuffix(self.line_end))
        return collector.take()


def read(stream: ByteStream, fields: Fields, line_end: bytes) -> Iterator[Records]:
    """Yield the records of a stream that has one JSON value on each line.

    The first batch is parsed, as warnings about the whole file depend on it. Later ones are `RawLines`.
    """
    lines_read = 0
    for lines in streams.lines(stream, fields.max_bytes, line_end):
        if lines is None:
            lines_read += 1
            advice = RECORDS_ADVICE if lines_read == 1 else ""
            yield damaged_records([lines_read], fields.too_long + advice, "line")
        elif lines:
            numbers = range(lines_read + 1, lines_read + 1 + len(lines))
            raw = RawLines(lines, numbers, noun="line", fields=fields, line_end=line_end)
            yield raw if lines_read else raw.parse()
            lines_read += len(lines)


_check_syntax = msgspec.json.Decoder(msgspec.Raw).decode


def _may_have_several_objects(line: bytes) -> bool:
    """Tell whether a line may be several records. Most lines are ruled out by where their braces are.

    >>> [_may_have_several_objects(line) for line in (b'{"a": {}}', b'{"a": "}{"}', b'{"a": 1}{"a": 2}')]
    [False, False, True]
    """
    if line.rfind(b"{") < line.find(b"}"):
        return False
    try:
        _check_syntax(line)
    except (ValueError, RecursionError):
        return not line.isspace()  # Invalid JSON may be objects that `cat` has joined. A blank line is one entry.
    return False


# One record at a time


def parse_and_add(collector: Collector, number: int, data: bytes, hint: str = "") -> None:
    """Parse a record, and add it or its damage to a collector. `hint` is appended to the cause of any damage."""
    try:
        values = _parse(data)
    except Unreadable as error:
        collector.skip(number, Status.DAMAGED, f"{error}{hint}")
        return
    if not values:
        collector.skip(number, Status.BLANK)
    for value in values:
        if isinstance(value, dict | str | None):
            collector.add(number, value, hint)
        else:
            collector.skip(number, Status.DAMAGED, f"found {value!r:.40} where a JSON object should be{hint}")


def _parse_integer(digits: str) -> int | float:
    try:
        return int(digits)
    except ValueError:  # Python limits the number of digits.
        return float(digits)


_decode_strictly = msgspec.json.Decoder().decode
_decode_leniently = json.JSONDecoder(strict=False, parse_int=_parse_integer).raw_decode


def _parse(data: bytes) -> list[Any]:
    """Return the JSON values in a line. A blank line has none."""
    if is_json_too_deep(data):
        raise Unreadable(_TOO_DEEP)
    try:
        try:
            return [_decode_strictly(data.removeprefix(BOM))]
        except ValueError:
            return _parse_leniently(data)
    except RecursionError:
        raise Unreadable(_TOO_DEEP) from None


def _parse_leniently(data: bytes) -> list[Any]:
    """Parse a line that msgspec has refused, with Python's own parser.

    That accepts NaN, raw tabs in strings and invalid Unicode, which does harm only if it is in the text. A line may
    also hold several objects, as it does after `cat` has joined files that lack a last line feed.

    >>> _parse_leniently(b'{"a": NaN}{"a": 2}')
    [{'a': nan}, {'a': 2}]
    """
    text = data.decode(errors="surrogateescape")
    values = []
    position = _skip_whitespace(text, 0)
    while position < len(text):
        try:
            value, value_end = _decode_leniently(text, position)
        except json.JSONDecodeError as error:
            cause = f"broken JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
            if b"\0" in data:
                cause += "; it has NUL bytes, so for UTF-16, set e.g. source.encoding=utf-16-le"
            raise Unreadable(cause) from None
        values.append(value)
        position = _skip_whitespace(text, value_end)
    if len(values) > 1 and not all(isinstance(value, dict) for value in values):
        raise Unreadable("broken JSON (there is more after the first value)")
    return values


def _skip_whitespace(text: str, position: int) -> int:
    return _WHITESPACE.match(text, position).end()  # type: ignore[union-attr]  # The pattern always matches.


# Advice


def explain_layout(record: Any) -> str | None:
    """Return a cause and a remedy if a record that lacks the text's field seems to hold a whole data set.

    >>> explain_layout({"meta": {}, "response": {"docs": [{"text": "a"}]}}).rpartition(", ")[2]
    'set source.records=response.docs'
    """
    if not isinstance(record, dict) or is_conversation(record):
        return None
    if _is_pandas_columns(record):
        return (
            "this is pandas' default layout, with an object for each column; "
            'save it again with to_json(orient="records", lines=True)'
        )
    _, path = _longest_list_of_objects(record, _MAX_LIST_DEPTH)
    if path:
        return (
            f"the text's field is not at the top (found: {few(record)}); for one document of each record, "
            f"set source.text_key; if each item of {visible(path)} is a document, set source.records={visible(path)}"
        )
    return None


def _is_pandas_columns(record: dict[str, Any]) -> bool:
    """Tell whether each field is an object with the same row numbers for keys.

    >>> _is_pandas_columns({"id": {"0": 7, "1": 8}, "body": {"0": "a", "1": "b"}})
    True
    """
    columns = list(record.values())
    if not columns or not all(isinstance(column, dict) and column for column in columns):
        return False
    row_labels = columns[0].keys()
    return all(label.isdigit() for label in row_labels) and all(column.keys() == row_labels for column in columns)


def _longest_list_of_objects(value: Any, depth: int) -> tuple[int, str]:
    """Return the length and the dotted path of the longest list of objects within `depth` levels, or (0, "")."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return len(value), ""
    longest = (0, "")
    if isinstance(value, dict) and depth:
        for key, item in value.items():
            length, rest = _longest_list_of_objects(item, depth - 1)
            if length:
                longest = max(longest, (length, f"{key}.{rest}".removesuffix(".")))
    return longest
