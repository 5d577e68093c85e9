r"""Finds the replies in a rendered conversation: the spans that the model itself would write.

Few templates mark their replies with `{% generation %}` tags. For all others, the spans have to be worked out:

>>> from tokprep.chat.template import Watchdog
>>> source = (
...     "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end> {% endfor %}"
...     "{% if add_generation_prompt %}<assistant>{% endif %}"
... )
>>> template = Template(source, {}, None, Watchdog("an example"))
>>> messages = [make_message("user", "When is low tide?"), make_message("assistant", "At noon.")]
>>> text = template.render(messages, {})
>>> text
'<user>When is low tide?<end> <assistant>At noon.<end> '

1. `TurnFormat` renders made-up conversations, to learn what the template writes before and after a reply.

>>> turn_format = TurnFormat(template, {}, added_tokens=[])
>>> turn_format.before_reply, turn_format.closings
('<end> <assistant>', ['<end>'])

2. `locate_messages` finds the words of each message. A reply lies between the words of its neighbours.

>>> positions = locate_messages(messages, text, lambda marked: template.render(marked, {}))
>>> text[positions[0][1] :]
'<end> <assistant>At noon.<end> '

3. `ReplyFinder` starts the reply after `before_reply`, and stops it after the token that closes it.

>>> [(start, stop)] = ReplyFinder(template, lambda: turn_format, messages, {}, text, []).spans([False, True])
>>> text[start:stop]
'At noon.<end>'

Only the text next to a message is ever compared. Many templates write earlier turns differently from the last one, so
the text of a conversation need not begin with the text of its first messages.

`Frame` is a short cut that gives the same spans for plain conversations.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, AnyStr

from tokprep.chat.records import Conversation, Message, Rendered, Unusable, texts_of
from tokprep.chat.template import PROBE_TOOL, Span, Template, make_message, probe_call

_MARKUP = r"<[^<>\s]+>|\[/?[A-Z_]+\]"  # Such as <|im_end|> and [/INST].
_QUESTION = "QuestionOne"
_ANSWER = "AnswerOne"

_MAX_SEARCHED_CHARACTERS = 1 << 18
_MIN_SEARCHED_MESSAGE_CHARACTERS = 12  # Shorter words might be found in what the template itself writes.


class TurnFormat:
    """How a template opens and closes a reply, learnt from a few made-up conversations.

    A *control token* is an added token of the tokenizer, or anything that looks like one. The examples are for the
    template at the top of this module.

    Attributes:
        before_reply: All that lies between a user's words and the start of the reply: `<end> <assistant>`.
        header: The part of that which opens the assistant's turn: `<assistant>`.
        closings: What may follow the words of a reply, and is trained with them: `<end>`.
        end_tokens: The control tokens with which a reply may end, also one that only calls a tool.
        is_open_ended: Whether a reply has no token of its own to end it. The model then stops by writing the token that
            opens the next turn.
    """

    def __init__(self, template: Template, variables: Mapping[str, Any], added_tokens: Iterable[str]) -> None:
        self._template = template
        self._variables = variables
        unusual_tokens = [token for token in added_tokens if token.strip() and not re.fullmatch(_MARKUP, token)]
        control = "|".join([*map(re.escape, sorted(unusual_tokens, key=len, reverse=True)), _MARKUP])
        self._control_token = re.compile(control)
        self._token_word_or_character = re.compile(rf"{control}|\w+|.", re.DOTALL)

        question = make_message("user", _QUESTION)
        answer = make_message("assistant", _ANSWER)
        second_exchange = [make_message("user", "QuestionTwo"), make_message("assistant", "AnswerTwo")]
        two_exchanges = self._render([question, answer, *second_exchange])
        before_answer = _text_between(two_exchanges, _QUESTION, _ANSWER)
        after_answer = _text_between(two_exchanges, _ANSWER, "QuestionTwo")
        after_last_question = _text_between(self._render([question]), _QUESTION)
        prompt = _text_between(self._render([question], add_prompt=True), _QUESTION)

        # The prompt says where the model would go on, unless the template ignores `add_generation_prompt`.
        prompt_match = self.match_end(prompt, before_answer)
        prompt_opens_reply = prompt_match > self.match_end(after_last_question, before_answer)
        prompt_reaches_answer = not before_answer[prompt_match:].strip()
        self.before_reply = prompt if prompt_opens_reply or prompt_reaches_answer else before_answer

        # Some templates write the header after a last question even when they are not asked for a prompt.
        opening = before_answer[: self.match_end(self.before_reply, before_answer)]
        self.header = (
            opening[self.match_end(after_last_question, opening) :]
            or opening.removeprefix(self.leading_control_token(after_answer))
            or opening
        )

        after_last_answer = self._without_final_header(_text_between(self._render([question, answer]), _ANSWER))
        self.is_open_ended = not self._control_token.search(after_last_answer)
        closings = [after_answer[: self.match_end(after_answer, after_last_answer)].strip()]
        if not self._control_token.match(closings[0]):  # The last reply is closed differently from earlier ones.
            closings = [self.leading_control_token(after_answer), self.leading_control_token(after_last_answer)]
        self.closings = [closing.strip() for closing in closings if closing]
        self.end_tokens = [self._control_token.findall(closing)[-1] for closing in self.closings]
        self.end_tokens += self._end_tokens_of_calls(question, after_last_answer)

    def match_end(self, expected: str, text: str, start: int = 0) -> int:
        """Return the position at which `text`, read from `start`, stops matching `expected`.

        Words and control tokens match only whole, so the position is never inside one.
        """
        units = self._token_word_or_character.finditer
        end = start
        for expected_unit, unit in zip(units(expected), units(text, start), strict=False):
            if expected_unit[0] != unit[0]:
                break
            end = unit.end()
        return end

    def leading_control_token(self, text: str) -> str:
        """Return the control token that a text begins with, and any white space before it. Return "" if it has none."""
        match = self._control_token.match(text, len(text) - len(text.lstrip()))
        return text[: match.end()] if match else ""

    def _end_tokens_of_calls(self, question: Message, after_last_answer: str) -> list[str]:
        """Return the token that ends a tool call, in a list, if it is not the one that ends other replies."""
        try:
            after_call = _text_between(self._render([question, probe_call({"place": "here"})]), PROBE_TOOL)
        except Unusable:
            return []
        tokens = self._control_token.findall(self._without_final_header(after_call))
        usual_tokens = self._control_token.findall(after_last_answer)
        ends_as_usual = usual_tokens and tokens[-len(usual_tokens) :] == usual_tokens
        return [] if ends_as_usual else tokens[-1:]

    def _without_final_header(self, text: str) -> str:
        """Remove the prompt for a further reply, which some templates write without being asked."""
        return text.rstrip().removesuffix(self.header.rstrip()) if self.header.strip() else text

    def _render(self, messages: list[Message], *, add_prompt: bool = False) -> str:
        return self._template.render(self._template.adapt(messages), self._variables, add_prompt=add_prompt)


def _text_between(text: str, first: str, second: str | None = None) -> str:
    """Return what follows the last `first`, up to `second` or to the end."""
    _, separator, rest = text.rpartition(first)
    if not separator or (second and second not in rest):
        raise Unusable("the chat template does not print the messages of a plain conversation in their order")
    return rest.partition(second)[0] if second else rest


def locate_messages(messages: list[Message], text: str, render: Callable[[list[Message]], str]) -> dict[int, Span]:
    """Map the index of each message to the span of its words in `text`, without white space at the edges.

    For a reply, only the end of the span is reliable. A message that the template leaves out has no entry, and neither
    has a reply without words.
    """
    # Searching is quickest. It works if the words of each message occur exactly once.
    if len(messages) * len(text) < _MAX_SEARCHED_CHARACTERS:
        spans = _locate_by_search(messages, text, _MIN_SEARCHED_MESSAGE_CHARACTERS)
        if spans is not None:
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
    spans = _locate_by_search(messages, text, 1)
    if spans is None:
        raise Unusable("the chat template changes its messages so that they cannot be found")
    return spans


def unused_character(text: str) -> str:
    """Return a character that is not in the text, from those that Unicode reserves for a program's own use."""
    for code in range(0xFDD0, 0xFDF0):
        if chr(code) not in text:
            return chr(code)
    raise Unusable("it has all of the noncharacters from U+FDD0 to U+FDEF, one of which is needed as a mark")


