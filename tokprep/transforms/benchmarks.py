"""Reads the benchmarks of `decontaminate`, and finds their phrases in documents.

An *item* is one record of a benchmark. It has a *text* for each string in the fields that `text_key` names, so a field
that is a list gives several. A *phrase* is a run of words that gets a document removed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import xxhash

from tokprep.chat.records import Conversation, texts_of
from tokprep.errors import TokprepError, visible
from tokprep.hashing import scramble
from tokprep.inputs import Input, Records, Unit
from tokprep.output import logs
from tokprep.output.index import origin
from tokprep.sources import Files
from tokprep.tables import Array, Status, count_up
from tokprep.transforms.base import RecordLocation
from tokprep.transforms.words import FACTOR, Words, ngrams, words_of

_MIN_PHRASE_WORDS = 8
_MAX_WORDS = 50_000_000
_MAX_FIELD_SKIPS = 20_000_000
_FILTER_SLOTS_PER_PHRASE = 16
_MAX_FILTER_BITS = 28
_FILTER_MULTIPLIERS = scramble(np.arange(3)) | np.uint64(1)

_TEXT_IS_ONE_ITEM = (
    "The whole file is one benchmark item, so its short lines are unprotected. "
    "For one item of each line, set source.document_per=line"
)
_LIST_IS_ONE_ITEM = (
    "The whole file is one benchmark item, joined from a list. For one item of each element, set source.join=null"
)


@dataclass
class Items:
    """All the items of some benchmarks, as hashes of their words."""

    inputs: list[Input]
    origins: Array  # For each item: the index of its input, and its record number.
    words: Words  # Its offsets are those of the items.
    text_starts: Array  # The sorted positions in `words.hashes` at which a text starts, and the end of the last.
    field_starts: Array  # Likewise, for the first text of each field.
    warnings: list[str]  # They name keys as a source has them, such as `source.join`.

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def fingerprint(self) -> str:
        """A hash of the items. It is part of an output's identity, so what it covers may never change."""
        digest = xxhash.xxh3_64()
        for array in (self.origins, *self.words):
            digest.update(array.tobytes())
        return digest.hexdigest()

    @property
    def has_several_texts(self) -> bool:
        """Whether any item has more than one text."""
        return len(self.text_starts) > len(np.unique(self.words.offsets))

    def joined(self) -> "Items":
        """Return the same items, with the texts of each joined into one."""
        item_starts = np.unique(self.words.offsets)
        return replace(self, text_starts=item_starts, field_starts=item_starts)

    def location(self, item: int) -> RecordLocation:
        """Return where an item is, in the form that removed.log has."""
        input_index, record = self.origins[item].tolist()
        return logs.origin_fields(self.inputs[input_index].path, record, 0)

    def origin(self, item: int) -> str:
        """Say in words where an item is."""
        return logs.origin_in_words(self.location(item))


class _Record(NamedTuple):
    """One record of a benchmark's file."""

    number: int
    texts: list[bytes]
    damage: str | None  # Where the record is and what is wrong with it, if it cannot be read.


def read_items(files: Files, inputs: list[Input]) -> Items:
    """Read the items of benchmarks. A damaged record would go unprotected, so by default it is an error."""
    origins: list[tuple[int, int]] = []
    first_texts_of_items: list[int] = []
    first_texts_of_fields: list[int] = []
    warnings: dict[str, str] = {}  # Each warning, and the first file that it applies to.
    damage: list[str] = []
    words = _WordCollector()

    for input_index, file in enumerate(inputs):
        text_counts = _count_texts_of_fields(files, file)
        for record in _read_records(files, file, warnings):
            if record.damage and files.on_error == "fail":
                raise TokprepError(f"{record.damage}.")
            if record.damage:
                damage.append(record.damage)
                continue
            item_texts = [[text] for text in record.texts] if files.join is None else [record.texts]
            for texts in item_texts:
                origins.append((input_index, record.number))
                first_texts_of_items.append(words.text_count)
                field_start = 0
                for counts in text_counts:
                    field_start = min(field_start + counts.get(record.number, 0), len(texts))
                    first_texts_of_fields.append(words.text_count + field_start)
                words.add(texts)

    hashes, text_offsets = words.finish()
    item_offsets = text_offsets[[*first_texts_of_items, words.text_count]]
    messages = [f"{path}: {warning}." for warning, path in warnings.items()]
    if damage:
        messages.append(
            f"{len(damage):,} benchmark record(s) are damaged, and unprotected. The first is {damage[0]}. "
            "To protect them, fix those records."
        )
    return Items(
        inputs=inputs,
        origins=np.array(origins, np.int64).reshape(-1, 2),
        words=Words(hashes, item_offsets),
        text_starts=np.unique(text_offsets),
        field_starts=np.union1d(item_offsets, text_offsets[first_texts_of_fields]),
        warnings=messages,
    )


