"""Encodes documents, and adds their BOS and EOS.

A fast engine does the work if the resolver has chosen one. Two guards keep its ids exact. A document with a character
on which the engines differ is encoded again by the reference engine. And a sample of the documents is *audited*: both
engines encode them, and a difference stops the job.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokprep.batch import Batch
from tokprep.errors import TokprepError
from tokprep.tables import ENTRY, Array
from tokprep.tokenization.engine_table import FAST_ENGINES, FastEngine
from tokprep.tokenization.engines import ReferenceEngine
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.shapes import DOCUMENT_END

_END = DOCUMENT_END.encode()
_MAX_AUDIT_BYTES = 64 << 10  # A whole book would hold the worker for seconds.
_RARE_ONE_IN = 1024  # For a byte that is rarer, a call to `find` for each hit is quicker than one pass of NumPy's.


@dataclass
class EnginesDisagree(Exception):
    """An audit has found a document to which the fast engine gives wrong ids."""

    document: int  # Its index among the texts.


@dataclass
class Encoder:
    """Encodes texts with one tokenizer. Engines load on first use, so it costs nothing until a worker needs it."""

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
        """The reason why the reference engine encodes everything, or None if a fast engine is used."""
        if self.engine == "reference":
            return "tokenizer.engine=reference asks for it"
        if self.resolved.correction == "transformers":
            return "its tokenizer.json alone does not give AutoTokenizer's ids"
        return self.resolved.facts.why_slow

    @property
    def relies_on_reference(self) -> bool:
        """Whether the reference engine encodes every text, or every new word. Either way it starts slowly."""
        return bool(self.why_slow) or FAST_ENGINES[self.engine_name].relies_on_reference

    @property
    def engine_name(self) -> str:
        """The name of the engine that encodes most documents."""
        facts = self.resolved.facts
        if not self.why_slow:
            return facts.fast_engine
        return facts.library or ("transformers" if facts.runs_transformers else "tokenizers")

    @property
    def id_type(self) -> np.dtype[np.generic]:
        """The smaller of uint16 and uint32 that holds every id."""
        return np.dtype("<u2" if self.resolved.facts.size <= 1 << 16 else "<u4")

    def encode(self, texts: Sequence[bytes], audit: Sequence[int] = ()) -> Batch:
        """Encode texts that are valid UTF-8 and not empty. `audit` has the indexes of those to audit."""
        table = np.zeros(len(texts), ENTRY)
        if not texts:
            return Batch(np.empty(0, self.id_type), table)
        joined = _END.join([*texts, b""])
        text_ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + len(_END))

        def documents_at(positions: Array) -> Array:
            return np.searchsorted(text_ends, positions, "right")

        table["special_text"][documents_at(self._special_tokens.find(joined))] = True
        if self.why_slow:
            ids, lengths = self._reference.encode(texts)
        else:
            ids, lengths, failed = self._fast.encode(texts, joined)
            with_mismatches = documents_at(self._mismatched_characters.find(joined))
            for_reference = {*failed.tolist(), *with_mismatches.tolist()}
            self._audit(texts, ids, lengths, [document for document in audit if document not in for_reference])
            if for_reference:
                ids, lengths = self._encode_again(texts, ids, lengths, for_reference)
        table["length"] = lengths - 1 + self.add_bos + self.add_eos  # An engine's lengths count the spare slot.
        return Batch(self._with_bos_and_eos(ids.astype(self.id_type, copy=False), lengths), table)

    def load(self) -> None:
        """Load both engines now, and not at their first use."""
        self._reference.encode([b"a"])
        if not self.why_slow:
            self._fast.encode([b"a"], b"a" + _END)

    def offsets(self, text: bytes) -> list[tuple[int, int]]:
        """Return where each token of a text starts and ends, in characters. This is slow."""
        return self._reference.offsets(text.decode())

    @cached_property
    def _fast(self) -> FastEngine:
        return FAST_ENGINES[self.engine_name].load(self.resolved)

    @cached_property
    def _reference(self) -> ReferenceEngine:
        return ReferenceEngine(self.resolved, self.trust_remote_code)

    @cached_property
    def _mismatched_characters(self) -> "CharacterScanner":
        return CharacterScanner(self.resolved.facts.mismatched_ranges)

    @cached_property
    def _special_tokens(self) -> "StringScanner":
        return StringScanner(self.resolved.facts.special_tokens)

    def _audit(self, texts: Sequence[bytes], ids: Array, lengths: Array, documents: Sequence[int]) -> None:
        """Raise `EnginesDisagree` if the reference engine gives one of these documents other ids."""
        for document in documents:
            text = texts[document]
            start = lengths[:document].sum()
            fast_ids = ids[start : start + lengths[document]]
            if len(text) > _MAX_AUDIT_BYTES:
                text = text[:_MAX_AUDIT_BYTES].decode(errors="ignore").encode()
                fast_ids, _, failed = self._fast.encode([text], text + _END)
                if len(failed):
                    continue
            reference_ids, _ = self._reference.encode([text])
            if not np.array_equal(fast_ids[:-1], reference_ids[:-1]):
                raise EnginesDisagree(document)

    def _encode_again(
        self, texts: Sequence[bytes], ids: Array, lengths: Array, documents: set[int]
    ) -> tuple[Array, Array]:
        """Replace the ids of some documents with the reference engine's, and return all ids and lengths."""
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        pieces = []
        copied_up_to = 0
        for document in sorted(documents):
            reference_ids, _ = self._reference.encode([texts[document]])
            lengths[document] = len(reference_ids)
            pieces += [ids[copied_up_to : offsets[document]], reference_ids]
            copied_up_to = offsets[document + 1]
        return np.concatenate([*pieces, ids[copied_up_to:]]), lengths

    def _with_bos_and_eos(self, ids: Array, lengths: Array) -> Array:
        """Fill or remove the spare slot that an engine leaves after each document."""
        facts = self.resolved.facts
        ends = np.cumsum(lengths)
        slots = ends - 1
        if self.add_eos:
            ids[slots] = facts.eos_id
            return np.insert(ids, ends - lengths, facts.bos_id or 0) if self.add_bos else ids
        if self.add_bos:
            ids[slots] = facts.bos_id
            return np.roll(ids, 1)  # Each slot serves the next document, and the last one serves the first.
        return np.delete(ids, slots)


