"""`source.keep`: the fields of a record that are stored with its documents.

They are stored as one line of JSON for each document, such as `{"id":7,"meta.url":"https://example.org"}`.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import date, time
from typing import Any

import msgspec

from tokprep.errors import TokprepError
from tokprep.inputs import Note
from tokprep.reading.origins import source_configs
from tokprep.reading.output import Output
from tokprep.storage.nesting import MAX_VALUE_DEPTH, nests_deeper_than

LONGEST_FIELD_BYTES = 16 << 10
"""The limit on one kept field, as JSON. It is low because each piece of a cut document stores its own copy."""

_TOO_LONG = "A record's field {} has over 16 KiB, and is not kept. Name a shorter one, or a part of it, in source.keep"
_TOO_DEEP = "A record's field {} is nested over {} levels deep, and is not kept. Name a part of it in source.keep"
_ABSENT = object()  # The value of a field that a record lacks, which is not the same as null.
_SCALAR_TYPES = {str, int, float, bool, type(None)}


def field_names(setting: object) -> tuple[str, ...]:
    """Return the distinct names in a value of `source.keep`, which is None, one name or a list of names."""
    if setting is None:
        return ()
    names = setting if isinstance(setting, list | tuple) else [setting]
    if not all(type(name) in (str, int) and name != "" for name in names):
        raise TokprepError(f"source.keep={setting} is not a list of fields. Write it like 'source.keep=[id,meta.url]'.")
    return tuple(dict.fromkeys(map(str, names)))


def not_carried_on(names: Sequence[str], path: str, output: Output | None) -> list[str]:
    """Warn if `names` has a field that an earlier output has not kept, or if it leaves all of its fields out."""
    available: dict[str, None] = {}
    for source in source_configs(output.manifest) if output else []:
        if isinstance(source.get("keep"), list):
            available |= dict.fromkeys(source["keep"])
    if available and not names:
        setting = f"'source.keep=[{','.join(available)}]'"
        return [f"The kept fields of {path} are left behind. To carry them on, set {setting}."]
    return [f"{path} has kept no field {name}. Check source.keep." for name in names if name not in available]


class Keep:
    """Takes the fields with the given dotted names out of each record."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        # The keys at the top of a record that a reader has to parse. "a.b" may be a key of its own, or lie within "a".
        self.top_keys = tuple(dict.fromkeys(key for name in names for key in (name, name.partition(".")[0])))

    def line(self, record: Any, notes: list[Note]) -> bytes:
        r"""Return a record's kept fields as a line of JSON.

        A field that is missing, too long or too deep is left out, and a warning is appended to `notes`.

        >>> Keep(["id", "links.url", "absent"]).line({"id": 7, "links": [{"url": "a"}, {}]}, [])
        b'{"id":7,"links.url":["a",null]}\n'
        """
        kept = {}
        for name in self.names:
            value = _value_at(record, name)
            if value is _ABSENT:
                notes.append(Note("warning", f"A record has no field {name} to keep. Check source.keep"))
            elif type(value) not in _SCALAR_TYPES and nests_deeper_than(value, MAX_VALUE_DEPTH):
                notes.append(Note("warning", _TOO_DEEP.format(name, MAX_VALUE_DEPTH)))
            else:
                kept[name] = value
        line = _encode(kept)
        if len(line) > LONGEST_FIELD_BYTES:
            too_long = [name for name, value in kept.items() if len(_encode(value)) > LONGEST_FIELD_BYTES]
            notes += [Note("warning", _TOO_LONG.format(name)) for name in too_long]
            line = _encode({name: value for name, value in kept.items() if name not in too_long})
        return line + b"\n"


def _encode(value: Any) -> bytes:
    """Return any value as JSON. A flat dict, which is the usual case, needs no conversion first."""
    if isinstance(value, dict) and _SCALAR_TYPES.issuperset(map(type, value.values())):
        with suppress(UnicodeEncodeError):
            return msgspec.json.encode(value)
    return msgspec.json.encode(_as_json(value))


def _value_at(value: Any, path: str) -> Any:
    """Return the value at a dotted path, or `_ABSENT`. Where the path meets a list, it goes on in every item."""
    if isinstance(value, dict):
        if path in value:  # A key may itself have dots.
            return value[path]
        key, _, rest = path.partition(".")
        if key not in value:
            return _ABSENT
        return None if value[key] is None else _value_at(value[key], rest)
    if not isinstance(value, list):
        return _ABSENT
    if _has_too_many_list_levels(value):
        return value  # This avoids deep recursion. `Keep.line` rejects the value as too deep.
    items = [_value_at(item, path) for item in value]
    if items and all(item is _ABSENT for item in items):
        return _ABSENT
    return [None if item is _ABSENT else item for item in items]


def _has_too_many_list_levels(items: list[Any]) -> bool:
    """Tell whether lists that lie directly within lists go deeper than a kept field may."""
    level = [items]
    for _ in range(MAX_VALUE_DEPTH):
        level = [item for inner in level for item in inner if isinstance(item, list)]
        if not level:
            return False
    return True


def _as_json(value: Any) -> Any:
    r"""Convert a value to JSON's types. Other types become strings, and invalid Unicode becomes backslash escapes.

    >>> _as_json([b"a\xff", "\ud800", date(2024, 1, 2)])
    ['a\\xff', '\\ud800', '2024-01-02']
    """
    match value:
        case str():
            return value.encode(errors="backslashreplace").decode()
        case bytes():
            return value.decode(errors="backslashreplace")
        case dict():
            return {_as_json(key): _as_json(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_as_json, value))
        case date() | time():
            return value.isoformat()
    return value if type(value) in _SCALAR_TYPES else str(value)
