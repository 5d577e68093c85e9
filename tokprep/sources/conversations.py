"""`source.chat`: taking a conversation out of a record, in any of the shapes in which people keep those."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tokprep.chat.records import REASONING_KEYS, Conversation, Message, Unusable, with_strings
from tokprep.errors import few
from tokprep.inputs import Note
from tokprep.sources.fields import CHAT_KEYS, Fields, NoField, Unreadable
from tokprep.tables import Status

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    **dict.fromkeys(("gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
    "human": "user",
}
_BESIDE = ("system", "input", "history", "tools", "documents", "chat_template_kwargs")
_FLAGS = ("weight", "training")  # of a message, as OpenAI and axolotl have them


class ConversationFields(Fields):
    plain_keys = ()
    takes_whole_columns = True

    def __init__(self, *settings: Any, train_on: str) -> None:
        super().__init__(*settings)
        self.train_on = train_on

    def text_columns(self, names: Collection[str]) -> list[str]:
        shape = self._shape(names)
        return [*shape, *(name for name in _BESIDE if name in names)] if shape else []

    def missing(self, names: Collection[str]) -> str:
        wanted = self.keys[0] if self.keys != ["auto"] else "; ".join(" and ".join(keys) for keys in CHAT_KEYS)
        found = few(name[:40] for name in names) or "no fields"
        return (
            f"no conversation, which would be under: {wanted} (found: {found}); "
            "set source.text_key to the field that holds the messages, or source.chat=false"
        )

    def of_row(self, row: dict[str, Any]) -> dict[str, Any]:
        """A table gives each object the keys of all others, with null."""
        return {name: _without_nulls(value) for name, value in row.items()}

    def used(self, record: Any) -> Iterator[Note]:
        return (Note("field", name) for name in self._shape(record))

    def documents(self, record: Any, notes: list[Note]) -> list[bytes] | Status:
        if record is None:
            return Status.NULL
        if not (shape := self._shape(names := record if isinstance(record, dict) else ())):
            raise NoField(self.missing(names))
        if not self.passes(record):
            return Status.FILTERED
        if None in map(record.get, shape):
            return Status.NULL
        try:
            conversation = self._conversation(record, shape)
        except (UnicodeEncodeError, _Undecoded):
            own = {name: record[name] for name in self.text_columns(record)}
            conversation = self._conversation(with_strings(own, lambda text: self.encode(text, notes).decode()), shape)
        if len(conversation) > self.max_bytes:
            raise Unreadable(self.too_long)
        return [conversation]

    def _shape(self, names: Collection[str]) -> tuple[str, ...]:
        """The fields that hold the conversation. In a table of several shapes, those that the row has filled."""
        shapes = _shapes_among(tuple(names), None if self.keys == ["auto"] else (*self.keys,))
        if len(shapes) == 1 or not isinstance(names, dict):
            return sum(shapes, ())
        return next((keys for keys in shapes if names[keys[-1]] is not None), shapes[0] if shapes else ())

    def _conversation(self, record: dict[str, Any], shape: tuple[str, ...]) -> Conversation:
        given, trained_from = _turns(record, shape)
        messages = [_message(turn, number) for number, turn in enumerate(given, 1)]
        wanted = [
            message["role"] == "assistant" and number >= trained_from and _is_trained(turn)
            for number, (message, turn) in enumerate(zip(messages, given, strict=True))
        ]
        if (system := record.get("system")) and messages and messages[0]["role"] != "system":
            messages, wanted = [_message({"role": "system", "content": system}, 0), *messages], [False, *wanted]
        if self.train_on == "last":
            last = max((number for number, one in enumerate(messages) if one["role"] == "assistant"), default=None)
            wanted = [is_wanted and number == last for number, is_wanted in enumerate(wanted)]
        try:
            return Conversation.of(messages, _variables(record), wanted)
        except Unusable as error:
            raise Unreadable(str(error)) from None
        except TypeError as error:
            if "bytes" in str(error):
                raise _Undecoded from None
            raise Unreadable(f"it holds a value that JSON has no type for ({error}); save that as text") from None


class _Undecoded(Exception):
    """A table's row with invalid UTF-8 comes with bytes for its strings."""


@lru_cache(64)
def _shapes_among(names: tuple[str, ...], given: tuple[str, ...] | None) -> list[tuple[str, ...]]:
    return [keys for keys in ([given] if given else CHAT_KEYS) if all(key in names for key in keys)]


