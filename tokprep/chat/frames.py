"""A short cut for plain conversations. Most templates put the same text between the messages whatever they say."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import AnyStr

from tokprep.chat.conversation import Conversation, Rendered, Unusable
from tokprep.chat.replies import Replies
from tokprep.chat.template import Template
from tokprep.chat.turns import Turns, said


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
        if "".join(_between(self.gaps, words)) != text:
            if "".join(_between(self.gaps, trimmed)) != text:
                return None
            encoded = [*map(str.encode, trimmed)]
        parts = _between(self.gap_bytes, encoded)
        starts = [*accumulate(map(len, parts), initial=0)]
        return Rendered(b"".join(parts), [starts[2 * gap] + byte for gap, byte in self.edges], [])


def _opens(start: str, gap: str) -> bool:
    return bool(start.strip()) and gap.startswith(start)


def _between(gaps: list[AnyStr], texts: list[AnyStr]) -> list[AnyStr]:
    parts = gaps + texts
    parts[::2], parts[1::2] = gaps, texts
    return parts
