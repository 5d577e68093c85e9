"""Reads a conversation out of a record, in any of the shapes in which people store conversations.

Whatever the shape, the result has messages as `apply_chat_template` takes them. `sources/conversations.py` calls this
for each record of a source that has `chat=true`.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tokprep.storage.nesting import MAX_VALUE_DEPTH, nests_deeper_than

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
OPTIONAL_FIELDS = ("system", "input", "history", "tools", "documents", "chat_template_kwargs")
"""The fields that a record may have beside those that hold its messages."""

TOO_DEEP = f"it holds a value, such as a tool call's arguments, that is nested over {MAX_VALUE_DEPTH} levels deep"

_STANDARD_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
_TRAINING_FLAGS = ("weight", "training")  # OpenAI's and axolotl's keys for leaving a message out of training.


class Unusable(Exception):
    """A conversation cannot be read, rendered or masked, so it counts as damaged. The message is the cause."""


class UndecodedText(Exception):
    """A record has bytes in place of its strings, as a table's row does if it has invalid UTF-8."""


class Rendered(NamedTuple):
    """A conversation as the template has written it. Each list has byte offsets: start, end, start, end and so on."""

    text: bytes
    trained: list[int]  # The spans to train on.
    literal: list[int]  # The spans in which a message quotes a special token, which has to be encoded as plain text.


class Conversation(bytes):
    """A conversation on its way from a record to the tokenizer.

    As bytes, it is the texts of its messages, joined. Hashes and transforms see those bytes, so they treat it like any
    other document, and do not depend on the template.
    """

    messages: list[Message]
    variables: dict[str, Any]  # Further variables for the template, such as `tools`.
    is_trained: list[bool]  # For each message, whether to train on it.
    plain_texts: list[bytes]  # Each message's text, if there is nothing but roles and texts. Otherwise it is empty.
    rendered: Rendered  # `Renderer` sets this and the next.
    has_special_text = False

    @classmethod
    def of(cls, messages: list[Message], variables: dict[str, Any], is_trained: list[bool]) -> "Conversation":
        """Make a conversation from messages that are already in the standard form."""
        texts = [
            message["content"].encode()
            for message in messages
            if len(message) == 2 and type(message.get("content")) is str
        ]
        is_plain = len(texts) == len(messages) and not variables
        if not is_plain:
            texts = [text.encode() for text in _all_texts(messages, variables)]
        conversation = cls(b"\n\n".join(texts))
        conversation.messages = messages
        conversation.variables = variables
        conversation.is_trained = is_trained
        conversation.plain_texts = texts if is_plain else []
        return conversation


def texts_of(message: Message) -> list[str]:
    """Return the texts in a message's content, which is a string or a list of text parts."""
    content = message.get("content", "")
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def map_strings(value: Any, change: Callable[[Any], str]) -> Any:
    """Copy nested lists and dicts, passing each string or bytes in them through `change`."""
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str | bytes) else value


def read_conversation(record: dict[str, Any], fields: tuple[str, ...], *, last_reply_only: bool) -> Conversation:
    """Read the conversation in a record. `fields` names its list of messages, or its prompt and its completion.

    >>> record = {"system": "Be brief.", "prompt": "Time?", "completion": "Noon."}
    >>> conversation = read_conversation(record, ("prompt", "completion"), last_reply_only=False)
    >>> [message["role"] for message in conversation.messages], conversation.is_trained
    (['system', 'user', 'assistant'], [False, False, True])
    """
    raw_messages, first_trainable = _raw_messages(record, fields)
    messages = [_standard_message(raw, number) for number, raw in enumerate(raw_messages, 1)]
    is_trained = [
        message["role"] == "assistant" and index >= first_trainable and 0 not in map(raw.get, _TRAINING_FLAGS)
        for index, (message, raw) in enumerate(zip(messages, raw_messages, strict=True))
    ]

    system_prompt = record.get("system")
    if system_prompt and messages and messages[0]["role"] != "system":
        messages.insert(0, _standard_message({"role": "system", "content": system_prompt}, 0))
        is_trained.insert(0, False)
    if last_reply_only:
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for index in replies[:-1]:
            is_trained[index] = False

    try:
        return Conversation.of(messages, _template_variables(record), is_trained)
    except TypeError as error:  # `json.dumps` has met a value from a table, such as a date.
        if "bytes" in str(error):
            raise UndecodedText from None
        raise Unusable(f"it holds a value that JSON has no type for ({error}); save that as text") from None


