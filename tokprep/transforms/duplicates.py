"""The transforms `dedup` and `near_dedup`.

A worker only computes each document's *keys*. The job's main process then removes the document if an earlier one had
one of them, because only that process sees all documents in order (`pipeline/cleaner.py`).
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, Self

import numpy as np
import xxhash

from tokprep.batch import Column
from tokprep.chat.records import Conversation
from tokprep.hashing import scramble
from tokprep.settings import count
from tokprep.tables import Array
from tokprep.transforms.base import Context, Transform
from tokprep.transforms.documents import Documents
from tokprep.transforms.words import FACTOR, MAX_NGRAM, letters, ngrams, words_of

KEYS = "keys of "
"""This prefix and a transform's name make the name of the column that holds its keys."""

_MAX_PERMUTATIONS = 1024
_BLOCK_NGRAMS = 1 << 16  # This many are handled at a time, so that the arrays stay in the processor's cache.
_PERMUTATION_SALT = 0x6D696E


@dataclass(kw_only=True)
class ByKeys(Transform):
    """A transform that removes a document if an earlier one had one of its keys."""

    reason: ClassVar[str]  # For removed.log.
    column = ""  # The column that holds the keys. `prepared` sets it.

    @property
    def shape(self) -> tuple[int, int]:
        """How many keys a document has, and how many 64-bit numbers make up one key."""
        raise NotImplementedError

    def keys(self, texts: list[bytes]) -> Array:
        """Return the keys of all texts, in an array that can be reshaped to `(len(texts), *shape)`."""
        raise NotImplementedError

    def prepared(self, context: Context) -> Self:
        ready = copy(self)
        ready.column = KEYS + context.name
        return ready

    @property
    def columns(self) -> Sequence[Column]:
        return [Column(self.column, f"{self.shape}<u8")]

    def apply(self, documents: Documents) -> None:
        documents.fill(self.column, self.keys(documents.texts).reshape(-1, *self.shape))

    def explain(self, match: int, rule: str) -> tuple[str, None]:
        return self.reason, None


@dataclass(kw_only=True)
class Dedup(ByKeys):
    """Remove each document that is an exact copy of an earlier one, by a 128-bit hash of its text.

    Args:
        sources: In a mix, the names of the sources to which this applies. By default, it applies to all.

    Examples:
        >>> only_the_web = Dedup(sources=["web"])
    """

    name = "dedup"
    reason = "a copy of an earlier document"

    @property
    def shape(self) -> tuple[int, int]:
        return 1, 2

    def keys(self, texts: list[bytes]) -> Array:
        return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, texts)), "<u8")


@dataclass(kw_only=True)
class NearDedup(ByKeys):
    """Remove each document that closely resembles an earlier one, by MinHash over its runs of words.

    If two texts' sets of n-grams have the Jaccard similarity s, the later one is removed with the probability
    `1 - (1 - s**rows)**bands`. With the defaults, that is 56% at 0.7, and 92% at 0.8. Conversations are compared
    without their system prompt and tools.

    Args:
        ngram: How many words in a row make an n-gram.
        bands: How many keys a document gets. One key in common makes a copy, so more bands remove more.
        rows: How many MinHash values make one key. More rows remove less.
        threshold: The similarity from which texts should count as copies. It chooses `bands` and `rows`, with at most
            112 hashes in all. A pair that is exactly this similar is caught a little less than half of the time.
        sources: In a mix, the names of the sources to which this applies. By default, it applies to all.

    Examples:
        >>> only_close_copies = NearDedup(threshold=0.9)
    """

    ngram: int = 5
    bands: int = 14
    rows: int = 8
    threshold: float | None = None

    name = "near_dedup"
    reason = "shares a MinHash band with an earlier document"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ngram = count("transform.near_dedup.ngram", self.ngram)
        self.bands = count("transform.near_dedup.bands", self.bands)
        self.rows = count("transform.near_dedup.rows", self.rows, minimum=2)
        if self.ngram > MAX_NGRAM:
            raise self.invalid("ngram", f"is too long. Choose up to {MAX_NGRAM} words")
        if self.bands * self.rows > _MAX_PERMUTATIONS:
            raise self.invalid("bands", f"times rows={self.rows} is over {_MAX_PERMUTATIONS} hashes. Lower either")
        if self.threshold is not None:
            if not isinstance(self.threshold, float) or not 0.1 <= self.threshold < 1:
                raise self.invalid("threshold", "must be from 0.1 to below 1, as 0.8 is. For exact copies, use dedup")
            if (self.bands, self.rows) != (NearDedup.bands, NearDedup.rows):
                raise self.invalid("threshold", "chooses the bands and rows. Give either it or those")

    @property
    def _bands_and_rows(self) -> tuple[int, int]:
        return (self.bands, self.rows) if self.threshold is None else bands_and_rows_for(self.threshold)

    def prepared(self, context: Context) -> Self:
        letters()  # The table is then built once, and not in each worker.
        return super().prepared(context)

    @property
    def shape(self) -> tuple[int, int]:
        return self._bands_and_rows[0], 1

    def keys(self, texts: list[bytes]) -> Array:
        said = [text.dialogue if isinstance(text, Conversation) else text for text in texts]
        return band_keys(said, self.ngram, *self._bands_and_rows)


