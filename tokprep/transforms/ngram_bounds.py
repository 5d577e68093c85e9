"""Upper bounds on the characters in a text's repeated n-grams, which spare `gopher_repetition` most of its counting.

The bounds are computed on arrays, for all texts of a table at once. They compare weak hashes, and let an n-gram run on
into the next text. Both can only raise a bound. An n-gram is known by the index of its first word in the table.
The table's *sketch* is all its words joined without spaces, with one byte for each character.
"""

from collections.abc import Iterator

import numpy as np

from tokprep.tables import Array
from tokprep.transforms.splitter import WordTable

TOP_SIZES = range(2, 5)
DUPLICATE_SIZES = range(5, 11)

_PREFIX_CHARACTERS = 13  # Two reads of 8 bytes cover them. This length leaves the fewest candidates in English.
_MULTIPLIER_32 = np.uint32(0x9E3779B1)
_MULTIPLIERS = [np.uint64(odd) for odd in (0xD1342543DE82EF95, 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9)]


class NgramBounds:
    """Bounds on the commonest n-grams and on the duplicate n-grams of each text in a table."""

    def __init__(self, table: WordTable) -> None:
        self._table = table
        self._word_count = len(table.starts)
        self._text_count = len(table.offsets) - 1
        self._text_of_word = np.repeat(np.arange(self._text_count), np.diff(table.offsets))
        # Where each word starts in the sketch. Some empty words follow the last, so that every n-gram has an end.
        self._edges = np.cumsum(np.concatenate([[0], table.lengths, np.zeros(max(DUPLICATE_SIZES), np.int64)]))
        # These are overlapping windows. Element i is sketch[i - 8 : i] as one integer, or sketch[i : i + 8].
        padded = bytes(8) + table.sketch + bytes(16)
        self._bytes_before: Array = np.ndarray(len(padded) - 7, "<u8", padded, strides=1).copy()
        self._bytes_from = self._bytes_before[8:]
        self._heads = self._bytes_from.take(self._edges)  # The 8 bytes with which each n-gram starts.
        self._repeated: dict[int, Array] = {}  # For each of `DUPLICATE_SIZES`, the n-grams that may occur twice.

        self.max_characters: dict[int, list[float]] = {
            size: bounds.tolist() for size, bounds in [*self._top_bounds(), *self._duplicate_bounds()]
        }
        """Upper bounds on the characters in repeated n-grams, indexed by the size of n-gram and then by the text."""

    def repeated(self, size: int, text_index: int) -> Iterator[tuple[int, str]]:
        """Yield in order the n-grams that may occur twice in one text, each as its index and its joined words."""
        first, stop = self._table.offsets[text_index : text_index + 2].tolist()
        indexes = self._repeated[size]
        indexes = np.sort(indexes[(indexes >= first) & (indexes <= stop - size)])
        starts = self._edges.take(indexes) - self._edges[first]
        stops = self._edges.take(indexes + size) - self._edges[first]
        text = self._table.without_spaces(text_index)
        for index, start, end in zip(indexes.tolist(), starts.tolist(), stops.tolist(), strict=True):
            yield index, text[start:end]

    def _top_bounds(self) -> Iterator[tuple[int, Array]]:
        """Bound each text's commonest n-gram, with its spaces, for each of `TOP_SIZES`.

        Each text has a hash table, in which a bucket adds up the lengths of its n-grams. Equal n-grams share a bucket,
        so none of them has more characters than the fullest bucket.
        """
        count = self._word_count
        bucket_bits = (count // self._text_count + 1).bit_length()  # There are about as many buckets as words.
        first_buckets = self._text_of_word << bucket_bits
        word_hashes = self._word_hashes()
        spaced_edges = self._edges + np.arange(len(self._edges), dtype=np.float64)  # As if a space ended each word.

        hashes = word_hashes[:count] * _MULTIPLIER_32
        for size in TOP_SIZES:
            hashes += word_hashes[size - 1 :][:count]
            hashes *= _MULTIPLIER_32
            buckets = first_buckets + (hashes >> (32 - bucket_bits))
            lengths = spaced_edges[size:][:count] - spaced_edges[:count] - 1
            totals = np.bincount(buckets, lengths, minlength=self._text_count << bucket_bits)
            yield size, totals.reshape(self._text_count, -1).max(axis=1)

    def _word_hashes(self) -> Array:
        """Hash each word by its length and its first 4 characters."""
        lengths = np.diff(self._edges).astype(np.uint32)
        bits_outside = 32 - 8 * np.minimum(lengths, 4)  # Shifting there and back zeroes the bytes past a word's end.
        first_characters = self._heads[:-1].astype(np.uint32) << bits_outside >> bits_outside
        return first_characters * _MULTIPLIER_32 + lengths

    def _duplicate_bounds(self) -> Iterator[tuple[int, Array]]:
        """Bound each text's duplicate n-grams by the characters that second and later occurrences cover, size by size.

        These n-grams are compared without spaces, so two equal ones may be cut into other words. But they either start
        with the same prefix of a fixed length, or are shorter than that. Only such n-grams are looked at.
        """
        has_repeated_prefix = self._find_repeated_prefixes()
        shortest = min(DUPLICATE_SIZES)
        is_short = (self._edges[shortest:] - self._edges[:-shortest])[: self._word_count] < _PREFIX_CHARACTERS
        indexes = np.flatnonzero(has_repeated_prefix | is_short)
        for size in DUPLICATE_SIZES:
            stops = self._edges[size:].take(indexes)
            lengths = stops - self._edges.take(indexes)
            repeated, is_first = self._group(indexes, self._ngram_hashes(indexes, stops, lengths))
            self._repeated[size] = repeated
            yield size, self._covered_characters(np.sort(repeated.compress(~is_first)), size)
            # An n-gram that has reached the length of a prefix can repeat only if its prefix does.
            indexes = indexes.compress(has_repeated_prefix.take(indexes) | (lengths < _PREFIX_CHARACTERS))

    def _find_repeated_prefixes(self) -> Array:
        """Tell for each word whether the prefix that starts there may also start at another word of its text."""
        prefix_ends = self._bytes_before[_PREFIX_CHARACTERS:].take(self._edges[: self._word_count])
        hashes = self._heads[: self._word_count] * _MULTIPLIERS[0] + prefix_ends
        repeated, _ = self._group(np.arange(self._word_count), hashes)
        is_repeated = np.zeros(self._word_count, bool)
        is_repeated[repeated] = True
        return is_repeated

    def _ngram_hashes(self, indexes: Array, stops: Array, lengths: Array) -> Array:
        """Hash some n-grams by their length and by their first and last 8 characters."""
        bits_outside = (64 - 8 * np.minimum(lengths, 8)).view(np.uint64)
        hashes = (self._heads.take(indexes) << bits_outside >> bits_outside) * _MULTIPLIERS[0]
        hashes += self._bytes_before.take(stops) >> bits_outside
        hashes += lengths.view(np.uint64) * _MULTIPLIERS[2]
        return hashes

    def _covered_characters(self, indexes: Array, size: int) -> Array:
        """Count each text's characters that lie in one of some n-grams. The indexes have to be in order."""
        stops = indexes + size
        np.minimum(stops[:-1], indexes[1:], out=stops[:-1])  # What two n-grams share counts once.
        covered = self._edges.take(stops) - self._edges.take(indexes)
        return np.bincount(self._text_of_word.take(indexes), covered, self._text_count)

    def _group(self, indexes: Array, hashes: Array) -> tuple[Array, Array]:
        """Return the indexes whose hash repeats within their text, and a mask of the lowest index of each such hash.

        One sort does it, of keys that have the hash in their high bits and the index in their low bits.
        """
        index_mask = np.uint64((1 << self._word_count.bit_length()) - 1)
        keys = self._text_of_word.take(indexes).view(np.uint64) * _MULTIPLIERS[1]
        keys += hashes
        keys *= _MULTIPLIERS[2]
        keys &= ~index_mask
        keys |= indexes.view(np.uint64)
        keys.sort()
        equals_previous = np.zeros(len(keys) + 1, bool)
        equals_previous[1:-1] = (keys[1:] ^ keys[:-1]) <= index_mask  # Only the bits of the index differ.
        in_groups = np.flatnonzero(equals_previous[1:] | equals_previous[:-1])
        return (keys.take(in_groups) & index_mask).view(np.int64), ~equals_previous.take(in_groups)
