"""Checks that every part of a conversation is in its rendered text, and that all the model says is in the mask.

A template prints what it knows of, and silently ignores the rest. Without its words, a call or a result, a conversation
teaches something that nobody said, so it counts as damaged. A template may drop the other parts on purpose, as many do
with the reasoning of earlier turns. Those are only counted, for a warning.

Each part is looked for where it belongs. A call that the template has dropped is thus not mistaken for the same name in
the list of tools.
"""

import html
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from tokprep.chat.locating import split_off_reasoning
from tokprep.chat.records import REASONING_KEYS, SYSTEM_ROLES, Message, Unusable, function_of, texts_of
from tokprep.chat.reply_spans import ReplyFinder
from tokprep.chat.template import Span

_NOT_A_LETTER = re.compile(r"[\W_]+")


def left_out_warning(part: str, conversations: str) -> str:
    """Word the warning about a part that `check_text` has reported. `conversations` says how many lack it."""
    return (
        f"The chat template leaves out the {part} of {conversations}. "
        "If that is not intended, set tokenizer.chat_template to another."
    )


def check_text(finder: ReplyFinder) -> set[str]:
    """Raise `Unusable` if the text lacks words, a call or a result. Return the names of other parts that it lacks."""
    left_out = set(_variables_left_out(finder))
    for index, message in enumerate(finder.messages):
        if message["role"] == "assistant" or _has_words(finder, index):
            continue
        if message["role"] not in SYSTEM_ROLES:
            raise _lost("tool results" if message["role"] == "tool" else "words", index)
        left_out.add("system prompt")

    for run in finder.runs:
        for index, part in _missing_parts(finder, run, finder.surroundings(run)):
            if part != "reasoning":
                raise _lost(part, index)
            left_out.add(part)
    return left_out


def check_mask(finder: ReplyFinder, run: list[int], spans: Sequence[Span]) -> None:
    """Raise `Unusable` if a part of some consecutive replies is in the text, but not in their trained spans."""
    missing = list(_missing_parts(finder, run, spans))
    if missing:
        not_in_text = list(_missing_parts(finder, run, finder.surroundings(run)))
        for index, part in missing:
            if (index, part) not in not_in_text:
                raise Unusable(
                    f"the chat template puts the {part} of message {index + 1} outside of the reply; set "
                    "tokenizer.chat_template to a template with {% generation %} tags around all that the model writes"
                )


def _lost(part: str, index: int) -> Unusable:
    return Unusable(
        f"the chat template leaves out the {part} of message {index + 1}; "
        "set tokenizer.chat_template to a template that has them"
    )


def _has_words(finder: ReplyFinder, index: int) -> bool:
    """Tell whether the text has all the words of a message that is not a reply."""
    texts = [text for text in texts_of(finder.messages[index]) if text.strip()]
    if finder.positions is None:
        printed = finder.text
    else:
        start, stop = finder.positions.get(index, (0, 0))
        printed = finder.text[start:stop]
    return all(printed and _count(text, printed) for text in texts)


def _missing_parts(finder: ReplyFinder, run: list[int], spans: Sequence[Span]) -> Iterator[tuple[int, str]]:
    """Yield the index and the name of each part of some consecutive replies that these spans of the text lack."""
    printed = "\n".join(finder.text[start:stop] for start, stop in spans)
    for index in run:
        message = finder.messages[index]
        inline_reasoning, words = split_off_reasoning(message)
        is_located = finder.positions is None or index in finder.positions
        if words and not (is_located and _count(words, printed)):
            yield index, "words"
        # The keys are different names for one field, and a template prints only one. So only the first is checked.
        reasoning_fields = [message[key] for key in REASONING_KEYS if key in message]
        reasonings = [inline_reasoning, *reasoning_fields[:1]]
        if not all(_count(reasoning, printed) for reasoning in reasonings):
            yield index, "reasoning"
        if "tool_calls" in message:
            # A reply may mention its call in words. That must not pass for the call.
            rest = printed
            for text in sorted([words, *reasonings], key=len, reverse=True):
                if " " in text.strip():  # A single word may be the call's own name or argument, and has to stay.
                    rest = rest.replace(text.strip(), "", 1)
            needed = Counter(_texts_of_calls(message))
            if any(_count(text, rest) < times for text, times in needed.items()):
                yield index, "tool calls"


def _texts_of_calls(message: Message) -> Iterator[str]:
    """Yield the name of each call, and each value in its arguments."""
    for function in map(function_of, message["tool_calls"]):
        yield function["name"]
        arguments = function.get("arguments")
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        yield from _values_in(arguments)


def _values_in(value: Any) -> Iterator[str]:
    """Yield the strings and whole numbers in a value. Templates write other values in many ways, so their keys count.

    >>> list(_values_in({"port": "north", "days": [1, 2], "exact": True}))
    ['north', '1', '2', 'exact']
    """
    if isinstance(value, dict):
        for key, item in value.items():
            yield from [key] if isinstance(item, bool | float) else _values_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from _values_in(item)
    elif type(value) in (str, int):
        yield str(value)


def _variables_left_out(finder: ReplyFinder) -> Iterator[str]:
    """Yield "tools" and "documents" if the conversation has them and the text does not."""
    for name in ("tools", "documents"):
        if name not in finder.variables:
            continue
        functions = [function_of(tool) for tool in finder.variables[name] if name == "tools" and type(tool) is dict]
        has_names = all(_count(str(function.get("name", "")), finder.text) for function in functions)
        if not has_names or _makes_no_difference(finder, name):
            yield name


def _makes_no_difference(finder: ReplyFinder, variable: str) -> bool:
    """Tell whether the text is the same without a variable. Tools' names prove nothing, as calls have them too."""
    others = {name: value for name, value in finder.variables.items() if name != variable}
    try:
        return finder.template.render(finder.messages, others) == finder.text
    except Unusable:
        return False


def _count(part: str, text: str) -> int:
    """Count how often a text has a part, which the template may have escaped, or spaced differently.

    >>> _count('Say "hi"\\n', 'result: "Say \\\\"hi\\\\"\\\\n"'), _count("Say hi", "Say ho")
    (1, 0)
    """
    if count := text.count(part.strip()):
        return count
    letters = _NOT_A_LETTER.sub("", text)
    as_json = json.dumps(part, ensure_ascii=False)
    forms = (part, as_json, json.dumps(part), repr(part), json.dumps(as_json, ensure_ascii=False), html.escape(part))
    return max(letters.count(_NOT_A_LETTER.sub("", form)) for form in forms)
