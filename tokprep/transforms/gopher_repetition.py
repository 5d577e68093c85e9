"""The transform `gopher_repetition`, which removes documents that repeat paragraphs, lines or runs of words.

Counting every document's n-grams would be slow. So `_Screen` first finds, on arrays and by hashes, an upper bound for
each measure. Only a document whose bound is over the limit is measured by the rule's own definition.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tokprep.tables import Array
from tokprep.transforms.documents import Documents
from tokprep.transforms.rule_set import LanguageFile, Limit, Measures, Rule, RuleSet, count_copies
from tokprep.transforms.splitter import WordTable

_PARAGRAPH_BREAK = re.compile(r"\n\n+")
_TOP_RULES = {size: f"max_top_{size}_gram_chars" for size in (2, 3, 4)}
_DUPLICATE_RULES = {size: f"max_duplicate_{size}_gram_chars" for size in range(5, 11)}
_NGRAM_RULES = _TOP_RULES | _DUPLICATE_RULES
_TOP_DEFAULTS = (0.2, 0.18, 0.16)
_DUPLICATE_DEFAULTS = (0.15, 0.14, 0.13, 0.12, 0.11, 0.1)

_MULTIPLIERS = [np.uint64(odd) for odd in (0xD1342543DE82EF95, 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9)]


@dataclass(kw_only=True)
class GopherRepetition(RuleSet):
    """Remove the documents that repeat themselves, by Gopher's rules as datatrove 0.10.1 has them.

    Each limit is the highest share that is allowed. A limit of "auto" takes the value in the file `limits`, or else
    FineWeb's. None or 0 turns a rule off.

    Args:
        max_duplicate_paragraphs: The share of paragraphs that equal an earlier one.
        max_duplicate_paragraph_chars: The share of characters in such paragraphs.
        max_duplicate_lines: The share of lines that equal an earlier one.
        max_duplicate_line_chars: The share of characters in such lines.
        max_top_2_gram_chars: The share of characters in the commonest run of 2 words. Runs of 3 and 4 words have
            arguments like this one.
        max_duplicate_5_gram_chars: The share of characters in repeated runs of 5 words. Runs of 6 to 10 words have
            arguments like this one.
        limits: The path or URL of FineWeb-2's file for a language other than English, such as fra_Latn.yml.
        sources: In a mix, the names of the sources to which this applies. By default, it applies to all.

    Examples:
        >>> lenient = GopherRepetition(max_duplicate_lines=0.5, max_top_2_gram_chars=None)
    """

    max_duplicate_paragraphs: Limit = "auto"
    max_duplicate_paragraph_chars: Limit = "auto"
    max_duplicate_lines: Limit = "auto"
    max_duplicate_line_chars: Limit = "auto"
    max_top_2_gram_chars: Limit = "auto"
    max_top_3_gram_chars: Limit = "auto"
    max_top_4_gram_chars: Limit = "auto"
    max_duplicate_5_gram_chars: Limit = "auto"
    max_duplicate_6_gram_chars: Limit = "auto"
    max_duplicate_7_gram_chars: Limit = "auto"
    max_duplicate_8_gram_chars: Limit = "auto"
    max_duplicate_9_gram_chars: Limit = "auto"
    max_duplicate_10_gram_chars: Limit = "auto"

    name = "gopher_repetition"
    zero_is_off = True
    rules = {  # noqa: RUF012
        "max_duplicate_paragraphs": Rule(0.3, "share of paragraphs that are copies"),
        "max_duplicate_paragraph_chars": Rule(0.2, "share of characters in copied paragraphs"),
        "max_duplicate_lines": Rule(0.3, "share of lines that are copies"),
        "max_duplicate_line_chars": Rule(0.2, "share of characters in copied lines"),
        **{
            key: Rule(default, f"share of characters in the commonest {size}-gram", is_share=False)  # They overlap.
            for (size, key), default in zip(_TOP_RULES.items(), _TOP_DEFAULTS, strict=True)
        },
        **{
            key: Rule(default, f"share of characters in repeated {size}-grams")
            for (size, key), default in zip(_DUPLICATE_RULES.items(), _DUPLICATE_DEFAULTS, strict=True)
        },
    }

    def limits_in(self, file: LanguageFile) -> Mapping[str, float | None]:
        return {
            "max_duplicate_paragraphs": None,
            "max_duplicate_paragraph_chars": None,
            "max_duplicate_lines": file.dup_line_frac,
            "max_duplicate_line_chars": None,
            **{key: dict(file.top_n_grams).get(size) for size, key in _TOP_RULES.items()},
            **{key: dict(file.dup_n_grams).get(size) for size, key in _DUPLICATE_RULES.items()},
        }

    def apply(self, documents: Documents) -> None:
        self._remove_failing(documents, self._all_measures(documents))

    def _all_measures(self, documents: Documents) -> Iterator[Measures]:
        for table, texts in self._word_tables(documents):
            # One character less makes up for rounding. A text that is no longer among the documents may have any.
            lengths = np.full(len(table.offsets) - 1, np.inf)
            lengths[[number for number, _ in texts]] = [len(text) for _, text in texts]
            screen = _Screen(table, {size: lengths * self._limit_of[rule] - 1 for size, rule in _NGRAM_RULES.items()})
            for number, text in texts:
                yield self._measures(text, screen, number)

    def _measures(self, text: str, screen: "_Screen", number: int) -> Measures:
        if "\n\n" in text:
            paragraphs = _PARAGRAPH_BREAK.split(text.strip())
            copies, characters = count_copies(paragraphs)
            yield "max_duplicate_paragraphs", copies / len(paragraphs)
            yield "max_duplicate_paragraph_chars", characters / len(text)

        # Several breaks in a row count as one, but a break at either end gives an empty line.
        lines = [*filter(None, text.split("\n")), *[""] * (text.startswith("\n") + text.endswith("\n"))]
        copies, characters = count_copies(lines)
        yield "max_duplicate_lines", copies / len(lines)
        yield "max_duplicate_line_chars", characters / len(text)

        for size in screen.suspected[number]:
            count = _top_ngram_characters if size in _TOP_RULES else _duplicate_ngram_characters
            yield _NGRAM_RULES[size], count(screen.candidates(size, number)) / len(text)


_Ngrams = Iterator[tuple[int, list[str]]]
"""Some n-grams of a document in order, each with the index of its first word. They include all that occur twice."""


def _top_ngram_characters(ngrams: _Ngrams) -> int:
    """Return the count of the commonest n-gram times its length with spaces. Among equals, the earliest wins."""
    ((ngram, count),) = Counter(" ".join(words) for _, words in ngrams).most_common(1)
    return count * len(ngram)


def _duplicate_ngram_characters(ngrams: _Ngrams) -> int:
    """Go from the left, and add up the n-grams that came before, without spaces. After each, go on from its end."""
    seen = set()
    total = 0
    next_index = 0
    for index, words in ngrams:
        if index < next_index:
            continue
        ngram = "".join(words)
        if ngram in seen:
            total += len(ngram)
            next_index = index + len(words)
        seen.add(ngram)
    return total


class _Screen:
    """Finds the n-grams of a table that may occur twice in their text, and from those an upper bound for each rule.

    It compares weak hashes, and lets an n-gram run on into the next text. Both can only raise a bound. An n-gram is
    known by the index of its first word.
    """

    def __init__(self, table: WordTable, allowed: Mapping[int, Array]) -> None:
        """`allowed` has, for each size of n-gram, the characters that each text may have under that size's rule."""
        self.suspected: list[list[int]] = [[] for _ in table.offsets[1:]]  # The sizes whose rules a text may break.
        self._table = table
        self._allowed = allowed
        self._repeated: dict[int, Array] = {}  # The n-grams of each size that may occur twice.
        self._text_of_word = np.repeat(np.arange(len(self.suspected)), np.diff(table.offsets))
        # Where each word starts in the sketch. Some empty words follow the last, so that every n-gram has an end.
        self._edges = np.cumsum(np.concatenate([[0], table.lengths, np.zeros(max(_DUPLICATE_RULES), np.int64)]))
        # These are the 8 bytes before each of those edges, the 8 from it on, and the next 8.
        windows: Array = np.ndarray(len(table.sketch) + 1, "V24", bytes(8) + table.sketch + bytes(16), strides=1)
        self._tails, self._heads, self._seconds = windows[self._edges].view("<u8").reshape(-1, 3).T.copy()
        self._screen_top_ngrams()
        self._screen_duplicate_ngrams()

    def candidates(self, size: int, number: int) -> _Ngrams:
        """Yield a text's first n-gram of a size, and those that may occur twice in it."""
        first, stop = self._table.offsets[number : number + 2].tolist()
        repeated = self._repeated[size]
        indexes = np.sort(repeated[(repeated > first) & (repeated <= stop - size)]) - first
        words = self._table.words(first, stop)
        for index in [0, *indexes.tolist()]:
            yield index, words[index : index + size]

    def _screen_top_ngrams(self) -> None:
        """Bound each text's commonest n-grams. An n-gram is no commoner than the shorter one with which it starts."""
        indexes = np.arange(len(self._text_of_word))
        for size in _TOP_RULES:
            indexes, opens_group = self._find_repeated(indexes, size)
            group_sizes = np.diff(np.flatnonzero(opens_group), append=len(indexes))
            counts = np.repeat(group_sizes, group_sizes)
            self._suspect(size, self._top_bounds(indexes, counts, size))

            needs_closer_look = np.zeros(len(self.suspected), bool)
            for longer in range(size + 1, max(_TOP_RULES) + 1):
                needs_closer_look |= self._top_bounds(indexes, counts, longer) > self._allowed[longer]
            indexes = indexes[needs_closer_look.take(self._text_of_word.take(indexes))]

    def _top_bounds(self, indexes: Array, counts: Array, size: int) -> Array:
        """Return each text's highest count times length, among the n-grams at `indexes` and its first one."""
        bounds = self._lengths(self._table.offsets[:-1], size) + size - 1
        np.maximum.at(bounds, self._text_of_word.take(indexes), counts * (self._lengths(indexes, size) + size - 1))
        return bounds

    def _screen_duplicate_ngrams(self) -> None:
        """Bound each text's repeated n-grams by the characters that all but their first occurrences cover.

        These n-grams are compared without spaces, so two equal ones may be cut into other words. But they either start
        with the same 16 characters, or are shorter than that.
        """
        indexes = np.arange(len(self._text_of_word))
        prefixes = self._heads[: len(indexes)] * _MULTIPLIERS[0] + self._seconds[: len(indexes)]
        has_repeated_prefix = np.zeros(len(indexes), bool)
        has_repeated_prefix[self._group(indexes, prefixes)[0]] = True
        for size in _DUPLICATE_RULES:
            is_candidate = has_repeated_prefix.take(indexes) | (self._lengths(indexes, size) < 16)
            indexes = indexes.take(np.flatnonzero(is_candidate))
            repeated, opens_group = self._find_repeated(indexes, size)
            later = np.sort(repeated[~opens_group])
            stops = later + size
            np.minimum(stops[:-1], later[1:], out=stops[:-1])
            covered = self._edges.take(stops) - self._edges.take(later)
            self._suspect(size, np.bincount(self._text_of_word.take(later), covered, len(self.suspected)))

    def _suspect(self, size: int, bounds: Array) -> None:
        has_an_ngram = np.diff(self._table.offsets) >= size
        for number in np.flatnonzero(has_an_ngram & (bounds > self._allowed[size])).tolist():
            self.suspected[number].append(size)

    def _find_repeated(self, indexes: Array, size: int) -> tuple[Array, Array]:
        """Group the n-grams at `indexes` by their length and by their first and last 8 characters."""
        lengths = self._lengths(indexes, size)
        bits_outside = (64 - 8 * np.minimum(lengths, 8)).view(np.uint64)
        hashes = (self._heads.take(indexes) << bits_outside >> bits_outside) * _MULTIPLIERS[0]
        hashes += self._tails[size:].take(indexes) >> bits_outside
        hashes += lengths.view(np.uint64) * _MULTIPLIERS[1]
        self._repeated[size], opens_group = self._group(indexes, hashes)
        return self._repeated[size], opens_group

    def _group(self, indexes: Array, hashes: Array) -> tuple[Array, Array]:
        """Return the indexes that share their hash with another of their text, in groups, and where each group opens.

        One sort does it, of keys that have the hash in their high bits and the index in their low bits.
        """
        index_bits = np.uint64(len(self._edges).bit_length())
        index_mask = (np.uint64(1) << index_bits) - np.uint64(1)
        keys = hashes ^ (hashes >> np.uint64(32))
        keys += self._text_of_word.take(indexes).view(np.uint64) * _MULTIPLIERS[1]
        keys *= _MULTIPLIERS[2]
        keys &= ~index_mask
        keys |= indexes.view(np.uint64)
        keys.sort()
        equals_previous = np.zeros(len(keys) + 1, bool)
        equals_previous[1:-1] = (keys[1:] ^ keys[:-1]) <= index_mask
        in_groups = np.flatnonzero(equals_previous[1:] | equals_previous[:-1])
        return (keys.take(in_groups) & index_mask).view(np.int64), ~equals_previous.take(in_groups)

    def _lengths(self, indexes: Array, size: int) -> Array:
        """Return the lengths of some n-grams, without spaces."""
        return self._edges[size:].take(indexes) - self._edges.take(indexes)
