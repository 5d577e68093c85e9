"""Taking the documents out of a parsed record, whatever format it came in.

A reader parses a file into records, which are dicts, strings or bytes. `Fields` then applies the source's `where`,
`text_key`, `join` and `max_document_bytes` to each. Sources of conversations and of token ids have subclasses that take
something else out of a record.

`Fields.documents` defines the result. The readers' bulk paths are only faster ways to get the same.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Self

from tokprep.errors import few
from tokprep.inputs import REPLACED, Damage, Note
from tokprep.sources.keep import Keep
from tokprep.sources.where import Condition, Incomparable
from tokprep.tables import Status

AUTO_KEYS = ("text", "content")
"""The fields that `text_key=auto` tries, in this order."""

CHAT_KEYS = [("messages",), ("conversations",), ("conversation",), ("prompt", "completion"), ("instruction", "output")]
"""The sets of fields by which a record is recognised as a conversation."""

JOINED = Note("joined")
"""Marks a document that was joined from a list of texts. It serves one warning in `readers/detect.py`."""

_NOT_UTF8 = (
    "the text has invalid UTF-8 or a lone surrogate; for a stray byte, set source.on_error=replace, "
    "and if the whole file has another encoding, set e.g. source.encoding=cp1252"
)
_ROLES_LOST = "A conversation is read as plain text, without roles or a loss mask. To keep those, set source.chat=true"
_LIST_OF_MESSAGES = re.compile(r"(messages|conversations?)\[\]")
# Readers decode with `surrogateescape`, so U+DC80 to U+DCFF stand for invalid bytes. These are all other surrogates.
_LONE_SURROGATE = re.compile("[\ud800-\udc7f\udd00-\udfff]")


class Unreadable(Exception):
    """One record is damaged, and those after it can still be read. The message is the cause."""


class NoField(Unreadable):
    """A record lacks the field that should hold its text."""


class Fields:
    """Says which fields of a record are needed, and turns a record into documents.

    Args:
        text_key: The field that holds the text, as a dotted path or "auto"; or several such fields.
        join: What goes between the texts of one record. With None, each text is a document.
        where: A condition that a record has to pass.
        max_bytes: The limit on the size of a record.
        replaces: Whether invalid Unicode becomes U+FFFD. Otherwise it makes the record damaged.
    """

    takes_whole_columns = False
    """Whether all of a nested Parquet column is needed, and not only the texts within it."""

    _make_again: Callable[[], Self]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        fields = super().__new__(cls)
        fields._make_again = partial(cls, *arguments, **keywords)
        return fields

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the constructor's arguments, as a compiled condition or a subclass's cache cannot be pickled.

        An unparsed batch takes its fields along to another process.
        """
        return self._make_again, (), {"filters": self.filters, "keep": self.keep}

    def __init__(
        self, text_key: str | Sequence[str], join: str | None, where: str | None, max_bytes: int, replaces: bool = False
    ) -> None:
        self.keys = [text_key] if isinstance(text_key, str) else list(text_key)
        self.paths = [[] if key == "auto" else key.split(".") for key in self.keys]
        self.join = None if join is None else str(join).encode()
        self.condition = Condition(str(where)) if where else None
        self.max_bytes = max_bytes
        self.too_long = f"the record is over {max_bytes:,} bytes; to take it, raise source.max_document_bytes"
        self.replaces = replaces
        self.filters: list[Any] = []  # The row filters in a Hub data set's card, in pyarrow's notation.
        self.keep: Keep | None = None

    def with_filters(self, filters: list[Any]) -> Self:
        """Return the fields for a file to which a Hub data set's card applies these row filters."""
        fields = copy.copy(self)
        fields.filters = filters
        return fields

    @cached_property
    def plain_keys(self) -> tuple[str, ...]:
        """The keys that a reader may try in bulk, in order. It is empty if each record needs `documents`.

        If a record has a string under one of these keys and no value under an earlier one, that string is its document.
        """
        if self.condition or len(self.keys) > 1:
            return ()
        return AUTO_KEYS if self.keys == ["auto"] else tuple(self.keys)

    # The columns of a table

    def text_columns(self, names: Collection[str]) -> list[str]:
        """Return the columns that may hold the text, best first. The list is empty if any text key has no column."""
        columns = []
        for key, path in zip(self.keys, self.paths, strict=True):
            if key == "auto":
                matches = matching_names(AUTO_KEYS, names)
            else:
                matches = matching_names([key], names) or matching_names(path[:1], names)
            if not matches:
                return []
            columns += matches
        return columns

    def other_columns(self, names: Collection[str]) -> list[str]:
        """Return the columns that are compared, filtered on or kept."""
        compared = [field.partition(".")[0] for field in self.condition.fields] if self.condition else []
        for name in compared:
            if name not in names:
                raise Damage(f"source.where needs a column named {name}, but there are only {', '.join(names)}")
        optional = _filtered_columns(self.filters)
        if self.keep:
            optional += self.keep.top_keys
        return compared + [name for name in optional if name in names]

    def needed_columns(self, names: Collection[str]) -> list[str]:
        """Return the columns that have to be read, with the best text column first."""
        text_columns = self.text_columns(names)
        if not text_columns:
            raise Damage(self.missing(names))
        return list(dict.fromkeys(text_columns + self.other_columns(names)))

    def notes_on_columns(self, names: Collection[str]) -> list[Note]:
        """Return what there is to say about the columns that are not read, and so never reach `documents`."""
        return []

    def of_row(self, row: dict[str, Any]) -> dict[str, Any]:
        """Turn a row of an Arrow table into a record. A subclass may undo here what Arrow did to the values."""
        return row

    # One record

    def documents(self, record: Any, notes: list[Note]) -> list[bytes] | Status:
        """Return a record's documents as valid UTF-8, or the status that says why it has none.

        Warnings are appended to `notes`. A damaged record raises `Unreadable`.

        >>> Fields("auto", "+", None, 99).documents({"Text": [{"text": "a"}, {"text": "b"}]}, [])
        [b'a+b']
        >>> Fields(["a", "b", "c"], "+", None, 99).documents({"c": "last", "b": "", "a": "first"}, [])
        [b'first+last']
        """
        if not self.passes(record):
            return Status.FILTERED
        texts = [self.encode(text, notes) for text in self._texts_of(record, notes)]
        if not texts:
            return Status.NULL
        if sum(map(len, texts)) > self.max_bytes:
            raise Unreadable(self.too_long)
        if self.join is None:
            return texts
        if len(texts) > 1 and len(self.keys) == 1:
            notes.append(JOINED)
        return [self.join.join(texts) if any(texts) else b""]

    def passes(self, record: Any) -> bool:
        """Tell whether a record passes `source.where`."""
        try:
            return not self.condition or self.condition(record)
        except Incomparable as error:
            raise Unreadable(str(error)) from None

    def encode(self, text: str | bytes, notes: list[Note]) -> bytes:
        """Return a text as valid UTF-8. Invalid Unicode raises `Unreadable`, or is replaced and noted."""
        try:
            if isinstance(text, str):
                return text.encode()
            text.decode()  # This only checks the bytes.
            return text
        except UnicodeError as error:
            if not self.replaces:
                cause = _describe_unicode_error(error)
                raise Unreadable(f"{cause}; to put U+FFFD there, set source.on_error=replace") from None
        if REPLACED not in notes:
            notes.append(REPLACED)
        if isinstance(text, str):
            text = _LONE_SURROGATE.sub("\ufffd", text).encode(errors="surrogateescape")
        return text.decode(errors="replace").encode()

    def used(self, record: Any) -> Iterator[Note]:
        """Yield notes that name the fields from which a record's text was taken, for the job's summary."""
        if not isinstance(record, dict):
            return
        for path in self.paths:
            try:
                location = self._location_of_text(record, path).removeprefix(".")
            except NoField:
                continue
            yield Note("field", location)
            if _LIST_OF_MESSAGES.match(location):
                yield Note("warning", _ROLES_LOST)

    def missing(self, names: Collection[str]) -> str:
        """Return the error message for a record or table that has the fields `names`, but not the text's field."""
        wanted = " or ".join(AUTO_KEYS) if self.keys == ["auto"] else " and ".join(self.keys)
        present = few(name[:40] for name in names) or "no fields"
        advice = "set source.text_key to the one that holds the text"
        if "input_ids" in names:
            advice = "for ids, set source=tokens"
        elif is_conversation(names):
            advice = f"for conversations, set source.chat=true; for plain text, {advice}"
        return f"no field named {wanted} (found: {present}); {advice}"

    def next_keys(self, names: Collection[str], path: list[str]) -> tuple[list[str], list[str]]:
        """Take one step along a path, in an object that has the fields `names`.

        Return the keys to try, of which the first with a value counts, and the rest of the path. Once a path is used
        up, the keys of `text_key=auto` are tried.

        >>> fields = Fields("auto", None, None, 99)
        >>> fields.next_keys(["meta"], ["meta", "body"]), fields.next_keys(["content", "text"], [])
        ((['meta'], ['body']), (['text', 'content'], []))
        """
        if path:
            dotted_keys = matching_names([".".join(path)], names)  # A key may itself have dots.
            if dotted_keys:
                return dotted_keys, []
        keys = matching_names(path[:1] or AUTO_KEYS, names)
        if not keys:
            raise NoField(self.missing(names))
        return keys, path[1:]

    def _texts_of(self, record: Any, notes: list[Note]) -> list[str | bytes]:
        """Return the texts under all text keys, in order."""
        if isinstance(record, bytes):  # Plain text has no fields. The text key may be meant for other files.
            return [record]
        if len(self.keys) == 1 or not isinstance(record, dict):
            return list(self._texts_under(record, self.paths[0]))

        texts: list[str | bytes] = []
        absent_keys = []
        for key, path in zip(self.keys, self.paths, strict=True):
            try:
                texts += list(self._texts_under(record, path))  # A key gives all of its texts, or none.
            except NoField:
                absent_keys.append(key)
        if len(absent_keys) == len(self.keys):
            raise NoField(self.missing(record))
        for key in absent_keys:
            notes.append(Note("warning", f"A record has no field {key}, which counts as empty. Check source.text_key"))
        nonempty_texts = [text for text in texts if text]
        return nonempty_texts or texts[:1]  # A record with only empty texts counts as empty, and not as null.

    def _texts_under(self, value: Any, path: list[str]) -> Iterator[str | bytes]:
        """Yield the texts at the end of a path. Where it meets a list, the path goes on in every item."""
        if isinstance(value, dict):
            key, rest = self._step(value, path)
            yield from self._texts_under(value[key], rest)
        elif isinstance(value, list):
            for item in value:
                yield from self._texts_under(item, path)
        elif isinstance(value, str | bytes) and not path:
            yield value
        elif not _is_null(value):
            raise Unreadable(f"found {value!r:.40} where the text should be; check source.text_key")

    def _step(self, record: dict[str, Any], path: list[str]) -> tuple[str, list[str]]:
        """Return the key to follow in a record, and the rest of the path."""
        keys, rest = self.next_keys(record, path)
        for key in keys:
            if record[key] is not None:
                return key, rest
        return keys[0], rest

    def _location_of_text(self, value: Any, path: list[str]) -> str:
        """Return the full path of the first text that `path` leads to, as in ".messages[].content"."""
        if isinstance(value, list) and value:
            return "[]" + self._location_of_text(value[0], path)
        if isinstance(value, dict):
            key, rest = self._step(value, path)
            return f".{key}{self._location_of_text(value[key], rest)}"
        return ""