def _raw_messages(record: dict[str, Any], fields: tuple[str, ...]) -> tuple[list[Any], int]:
    """Return a record's messages as they are written, and the index of the first that may be trained."""
    if len(fields) == 1:
        return _expect_list(record[fields[0]], fields[0]), 0

    prompt, completion = (record[name] for name in fields)
    if fields[0] == "instruction" and record.get("input"):  # This is Alpaca's shape.
        prompt = "\n\n".join(_expect_text(record[name], name) for name in ("instruction", "input") if record[name])
    history = _expect_list(record.get("history") or [], "history")
    messages = []
    for exchange in history:
        for role, content in zip(("user", "assistant"), _expect_list(exchange, "history"), strict=False):
            messages += _as_messages(role, content)
    messages += _as_messages("user", prompt)
    # Replies in a history are trained, and replies that are part of a prompt are not.
    first_trainable = 0 if history else len(messages)
    return messages + _as_messages("assistant", completion), first_trainable


def _as_messages(role: str, value: Any) -> list[Any]:
    """Wrap a text in a message of this role. A list is taken to hold messages already."""
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _standard_message(raw: Any, number: int) -> Message:
    """Check a message, and give it the standard keys and role. `number` counts from 1, and is for errors."""
    if not isinstance(raw, dict):
        raise Unusable(f"message {number} is {raw!r:.40}, and not an object with a role and its content")
    if len(raw) == 2 and type(raw.get("content")) is str and raw.get("role") in ("user", "assistant", "system"):
        return raw

    message = {key: value for key, value in raw.items() if value is not None and key not in _TRAINING_FLAGS}
    if "role" not in message and "from" in message:  # This is ShareGPT's shape.
        message["role"] = message.pop("from")
        message["content"] = message.pop("value", "")
    raw_role = _expect_text(message.get("role", ""), f"the role of message {number}").lower()
    if raw_role not in _STANDARD_ROLES:
        raise Unusable(f"message {number} has the role {raw_role!r:.40}, and not system, user, assistant or tool")
    if raw_role == "function_call":  # In ShareGPT, its content is one call or a list of them, as JSON.
        parsed = _parse_if_text(message.pop("content", ""), f"message {number}")
        functions = parsed if isinstance(parsed, list) else [parsed]
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]

    message["role"] = _STANDARD_ROLES[raw_role]
    message["content"] = _standard_content(message.get("content", ""), message["role"], number)
    for key in REASONING_KEYS:
        if key in message:
            _expect_text(message[key], f"the {key} of message {number}")
    if calls := _expect_list(message.pop("tool_calls", None) or [], f"the tool_calls of message {number}"):
        if not all(map(_names_a_function, calls)):
            raise Unusable(f"a tool call of message {number} does not name its function")
        message["tool_calls"] = calls
    return message


def _names_a_function(call: Any) -> bool:
    function = call.get("function", call) if isinstance(call, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str | bytes)


def _standard_content(content: Any, role: str, number: int) -> str | list[Any]:
    """Return a message's content as a text, or as a list of text parts. A tool's data becomes JSON."""
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if role == "tool" and not (is_parts or isinstance(content, str | bytes)):
        return json.dumps(content, ensure_ascii=False, default=str)
    if not is_parts:
        return _expect_text(content, f"the content of message {number}")
    for part in content:
        part_type = _expect_text(part["type"], f"a type in message {number}")
        if part_type != "text":
            raise Unusable(f"message {number} has a part of the type {part_type!r:.40}, and only text can be tokenized")
    texts = [_expect_text(part.get("text"), f"a text of message {number}") for part in content]
    return [{"type": "text", "text": text} for text in texts] or ""


def _template_variables(record: dict[str, Any]) -> dict[str, Any]:
    """Collect what a record has for the template beside its messages."""
    if len(record) == 1:
        return {}
    variables = _parse_if_text(record.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise Unusable(f"chat_template_kwargs is {variables!r:.40}, and not an object")
    lists = {name: _expect_list(record[name], name) for name in ("tools", "documents") if record.get(name)}
    return variables | {name: items for name, items in lists.items() if items}


def _expect_text(value: Any, description: str) -> str:
    if isinstance(value, bytes):
        raise UndecodedText
    if not isinstance(value, str):
        raise Unusable(f"{description} is {value!r:.40}, and not a text")
    return value


def _expect_list(value: Any, description: str) -> list[Any]:
    items = _parse_if_text(value, description)
    if not isinstance(items, list):
        raise Unusable(f"{description} is {items!r:.40}, and not a list")
    return items


def _parse_if_text(value: Any, description: str) -> Any:
    """Parse a string as JSON, which is how tables and many data sets hold lists. Return any other value as it is."""
    if not isinstance(value, str | bytes):
        return value
    with suppress(json.JSONDecodeError):
        return json.loads(_expect_text(value, description))
    raise Unusable(f"{description} is the text {value!r:.40}, which is not JSON")


def _all_texts(messages: list[Message], variables: dict[str, Any]) -> Iterator[str]:
    """Yield everything in a conversation except the roles. What is not text comes as JSON."""
    if variables:
        yield _as_json(variables)
    for message in messages:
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
