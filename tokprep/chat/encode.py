"""Turns conversations into ids and a loss mask, in two steps.

`Renderer` runs as records are read, so that a conversation which the template refuses counts as a damaged record. It
gives each one its text and its trained spans. `ChatEncoder` runs after the transforms. It tokenizes that text, and
marks each token that overlaps a trained span.
"""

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

from tokprep.batch import MASK, Batch, replace_entries
from tokprep.chat.records import REASONING_KEYS, Conversation, Message, Rendered, Unusable, map_strings, texts_of
from tokprep.chat.reply_spans import Frame, ReplyFinder, TurnFormat, unused_character
from tokprep.chat.template import ChatSettings, Span, Template, Watchdog, make_message
from tokprep.errors import TokprepError
from tokprep.inputs import Note, Records
from tokprep.tables import Array, Status, count_up
from tokprep.tokenization.encoder import Encoder
from tokprep.tokenization.token_bytes import Speller, token_sizes

_LEFT_OUT = "The chat template leaves out the {} of a last reply. To train on those, set tokenizer.chat_template"
_role_of = itemgetter("role")


class Renderer:
    """Gives conversations their text, and the spans of it that are trained."""

    def __init__(self, settings: ChatSettings, date: str | None) -> None:
        self._settings = settings
        self._watchdog = Watchdog(settings.name)
        self._templates = {
            name: Template(settings.templates[name], settings.special_tokens, date, self._watchdog)
            for name in ("default", "tool_use")
            if name in settings.templates
        }
        self._cached_turn_format = lru_cache(64)(self._learn_turn_format)
        self._cached_frame = lru_cache(1024)(self._learn_frame)

    def check(self, *, needs_mask: bool) -> list[str]:
        """Try the template before a job starts, and return warnings. One that cannot work is refused."""
        template = self._templates["default"]
        with self._watchdog.watching(), suppress(Unusable):
            template.render(template.adapt([make_message("user", "Hello."), make_message("assistant", "Hello.")]), {})

        warnings = []
        if missing := self._settings.missing_tokens:
            warnings.append(
                f"The chat template writes {', '.join(missing)}, which the tokenizer takes for plain text. If they are "
                f"meant as tokens, add them with 'tokenizer.extra_tokens=[{','.join(missing)}]'."
            )
        if needs_mask and not template.has_tags:
            try:
                with self._watchdog.watching():
                    turn_format = self._turn_format(template, {})
            except Unusable as error:
                raise TokprepError(
                    f"The replies cannot be told from the rest, as {error}. Set tokenizer.chat_template to a copy with "
                    "{% generation %} and {% endgeneration %} around each reply, or set source.train_on=all."
                ) from None
            if not turn_format.closings:
                warnings.append("The chat template has no token to end a reply, so the model will not learn to stop.")
        return warnings

    def render_all(self, blocks: Iterator[Records], *, trains_all: bool) -> Iterator[Records]:
        """Render the conversations in each block. One that is unusable, or has nothing to train on, is skipped."""
        for records in blocks:
            with self._watchdog.watching():
                self._render_block(records, trains_all=trains_all)
            yield records

    def _render_block(self, records: Records, *, trains_all: bool) -> None:
        for index, conversation in enumerate(records.texts):
            if not (isinstance(conversation, Conversation) and conversation):
                continue
            self._watchdog.conversation = conversation
            try:
                notes = self.render(conversation, trains_all=trains_all)
            except Unusable as error:
                records.texts[index] = b""
                records.skips[index] = Status.DAMAGED, str(error)
                continue
            if notes:
                records.notes += [(index, note) for note in notes]
            if not conversation.rendered.trained:
                records.texts[index] = b""
                records.skips[index] = Status.UNTRAINED, ""

    def render(self, conversation: Conversation, *, trains_all: bool) -> list[Note]:
        """Set `conversation.rendered`, and return warnings about it. Its messages are deleted, to save memory."""
        messages = conversation.messages
        variables = conversation.variables

        # Marks around each control token that a message quotes tell it apart from those that the template writes.
        mark = ""
        conversation.has_special_text = self._has_control_token(conversation)
        if conversation.has_special_text and self._settings.keeps_special_text:
            mark = unused_character(conversation.decode())
            add_marks = partial(self._control_token.sub, rf"{mark}\g<0>{mark}")
            messages, variables = map_strings([messages, variables], add_marks)

        template = self._templates["tool_use" if "tools" in variables and "tool_use" in self._templates else "default"]
        if not (conversation.plain_texts and template.takes_strings):
            messages = template.adapt(messages)
        text, tagged_spans = template.render_with_tags(messages, variables)

        rendered = None
        notes = []
        if conversation.plain_texts and not (mark or trains_all or template.has_tags):
            frame = self._cached_frame(template, tuple(map(_role_of, messages)), tuple(conversation.is_trained))
            rendered = frame and frame.fill(conversation, text)
        if not rendered:
            get_turn_format = partial(self._turn_format, template, variables)
            finder = ReplyFinder(template, get_turn_format, messages, variables, text, tagged_spans)
            spans = [(0, len(text))] if trains_all else finder.spans(conversation.is_trained)
            rendered = self._in_bytes(text, spans, mark)
            notes = [Note("warning", _LEFT_OUT.format(part)) for part in _parts_left_out(messages[-1], text)]

        conversation.rendered = rendered
        del conversation.messages, conversation.variables, conversation.plain_texts  # A chunk holds thousands.
        return notes

    def _turn_format(self, template: Template, variables: dict[str, Any]) -> TurnFormat:
        """Return a template's turn format. A variable such as `enable_thinking` may change it, and the tools do not."""
        options = {key: value for key, value in variables.items() if key not in ("tools", "documents")}
        return self._cached_turn_format(template, json.dumps(options) if options else "{}")

    def _learn_turn_format(self, template: Template, options_json: str) -> TurnFormat:
        return TurnFormat(template, json.loads(options_json), self._settings.added_tokens)

    def _learn_frame(self, template: Template, roles: tuple[str, ...], is_trained: tuple[bool, ...]) -> Frame | None:
        return Frame.learn(template, self._turn_format(template, {}), roles, is_trained)

    def _in_bytes(self, text: str, trained_spans: list[Span], mark: str) -> Rendered:
        """Take the marks out of a text, encode it as UTF-8, and convert its spans from characters to bytes."""
        trained = [edge for start, stop in trained_spans if start < stop for edge in (start, stop)]
        literal = []
        if mark:
            quoted_tokens = re.finditer(f"{mark}(?:{self._control_token.pattern}){mark}", text)
            literal = [edge for match in quoted_tokens for edge in match.span()]
            # Each edge moves left by the number of marks before it.
            marks = [match.start() for match in re.finditer(mark, text)]
            trained = [edge - bisect_left(marks, edge) for edge in trained]
            literal = [edge - bisect_left(marks, edge) for edge in literal]
            text = text.replace(mark, "")
        try:
            return Rendered(text.encode(), _byte_offsets(text, trained), _byte_offsets(text, literal))
        except UnicodeEncodeError:
            raise Unusable("the chat template makes a lone surrogate of it") from None

    def _has_control_token(self, text: bytes) -> bool:
        # Looking for one byte is many times as fast as the pattern.
        return any(map(text.__contains__, self._first_bytes)) and bool(self._encoded_control_token.search(text))

    @cached_property
    def _first_bytes(self) -> set[int]:
        return {token.encode()[0] for token in self._settings.control_tokens}

    @cached_property
    def _control_token(self) -> re.Pattern[str]:
        tokens = sorted(self._settings.control_tokens, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")  # The second pattern never matches.

    @cached_property
    def _encoded_control_token(self) -> re.Pattern[bytes]:
        return re.compile(self._control_token.pattern.encode())


def _byte_offsets(text: str, positions: list[int]) -> list[int]:
    """Convert ascending positions in a text from characters to bytes of UTF-8.

    >>> _byte_offsets("déjà vu", [1, 2, 7])
    [1, 3, 9]
    """
    if text.isascii():
        return positions
    return list(accumulate(len(text[start:stop].encode()) for start, stop in pairwise([0, *positions])))


def _parts_left_out(last_message: Message, text: str) -> Iterator[str]:
    """Name the parts of a final reply that the template has not printed.

    Earlier replies are not checked, because many templates drop their reasoning on purpose.
    """
    if last_message["role"] != "assistant":
        return
    parts: dict[str, list[Any]] = {
        "words": texts_of(last_message),
        "reasoning": [last_message[key] for key in REASONING_KEYS if key in last_message],
        "tool calls": [call.get("function", call).get("name") for call in last_message.get("tool_calls", ())],
    }
    for name, strings in parts.items():
        for string in filter(None, strings):
            # A template may tidy the tags around reasoning, so only the first few words are looked for.
            opening = string.strip().removeprefix("<think>").lstrip()[:40]
            if opening.partition("\n")[0].partition("<")[0] not in text:
                yield name


class ChatEncoder:
    """Encodes rendered conversations.

    It has the same engines and guards as the encoder of plain text. Unlike that, it turns the text of a special token
    into its id, and adds no BOS or EOS, because the template writes those.
    """

    def __init__(self, plain_encoder: Encoder) -> None:
        self._tokenizer = plain_encoder.resolved
        self._trust_remote_code = plain_encoder.trust_remote_code
        new_encoder = partial(Encoder, trust_remote_code=self._trust_remote_code)
        self._encoder = new_encoder(self._tokenizer.matching_special_tokens(), engine=plain_encoder.engine)
        self._literal_encoder = new_encoder(self._tokenizer, engine="reference")

    def encode(self, conversations: Sequence[Conversation], audit: Sequence[int] = ()) -> Batch:
        """Return the ids, with the mask as a column. `audit` has the indexes of those to encode with both engines."""
        rendered = [conversation.rendered for conversation in conversations]
        batch = self._encode_with_mask(self._encoder, rendered, audit)
        if with_literals := [index for index, conversation in enumerate(rendered) if conversation.literal]:
            replacements = Batch.join([self._encode_in_pieces(rendered[index]) for index in with_literals])
            batch = replace_entries(batch, np.array(with_literals), replacements)
        batch.table["special_text"] = [conversation.has_special_text for conversation in conversations]
        return batch

    def _encode_in_pieces(self, conversation: Rendered) -> Batch:
        """Encode a conversation that quotes special tokens, each quote apart and as plain text.

        That is what `apply_chat_template` does with `sanitize_control_tokens`.
        """
        pieces = []
        for index, (start, stop) in enumerate(pairwise([0, *conversation.literal, len(conversation.text)])):
            if start >= stop:
                continue
            is_literal = index % 2 == 1
            encoder = self._literal_encoder if is_literal else self._encoder
            piece = Rendered(conversation.text[start:stop], _clip_spans(conversation.trained, start, stop), [])
            if index == 0:
                pieces.append(self._encode_with_mask(encoder, [piece]))
            else:
                pieces.append(self._encode_continuation(encoder, piece))
        joined = Batch.join(pieces)
        table = Batch.of([[]]).table
        table["length"] = len(joined.ids)
        return Batch(joined.ids, table, joined.columns)

    def _encode_continuation(self, encoder: Encoder, piece: Rendered) -> Batch:
        """Encode a piece without the space that some tokenizers put before a text.

        The piece goes after a line break, which takes that space and is then cut off.
        """
        shifted = Rendered(b"\n" + piece.text, [edge + 1 for edge in piece.trained], [])
        line_break, rest = self._encode_with_mask(encoder, [shifted]).split(len(self._line_break_ids))
        if np.array_equal(line_break.ids, self._line_break_ids):
            return rest
        return self._encode_with_mask(encoder, [piece])  # The line break has merged with the start of the piece.

    def _encode_with_mask(self, encoder: Encoder, rendered: Sequence[Rendered], audit: Sequence[int] = ()) -> Batch:
        """Encode texts, and mark each token that overlaps a trained span."""
        texts = [conversation.text for conversation in rendered]
        batch = encoder.encode(texts, audit)
        if all(conversation.trained == [0, len(conversation.text)] for conversation in rendered):
            return Batch(batch.ids, batch.table, {MASK.name: np.ones(len(batch.ids), MASK.dtype)})

        # From here on, a position is a byte's offset in all the texts together.
        text_sizes = np.fromiter(map(len, texts), np.int64, len(texts))
        token_starts, token_stops = self._token_positions(encoder, batch, texts, text_sizes)
        edges = np.fromiter(chain.from_iterable(conversation.trained for conversation in rendered), np.int64)
        edges += np.repeat(np.cumsum(text_sizes) - text_sizes, [len(conversation.trained) for conversation in rendered])
        first_tokens = token_stops.searchsorted(edges[::2], "right")
        stop_tokens = token_starts.searchsorted(edges[1::2])
        mask = np.zeros(len(batch.ids), MASK.dtype)
        for first, stop in zip(first_tokens.tolist(), stop_tokens.tolist(), strict=True):
            mask[first:stop] = 1
        return Batch(batch.ids, batch.table, {MASK.name: mask})

    def _token_positions(
        self, encoder: Encoder, batch: Batch, texts: Sequence[bytes], text_sizes: Array
    ) -> tuple[Array, Array]:
        """Return where each token starts and ends, in all the texts together.

        A fast engine does not report that. But where the bytes of a text's tokens make up exactly that text, their
        sizes tell. For any other text, such as one that was normalized, the reference engine is asked.
        """
        if self._token_sizes is not None:
            edges = np.zeros(len(batch.ids) + 1, np.int64)
            np.cumsum(self._token_sizes.take(batch.ids), out=edges[1:])
            stops = edges[1:]
            is_exact = np.diff(edges[batch.offsets]) == text_sizes
        else:
            decoded, edges = self._decoder.spellings.join(batch.ids)
            if self._decoder.adds_space:
                decoded, edges = self._without_added_spaces(batch, text_sizes, decoded, edges)
            stops = np.maximum(edges[1:], edges[:-1] + 1)  # A token without bytes goes with the byte after it.
            spans = zip(pairwise(edges[batch.offsets].tolist()), texts, strict=True)
            is_exact = np.array([decoded[start:stop].tobytes() == text for (start, stop), text in spans])
        starts = edges[:-1]
        if is_exact.all():
            return starts, stops

        # An inexact text has moved all later ones, so each is put back at its own start.
        text_starts = np.cumsum(text_sizes) - text_sizes
        shifts = np.repeat(text_starts - edges[batch.offsets[:-1]], batch.table["length"])
        starts = starts + shifts
        stops = stops + shifts
        for index in np.flatnonzero(~is_exact).tolist():
            text = texts[index].decode()
            byte_of_character = np.array(_byte_offsets(text, list(range(len(text) + 1))))
            character_spans = np.array(encoder.offsets(texts[index]), np.int64).reshape(-1, 2)
            byte_spans = text_starts[index] + np.maximum.accumulate(byte_of_character[character_spans])
            tokens = slice(batch.offsets[index], batch.offsets[index + 1])
            starts[tokens], stops[tokens] = byte_spans.T
        return starts, stops

    def _without_added_spaces(
        self, batch: Batch, text_sizes: Array, decoded: Array, edges: Array
    ) -> tuple[Array, Array]:
        """Remove the spaces that the tokenizer has added from the decoded bytes, and move the tokens' edges to match.

        Llama-type tokenizers put a space before a text, and some also put one after each added token. The number of
        bytes that a decoded text has too many tells which of the two applies.
        """
        lengths = batch.table["length"]
        is_added_token = self._decoder.is_added[batch.ids]
        is_first = count_up(lengths) == 0
        follows_added_token = np.append(False, is_added_token[:-1])
        starts_with_space = decoded.take(edges[:-1], mode="clip") == ord(" ")
        is_candidate = (is_first | follows_added_token) & ~is_added_token & starts_with_space

        excess_bytes = np.diff(edges[batch.offsets]) - text_sizes
        candidate_counts = np.diff(np.append(0, np.cumsum(is_candidate))[batch.offsets])
        all_were_added = np.repeat(excess_bytes == candidate_counts, lengths)
        first_was_added = is_first & np.repeat(excess_bytes == 1, lengths)
        has_added_space = is_candidate & (all_were_added | first_was_added)
        return np.delete(decoded, edges[:-1][has_added_space]), edges - np.append(0, np.cumsum(has_added_space))

    @cached_property
    def _token_sizes(self) -> Array | None:
        return None if self._encoder.why_slow else token_sizes(self._tokenizer)

    @cached_property
    def _decoder(self) -> Speller:
        return Speller(self._tokenizer, self._trust_remote_code)

    @cached_property
    def _line_break_ids(self) -> Array:
        return self._encoder.encode([b"\n"]).ids


def _clip_spans(edges: list[int], start: int, stop: int) -> list[int]:
    """Cut a flat list of spans down to the range from `start` to `stop`, and count from `start`.

    >>> _clip_spans([0, 2, 4, 9], 3, 7)
    [1, 4]
    """
    clipped = []
    for span_start, span_stop in zip(edges[::2], edges[1::2], strict=True):
        first = max(span_start, start)
        last = min(span_stop, stop)
        if first < last:
            clipped += [first - start, last - start]
    return clipped
