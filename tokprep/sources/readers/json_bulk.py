"""The quick way through a batch of JSON records, for when each has a plain string under the same key.

Two parsers share the work. msgspec skips the other fields, but makes a `str` of the text, which then has to be encoded
again. pydantic-core goes straight to UTF-8, but builds every other value too. So it is the faster only for long texts
with few values beside them. Arrow's parser is of no use, as it accepts some broken JSON, such as `nul`.

Whatever either parser refuses is left to `jsonl.parse_and_add`, which alone decides what is damaged.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypedDict

import msgspec

from tokprep.inputs import Note, Records
from tokprep.sources.fields import Fields
from tokprep.sources.readers.collector import add_kept_fields
from tokprep.storage.nesting import any_json_too_deep

_CHARACTERS_PER_VALUE = 200  # With this much text for each of a record's values, pydantic-core is clearly the faster.
_LEAST_RECORDS = 16  # With fewer, the choice of a parser would cost much of what it saves.


def read_in_bulk(raw_records: list[bytes], numbers: Sequence[int], fields: Fields, noun: str) -> Records | None:
    """Return the texts if all records have a plain string under the same key, and otherwise None."""
    for index, key in enumerate(fields.plain_keys):
        try:
            texts = _texts_under(key, raw_records, preferred_keys=fields.plain_keys[:index])
            if any_json_too_deep(raw_records, texts):
                return None
            records = Records(texts, numbers, noun=noun, notes=[(0, Note("field", key))])
            add_kept_fields(records, fields, lambda keys: list(map(_keys_decoder(keys), raw_records)))
        except (ValueError, RecursionError):
            continue
        return records
    return None


def _texts_under(key: str, raw_records: list[bytes], preferred_keys: tuple[str, ...]) -> list[bytes]:
    """Return each record's string under `key`, in UTF-8.

    Raise a ValueError if a record has no such string, or if one of the `preferred_keys` has a value.
    """
    decode = _msgspec_parser(key, preferred_keys)
    # The first record stands for the batch. It is also the only one that can be longer than a block of the file.
    if len(raw_records) >= _LEAST_RECORDS and _is_mostly_text(raw_records[0], decode(raw_records[0]).text):
        validate = _pydantic_parser(key, preferred_keys)
        return [validate(raw)[key] for raw in raw_records]
    return [decode(raw).text.encode() for raw in raw_records]


def _is_mostly_text(raw_record: bytes, text: str) -> bool:
    """Tell whether a record's text is long for the number of values that the record has.

    >>> [_is_mostly_text(b'{"text": "%b"%b}' % (b"a," * 150, more), "a," * 150) for more in (b"", b', "id": 1')]
    [True, False]
    """
    value_count = 1 + raw_record.count(b",") - text.count(",")  # This is an estimate.
    return len(text) >= _CHARACTERS_PER_VALUE * value_count


@cache
def _msgspec_parser(key: str, preferred_keys: tuple[str, ...]) -> Callable[[bytes], Any]:
    """Make a parser that returns a record's string under `key` as `.text`, and builds no other field."""
    attributes: list[Any] = [("text", str)]
    key_by_attribute = {"text": key}
    for index, preferred_key in enumerate(preferred_keys):
        attributes.append((f"absent_{index}", None, None))  # Its type and its default are both None.
        key_by_attribute[f"absent_{index}"] = preferred_key
    record_type = msgspec.defstruct("Record", attributes, rename=key_by_attribute, gc=False)
    return msgspec.json.Decoder(record_type).decode


@cache
def _pydantic_parser(key: str, preferred_keys: tuple[str, ...]) -> Callable[[bytes], dict[str, bytes]]:
    """Make a parser that returns a dict which has a record's string under `key`, in UTF-8."""
    from pydantic_core import SchemaValidator, core_schema

    text = core_schema.typed_dict_field(core_schema.bytes_schema(strict=True))
    absent = core_schema.typed_dict_field(core_schema.none_schema(), required=False)
    record = core_schema.typed_dict_schema({key: text, **dict.fromkeys(preferred_keys, absent)})
    return SchemaValidator(record).validate_json


@cache
def _keys_decoder(keys: tuple[str, ...]) -> Callable[[bytes], Any]:
    """Make a parser that returns a dict with only these keys of a record."""
    record_type = TypedDict("record_type", dict.fromkeys(keys, Any), total=False)  # type: ignore[misc]
    return msgspec.json.Decoder(record_type).decode
