"""Splits texts into the words that the rule sets count. Unlike in `words.py`, signs are words too, and case is kept.

The published limits were tuned on spaCy's words. These rules come close to those, and run on arrays. Outputs depend
on them, so they may never change.

>>> Splitter().split("Don't ask Mr. Lee (well-known), it's 3.14...")
['Do', "n't", 'ask', 'Mr.', 'Lee', '(', 'well', '-', 'known', ')', ',', 'it', "'s", '3.14', '...']
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from tokprep.tables import Array
from tokprep.transforms.characters import ALPHABETIC, DIGIT, LETTER, LOWER, SIGN, UPPER, classes, code_points

_BLOCK_CHARACTERS = 1 << 18  # About this many are handled at a time, so that the arrays stay in the processor's cache.
_MARGIN = " " * 4  # A rule may look this far to either side of a sign.
_SPACE = re.compile(r"\s")

# The traits of signs
_CUTS_BEFORE_LETTER = 1
_CUTS_BETWEEN_DIGITS = 2
_ALWAYS_CUTS = 4
_ATTACHES = 8  # It stays with a word that it touches, as in -v and /usr, and with its own repeats.
_APOSTROPHE = 16
_SIGNS_BY_TRAIT = {
    _CUTS_BEFORE_LETTER: "-–~:<>=/",
    _CUTS_BETWEEN_DIGITS: "+-*^",
    _ALWAYS_CUTS: "…—",
    _ATTACHES: "-~^/\\|@+.",
    _APOSTROPHE: "'’",
}


@dataclass(frozen=True)
class WordTable:
    """The words of some texts."""

    text: str  # All the texts, with white space between them.
    offsets: Array  # The index of each text's first word, and then the number of all words.
    starts: Array  # Where each word starts in `text`.
    lengths: Array
    classes: Array  # A word has the bit ALPHABETIC or NOT_PUNCTUATION if any of its characters does.
    sketch: bytes  # A byte for each character of each word. Equal characters have equal bytes.

    def words(self, first: int, stop: int) -> list[str]:
        """Return the words in a range of indexes."""
        starts = self.starts[first:stop]
        stops = starts + self.lengths[first:stop]
        return [self.text[start:end] for start, end in zip(starts.tolist(), stops.tolist(), strict=True)]

    def words_of(self, text_index: int, step: int = 16) -> Iterator[str]:
        """Yield the words of one text, for a caller that will probably need only the first few."""
        first, stop = self.offsets[text_index : text_index + 2].tolist()
        for start in range(first, stop, step):
            yield from self.words(start, min(start + step, stop))

    def all_words_of(self, text_index: int) -> list[str]:
        """Return the words of one text."""
        return self.words(*self.offsets[text_index : text_index + 2].tolist())

    def without_spaces(self, text_index: int) -> str:
        """Return the words of one text, joined by nothing."""
        first, stop = self.offsets[text_index : text_index + 2].tolist()
        if first == stop:
            return ""
        return "".join(self.text[self.starts[first] : self.starts[stop - 1] + self.lengths[stop - 1]].split())

    def totals(self, values: Array) -> list[int]:
        """Sum a value of each word over each text."""
        has_words = np.diff(self.offsets) > 0
        totals = np.zeros(len(has_words), np.int64)
        totals[has_words] = np.add.reduceat(values, self.offsets[:-1][has_words], dtype=np.int64)
        return totals.tolist()


@dataclass(frozen=True)
class Splitter:
    """Cuts at white space and at signs."""

    cuts_at_hyphens: bool = True  # Between letters.
    suffixes: re.Pattern[str] | None = None  # Each starts with a hyphen, and is one word with it.
    apostrophe: Literal["starts a word", "ends a word", "is inside"] = "starts a word"  # Between letters.

    def split(self, text: str) -> list[str]:
        """Return the words of one text."""
        table = self.table([text])
        return table.words(0, len(table.starts))

    def tables(self, texts: Sequence[str]) -> Iterator[WordTable]:
        """Yield the words of all texts, a few texts at a time."""
        first = 0
        size = 0
        for stop, text in enumerate(texts, 1):
            size += len(text)
            if size >= _BLOCK_CHARACTERS or stop == len(texts):
                yield self.table(texts[first:stop])
                first = stop
                size = 0

    def table(self, texts: Sequence[str]) -> WordTable:
        """Return the words of some texts. A long text is split piece by piece, which takes less memory."""
        text = " ".join(texts)
        pieces: list[tuple[Array, Array, Array, bytes]] = []
        start = 0
        while start < len(text) or not pieces:
            space = _SPACE.search(text, start + 2 * _BLOCK_CHARACTERS)
            stop = space.end() if space else len(text)
            pieces.append(self._split_piece(text[start:stop], start))
            start = stop
        *columns, sketches = zip(*pieces, strict=True)
        starts, lengths, word_classes = (
            column[0] if len(column) == 1 else np.concatenate(column) for column in columns
        )
        text_starts = np.cumsum([0, *(len(text) + 1 for text in texts)])
        return WordTable(text, starts.searchsorted(text_starts), starts, lengths, word_classes, b"".join(sketches))

    def _split_piece(self, piece: str, offset: int) -> tuple[Array, Array, Array, bytes]:
        """Return the starts, lengths, classes and sketch of the words in a piece that lies at `offset` in its text."""
        codes = code_points(f"{_MARGIN}{piece}{_MARGIN}")
        character_classes = classes().take(codes)
        is_not_space = character_classes != 0
        is_cut_before = np.zeros(len(codes), bool)
        np.not_equal(is_not_space[1:], is_not_space[:-1], out=is_cut_before[1:])
        self._cut_at_signs(codes, character_classes, is_cut_before)
        if self.suffixes:
            is_cut_before[[len(_MARGIN) + suffix.start() + 1 for suffix in self.suffixes.finditer(piece)]] = False

        starts = np.flatnonzero(is_cut_before & is_not_space)
        stops = np.flatnonzero(is_cut_before[1:] & is_not_space[:-1]) + 1
        word_classes = _classes_of_words(character_classes, starts, stops)
        sketch = codes.astype(np.uint8).compress(is_not_space).tobytes()
        return starts + (offset - len(_MARGIN)), stops - starts, word_classes, sketch

    def _cut_at_signs(self, codes: Array, character_classes: Array, is_cut_before: Array) -> None:
        """Mark the further cuts that signs make."""
        signs = _Signs(codes, character_classes)
        between_letters = signs.is_alone & signs.follows(LETTER) & signs.precedes(LETTER)
        is_own_word = np.where(signs.is_inside, signs.cuts_inside(), ~signs.attaches_to_word())
        is_own_word &= ~signs.ends_abbreviation()
        if not self.cuts_at_hyphens:
            is_own_word &= ~(between_letters & (signs.codes == ord("-")))
        attaches = signs.have(_ATTACHES)
        is_cut_before[signs.positions[is_own_word & ~(attaches & signs.repeats_previous)]] = True
        is_cut_before[signs.positions[is_own_word & ~(attaches & signs.repeats_next)] + 1] = True

        apostrophes = signs.positions[between_letters & signs.have(_APOSTROPHE)]
        if self.apostrophe == "ends a word":
            is_cut_before[apostrophes + 1] = True
        elif self.apostrophe == "starts a word":
            is_negation = (codes[apostrophes - 1] == ord("n")) & (codes[apostrophes + 1] == ord("t"))
            is_cut_before[apostrophes - is_negation] = True  # For n't, the cut comes before the n.


@dataclass(frozen=True)
class Segmenter(Splitter):
    """Takes its words from a library, for a script without spaces. A subclass implements `segment`."""

    def segment(self, text: str) -> list[str]:
        raise NotImplementedError

    def table(self, texts: Sequence[str]) -> WordTable:
        return super().table([" ".join(self.segment(text)) for text in texts])

    def _cut_at_signs(self, codes: Array, character_classes: Array, is_cut_before: Array) -> None:
        """Make no further cuts."""


@dataclass(frozen=True)
class Jieba(Segmenter):
    """Splits Chinese, with the dictionary on which FineWeb-2's limits were tuned."""

    def segment(self, text: str) -> list[str]:
        import rjieba

        return rjieba.cut(text)


