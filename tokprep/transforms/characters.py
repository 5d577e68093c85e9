"""The classes of characters by which the rule sets split words and judge them.

Outputs depend on these classes, so they may never change. As in `words.py`, they go by Unicode 3.2, of which every
Python has a frozen copy, and a character that was added later counts as a letter unless it is in a block of symbols.
"""

from functools import cache
from unicodedata import ucd_3_2_0

import numpy as np

from tokprep.tables import Array
from tokprep.transforms.words import RANGES_TO_LOOK_UP, SYMBOL_BLOCKS

# A character's class is a sum of these bits. That of white space is 0.
LOWER = 1  # A small letter, a letter without case, or a mark such as an accent.
UPPER = 2
DIGIT = 4
SIGN = 8  # Any other character that is not white space.
ALPHABETIC = 16  # As `str.isalpha` has it, so not a mark.
NOT_PUNCTUATION = 32
LETTER = LOWER | UPPER


def _from_ranges(ranges: str) -> str:
    """Return the characters of hexadecimal ranges.

    >>> _from_ranges("21 61-63")
    '!abc'
    """
    bounds = [[int(number, 16) for number in item.split("-")] for item in ranges.split()]
    return "".join(chr(code_point) for pair in bounds for code_point in range(pair[0], pair[-1] + 1))


SPACES = _from_ranges("9-D 1C-20 85 A0 1680 2000-200A 2028-2029 202F 205F 3000")
"""The characters at which `str.split` cuts."""

SENTENCE_ENDS = frozenset(
    _from_ranges(
        "21 2E 3F 589 61D-61F 6D4 700-702 7F9 837 839 83D-83E 964-965 104A-104B 1362 1367-1368 166E 1735-1736 "
        "17D4-17D6 17D9-17DA 1803 1809 1944-1945 1AA8-1AAB 1B5A-1B5B 1B5E-1B5F 1B7D-1B7E 1C3B-1C3C 1C7E-1C7F 203C-203D "
        "2047-2049 2E2E 2E3C 2E53-2E54 3002 A4FF A60E-A60F A6F3 A6F7 A876-A877 A8CE-A8CF A92F A9C8-A9C9 AA5D-AA5F "
        "AAF0-AAF1 ABEB FE52 FE56-FE57 FF01 FF0E FF1F FF61 10A56-10A57 10F55-10F59 10F86-10F89 11047-11048 110BE-110C1 "
        "11141-11143 111C5-111C6 111CD 111DE-111DF 11238-11239 1123B-1123C 112A9 1144B-1144C 115C2-115C3 115C9-115D7 "
        "11641-11642 1173C-1173E 11944 11946 11A42-11A43 11A9B-11A9C 11C41-11C42 11EF7-11EF8 11F43-11F44 16A6E-16A6F "
        "16AF5 16B37-16B38 16B44 16E98 1BC9F 1DA88"
    )
)
"""The characters that end a sentence for FineWeb: Unicode 15's `Sentence_Terminal`, and five signs of Khmer."""

_PUNCTUATION = SENTENCE_ENDS.union(
    _from_ranges(
        "0-2F 3A-40 5B-60 7B-9F "  # ASCII's signs, and the control characters
        "AB B4 BB 2013-2014 2019 201C-201E 2026 2236 2501 25BA 3001 3008-300D 3010-3011 "
        "FF05 FF08-FF09 FF0C FF11 FF1A-FF1B FF5E"
    )
)
"""What Gopher's rules take for punctuation, as datatrove runs them. A word of these alone is not counted."""

_CLASS_BY_CATEGORY = {"Lu": UPPER | ALPHABETIC, "Lt": UPPER | ALPHABETIC, "Nd": DIGIT, "No": DIGIT}
_CLASS_BY_MAJOR_CATEGORY = {"L": LOWER | ALPHABETIC, "M": LOWER}


@cache
def classes() -> Array:
    """Return a table from each code point to its class."""
    table = np.full(0x110000, LOWER | ALPHABETIC, np.uint8)
    for start, stop in SYMBOL_BLOCKS:
        table[start:stop] = SIGN
    for code_point in (code_point for start, stop in RANGES_TO_LOOK_UP for code_point in range(start, stop)):
        category = ucd_3_2_0.category(chr(code_point))
        if category != "Cn":  # It is assigned.
            table[code_point] = _CLASS_BY_CATEGORY.get(category) or _CLASS_BY_MAJOR_CATEGORY.get(category[0], SIGN)
    table |= NOT_PUNCTUATION
    table[code_points("".join(_PUNCTUATION))] &= ~np.uint8(NOT_PUNCTUATION)
    table[code_points("".join(SENTENCE_ENDS))] = SIGN
    table[code_points(SPACES)] = 0
    return table


def code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
