"""Finding each message's words in a rendered conversation."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, AnyStr

from tokprep.chat.records import Conversation, Message, Rendered, Span, Unusable, texts_of
from tokprep.chat.template import Template, call_of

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


_MARKUP = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
QUESTION, _ANSWER = "QuestionOne", "AnswerOne"


class Turns:
    def __init__(self, template: Template, variables: Mapping[str, Any], added_tokens: Iterable[str]) -> None:
        self._template, self._variables = template, variables
        others = sorted((one for one in added_tokens if one.strip() and not re.fullmatch(_MARKUP, one)), key=len)
        control = "|".join([*map(re.escape, reversed(others)), _MARKUP])
        self._control, self._unit = re.compile(control), re.compile(rf"{control}|\w+|.", re.DOTALL)
        question, answer = said("user", QUESTION), said("assistant", _ANSWER)
        within = self._render([question, answer, said("user", "QuestionTwo"), said("assistant", "AnswerTwo")])
        opening, after = _between(within, QUESTION, _ANSWER), _between(within, _ANSWER, "QuestionTwo")
        closed, prompt = (_between(self._render([question], prompts), QUESTION) for prompts in (False, True))

        alike = self.shared(prompt, opening)
        self.lead = prompt if alike > self.shared(closed, opening) or not opening[alike:].strip() else opening
        """What follows a user's words, until the model goes on."""
        self.header = self._header(opening[: self.shared(self.lead, opening)], closed, after)
        last = _between(self._render([question, answer]), _ANSWER)
        last = last.rstrip().removesuffix(self.header.rstrip()) if self.header.strip() else last  # a prompt, unasked
        self.is_open = not self._control.search(last)
        """Whether a reply has no token of its own to end it. The model then writes the one that opens the next turn."""
        closing = after[: self.shared(after, last)].strip()
        self.closings = [closing] if self._control.match(closing) else [*map(self.first_control, (after, last))]
        """What may follow a reply's words and is part of it."""
        self.closings = [one.strip() for one in self.closings if one]
        self.ends = [self._control.findall(one)[-1] for one in self.closings] + self._ends_of_calls(question, last)
        """The tokens with which any reply may end."""

    def shared(self, one: str, other: str, start: int = 0) -> int:
        """Where `other`, from `start`, stops being like `one`. That is never within a word or a control token."""
        for ours, theirs in zip(self._unit.finditer(one), self._unit.finditer(other, start), strict=False):
            if ours[0] != theirs[0]:
                break
            start = theirs.end()
        return start

    def first_control(self, text: str) -> str:
        """Up to the control token with which it begins, white space aside."""
        found = self._control.match(text, len(text) - len(text.lstrip()))
        return text[: found.end()] if found else ""

    def _header(self, lead: str, closed: str, after_reply: str) -> str:
        """The lead, without what ends the user's turn. Some templates write all of it, even when not asked to."""
        return lead[self.shared(closed, lead) :] or lead.removeprefix(self.first_control(after_reply)) or lead

    def _ends_of_calls(self, question: Message, after_words: str) -> list[str]:
        with suppress(Unusable):
            text = _between(self._render([question, call_of({"place": "here"})]), "look_up")
            text = text.rstrip().removesuffix(self.header.rstrip()) if self.header.strip() else text
            tokens, usual = self._control.findall(text), self._control.findall(after_words)
            return [] if usual and tokens[-len(usual) :] == usual else tokens[-1:]
        return []

    def _render(self, messages: list[Message], prompts: bool = False) -> str:
        return self._template.render(self._template.fitted(messages), self._variables, prompts=prompts)


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _between(text: str, first: str, second: str | None = None) -> str:
    _, found, rest = text.rpartition(first)
    if not found or (second and second not in rest):
        raise Unusable("the chat template does not print the messages of a plain conversation in their order")
    return rest.partition(second)[0] if second else rest


