"""A conversation on its way from a record to the tokenizer."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tokprep.storage.nesting import MAX_VALUE_DEPTH, nests_deeper_than

Message = dict[str, Any]
Span = tuple[int, int]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TOO_DEEP = f"it holds a value, such as a tool call's arguments, that is nested over {MAX_VALUE_DEPTH} levels deep"


class Unusable(Exception):
    """A conversation cannot be rendered or masked. The message is the cause."""


class Rendered(NamedTuple):
    text: bytes
    trained: list[int]  # where each stretch starts and ends in `text`
    as_text: list[int]  # likewise, for special tokens that are to stay text


class Conversation(bytes):
    """As bytes, it is the texts of its messages. Hashes and transforms go by those, and so by no template."""

    messages: list[Message]
    variables: dict[str, Any]  # for the template, such as `tools`
    wanted: list[bool]  # for each message, whether to train on it
    plain_texts: list[bytes]  # of the messages, if it has nothing but their roles and these
    rendered: Rendered
    has_special_text = False

    @classmethod
    def of(cls, messages: list[Message], variables: dict[str, Any], wanted: list[bool]) -> "Conversation":
        parts = [one["content"].encode() for one in messages if len(one) == 2 and type(one.get("content")) is str]
        is_plain = len(parts) == len(messages) and not variables
        if not is_plain:
            texts = [_as_json(variables)] * bool(variables) + [text for one in messages for text in _all_of(one)]
            parts = [*map(str.encode, texts)]
        made = cls(b"\n\n".join(parts))
        made.messages, made.variables, made.wanted, made.plain_texts = messages, variables, wanted, parts * is_plain
        return made


def texts_of(message: Message) -> list[str]:
    """Its content is a string, or parts of the type text."""
    content = message.get("content", "")
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def with_strings(value: Any, change: Callable[[Any], str]) -> Any:
    """A copy of plain data, with each string changed."""
    if isinstance(value, dict):
        return {key: with_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [with_strings(item, change) for item in value]
    return change(value) if isinstance(value, str | bytes) else value


def _all_of(message: Message) -> Iterator[str]:
    yield from (message[key] for key in REASONING_KEYS if key in message)
    yield from texts_of(message)
    if rest := {key: value for key, value in message.items() if key not in ("role", "content", *REASONING_KEYS)}:
        yield _as_json(rest)


def _as_json(value: Any) -> str:
    """Write a value as JSON. One that is nested too deeply to be rendered is refused."""
    try:
        text = json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise Unusable(TOO_DEEP) from None
    may_be_deep = text.count("[") + text.count("{") > MAX_VALUE_DEPTH
    if may_be_deep and nests_deeper_than(value, MAX_VALUE_DEPTH):
        raise Unusable(TOO_DEEP)
    return text
