"""How a template opens and ends a reply, learnt from what it makes of a few made-up conversations.

Each finding is about the text next to a message. Nothing assumes that a conversation begins with a shorter one's text.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from tokprep.chat.conversation import Message, Unusable
from tokprep.chat.template import Template, call_of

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