class _WordCollector:
    """Turns texts into the hashes of their words, about a megabyte at a time."""

    def __init__(self) -> None:
        self.text_count = 0
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0
        self._hashes: list[Array] = []
        self._offsets: list[Array] = [np.zeros(1, np.int64)]
        self._word_count = 0

    def add(self, texts: list[bytes]) -> None:
        self.text_count += len(texts)
        self._waiting += texts
        self._waiting_bytes += sum(map(len, texts))
        if self._waiting_bytes > 1 << 20:
            self._flush()

    def finish(self) -> Words:
        self._flush()
        return Words(np.concatenate(self._hashes), np.concatenate(self._offsets))

    def _flush(self) -> None:
        hashes, offsets = words_of(self._waiting)
        self._hashes.append(hashes)
        self._offsets.append(offsets[1:] + self._word_count)
        self._word_count += len(hashes)
        self._waiting = []
        self._waiting_bytes = 0
        if self._word_count > _MAX_WORDS:
            raise TokprepError(f"they have over {_MAX_WORDS:,} words. Name only the test sets in source.path.")


def _read_records(files: Files, file: Input, warnings: dict[str, str]) -> Iterator[_Record]:
    """Yield the records of a file with their texts kept apart, and add to `warnings`."""
    record_count = 0
    has_fields = False
    texts: list[bytes] = []
    for block in replace(files, join=None).read(Unit(file, 0, file.size)):
        for _, note in block.notes:
            has_fields |= note.kind == "field"
            is_about_join = note.text.startswith("source.join ")  # It was set here, and not by the user.
            if note.kind == "warning" and not is_about_join:
                warnings.setdefault(note.text, file.path)
        for record in _group_by_record(block, file):
            record_count += 1
            texts = record.texts
            yield record

    if record_count != 1 or not texts:
        return
    is_whole_text_file = not has_fields and files.document_per == "file" and files.separator is None
    is_joined_list = isinstance(files.text_key, str) and files.join is not None and not files.chat
    if len(texts) > 1 and is_joined_list:
        warnings.setdefault(_LIST_IS_ONE_ITEM, file.path)
    elif is_whole_text_file and b"\n" in texts[0].strip():
        warnings.setdefault(_TEXT_IS_ONE_ITEM, file.path)


def _group_by_record(block: Records, file: Input) -> Iterator[_Record]:
    """Gather the texts that have the same record number. Blank lines, headers and filtered records are left out."""
    assert block.numbers is not None  # The readers of files always number their records.
    for number, group in groupby(range(len(block.texts)), block.numbers.__getitem__):
        indexes = list(group)
        status, cause = block.skips.get(indexes[0], (Status.KEPT, ""))
        if status == Status.DAMAGED:
            yield _Record(number, [], visible(f"{origin(file.path, number, 0, block.noun)}: {cause}"))
        elif status not in (Status.BLANK, Status.HEADER, Status.FILTERED):
            texts = [block.texts[index] for index in indexes]
            if isinstance(texts[0], Conversation):
                texts = [text.encode() for message in texts[0].messages for text in texts_of(message)]
            yield _Record(number, [text for text in texts if text], None)


def _count_texts_of_fields(files: Files, file: Input) -> list[dict[int, int]]:
    """For each named field except the last, map record numbers to how many texts the field has.

    A reader does not say which field a text came from, so this reads the file again for each field. That is needed only
    to let a phrase skip a field, which takes three of them.
    """
    if isinstance(files.text_key, str) or len(files.text_key) < 3 or files.join is None:
        return []
    return [
        {record.number: len(record.texts) for record in _read_records(replace(files, text_key=key), file, {})}
        for key in files.text_key[:-1]
    ]


class Matches(NamedTuple):
    """The documents that hold a phrase, each with its longest one."""

    documents: Array
    items: Array  # The item that the phrase comes from.
    sizes: Array  # The length of the phrase, in words.


class Phrases:
    """An index of the phrases of some items.

    A phrase is `ngram` words in a row. One or more whole texts in a row are also a phrase if they have fewer words than
    that, down to 8. A phrase may skip whole fields, so naming a further field never takes a phrase away.

    For example, with `ngram=13`, take an item with a question Q of 6 words, a hint H of 9 and an answer A of 3. Its
    phrases are H, HA, QA, and each of the six runs of 13 words in QHA.
    """

    def __init__(self, items: Items, ngram: int) -> None:
        self.min_words = min(_MIN_PHRASE_WORDS, ngram)
        self.unprotected_items = np.flatnonzero(np.diff(items.words.offsets) < self.min_words)
        self._sizes: set[int] = set()

        hashes = [np.empty(0, np.uint64)]
        item_numbers = [np.empty(0, np.uint32)]
        runs = _Runs(items)
        for size in range(1, ngram + 1):
            runs.extend()
            if size == self.min_words:
                self._openings = _BloomFilter(runs.hashes)
            is_phrase = np.ones(len(runs.hashes), bool) if size == ngram else runs.are_whole_texts()
            if size >= self.min_words and is_phrase.any():
                self._sizes.add(size)
                hashes.append(runs.hashes[is_phrase])
                item_numbers.append(runs.items[is_phrase])
        del runs
        self._hashes, first_occurrences = np.unique(np.concatenate(hashes), return_index=True)
        self._items = np.concatenate(item_numbers)[first_occurrences]

    @property
    def fingerprint(self) -> str:
        """A hash of all that decides what `find` returns."""
        digest = xxhash.xxh3_64(self._hashes.data)
        digest.update(self._items.data)
        return digest.hexdigest()

    def find(self, words: Words) -> Matches:
        """Search the words of some documents for phrases. Each document gets the first of its longest matches."""
        # Few positions get past the filter of the phrases' first words. Only those are looked up, at each size.
        hashes = ngrams(words.hashes, self.min_words)
        starts = self._openings.candidates(hashes)
        hashes = hashes[starts]
        documents = words.offsets.searchsorted(starts, "right") - 1
        words_left = words.offsets[documents + 1] - starts

        items, sizes = np.zeros((2, len(words.offsets) - 1), np.int64)
        for size in range(self.min_words, max(self._sizes) + 1):
            if size in self._sizes:
                nearest = np.minimum(self._hashes.searchsorted(hashes), len(self._hashes) - 1)
                hits = np.flatnonzero((self._hashes[nearest] == hashes) & (words_left >= size))
                matched, first_hits = np.unique(documents[hits], return_index=True)
                phrases = nearest[hits[first_hits]]
                items[matched] = self._items[phrases]  # This replaces any shorter match.
                sizes[matched] = size
            # Extend each run by one word.
            hashes = hashes * FACTOR + words.hashes.take(starts + size, mode="clip")
        matched = np.flatnonzero(sizes)
        return Matches(matched, items[matched], sizes[matched])


