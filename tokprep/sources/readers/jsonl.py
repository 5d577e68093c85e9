"""JSON Lines."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, TypedDict

import msgspec

from tokprep.errors import few, visible
from tokprep.inputs import Note, Records
from tokprep.sources.fields import Fields, Unreadable, is_conversation
from tokprep.sources.readers.collector import Collector, finish_batch
from tokprep.storage.nesting import any_json_too_deep, is_json_too_deep, room_to_recurse
from tokprep.storage.streams import BOM, ByteStream, lines
from tokprep.tables import Status

_decode_any = msgspec.json.Decoder().decode
# Python's own parser takes NaN, raw tabs in strings and lone surrogates, which matter only if they are in the text.
_decode_leniently = json.JSONDecoder(strict=False, parse_int=lambda digits: _whole_number(digits)).raw_decode
_GAP = re.compile(r"[ \t\r\n\ufeff]*")
_TOO_DEEP = "the record is nested too deeply"


def read(stream: ByteStream, fields: Fields, end: bytes) -> Iterator[Records]:
    done = 0
    for found in lines(stream, fields.max_bytes, end):
        numbers = range(done + 1, done + 1 + (1 if found is None else len(found)))
        done += len(numbers)
        if found is None:
            yield Records([b""], numbers, {0: (Status.DAMAGED, fields.too_long + MAY_WRAP * (done == 1))}, noun="line")
        elif records := plain_records(found, numbers, fields, "line"):
            yield records
        else:
            collector = Collector(fields, "line", explain_layout)
            with room_to_recurse():
                for number, line in zip(numbers, found, strict=True):
                    add(collector, number, line.removesuffix(end))
            yield collector.take()


def plain_records(records: list[bytes], numbers: range, fields: Fields, noun: str) -> Records | None:
    """The texts, if all records have a plain string under one key. Then no other field is even built.

    Arrow's parser is quicker with text beyond ASCII, but it takes some broken JSON for sound, such as `nul`.
    """
    for place, key in enumerate(fields.plain_keys):
        with suppress(ValueError, RecursionError):
            decode = _decoder(fields.plain_keys[: place + 1])
            texts = [decode(record).text.encode() for record in records]
            found = Records(texts, numbers, noun=noun, notes=[(0, Note("field", key))])
            if any_json_too_deep(records, texts):
                return None
            return finish_batch(found, fields, lambda keys: list(map(_decoder_of_some(keys), records)))
    return None


@cache
def _decoder(keys: tuple[str, ...]) -> Callable[[bytes], Any]:
    *absent, key = keys
    members: list[Any] = [("text", str), *((f"absent_{place}", None, None) for place in range(len(absent)))]
    names = dict(zip((member[0] for member in members), [key, *absent], strict=True))
    return msgspec.json.Decoder(msgspec.defstruct("Record", members, rename=names, gc=False)).decode


@cache
def _decoder_of_some(keys: tuple[str, ...]) -> Callable[[bytes], Any]:
    return msgspec.json.Decoder(TypedDict("Some", dict.fromkeys(keys, Any), total=False)).decode  # type: ignore[operator]


def _whole_number(digits: str) -> int | float:
    with suppress(ValueError):  # Python limits their length
        return int(digits)
    return float(digits)


def add(collector: Collector, number: int, data: bytes, hint: str = "") -> None:
    try:
        records = _parse(data)
    except Unreadable as error:
        collector.skip(number, Status.DAMAGED, f"{error}{hint}")
        return
    if not records:
        collector.skip(number, Status.BLANK)
    for record in records:
        if isinstance(record, dict | str | None):
            collector.add(number, record, hint)
        else:
            collector.skip(number, Status.DAMAGED, f"found {record!r:.40} where a JSON object should be{hint}")


def _parse(data: bytes) -> list[Any]:
    """The values in a line: usually one, but `cat` of files without a last newline puts two there."""
    if is_json_too_deep(data):
        raise Unreadable(_TOO_DEEP)
    try:
        return [_decode_any(data.removeprefix(BOM))]
    except RecursionError:
        raise Unreadable(_TOO_DEEP) from None
    except ValueError:
        pass
    text, values = data.decode(errors="surrogateescape"), []
    try:
        position = 0
        while (position := _GAP.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            value, position = _decode_leniently(text, position)
            values.append(value)
    except RecursionError:
        raise Unreadable(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        advice = "; it has NUL bytes, so for UTF-16, set e.g. source.encoding=utf-16-le" * (b"\0" in data)
        raise Unreadable(f"broken JSON ({error.msg.removesuffix(' at')} at column {error.colno}){advice}") from None
    if len(values) > 1 and not all(isinstance(value, dict) for value in values):
        raise Unreadable("broken JSON (there is more after the first value)")
    return values


MAY_WRAP = "; or if it holds a list of records, set source.records to that list's key"
_DEEPEST_PATH = 3


def explain_layout(record: Any) -> str | None:
    """
    >>> explain_layout({"meta": {}, "response": {"docs": [{"text": "a"}]}}).rpartition(", ")[2]
    'set source.records=response.docs'
    """
    if not isinstance(record, dict) or is_conversation(record):
        return None
    rows = [value.keys() for value in record.values() if isinstance(value, dict)]
    if (
        rows
        and len(rows) == len(record)
        and rows[0]
        and all(keys == rows[0] and all(map(str.isdigit, keys)) for keys in rows)
    ):
        return (
            "this is pandas' default layout, with an object for each column; "
            'save it again with to_json(orient="records", lines=True)'
        )
    if path := _longest_list(record, _DEEPEST_PATH)[1]:
        return (
            f"the text's field is not at the top (found: {few(record)}); for one document of each record, "
            f"set source.text_key; if each item of {visible(path)} is a document, set source.records={visible(path)}"
        )
    return None


def _longest_list(value: Any, depth: int) -> tuple[int, str]:
    """Of objects: its length, and the dotted path to it."""
    if isinstance(value, list):
        return len(value) if value and isinstance(value[0], dict) else 0, ""
    found = (
        [(key, _longest_list(item, depth - 1)) for key, item in value.items()]
        if isinstance(value, dict) and depth
        else []
    )
    return max(
        ((length, f"{key}.{rest}".removesuffix(".")) for key, (length, rest) in found if length), default=(0, "")
    )
