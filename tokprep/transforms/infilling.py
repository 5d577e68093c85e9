"""The transform `fim`, which rearranges documents so that a model learns to fill in the middle.

Outputs depend on how documents are chosen and cut, so that may never change.
"""

from copy import copy
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple, Self

import msgspec
import numpy as np
import xxhash

from tokprep.batch import Batch
from tokprep.errors import TokprepError, few
from tokprep.hashing import scramble
from tokprep.settings import TEXT
from tokprep.tables import ENTRY, Array
from tokprep.tokenization.resolved import Resolved
from tokprep.transforms.base import Context, Transform
from tokprep.transforms.documents import Codec, Documents

_FIM_SALT = 0x66696D  # It makes the draws independent of every other use of the seed.
_SENTINEL_KEYS = ("prefix_token", "suffix_token", "middle_token")
_KNOWN_SENTINELS = [
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
]
_LEAD_IN = b"\x02"  # No vocabulary merges this with what follows.


class _LeadIn(NamedTuple):
    """A text that is encoded before each part of a document, and whose ids are then removed.

    Some tokenizers put a space before a text. The lead-in takes that space, so the part does not get it.
    """

    text: bytes
    ids: Array


@dataclass(kw_only=True)
class Fim(Transform):
    """Cut some documents into a prefix, a middle and a suffix, and move the middle to the end.

    Three special tokens, the *sentinels* P, S and M, mark the parts. A document becomes `P prefix S suffix M middle`,
    or in the order called SPM, `P S suffix M prefix middle`. A text that already contains a sentinel is left alone.

    The packer may later cut the document at the end of a row. `BestFit` cuts only documents longer than a row.

    Args:
        rate: The fraction of the documents that are rearranged.
        spm_rate: The fraction of those that get the order SPM.
        prefix_token: The sentinel P. By default, the sentinels of well-known models are looked for in the vocabulary.
        suffix_token: The sentinel S.
        middle_token: The sentinel M.
        sources: In a mix, the names of the sources to which this applies. By default, it applies to all.

    Examples:
        >>> most_of_the_code = Fim(rate=0.9, sources=["code"])
    """

    rate: float = 0.5
    spm_rate: float = 0.5
    prefix_token: str | None = field(default=None, metadata=TEXT)
    suffix_token: str | None = field(default=None, metadata=TEXT)
    middle_token: str | None = field(default=None, metadata=TEXT)

    name = "fim"
    changes_texts = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.rate, int | float) or not 0 < self.rate <= 1:
            raise self.invalid("rate", "must be above 0, and at most 1")
        if not isinstance(self.spm_rate, int | float) or not 0 <= self.spm_rate <= 1:
            raise self.invalid("spm_rate", "must be from 0 to 1")
        if len({getattr(self, key) for key in _SENTINEL_KEYS} - {None}) not in (0, 3):
            raise TokprepError(
                f"transform.fim needs three different sentinels, or none. Set {', '.join(_SENTINEL_KEYS)}."
            )
        self._sentinel_ids: dict[bytes, int] = {}  # Those of P, S and M, in that order. `prepared` sets them.
        self._lead_in: _LeadIn | None = None

    @property
    def is_self_contained(self) -> bool:
        return True

    def prepared(self, context: Context) -> Self:
        vocabulary = _read_vocabulary(context.tokenizer)
        given = tuple(str(getattr(self, key)) for key in _SENTINEL_KEYS)
        choices = _KNOWN_SENTINELS if self.prefix_token is None else [given]
        sentinels = next((tokens for tokens in choices if vocabulary.keys() >= set(tokens)), None)
        if not sentinels:
            raise TokprepError(
                f"The tokenizer lacks the sentinels of fim, such as {few(choices[0])}. Add them with "
                f"'tokenizer.extra_tokens=[{','.join(choices[0])}]', or name three of its own tokens with "
                f"transform.{context.name}.prefix_token, .suffix_token and .middle_token."
            )
        ready = copy(self)
        ready._sentinel_ids = {token.encode(): vocabulary[token] for token in sentinels}
        return ready

    def apply(self, documents: Documents) -> None:
        texts = documents.texts
        # Each text gets four numbers from 0 to 1. They decide whether it is rearranged, its order, and its two cuts.
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64, len(texts))
        draws = (scramble(documents.seed, _FIM_SALT, hashes[:, None], np.arange(4)) >> np.uint64(11)) / 2**53
        drawn = np.flatnonzero(draws[:, 0] < self.rate).tolist()
        indexes = [index for index in drawn if not self._contains_a_sentinel(texts[index])]
        if not indexes:
            return
        is_spm = draws[indexes, 1] < self.spm_rate
        cuts = np.sort(draws[indexes, 2:])

        parts: list[bytes] = []
        for index, has_spm_order, fractions in zip(indexes, is_spm.tolist(), cuts.tolist(), strict=True):
            prefix, middle, suffix = _cut(texts[index], *fractions)
            parts += (suffix, prefix, middle) if has_spm_order else (prefix, suffix, middle)
        encoded = self._encode_parts(parts, documents.entries(np.repeat(indexes, 3)), documents.codec)
        documents.set_ids(np.array(indexes), self._join_parts(encoded, is_spm, documents.codec))

    def _contains_a_sentinel(self, text: bytes) -> bool:
        """Tell whether a text holds a sentinel's own text, so that it could not be put back together."""
        # Looking for the first byte alone is far quicker, and rules out most texts.
        return any(sentinel[0] in text and sentinel in text for sentinel in self._sentinel_ids)

    def _encode_parts(self, parts: list[bytes], entries: Array, codec: Codec) -> Batch:
        """Encode parts of documents without BOS and EOS, and without a space before them. A part may be empty."""
        if self._lead_in is None:
            self._lead_in = _choose_lead_in(codec)
        lead_in = self._lead_in
        encoder = codec.encoder
        has_text = np.fromiter(map(bool, parts), bool, len(parts))
        encoded = codec.encode([lead_in.text + part for part in compress(parts, has_text)], entries[has_text])

        # A part's head is its BOS and its lead-in.
        head_length = encoder.add_bos + len(lead_in.ids)
        head_positions = encoded.offsets[:-1, None] + np.arange(head_length)
        lead_in_has_merged = (encoded.ids[head_positions[:, encoder.add_bos :]] != lead_in.ids).any(axis=1)
        if lead_in_has_merged.any():
            raise _cannot_put_back(f"the parts of {codec.locate(entries[has_text][lead_in_has_merged.argmax()])}")
        eos_positions = encoded.offsets[1:] - 1 if encoder.add_eos else np.empty(0, np.int64)

        table = np.zeros(len(parts), ENTRY)
        table["length"][has_text] = np.diff(encoded.offsets) - head_length - encoder.add_eos
        table["special_text"][has_text] = encoded.table["special_text"]
        return Batch(np.delete(encoded.ids, np.append(head_positions, eos_positions)), table)

    def _join_parts(self, parts: Batch, is_spm: Array, codec: Codec) -> Batch:
        """Join each three parts into a document, with the sentinels, BOS and EOS.

        The parts are in their document's order already:

            PSM    <PRE> prefix <SUF> suffix <MID> middle
            SPM    <PRE> <SUF> suffix <MID> prefix middle
        """
        facts = codec.encoder.resolved.facts
        # The ids to insert, and for each order, the part that each goes before. Part 3 is the end of the document.
        inserted: list[int | None] = list(self._sentinel_ids.values())
        in_psm = [0, 1, 2]
        in_spm = [0, 0, 1]
        if codec.encoder.add_bos:
            inserted, in_psm, in_spm = [facts.bos_id, *inserted], [0, *in_psm], [0, *in_spm]
        if codec.encoder.add_eos:
            inserted, in_psm, in_spm = [*inserted, facts.eos_id], [*in_psm, 3], [*in_spm, 3]

        document_count = len(is_spm)
        first_parts = 3 * np.arange(document_count)[:, None]
        following_parts = first_parts + np.where(is_spm[:, None], in_spm, in_psm)
        positions = parts.offsets[following_parts.ravel()]
        table = np.zeros(document_count, ENTRY)
        table["length"] = np.diff(parts.offsets[::3]) + len(inserted)
        table["special_text"] = parts.table["special_text"].reshape(-1, 3).any(axis=1)
        return Batch(np.insert(parts.ids, positions, np.tile(np.array(inserted), document_count)), table)