def _locate_by_search(messages: list[Message], text: str, min_characters: int) -> dict[int, Span] | None:
    """Search for the words of each message. Return None if some are too short, missing or there twice."""
    spans = {}
    for index, message in enumerate(messages):
        words = "".join(texts_of(message)).strip()
        if not words and message["role"] == "assistant":
            continue
        if len(words) < min_characters:
            return None
        start = _only_occurrence(words, text)
        if start < 0:
            return None
        spans[index] = start, start + len(words)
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

    >>> _with_labels(make_message("user", " Hi "), 3, "|")["content"]
    ' |<3|Hi|3>| '
    """
    texts = texts_of(message) or [""]
    is_reply = message["role"] == "assistant"
    if is_reply and not texts[-1].strip():
        return message
    if not is_reply:
        start = len(texts[0]) - len(texts[0].lstrip())
        texts[0] = f"{texts[0][:start]}{mark}<{index}{mark}{texts[0][start:]}"
    end = len(texts[-1].rstrip())
    texts[-1] = f"{texts[-1][:end]}{mark}{index}>{mark}{texts[-1][end:]}"
    has_parts = isinstance(message.get("content"), list)
    return message | {"content": [{"type": "text", "text": text} for text in texts] if has_parts else texts[0]}


@dataclass
class ReplyFinder:
    """Finds the replies in one rendered conversation."""

    template: Template
    get_turn_format: Callable[[], TurnFormat]  # It is called only if the template has no tags.
    messages: list[Message]
    variables: Mapping[str, Any]
    text: str
    tagged_spans: list[Span]  # What lies between `{% generation %}` tags.

    def spans(self, is_trained: Sequence[bool]) -> list[Span]:
        """Return the spans of the trained replies. `is_trained` has an element for each message."""
        is_reply = [message["role"] == "assistant" for message in self.messages]
        if self.template.has_tags and is_reply == is_trained:
            return self.tagged_spans
        spans = []
        for are_replies, indexes in groupby(range(len(is_reply)), is_reply.__getitem__):
            if are_replies:
                run = list(indexes)
                if any(is_trained[index] for index in run):
                    spans += self._spans_of_run(run, is_trained)
        return spans

    def _spans_of_run(self, run: list[int], is_trained: Sequence[bool]) -> list[Span]:
        """Return the trained spans of some consecutive replies. `run` has their indexes, and mostly just one."""
        first, last = run[0], run[-1]
        # The replies lie between the words of the message before them and of the message after them.
        earliest = self._words_of(first - 1)[1] if first else 0
        latest = self._words_of(last + 1)[0] if last + 1 < len(self.messages) else len(self.text)
        if self.template.has_tags:
            spans = [(start, stop) for start, stop in self.tagged_spans if earliest <= start < latest]
        else:
            start = self._start_of_reply(first, earliest, latest)
            stop = self._end_of_reply(last, start, latest)
            only_eos_follows = latest == len(self.text) and self.text[stop:].strip() == self.template.eos_token
            if only_eos_follows:
                stop = len(self.text.rstrip())
            spans = self._split_at_headers(start, stop) if len(run) > 1 else [(start, stop)]

        if all(is_trained[index] for index in run):
            return spans
        if len(spans) != len(run):
            raise Unusable("the chat template joins replies that follow each other, and only some are to be trained")
        return [span for index, span in zip(run, spans, strict=True) if is_trained[index]]

    def _start_of_reply(self, index: int, earliest: int, latest: int) -> int:
        """Return where the prompt for a reply ends. `earliest` is the end of the previous message's words."""
        turn_format = self._turn_format
        header = turn_format.header
        if index == 0:
            header_start = self.text.find(header, 0, latest) if header.strip() else -1
            if header_start < 0:
                raise Unusable("it opens with a reply, to which the chat template gives no header")
            return header_start + len(header)

        previous = self.messages[index - 1]
        if previous["role"] == "user" and isinstance(previous["content"], str):
            trailing_space = previous["content"][len(previous["content"].rstrip()) :]
            # The template may have kept that space, or trimmed it.
            for prompt in (trailing_space + turn_format.before_reply, turn_format.before_reply):
                if self.text.startswith(prompt, earliest) and (prompt.strip() or not trailing_space):
                    return earliest + len(prompt)
            if not trailing_space:
                return turn_format.match_end(turn_format.before_reply, self.text, earliest)

        start = turn_format.match_end(self._render_prompt(index), self.text, earliest)
        prompt_lacks_header = header.strip() and self.text.startswith(header, start)
        return start + len(header) if prompt_lacks_header else start

    def _render_prompt(self, index: int) -> str:
        """Return what the template would write after the previous message's words, to prompt for this reply."""
        # The previous message is enough to tell. A tool's results also need their call, and a question before that.
        first = index - 1
        while first and self.messages[first]["role"] == "tool":
            first -= 1
        recent = self.messages[first:index]
        if first and recent[0]["role"] != "user":
            recent = self.template.adapt([make_message("user", _QUESTION)]) + recent

        def render(messages: list[Message]) -> str:
            return self.template.render(messages, self.variables, add_prompt=True)

        text = render(recent)
        previous_words = locate_messages(recent, text, render).get(len(recent) - 1)
        if previous_words is None:
            raise self._left_out(index - 1)
        return text[previous_words[1] :]

    def _end_of_reply(self, index: int, start: int, latest: int) -> int:
        """Return where a reply ends, with its closing. `latest` is the start of the next message's words."""
        if "tool_calls" not in self.messages[index] and index in self._message_spans:
            return self._end_after_words(self._message_spans[index][1], latest)

        # There are no words to go by, so the reply ends with the last end token before the next message.
        turn_format = self._turn_format
        positions = {token: self.text.rfind(token, start, latest) for token in turn_format.end_tokens}
        stops = [position + len(token) for token, position in positions.items() if position >= 0]
        may_run_to_the_end = turn_format.is_open_ended and latest == len(self.text)
        if not stops and not may_run_to_the_end:
            raise Unusable("the chat template gives a reply without words no token to end it")
        stop = max(stops, default=latest)
        if turn_format.is_open_ended and not self.text.endswith(tuple(turn_format.closings), 0, stop):
            return stop + len(turn_format.leading_control_token(self.text[stop:latest]))
        return stop

    def _end_after_words(self, end_of_words: int, latest: int) -> int:
        """Return the end of the closing that follows a reply's words."""
        turn_format = self._turn_format
        following = self.text[end_of_words:latest]
        closing_start = latest - len(following.lstrip())
        for closing in turn_format.closings:
            if self.text.startswith(closing, closing_start):
                return closing_start + len(closing)
        other_closing = turn_format.leading_control_token(following)
        if not (other_closing or turn_format.is_open_ended):
            raise Unusable("the chat template does not end one of its replies as it ends others")
        return end_of_words + len(other_closing)

    def _split_at_headers(self, start: int, stop: int) -> list[Span]:
        """Cut the headers out of a span that holds several consecutive replies."""
        header = self._turn_format.header
        if not header.strip():
            return [(start, stop)]
        spans = []
        for match in re.compile(rf"\s*{re.escape(header)}").finditer(self.text, start, stop):
            spans.append((start, match.start()))
            start = match.end()
        return [*spans, (start, stop)]

    def _words_of(self, index: int) -> Span:
        if index not in self._message_spans:
            raise self._left_out(index)
        return self._message_spans[index]

    def _left_out(self, index: int) -> Unusable:
        return Unusable(f"the chat template leaves out its {self.messages[index]['role']} message, number {index + 1}")

    @cached_property
    def _message_spans(self) -> dict[int, Span]:
        return locate_messages(self.messages, self.text, lambda marked: self.template.render(marked, self.variables))

    @cached_property
    def _turn_format(self) -> TurnFormat:
        return self.get_turn_format()


