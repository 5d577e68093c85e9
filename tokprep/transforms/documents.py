"""The documents of a chunk, as a transform sees them.

Some transforms need texts, and others need ids. Texts are encoded, and ids decoded, only when a transform asks. So a
document that is removed for its text is never tokenized.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from tokprep.batch import MASK, Batch, Column, replace_entries
from tokprep.chat.encode import ChatEncoder
from tokprep.chat.records import Conversation
from tokprep.errors import TokprepError
from tokprep.inputs import NOT_TRAINED
from tokprep.tables import ENTRY, Array, Status
from tokprep.tokenization.decoder import Decoder
from tokprep.tokenization.encoder import Encoder, EnginesDisagree

AUDIT_ONE_IN = 2000
"""One in this many documents is encoded by both engines, to check the fast one."""

_RULE_BYTES = 64
RULE = Column("rule", f"S{_RULE_BYTES}")
"""The rule by which a transform has removed the document, in UTF-8. A job has it if a transform `names_rules`."""

SCORE = "score by "
"""This prefix and a transform's number make the name of the column that holds its scores."""


@dataclass
class Codec:
    """Encodes documents, whether texts or conversations, and decodes ids."""

    encoder: Encoder
    locate: Callable[[Array], str]  # It says where an entry's record is, for messages.
    first_inputs: Sequence[int] = ()  # The number of each source's first input.

    def encode(self, texts: Sequence[bytes], entries: Array) -> Batch:
        """Encode texts, each of which is all or part of the document of its entry."""
        # The audit's sample goes by the text, so it is the same in every run. It has each source's first document.
        is_first = np.isin(entries["input"], self.first_inputs) & (entries["piece"] + entries["ordinal"] == 0)
        audit = np.flatnonzero((entries["hash"] % AUDIT_ONE_IN == 0) | is_first)
        try:
            if texts and isinstance(texts[0], Conversation):
                return self._chat_encoder.encode(cast(Sequence[Conversation], texts), audit.tolist())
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
    def decoder(self) -> Decoder:
        return Decoder(self.encoder.resolved, self.encoder.trust_remote_code)

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self.encoder)


class Bodies(NamedTuple):
    """The ids of some documents, and where each one starts and ends in them without its BOS and EOS."""

    ids: Array
    starts: Array
    stops: Array


@dataclass(frozen=True)
class RecordFields:
    """What a chunk's records had beside their texts, by the entries' rows in its table."""

    kept_lines: Sequence[bytes] = ()  # The fields of `source.keep`, as JSON. Rows past its end have none.
    paths: Mapping[int, str] = field(default_factory=dict)  # Of each file that is one document, within its source.

    def of(self, row: int) -> dict[str, Any]:
        fields = (
            msgspec.json.decode(self.kept_lines[row]) if row < len(self.kept_lines) and self.kept_lines[row] else {}
        )
        return {"path": self.paths[row]} | fields if row in self.paths else fields


