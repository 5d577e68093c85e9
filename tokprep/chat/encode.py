"""Giving each conversation its text, and the stretches of it that are trained."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import accumulate, chain, pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from tokprep.batch import Batch, replace_entries
from tokprep.chat.records import (
    REASONING_KEYS,
    Conversation,
    Message,
    Rendered,
    Span,
    Unusable,
    texts_of,
    with_strings,
)
from tokprep.chat.reply_spans import Frame, Replies, Turns, said, unused_character
from tokprep.chat.template import ChatSettings, Template, Watchdog
from tokprep.errors import TokprepError
from tokprep.inputs import Note, Records
from tokprep.schema import MASK
from tokprep.tables import Array, Status, count_up
from tokprep.tokenization.encoder import Encoder
from tokprep.tokenization.token_bytes import Speller, token_sizes

_LEFT_OUT = "The chat template leaves out the {} of a last reply. To train on those, set tokenizer.chat_template"
_role_of = itemgetter("role")


class Renderer:
    def __init__(self, settings: ChatSettings, date: str | None) -> None:
        self._settings = settings
        self._watchdog = Watchdog(settings.name)
        self._templates: dict[str, Template] = {
            name: Template(settings.templates[name], settings.special_tokens, date, self._watchdog)
            for name in ("default", "tool_use")
            if name in settings.templates
        }
        self._turns, self._frames = lru_cache(64)(self._learn_turns), lru_cache(1024)(self._learn_frame)

    def check(self, *, needs_mask: bool) -> list[str]:
        """Refuse a template whose replies could not be found. Gives warnings."""
        template, warnings = self._templates["default"], []
        if lacking := self._settings.lacking_tokens:
            warnings.append(
                f"The chat template writes {', '.join(lacking)}, which the tokenizer takes for plain text. If they are "
                f"meant as tokens, add them with 'tokenizer.extra_tokens=[{','.join(lacking)}]'."
            )
        with self._watchdog.watching(), suppress(Unusable):
            template.render(template.fitted([said("user", "Hello."), said("assistant", "Hello.")]), {})
        if needs_mask and not template.has_tags:
            try:
                with self._watchdog.watching():
                    turns = self._turns(template, "{}")
            except Unusable as error:
                raise TokprepError(
                    f"The replies cannot be told from the rest, as {error}. Set tokenizer.chat_template to a copy with "
                    "{% generation %} and {% endgeneration %} around each reply, or set source.train_on=all."
                ) from None
            if not turns.closings:
                warnings.append("The chat template has no token to end a reply, so the model will not learn to stop.")
        return warnings

    def render_all(self, found: Iterator[Records], *, trains_all: bool) -> Iterator[Records]:
        for records in found:
            with self._watchdog.watching():
                self._render_records(records, trains_all=trains_all)
            yield records

    def _render_records(self, records: Records, *, trains_all: bool) -> None:
        for place, conversation in enumerate(records.texts):
            if isinstance(conversation, Conversation) and conversation:
                self._watchdog.conversation = conversation
                try:
                    records.notes += [(place, note) for note in self.render(conversation, trains_all=trains_all)]
                    if not conversation.rendered.trained:
                        records.texts[place], records.skips[place] = b"", (Status.UNTRAINED, "")
                except Unusable as error:
                    records.texts[place], records.skips[place] = b"", (Status.DAMAGED, str(error))

    def render(self, conversation: Conversation, *, trains_all: bool) -> list[Note]:
        messages, variables, mark = conversation.messages, conversation.variables, ""
        conversation.has_special_text = self._has_special_text(conversation)
        if conversation.has_special_text and self._settings.keeps_special_text:
            mark = unused_character(conversation.decode())
            marked = rf"{mark}\g<0>{mark}"
            messages, variables = with_strings([messages, variables], lambda text: self._special.sub(marked, text))
        template = self._templates.get("tool_use" if "tools" in variables else "", self._templates["default"])
        messages = messages if conversation.plain_texts and template.takes_strings else template.fitted(messages)
        text, tagged = template.render_with_tags(messages, variables)
        rendered, notes = None, []
        if conversation.plain_texts and not (mark or trains_all or template.has_tags):
            frame = self._frames(template, (*map(_role_of, messages),), (*conversation.wanted,))
            rendered = frame and frame.fill(conversation, text)
        if not rendered:
            replies = Replies(
                template, partial(self._turns_with, template, variables), messages, variables, text, tagged
            )
            spans = [(0, len(text))] if trains_all else replies.spans(conversation.wanted)
            rendered = self._in_bytes(text, [span for span in spans if span[0] < span[1]], mark)
            notes = [Note("warning", _LEFT_OUT.format(part)) for part in _left_out(messages[-1], text)]
        conversation.rendered = rendered
        del conversation.messages, conversation.variables, conversation.plain_texts  # a chunk holds thousands
        return notes

    def _turns_with(self, template: Template, variables: dict[str, Any]) -> Turns:
        options = {key: value for key, value in variables.items() if key not in ("tools", "documents")}
        return self._turns(template, json.dumps(options) if options else "{}")

    def _learn_frame(self, template: Template, roles: tuple[str, ...], wanted: tuple[bool, ...]) -> Frame | None:
        return Frame.learn(template, self._turns(template, "{}"), roles, wanted)

    def _in_bytes(self, text: str, spans: list[Span], mark: str) -> Rendered:
        trained, as_text = [*chain.from_iterable(spans)], list[int]()
        if mark:
            pairs = re.finditer(f"{mark}(?:{self._special.pattern}){mark}", text)
            marks, as_text = [one.start() for one in re.finditer(mark, text)], [e for one in pairs for e in one.span()]
            trained, as_text = ([edge - bisect_left(marks, edge) for edge in some] for some in (trained, as_text))
            text = text.replace(mark, "")
        try:
            return Rendered(text.encode(), byte_offsets(text, trained), byte_offsets(text, as_text))
        except UnicodeEncodeError:
            raise Unusable("the chat template makes a lone surrogate of it") from None

    def _learn_turns(self, template: Template, options: str) -> Turns:
        return Turns(template, json.loads(options), self._settings.added_tokens)

    def _has_special_text(self, text: bytes) -> bool:
        """Looking for one byte is many times as fast as the pattern."""
        return any(map(text.__contains__, self._first_bytes)) and bool(self._special_bytes.search(text))

    @cached_property
    def _first_bytes(self) -> set[int]:
        return {token.encode()[0] for token in self._settings.control_tokens}

    @cached_property
    def _special(self) -> re.Pattern[str]:
        tokens = sorted(self._settings.control_tokens, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    @cached_property
    def _special_bytes(self) -> re.Pattern[bytes]:
        return re.compile(self._special.pattern.encode())


def byte_offsets(text: str, places: list[int]) -> list[int]:
    """The places are in order.

    >>> byte_offsets("déjà vu", [1, 2, 7])
    [1, 3, 9]
    """
    if text.isascii():
        return places
    return [*accumulate(len(text[start:stop].encode()) for start, stop in pairwise([0, *places]))]


def _left_out(last: Message, text: str) -> Iterator[str]:
    """Many templates drop the reasoning of earlier replies, as they do in use. From the last, that is a loss."""
    if last["role"] == "assistant":
        calls: list[Any] = [call.get("function", call).get("name") for call in last.get("tool_calls", ())]
        reasoning = [last[key] for key in REASONING_KEYS if key in last]
        for name, parts in (("words", texts_of(last)), ("reasoning", reasoning), ("tool calls", calls)):
            for part in filter(None, parts):
                # A template may tidy the tags around reasoning, so a stretch from near the start stands for all.
                if part.strip().removeprefix("<think>").lstrip()[:40].partition("\n")[0].partition("<")[0] not in text:
                    yield name


class ChatEncoder:
    """It has the same engines and guards as the encoder of plain text, but matches special tokens and adds none."""

    def __init__(self, plain: Encoder) -> None:
        self._resolved, self._trust = plain.resolved, plain.trust_remote_code
        self._whole = Encoder(plain.resolved.matching_special_tokens(), False, False, plain.engine, self._trust)
        self._as_text = Encoder(plain.resolved, False, False, "reference", self._trust)

    def encode(self, conversations: Sequence[Conversation], audit: Sequence[int] = ()) -> Batch:
        rendered = [one.rendered for one in conversations]
        batch = self._masked(self._whole, rendered, audit)
        if places := [place for place, one in enumerate(rendered) if one.as_text]:
            again = Batch.join([self._in_pieces(rendered[place]) for place in places])
            batch = replace_entries(batch, np.array(places), again)
        batch.table["special_text"] = [one.has_special_text for one in conversations]
        return batch

    def _in_pieces(self, whole: Rendered) -> Batch:
        """As `apply_chat_template` does with `sanitize_control_tokens`: each special token's text goes by itself."""
        pieces = []
        for number, (start, stop) in enumerate(pairwise([0, *whole.as_text, len(whole.text)])):
            if start < stop:
                encoder, text = self._as_text if number % 2 else self._whole, whole.text[start:stop]
                edges = [min(max(edge, start), stop) - start for edge in whole.trained]
                edges = [
                    edge for span in zip(edges[::2], edges[1::2], strict=True) if span[0] < span[1] for edge in span
                ]
                # After a line break, a piece gets none of the space that some tokenizers put before a text.
                after_break = self._masked(encoder, [Rendered(b"\n" + text, [edge + 1 for edge in edges], [])])
                lead, rest = after_break.split(len(self._line_break))
                is_clean = number and np.array_equal(lead.ids, self._line_break)
                pieces.append(rest if is_clean else self._masked(encoder, [Rendered(text, edges, [])]))
        joined = Batch.join(pieces)
        table = Batch.of([[]]).table
        table["length"] = len(joined.ids)
        return Batch(joined.ids, table, joined.columns)

    def _masked(self, encoder: Encoder, rendered: Sequence[Rendered], audit: Sequence[int] = ()) -> Batch:
        """A token is trained if it overlaps a trained stretch."""
        texts = [one.text for one in rendered]
        batch, sizes = encoder.encode(texts, audit), np.fromiter(map(len, texts), np.int64, len(texts))
        firsts = np.cumsum(sizes) - sizes
        if all(one.trained == [0, len(one.text)] for one in rendered):
            return Batch(batch.ids, batch.table, {MASK.name: np.ones(len(batch.ids), MASK.dtype)})
        starts, stops = self._offsets(encoder, batch, texts, firsts)
        edges = np.fromiter(chain.from_iterable(one.trained for one in rendered), np.int64)
        edges += np.repeat(firsts, [len(one.trained) for one in rendered])
        opened, closed = stops.searchsorted(edges[::2], "right"), starts.searchsorted(edges[1::2])
        mask = np.zeros(len(batch.ids), MASK.dtype)
        for first, stop in zip(opened.tolist(), closed.tolist(), strict=True):
            mask[first:stop] = 1
        return Batch(batch.ids, batch.table, {MASK.name: mask})

    def _offsets(self, encoder: Encoder, batch: Batch, texts: Sequence[bytes], firsts: Array) -> tuple[Array, Array]:
        """Where each token starts and ends in all the texts together.

        The fast engine does not tell, but tokens that spell their text do. The others go to the reference engine.
        """
        sizes = np.diff(firsts, append=firsts[-1] + len(texts[-1]))
        if self._token_sizes is not None:
            edges = np.zeros(len(batch.ids) + 1, np.int64)
            np.cumsum(self._token_sizes.take(batch.ids), out=edges[1:])
            starts, stops, spells = edges[:-1], edges[1:], np.diff(edges[batch.offsets]) == sizes
        else:
            spelled, edges = self._speller.spellings.join(batch.ids)
            if self._speller.adds_space:
                spelled, edges = self._without_added_spaces(batch, texts, spelled, edges)
            starts, stops = edges[:-1], np.maximum(edges[1:], edges[:-1] + 1)
            spans = zip(pairwise(edges[batch.offsets].tolist()), texts, strict=True)
            spells = np.array([spelled[start:stop].tobytes() == text for (start, stop), text in spans])
        if spells.all():
            return starts, stops
        shifts = np.repeat(firsts - edges[batch.offsets[:-1]], batch.table["length"])
        starts, stops = starts + shifts, stops + shifts
        for place in np.flatnonzero(~spells).tolist():
            found = np.array(encoder.offsets(texts[place]), np.int64).reshape(-1, 2)
            in_bytes = np.array(byte_offsets(decoded := texts[place].decode(), [*range(len(decoded) + 1)]))
            own = slice(*batch.offsets[place : place + 2])
            starts[own], stops[own] = firsts[place] + np.maximum.accumulate(in_bytes[found]).T
        return starts, stops

    def _without_added_spaces(
        self, batch: Batch, texts: Sequence[bytes], spelled: Array, edges: Array
    ) -> tuple[Array, Array]:
        """Llama-type tokenizers put a space before a text, and some also after each added token."""
        is_added, lengths = self._speller.is_added[batch.ids], batch.table["length"]
        is_first = count_up(lengths) == 0
        opens = (is_first | np.append(False, is_added[:-1])) & ~is_added
        opens &= spelled.take(edges[:-1], mode="clip") == ord(" ")
        excess = np.diff(edges[batch.offsets]) - np.fromiter(map(len, texts), np.int64, len(texts))
        counts = np.diff(np.append(0, np.cumsum(opens))[batch.offsets])
        opens &= np.repeat(excess == counts, lengths) | (is_first & np.repeat(excess == 1, lengths))
        return np.delete(spelled, edges[:-1][opens]), edges - np.append(0, np.cumsum(opens))

    @cached_property
    def _token_sizes(self) -> Array | None:
        return None if self._whole.why_slow else token_sizes(self._resolved)

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self._resolved, self._trust)

    @cached_property
    def _line_break(self) -> Array:
        return self._whole.encode([b"\n"]).ids