class _Runs:
    """Every run of words in some items, all of one length. They begin empty, and grow by a word at a time."""

    def __init__(self, items: Items) -> None:
        self._words = items.words.hashes
        self._field_starts = items.field_starts
        self._item_ends = items.words.offsets[1:].astype(np.int32)
        self._starts_text = np.zeros(len(self._words) + 1, bool)
        self._starts_text[items.text_starts] = True
        self._starts_field = np.zeros(len(self._words) + 1, bool)
        self._starts_field[items.field_starts] = True
        self._length = 0
        self._field_skips = 0

        # Each of these has an element for each run.
        self.hashes = np.zeros(len(self._words), np.uint64)
        self.items = np.repeat(np.arange(len(items), dtype=np.uint32), np.diff(items.words.offsets))
        self._next_words = np.arange(len(self._words), dtype=np.int32)
        self._began_with_text = self._starts_text[:-1]

    def are_whole_texts(self) -> Array:
        """Tell for each run whether it begins where a text begins, and ends where one ends."""
        return self._began_with_text & self._starts_text[self._next_words]

    def extend(self) -> None:
        """Add the next word to each run."""
        if self._length:
            self._branch_at_fields()
        self.hashes *= FACTOR
        self.hashes += self._words[self._next_words]
        self._next_words += 1
        self._length += 1

    def _branch_at_fields(self) -> None:
        """Replace each run that is at the end of a field with a copy for each later field of its item, if any."""
        at_field_end = np.flatnonzero(self._starts_field[self._next_words])
        next_fields = self._field_starts.searchsorted(self._next_words[at_field_end])
        branches = self._field_starts.searchsorted(self._item_ends[self.items[at_field_end]]) - next_fields
        self._field_skips += int(np.maximum(branches - 1, 0).sum())
        if self._field_skips > _MAX_FIELD_SKIPS:
            raise TokprepError(
                f"their fields combine into over {_MAX_FIELD_SKIPS:,} phrases. "
                "Name fewer in source.text_key, or match each one alone with source.join=null."
            )

        copies = np.ones(len(self.hashes), np.int32)
        copies[at_field_end] = branches
        self.hashes = np.repeat(self.hashes, copies)
        self.items = np.repeat(self.items, copies)
        self._began_with_text = np.repeat(self._began_with_text, copies)
        self._next_words = np.repeat(self._next_words, copies)
        later_fields = np.repeat(next_fields, branches) + count_up(branches)
        self._next_words[self._starts_field[self._next_words]] = self._field_starts[later_fields]


class _BloomFilter:
    """A set of 64-bit hashes that is quick to ask, and sometimes answers yes for a hash that it does not hold."""

    def __init__(self, hashes: Array) -> None:
        bits = min((len(hashes) * _FILTER_SLOTS_PER_PHRASE | 1 << 16).bit_length(), _MAX_FILTER_BITS)
        self._is_set = np.zeros(1 << bits, bool)
        self._shift = np.uint64(64 - bits)
        for multiplier in _FILTER_MULTIPLIERS:
            self._is_set[self._slots(hashes, multiplier)] = True

    def candidates(self, hashes: Array) -> Array:
        """Return the indexes of the hashes that may be in the set."""
        indexes = np.flatnonzero(self._is_set.take(self._slots(hashes, _FILTER_MULTIPLIERS[0])))
        for multiplier in _FILTER_MULTIPLIERS[1:]:
            indexes = indexes[self._is_set.take(self._slots(hashes[indexes], multiplier))]
        return indexes

    def _slots(self, hashes: Array, multiplier: np.uint64) -> Array:
        return (hashes * multiplier >> self._shift).view(np.int64)
