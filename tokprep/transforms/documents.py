"""A chunk's documents as a transform sees them. Texts are encoded, or ids decoded, only when somebody asks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from tokprep.batch import Batch, replace_entries
from tokprep.chat.encode import ChatEncoder
from tokprep.chat.records import Conversation
from tokprep.errors import TokprepError
from tokprep.inputs import NOT_TRAINED
from tokprep.schema import MASK
from tokprep.tables import ENTRY, Array, Status
from tokprep.tokenization.decoder import Decoder
from tokprep.tokenization.encoder import Encoder, EnginesDisagree

AUDIT_ONE_IN = 2000


@dataclass
class Codec:
    """From texts to ids and back."""

    encoder: Encoder
    locate: Callable[[Array], str]  # from an entry to its origin
    first_inputs: Sequence[int] = ()  # of the sources

    def encode(self, texts: Sequence[bytes], entries: Array) -> Batch:
        """Each text is all or part of an entry's document."""
        # The sample goes by the text, so it is the same in every run. A source's first document is always in it.
        is_first = np.isin(entries["input"], self.first_inputs) & (entries["piece"] + entries["ordinal"] == 0)
        audit = np.flatnonzero((entries["hash"] % AUDIT_ONE_IN == 0) | is_first)
        try:
            if texts and isinstance(texts[0], Conversation):
                return self._chat.encode(cast(Sequence[Conversation], texts), audit.tolist())
            return self.encoder.encode(texts, audit.tolist())
        except EnginesDisagree as disagreement:
            raise TokprepError(
                f"{self.encoder.engine_name} and the reference engine disagree on "
                f"{self.locate(entries[disagreement.document])}. "
                "Build again with tokenizer.engine=reference, and please report that document."
            ) from None

    def decode(self, documents: Sequence[Sequence[int]]) -> list[str]:
        return self.decoder.decode(documents)

    @cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self.encoder)

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.encoder.resolved, self.encoder.trust_remote_code)


