"""The items of some benchmarks, and finding their phrases in documents."""

from dataclasses import dataclass

import numpy as np
import xxhash

from tokprep.errors import TokprepError, visible
from tokprep.hashing import scramble
from tokprep.inputs import Input, Source, Unit
from tokprep.output import removed
from tokprep.output.index import origin
from tokprep.tables import Array, Status, count_up
from tokprep.transforms.base import Place
from tokprep.transforms.words import FACTOR, Words, ngrams, words_of

_LEAST_WORDS = 8
_MOST_WORDS = 50_000_000
_SLOTS_FOR_A_PHRASE, _MOST_FILTER_BITS = 16, 28
_PROBES = scramble(np.arange(3)) | np.uint64(1)


@dataclass
class Items:
    inputs: list[Input]
    origins: Array  # of each item: its input and its record
    words: Words
    warnings: list[str]

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64()
        for array in (self.origins, *self.words):
            digest.update(array.tobytes())
        return digest.hexdigest()

    def place(self, item: int) -> Place:
        number, record = self.origins[item].tolist()
        return removed.place(self.inputs[number].path, record, 0)

    def origin(self, item: int) -> str:
        return removed.origin_of(self.place(item))


def read_items(source: Source, inputs: list[Input]) -> Items:
    """A damaged record is an error, as its item would go unprotected."""
    origins: list[tuple[int, int]] = []
    hashes, counts, warnings, total = [np.empty(0, np.uint64)], [np.zeros(1, np.int64)], dict[str, str](), 0
    for number, file in enumerate(inputs):
        seen = 0
        for records in source.read(Unit(file, 0, file.size)):
            numbers, texts = records.numbers or range(seen + 1, seen + 1 + len(records.texts)), []
            for place, (record, text) in enumerate(zip(numbers, records.texts, strict=True)):
                status, cause = records.skips.get(place, (Status.KEPT, ""))
                if status == Status.DAMAGED:
                    raise TokprepError(visible(f"{origin(file.path, record, 0, records.noun)}: {cause}."))
                if status not in (Status.BLANK, Status.HEADER):
                    origins.append((number, record))
                    texts.append(text)
            for _, note in records.notes:
                if note.kind == "warning":
                    warnings.setdefault(note.text.replace("source.", "transform.decontaminate."), file.path)
            words, seen = words_of(texts), seen + len(records.texts)
            hashes.append(words.hashes)
            counts.append(np.diff(words.offsets))
            if (total := total + len(words.hashes)) > _MOST_WORDS:
                raise TokprepError(f"they have over {_MOST_WORDS:,} words. Name only the test sets in source.path.")
    words = Words(np.concatenate(hashes), np.cumsum(np.concatenate(counts)))
    told = [f"{path}: {text}." for text, path in warnings.items()]
    return Items(inputs, np.array(origins, np.int64).reshape(-1, 2), words, told)


class Phrases:
    """Each run of `ngram` words in an item, and each shorter item whole.

    A Bloom filter of their first few words tells where a phrase may start. Few places get past that.
    """

    def __init__(self, words: Words, ngram: int) -> None:
        self.least, counts = min(_LEAST_WORDS, ngram), np.diff(words.offsets)
        self.unprotected = np.flatnonzero(counts < self.least)
        phrases = np.where(counts < self.least, 0, np.maximum(counts - ngram + 1, 1))
        items = np.repeat(np.arange(len(counts), dtype=np.uint32), phrases)
        starts, sizes = words.offsets[items] + count_up(phrases), np.minimum(counts, ngram).astype(np.uint8)[items]
        keys = ngrams(words.hashes, self.least)[starts]
        bits = min((len(keys) * _SLOTS_FOR_A_PHRASE | 1 << 16).bit_length(), _MOST_FILTER_BITS)
        self._may_start, self._shift = np.zeros(1 << bits, bool), np.uint64(64 - bits)
        for probe in _PROBES:
            self._may_start[self._slots(keys, probe)] = True
        for size in range(self.least, ngram):
            keys = np.where(sizes > size, keys * FACTOR + words.hashes.take(starts + size, mode="clip"), keys)
        self._keys, firsts = np.unique(keys, return_index=True)
        self._items, self._sizes = items[firsts], set(np.unique(sizes).tolist())

    def find(self, words: Words) -> tuple[Array, Array, Array]:
        """The texts that hold a phrase; and of each one's longest, the item and the size."""
        keys = ngrams(words.hashes, self.least)
        starts = np.flatnonzero(self._may_start.take(self._slots(keys, _PROBES[0])))
        for probe in _PROBES[1:]:
            starts = starts[self._may_start.take(self._slots(keys[starts], probe))]
        keys, texts = keys[starts], words.offsets.searchsorted(starts, "right") - 1
        room = words.offsets[texts + 1] - starts
        items, sizes = np.zeros((2, len(words.offsets) - 1), np.int64)
        for size in range(self.least, max(self._sizes) + 1):
            if size in self._sizes:
                places = np.minimum(self._keys.searchsorted(keys), len(self._keys) - 1)
                hits = np.flatnonzero((self._keys[places] == keys) & (room >= size))
                found, firsts = np.unique(texts[hits], return_index=True)
                items[found], sizes[found] = self._items[places[hits[firsts]]], size
            keys = keys * FACTOR + words.hashes.take(starts + size, mode="clip")
        found = np.flatnonzero(sizes)
        return found, items[found], sizes[found]

    def _slots(self, keys: Array, probe: np.uint64) -> Array:
        return (keys * probe >> self._shift).view(np.int64)
