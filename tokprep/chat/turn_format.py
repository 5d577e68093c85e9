r"""Learns how a template opens and closes a reply, by rendering a few made-up conversations.

`reply_spans.py` uses the result on real ones, and has a worked example. A *control token* here is an added token of the
tokenizer, or anything that looks like one.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tokprep.chat.records import Message, Unusable
from tokprep.chat.template import PROBE_CALL_ID, PROBE_TOOL, Template, make_message, probe_call

PROBE_QUESTION = "QuestionOne"
_ANSWER = "AnswerOne"
_RESULT = "ResultOne"
_MARKUP = r"<[^<>\s]+>|\[/?[A-Z_]+\]"  # Such as <|im_end|> and [/INST].


class Alignment(NamedTuple):
    """How far a text goes on as expected."""

    end: int  # The position in the text at which it stops doing so.
    rest: str  # The part of the expected text that was not matched, without white space at its edges.


class TurnFormat:
    """What a template writes before and after a reply.

    The examples are for a template that writes `<user>Hello.<end> <assistant>Good day.<end> `.

    Attributes:
        before_reply: All that lies between a user's words and the start of the reply: `<end> <assistant>`.
        header: The part of that which opens the assistant's turn: `<assistant>`.
        prompt_tail: The end of the prompt that a finished reply need not have, such as `<think>`.
        closings: What may follow the words of a reply, and is trained with them: `<end>`.
        last_closing: The closing of a conversation's last reply, at which the model stops. It may be empty.
        end_tokens: The control tokens with which a reply may end, also one that only calls a tool.
        is_open_ended: Whether a reply has no token of its own to end it. The model then stops by writing the token that
            opens the next turn, so a last reply has no end.
        are_calls_open_ended: Whether a tool call has no token to end it.
        result_opener: The control token that follows a call only if its result does. It may be empty.
    """

    def __init__(self, template: Template, variables: Mapping[str, Any], added_tokens: Iterable[str]) -> None:
        self._template = template
        self._variables = {**template.required_variables, **variables}
        unusual_tokens = [token for token in added_tokens if token.strip() and not re.fullmatch(_MARKUP, token)]
        control = "|".join([*map(re.escape, sorted(unusual_tokens, key=len, reverse=True)), _MARKUP])
        self._control_token = re.compile(control)
        self._unit = re.compile(rf"{control}|\w+|\S")

        question = make_message("user", PROBE_QUESTION)
        answer = make_message("assistant", _ANSWER)
        second_exchange = [make_message("user", "QuestionTwo"), make_message("assistant", "AnswerTwo")]
        two_exchanges = self._render([question, answer, *second_exchange])
        before_answer = _text_between(two_exchanges, PROBE_QUESTION, _ANSWER)
        after_answer = _text_between(two_exchanges, _ANSWER, "QuestionTwo")
        after_last_question = _text_between(self._render([question]), PROBE_QUESTION)
        after_last_answer = _text_between(self._render([question, answer]), _ANSWER)
        prompt = _text_between(self._render([question], add_prompt=True), PROBE_QUESTION)

        self.before_reply = (
            prompt if self._prompts_for_reply(prompt, after_last_question, before_answer) else before_answer
        )
        self.prompt_tail = self.align(prompt, before_answer).rest
        # Some templates write the header after a last question even when they are not asked for a prompt.
        opening = before_answer[: self.align(self.before_reply, before_answer).end]
        end_of_turn = self.leading_control_token(opening)
        after_end_of_turn = opening.removeprefix(end_of_turn) if end_of_turn.strip() in after_answer else opening
        self.header = opening[self.align(after_last_question, opening).end :] or after_end_of_turn or opening
        self._unasked_prompts = [self.header]
        if self.align(after_last_answer, after_answer).rest:
            self._unasked_prompts.append(
                after_last_question.removeprefix(self.leading_control_token(after_last_question))
            )

        after_last_answer = self.without_unasked_prompt(after_last_answer)
        self.is_open_ended = not self._control_token.search(after_last_answer)
        closings = [after_answer[: self.align(after_last_answer, after_answer).end].strip()]
        if not self._control_token.match(closings[0]):  # The last reply is closed differently from earlier ones.
            closings = [self.leading_control_token(after_answer), self.leading_control_token(after_last_answer)]
        self.closings = [closing.strip() for closing in closings if closing]
        self.last_closing = self.closings[-1] if self.closings and not self.is_open_ended else ""
        self.end_tokens = [self._control_token.findall(closing)[-1] for closing in self.closings]
        self._learn_end_of_calls(question, after_last_answer)
        self._after_answer = after_answer

    def align(self, expected: str, text: str, start: int = 0) -> Alignment:
        """Read `text` from `start` for as long as it goes on like `expected`.

        Words and control tokens match only whole. Any number matches any other, as a header may count the turns. White
        space may differ, as many templates space a turn differently when another follows it.
        """
        if text.startswith(expected, start) and not expected[-1:].isalnum():
            return Alignment(start + len(expected), "")
        end = start
        expected_end = 0
        for expected_unit, unit in zip(self._unit.finditer(expected), self._unit.finditer(text, start), strict=False):
            if expected_unit[0] != unit[0] and _without_numbers(expected_unit[0]) != _without_numbers(unit[0]):
                break
            end = unit.end()
            expected_end = expected_unit.end()

        # White space that is expected next belongs to the match. If the text has other white space there, so does that.
        expected_space = _leading_space(expected, expected_end)
        space = _leading_space(text, end)
        end += len(expected_space if space.startswith(expected_space) else space)
        return Alignment(end, expected[expected_end:].strip())

    def leading_control_token(self, text: str) -> str:
        """Return the control token that a text begins with, and any white space before it. Return "" if it has none."""
        match = self._control_token.match(text, len(text) - len(text.lstrip()))
        return text[: match.end()] if match else ""

    def missing_end(self, *, after_call: bool) -> str:
        """Return the token that would end an open last reply if another turn followed, or else the EOS."""
        token = self.result_opener if after_call else ""
        return token or self.leading_control_token(self._after_answer) or self._template.eos_token or ""

    def _prompts_for_reply(self, prompt: str, after_last_question: str, before_answer: str) -> bool:
        """Tell whether the template's prompt shows where the model takes over in a conversation's text.

        It does not if the template ignores `add_generation_prompt`, or words the header of a prompt differently.
        """
        end, unmatched = self.align(prompt, before_answer)
        left_to_the_model = before_answer[end:].strip()
        if not left_to_the_model:
            return not unmatched or bool(self.leading_control_token(unmatched))
        opens_a_turn = before_answer[self.align(after_last_question, before_answer).end : end].strip()
        return bool(opens_a_turn) and (not unmatched or bool(self.leading_control_token(left_to_the_model)))

    def _learn_end_of_calls(self, question: Message, after_last_answer: str) -> None:
        """Render a call with and without its result, and set the attributes that are about calls."""
        self.are_calls_open_ended = False
        self.result_opener = ""
        messages = [question, probe_call({"place": "here"})]
        with suppress(Unusable):  # Many templates know no calls.
            after_call = self.without_unasked_prompt(_text_between(self._render(messages), PROBE_TOOL))
            tokens = self._control_token.findall(after_call)
            usual_tokens = self._control_token.findall(after_last_answer)
            ends_as_usual = usual_tokens and tokens[-len(usual_tokens) :] == usual_tokens
            if not ends_as_usual:
                self.end_tokens += tokens[-1:]
            self.are_calls_open_ended = not tokens

            with_result = self._render([*messages, make_message("tool", _RESULT) | {"tool_call_id": PROBE_CALL_ID}])
            before_result = _text_between(with_result.partition(_RESULT)[0], PROBE_TOOL)
            self.result_opener = self.leading_control_token(before_result[self.align(after_call, before_result).end :])

    def without_unasked_prompt(self, text: str) -> str:
        """Remove the prompt for a further reply, which some templates write at the end of every conversation."""
        for prompt in sorted(map(str.strip, self._unasked_prompts), key=len, reverse=True):
            if prompt and text.rstrip().endswith(prompt):
                return text.rstrip().removesuffix(prompt)
        return text

    def _render(self, messages: list[Message], *, add_prompt: bool = False) -> str:
        return self._template.render(self._template.adapt(messages), self._variables, add_prompt=add_prompt)


def _text_between(text: str, first: str, second: str | None = None) -> str:
    """Return what follows the last `first`, up to `second` or to the end."""
    _, separator, rest = text.rpartition(first)
    if not separator or (second and second not in rest):
        raise Unusable("the chat template does not print the messages of a plain conversation in their order")
    return rest.partition(second)[0] if second else rest


def _without_numbers(unit: str) -> str:
    return "0" if unit.isdigit() else unit


def _leading_space(text: str, start: int) -> str:
    stop = start
    while text[stop : stop + 1].isspace():
        stop += 1
    return text[start:stop]
