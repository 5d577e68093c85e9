"""Searching megabytes of UTF-8 for rare things, at a small fraction of what encoding them costs."""

import re
from collections.abc import Sequence

import numpy as np

from tokprep.batch import Array


class CharacterScanner:
    """Finds the characters in some half-open ranges of code points above ASCII.

    >>> CharacterScanner([(0x88F, 0x890), (0x1F600, 0x1F601)]).find("é\u088f中😀".encode()).tolist()
    [2, 8]
    """

    def __init__(self, ranges: Sequence[tuple[int, int]]) -> None:
        self._edges = np.array(sorted(edge for pair in ranges for edge in pair), np.int64)
        self._openings = np.zeros(1 << 16, bool)  # by a character's first two bytes
        for start, stop in ranges:
            self._openings[_opening(chr(start).encode()) : _opening(chr(stop - 1).encode()) + 1] = True
        self._lowest_lead = int(self._openings.argmax()) >> 8

    def find(self, text: bytes) -> Array:
        if not len(self._edges):
            return self._edges
        data = np.frombuffer(text, np.uint8)
        places = np.flatnonzero(data >= self._lowest_lead)
        places = places[self._openings[data[places].astype(np.uint16) << 8 | data[places + 1]]]
        lead, *rest = (data.take(places + step, mode="clip").astype(np.int64) for step in range(4))
        width = 2 + (lead >= 0xE0) + (lead >= 0xF0)
        bits = (lead & (0x7F >> width)) << 18 | (rest[0] & 0x3F) << 12 | (rest[1] & 0x3F) << 6 | rest[2] & 0x3F
        return places[np.searchsorted(self._edges, bits >> 6 * (4 - width), "right") % 2 == 1]


class StringScanner:
    """Finds some strings, such as special tokens. Fast when they begin with few different bytes.

    >>> StringScanner(["<s>", "[X]"]).find(b"<b><s>[X]<").tolist()
    [3, 6]
    """

    def __init__(self, strings: Sequence[str]) -> None:
        encoded = [string.encode() for string in strings]
        self._pattern = re.compile(b"|".join(map(re.escape, encoded)))
        self._seconds = {string[0]: np.zeros(256, bool) for string in encoded}
        for string in encoded:
            self._seconds[string[0]][string[1] if len(string) > 1 else slice(None)] = True

    def find(self, text: bytes) -> Array:
        data, found = np.frombuffer(text, np.uint8), []
        for first, seconds in self._seconds.items():
            places = np.flatnonzero(data == first)
            places = places[seconds[data.take(places + 1, mode="clip")]]
            found += [place for place in places.tolist() if self._pattern.match(text, place)]
        return np.array(found, np.int64)


def _opening(character: bytes) -> int:
    return character[0] << 8 | character[1]