@cache
def bands_and_rows_for(threshold: float) -> tuple[int, int]:
    """Choose the bands and rows that best tell similarities over a threshold from those under it.

    The error is the chance of the wrong verdict, averaged over all similarities. The choice takes no more hashes than
    the defaults do. Outputs depend on it, so it may never change.

    >>> bands_and_rows_for(0.7), bands_and_rows_for(0.9)
    ((12, 9), (5, 22))
    """
    similarities = (np.arange(1000) + 0.5) / 1000

    def error(choice: tuple[int, int]) -> float:
        bands, rows = choice
        chance_of_removal = 1 - (1 - similarities**rows) ** bands
        return float(np.abs(chance_of_removal - (similarities >= threshold)).mean())

    hashes = NearDedup.bands * NearDedup.rows
    return min(((bands, rows) for rows in range(2, hashes + 1) for bands in range(1, hashes // rows + 1)), key=error)


def band_keys(texts: Sequence[bytes], ngram: int, bands: int, rows: int) -> Array:
    """Return a key for each text and band: a hash of the band's number and its MinHash values.

    >>> keys = band_keys([b"Low tide is at noon.", b"low tide is at NOON", b"Gulls nest on the roof."], 3, 2, 4)
    >>> (keys == keys[0]).tolist()
    [[True, True], [True, True], [False, False]]
    """
    hashes, offsets = _ngrams_of(texts, ngram)
    minhashes = _minhashes(hashes, offsets, bands * rows).reshape(bands, rows, len(texts))
    keys = np.repeat(scramble(np.arange(bands))[:, None], len(texts), axis=1)
    for row in range(rows):
        keys *= FACTOR
        keys += minhashes[:, row]
    return scramble(keys).T


def _ngrams_of(texts: Sequence[bytes], size: int) -> tuple[Array, Array]:
    """Return the hashes of all texts' n-grams, and the offsets of the texts in them.

    A text of fewer words than `size` is padded to one n-gram. One without any word is represented by its bytes.
    """
    hashes, offsets = words_of(texts)
    word_counts = np.diff(offsets)
    padding = np.maximum(size - word_counts, 0)
    if padding.any():
        hashes = np.insert(hashes, np.repeat(offsets[1:], padding), 0)
        offsets = offsets + np.append(0, np.cumsum(padding))
        for index in np.flatnonzero(word_counts == 0).tolist():
            hashes[offsets[index]] = xxhash.xxh3_64_intdigest(texts[index])
    # The last `size - 1` n-grams that start in a text run into the next one, so each text loses that many.
    spanning_two_texts = offsets[1:-1, None] - np.arange(1, size)
    ngram_offsets = offsets - np.arange(len(offsets)) * (size - 1)
    return np.delete(ngrams(hashes, size), spanning_two_texts.ravel()), ngram_offsets


def _minhashes(hashes: Array, offsets: Array, permutations: int) -> Array:
    """Return, for each permutation and each text, the lowest permuted hash of the text's n-grams.

    A permutation multiplies 32 bits by an odd number, which is several times as quick as with 64. The permutations take
    the two halves of a hash in turn, so that a band still tells n-grams apart by all 64 bits.
    """
    factors = scramble(_PERMUTATION_SALT, np.arange(permutations)).astype(np.uint32) | np.uint32(1)
    minima = np.full((permutations, len(offsets) - 1), 2**32 - 1, np.uint32)
    for start in range(0, len(hashes), _BLOCK_NGRAMS):
        block = scramble(hashes[start : start + _BLOCK_NGRAMS])
        halves = block.astype(np.uint32), (block >> np.uint64(32)).astype(np.uint32)
        texts = slice(offsets.searchsorted(start, "right") - 1, offsets.searchsorted(start + len(block)))
        text_starts = np.maximum(offsets[texts] - start, 0)
        permuted = np.empty(len(block), np.uint32)
        block_minima = np.empty((permutations, len(text_starts)), np.uint32)
        for number, factor in enumerate(factors):
            np.multiply(halves[number % 2], factor, out=permuted)
            np.minimum.reduceat(permuted, text_starts, out=block_minima[number])
        np.minimum(minima[:, texts], block_minima, out=minima[:, texts])
    return minima
