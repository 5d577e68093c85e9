"""Searching megabytes of UTF-8 for rare things, at a small fraction of what encoding them costs."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from tokprep.tables import Array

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


def few_places(flags: Array) -> Array:
    """What `np.flatnonzero` gives. Where few are set, looking at eight at a time is over twice as fast.

    >>> few_places(np.isin(np.arange(20), [0, 9, 10, 19])).tolist()
    [0, 9, 10, 19]
    """
    whole = len(flags) // 8 * 8
    eights = flags[:whole].view(np.uint64)
    found = np.flatnonzero(eights != 0)
    within = np.flatnonzero(eights.take(found).view(bool))
    return np.append(found.take(within >> 3) * 8 + (within & 7), whole + np.flatnonzero(flags[whole:]))


def _places_of(byte: int, text: bytes) -> Array:
    places, place = [], -1
    while (place := text.find(byte, place + 1)) >= 0:
        places.append(place)
        if len(places) > 100 + place // _RARE_ONE_IN:
            return few_places(np.frombuffer(text, np.uint8) == byte)
    return np.array(places, np.int64)
