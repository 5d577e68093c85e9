"""Lets the readers of files yield conversations, for `source.chat=true`.

This decides which field of a record holds which *part* of its conversation, such as the messages or the tools, and
`chat/records.py` reads those. Every other field is named as unused. If one suggests that the record means something
else than what is read, there is a warning or an error with the setting to type.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

from tokprep.chat.records import (
    LOOKS_LIKE_A_LOSS_FLAG,
    TRAIN_ON_ALL,
    Conversation,
    UndecodedText,
    Unusable,
    map_strings,
    read_conversation,
)
from tokprep.errors import TokprepError, few
from tokprep.inputs import UNUSED, Note
from tokprep.sources.fields import CHAT_KEYS, Fields, NoField, Unreadable, matching_names
from tokprep.tables import Status

FieldPath = tuple[str, ...]
"""The keys that lead to a value within a record."""

_NAMEABLE_PARTS = ("messages", "system", "prompt", "input", "completion", "tools")
_MAIN_PARTS = ("messages", "prompt", "completion")
_OPTIONAL_PARTS = ("system", "tools", "functions", "documents", "chat_template_kwargs")

# The names of unused fields that may matter. They are matched whole, and in lower case.
_PREFERRED = re.compile(r"chosen(_\w+)?|\w+_chosen")
_REJECTED = re.compile(r"rejected(_\w+)?|\w+_rejected")
_PROMPT = re.compile(r"messages|conversations?|prompt|instruction|question|query|input")
_PART_OF_FIELD = {
    "input": re.compile(r"input|context"),
    "system": re.compile(r"system_?(prompt|message|instruction)"),
    "completion": re.compile(r"completion|response|output|answer"),
}


def clean_chat_fields(chat_fields: object, text_key: object) -> dict[str, str] | None:
    """Check the setting `source.chat_fields`, and return it as a plain dict, or None if it names nothing."""
    if chat_fields is None:
        return None
    if not isinstance(chat_fields, Mapping) or not set(chat_fields) <= set(_NAMEABLE_PARTS):
        raise TokprepError(
            f"source.chat_fields says where a record has {', '.join(_NAMEABLE_PARTS)}, and nothing else. "
            "Write it like 'source.chat_fields={prompt:question,completion:answer}'."
        )
    named = {part: str(chat_fields[part]) for part in _NAMEABLE_PARTS if chat_fields.get(part) is not None}
    if text_key != "auto" and not named.keys().isdisjoint(_MAIN_PARTS):
        raise TokprepError("source.text_key and source.chat_fields both say where the messages are. Drop text_key.")
    if "messages" in named and not named.keys().isdisjoint(("prompt", "input")):
        raise TokprepError("source.chat_fields takes either messages, or a prompt and its input. Drop one.")
    return named or None


class ConversationFields(Fields):
    """Takes a `Conversation` out of each record, where `Fields` takes a text."""

    plain_keys = ()
    takes_whole_columns = True

    def __init__(
        self, *settings: Any, train_on: str, chat_fields: Mapping[str, str] | None, closes_last_reply: bool
    ) -> None:
        super().__init__(*settings)
        self._train_on = train_on
        self._closes_last_reply = closes_last_reply
        self._chat_fields = dict(chat_fields or {})
        self._named = dict(self._chat_fields)  # The field of each part that a setting names.
        if self.keys != ["auto"]:
            parts = ["messages"] if len(self.keys) == 1 else ["prompt", "completion"]
            self._named |= dict(zip(parts, self.keys, strict=True))
        if "messages" in self._named and "completion" in self._named:
            self._named["prompt"] = self._named.pop("messages")
        self._is_auto = self._named.keys().isdisjoint(_MAIN_PARTS)
        self._shapes = self._possible_shapes()
        self._shapes_among = lru_cache(64)(self._find_shapes)

    def _possible_shapes(self) -> list[dict[str, str]]:
        """Return the ways in which a record may hold its messages, best first. Each maps parts to fields."""
        shapes = [
            dict(zip(("messages",) if len(keys) == 1 else _MAIN_PARTS[1:], keys, strict=True)) for keys in CHAT_KEYS
        ]
        named = {part: field for part, field in self._named.items() if part in _MAIN_PARTS}
        if "completion" in named:  # What comes before it may also be a list of messages.
            shapes += [{"prompt": shape["messages"], "completion": ""} for shape in shapes if "messages" in shape]
        if named or "input" in self._named:
            shapes = [shape | named for shape in shapes if ("messages" in shape) == ("messages" in named)]
        return list({tuple(shape.items()): shape for shape in shapes}.values())

    # The columns of a table

    def text_columns(self, names: Collection[str]) -> list[str]:
        """Return the columns of all of a table's shapes, as each row may fill another, and those that may matter."""
        shapes = self._shapes_among(tuple(names))
        preferences = [
            name for name in names if _PREFERRED.fullmatch(name.lower()) or _REJECTED.fullmatch(name.lower())
        ]
        if not (shapes or (preferences and self._is_auto)):
            return []
        columns = [path[0] for shape in shapes for path in shape.values()] + preferences
        columns += [name for name in names if _may_matter(name.lower())]
        return list(dict.fromkeys(columns))

    def notes_on_columns(self, names: Collection[str]) -> list[Note]:
        needed = self.needed_columns(names)
        return [Note(UNUSED, name[:40]) for name in names if name not in needed]

    def missing(self, names: Collection[str]) -> str:
        expected = "; ".join(" and ".join(shape.values()) for shape in self._shapes)
        present = few(str(name)[:40] for name in names) or "no fields"
        return (
            f"no conversation, which would be under: {expected} (found: {present}); set source.text_key to the field "
            "that holds the messages, or to those of a prompt and its completion; or set source.chat=false"
        )

    def of_row(self, row: dict[str, Any]) -> dict[str, Any]:
        """Remove the nulls within a row's values. A table gives each object the keys of all the others, set to null."""
        return {name: _without_nulls(value) for name, value in row.items()}

    # One record

    def used(self, record: Any) -> Iterator[Note]:
        paths = self._paths_in(record) or {}
        return (Note("field", ".".join(path)) for path in paths.values())

    def documents(self, record: Any, notes: list[Note]) -> list[bytes] | Status:
        if record is None:
            return Status.NULL
        paths = self._paths_in(record) if isinstance(record, dict) else None
        if paths is None:
            raise self._no_conversation(record if isinstance(record, dict) else {})
        if not self.passes(record):
            return Status.FILTERED
        parts = {part: _value_at(record, path) for part, path in paths.items()}
        is_all_used = len(record) == len(paths) and max(map(len, paths.values())) == 1
        unused = {} if is_all_used else self._unused_fields(record, paths.values())
        if unused and self._is_auto:
            _refuse_preference_pair(record, unused)
        if any(parts.get(part, "") is None for part in _MAIN_PARTS):
            return Status.NULL

        conversation = self._read(parts, notes)
        for field, value in unused.items():
            notes.append(Note(UNUSED, field[:40]))
            if warning := self._warning_about(field, value, paths, conversation):
                notes.append(Note("warning", warning))
        for part, field in self._chat_fields.items():
            if part not in paths and part not in _MAIN_PARTS:
                notes.append(Note("warning", f"A record has no field {field}. Check source.chat_fields"))
        if len(conversation) > self.max_bytes:
            raise Unreadable(self.too_long)
        conversation.closes_last_reply = self._closes_last_reply
        return [conversation]

    def _read(self, parts: dict[str, Any], notes: list[Note]) -> Conversation:
        warnings: list[str] = []
        last_reply_only = self._train_on == "last"
        try:
            try:
                conversation = read_conversation(parts, warnings, last_reply_only=last_reply_only)
            except (UnicodeEncodeError, UndecodedText):
                # Some text is invalid. `encode` refuses it or replaces the bad bytes, as `source.on_error` says.
                repaired = map_strings(parts, lambda text: self.encode(text, notes).decode())
                conversation = read_conversation(repaired, warnings, last_reply_only=last_reply_only)
        except Unusable as error:
            raise Unreadable(str(error)) from None
        if self._train_on == "all":
            warnings = [warning for warning in warnings if not warning.endswith(TRAIN_ON_ALL)]
        notes += [Note("warning", warning) for warning in dict.fromkeys(warnings)]
        return conversation

    def _paths_in(self, record: dict[str, Any]) -> dict[str, FieldPath] | None:
        """Return where a record has each part of its conversation, or None if it has no conversation."""
        shapes = self._shapes_among(tuple(record))
        if not shapes:
            return None
        paths = shapes[0]
        if len(shapes) > 1:  # A row of a table has the columns of every shape, and has filled one.
            filled = (
                shape for shape in shapes if record[(shape.get("completion") or shape["messages"])[0]] is not None
            )
            paths = next(filled, paths)
        if all(len(path) == 1 for path in paths.values()):
            return paths

        nested = {part: _resolve(record, path) for part, path in paths.items()}
        if any(nested[part] is None for part in _MAIN_PARTS if part in nested):
            return None
        # The tools and the like may lie beside the messages, as in a logged request.
        parent = (nested.get("messages") or nested["prompt"] or ())[:-1]
        beside = {part: _resolve(record, (*parent, part)) for part in _OPTIONAL_PARTS if part not in nested}
        return {part: path for part, path in (nested | beside).items() if path}

    def _find_shapes(self, names: tuple[str, ...]) -> list[dict[str, FieldPath]]:
        """Return each shape that these top-level fields may hold, with its optional parts."""
        shapes = []
        for shape in self._shapes:
            optional = list(_OPTIONAL_PARTS)
            if "prompt" in shape:
                optional += ["history", "input"] if shape["prompt"].lower() == "instruction" else ["history"]
            named = shape | {part: field for part, field in self._named.items() if part not in _MAIN_PARTS}
            others = {part: part for part in optional if part not in named and part not in named.values()}
            paths = {part: _path_of(field, names) for part, field in (named | others).items()}
            if all(paths[part] for part in shape):
                shapes.append({part: path for part, path in paths.items() if path})
        return shapes

    def _unused_fields(self, record: dict[str, Any], paths: Collection[FieldPath]) -> dict[str, Any]:
        """Return the fields that have a value, and that neither the conversation, `where` nor `keep` uses."""
        other_fields = [*(self.condition.fields if self.condition else ()), *(self.keep.names if self.keep else ())]
        used = {*paths, *(tuple(field.split(".")) for field in other_fields)}
        return {".".join(path): value for path, value in _fields_outside(record, used, ())}

    def _warning_about(
        self, field: str, value: Any, paths: dict[str, FieldPath], conversation: Conversation
    ) -> str | None:
        """Return a warning if an unused field may be meant to change what is trained."""
        name = field.rpartition(".")[2].lower()
        if name == "label" or LOOKS_LIKE_A_LOSS_FLAG.search(name):
            return _warning_about_flag(field, value)

        part = next((part for part, pattern in _PART_OF_FIELD.items() if pattern.fullmatch(name)), None)
        if not part or part in paths:
            return None
        roles = [message["role"] for message in conversation.messages]
        could_take = {
            "input": "prompt" in paths and isinstance(value, str),
            "system": "system" not in roles,
            "completion": roles[-1:] != ["assistant"],
        }
        if not could_take[part]:
            return None
        pairs = ",".join(f"{key}:{path}" for key, path in (self._chat_fields | {part: field}).items())
        setting = f"source.chat_fields={{{pairs}}}"
        if part == "completion" and self.keys != ["auto"]:
            setting = f"source.text_key=[{self.keys[0]},{field}]"
        return f"The field {field} is not used. To read it as the {part}, set '{setting}'"

    def _no_conversation(self, record: dict[str, Any]) -> Unreadable:
        """Make the error for a record without a conversation, with the best advice that its fields allow."""
        if self._is_auto:
            _refuse_preference_pair(record, record)
        for name, value in record.items():
            inner = matching_names([keys[0] for keys in CHAT_KEYS[:3]], value) if isinstance(value, dict) else []
            if inner:
                return Unreadable(f"its messages are not at the top; set source.text_key={name}.{inner[0]}")
        return NoField(self.missing(record))


