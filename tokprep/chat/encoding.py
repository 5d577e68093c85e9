"""From rendered conversations to their ids, and from their trained stretches to a flag for each id."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain, pairwise

import numpy as np

from tokprep.batch import Batch, replace_entries
from tokprep.chat.conversation import Conversation, Rendered
from tokprep.chat.rendering import byte_offsets
from tokprep.schema import MASK
from tokprep.tables import Array, count_up
from tokprep.tokenization.encoder import Encoder
from tokprep.tokenization.spelling import Speller, token_sizes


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
