"""Finding each message's words in a rendered conversation."""

from collections.abc import Callable
from itertools import accumulate

from tokprep.chat.conversation import Message, Span, Unusable, texts_of

_MOST_SEARCHED_CHARACTERS = 1 << 18
_LEAST_CHARACTERS = 12


def places_of(messages: list[Message], text: str, render: Callable[[list[Message]], str]) -> dict[int, Span]:
    """By the message's number, without white space at its edges. Of a reply, only the end is sure.

    A message that the template leaves out, or a reply without words, has none.
    """
    if len(messages) * len(text) < _MOST_SEARCHED_CHARACTERS:
        found = _searched(messages, text, _LEAST_CHARACTERS)
        if found is not None:
            return found
    mark = unused_character(text)
    pieces = render([_marked(message, number, mark) for number, message in enumerate(messages)]).split(mark)
    if "".join(pieces[::2]) == text:
        at = dict(zip(pieces[1::2], accumulate(map(len, pieces[::2])), strict=False))
        return {n: (at.get(f"<{n}", end), end) for n in range(len(messages)) if (end := at.get(f"{n}>")) is not None}
    if (found := _searched(messages, text, 1)) is None:  # the template looks into the messages
        raise Unusable("the chat template changes its messages so that they cannot be found")
    return found


def unused_character(text: str) -> str:
    """One of those that Unicode keeps for a program's own use."""
    for code in range(0xFDD0, 0xFDF0):
        if chr(code) not in text:
            return chr(code)
    raise Unusable("it has all of the noncharacters from U+FDD0 to U+FDEF, one of which is needed as a mark")


def _searched(messages: list[Message], text: str, least: int) -> dict[int, Span] | None:
    """This spares a second rendering, if the words of each message occur just once."""
    found = {}
    for number, message in enumerate(messages):
        words = "".join(texts_of(message)).strip()
        if words or message["role"] != "assistant":
            if len(words) < least or (start := _only_place(words, text)) < 0:
                return None
            found[number] = start, start + len(words)
    return found


def _only_place(words: str, text: str) -> int:
    """Or -1. The first characters are quicker to look for, and mostly enough."""
    for sought in (words[:24], words):
        if (start := text.find(sought)) >= 0 and text.find(sought, start + 1) < 0:
            return start if text.startswith(words, start) else -1
    return -1


def _marked(message: Message, number: int, mark: str) -> Message:
    """A reply gets no mark at its start, where a template may look for its reasoning."""
    texts, is_reply = texts_of(message) or [""], message["role"] == "assistant"
    if is_reply and not texts[-1].strip():
        return message
    if not is_reply:
        start = len(texts[0]) - len(texts[0].lstrip())
        texts[0] = f"{texts[0][:start]}{mark}<{number}{mark}{texts[0][start:]}"
    end = len(texts[-1].rstrip())
    texts[-1] = f"{texts[-1][:end]}{mark}{number}>{mark}{texts[-1][end:]}"
    has_parts = isinstance(message.get("content"), list)
    return message | {"content": [{"type": "text", "text": text} for text in texts] if has_parts else texts[0]}
