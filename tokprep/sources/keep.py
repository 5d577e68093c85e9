"""`source.keep`: the fields of a record that are stored with its documents, as a line of JSON."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import date, time
from typing import Any

import msgspec

from tokprep.errors import TokprepError
from tokprep.inputs import Note
from tokprep.reading.output import Output, source_configs
from tokprep.storage.nesting import MAX_VALUE_DEPTH, nests_deeper_than

LONGEST_FIELD_BYTES = 16 << 10  # as JSON. Every segment of a document has a copy

_TOO_LONG = "A record's field {} has over 16 KiB, and is not kept. Name a shorter one, or a part of it, in source.keep"
_TOO_DEEP = "A record's field {} is nested over {} levels deep, and is not kept. Name a part of it in source.keep"
_ABSENT = object()
_SIMPLE = {str, int, float, bool, type(None)}


def field_names(setting: object) -> tuple[str, ...]:
    names = setting if isinstance(setting, list | tuple) else [] if setting is None else [setting]
    if not all(type(name) in (str, int) and name != "" for name in names):
        raise TokprepError(f"source.keep={setting} is no list of fields. Write it like 'source.keep=[id,meta.url]'.")
    return tuple(dict.fromkeys(map(str, names)))


def not_carried_on(names: Sequence[str], path: str, folder: Output | None) -> list[str]:
    """Warnings for `source=tokens`, which can only carry on what an output has kept."""
    sources = source_configs(folder.manifest) if folder else []
    kept = dict.fromkeys(name for one in sources if isinstance(one.get("keep"), list) for name in one["keep"])
    if kept and not names:
        return [f"The kept fields of {path} are left behind. To carry them on, set 'source.keep=[{','.join(kept)}]'."]
    return [f"{path} has kept no field {name}. Check source.keep." for name in names if name not in kept]


class Keep:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.top_keys = tuple(dict.fromkeys(key for name in names for key in (name, name.partition(".")[0])))

    def line(self, record: Any, notes: list[Note]) -> bytes:
        r"""A field that the record lacks, or that is too long or too deep, is left out, with a warning.

        >>> Keep(["id", "links.url", "absent"]).line({"id": 7, "links": [{"url": "a"}, {}]}, [])
        b'{"id":7,"links.url":["a",null]}\n'
        """
        kept = {}
        for name in self.names:
            if (value := _find(record, name)) is _ABSENT:
                notes.append(Note("warning", f"A record has no field {name} to keep. Check source.keep"))
            elif type(value) not in _SIMPLE and nests_deeper_than(value, MAX_VALUE_DEPTH):
                notes.append(Note("warning", _TOO_DEEP.format(name, MAX_VALUE_DEPTH)))
            else:
                kept[name] = value
        if len(line := _encode(kept)) > LONGEST_FIELD_BYTES:
            too_long = [name for name, value in kept.items() if len(_encode(value)) > LONGEST_FIELD_BYTES]
            notes += [Note("warning", _TOO_LONG.format(name)) for name in too_long]
            line = _encode({name: value for name, value in kept.items() if name not in too_long})
        return line + b"\n"


def _encode(value: Any) -> bytes:
    if isinstance(value, dict) and _SIMPLE.issuperset(map(type, value.values())):
        with suppress(UnicodeEncodeError):
            return msgspec.json.encode(value)
    return msgspec.json.encode(_as_json(value))


def _find(value: Any, path: str) -> Any:
    if isinstance(value, dict):
        if path in value:  # a key may itself have dots
            return value[path]
        key, _, rest = path.partition(".")
        return _ABSENT if key not in value else None if value[key] is None else _find(value[key], rest)
    if isinstance(value, list):
        if _has_too_many_list_levels(value):
            return value  # The caller rejects it.
        found = [_find(item, path) for item in value]
        if not found or any(item is not _ABSENT for item in found):
            return [None if item is _ABSENT else item for item in found]
    return _ABSENT


def _has_too_many_list_levels(items: list[Any]) -> bool:
    """Tell whether lists that lie directly within lists go deeper than a kept field may."""
    level = [items]
    for _ in range(MAX_VALUE_DEPTH):
        level = [item for inner in level for item in inner if isinstance(item, list)]
        if not level:
            return False
    return True


def _as_json(value: Any) -> Any:
    r"""What JSON has no type for becomes a string, and what is not Unicode is spelled out.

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
    return value if type(value) in _SIMPLE else str(value)