def _may_matter(name: str) -> bool:
    """Tell whether a field of this name, if it is unused, may call for a warning or for advice."""
    patterns = (_PROMPT, *_PART_OF_FIELD.values())
    return name == "label" or bool(LOOKS_LIKE_A_LOSS_FLAG.search(name)) or any(p.fullmatch(name) for p in patterns)


def _warning_about_flag(field: str, value: Any) -> str | None:
    """Return a warning if a field's value looks like a verdict on its record. A CSV file has that as text."""
    if isinstance(value, bool) or (isinstance(value, str) and value.lower() in ("true", "false")):
        condition = f"source.where={field}==true"
    elif value in (0, 1, "0", "1"):
        condition = f"source.where={field}==1"
    else:
        return None
    return f"The field {field} is not used, so every record is trained. To filter by it, set {condition}"


def _refuse_preference_pair(record: dict[str, Any], unused: Mapping[str, Any]) -> None:
    """Raise `Unreadable` if a preferred and a rejected answer are among a record's unused fields."""
    chosen, rejected = (
        min((name for name in unused if pattern.fullmatch(name.lower())), key=len, default=None)
        for pattern in (_PREFERRED, _REJECTED)
    )
    if not (chosen and rejected):
        return
    answer = unused[chosen]
    holds_the_prompt = isinstance(answer, list) and len(answer) > 1
    prompts = [name for name, value in record.items() if _PROMPT.fullmatch(name.lower()) and value]
    prompts.sort(key=lambda name: name.lower() == "input")
    setting = f"'source.text_key=[{prompts[0]},{chosen}]'" if prompts else f"source.text_key={chosen}"
    raise Unreadable(
        f"it is a preference pair, with {chosen} and {rejected}, and tokprep writes no pairs; "
        f"to train on the preferred answer, set {f'source.text_key={chosen}' if holds_the_prompt else setting}"
    )


