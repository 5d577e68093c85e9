"""Fill in the middle. Outputs depend on how documents are chosen and cut: that may never change."""

from copy import copy
from dataclasses import dataclass, field
from itertools import compress
from typing import Self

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

_FIM = 0x66696D  # keeps the draws apart from every other use of the seed
_KEYS = ("prefix_token", "suffix_token", "middle_token")
_KNOWN_SENTINELS = [
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
]
_LEAD = b"\x02"  # no vocabulary joins it to what follows


@dataclass(kw_only=True)
class Fim(Transform):
    """With the sentinels P, S and M: `P prefix S suffix M middle`, or for SPM, `P S suffix M prefix middle`."""

    rate: float = 0.5
    spm_rate: float = 0.5
    prefix_token: str | None = field(default=None, metadata=TEXT)
    suffix_token: str | None = field(default=None, metadata=TEXT)
    middle_token: str | None = field(default=None, metadata=TEXT)

    name = "fim"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.rate, int | float) or not 0 < self.rate <= 1:
            raise self.invalid("rate", "must be above 0, and at most 1")
        if not isinstance(self.spm_rate, int | float) or not 0 <= self.spm_rate <= 1:
            raise self.invalid("spm_rate", "must be from 0 to 1")
        if len({getattr(self, key) for key in _KEYS} - {None}) not in (0, 3):
            raise TokprepError(f"transform.fim needs three different sentinels, or none. Set {', '.join(_KEYS)}.")
        self._sentinels: dict[bytes, int] = {}
        self._lead: tuple[bytes, Array] | None = None

    def prepared(self, context: Context) -> Self:
        vocabulary, given = _vocabulary(context.tokenizer), tuple(str(getattr(self, key)) for key in _KEYS)
        choices = _KNOWN_SENTINELS if self.prefix_token is None else [given]
        if not (found := next((names for names in choices if vocabulary.keys() >= set(names)), None)):
            raise TokprepError(
                f"The tokenizer lacks the sentinels of fim, such as {few(choices[0])}. Add them with "
                f"'tokenizer.extra_tokens=[{','.join(choices[0])}]', or name three of its own tokens with "
                f"transform.{context.name}.prefix_token, .suffix_token and .middle_token."
            )
        ready = copy(self)
        ready._sentinels = {name.encode(): vocabulary[name] for name in found}
        return ready

    def apply(self, documents: Documents) -> None:
        texts = documents.texts
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64, len(texts))
        draws = (scramble(documents.seed, _FIM, hashes[:, None], np.arange(4)) >> np.uint64(11)) / 2**53
        drawn = np.flatnonzero(draws[:, 0] < self.rate).tolist()
        if not (places := [place for place in drawn if not self._spells_a_sentinel(texts[place])]):
            return
        is_spm, parts = draws[places, 1] < self.spm_rate, list[bytes]()
        for place, spm, cuts in zip(places, is_spm.tolist(), np.sort(draws[places, 2:]).tolist(), strict=True):
            before, between, after = _cut(texts[place], *cuts)
            parts += (after, before, between) if spm else (before, after, between)
        encoded = self._encode(parts, documents.entries(np.repeat(places, 3)), documents.codec)
        documents.set_ids(np.array(places), self._joined(encoded, is_spm, documents.codec))

    def _spells_a_sentinel(self, text: bytes) -> bool:
        """Such a text could not be put back together. One byte is far quicker to look for than several."""
        return any(name[0] in text and name in text for name in self._sentinels)

    def _encode(self, parts: list[bytes], entries: Array, codec: Codec) -> Batch:
        """Without BOS and EOS, and without the space that some tokenizers put before a text."""
        lead, lead_ids = self._lead = self._lead or _lead_for(codec)
        is_filled, encoder = np.fromiter(map(bool, parts), bool, len(parts)), codec.encoder
        encoded = codec.encode([lead + part for part in compress(parts, is_filled)], entries[is_filled])
        starts, stops, skipped = encoded.offsets[:-1], encoded.offsets[1:], encoder.add_bos + len(lead_ids)
        heads = starts[:, None] + np.arange(skipped)
        if len(joined := np.flatnonzero((encoded.ids[heads[:, encoder.add_bos :]] != lead_ids).any(axis=1))):
            raise _cannot_put_back(f"the parts of {codec.locate(entries[is_filled][joined[0]])}")
        table = np.zeros(len(parts), ENTRY)
        table["length"][is_filled] = stops - starts - skipped - encoder.add_eos
        table["special_text"][is_filled] = encoded.table["special_text"]
        return Batch(np.delete(encoded.ids, np.append(heads, stops[: len(stops) * encoder.add_eos] - 1)), table)

    def _joined(self, parts: Batch, is_spm: Array, codec: Codec) -> Batch:
        encoder, facts = codec.encoder, codec.encoder.resolved.facts
        marks = [facts.bos_id] * encoder.add_bos + [*self._sentinels.values()] + [facts.eos_id] * encoder.add_eos
        psm, spm = ([0] * encoder.add_bos + own + [3] * encoder.add_eos for own in ([0, 1, 2], [0, 0, 1]))
        before_parts = np.where(is_spm[:, None], spm, psm) + 3 * np.arange(len(is_spm))[:, None]
        table = np.zeros(len(is_spm), ENTRY)
        table["length"] = np.diff(parts.offsets[::3]) + len(marks)
        table["special_text"] = parts.table["special_text"].reshape(-1, 3).any(axis=1)
        places = parts.offsets[before_parts.ravel()]
        return Batch(np.insert(parts.ids, places, np.tile(np.array(marks), len(is_spm))), table)


