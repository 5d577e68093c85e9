"""Taking the documents out of a parsed record, whatever format it came in."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from tokprep.errors import few
from tokprep.inputs import REPLACED, Damage, Note
from tokprep.sources.keep import Keep
from tokprep.sources.where import Condition, Incomparable
from tokprep.tables import Status

AUTO_KEYS = ("text", "content")
CHAT_KEYS = [("messages",), ("conversations",), ("conversation",), ("prompt", "completion"), ("instruction", "output")]
NOT_UTF8 = "the text has invalid UTF-8 or a lone surrogate; for another encoding, set e.g. source.encoding=cp1252"
JOINED = Note("joined")
_ROLES_LOST = "A conversation is read as plain text, without roles or a loss mask. To keep those, set source.chat=true"
_REPLACE = "; to put U+FFFD there, set source.on_error=replace"
_NO_BYTE = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for invalid bytes


class Unreadable(Exception):
    """One record is damaged. The message is the cause."""


class NoField(Unreadable):
    pass


class Fields:
    takes_whole_columns = False  # or else only the texts within a nested one

    def __init__(
        self, text_key: str | Sequence[str], join: str | None, where: str | None, max_bytes: int, replaces: bool = False
    ) -> None:
        self.keys = [text_key] if isinstance(text_key, str) else [*text_key]
        self.max_bytes, self.replaces = max_bytes, replaces
        self.join = None if join is None else str(join).encode()
        self.condition = Condition(str(where)) if where else None
        self.filters: list[Any] = []  # of a data set's card, as pyarrow takes them
        self.keep: Keep | None = None
        self.paths = [[] if key == "auto" else key.split(".") for key in self.keys]
        self.too_long = f"the record is over {max_bytes:,} bytes; to take it, raise source.max_document_bytes"

    @cached_property
    def plain_keys(self) -> tuple[str, ...]:
        """The keys under which a plain string, in a record that has none of the earlier keys, is all there is to do."""
        return () if self.condition or len(self.keys) > 1 else AUTO_KEYS if self.keys == ["auto"] else (*self.keys,)

    def text_columns(self, names: Collection[str]) -> list[str]:
        """Those of a table's columns that may hold the text, the best first. None, unless each key has one."""
        found = [
            _matching(AUTO_KEYS, names) if key == "auto" else _matching([key], names) or _matching(path[:1], names)
            for key, path in zip(self.keys, self.paths, strict=True)
        ]
        return [name for some in found for name in some] if all(found) else []

    def needed_columns(self, names: Collection[str]) -> list[str]:
        """Return the columns of a table that have to be read, with the best text column first."""
        if not (columns := self.text_columns(names)):
            raise Damage(self.missing(names))
        return list(dict.fromkeys(columns + self.other_columns(names)))

    def other_columns(self, names: Collection[str]) -> list[str]:
        """Return the columns of a table that are compared, filtered on or kept."""
        compared = [field.partition(".")[0] for field in self.condition.fields] if self.condition else []
        if absent := [name for name in compared if name not in names]:
            raise Damage(f"source.where needs a column named {absent[0]}, but there are only {', '.join(names)}")
        tests = [test for item in self.filters for test in ([item] if isinstance(item[0], str) else item)]
        optional = [name for name, *_ in tests] + list(self.keep.top_keys if self.keep else ())
        return compared + [name for name in optional if name in names]

    def missing(self, names: Collection[str]) -> str:
        wanted = " or ".join(AUTO_KEYS) if self.keys == ["auto"] else " and ".join(self.keys)
        found = few(name[:40] for name in names) or "no fields"
        advice = "set source.text_key to the one that holds the text"
        if "input_ids" in names:
            advice = "for ids, set source=tokens"
        elif is_conversation(names):
            advice = f"for conversations, set source.chat=true; for plain text, {advice}"
        return f"no field named {wanted} (found: {found}); {advice}"

    def documents(self, record: Any, notes: list[Note]) -> list[bytes] | Status:
        """
        >>> Fields("auto", "+", None, 99).documents({"Text": [{"text": "a"}, {"text": "b"}]}, [])
        [b'a+b']
        >>> Fields(["a", "b", "c"], "+", None, 99).documents({"c": "last", "b": "", "a": "first"}, [])
        [b'first+last']
        """
        if not self.passes(record):
            return Status.FILTERED
        if not (texts := [self.encode(text, notes) for text in self._all_texts(record, notes)]):
            return Status.NULL
        if sum(map(len, texts)) > self.max_bytes:
            raise Unreadable(self.too_long)
        if len(texts) > 1 and self.join is not None and len(self.keys) == 1:
            notes.append(JOINED)
        return texts if self.join is None else [self.join.join(texts) if any(texts) else b""]

    def passes(self, record: Any) -> bool:
        try:
            return not self.condition or self.condition(record)
        except Incomparable as error:
            raise Unreadable(str(error)) from None

    def of_row(self, row: dict[str, Any]) -> dict[str, Any]:
        """The record that a table's row stands for."""
        return row

    def used(self, record: Any) -> Iterator[Note]:
        """Where a record has its text."""
        for path in self.paths if isinstance(record, dict) else ():
            with suppress(NoField):
                yield Note("field", trail := self._trail(record, path).removeprefix("."))
                if re.match(r"(messages|conversations?)\[\]", trail):
                    yield Note("warning", _ROLES_LOST)

    def next_keys(self, names: Collection[str], path: list[str]) -> tuple[list[str], list[str]]:
        """The keys to follow, of which the first with a value counts, and what is left of the path."""
        if path and (whole := _matching([".".join(path)], names)):  # a key may itself have dots
            return whole, []
        if not (keys := _matching(path[:1] or AUTO_KEYS, names)):
            raise NoField(self.missing(names))
        return keys, path[1:]

    def _all_texts(self, record: Any, notes: list[Note]) -> list[str | bytes]:
        if isinstance(record, bytes):  # plain text has no fields, so it is taken whatever key other files need
            return [record]
        if len(self.keys) == 1 or not isinstance(record, dict):
            return list(self._texts(record, self.paths[0]))
        texts, absent = list[str | bytes](), []
        for key, path in zip(self.keys, self.paths, strict=True):
            try:
                texts += list(self._texts(record, path))
            except NoField:
                absent.append(key)
        if len(absent) == len(self.keys):
            raise NoField(self.missing(record))
        notes += [
            Note("warning", f"A record has no field {key}, which counts as empty. Check source.text_key")
            for key in absent
        ]
        return [text for text in texts if text] or texts[:1]

    def encode(self, text: str | bytes, notes: list[Note]) -> bytes:
        try:
            if isinstance(text, str):
                return text.encode()
            text.decode()
            return text
        except UnicodeError as error:
            if not self.replaces:
                # Readers pass invalid bytes on as the surrogates of Python's `surrogateescape`.
                lone = isinstance(error, UnicodeEncodeError) and _NO_BYTE.match(error.object, error.start)
                raise Unreadable(
                    (f"the text has a lone surrogate, {lone[0]!a}" if lone else NOT_UTF8) + _REPLACE
                ) from None
        notes += [REPLACED] * (REPLACED not in notes)
        data = _NO_BYTE.sub("\ufffd", text).encode(errors="surrogateescape") if isinstance(text, str) else text
        return data.decode(errors="replace").encode()

    def _texts(self, value: Any, path: list[str]) -> Iterator[str | bytes]:
        if isinstance(value, dict):
            key, path = self._step(value, path)
            yield from self._texts(value[key], path)
        elif isinstance(value, list):
            for item in value:
                yield from self._texts(item, path)
        elif isinstance(value, str | bytes) and not path:
            yield value
        elif value is not None and value == value:  # pandas writes a missing text as NaN
            raise Unreadable(f"found {value!r:.40} where the text should be; check source.text_key")

    def _step(self, record: dict[str, Any], path: list[str]) -> tuple[str, list[str]]:
        keys, path = self.next_keys(record, path)
        return next((key for key in keys if record[key] is not None), keys[0]), path

    def _trail(self, value: Any, path: list[str]) -> str:
        if isinstance(value, list) and value:
            return "[]" + self._trail(value[0], path)
        if isinstance(value, dict):
            key, path = self._step(value, path)
            return f".{key}{self._trail(value[key], path)}"
        return ""


def is_conversation(names: Collection[str]) -> bool:
    return any(all(key in names for key in keys) for keys in CHAT_KEYS)


def _matching(wanted: Collection[str], names: Collection[str]) -> list[str]:
    """The names that are wanted, exactly if there are such, or else in another letter case."""
    exact = [key for key in wanted if key in names]
    return exact or [name for key in wanted for name in names if name.strip().lower() == key.lower()]