@dataclass
class Replies:
    template: Template
    learn_turns: Callable[[], Turns]
    messages: list[Message]
    variables: Mapping[str, Any]
    text: str
    tagged: list[Span]

    def spans(self, wanted: Sequence[bool]) -> list[Span]:
        is_reply = [message["role"] == "assistant" for message in self.messages]
        if self.template.has_tags and is_reply == wanted:
            return self.tagged
        runs = [[*run] for replies, run in groupby(range(len(is_reply)), is_reply.__getitem__) if replies]
        return [span for run in runs if any(wanted[n] for n in run) for span in self._wanted_of(run, wanted)]

    def _wanted_of(self, run: list[int], wanted: Sequence[bool]) -> Iterator[Span]:
        """`run` numbers some replies that follow each other."""
        low = self._place(run[0] - 1)[1] if run[0] else 0
        high = self._place(run[-1] + 1)[0] if run[-1] + 1 < len(self.messages) else len(self.text)
        if self.template.has_tags:
            spans = [(start, stop) for start, stop in self.tagged if low <= start < high]
        else:
            start = self._start(run[0], low, high)
            stop = self._stop(run[-1], start, high)
            if high == len(self.text) and self.text[stop:].strip() == self.template.eos_token:
                stop = len(self.text.rstrip())
            spans = self._without_headers(run, start, stop)
        if all(wanted[number] for number in run):
            return iter(spans)
        if len(spans) != len(run):
            raise Unusable("the chat template joins replies that follow each other, and only some are to be trained")
        return (span for number, span in zip(run, spans, strict=True) if wanted[number])

    def _start(self, number: int, low: int, high: int) -> int:
        turns = self._turns
        if not number:
            if not turns.header.strip() or (at := self.text.find(turns.header, 0, high)) < 0:
                raise Unusable("it opens with a reply, to which the chat template gives no header")
            return at + len(turns.header)
        before = self.messages[number - 1]["content"] if self.messages[number - 1]["role"] == "user" else None
        if isinstance(before, str):
            space = before[len(before.rstrip()) :]
            for lead in (space + turns.lead, turns.lead):  # the template may have trimmed the message
                if self.text.startswith(lead, low) and (lead.strip() or not space):
                    return low + len(lead)
            if not space:
                return turns.shared(turns.lead, self.text, low)
        start = turns.shared(self._lead(number), self.text, low)
        unprompted = turns.header.strip() and self.text.startswith(turns.header, start)
        return start + len(turns.header) if unprompted else start

    def _lead(self, number: int) -> str:
        """What would follow the words before a reply, were that to be written now. A few messages will tell."""
        first = number - 1
        while first and self.messages[first]["role"] == "tool":
            first -= 1
        recent = self.messages[first:number]
        if recent[0]["role"] != "user":
            recent = self.template.fitted([said("user", QUESTION)]) + recent if first else recent

        def render(messages: list[Message]) -> str:
            return self.template.render(messages, self.variables, prompts=True)

        if not (place := places_of(recent, prompt := render(recent), render).get(len(recent) - 1)):
            raise self._left_out(number - 1)
        return prompt[place[1] :]

    def _stop(self, number: int, start: int, high: int) -> int:
        turns, text = self._turns, self.text
        if "tool_calls" not in self.messages[number] and (place := self._places.get(number)):
            stop = place[1]
            spaced = high - len(text[stop:high].lstrip())
            closing = next((one for one in turns.closings if text.startswith(one, spaced)), None)
            if closing:
                return spaced + len(closing)
            if not (turns.is_open or turns.first_control(text[stop:high])):
                raise Unusable("the chat template does not end one of its replies as it ends others")
            return stop + len(turns.first_control(text[stop:high]))
        stops = [at + len(end) for end in turns.ends if (at := text.rfind(end, start, high)) >= 0]
        if not stops and not (turns.is_open and high == len(text)):
            raise Unusable("the chat template gives a reply without words no token to end it")
        stop = max(stops, default=high)
        is_closed = not turns.is_open or text.endswith(tuple(turns.closings), 0, stop)
        return stop if is_closed else stop + len(turns.first_control(text[stop:high]))

    def _without_headers(self, run: list[int], start: int, stop: int) -> list[Span]:
        edges, turns = [start], self._turns
        if len(run) > 1 and turns.header.strip():
            for found in re.compile(rf"\s*{re.escape(turns.header)}").finditer(self.text, start, stop):
                edges += found.span()
        return list(zip(edges[::2], [*edges[1::2], stop], strict=True))

    def _place(self, number: int) -> Span:
        if number not in self._places:
            raise self._left_out(number)
        return self._places[number]

    def _left_out(self, number: int) -> Unusable:
        return Unusable(
            f"the chat template leaves out its {self.messages[number]['role']} message, number {number + 1}"
        )

    @cached_property
    def _places(self) -> dict[int, Span]:
        return places_of(self.messages, self.text, lambda marked: self.template.render(marked, self.variables))

    @cached_property
    def _turns(self) -> Turns:
        return self.learn_turns()


