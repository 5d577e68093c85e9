"""Turns texts into the hashes of their words, for `near_dedup` and `decontaminate`.

Case, punctuation and spacing do not count. Outputs depend on these hashes, so they may never change. That is why the
rule goes by Unicode 3.2, of which every Python has a frozen copy, and by case folding, which Unicode keeps stable.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple
from unicodedata import ucd_3_2_0

import numpy as np

from tokprep.hashing import scramble
from tokprep.tables import Array

FACTOR = np.uint64(0xD1342543DE82EF95)
"""The base of the polynomial hashes that turn characters into a word's hash, and words into an n-gram's."""

MAX_NGRAM = 100

_BLOCK = 1 << 15  # This many characters are handled at a time, to stay in the processor's cache. A longer word is cut.
_WHOLE_WORD = 1 << 21  # This bit marks a character that is a word by itself.
_SCRIPTS_WITHOUT_SPACES = [
    (0x0E00, 0x0F00),  # Thai, Lao
    (0x1000, 0x10A0),  # Myanmar
    (0x1780, 0x1800),  # Khmer
    (0x3000, 0x3130),  # kana, Bopomofo
    (0x31A0, 0xA4D0),  # Han, Yi
    (0xF900, 0xFB00),  # Han, as is the next
    (0x20000, 0x40000),
]
SYMBOL_BLOCKS = [(0x2000, 0x2C00), (0x2E00, 0x2E80), (0xFE00, 0xFE20), (0x1F000, 0x1FC00), (0xE0000, 0x110000)]
"""A character that was added after Unicode 3.2 counts as a letter, unless it is in one of these ranges."""

RANGES_TO_LOOK_UP = [(0, 0x3400), (0xA490, 0xA4D0), (0xE000, 0x10500), (0x1D000, 0x1D800)]
"""The ranges whose characters are looked up one by one. The others are set as a whole, which is much quicker."""

_VARIATION_SELECTORS = range(0xFE00, 0xFE10)


class Words(NamedTuple):
    """The words of some texts."""

    hashes: Array
    offsets: Array  # Where each text's words start in `hashes`, and where the last one's end.


def words_of(texts: Sequence[bytes]) -> Words:
    """Split texts into words, and hash each word.

    >>> hashes, offsets = words_of(["Ça va?".encode(), b"...", "çA--VA 中文".encode()])
    >>> offsets.tolist(), (hashes[:2] == hashes[2:4]).tolist()
    ([0, 2, 2, 6], [True, True])
    """
    utf32 = [text.decode().encode("utf-32") for text in texts]  # The byte order mark separates each from the last.
    text_starts = np.cumsum([0, *map(len, utf32)]) // 4
    code_points = np.frombuffer(b"".join(utf32), np.uint32)
    del utf32

    all_hashes = [np.empty(0, np.uint64)]
    all_starts = [np.empty(0, np.int64)]
    position = 0
    while position < len(code_points):
        hashes, starts, stops = _words_in_block(code_points[position : position + _BLOCK])
        # A word that may go on is left for the next block, unless it fills this one.
        more_follows = position + _BLOCK < len(code_points)
        last_word_is_cut = more_follows and len(starts) > 0 and starts[-1] > 0 and stops[-1] == _BLOCK
        word_count = len(starts) - 1 if last_word_is_cut else len(starts)
        all_hashes.append(hashes[:word_count])
        all_starts.append(starts[:word_count] + position)
        position += int(starts[-1]) if last_word_is_cut else _BLOCK
    return Words(np.concatenate(all_hashes), np.concatenate(all_starts).searchsorted(text_starts))


def ngrams(hashes: Array, size: int) -> Array:
    """Return a hash for each run of `size` words.

    To extend a run by a word, multiply its hash by `FACTOR` and add the word's.
    """
    count = max(len(hashes) - size + 1, 0)
    ngram_hashes = hashes[:count].copy()
    for start in range(0, count, _BLOCK):
        block = ngram_hashes[start : start + _BLOCK]
        for next_start in range(start + 1, start + size):
            block *= FACTOR
            block += hashes[next_start : next_start + len(block)]
    return ngram_hashes


def _words_in_block(code_points: Array) -> tuple[Array, Array, Array]:
    """Return the hash of each word, where it starts, and where it ends."""
    values = letters().take(code_points)
    starts, stops = _word_edges(values)
    if not len(starts):
        return np.empty(0, np.uint64), starts, stops
    # One running sum of value * FACTOR**position serves all words, as separators add 0. A word's share of it is the
    # difference from the word before. Dividing that by FACTOR**start makes it independent of where the word stands.
    powers, inverse_powers = _powers()
    sums = np.cumsum(values * powers[: len(code_points)]).take(stops - 1)
    sums[1:] -= sums[:-1].copy()
    return scramble(sums * inverse_powers.take(starts)), starts, stops


def _word_edges(values: Array) -> tuple[Array, Array]:
    """Return where each word starts and ends, among characters that have been looked up in `letters`."""
    is_letter = np.zeros(len(values) + 2, bool)  # It has one more element at each end.
    np.not_equal(values, 0, out=is_letter[1:-1])
    if values.max() < _WHOLE_WORD:
        edges = np.flatnonzero(is_letter[1:] != is_letter[:-1])
        return edges[::2], edges[1::2]
    can_join = np.zeros_like(is_letter)
    can_join[1:-1] = is_letter[1:-1] & (values < _WHOLE_WORD)
    is_break = ~(can_join[1:] & can_join[:-1])
    return np.flatnonzero(is_break & is_letter[1:]), np.flatnonzero(is_break & is_letter[:-1])


@cache
def letters() -> Array:
    """Return a table from each code point to the one that it counts as, or to 0 if it separates words."""
    table = np.arange(0x110000, dtype=np.uint32)
    for start, stop in SYMBOL_BLOCKS:
        table[start:stop] = 0
    for start, stop in _SCRIPTS_WITHOUT_SPACES:
        table[start:stop] |= _WHOLE_WORD
    for code_point in (code_point for start, stop in RANGES_TO_LOOK_UP for code_point in range(start, stop)):
        category = ucd_3_2_0.category(chr(code_point))
        if category == "Cn":  # It is unassigned.
            continue
        if category[0] not in "LNM" or code_point in _VARIATION_SELECTORS:
            table[code_point] = 0
            continue
        folded = ucd_3_2_0.normalize("NFKC", chr(code_point)).casefold()
        if len(folded) == 1:
            is_whole_word = any(start <= ord(folded) < stop for start, stop in _SCRIPTS_WITHOUT_SPACES)
            table[code_point] = ord(folded) | _WHOLE_WORD if is_whole_word else ord(folded)
    return table


@cache
def _powers() -> tuple[Array, Array]:
    """Return the powers of `FACTOR`, and those of its inverse modulo 2**64."""
    inverse = np.uint64(pow(int(FACTOR), -1, 1 << 64))
    return np.cumprod(np.full(_BLOCK, FACTOR)), np.cumprod(np.full(_BLOCK, inverse))
