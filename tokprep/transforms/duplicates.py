"""Duplicates. A worker only gives each document its keys; the job's own process asks who had them first."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import xxhash

from tokprep.hashing import scramble
from tokprep.schema import Column
from tokprep.settings import count
from tokprep.tables import Array
from tokprep.transforms.base import Context, Transform
from tokprep.transforms.documents import Documents
from tokprep.transforms.words import FACTOR, letters, ngrams, words_of

KEYS = "keys of "
"""With a transform's name, this is the column of its keys."""

MOST_NGRAM = 100
_MOST_PERMUTATIONS = 1024


@dataclass(kw_only=True)
class ByKeys(Transform):
    """A document goes if an earlier one had one of its keys."""

    reason: ClassVar[str]
    column = ""  # that holds the keys, once it is prepared

    @property
    def shape(self) -> tuple[int, int]:
        """The keys of a document, and the 64-bit numbers of a key."""
        raise NotImplementedError

    def keys(self, texts: list[bytes]) -> Array:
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

    def explain(self, match: int) -> tuple[str, None]:
        return self.reason, None


@dataclass(kw_only=True)
class Dedup(ByKeys):
    """Exact copies, by 128 bits of their text."""

    name, reason = "dedup", "a copy of an earlier document"

    @property
    def shape(self) -> tuple[int, int]:
        return 1, 2

    def keys(self, texts: list[bytes]) -> Array:
        return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, texts)), "<u8")


@dataclass(kw_only=True)
class NearDedup(ByKeys):
    """MinHash over the n-grams of words, with a key for each band."""

    ngram: int = 5
    bands: int = 14
    rows: int = 8

    name, reason = "near_dedup", "shares a MinHash band with an earlier document"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ngram = count("transform.near_dedup.ngram", self.ngram)
        self.bands = count("transform.near_dedup.bands", self.bands)
        self.rows = count("transform.near_dedup.rows", self.rows, minimum=2)
        if self.ngram > MOST_NGRAM:
            raise self.invalid("ngram", f"is too long. Choose up to {MOST_NGRAM} words")
        if self.bands * self.rows > _MOST_PERMUTATIONS:
            raise self.invalid("bands", f"times rows={self.rows} is over {_MOST_PERMUTATIONS} hashes. Lower either")

    def prepared(self, context: Context) -> Self:
        letters()  # once, and not in each worker
        return super().prepared(context)

    @property
    def shape(self) -> tuple[int, int]:
        return self.bands, 1

    def keys(self, texts: list[bytes]) -> Array:
        return band_keys(texts, self.ngram, self.bands, self.rows)


_BLOCK = 1 << 16  # n-grams, so that the arrays stay in the processor's cache
_PERMUTATION = 0x6D696E


def band_keys(texts: Sequence[bytes], ngram: int, bands: int, rows: int) -> Array:
    """A key for each text and band. Texts whose n-grams have the Jaccard similarity s share it with chance s**rows."""
    minima = _minima(*_shingles(texts, ngram), bands * rows).reshape(bands, rows, len(texts))
    keys = np.repeat(scramble(np.arange(bands))[:, None], len(texts), axis=1)
    for row in range(rows):
        keys *= FACTOR
        keys += minima[:, row]
    return scramble(keys).T


def _shingles(texts: Sequence[bytes], size: int) -> tuple[Array, Array]:
    """The texts' n-grams, and their offsets. A shorter text is one n-gram; one without words stands for itself."""
    hashes, offsets = words_of(texts)
    counts = np.diff(offsets)
    if (lacking := np.maximum(size - counts, 0)).any():
        hashes = np.insert(hashes, np.repeat(offsets[1:], lacking), 0)
        offsets = offsets + np.append(0, np.cumsum(lacking))
        for place in np.flatnonzero(counts == 0).tolist():
            hashes[offsets[place]] = xxhash.xxh3_64_intdigest(texts[place])
    across = offsets[1:-1, None] - np.arange(1, size)
    return np.delete(ngrams(hashes, size), across.ravel()), offsets - np.arange(len(offsets)) * (size - 1)


def _minima(shingles: Array, offsets: Array, count: int) -> Array:
    """A permutation multiplies 32 bits by an odd number, which is several times as quick as with 64.

    They take the two halves of an n-gram's hash in turn, so that a band still tells n-grams apart by all 64 bits.
    """
    factors = scramble(_PERMUTATION, np.arange(count)).astype(np.uint32) | np.uint32(1)
    minima = np.full((count, len(offsets) - 1), 2**32 - 1, np.uint32)
    for start in range(0, len(shingles), _BLOCK):
        block = scramble(shingles[start : start + _BLOCK])
        halves = block.astype(np.uint32), (block >> np.uint64(32)).astype(np.uint32)
        first, stop = offsets.searchsorted(start, "right") - 1, offsets.searchsorted(start + len(block))
        cuts, permuted = np.maximum(offsets[first:stop] - start, 0), np.empty(len(block), np.uint32)
        found = np.empty((count, len(cuts)), np.uint32)
        for number, factor in enumerate(factors):
            np.minimum.reduceat(np.multiply(halves[number % 2], factor, out=permuted), cuts, out=found[number])
        np.minimum(minima[:, first:stop], found, out=minima[:, first:stop])
    return minima
