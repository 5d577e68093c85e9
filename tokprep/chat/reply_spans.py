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

2. `ReplyFinder` locates the words of each message. A reply lies between the words of its neighbours.

>>> finder = ReplyFinder(template, lambda: turn_format, messages, {}, text, [])
>>> [(start, stop)] = finder.surroundings([1])
>>> text[start:stop]
'<end> <assistant>At noon.<end> '

3. The reply starts after `before_reply`, and stops after the token that closes it.

>>> [(start, stop)] = finder.spans([1], is_trained=[False, True])
>>> text[start:stop]
'At noon.<end>'

Only the text next to a message is ever compared. Many templates write earlier turns differently from the last one, so
the text of a conversation need not begin with the text of its first messages. Where an edge is not certain,
`Unusable` is raised.

`frames.py` has a short cut for plain conversations.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import Any

from tokprep.chat.locating import locate_messages, split_off_reasoning
from tokprep.chat.records import SYSTEM_ROLES, Message, Unusable
from tokprep.chat.template import Span, Template, make_message
from tokprep.chat.turn_format import PROBE_QUESTION, TurnFormat


def merged(spans: list[Span]) -> list[Span]:
    """Sort spans, and join those that touch."""
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined


def byte_offsets(text: str, positions: list[int]) -> list[int]:
    """Convert ascending positions in a text from characters to bytes of UTF-8.

    >>> byte_offsets("déjà vu", [1, 2, 7])
    [1, 3, 9]
    """
    if text.isascii():
        return positions
    return list(accumulate(len(text[start:stop].encode()) for start, stop in pairwise([0, *positions])))