class Documents:
    """The documents of a chunk that no transform has removed so far.

    An *index* counts among these alone, so indexes shift when some are removed. The chunk's table keeps every entry.
    """

    def __init__(
        self,
        contents: list[bytes],
        table: Array,
        codec: Codec,
        *,
        is_tokenized: bool = False,
        fields: RecordFields | None = None,
    ) -> None:
        """`contents` has a text for each entry of `table`. With `is_tokenized`, it has its ids, as uint32."""
        self.codec = codec
        self.transform = 0  # The number of the transform that is running. It counts from 1.
        self.seed = 0  # For a transform that draws at random.
        self.derived: dict[Hashable, Any] = {}  # What transforms have computed from the texts, until one changes.
        self._table = table
        self._fields = fields or RecordFields()
        self._is_tokenized = is_tokenized

        is_kept = table["status"] == Status.KEPT
        if not is_kept.all():
            contents = list(compress(contents, is_kept))
        # Each of these has an element for each document.
        self._entries = np.flatnonzero(is_kept)  # Its row in the table.
        self._texts = None if is_tokenized else contents
        self._strings: list[str] | None = None
        self._needs_encoding = np.full(len(contents), not is_tokenized)
        self._ids = Batch(np.empty(0, codec.encoder.id_type), np.zeros(len(contents), ENTRY))
        if is_tokenized:
            self._ids.table["length"] = table["text_bytes"][is_kept] // 4
            table["text_bytes"] = 0
            self._ids = _unpack_ids(b"".join(contents), self._ids.table, codec.encoder.id_type)

    def __len__(self) -> int:
        return len(self._entries)

    def entries(self, indexes: Array | int) -> Array:
        """Return the table's entries for some documents."""
        return self._table.take(self._entries.take(indexes))

    @property
    def rows(self) -> Array:
        """The row of each document in the table. Unlike its index, that stays when others are removed."""
        return self._entries

    @property
    def hashes(self) -> Array:
        """The hash of each document as it was read, before any transform changed it."""
        return self._table["hash"][self._entries]

    @property
    def texts(self) -> list[bytes]:
        """The text of each document, in UTF-8."""
        if self._texts is None:
            ids, starts, stops = self.bodies()
            bodies = [ids[start:stop].tolist() for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
            self._texts = [text.encode() for text in self.codec.decode(bodies)]
        return self._texts

    @property
    def strings(self) -> list[str]:
        """The text of each document, decoded."""
        if self._strings is None:
            self._strings = [text.decode() for text in self.texts]
        return self._strings

    def fields(self) -> list[dict[str, Any]]:
        """Return each document's kept fields, and its `path` if it is a whole file."""
        return list(map(self._fields.of, self._entries.tolist()))

    def ids_of_each(self) -> list[Array]:
        """Return the ids of each document, with its BOS and EOS."""
        batch = self._encoded()
        return np.split(batch.ids, batch.offsets[1:-1]) if len(self) else []

    def bodies(self) -> Bodies:
        """Return all ids, and where each document lies in them without its BOS and EOS."""
        batch = self._encoded()
        encoder = self.codec.encoder
        starts = batch.offsets[:-1]
        stops = batch.offsets[1:]
        if self._texts and isinstance(self._texts[0], Conversation):
            return Bodies(batch.ids, starts, stops)
        if not self._is_tokenized:
            return Bodies(batch.ids, starts + encoder.add_bos, stops - encoder.add_eos)
        # In a mix, stored tokens may have a BOS or an EOS where the job's texts get none, or the reverse.
        facts = encoder.resolved.facts
        stops = stops - (batch.ids.take(stops - 1, mode="clip") == facts.eos_id)
        starts = starts + (batch.ids.take(starts, mode="clip") == facts.bos_id)
        return Bodies(batch.ids, np.minimum(starts, stops), stops)

    def fill(self, column: str, values: ArrayLike) -> None:
        """Set a column of the table, with a value for each document."""
        self._table[column][self._entries] = values

    def set_scores(self, scores: Array) -> None:
        """Record the score that the running transform gives each document, for histograms."""
        self.fill(f"{SCORE}{self.transform}", scores)

    def remove(self, indexes: Array, matches: ArrayLike = 0, rules: Sequence[str] | str = ()) -> None:
        """Remove documents, and have them logged and counted.

        `Transform.explain` will get a document's match and rule. Each may be given for all documents, or for each.
        """
        entries = self._entries[indexes]
        self._table["removed_by"][entries] = self.transform
        self._table["match"][entries] = matches
        if rules and RULE.name in (self._table.dtype.names or ()):
            self._table[RULE.name][entries] = list(map(_stored_rule, [rules] if isinstance(rules, str) else rules))
        self._drop(indexes)

    def skip(self, is_skipped: Array, status: Status) -> None:
        """Skip documents. Unlike removed ones, they are only counted, under their status."""
        entries = self._entries[is_skipped]
        self._table["status"][entries] = status
        self._table["text_bytes"][entries] = 0
        self._drop(np.flatnonzero(is_skipped))

    def forget_skipped(self) -> None:
        """Leave the records that the reader has skipped out of the counts, unless they are damaged."""
        status = self._table["status"]
        status[(status != Status.KEPT) & (status != Status.DAMAGED)] = Status.BLANK

    def set_texts(self, indexes: Array, texts: Sequence[bytes]) -> None:
        """Replace the texts of some documents. A new text may not be empty."""
        if not len(indexes):
            return
        self._mark_changed(indexes)
        self._strings = None
        self.derived.clear()
        for index, text in zip(indexes.tolist(), texts, strict=True):
            self.texts[index] = text
        if not self._is_tokenized:
            self._table["text_bytes"][self._entries[indexes]] = list(map(len, texts))
        self._needs_encoding[indexes] = True

    def update_texts(self, texts: Sequence[bytes]) -> None:
        """Take a text for every document, and replace those that differ."""
        changed = [index for index, (old, new) in enumerate(zip(self.texts, texts, strict=True)) if old != new]
        self.set_texts(np.array(changed, np.int64), [texts[index] for index in changed])

    def set_ids(self, indexes: Array, batch: Batch) -> None:
        """Replace the ids of some documents, BOS and EOS included. Their texts stay as they are."""
        self._mark_changed(indexes)
        self._store_ids(indexes, batch)

    def batch(self) -> Batch:
        """Return the whole chunk, encoded. A removed document has an entry without ids."""
        encoded = self._encoded()
        for column in ("length", "special_text"):
            self._table[column][self._entries] = encoded.table[column]
        self._table["status"][self._entries[encoded.table["length"] == 0]] = Status.EMPTY
        return Batch(encoded.ids, self._table, encoded.columns)

    def _drop(self, indexes: Array) -> None:
        if not len(indexes):
            return
        stays = np.ones(len(self), bool)
        stays[indexes] = False
        self._entries = self._entries[stays]
        self._needs_encoding = self._needs_encoding[stays]
        self._ids = self._ids.where(stays)
        if self._texts:
            self._texts = list(compress(self._texts, stays))
        if self._strings:
            self._strings = list(compress(self._strings, stays))

    def _encoded(self) -> Batch:
        """Encode the documents whose ids are missing or outdated, and return the ids of all."""
        indexes = np.flatnonzero(self._needs_encoding)
        if len(indexes):
            texts = self.texts if len(indexes) == len(self) else list(compress(self.texts, self._needs_encoding))
            self._store_ids(indexes, self.codec.encode(texts, self.entries(indexes)))
        return self._ids

    def _store_ids(self, indexes: Array, batch: Batch) -> None:
        if MASK.name in self._ids.columns:
            batch = with_mask(batch)
        self._ids = batch if len(indexes) == len(self) else replace_entries(self._ids, indexes, batch)
        self._needs_encoding[indexes] = False

    def _mark_changed(self, indexes: Array) -> None:
        """Record that the running transform changes these documents. A conversation may not be changed."""
        is_conversation = np.fromiter((isinstance(text, Conversation) for text in self.texts), bool, len(self))
        is_conversation |= trained_tokens(self._ids) < self._ids.table["length"]  # It came as tokens with a mask.
        conversations = indexes[is_conversation[indexes]]
        if len(conversations):
            raise TokprepError(
                f"A transform has changed {self.codec.locate(self.entries(conversations[0]))}, which is a conversation "
                "and would lose its roles. Have it only keep or drop those, or limit it with its key `sources`."
            )
        self._table["changed_by"][self._entries[indexes]] |= 1 << (self.transform - 1)


def _stored_rule(rule: str) -> bytes:
    """Return a rule as its column holds it. A long one is cut between two characters."""
    return rule.encode(errors="backslashreplace")[:_RULE_BYTES].decode(errors="ignore").encode()


def _unpack_ids(content: bytes, table: Array, id_type: np.dtype[np.generic]) -> Batch:
    """Read the uint32 values of a tokenized source. Its untrained tokens have the bit `NOT_TRAINED` set."""
    values = np.frombuffer(content, "<u4")
    if values.max(initial=0) < NOT_TRAINED:
        return Batch(values.astype(id_type), table, {})
    mask = (values < NOT_TRAINED).astype(MASK.dtype)
    return Batch((values & (NOT_TRAINED - 1)).astype(id_type), table, {MASK.name: mask})


def with_mask(batch: Batch) -> Batch:
    """Give a batch a loss mask if it has none. Plain text is trained in full."""
    if MASK.name in batch.columns:
        return batch
    return Batch(batch.ids, batch.table, {**batch.columns, MASK.name: np.ones(len(batch.ids), MASK.dtype)})


def trained_tokens(batch: Batch) -> Array:
    """Count the trained tokens of each document."""
    if MASK.name not in batch.columns:
        return batch.table["length"]
    trained_before = np.append(0, np.cumsum(batch.columns[MASK.name], dtype=np.int64))
    return np.diff(trained_before[batch.offsets])