def _turns(record: dict[str, Any], shape: tuple[str, ...]) -> tuple[list[Any], int]:
    """The messages as they are written, and the number of the first that may be trained."""
    if len(shape) == 1:
        return _listed(record[shape[0]], shape[0]), 0
    asked, answered = (record[name] for name in shape)
    if shape[0] == "instruction" and record.get("input"):
        asked = "\n\n".join(_text(record[name], name) for name in ("instruction", "input") if record[name])
    history = [_listed(pair, "history") for pair in _listed(record.get("history") or [], "history")]
    before = [
        turn
        for pair in history
        for role, one in zip(("user", "assistant"), pair, strict=False)
        for turn in _as(role, one)
    ]
    prompt = [*before, *_as("user", asked)]
    return [*prompt, *_as("assistant", answered)], 0 if history else len(prompt)


def _as(role: str, value: Any) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict):
        raise Unreadable(f"message {number} is {turn!r:.40}, and not an object with a role and its content")
    if len(turn) == 2 and type(turn.get("content")) is str and turn.get("role") in ("user", "assistant", "system"):
        return turn
    message = {key: value for key, value in turn.items() if value is not None and key not in _FLAGS}
    if "role" not in message and "from" in message:
        message["role"], message["content"] = message.pop("from"), message.pop("value", "")
    if not (role := _ROLES.get(written := _text(message.get("role", ""), f"the role of message {number}").lower())):
        raise Unreadable(f"message {number} has the role {written!r:.40}, and not system, user, assistant or tool")
    if written == "function_call":
        calls = _parsed(message.pop("content", ""), f"message {number}")
        message["tool_calls"] = [
            {"type": "function", "function": one} for one in (calls if isinstance(calls, list) else [calls])
        ]
    message |= {"role": role, "content": _content(message.get("content", ""), role, number)}
    for key in (key for key in REASONING_KEYS if key in message):
        _text(message[key], f"the {key} of message {number}")
    if calls := _listed(message.pop("tool_calls", None) or [], f"the tool_calls of message {number}"):
        functions = [call.get("function", call) if isinstance(call, dict) else None for call in calls]
        if not all(
            isinstance(function, dict) and isinstance(function.get("name"), str | bytes) for function in functions
        ):
            raise Unreadable(f"a tool call of message {number} does not name its function")
        message["tool_calls"] = calls
    return message


def _content(content: Any, role: str, number: int) -> str | list[Any]:
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if role == "tool" and not (is_parts or isinstance(content, str | bytes)):
        return json.dumps(content, ensure_ascii=False, default=str)
    if not is_parts:
        return _text(content, f"the content of message {number}")
    for part in content:
        if (kind := _text(part["type"], f"a type in message {number}")) != "text":
            raise Unreadable(f"message {number} has a part of the type {kind!r:.40}, and only text can be tokenized")
    return [{"type": "text", "text": _text(part.get("text"), f"a text of message {number}")} for part in content] or ""


def _is_trained(turn: dict[str, Any]) -> bool:
    return 0 not in map(turn.get, _FLAGS)


def _variables(record: dict[str, Any]) -> dict[str, Any]:
    if len(record) == 1:
        return {}
    variables = _parsed(record.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise Unreadable(f"chat_template_kwargs is {variables!r:.40}, and not an object")
    lists = {name: _listed(record[name], name) for name in ("tools", "documents") if record.get(name)}
    return variables | {name: items for name, items in lists.items() if items}


def _text(value: Any, what: str) -> str:
    if isinstance(value, bytes):
        raise _Undecoded
    if not isinstance(value, str):
        raise Unreadable(f"{what} is {value!r:.40}, and not a text")
    return value


def _listed(value: Any, what: str) -> list[Any]:
    if not isinstance(items := _parsed(value, what), list):
        raise Unreadable(f"{what} is {items!r:.40}, and not a list")
    return items


def _parsed(value: Any, what: str) -> Any:
    """Tables, and many data sets, hold JSON in a string."""
    if isinstance(value, str | bytes):
        with suppress(json.JSONDecodeError):
            return json.loads(_text(value, what))
        raise Unreadable(f"{what} is the text {value!r:.40}, which is no JSON")
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
