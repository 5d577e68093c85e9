"""MinHash signatures, cut into bands. Outputs depend on this: it may never change."""

from collections.abc import Sequence

import numpy as np
import xxhash

from tokprep.hashing import scramble
from tokprep.tables import Array
from tokprep.transforms.words import FACTOR, ngrams, words_of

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