@dataclass(frozen=True)
class Frame:
    """The text that a template writes around the messages of one sequence of roles, and where the replies lie in it.

    Most templates write the same *gaps* before, between and after the messages, whatever those say. The spans of the
    replies then follow from the lengths of the messages, which is much quicker than `ReplyFinder`.
    """

    gaps: list[str]
    encoded_gaps: list[bytes]
    edges: list[tuple[int, int]]  # Each start and end of a trained span, as the index of a gap and a byte within it.

    @classmethod
    def learn(
        cls, template: Template, turn_format: TurnFormat, roles: tuple[str, ...], is_trained: tuple[bool, ...]
    ) -> "Frame | None":
        """Learn a frame from made-up messages. Return None if what a message says could move an edge."""
        contents = [f"Message{index:09}Words" for index in range(len(roles))]
        messages = template.adapt(list(map(make_message, roles, contents)))
        try:
            text = template.render(messages, {})
            spans = ReplyFinder(template, lambda: turn_format, messages, {}, text, []).spans(is_trained)
            pieces = re.split(r"(Message\d{9}Words)", text)
            gaps = pieces[::2]
            encoded_gaps = [gap.encode() for gap in gaps]
        except (Unusable, UnicodeEncodeError):
            return None
        replies = [index for index, trained in enumerate(is_trained) if trained]
        if pieces[1::2] != contents or len(spans) != len(replies):
            return None

        gap_starts = list(accumulate(map(len, pieces), initial=0))[::2]
        edges = []
        for index, (start, stop) in zip(replies, spans, strict=True):  # Message `index` follows gap `index`.
            prompt = text[gap_starts[index] : start]
            closing = text[gap_starts[index + 1] : stop]
            has_usual_prompt = index > 0 and roles[index - 1] == "user" and prompt == turn_format.before_reply
            lies_within_gaps = _is_visible_prefix(prompt, gaps[index]) and _is_visible_prefix(closing, gaps[index + 1])
            if not (has_usual_prompt and lies_within_gaps):
                return None
            edges += [(index, len(prompt.encode())), (index + 1, len(closing.encode()))]
        return cls(gaps, encoded_gaps, edges)

    def fill(self, conversation: Conversation, text: str) -> Rendered | None:
        """Return a conversation with its trained spans, or None if it does not fit this frame.

        `text` is what the template has made of it. That has to be the gaps around its messages, trimmed or not.
        """
        contents = [message["content"] for message in conversation.messages]
        trimmed = list(map(str.strip, contents))
        encoded = conversation.plain_texts
        if not (encoded and all(trimmed)):
            return None
        if "".join(_interleave(self.gaps, contents)) != text:
            if "".join(_interleave(self.gaps, trimmed)) != text:
                return None
            encoded = list(map(str.encode, trimmed))
        parts = _interleave(self.encoded_gaps, encoded)
        starts = list(accumulate(map(len, parts), initial=0))
        return Rendered(b"".join(parts), [starts[2 * gap] + byte for gap, byte in self.edges], [])


def _is_visible_prefix(prefix: str, gap: str) -> bool:
    """Tell whether a gap begins with `prefix`, and that is more than white space."""
    return bool(prefix.strip()) and gap.startswith(prefix)


def _interleave(gaps: list[AnyStr], texts: list[AnyStr]) -> list[AnyStr]:
    """Put each text between two gaps."""
    parts = gaps + texts
    parts[::2] = gaps
    parts[1::2] = texts
    return parts
