"""Find the first document that had a key, so that the transforms that remove duplicates can tell later copies.

That first document is the key's owner. An owner never changes, so a document that is read again after a crash gets
the same result as before.

`DedupIndex` appends a row to a log for each owner. The log is a work file whose length is in each checkpoint, and it
stays when the job is finished, for repairs. `KeyMap` leads from a key to its row. It is scratch data, and is built
again from the log at each start.
"""

import mmap
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokprep import tables
from tokprep.output.logs import AppendLog
from tokprep.storage.arrays import FileArray
from tokprep.storage.byte_ranges import read_records
from tokprep.storage.fencing import make_folder
from tokprep.storage.labelled_folders import LabelledFolder
from tokprep.tables import Array, as_bytes

ABSENT = -1
"""What `KeyMap.get` returns for a key that was never added."""

TABLE_BITS = 22
"""A key map's hash table has two to the power of this many slots."""

_IDENTITY_FIELDS = ("input", "piece", "ordinal")  # Together, they tell one document from every other.
_LOG_ROWS_PER_READ = 1 << 14

_PAIR = np.dtype([("key", "<u8"), ("value", "<i8")])
_PAIRS_PER_PAGE = 128  # A look-up in a run reads one page.
_PAIRS_PER_WRITE = 1 << 18
_RUNS_PER_MERGE = 4
_DEFAULT_FILTER_BYTES = 1 << 30
_MOST_FILTER_WORDS = 1 << 32  # 32 bits of a key choose its word.

RUN_BYTES_PER_KEY = 2 * _PAIR.itemsize
"""The most scratch space that a key takes. A merge has it in two files."""

FILTER_BYTES_PER_KEY = 1.5
"""The most memory that a key takes in a filter."""