def _cut(content: bytes, first: float, second: float) -> tuple[bytes, bytes, bytes]:
    """Cut a text in three, at two fractions of its characters.

    >>> [part.decode() for part in _cut("déjà vu".encode(), 0.25, 0.5)]
    ['dé', 'jà', ' vu']
    """
    text = content.decode()
    start = int(first * (len(text) + 1))
    stop = int(second * (len(text) + 1))
    if len(text) < len(content):  # Some characters have several bytes.
        start = len(text[:start].encode())
        stop = len(content) - len(text[stop:].encode())
    return content[:start], content[start:stop], content[stop:]


def _choose_lead_in(codec: Codec) -> _LeadIn:
    """Choose the text to encode before each part, so that the parts decode to their joined text without added spaces.

    Most tokenizers add no space, and get an empty one.
    """
    encoder = codec.encoder
    probes = ["a", "b", " c", "\n", "  D", "é中"]
    for lead_in in (b"", _LEAD_IN):
        first_text = lead_in or b"a"  # A decoder may treat its first token specially, so the probes come after another.
        encoded = encoder.encode([first_text, *(lead_in + probe.encode() for probe in probes)]).tolist()
        opening_ids, *probe_ids = (ids[encoder.add_bos : len(ids) - encoder.add_eos] for ids in encoded)
        lead_in_ids = opening_ids if lead_in else []
        joined_ids = opening_ids + [token_id for ids in probe_ids for token_id in ids[len(lead_in_ids) :]]
        opening, joined = codec.decode([opening_ids, joined_ids])
        if joined == opening + "".join(probes):
            return _LeadIn(lead_in, np.array(lead_in_ids, encoder.id_type))
    raise _cannot_put_back("a text's parts")


def _cannot_put_back(parts: str) -> TokprepError:
    return TokprepError(f"With this tokenizer, {parts} would not give the text back. Drop fim, or choose another.")


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]] = {}  # A Unigram model has a list of tokens and scores.


class _TokenizerJson(msgspec.Struct):
    added_tokens: list[_AddedToken]
    model: _Model


def _read_vocabulary(tokenizer: Resolved) -> dict[str, int]:
    path = tokenizer.folder / "tokenizer.json"
    if not path.exists():
        raise TokprepError("fim needs a tokenizer that has a tokenizer.json. Drop fim, or choose another.")
    definition = msgspec.json.decode(path.read_bytes(), type=_TokenizerJson)
    vocabulary = definition.model.vocab
    if isinstance(vocabulary, list):
        vocabulary = {token: token_id for token_id, (token, _) in enumerate(vocabulary)}
    return vocabulary | {token.content: token.id for token in definition.added_tokens}
