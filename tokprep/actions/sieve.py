"""Ruling documents out by their ids alone, which is several times as quick as spelling them."""

from collections.abc import Iterator, Sequence

import numpy as np

from tokprep.tables import Array

_PLACES, _MOST_BYTES = 8, 64


class Sieve:
    """A match needs a token over each of its bytes. For a few of those, this knows which tokens could lie there."""

    def __init__(self, spellings: Sequence[bytes], needle: bytes) -> None:
        needle = needle[:_MOST_BYTES]
        places = np.linspace(0, len(needle) - 1, _PLACES).astype(int).tolist()
        self._bits = np.zeros(len(spellings), np.uint8)
        for token, spelling in enumerate(spellings):
            for start in _alignments(spelling, needle) if spelling else ():
                self._bits[token] |= sum(1 << bit for bit, at in enumerate(places) if 0 <= at - start < len(spelling))

    def may_match(self, ids: Array, starts: Array) -> Array:
        """For each of the runs that begin at `starts`."""
        return np.bitwise_or.reduceat(self._bits.take(ids), starts) == (1 << _PLACES) - 1


def _alignments(spelling: bytes, needle: bytes) -> Iterator[int]:
    """Where a token may start, counted from the start of a match that it overlaps.

    >>> sorted(_alignments(b"aba", b"abab"))
    [-2, 0, 2]
    """
    for sign, inner, outer in ((1, spelling, needle), (-1, needle, spelling)):
        at = -1 if sign > 0 else 0
        while (at := outer.find(inner[0], at + 1)) >= 0:
            if inner.startswith(outer[at : at + len(inner)]):
                yield sign * at