class DedupIndex:
    """The owner of every key that one transform has seen.

    `size` is the length of the log in bytes at the checkpoint to continue from. `shape` is the number of keys of a
    document, and the number of 64-bit words in a key. `table_bits` and `filter_bytes` are those of `KeyMap`.

    The map uses only a key's first word. So if two longer keys start alike, the later one gets no owner: its copies
    are missed, but no document is removed wrongly.
    """

    def __init__(
        self,
        log: Path,
        size: int,
        shape: tuple[int, int],
        scratch: LabelledFolder,
        *,
        table_bits: int = TABLE_BITS,
        filter_bytes: int = _DEFAULT_FILTER_BYTES,
    ) -> None:
        self.log = log
        self._appender = AppendLog(log, size)
        self._scratch = scratch
        self._map = KeyMap(scratch.folder, table_bits, filter_bytes=filter_bytes)
        origin = [(name, tables.ENTRY[name]) for name in (*_IDENTITY_FIELDS, "record", "after_byte")]
        self._row_type = np.dtype([*origin, ("keys", "<u8", shape)])  # A key that the document does not own is 0.
        self._row_count = size // self._row_type.itemsize
        stored = FileArray(log, self._row_type, 0, self._row_count)
        for first in range(0, self._row_count, _LOG_ROWS_PER_READ):
            self._add_to_map(stored[first : first + _LOG_ROWS_PER_READ], first)

    @property
    def size(self) -> int:
        """The length of the log in bytes."""
        return self._appender.size

    def claim(self, table: Array, keys: Array) -> tuple[Array, Array]:
        """Make each document, in order, the owner of those of its keys that have none, and find the duplicates.

        `keys` has the axes document, key and word. A duplicate is a document with a key that another one owns at the
        same position, such as the same MinHash band. Returns the duplicates' indices in `table`, and for each the log's
        row of that owner.

        For example, of three documents with the keys (5, 6), (7, 8) and (9, 6), the first owns 5 and 6, the second
        7 and 8, and the third 9. The third is a duplicate of the first.
        """
        keys = keys.copy()
        keys[:, :, 0] |= keys[:, :, 0] == 0  # 0 stands for "no key", so it becomes 1.
        owner_rows, own_rows = self._assign_owners(table, keys)

        documents, key_numbers = np.nonzero(owner_rows != own_rows[:, None])
        distinct_rows, row_indices = np.unique(owner_rows[documents, key_numbers], return_inverse=True)
        owners = _read_rows(self.log, self._row_type, distinct_rows)
        is_same_key = (owners["keys"][row_indices, key_numbers] == keys[documents, key_numbers]).all(axis=1)
        # A document that is read again finds itself as the owner.
        is_other_document = np.logical_or.reduce(
            [owners[name][row_indices] != table[name][documents] for name in _IDENTITY_FIELDS]
        )
        is_match = is_same_key & is_other_document
        duplicates, first_matches = np.unique(documents[is_match], return_index=True)
        return duplicates, owners.take(row_indices[is_match][first_matches])

    def _assign_owners(self, table: Array, keys: Array) -> tuple[Array, Array]:
        """Log the documents that are first to have a key.

        Returns the owner's row for every key of every document, and each document's own new row or `ABSENT`.
        """
        keys_per_document = keys.shape[1]
        distinct = _distinct(keys[:, :, 0].ravel())
        rows = self._map.get(distinct.keys)
        is_new = rows == ABSENT
        new_key_indices = distinct.first_indices[is_new]

        owns_key = np.zeros(keys.shape[:2], bool)
        owns_key.flat[new_key_indices] = True
        is_owner = owns_key.any(axis=1)
        own_rows = np.where(is_owner, self._row_count + np.cumsum(is_owner) - 1, ABSENT)
        rows[is_new] = own_rows[new_key_indices // keys_per_document]
        owned_keys = keys * owns_key[:, :, None]
        self._append(table.take(np.flatnonzero(is_owner)), owned_keys[is_owner])
        return rows[distinct.inverse].reshape(-1, keys_per_document), own_rows

    def _append(self, table: Array, keys: Array) -> None:
        rows = tables.convert(table, self._row_type)
        rows["keys"] = keys
        self._appender.append(as_bytes(rows).data)
        self._add_to_map(rows, self._row_count)
        self._row_count += len(rows)

    def _add_to_map(self, rows: Array, first_row: int) -> None:
        """Map the keys that some rows of the log own to those rows' numbers."""
        keys_per_document = self._row_type["keys"].shape[0]
        keys = rows["keys"][:, :, 0].ravel()
        owned = np.flatnonzero(keys)
        with self._scratch.named_in_errors():
            self._map.add(keys[owned], first_row + owned // keys_per_document)


class _Distinct(NamedTuple):
    keys: Array  # Sorted, and each once.
    first_indices: Array  # Where each of them first occurs in the original array.
    inverse: Array  # For each original key, its index in `keys`.


def _distinct(keys: Array) -> _Distinct:
    """Do what `np.unique` does with `return_index` and `return_inverse`, without its far slower stable sort."""
    order = np.argsort(keys)
    starts_group = np.diff(keys[order], prepend=np.uint64(0)) != 0
    group_starts = np.flatnonzero(starts_group)
    inverse = np.empty(len(keys), np.int64)
    inverse[order] = np.cumsum(starts_group) - 1
    return _Distinct(keys[order[group_starts]], np.minimum.reduceat(order, group_starts), inverse)


class KeyMap:
    """A map from 64-bit hashes to numbers, most of which may be on disk. No key may be 0, or be added twice.

    It is a small log-structured merge tree. New keys go into a hash table in memory. When that is half full, its keys
    are sorted and written to `folder` as a run. Four runs of one size are merged into one. A look-up tries the table
    and then every run whose filter lets the key pass. All filters together take at most `filter_bytes` of memory: with
    less, more keys pass and more pages are read. No answer depends on the sizes.

    Here the table has 4 slots, so every 2 keys become a run. Of 11 keys, 8 end up in a merged run, 2 in a run of their
    own, and the last one in the table. That makes two files:

    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as folder:
    ...     key_map = KeyMap(Path(folder), table_bits=2)
    ...     key_map.add(np.arange(1, 12, dtype=np.uint64), np.arange(101, 112))
    ...     key_map.get(np.array([3, 10, 11, 99], np.uint64)).tolist(), len(list(Path(folder).iterdir()))
    ([103, 110, 111, -1], 2)
    """

    def __init__(
        self,
        folder: Path,
        table_bits: int = TABLE_BITS,
        pairs_per_write: int = _PAIRS_PER_WRITE,
        filter_bytes: int = _DEFAULT_FILTER_BYTES,
    ) -> None:
        self._most_filter_words = filter_bytes // 8
        self._new_paths = (folder / str(number) for number in count())
        self._pairs_per_write = pairs_per_write
        self._table = np.zeros(1 << table_bits, _PAIR)  # Linear probing. A slot whose key is 0 is free.
        self._filled = 0
        self._levels: list[list[_Run]] = []  # A run of each level is a merge of four of the level before.

    def get(self, keys: Array) -> Array:
        """Return each key's value, or `ABSENT`. This is quickest if the keys are sorted."""
        values = np.full(len(keys), ABSENT)
        pending = np.arange(len(keys))
        slots = self._home_slots(keys)
        while len(pending):
            pairs = self._table.take(slots, mode="wrap")
            is_hit = pairs["key"] == keys[pending]
            values[pending[is_hit]] = pairs["value"][is_hit]
            tries_next_slot = ~is_hit & (pairs["key"] != 0)
            pending = pending[tries_next_slot]
            slots = slots[tries_next_slot] + 1
        for level in self._levels:
            for run in level:
                run.look_up(keys, values)
        return values

    def add(self, keys: Array, values: Array) -> None:
        """Add keys that the map does not have yet, with their values."""
        capacity = len(self._table) // 2
        while len(keys):
            room = capacity - self._filled
            self._insert(keys[:room], values[:room])
            keys, values = keys[room:], values[room:]
            if self._filled == capacity:
                self._spill()

    def _home_slots(self, keys: Array) -> Array:
        """Return the first slot to try for each key. It takes the low bits, as sorted keys share their high ones."""
        return (keys & np.uint64(len(self._table) - 1)).astype(np.int64)

    def _insert(self, keys: Array, values: Array) -> None:
        """Put keys into the hash table, which has room for them."""
        self._filled += len(keys)
        stored_keys = self._table["key"]
        slots = self._home_slots(keys)
        while len(keys):
            is_free = stored_keys[slots] == 0
            stored_keys[slots[is_free]] = keys[is_free]
            is_stored = stored_keys[slots] == keys  # Of several keys that wanted one slot, only one has got it.
            self._table["value"][slots[is_stored]] = values[is_stored]
            keys, values = keys[~is_stored], values[~is_stored]
            slots = (slots[~is_stored] + 1) % len(stored_keys)

    def _spill(self) -> None:
        """Move the hash table's pairs into a new run, and merge the levels that this fills."""
        slots = np.flatnonzero(self._table["key"])
        slots = slots.take(np.argsort(self._table["key"][slots]))
        pieces = np.array_split(slots, len(slots) // self._pairs_per_write + 1)
        run = _Run(
            next(self._new_paths), map(self._table.take, pieces), len(slots), self._make_room_for_filter(len(slots))
        )
        self._table.view(np.uint8).fill(0)
        self._filled = 0
        for level in self._levels:
            level.append(run)
            if len(level) < _RUNS_PER_MERGE:
                return
            runs = level.copy()
            level.clear()
            filter_words = self._make_room_for_filter(sum(map(len, runs)))
            run = _Run.merge(next(self._new_paths), runs, self._pairs_per_write, filter_words)
        self._levels.append([run])

    def _make_room_for_filter(self, key_count: int) -> int:
        """Return the words for a new run's filter. Until all filters fit, the largest is halved, which may be this."""
        words = _wanted_filter_words(key_count)
        runs = [run for level in self._levels for run in level]
        while words + sum(run.filter_words for run in runs) > self._most_filter_words:
            largest = max(runs, key=lambda run: run.filter_words, default=None)
            if largest and largest.filter_words > words:
                largest.halve_filter()
            elif words > 1:
                words //= 2
            else:
                break
        return words


class _Run:
    """A file of pairs that are sorted by key. In memory, it has a Bloom filter and the first key of each page."""

    def __init__(self, path: Path, pieces: Iterable[Array], size: int, filter_words: int) -> None:
        """Write sorted pieces that have `size` pairs in all. That is a multiple of a page, or less than one page."""
        self._path = path
        self._size = size
        self._page_size = min(_PAIRS_PER_PAGE, size)
        self._filter = _empty_filter(filter_words)
        first_keys = []
        written = 0
        make_folder(path.parent)
        with path.open("wb") as file:
            for pairs in pieces:
                file.write(as_bytes(pairs).data)
                np.bitwise_or.at(self._filter, *self._filter_bits(np.ascontiguousarray(pairs["key"])))
                next_page_start = -written % self._page_size
                first_keys.append(pairs["key"][next_page_start :: self._page_size].copy())
                written += len(pairs)
        self._first_keys = np.concatenate(first_keys)

    def __len__(self) -> int:
        return self._size

    @property
    def filter_words(self) -> int:
        return len(self._filter)

    def halve_filter(self) -> None:
        """Join each two neighbouring words of the filter. The keys of both then choose the joined word."""
        old = self._filter
        self._filter = _empty_filter(len(old) // 2)
        if len(old) % 2:  # Only a filter of three words is odd.
            self._filter[:] = np.bitwise_or.reduce(old)
        else:
            np.bitwise_or(old[::2], old[1::2], out=self._filter)

    @classmethod
    def merge(cls, path: Path, runs: Sequence["_Run"], pairs_per_write: int, filter_words: int) -> "_Run":
        """Merge runs into a new one, and delete them."""
        size = sum(map(len, runs))
        # Keys are hashes, so equal ranges of keys hold about equally many pairs.
        range_count = size // pairs_per_write + 1
        edges = [(1 << 64) * number // range_count for number in range(range_count + 1)]

        def pieces() -> Iterator[Array]:
            for start, stop in pairwise(edges):
                parts = [run._bytes_between(np.uint64(start), np.uint64(stop - 1)) for run in runs]
                pairs = np.concatenate(parts).view(_PAIR)
                yield pairs.take(np.argsort(pairs["key"], kind="stable"))

        for run in runs:
            del run._filter  # This frees its memory before the new filter is made.
        merged = cls(path, pieces(), size, filter_words)
        for run in runs:
            run._path.unlink()
        return merged

    def look_up(self, keys: Array, values: Array) -> None:
        """Set the elements of `values` for those keys that this run has."""
        words, bits = self._filter_bits(keys)
        candidates = np.flatnonzero((self._filter.take(words) & bits) == bits)
        if not len(candidates):
            return
        page_numbers = np.maximum(self._first_keys.searchsorted(keys[candidates], "right") - 1, 0)
        pages = _read_rows(self._path, np.dtype((_PAIR, self._page_size)), page_numbers)
        hits, indices_in_page = np.nonzero(pages["key"] == keys[candidates, None])
        values[candidates[hits]] = pages["value"][hits, indices_in_page]

    def _bytes_between(self, low: np.uint64, high: np.uint64) -> Array:
        """Read the pairs whose keys are from `low` to `high` inclusive, as bytes, which are quicker to join."""
        first_page = max(int(self._first_keys.searchsorted(low)) - 1, 0)
        stop_page = int(self._first_keys.searchsorted(high, "right"))
        pairs = FileArray(self._path, _PAIR, 0, self._size)[first_page * self._page_size : stop_page * self._page_size]
        return as_bytes(pairs[pairs["key"].searchsorted(low) : pairs["key"].searchsorted(high, "right")])

    def _filter_bits(self, keys: Array) -> tuple[Array, Array]:
        """Return, for each key, the index of its word in the filter and a mask of its four bits in that word.

        The key's high 32 bits choose the word. Its low 24 bits are the four bit positions, of 6 bits each.
        """
        words = ((keys >> np.uint64(32)) * np.uint64(len(self._filter))) >> np.uint64(32)
        # Each look-up gives two bits. The table ignores the top four bits of its 16-bit index, which saves a mask.
        bits = _TWO_BIT_MASKS.take(keys.astype(np.uint16)) | _TWO_BIT_MASKS.take((keys >> 12).astype(np.uint16))
        return words.view(np.int64), bits


def _two_bit_masks() -> Array:
    """Return a mask for each 16-bit number, with the two bits set whose positions are the number's low 12 bits."""
    numbers = np.arange(1 << 16, dtype=np.uint64)
    first_position = numbers % 64
    second_position = (numbers >> 6) % 64
    return (np.uint64(1) << first_position) | (np.uint64(1) << second_position)


_TWO_BIT_MASKS = _two_bit_masks()


def _empty_filter(words: int) -> Array:
    """Return a filter with a mapping of its own. On the heap, it would leave a hole when a merge frees it."""
    return np.frombuffer(mmap.mmap(-1, words * 8, mmap.MAP_PRIVATE), np.uint64)


def _wanted_filter_words(key_count: int) -> int:
    """Choose the size of a run's Bloom filter, if memory allows.

    Large runs hold nearly all keys but are asked no more often than small ones, so they get fewer bits for each key.
    But a run of gigabytes does not stay in the page cache, and then each key that passes costs a read from the disk.
    """
    if key_count < 1 << 25 or key_count >= 1 << 29:
        bits_per_key = 12  # About 1% of absent keys pass the filter.
    elif key_count < 1 << 27:
        bits_per_key = 8  # About 3%.
    else:
        bits_per_key = 6  # About 7%.
    return min(max(key_count * bits_per_key // 64, 1), _MOST_FILTER_WORDS)


def _read_rows(path: Path, dtype: np.dtype[np.void], rows: Array) -> Array:
    return np.frombuffer(read_records(path, (rows * dtype.itemsize).tolist(), dtype.itemsize), dtype)
