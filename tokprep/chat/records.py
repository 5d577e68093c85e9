"""Reads a conversation out of a record, in any of the shapes in which people store conversations.

Whatever the shape, the result has messages as `apply_chat_template` takes them. `sources/conversations.py` chooses the
record's fields, and then calls this.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import compress, takewhile
from typing import Any, NamedTuple

from tokprep.errors import few
from tokprep.storage.nesting import MAX_VALUE_DEPTH, nests_deeper_than

Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
STANDARD_KEYS = {"role", "content", "tool_calls", "tool_call_id", "name", *REASONING_KEYS}
"""The keys of a message that tokprep knows. Any other is passed to the template, which may know it."""

LOOKS_LIKE_A_LOSS_FLAG = re.compile(r"(?<![a-z])(loss|train(ed|ing|able)?|weights?|mask(ed)?)(?![a-z])", re.IGNORECASE)
TOO_DEEP = f"it holds a value, such as a tool call's arguments, that is nested over {MAX_VALUE_DEPTH} levels deep"

_STANDARD_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
_PLAIN_ROLES = ("user", "assistant", "system")
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value")

TRAIN_ON_ALL = "To train on every message, set source.train_on=all"

# The keys that say whether to train on a message, each with the value that means no. They are those of OpenAI, axolotl,
# ms-swift, LLaMA-Factory and torchtune.
_LOSS_FLAGS = {"weight": 0, "training": False, "train": False, "loss": False, "loss_weight": 0, "masked": True}
_KNOWN_KEYS = {*STANDARD_KEYS, *_ROLE_KEYS, *_CONTENT_KEYS, *_LOSS_FLAGS, "function_call"}

_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("reasoning", "thinking")
_PART_TEXT_KEYS = ("text", "value", "thinking", "reasoning")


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
    closes_last_reply = False  # Whether to append the token that ends a turn, if the template does not.
    _dialogue_start = 0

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
        if variables or (messages and messages[0]["role"] in SYSTEM_ROLES):
            system_messages = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
            context_count = bool(variables) + len(list(_all_texts(system_messages, {})))
            conversation._dialogue_start = sum(len(text) + 2 for text in texts[:context_count])
        return conversation

    @property
    def dialogue(self) -> bytes:
        """What is said, without the tools and the system prompt before it. Many conversations may share those."""
        return self[self._dialogue_start :] or self

    @property
    def has_empty_reply(self) -> bool:
        """Whether a reply that is to be trained has no words, no reasoning and no call."""
        if self.plain_texts:
            return not all(map(bytes.strip, compress(self.plain_texts, self.is_trained)))
        return any(
            not ("".join(texts_of(reply)).strip() or any(map(reply.get, ("tool_calls", *REASONING_KEYS))))
            for reply in compress(self.messages, self.is_trained)
        )


def texts_of(message: Message) -> list[str]:
    """Return the texts in a message's content, which is a string or a list of text parts."""
    content = message.get("content") or ""
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def function_of(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    """Return the function of a call or a tool, whether that is bare or wrapped as OpenAI does it."""
    function = call_or_tool.get("function")
    return function if isinstance(function, dict) else call_or_tool


def as_tool(function: Any) -> Any:
    """Wrap a bare function as OpenAI wraps a tool or a call. Return anything else as it is."""
    is_bare = isinstance(function, dict) and "name" in function and "function" not in function
    return {"type": "function", "function": function} if is_bare else function


def map_strings(value: Any, change: Callable[[Any], str]) -> Any:
    """Copy nested lists and dicts, passing each string or bytes in them through `change`."""
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str | bytes) else value


def read_conversation(parts: Mapping[str, Any], warnings: list[str], *, last_reply_only: bool) -> Conversation:
    """Read a conversation, and append to `warnings` whatever may not be trained as the record means it.

    `parts` has the record's values under their usual names: `messages`, or `prompt` and `completion`; and perhaps
    `system`, `input`, `history`, `tools`, `functions`, `documents` and `chat_template_kwargs`.

    >>> parts = {"system": "Be brief.", "prompt": "Time?", "completion": "Noon."}
    >>> conversation = read_conversation(parts, [], last_reply_only=False)
    >>> [message["role"] for message in conversation.messages], conversation.is_trained
    (['system', 'user', 'assistant'], [False, False, True])
    """
    if "messages" in parts:
        messages, is_trained = _read_messages(_expect_list(parts["messages"], "messages"), warnings)
    else:
        messages, is_trained = _read_prompt_and_completion(parts, warnings)

    if system_prompt := parts.get("system"):
        system_message = _standard_message({"role": "system", "content": system_prompt}, 0, warnings)
        if messages and messages[0]["role"] != "system":
            messages.insert(0, system_message)
            is_trained.insert(0, False)
        elif messages and texts_of(messages[0]) != texts_of(system_message):
            warnings.append(
                "The record's system prompt is not used, as its first message is another system prompt. "
                "If you need both, join them in the data"
            )
    if last_reply_only:
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for index in replies[:-1]:
            is_trained[index] = False

    try:
        return Conversation.of(messages, _template_variables(parts), is_trained)
    except TypeError as error:  # `json.dumps` has met a value from a table, such as a date.
        if "bytes" in str(error):
            raise UndecodedText from None
        raise Unusable(f"it holds a value that JSON has no type for ({error}); save that as text") from None


