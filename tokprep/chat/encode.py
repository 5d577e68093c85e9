"""Tokenizes rendered conversations, and marks each token that overlaps a trained span."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain, pairwise

import numpy as np

from tokprep.batch import MASK, Batch, replace_entries
from tokprep.chat.records import Conversation, Rendered
from tokprep.chat.reply_spans import byte_offsets
from tokprep.tables import Array, count_up
from tokprep.tokenization.encoder import Encoder
from tokprep.tokenization.token_bytes import ByteDecoder, token_sizes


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
        edges = [0, *conversation.literal, len(conversation.text)]  # `literal` has each quote's start and stop in turn.
        for index, (start, stop) in enumerate(pairwise(edges)):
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
        table = Batch.of([[]]).table  # A table with one entry.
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
            # Such a tokenizer can only drop bytes, so a text whose tokens add up to its size has lost none.
            is_exact = np.diff(edges[batch.offsets]) == text_sizes
        else:
            decoded, edges = self._decoder.table.join(batch.ids)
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
            byte_of_character = np.array(byte_offsets(text, list(range(len(text) + 1))))
            character_spans = np.array(encoder.offsets(texts[index]), np.int64).reshape(-1, 2)
            # The caller searches these positions by bisection, so none may lie before that of the token before it.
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
        return None if self._encoder.relies_on_reference else token_sizes(self._tokenizer)

    @cached_property
    def _decoder(self) -> ByteDecoder:
        return ByteDecoder(self._tokenizer, self._trust_remote_code)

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
