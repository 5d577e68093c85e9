"""Encoding documents: a fast engine behind its guards, or the reference engine, and then BOS and EOS."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokprep.batch import Batch
from tokprep.errors import TokprepError
from tokprep.tables import ENTRY, Array
from tokprep.tokenization.engines import ReferenceEngine
from tokprep.tokenization.fast import FastEngine
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.shapes import DOCUMENT_END

_END = DOCUMENT_END.encode()
_LONGEST_AUDIT_BYTES = 64 << 10


_RARE_ONE_IN = 1024  # about where a call to `find` for each hit stops being quicker than one pass of NumPy's


class CharacterScanner:
    """Finds the characters in some half-open ranges of code points above ASCII.

    >>> CharacterScanner([(0x88F, 0x890), (0x1F600, 0x1F601)]).find("é\u088f中😀".encode()).tolist()
    [2, 8]
    """

    def __init__(self, ranges: Sequence[tuple[int, int]]) -> None:
        self._edges = np.array(sorted(edge for pair in ranges for edge in pair), np.int64)
        self._openings = _Openings((chr(start).encode(), chr(stop - 1).encode()) for start, stop in ranges)

    def find(self, text: bytes) -> Array:
        data, places = np.frombuffer(text, np.uint8), self._openings.find(text)
        lead, *rest = (data.take(places + step, mode="clip").astype(np.int64) for step in range(4))
        width = 2 + (lead >= 0xE0) + (lead >= 0xF0)
        bits = (lead & (0x7F >> width)) << 18 | (rest[0] & 0x3F) << 12 | (rest[1] & 0x3F) << 6 | rest[2] & 0x3F
        return places[np.searchsorted(self._edges, bits >> 6 * (4 - width), "right") % 2 == 1]


class StringScanner:
    """Finds some strings, such as special tokens.

    >>> StringScanner(["<s>", "[X]", "!"]).find(b"<b><s>[X]<!").tolist()
    [3, 6, 10]
    """

    def __init__(self, strings: Sequence[str]) -> None:
        encoded = [string.encode() for string in strings]
        self._pattern = re.compile(b"|".join(map(re.escape, encoded)))
        self._openings = _Openings((string + b"\x00", string + b"\xff") for string in encoded)

    def find(self, text: bytes) -> Array:
        places = self._openings.find(text).tolist()
        return np.array([place for place in places if self._pattern.match(text, place)], np.int64)


class _Openings:
    """Finds where two bytes are like the first two of a string in some ranges. Fast for few different first bytes."""

    def __init__(self, ranges: Iterable[tuple[bytes, bytes]]) -> None:
        wanted = np.zeros(1 << 16, bool)
        for first, last in ranges:
            wanted[int.from_bytes(first[:2]) : int.from_bytes(last[:2]) + 1] = True
        self._seconds = {first: seconds for first, seconds in enumerate(wanted.reshape(256, 256)) if seconds.any()}

    def find(self, text: bytes) -> Array:
        data, found = np.frombuffer(text, np.uint8), [np.empty(0, np.int64)]
        for first, seconds in self._seconds.items():
            places = _places_of(first, text)
            found.append(places[seconds[data.take(places + 1, mode="clip")]])
        return np.sort(np.concatenate(found))


def _places_of(byte: int, text: bytes) -> Array:
    places, place = [], -1
    while (place := text.find(byte, place + 1)) >= 0:
        places.append(place)
        if len(places) > 100 + place // _RARE_ONE_IN:
            return np.flatnonzero(np.frombuffer(text, np.uint8) == byte)
    return np.array(places, np.int64)


@dataclass
class EnginesDisagree(Exception):
    document: int


@dataclass
class Encoder:
    """Engines load on first use, so an encoder costs nothing until a worker needs it."""

    resolved: Resolved
    add_bos: bool = False
    add_eos: bool = False
    engine: str = "auto"
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        facts = self.resolved.facts
        if self.add_eos and facts.eos_id is None:
            example = "[SEP]" if "[SEP]" in facts.special_tokens else "TOKEN"
            raise TokprepError(
                "This tokenizer has no EOS token to end documents with. "
                f"Name one with 'tokenizer.eos_token={example}', or set tokenizer.add_eos=false."
            )
        if self.add_bos and facts.bos_id is None:
            raise TokprepError("This tokenizer has no BOS token. Set tokenizer.add_bos=false.")

    @property
    def why_slow(self) -> str | None:
        if self.engine == "reference":
            return "tokenizer.engine=reference asks for it"
        if self.resolved.correction == "transformers":
            return "its tokenizer.json alone does not give AutoTokenizer's ids"
        return self.resolved.facts.why_slow

    @property
    def engine_name(self) -> str:
        facts = self.resolved.facts
        if not self.why_slow:
            return facts.fast_engine
        return facts.library or ("transformers" if facts.runs_transformers else "tokenizers")

    @property
    def id_type(self) -> np.dtype[np.generic]:
        return np.dtype("<u2" if self.resolved.facts.size <= 1 << 16 else "<u4")

    def encode(self, texts: Sequence[bytes], audit: Sequence[int] = ()) -> Batch:
        """Encode texts that are valid UTF-8 and not empty. Those in `audit` go through both engines."""
        table = np.zeros(len(texts), ENTRY)
        if not texts:
            return Batch(np.empty(0, self.id_type), table)
        joined = _END.join([*texts, b""])
        text_ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + len(_END))
        table["special_text"][np.searchsorted(text_ends, self._special_text.find(joined), "right")] = True
        if self.why_slow:
            ids, lengths = self._reference.encode(texts)
        else:
            ids, lengths, unusable = self._fast.encode(texts, joined)
            suspect = np.searchsorted(text_ends, self._suspects.find(joined), "right")
            redo = {*unusable.tolist(), *suspect.tolist()}
            self._audit(texts, ids, lengths, [document for document in audit if document not in redo])
            if redo:
                ids, lengths = self._redo(texts, ids, lengths, redo)
        table["length"] = lengths - 1 + self.add_bos + self.add_eos
        return Batch(self._frame(ids.astype(self.id_type, copy=False), lengths), table)

    def load(self) -> None:
        """Have both engines ready now, and not at their first use."""
        self._reference.encode([b"a"])
        if not self.why_slow:
            self._fast.encode([b"a"], b"a" + _END)

    def offsets(self, text: bytes) -> list[tuple[int, int]]:
        """Where each token starts and ends, in characters. This is slow."""
        return self._reference.offsets(text.decode())

    @cached_property
    def _fast(self) -> FastEngine:
        return FastEngine(self.resolved)

    @cached_property
    def _reference(self) -> ReferenceEngine:
        return ReferenceEngine(self.resolved, self.trust_remote_code)

    @cached_property
    def _suspects(self) -> CharacterScanner:
        return CharacterScanner(self.resolved.facts.suspects)

    @cached_property
    def _special_text(self) -> StringScanner:
        return StringScanner(self.resolved.facts.special_tokens)

    def _audit(self, texts: Sequence[bytes], ids: Array, lengths: Array, documents: Sequence[int]) -> None:
        for document in documents:
            text, start = texts[document], lengths[:document].sum()
            found = ids[start : start + lengths[document]]
            if len(text) > _LONGEST_AUDIT_BYTES:  # a whole book would hold the worker for seconds
                text = text[:_LONGEST_AUDIT_BYTES].decode(errors="ignore").encode()
                found, _, unusable = self._fast.encode([text], text + _END)
                if len(unusable):
                    continue
            expected, _ = self._reference.encode([text])
            if not np.array_equal(found[:-1], expected[:-1]):
                raise EnginesDisagree(document)

    def _redo(self, texts: Sequence[bytes], ids: Array, lengths: Array, documents: set[int]) -> tuple[Array, Array]:
        offsets, runs, done = np.concatenate([[0], np.cumsum(lengths)]), [], 0
        for document in sorted(documents):
            again, (lengths[document],) = self._reference.encode([texts[document]])
            runs += [ids[done : offsets[document]], again]
            done = offsets[document + 1]
        return np.concatenate([*runs, ids[done:]]), lengths

    def _frame(self, ids: Array, lengths: Array) -> Array:
        facts, ends = self.resolved.facts, np.cumsum(lengths)
        if self.add_eos:
            ids[ends - 1] = facts.eos_id
            return np.insert(ids, ends - lengths, facts.bos_id or 0) if self.add_bos else ids
        if self.add_bos:
            ids[ends - 1] = facts.bos_id
            return np.roll(ids, 1)
        return np.delete(ids, ends - 1)
