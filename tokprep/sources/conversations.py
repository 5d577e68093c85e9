"""Lets the readers of files yield conversations, for `source.chat=true`.

This chooses the fields that hold a record's conversation, and `chat/records.py` reads them.
"""

from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

from tokprep.chat.records import OPTIONAL_FIELDS, Conversation, UndecodedText, Unusable, map_strings, read_conversation
from tokprep.errors import few
from tokprep.inputs import Note
from tokprep.sources.fields import CHAT_KEYS, Fields, NoField, Unreadable
from tokprep.tables import Status


class ConversationFields(Fields):
    """Takes a `Conversation` out of each record, where `Fields` takes a text."""

    plain_keys = ()
    takes_whole_columns = True

    def __init__(self, *settings: Any, train_on: str) -> None:
        super().__init__(*settings)
        self.train_on = train_on

    def text_columns(self, names: Collection[str]) -> list[str]:
        fields = self._message_fields(names)
        if not fields:
            return []
        return [*fields, *(name for name in OPTIONAL_FIELDS if name in names)]

    def missing(self, names: Collection[str]) -> str:
        expected = self.keys[0] if self.keys != ["auto"] else "; ".join(" and ".join(keys) for keys in CHAT_KEYS)
        present = few(name[:40] for name in names) or "no fields"
        return (
            f"no conversation, which would be under: {expected} (found: {present}); "
            "set source.text_key to the field that holds the messages, or source.chat=false"
        )

    def of_row(self, row: dict[str, Any]) -> dict[str, Any]:
        """Remove the nulls within a row's values. A table gives each object the keys of all the others, set to null."""
        return {name: _without_nulls(value) for name, value in row.items()}

    def used(self, record: Any) -> Iterator[Note]:
        return (Note("field", name) for name in self._message_fields(record))

    def documents(self, record: Any, notes: list[Note]) -> list[bytes] | Status:
        if record is None:
            return Status.NULL
        names = record if isinstance(record, dict) else ()
        fields = self._message_fields(names)
        if not fields:
            raise NoField(self.missing(names))
        if not self.passes(record):
            return Status.FILTERED
        if None in map(record.get, fields):
            return Status.NULL
        try:
            conversation = self._read(record, fields, notes)
        except Unusable as error:
            raise Unreadable(str(error)) from None
        if len(conversation) > self.max_bytes:
            raise Unreadable(self.too_long)
        return [conversation]

    def _read(self, record: dict[str, Any], fields: tuple[str, ...], notes: list[Note]) -> Conversation:
        last_reply_only = self.train_on == "last"
        try:
            return read_conversation(record, fields, last_reply_only=last_reply_only)
        except (UnicodeEncodeError, UndecodedText):
            # Some text is invalid. `encode` refuses it or replaces the bad bytes, as `source.on_error` says.
            needed = {name: record[name] for name in self.text_columns(record)}
            repaired = map_strings(needed, lambda text: self.encode(text, notes).decode())
            return read_conversation(repaired, fields, last_reply_only=last_reply_only)

    def _message_fields(self, record_or_names: Collection[str]) -> tuple[str, ...]:
        """Return the fields that hold the conversation, in a record or among a table's columns.

        A table may have the columns of several shapes. All of those are read, and each row has filled one shape.
        """
        text_key = None if self.keys == ["auto"] else tuple(self.keys)
        shapes = _shapes_among(tuple(record_or_names), text_key)
        if len(shapes) <= 1 or not isinstance(record_or_names, dict):
            return sum(shapes, ())
        return next((shape for shape in shapes if record_or_names[shape[-1]] is not None), shapes[0])


@lru_cache(64)
def _shapes_among(names: tuple[str, ...], text_key: tuple[str, ...] | None) -> list[tuple[str, ...]]:
    """Return the shapes, such as `("prompt", "completion")`, whose fields are all among `names`."""
    candidates = [text_key] if text_key else CHAT_KEYS
    return [shape for shape in candidates if all(field in names for field in shape)]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