@dataclass
class ReplyFinder:
    """Finds the replies in one rendered conversation. A *run* has the indexes of consecutive replies, mostly one."""

    template: Template
    get_turn_format: Callable[[], TurnFormat]  # It is not called if the template's tags are all that is needed.
    messages: list[Message]
    variables: Mapping[str, Any]
    text: str
    tagged_spans: list[Span]  # What lies between `{% generation %}` tags.

    @cached_property
    def positions(self) -> dict[int, Span] | None:
        """Where the words of each message are, as `locate_messages` returns it."""
        return locate_messages(self.messages, self.text, lambda marked: self.template.render(marked, self.variables))

    @cached_property
    def runs(self) -> list[list[int]]:
        groups = groupby(range(len(self.messages)), lambda index: self.messages[index]["role"] == "assistant")
        return [list(indexes) for are_replies, indexes in groups if are_replies]

    def surroundings(self, run: list[int]) -> list[Span]:
        """Return the spans in which all of a run has to lie, if it is in the text at all."""
        if self.positions is None:
            return [(0, len(self.text))]
        return [self._between_neighbours(run), *self._moved_words(run)]

    def spans(self, run: list[int], is_trained: Sequence[bool]) -> list[Span]:
        """Return the trained spans of a run. `is_trained` has an element for each message."""
        earliest, latest = self._between_neighbours(run)
        moved_words = self._moved_words(run)
        if self.template.has_tags:
            spans = self.tagged_spans_in([(earliest, latest)])
            if not self.template.has_exact_tags:
                spans = self._without_headers(spans, run, earliest, latest)
            moved = self.tagged_spans_in(moved_words)
        else:
            start = self._start_of_reply(run[0], earliest, latest)
            stop = self._end_of_reply(run[-1], start, latest)
            only_eos_follows = latest == len(self.text) and self.text[stop:].strip() == self.template.eos_token
            if only_eos_follows:
                stop = len(self.text.rstrip())
            spans = self._split_into_turns(run, start, stop)
            moved = [(start, self._end_of_closing(stop) or stop) for start, stop in moved_words]

        if all(is_trained[index] for index in run):
            return spans + moved
        if len(spans) != len(run) or moved:
            raise Unusable("the chat template joins replies that follow each other, and only some are to be trained")
        return [span for index, span in zip(run, spans, strict=True) if is_trained[index]]

    def tagged_spans_in(self, regions: list[Span]) -> list[Span]:
        """Return the tagged spans that overlap some parts of the text."""
        spans = []
        for start, stop in regions:
            first = bisect_right(self.tagged_spans, start, key=itemgetter(1))
            spans += self.tagged_spans[first : bisect_left(self.tagged_spans, stop, key=itemgetter(0))]
        return spans

    def _between_neighbours(self, run: list[int]) -> Span:
        """Return the span from the words of the message before a run to those of the message after it."""
        previous = self._neighbour(range(run[0] - 1, -1, -1))
        following = self._neighbour(range(run[-1] + 1, len(self.messages)))
        earliest = 0 if previous is None else self._located[previous][1]
        latest = len(self.text) if following is None else self._located[following][0]
        if latest < earliest:
            raise Unusable("the chat template does not print its messages in their order")
        return earliest, latest

    def _neighbour(self, indexes: range) -> int | None:
        """Return the first of these messages that the template prints in its place, and that is not a reply."""
        for index in indexes:
            role = self.messages[index]["role"]
            if role in SYSTEM_ROLES and not self._is_in_place(index):
                continue
            if role != "assistant":
                if index not in self._located:
                    raise Unusable(f"the chat template leaves out message {index + 1}, which is empty")
                return index
        return None

    def _is_in_place(self, index: int) -> bool:
        """Tell whether a message is printed after the one before it, and before the one after it."""
        if index not in self._located:
            return False
        ends = [self._located[other][1] for other in (index - 1, index, index + 1) if other in self._located]
        return ends == sorted(ends)

    def _moved_words(self, run: list[int]) -> list[Span]:
        """Return the spans of a run's words that the template prints elsewhere, as after the result of a call."""
        earliest, latest = self._between_neighbours(run)
        spans = []
        for index in run:
            if index not in self._located:
                continue
            _, stop = self._located[index]
            if not earliest <= stop <= latest:
                _, words = split_off_reasoning(self.messages[index])
                spans.append((stop - len(words), stop))
        return spans

    def _start_of_reply(self, index: int, earliest: int, latest: int) -> int:
        """Return where the prompt for a reply ends. `earliest` is the end of the previous message's words."""
        turn_format = self._turn_format
        previous = self._neighbour(range(index - 1, -1, -1))
        if previous is None:
            first_header = self._find_header(0, latest)
            if not first_header:
                raise Unusable("it opens with a reply, to which the chat template gives no header")
            return first_header[1]

        call = self._last_reply_before(previous)
        if call in self._located and earliest < self._located[call][1] <= latest:
            # The words beside a call are printed after its result, and this reply follows those.
            start = self._end_of_closing(self._located[call][1]) or self._located[call][1]
            header_end, lacking = turn_format.align(turn_format.header.lstrip(), self.text, start)
            return turn_format.align(" ", self.text, start).end if lacking else header_end

        content = self.messages[previous]["content"]
        if self.messages[previous]["role"] == "user" and isinstance(content, str):
            # The template may have kept the white space at the end of the question, or trimmed it.
            trailing_space = content[len(content.rstrip()) :]
            for prompt in (trailing_space + turn_format.before_reply, turn_format.before_reply):
                if self.text.startswith(prompt, earliest) and (prompt.strip() or not trailing_space):
                    return earliest + len(prompt)
            start, unmatched = turn_format.align(turn_format.before_reply, self.text, earliest)
            if not trailing_space and (not unmatched or self._find_header(earliest, start)):
                return start
        return self._end_of_prompt(index, previous, earliest, latest)

    def _end_of_prompt(self, index: int, previous: int, earliest: int, latest: int) -> int:
        """Find the start of a reply by rendering the prompt for it, as after a tool's result. This is slower."""
        turn_format = self._turn_format
        header = turn_format.header.strip()
        start, unmatched = turn_format.align(self._render_prompt(previous, add_prompt=True), self.text, earliest)
        if header:
            header_end, lacking = turn_format.align(turn_format.header.lstrip(), self.text, start)
            if not lacking and not self._find_header(earliest, start):  # The prompt has no header, and the text has.
                return header_end
        if turn_format.prompt_tail.endswith(unmatched) or self._find_header(earliest, start):
            return start

        # The text has left the prompt before the header. So either that comes later, or this reply has none.
        end_of_words = self._located.get(index, (latest, latest))[1]
        if later_header := self._find_header(start, min(end_of_words, latest)):
            return later_header[1]
        previous_turn = self._render_prompt(previous, add_prompt=False)
        if turn_format.align(previous_turn, self.text, earliest).rest.removesuffix(header):
            raise Unusable(f"it is not certain where the chat template starts the reply in message {index + 1}")
        return start

    def _last_reply_before(self, index: int) -> int:
        """Return the index of the last reply before a message, or -1."""
        return next((other for other in range(index, -1, -1) if self.messages[other]["role"] == "assistant"), -1)

    def _find_header(self, start: int, stop: int) -> Span | None:
        """Return the first header of a reply between two positions, or None if there is none."""
        header = self._turn_format.header.lstrip()
        position = self.text.find(header[0], start, stop) if header else -1
        while position >= 0:
            end, lacking = self._turn_format.align(header, self.text, position)
            if not lacking and not self.text[stop:end].strip():
                return position, end
            position = self.text.find(header[0], position + 1, stop)
        return None

    def _render_prompt(self, index: int, *, add_prompt: bool) -> str:
        """Return what the template writes after the words of a message if the conversation ends there."""
        # That message is enough to tell. A tool's results also need their call, and a question before that.
        first = index
        while first and self.messages[first]["role"] == "tool":
            first -= 1
        recent = self.messages[first : index + 1]
        if first and recent[0]["role"] != "user":
            recent = self.template.adapt([make_message("user", PROBE_QUESTION)]) + recent

        def render(messages: list[Message]) -> str:
            return self.template.render(messages, self.variables, add_prompt=add_prompt)

        text = render(recent)
        words = (locate_messages(recent, text, render) or {}).get(len(recent) - 1)
        if words is None:
            raise Unusable(f"it is not certain where the chat template starts the reply to message {index + 1}")
        return text[words[1] :]

    def _end_of_reply(self, index: int, start: int, latest: int) -> int:
        """Return where a reply ends, with its closing. `latest` is the start of the next message's words."""
        if "tool_calls" not in self.messages[index] and index in self._located:
            return self._end_after_words(self._located[index][1], latest)

        # There are no words to go by, so the reply ends with the last end token before the next message.
        turn_format = self._turn_format
        is_last = latest == len(self.text)
        if is_last:
            latest = max(len(turn_format.without_unasked_prompt(self.text)), start)
        positions = {token: self.text.rfind(token, start, latest) for token in turn_format.end_tokens}
        stops = [position + len(token) for token, position in positions.items() if position >= 0]
        if stops:
            stop = max(stops)
            lacks_closing = turn_format.is_open_ended and not self.text.endswith(tuple(turn_format.closings), 0, stop)
            return stop + len(turn_format.leading_control_token(self.text[stop:latest])) if lacks_closing else stop

        if is_last and (turn_format.is_open_ended or turn_format.are_calls_open_ended):
            return latest
        opener = turn_format.result_opener.strip()
        if opener and turn_format.are_calls_open_ended and opener in self.text[start:latest]:
            stop = self.text.rfind(opener, start, latest)
            return stop + len(opener) if turn_format.is_open_ended else stop
        raise Unusable("the chat template gives a reply without words no token to end it")

    def _end_after_words(self, end_of_words: int, latest: int) -> int:
        """Return the end of the closing that follows a reply's words."""
        if stop := self._end_of_closing(end_of_words):
            return stop
        turn_format = self._turn_format
        other_closing = turn_format.leading_control_token(self.text[end_of_words:latest])
        if not (other_closing or turn_format.is_open_ended):
            raise Unusable("the chat template does not end one of its replies as it ends others")
        return end_of_words + len(other_closing)

    def _end_of_closing(self, end_of_words: int) -> int | None:
        """Return the end of one of the usual closings, if it follows here."""
        for closing in self._turn_format.closings:
            stop, lacking = self._turn_format.align(closing, self.text, end_of_words)
            if not lacking:
                return stop
        return None

    def _without_headers(self, tagged_spans: list[Span], run: list[int], earliest: int, latest: int) -> list[Span]:
        """Cut the header off the tagged spans of each reply in a run."""
        first_start = self._start_of_reply(run[0], earliest, latest)
        if header := self._find_header(earliest, first_start):
            first_start = header[1]  # The tags decide on the rest of the prompt, such as `<think>`.
        spans: list[Span] = []
        for start, stop in tagged_spans:
            header = self._find_header(start, stop) if spans and len(run) > 1 else None
            opens_with_header = header and not self.text[start : header[0]].strip()
            reply_start = header[1] if header and opens_with_header else max(start, first_start)
            if reply_start < stop:
                spans.append((reply_start, stop))
        return spans

    def _split_into_turns(self, run: list[int], start: int, stop: int) -> list[Span]:
        """Cut the span of a run into the turns that the template has made of it, without their headers."""
        if len(run) == 1 and len(self.messages[run[0]]) == 2:  # It has no calls or reasoning to make a turn of.
            return [(start, stop)]
        turns = self._split_where_model_stops(start, stop)
        if len(turns) < len(run):  # The template closes earlier replies differently from the last, or not at all.
            turns = self._split_at_headers(start, stop)
        if len(turns) <= len(run):
            return turns
        # A turn that the template has added, and that has nothing but its closing, would teach an empty reply.
        return [(start, stop) for start, stop in turns if self._end_of_closing(start) != stop]

    def _split_where_model_stops(self, start: int, stop: int) -> list[Span]:
        """Cut out each header that follows the end of a turn. The model writes any other header within a reply."""
        closing = self._turn_format.last_closing
        spans = []
        position = self.text.find(closing, start, stop) if closing else -1
        while position >= 0:
            end_of_turn = position + len(closing)
            header = self._find_header(end_of_turn, stop)
            if header and not self.text[end_of_turn : header[0]].strip():
                spans.append((start, end_of_turn))
                start = header[1]
            position = self.text.find(closing, end_of_turn, stop)
        return [*spans, (start, stop)]

    def _split_at_headers(self, start: int, stop: int) -> list[Span]:
        """Cut the headers out of a span that holds several consecutive replies."""
        spans = []
        while header := self._find_header(start, stop):
            reply = self.text[start : header[0]].rstrip()
            ends = [reply.rfind(token) + len(token) for token in self._turn_format.end_tokens if token in reply]
            spans.append((start, start + max(ends, default=len(reply))))
            start = header[1]
        return [*spans, (start, stop)]

    @property
    def _located(self) -> dict[int, Span]:
        if self.positions is None:
            raise Unusable("the chat template changes its messages so that they cannot be found")
        return self.positions

    @cached_property
    def _turn_format(self) -> TurnFormat:
        return self.get_turn_format()