class Documents:
    """Those of a chunk that no transform has removed so far. A place is a number among these."""

    def __init__(self, contents: list[bytes], table: Array, codec: Codec, *, is_tokenized: bool = False) -> None:
        """`contents` has a text for each entry, or else its ids as uint32."""
        self.codec, self._table, self._is_tokenized = codec, table, is_tokenized
        self.transform = 0  # the number of the one that is running, from 1
        self.seed = 0  # for a transform's draws
        is_kept = table["status"] == Status.KEPT
        contents = contents if is_kept.all() else list(compress(contents, is_kept))
        self._entries = np.flatnonzero(is_kept)
        self._texts = None if is_tokenized else contents
        self._lacks_ids = np.full(len(contents), not is_tokenized)
        self._ids = Batch(np.empty(0, codec.encoder.id_type), np.zeros(len(contents), ENTRY))
        if is_tokenized:
            self._ids.table["length"], table["text_bytes"] = table["text_bytes"][is_kept] // 4, 0
            ids, columns = np.frombuffer(b"".join(contents), "<u4"), {}
            if ids.max(initial=0) >= NOT_TRAINED:
                ids, columns = ids & (NOT_TRAINED - 1), {MASK.name: (ids < NOT_TRAINED).astype(MASK.dtype)}
            self._ids = Batch(ids.astype(self._ids.ids.dtype), self._ids.table, columns)

    def __len__(self) -> int:
        return len(self._entries)

    def entries(self, places: Array | int) -> Array:
        return self._table.take(self._entries.take(places))

    @property
    def hashes(self) -> Array:
        """Of the documents as they were read."""
        return self._table["hash"][self._entries]

    def runs(self) -> list[Array]:
        """The ids of each, with BOS and EOS."""
        batch = self._encoded()
        return np.split(batch.ids, batch.offsets[1:-1]) if len(self) else []

    @property
    def texts(self) -> list[bytes]:
        if self._texts is None:
            ids, starts, stops = self.bodies()
            runs = [ids[start:stop].tolist() for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
            self._texts = [text.encode() for text in self.codec.decode(runs)]
        return self._texts

    def bodies(self) -> tuple[Array, Array, Array]:
        """All ids, and where each document's start and end, BOS and EOS aside."""
        batch, encoder = self._encoded(), self.codec.encoder
        starts, stops = batch.offsets[:-1], batch.offsets[1:]
        if self._texts and isinstance(self._texts[0], Conversation):
            return batch.ids, starts, stops
        if not self._is_tokenized:
            return batch.ids, starts + encoder.add_bos, stops - encoder.add_eos
        facts, ids = encoder.resolved.facts, batch.ids  # in a mix, they need not be framed as the texts are
        stops = stops - (ids.take(stops - 1, mode="clip") == facts.eos_id)
        return ids, np.minimum(starts + (ids.take(starts, mode="clip") == facts.bos_id), stops), stops

    def fill(self, column: str, values: ArrayLike) -> None:
        self._table[column][self._entries] = values

    def remove(self, places: Array, matches: ArrayLike = 0) -> None:
        """`matches` are numbers that the transform can explain."""
        entries = self._entries[places]
        self._table["removed_by"][entries], self._table["match"][entries] = self.transform, matches
        self._leave_out(places)

    def skip(self, goes: Array, status: Status) -> None:
        """Unlike removed documents, these are only counted."""
        entries = self._entries[goes]
        self._table["status"][entries], self._table["text_bytes"][entries] = status, 0
        self._leave_out(np.flatnonzero(goes))

    def forget_skipped(self) -> None:
        """Have the records that the reader skipped pass uncounted, unless they are damaged."""
        status = self._table["status"]
        status[(status != Status.KEPT) & (status != Status.DAMAGED)] = Status.BLANK

    def set_texts(self, places: Array, texts: Sequence[bytes]) -> None:
        """None may be empty."""
        self._mark_changed(places)
        for place, text in zip(places.tolist(), texts, strict=True):
            self.texts[place] = text
        if not self._is_tokenized:
            self._table["text_bytes"][self._entries[places]] = list(map(len, texts))
        self._lacks_ids[places] = True

    def set_ids(self, places: Array, batch: Batch) -> None:
        """They come with BOS and EOS. The texts stay as they are."""
        self._mark_changed(places)
        self._put(places, batch)

    def batch(self) -> Batch:
        """The whole chunk. A removed document has an entry without ids."""
        encoded, table = self._encoded(), self._table
        for column in ("length", "special_text"):
            table[column][self._entries] = encoded.table[column]
        table["status"][self._entries[encoded.table["length"] == 0]] = Status.EMPTY
        return Batch(encoded.ids, table, encoded.columns)

    def _leave_out(self, places: Array) -> None:
        if len(places):
            stays = np.ones(len(self), bool)
            stays[places] = False
            self._entries, self._lacks_ids = self._entries[stays], self._lacks_ids[stays]
            self._ids = self._ids.where(stays)
            self._texts = self._texts and list(compress(self._texts, stays))

    def _encoded(self) -> Batch:
        if len(places := np.flatnonzero(self._lacks_ids)):
            texts = self.texts if len(places) == len(self) else list(compress(self.texts, self._lacks_ids))
            self._put(places, self.codec.encode(texts, self.entries(places)))
        return self._ids

    def _put(self, places: Array, batch: Batch) -> None:
        batch = with_mask(batch) if MASK.name in self._ids.columns else batch
        self._ids = batch if len(places) == len(self) else replace_entries(self._ids, places, batch)
        self._lacks_ids[places] = False

    def _mark_changed(self, places: Array) -> None:
        is_chat = np.fromiter((isinstance(text, Conversation) for text in self.texts), bool, len(self))
        if len(refused := places[(is_chat | (trained_tokens(self._ids) < self._ids.table["length"]))[places]]):
            raise TokprepError(
                f"A transform has changed {self.codec.locate(self.entries(refused[0]))}, which is a conversation and "
                "would lose its roles. Have it only keep or drop those, or limit it with its key `sources`."
            )
        self._table["changed_by"][self._entries[places]] |= 1 << (self.transform - 1)


def with_mask(batch: Batch) -> Batch:
    """Plain text is trained in full."""
    if MASK.name in batch.columns:
        return batch
    return Batch(batch.ids, batch.table, {**batch.columns, MASK.name: np.ones(len(batch.ids), MASK.dtype)})


def trained_tokens(batch: Batch) -> Array:
    if MASK.name not in batch.columns:
        return batch.table["length"]
    return np.diff(np.append(0, np.cumsum(batch.columns[MASK.name], dtype=np.int64))[batch.offsets])