@dataclass(frozen=True)
class Frame:
    """The gaps before, between and after the messages of some roles, and the edges in them of the trained stretches."""

    gaps: list[str]
    gap_bytes: list[bytes]
    edges: list[tuple[int, int]]  # a gap's number, and a byte in it

    @classmethod
    def learn(
        cls, template: Template, turns: Turns, roles: tuple[str, ...], wanted: tuple[bool, ...]
    ) -> "Frame | None":
        """From made-up messages. There is none if a message's words could move an edge."""
        words = [f"Message{number:09}Words" for number in range(len(roles))]
        messages = template.fitted([*map(said, roles, words)])
        with suppress(Unusable, UnicodeEncodeError):
            text = template.render(messages, {})
            pieces = re.split(r"(Message\d{9}Words)", text)
            gaps, gap_starts = pieces[::2], [*accumulate(map(len, pieces), initial=0)][::2]
            spans = Replies(template, lambda: turns, messages, {}, text, []).spans(wanted)
            replies = [number for number, is_wanted in enumerate(wanted) if is_wanted]
            if pieces[1::2] != words or len(spans) != len(replies):
                return None
            edges = []
            for number, (start, stop) in zip(replies, spans, strict=True):
                lead, closing = text[gap_starts[number] : start], text[gap_starts[number + 1] : stop]
                follows_user = number and roles[number - 1] == "user" and lead == turns.lead
                if not (follows_user and _opens(lead, gaps[number]) and _opens(closing, gaps[number + 1])):
                    return None
                edges += [(number, len(lead.encode())), (number + 1, len(closing.encode()))]
            return cls(gaps, [gap.encode() for gap in gaps], edges)
        return None

    def fill(self, conversation: Conversation, text: str) -> Rendered | None:
        """`text` is what the template has made of it. That has to be its messages in this frame, trimmed or not."""
        words, encoded = [message["content"] for message in conversation.messages], conversation.plain_texts
        trimmed = [*map(str.strip, words)]
        if not (encoded and all(trimmed)):
            return None
        if "".join(_interleave(self.gaps, words)) != text:
            if "".join(_interleave(self.gaps, trimmed)) != text:
                return None
            encoded = [*map(str.encode, trimmed)]
        parts = _interleave(self.gap_bytes, encoded)
        starts = [*accumulate(map(len, parts), initial=0)]
        return Rendered(b"".join(parts), [starts[2 * gap] + byte for gap, byte in self.edges], [])


def _opens(start: str, gap: str) -> bool:
    return bool(start.strip()) and gap.startswith(start)


def _interleave(gaps: list[AnyStr], texts: list[AnyStr]) -> list[AnyStr]:
    parts = gaps + texts
    parts[::2], parts[1::2] = gaps, texts
    return parts