def _path_of(field: str, names: Collection[str]) -> FieldPath:
    """Split a dotted field, with its first key as the record writes it. Return () if the record lacks that key."""
    first, *rest = field.split(".")
    if whole := matching_names([field], names):  # A key may itself have dots.
        return (whole[0],)
    starts = matching_names([first], names)
    return (starts[0], *rest) if starts else ()


def _resolve(record: Any, path: FieldPath) -> FieldPath | None:
    """Return a path with each key as the record writes it, or None if the record has nothing there."""
    resolved = []
    for key in path:
        keys = matching_names([key], record) if isinstance(record, dict) else []
        if not keys:
            return None
        resolved.append(keys[0])
        record = record[keys[0]]
    return tuple(resolved)


def _value_at(record: Any, path: FieldPath) -> Any:
    for key in path:
        record = record[key]
    return record


def _fields_outside(value: dict[str, Any], used: set[FieldPath], parent: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    """Yield each field that has a value, and lies on no used path.

    >>> list(_fields_outside({"id": 7, "note": "", "body": {"model": "m", "messages": []}}, {("body", "messages")}, ()))
    [(('id',), 7), (('body', 'model'), 'm')]
    """
    for key, item in value.items():
        path = (*parent, str(key))
        if path in used or item is None or (isinstance(item, str | list | dict) and not item):
            continue
        if isinstance(item, dict) and any(other[: len(path)] == path for other in used):
            yield from _fields_outside(item, used, path)
        else:
            yield path, item


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
