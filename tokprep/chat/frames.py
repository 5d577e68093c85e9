"""Finds the replies in plain conversations quickly, with the same result as the search in `reply_spans.py`.

That search runs once for each sequence of roles, on made-up messages. Its result serves all conversations that fit.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import AnyStr

from tokprep.chat.records import Conversation, Rendered, Unusable
from tokprep.chat.reply_spans import ReplyFinder, byte_offsets, merged
from tokprep.chat.template import Span, Template, make_message
from tokprep.chat.turn_format import TurnFormat


@dataclass(frozen=True)
class Frame:
    """The text that a template writes around the messages of one sequence of roles, and where the replies lie in it.

    Most templates write the same *gaps* before, between and after the messages, whatever those say. A text that
    fits a frame has all its messages, and its replies follow from their lengths. That is much quicker than a search.
    """

    gaps: list[str]
    encoded_gaps: list[bytes]
    edges: list[tuple[int, int]]  # Each start and end of a trained span, as the index of a gap and a byte within it.
    tag_edges: list[tuple[int, int]]  # The same for the spans between `{% generation %}` tags, if there are any.

    @classmethod
    def learn(
        cls,
        template: Template,
        get_turn_format: Callable[[], TurnFormat],
        roles: tuple[str, ...],
        is_trained: tuple[bool, ...],
    ) -> "Frame | None":
        """Learn a frame from made-up messages. Return None if what a message says could move an edge."""
        contents = [f"Message{index:09}Words" for index in range(len(roles))]
        messages = template.adapt(list(map(make_message, roles, contents)))
        try:
            text, tagged_spans = template.render_with_tags(messages, {})
            finder = ReplyFinder(template, get_turn_format, messages, {}, text, tagged_spans)
            trained_runs = [run for run in finder.runs if any(is_trained[index] for index in run)]
            spans = merged([span for run in trained_runs for span in finder.spans(run, is_trained)])
            pieces = re.split(r"(Message\d{9}Words)", text)
            gaps = pieces[::2]
            encoded_gaps = [gap.encode() for gap in gaps]
        except (Unusable, UnicodeEncodeError):
            return None
        if pieces[1::2] != contents:
            return None
        replies = [index for index, trained in enumerate(is_trained) if trained]
        gap_starts = list(accumulate(map(len, pieces), initial=0))[::2]

        def edges_of(spans: list[Span]) -> list[tuple[int, int]] | None:
            if len(spans) != len(replies):
                return None
            edges = []
            for index, (start, stop) in zip(replies, spans, strict=True):  # Message `index` follows gap `index`.
                prompt = text[gap_starts[index] : start]
                closing = text[gap_starts[index + 1] : stop]
                lies_within_gaps = (
                    gap_starts[index] <= start
                    and gap_starts[index + 1] <= stop
                    and gaps[index].startswith(prompt)
                    and gaps[index + 1].startswith(closing)
                )
                if not lies_within_gaps:
                    return None
                if not template.has_tags:
                    follows_user = index > 0 and roles[index - 1] == "user"
                    has_usual_prompt = follows_user and prompt == get_turn_format().before_reply
                    if not (has_usual_prompt and prompt.strip() and closing.strip()):
                        return None
                edges += [(index, len(prompt.encode())), (index + 1, len(closing.encode()))]
            return edges

        edges = edges_of(spans)
        tag_edges = edges_of(merged(tagged_spans)) if template.has_tags and replies else []
        if edges is None or tag_edges is None:
            return None
        return cls(gaps, encoded_gaps, edges, tag_edges)

    def fill(self, conversation: Conversation, text: str, tagged_spans: list[Span]) -> Rendered | None:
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
        if self.tag_edges:
            # A template may place its tags by what a message says, which a frame knows nothing of.
            tagged = byte_offsets(text, [edge for span in merged(tagged_spans) for edge in span])
            if tagged != [starts[2 * gap] + byte for gap, byte in self.tag_edges]:
                return None
        return Rendered(b"".join(parts), [starts[2 * gap] + byte for gap, byte in self.edges], [])


def _interleave(gaps: list[AnyStr], texts: list[AnyStr]) -> list[AnyStr]:
    """Put each text between two gaps."""
    parts = gaps + texts
    parts[::2] = gaps
    parts[1::2] = texts
    return parts