class CharacterScanner:
    """Finds the characters of some half-open ranges of code points above ASCII, in UTF-8.

    >>> CharacterScanner([(0x88F, 0x890), (0x1F600, 0x1F601)]).find("é\u088f中😀".encode()).tolist()
    [2, 8]
    """

    def __init__(self, ranges: Sequence[tuple[int, int]]) -> None:
        self._edges = np.array(sorted(edge for pair in ranges for edge in pair), np.int64)
        self._filter = _TwoByteFilter((chr(start).encode(), chr(stop - 1).encode()) for start, stop in ranges)

    def find(self, text: bytes) -> Array:
        """Return the byte offset of each such character."""
        candidates = self._filter.find(text)
        code_points = _code_points_at(text, candidates)
        is_in_a_range = np.searchsorted(self._edges, code_points, "right") % 2 == 1
        return candidates[is_in_a_range]


def _code_points_at(text: bytes, positions: Array) -> Array:
    """Decode the characters that start at these positions. None may be ASCII."""
    data = np.frombuffer(text, np.uint8)
    lead, second, third, fourth = (data.take(positions + step, mode="clip").astype(np.int64) for step in range(4))
    width = 2 + (lead >= 0xE0) + (lead >= 0xF0)
    # Read each as if it had four bytes, then shift out the six bits of each byte that it does not have.
    bits = (lead & (0x7F >> width)) << 18 | (second & 0x3F) << 12 | (third & 0x3F) << 6 | fourth & 0x3F
    return bits >> 6 * (4 - width)


class StringScanner:
    """Finds some strings, such as special tokens, in UTF-8.

    >>> StringScanner(["<s>", "[X]", "!"]).find(b"<b><s>[X]<!").tolist()
    [3, 6, 10]
    """

    def __init__(self, strings: Sequence[str]) -> None:
        encoded = [string.encode() for string in strings]
        self._pattern = re.compile(b"|".join(map(re.escape, encoded)))
        self._filter = _TwoByteFilter((string + b"\x00", string + b"\xff") for string in encoded)

    def find(self, text: bytes) -> Array:
        """Return the byte offset at which each occurrence starts."""
        candidates = self._filter.find(text).tolist()
        return np.array([position for position in candidates if self._pattern.match(text, position)], np.int64)


class _TwoByteFilter:
    """Narrows a search down by the first two bytes of what is looked for. It is fast if few first bytes occur."""

    def __init__(self, ranges: Iterable[tuple[bytes, bytes]]) -> None:
        """Each range has the lowest and the highest of some wanted strings."""
        is_wanted = np.zeros(1 << 16, bool)
        for lowest, highest in ranges:
            is_wanted[int.from_bytes(lowest[:2]) : int.from_bytes(highest[:2]) + 1] = True
        self._second_bytes = {first: row for first, row in enumerate(is_wanted.reshape(256, 256)) if row.any()}

    def find(self, text: bytes) -> Array:
        """Return the sorted positions at which a wanted string may start."""
        data = np.frombuffer(text, np.uint8)
        candidates = [np.empty(0, np.int64)]
        for first_byte, is_wanted_second in self._second_bytes.items():
            positions = _positions_of(first_byte, text)
            candidates.append(positions[is_wanted_second[data.take(positions + 1, mode="clip")]])
        return np.sort(np.concatenate(candidates))


def _positions_of(byte: int, text: bytes) -> Array:
    positions = []
    position = text.find(byte)
    while position >= 0:
        positions.append(position)
        is_common = len(positions) > 100 + position // _RARE_ONE_IN
        if is_common:
            return np.flatnonzero(np.frombuffer(text, np.uint8) == byte)
        position = text.find(byte, position + 1)
    return np.array(positions, np.int64)
