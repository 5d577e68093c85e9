"""Texts as hashes of their words, without case, punctuation and spacing. Outputs depend on this: it may never change.

The rule goes by Unicode 3.2, of which every Python has a frozen copy, and by case folding, which Unicode keeps stable.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple
from unicodedata import ucd_3_2_0

import numpy as np

from tokprep.hashing import scramble
from tokprep.tables import Array

FACTOR = np.uint64(0xD1342543DE82EF95)
"""Of the polynomials by which characters make a word's hash, and words an n-gram's."""

_BLOCK = 1 << 15  # characters, so that the arrays stay in the processor's cache; a longer word is cut
_ALONE = 1 << 21  # marks a character that is a word by itself
_WITHOUT_SPACES = [
    (0x0E00, 0x0F00),  # Thai, Lao
    (0x1000, 0x10A0),  # Myanmar
    (0x1780, 0x1800),  # Khmer
    (0x3000, 0x3130),  # kana, Bopomofo
    (0x31A0, 0xA4D0),  # Han, Yi
    (0xF900, 0xFB00),  # Han, as is the next
    (0x20000, 0x40000),
]
_LATER_SIGNS = [(0x2000, 0x2C00), (0x2E00, 0x2E80), (0xFE00, 0xFE20), (0x1F000, 0x1FC00), (0xE0000, 0x110000)]
"""Where what was added after Unicode 3.2 is no letter."""


class Words(NamedTuple):
    hashes: Array
    offsets: Array  # where each text's words start, and where the last one's end


def words_of(texts: Sequence[bytes]) -> Words:
    """
    >>> hashes, offsets = words_of(["Ça va?".encode(), b"...", "çA--VA 中文".encode()])
    >>> offsets.tolist(), (hashes[:2] == hashes[2:4]).tolist()
    ([0, 2, 2, 6], [True, True])
    """
    wide = [text.decode().encode("utf-32") for text in texts]  # the byte order mark parts each from the one before
    text_starts = np.cumsum([0, *map(len, wide)]) // 4
    codes = np.frombuffer(b"".join(wide), np.uint32)
    del wide
    hashes, starts, done = [np.empty(0, np.uint64)], [np.empty(0, np.int64)], 0
    while done < len(codes):
        found, first, stop = _words_in(codes[done : done + _BLOCK])
        is_cut = done + _BLOCK < len(codes) and len(first) > 0 and first[-1] > 0 and stop[-1] == _BLOCK
        hashes.append(found[: len(found) - is_cut])
        starts.append(first[: len(first) - is_cut] + done)
        done += int(first[-1]) if is_cut else _BLOCK
    return Words(np.concatenate(hashes), np.concatenate(starts).searchsorted(text_starts))


def ngrams(hashes: Array, size: int) -> Array:
    """A hash for each run of `size` words. Times `FACTOR`, plus the next word, it is that of the run one longer."""
    count = max(len(hashes) - size + 1, 0)
    found = hashes[:count].copy()
    for start in range(0, count, _BLOCK):
        block = found[start : start + _BLOCK]
        for later in range(start + 1, start + size):
            block *= FACTOR
            block += hashes[later : later + len(block)]
    return found


def _words_in(codes: Array) -> tuple[Array, Array, Array]:
    """Their hashes, starts and ends."""
    values, (powers, inverses) = letters().take(codes), _powers()
    inside = np.zeros(len(codes) + 2, bool)
    np.not_equal(values, 0, out=inside[1:-1])
    if values.max() < _ALONE:
        edges = np.flatnonzero(inside[1:] != inside[:-1])
        starts, stops = edges[::2], edges[1::2]
    else:
        joins = np.zeros_like(inside)
        joins[1:-1] = inside[1:-1] & (values < _ALONE)
        apart = ~(joins[1:] & joins[:-1])
        starts, stops = np.flatnonzero(apart & inside[1:]), np.flatnonzero(apart & inside[:-1])
    if not len(starts):
        return powers[:0], starts, stops
    sums = np.cumsum(values * powers[: len(codes)]).take(stops - 1)  # what lies between words adds nothing
    sums[1:] -= sums[:-1].copy()
    return scramble(sums * inverses.take(starts)), starts, stops


@cache
def letters() -> Array:
    """For each code point: 0 if it parts words, or else the one that it counts as."""
    table = np.arange(0x110000, dtype=np.uint32)
    for start, stop in _LATER_SIGNS:
        table[start:stop] = 0
    for start, stop in _WITHOUT_SPACES:
        table[start:stop] |= _ALONE
    for code in (*range(0x3400), *range(0xA490, 0xA4D0), *range(0xE000, 0x10500), *range(0x1D000, 0x1D800)):
        if (kind := ucd_3_2_0.category(chr(code))) == "Cn":
            continue
        if kind[0] not in "LNM" or 0xFE00 <= code < 0xFE10:  # those choose between forms of a sign
            table[code] = 0
        elif len(plain := ucd_3_2_0.normalize("NFKC", chr(code)).casefold()) == 1:
            table[code] = ord(plain) | _ALONE * any(start <= ord(plain) < stop for start, stop in _WITHOUT_SPACES)
    return table


@cache
def _powers() -> tuple[Array, Array]:
    inverse = np.uint64(pow(int(FACTOR), -1, 1 << 64))
    return np.cumprod(np.full(_BLOCK, FACTOR)), np.cumprod(np.full(_BLOCK, inverse))