def _cut(content: bytes, first: float, second: float) -> tuple[bytes, bytes, bytes]:
    """At two fractions of its characters.

    >>> [part.decode() for part in _cut("déjà vu".encode(), 0.25, 0.5)]
    ['dé', 'jà', ' vu']
    """
    text = content.decode()
    start, stop = int(first * (len(text) + 1)), int(second * (len(text) + 1))
    if len(text) < len(content):
        start, stop = len(text[:start].encode()), len(content) - len(text[stop:].encode())
    return content[:start], content[start:stop], content[stop:]


def _lead_for(codec: Codec) -> tuple[bytes, Array]:
    """What to put before each part, and its ids, so that the ids of the rest carry on a text and do not begin one."""
    encoder, probes = codec.encoder, ["a", "b", " c", "\n", "  D", "é中"]
    for lead in (b"", _LEAD):
        framed = encoder.encode([lead or b"a", *(lead + probe.encode() for probe in probes)]).tolist()
        first, *others = (ids[encoder.add_bos : len(ids) - encoder.add_eos] for ids in framed)
        lead_ids = first if lead else []
        alone, together = codec.decode([first, first + [token for ids in others for token in ids[len(lead_ids) :]]])
        if together == alone + "".join(probes):
            return lead, np.array(lead_ids, encoder.id_type)
    raise _cannot_put_back("a text's parts")


def _cannot_put_back(what: str) -> TokprepError:
    return TokprepError(f"With this tokenizer, {what} would not give the text back. Drop fim, or choose another.")


class _Added(msgspec.Struct):
    id: int
    content: str


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]] = {}


class _Definition(msgspec.Struct):
    added_tokens: list[_Added]
    model: _Model


def _vocabulary(tokenizer: Resolved) -> dict[str, int]:
    if not (path := tokenizer.folder / "tokenizer.json").exists():
        raise TokprepError("fim needs a tokenizer that has a tokenizer.json. Drop fim, or choose another.")
    definition = msgspec.json.decode(path.read_bytes(), type=_Definition)
    own = definition.model.vocab
    own = own if isinstance(own, dict) else {token: number for number, (token, _) in enumerate(own)}
    return own | {token.content: token.id for token in definition.added_tokens}