class _Signs:
    """The signs of a text. Each array has an element for each sign. A *run* is one or more signs in a row."""

    def __init__(self, codes: Array, character_classes: Array) -> None:
        self._all_codes = codes
        self._all_classes = character_classes
        self.positions = np.flatnonzero((character_classes & SIGN) != 0)
        self.codes = codes.take(self.positions)
        self._traits = _traits().take(self.codes)
        self.repeats_previous = self._code_at(-1) == self.codes
        self.repeats_next = self._code_at(1) == self.codes

        previous_classes = self._class_at(-1)
        next_classes = self._class_at(1)
        self._opens_run = (previous_classes & SIGN) == 0
        closes_run = (next_classes & SIGN) == 0
        run_numbers = np.cumsum(self._opens_run) - 1
        self._class_before_run = previous_classes[self._opens_run].take(run_numbers)
        self._class_after_run = next_classes[closes_run].take(run_numbers)
        self.is_alone = self._opens_run & closes_run
        self.is_inside = (self._class_before_run != 0) & (self._class_after_run != 0)
        self._is_full_stop = self.codes == ord(".")

    def have(self, trait: int) -> Array:
        return (self._traits & trait) != 0

    def follows(self, character_class: int) -> Array:
        return (self._class_before_run & character_class) != 0

    def precedes(self, character_class: int) -> Array:
        return (self._class_after_run & character_class) != 0

    def cuts_inside(self) -> Array:
        """Tell which signs are words although they have letters or digits on both sides, as in a/b, 1+2 and a...b."""
        cuts_if_alone = (
            (self.have(_CUTS_BEFORE_LETTER) & self.precedes(LETTER))
            | (self.have(_CUTS_BETWEEN_DIGITS) & self.follows(DIGIT) & self.precedes(DIGIT))
            | ((self.codes == ord(",")) & self.follows(LETTER) & self.precedes(LETTER))
            | (self._is_full_stop & self.follows(LOWER) & self.precedes(UPPER))
        )
        cuts_if_repeated = self._is_full_stop | (self.codes == ord("-"))
        is_repeated = self.repeats_previous | self.repeats_next
        return (cuts_if_alone & self.is_alone) | (cuts_if_repeated & is_repeated) | self.have(_ALWAYS_CUTS)

    def attaches_to_word(self) -> Array:
        """Tell which signs at the edge of a word belong to it, as in .txt and --help. A closing full stop does not."""
        touches_word = (self._class_after_run != 0) | ((self._class_before_run != 0) & ~self._is_full_stop)
        is_hyphen = self.codes == ord("-")
        opens_option = is_hyphen & ((self._class_at(1 + self.repeats_next) & LETTER) != 0)
        return (self.have(_ATTACHES) & self.is_alone & touches_word) | opens_option

    def ends_abbreviation(self) -> Array:
        """Tell which full stops belong to an initial, or to a title such as Mr, Dr, St or Mrs."""
        last, second_last = self._code_at(-1), self._code_at(-2)

        def starts_word(distance: int) -> Array:
            return (self._class_at(-distance - 1) & (LETTER | DIGIT)) == 0

        def is_capitalized(length: int) -> Array:
            return starts_word(length) & ((self._class_at(-length) & UPPER) != 0)

        is_short_title = (last == ord("r")) | ((second_last == ord("S")) & (last == ord("t")))
        is_long_title = (second_last == ord("r")) & (last == ord("s"))
        is_title = (is_short_title & is_capitalized(2)) | (is_long_title & is_capitalized(3))
        follows_word = self._opens_run & self.follows(LETTER)
        return self._is_full_stop & ~self.repeats_next & follows_word & (starts_word(1) | is_title)

    def _code_at(self, distance: int) -> Array:
        return self._all_codes.take(self.positions + distance)

    def _class_at(self, distance: int | Array) -> Array:
        return self._all_classes.take(self.positions + distance)


def _classes_of_words(character_classes: Array, starts: Array, stops: Array) -> Array:
    """Join the classes of each word's characters. For most words, the first character already tells all."""
    word_classes = character_classes.take(starts)
    others = np.flatnonzero(((word_classes & ALPHABETIC) == 0) & (stops - starts > 1))
    edges = np.stack([starts.take(others), stops.take(others)], axis=1).ravel()
    word_classes[others] = np.bitwise_or.reduceat(character_classes, edges)[::2]
    return word_classes


@cache
def _traits() -> Array:
    """Return a table from each code point to its traits."""
    table = np.zeros(0x110000, np.uint8)
    for trait, signs in _SIGNS_BY_TRAIT.items():
        table[code_points(signs)] |= trait
    return table