def _read_prompt_and_completion(parts: Mapping[str, Any], warnings: list[str]) -> tuple[list[Message], list[bool]]:
    """Return the messages of a record that has its last reply apart, and whether to train on each."""
    prompt = parts["prompt"]
    if parts.get("input"):  # This is Alpaca's shape.
        prompt = "\n\n".join(_expect_text(parts[name], f"the {name}") for name in ("prompt", "input") if parts[name])
    raw_history = []
    for exchange in _expect_list(parts.get("history") or [], "history"):
        if isinstance(exchange, dict):
            raw_history.append(exchange)
        elif len(pair := _expect_list(exchange, "history")) == 2:
            raw_history += _as_messages("user", pair[0]) + _as_messages("assistant", pair[1])
        else:
            raise Unusable(f"history has {exchange!r:.40}, which is not a question and its answer")
    raw_prompt = _as_messages("user", prompt)
    raw_messages = raw_history + raw_prompt + _as_messages("assistant", parts["completion"])
    messages, is_trained = _read_messages(raw_messages, warnings)

    # A completion may hold the whole conversation, as `chosen` often does. The prompt is then left out.
    start = len(raw_history)
    stop = start + len(raw_prompt)
    is_trained[start:stop] = [False] * len(raw_prompt)  # Replies in a history are trained, but not those in a prompt.
    question = [(message["role"], "".join(texts_of(message)).strip()) for message in messages[start:stop]]
    completion = [(message["role"], "".join(texts_of(message)).strip()) for message in messages[stop:]]
    for offset in range(len(completion) - len(question)):
        if question and completion[offset : offset + len(question)] == question:
            del messages[start:stop]
            is_trained[start : stop + offset + len(question)] = [False] * (offset + len(question))
            break
    return messages, is_trained


def _as_messages(role: str, value: Any) -> list[Any]:
    """Wrap a text in a message of this role. A list holds messages already, also as JSON in a table's cell."""
    if isinstance(value, dict):
        return [value]
    if isinstance(value, str) and re.match(r'''\[\s*\{\s*"(role|from|content|value)"''', value):
        with suppress(ValueError):
            items = json.loads(value)
            if all(isinstance(item, dict) and not item.keys().isdisjoint(_ROLE_KEYS) for item in items):
                return items
    return value if isinstance(value, list) and not _is_parts(value) else [{"role": role, "content": value}]


def _read_messages(raw_messages: list[Any], warnings: list[str]) -> tuple[list[Message], list[bool]]:
    """Return messages in the standard form, and whether to train on each."""
    messages = []
    is_trained = []
    for number, raw in enumerate(raw_messages, 1):
        if type(raw) is dict and len(raw) == 2 and type(raw.get("content")) is str and raw.get("role") in _PLAIN_ROLES:
            messages.append(raw)
            is_trained.append(raw["role"] == "assistant")
            continue
        message = _standard_message(raw, number, warnings)
        is_trained.append(_take_loss_flags(message, warnings))
        messages.append(message)
    return messages, is_trained


def _take_loss_flags(message: Message, warnings: list[str]) -> bool:
    """Remove a message's loss flags, and return whether to train on it."""
    is_reply = message["role"] == "assistant"
    is_trained = is_reply
    for key in [key for key in message if key not in STANDARD_KEYS and LOOKS_LIKE_A_LOSS_FLAG.search(key)]:
        if key not in _LOSS_FLAGS:
            warnings.append(
                f"A message has the key {key:.40}, which tokprep does not take for a loss flag. "
                "To leave a reply out of training, give it `weight: 0`"
            )
            continue
        value = message.pop(key)
        if value not in (0, 1):
            warnings.append(
                f"A message has a {key} other than 0, 1, true or false. A reply with one is trained in full. "
                "To leave a reply out of training, give it `weight: 0`"
            )
        elif value == _LOSS_FLAGS[key]:
            is_trained = False
        elif not is_reply:
            warnings.append(
                f"The key {key} asks to train on a message that is not a reply, which is not done. {TRAIN_ON_ALL}"
            )
    return is_trained