def is_conversation(names: Collection[str]) -> bool:
    """Tell whether a record with these fields looks like a conversation."""
    return any(all(matching_names([key], names) for key in keys) for keys in CHAT_KEYS)


def matching_names(wanted: Collection[str], names: Collection[str]) -> list[str]:
    """Return the wanted names that exist. If none does, match again without regard to case and outer spaces."""
    exact = [key for key in wanted if key in names]
    return exact or [name for key in wanted for name in names if str(name).strip().lower() == key.lower()]


def _filtered_columns(filters: list[Any]) -> list[str]:
    """Return the columns in pyarrow filters. Each item is a test `(column, operator, value)`, or a list of tests."""
    columns = []
    for item in filters:
        is_single_test = isinstance(item[0], str)
        tests = [item] if is_single_test else item
        columns += [column for column, *_ in tests]
    return columns


def _is_null(value: Any) -> bool:
    """Tell whether a value is None or NaN. pandas writes a missing text as NaN, the one value unequal to itself."""
    return value is None or value != value


def _describe_unicode_error(error: UnicodeError) -> str:
    if isinstance(error, UnicodeEncodeError):
        surrogate = _LONE_SURROGATE.match(error.object, error.start)
        if surrogate:
            return f"the text has a lone surrogate, {surrogate[0]!a}"
    return _NOT_UTF8
