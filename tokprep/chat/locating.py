"""Finds where a template has printed the words of each message. The mask and the check for losses build on this."""

import re
from collections.abc import Callable
from itertools import accumulate, pairwise

from tokprep.chat.records import SYSTEM_ROLES, Message, Unusable, texts_of
from tokprep.chat.template import Span

_MAX_SEARCHED_CHARACTERS = 1 << 18
_MIN_SEARCHED_MESSAGE_CHARACTERS = 12  # Shorter words might be found in what the template itself writes.
_END_OF_REASONING = re.compile(r"</[\w:]*think>|\[/THINK\]")
_START_OF_REASONING = re.compile(r"\s*(<[\w:]*think>|\[THINK\])")


def locate_messages(
    messages: list[Message], text: str, render: Callable[[list[Message]], str]
) -> dict[int, Span] | None:
    """Map the index of each message to the span of its words in `text`, without white space at the edges.

    For a reply, only the end of the span is reliable. A message that the template leaves out has no entry, and neither
    has a reply without words. Return None if some words are in the text twice, and cannot be told apart.
    """
    # Searching is quickest. It works if the words of each message occur once, and could not be quoted by another part.
    is_small = len(messages) * len(text) < _MAX_SEARCHED_CHARACTERS
    if is_small and all(len(message) == 2 for message in messages):
        spans = _locate_by_search(messages, text, _MIN_SEARCHED_MESSAGE_CHARACTERS)
        has_all = spans is not None and len(spans) == len(messages)
        if spans and has_all and all(first[1] <= second[0] for first, second in pairwise(spans.values())):
            return spans

    # Otherwise, render again with a label at each edge of each message, and see where the labels land.
    mark = unused_character(text)
    pieces = render([_with_labels(message, index, mark) for index, message in enumerate(messages)]).split(mark)
    texts = pieces[::2]
    labels = pieces[1::2]
    if "".join(texts) == text:
        positions = dict(zip(labels, accumulate(map(len, texts)), strict=False))
        ends = {index: positions.get(f"{index}>") for index in range(len(messages))}
        return {index: (positions.get(f"<{index}", end), end) for index, end in ends.items() if end is not None}

    # The labels have changed the text, so the template looks into the messages.
    return _locate_by_search(messages, text, 1)


def split_off_reasoning(reply: Message) -> tuple[str, str]:
    """Return the reasoning within a reply's content, and the words after it. Templates may print the two apart.

    >>> split_off_reasoning({"role": "assistant", "content": "<think>Look it up.</think> At noon."})
    ('Look it up.', 'At noon.')
    """
    *reasoning, words = _END_OF_REASONING.split("".join(texts_of(reply)))
    return _START_OF_REASONING.sub("", " ".join(reasoning), 1).strip(), words.strip()


def unused_character(text: str) -> str:
    """Return a character that is not in the text, from those that Unicode reserves for a program's own use."""
    for code in range(0xFDD0, 0xFDF0):
        if chr(code) not in text:
            return chr(code)
    raise Unusable("it has all of the noncharacters from U+FDD0 to U+FDEF, one of which is needed as a mark")


def _locate_by_search(messages: list[Message], text: str, min_characters: int) -> dict[int, Span] | None:
    """Search for the words of each message. Return None if some are too short, there twice, or there only in part."""
    spans = {}
    for index, message in enumerate(messages):
        is_reply = message["role"] == "assistant"
        words = split_off_reasoning(message)[1] if is_reply else "".join(texts_of(message)).strip()
        if not words and message["role"] in ("assistant", *SYSTEM_ROLES):
            continue
        if len(words) < min_characters:
            return None
        start = _only_occurrence(words, text)
        if start >= 0:
            spans[index] = start, start + len(words)
        elif words in text or message["role"] not in SYSTEM_ROLES:
            return None
    return spans


def _only_occurrence(words: str, text: str) -> int:
    """Return the position of the only occurrence of `words` in `text`, or -1."""
    for needle in (words[:24], words):  # The first characters are quicker to look for, and mostly enough.
        start = text.find(needle)
        if start >= 0 and text.find(needle, start + 1) < 0:
            return start if text.startswith(words, start) else -1
    return -1


def _with_labels(message: Message, index: int, mark: str) -> Message:
    """Put labels around the words of a message, each between two `mark` characters.

    A reply gets none at its start, where a template may look for its reasoning.

    >>> _with_labels({"role": "user", "content": " Hi "}, 3, "|")["content"]
    ' |<3|Hi|3>| '
    """
    texts = texts_of(message) or [""]
    is_reply = message["role"] == "assistant"
    has_words = bool(split_off_reasoning(message)[1] if is_reply else "".join(texts).strip())
    if not has_words and message["role"] in ("assistant", *SYSTEM_ROLES):
        return message  # Many templates ask whether these are empty, so a label would change the text.
    if not is_reply:
        start = len(texts[0]) - len(texts[0].lstrip())
        texts[0] = f"{texts[0][:start]}{mark}<{index}{mark}{texts[0][start:]}"
    end = len(texts[-1].rstrip())
    texts[-1] = f"{texts[-1][:end]}{mark}{index}>{mark}{texts[-1][end:]}"
    has_parts = isinstance(message.get("content"), list)
    return message | {"content": [{"type": "text", "text": text} for text in texts] if has_parts else texts[0]}