def _standard_message(raw: Any, number: int, warnings: list[str]) -> Message:
    """Check a message, and give it the standard keys and role. `number` counts from 1, and is for errors."""
    if not isinstance(raw, dict):
        raise Unusable(f"message {number} is {raw!r:.40}, and not an object with a role and its content")
    message = {_standard_key(key, raw): value for key, value in raw.items() if value is not None}
    for standard_key, other_key in (_ROLE_KEYS, _CONTENT_KEYS):
        if other_key in message and not message.get(standard_key):
            message[standard_key] = message.pop(other_key)
    if "role" not in message:
        raise Unusable(f"message {number} has no role (found: {_keys_of(raw)}); rename its key to role")
    has_no_known_part = message.keys().isdisjoint(("content", "tool_calls", "function_call", *REASONING_KEYS))
    if has_no_known_part and message.keys() - _KNOWN_KEYS:
        raise Unusable(f"message {number} has no content (found: {_keys_of(raw)}); rename its key to content")

    raw_role = _expect_text(message["role"], f"the role of message {number}").lower()
    if raw_role not in _STANDARD_ROLES:
        raise Unusable(f"message {number} has the role {raw_role!r:.40}, and not system, user, assistant or tool")
    message["role"] = _STANDARD_ROLES[raw_role]

    calls = list(_expect_list(message.pop("tool_calls", None) or [], f"the tool_calls of message {number}"))
    if old_call := message.pop("function_call", None):  # This is OpenAI's older form.
        calls += _parse_calls(old_call, number)
    if raw_role == "function_call":  # In ShareGPT, its content is one call or a list of them, as JSON.
        calls += _parse_calls(message.pop("content", ""), number)
    content = message.get("content", "")
    if _is_parts(content) and not (message["role"] == "tool" and _is_data(content)):
        calls += _take_parts(message, number, warnings)
    elif message["role"] == "tool" and not isinstance(content, str | bytes):
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)
    else:
        message["content"] = _expect_text(content, f"the content of message {number}")

    for key in REASONING_KEYS:
        if key in message:
            _expect_text(message[key], f"the {key} of message {number}")
    if calls:
        if not all(isinstance(call, dict) and isinstance(function_of(call).get("name"), str | bytes) for call in calls):
            raise Unusable(f"a tool call of message {number} does not name its function")
        message["tool_calls"] = calls
    if message["role"] != "assistant" and any(map(message.get, ("tool_calls", *REASONING_KEYS))):
        raise Unusable(f"message {number} has tool calls or reasoning, which only the assistant's may have")
    return message


def _standard_key(key: Any, raw: dict[Any, Any]) -> str:
    lower_case = str(key).lower()
    return lower_case if lower_case in _KNOWN_KEYS and lower_case not in raw else str(key)


def _keys_of(value: dict[Any, Any]) -> str:
    return few(str(key)[:40] for key in value) or "no keys"


def _parse_calls(value: Any, number: int) -> list[Any]:
    """Turn one called function or a list of them, perhaps as JSON, into tool calls."""
    parsed = _parse_if_text(value, f"message {number}")
    return list(map(as_tool, parsed if isinstance(parsed, list) else [parsed]))


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and "type" in part and part.keys().isdisjoint(_ROLE_KEYS) for part in content
    )


def _is_data(parts: list[Any]) -> bool:
    """Tell whether a tool's result is a list of its own objects that have a `type`, and not of a message's parts."""
    return not any(re.match("text|image|audio|video|input_|output_", str(part["type"])) for part in parts)


def _take_parts(message: Message, number: int, warnings: list[str]) -> list[Any]:
    """Leave only texts in a message's parts. Its reasoning moves to the usual key, and its calls are returned."""
    texts = []
    calls = []
    for part in message["content"]:
        part_type = _expect_text(part["type"], f"a type in message {number}")
        if part_type not in (*_TEXT_PARTS, *_REASONING_PARTS, "tool_call"):
            raise Unusable(f"message {number} has a part of the type {part_type!r:.40}, and only text can be tokenized")
        key = next((key for key in _PART_TEXT_KEYS if part.get(key) is not None), None)
        if key is None:
            raise Unusable(f"a part of message {number} has no text (found: {_keys_of(part)}); rename its key to text")
        if any(LOOKS_LIKE_A_LOSS_FLAG.search(str(other)) for other in part):
            warnings.append("A loss flag on a part of a message is ignored. Put `weight: 0` on the whole reply")

        if part_type == "tool_call":
            calls += _parse_calls(part[key], number)
        elif part_type in _REASONING_PARTS:
            reasoning = _expect_text(part[key], f"the reasoning of message {number}")
            message["reasoning_content"] = message.get("reasoning_content", "") + reasoning
        else:
            texts.append(_expect_text(part[key], f"a text of message {number}"))
    message["content"] = [{"type": "text", "text": text} for text in texts] or ""
    return calls


def _template_variables(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Collect what a record has for the template beside its messages."""
    if len(parts) == 1:
        return {}
    variables = _parse_if_text(parts.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise Unusable(f"chat_template_kwargs is {variables!r:.40}, and not an object")
    tools, functions, documents = (
        _expect_list(parts.get(name) or variables.get(name) or [], name) for name in ("tools", "functions", "documents")
    )
    lists = {"tools": tools + list(map(as_tool, functions)), "documents": documents}
    others = {name: value for name, value in variables.items() if name not in lists}
    return others | {name: items for name, items in lists.items() if items}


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
    is_python = isinstance(value, str) and value.startswith(("[{'", "{'"))  # pandas writes a list in this way.
    advice = "; it looks like Python, so save it again with json.dumps" if is_python else ""
    raise Unusable(f"{description} is the text {value!r:.40}, which is not JSON{advice}")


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
