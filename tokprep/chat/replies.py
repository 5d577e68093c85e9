"""Which stretches of a rendered conversation are replies: what the model itself would write.

A reply lies between the words of its neighbours. It starts where the prompt for it would end, and stops after the token
that ends its turn.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from tokprep.chat.conversation import Message, Span, Unusable
from tokprep.chat.places import places_of
from tokprep.chat.template import Template
from tokprep.chat.turns import QUESTION, Turns, said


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
