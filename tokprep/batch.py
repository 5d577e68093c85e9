"""`Batch` holds documents with their tokens. It is what passes from the encoder to transforms, packers and sinks.

A job's `Schema` says which columns its batches have, and converts them to and from the bytes of its work files.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from tokprep import tables
from tokprep.tables import ENTRY, Array, Status

Fate = Status
"""The name under which sources written for the first release import it, to fill in `Records.skips`."""

PADDING = tables.PADDING


@dataclass(frozen=True)
class Batch:
    """A list of *entries* with their ids. An entry is a document, a piece of one, or a run of padding.

    Make new batches with the methods here, which carry each entry's origin and loss mask along. `len(batch)`
    counts the entries, and `batch[start:stop]` selects some.

    Args:
        ids: The ids of all entries, back to back.
        table: A structured array with a record for each entry. `table["length"]` is the number of its ids.
        columns: Further arrays with a value for each id, such as the loss mask, by name.

    Examples:
        >>> batch = Batch.of([[1, 2], [3], [4, 5, 6]])
        >>> batch.ids.tolist(), batch.table["length"].tolist()
        ([1, 2, 3, 4, 5, 6], [2, 1, 3])
        >>> batch.where(batch.table["length"] > 1).tolist()
        [[1, 2], [4, 5, 6]]
    """

    ids: Array
    table: Array
    columns: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, documents: Sequence[Sequence[int]]) -> "Batch":
        """Make a batch from lists of ids. The entries' origins (input and record) are all zero."""
        table = np.zeros(len(documents), ENTRY)
        table["length"] = [len(document) for document in documents]
        return cls(np.array([token for document in documents for token in document], np.uint32), table)

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> "Batch":
        """Concatenate batches. One that lacks a column of the others gets zeros for it."""
        batches = [batch for batch in batches if len(batch)]
        if len(batches) < 2:
            return batches[0] if batches else cls.of([])
        types = {name: values.dtype for batch in batches for name, values in batch.columns.items()}
        return cls(
            np.concatenate([batch.ids for batch in batches]),
            tables.join([batch.table for batch in batches]),
            {name: np.concatenate([batch.column(name, dtype) for batch in batches]) for name, dtype in types.items()},
        )

    @cached_property
    def offsets(self) -> Array:
        """The index in `ids` at which each entry starts, followed by the index at which the last one ends."""
        return tables.offsets(self.table)

    @property
    def tokens(self) -> int:
        """The number of ids that are not padding."""
        return tables.tokens(self.table)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, entries: slice) -> "Batch":
        start, stop, _ = entries.indices(len(self.table))
        return self._rearranged(self.table[start:stop], lambda values: values[self.offsets[start] : self.offsets[stop]])

    def column(self, name: str, dtype: np.dtype[np.generic]) -> Array:
        """Return a column, or zeros of type `dtype` if the batch lacks it."""
        return self.columns[name] if name in self.columns else np.zeros(len(self.ids), dtype)

    def tolist(self) -> list[list[int]]:
        """Return a list of ids for each entry."""
        return cut_into_lists(self.ids, self.offsets)

    def take(self, order: Array) -> "Batch":
        """Return a copy of the entries whose indices are in `order`.

        Examples:
            >>> Batch.of([[1], [2, 2], [3]]).take(np.array([1, 2, 0])).tolist()
            [[2, 2], [3], [1]]
        """
        if not len(order):
            return self[:0]
        # A run of consecutive entries is copied as one slice.
        breaks = np.flatnonzero(np.diff(order) != 1)
        first_entries = order[np.concatenate([[0], breaks + 1])]
        last_entries = order[np.concatenate([breaks, [-1]])]
        starts = self.offsets[first_entries].tolist()
        stops = self.offsets[last_entries + 1].tolist()

        def copy(values: Array) -> Array:
            view = np.ascontiguousarray(values).data
            runs = [view[start:stop] for start, stop in zip(starts, stops, strict=True)]
            return np.frombuffer(bytearray().join(runs), values.dtype)

        return self._rearranged(self.table.take(order), copy)

    def where(self, mask: Array) -> "Batch":
        """Return the entries for which `mask` is true."""
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def split(self, tokens: int) -> tuple["Batch", "Batch"]:
        """Cut the batch in two after a number of tokens, inside an entry if need be.

        >>> [half.tolist() for half in Batch.of([[1], [2, 3, 4]]).split(2)]
        [[[1], [2]], [[3, 4]]]
        """
        head_table, tail_table = tables.split(self.table, tokens)
        head = self._rearranged(head_table, lambda values: values[:tokens])
        tail = self._rearranged(tail_table, lambda values: values[tokens:])
        return head, tail

    def move_separator(self, separator: int, *, to_front: bool) -> "Batch":
        """Move the separator to the other end of each document that has one.

        >>> Batch.of([[5, 6, 0], [7, 0], [8]]).move_separator(0, to_front=True).tolist()
        [[0, 5, 6], [0, 7], [8]]
        """
        has_ids = self.table["length"] > 0
        firsts = self.offsets[:-1][has_ids]
        lasts = self.offsets[1:][has_ids] - 1
        old_indices, new_indices = (lasts, firsts) if to_front else (firsts, lasts)
        has_separator = self.ids[old_indices] == separator
        old_indices = old_indices[has_separator]
        new_indices = new_indices[has_separator]
        # All other ids keep their order, and fill the indices that the separators leave free.
        is_other_before = np.ones(len(self.ids), bool)
        is_other_before[old_indices] = False
        is_other_after = np.ones(len(self.ids), bool)
        is_other_after[new_indices] = False

        def move(values: Array) -> Array:
            moved = np.empty_like(values)
            moved[is_other_after] = values[is_other_before]
            moved[new_indices] = values[old_indices]
            return moved

        return self._rearranged(self.table, move)

    def _rearranged(self, table: Array, rearrange: Callable[[Array], Array]) -> "Batch":
        """Return a batch with a new table, and with `rearrange` applied to the ids and to each column."""
        return Batch(rearrange(self.ids), table, {name: rearrange(values) for name, values in self.columns.items()})


def replace_entries(batch: Batch, indices: Array, new: Batch) -> Batch:
    """Return a batch in which the entries of `new` replace those at `indices`.

    >>> replace_entries(Batch.of([[1], [2], [3]]), np.array([1]), Batch.of([[7, 7]])).tolist()
    [[1], [7, 7], [3]]
    """
    order = np.arange(len(batch))
    order[indices] = len(batch) + np.arange(len(indices))
    return Batch.join([batch, new]).take(order)


def cut_into_lists(values: Array, offsets: Array) -> list[list[int]]:
    """Return a list of the values between each two consecutive offsets."""
    return [values[start:stop].tolist() for start, stop in pairwise(offsets.tolist())]


@dataclass(frozen=True)
class Column:
    """A value that travels with each document, as a field of the table, or with each token."""

    name: str
    dtype: str
    per_token: bool = False


MASK = Column("mask", "u1", per_token=True)
"""The loss mask, which is 1 for a token that is trained. Only a job with conversations has it."""


@dataclass(frozen=True)
class Schema:
    """The type of a job's ids, and the columns that its batches have."""

    id_type: np.dtype[Any]
    columns: tuple[Column, ...] = ()

    def plus(self, columns: Iterable[Column]) -> "Schema":
        """Return a schema that has further columns."""
        return Schema(self.id_type, (*self.columns, *columns))

    @cached_property
    def table_type(self) -> np.dtype[Any]:
        """The type of an entry: the fields that every table has, and then the columns of documents."""
        extra_fields = [(column.name, column.dtype) for column in self.columns if not column.per_token]
        return np.dtype([*ENTRY.descr, *extra_fields])

    @cached_property
    def token_type(self) -> np.dtype[Any]:
        """The type of a stored token. Its id and its columns lie side by side, so whatever moves ids moves both."""
        return np.dtype([("id", self.id_type), *self._token_columns.items()])

    def conform(self, batch: Batch) -> Batch:
        """Return a batch with exactly this schema's columns. A column that `batch` lacks is filled with zeros."""
        columns = {name: batch.column(name, dtype) for name, dtype in self._token_columns.items()}
        return Batch(batch.ids, tables.convert(batch.table, self.table_type), columns)

    def tokens_of(self, batch: Batch) -> Array:
        """Return a batch's ids and columns as one array of `token_type`."""
        if not self._token_columns:
            return np.ascontiguousarray(batch.ids, self.id_type).view(self.token_type)
        tokens = np.empty(len(batch.ids), self.token_type)
        for name, values in {"id": batch.ids, **self.conform(batch).columns}.items():
            tokens[name] = values
        return tokens

    def batch_of(self, tokens: Array, table: Array) -> Batch:
        """Make a batch from an array of `token_type` and its table. This undoes `tokens_of`."""
        columns = {name: np.ascontiguousarray(tokens[name]) for name in self._token_columns}
        return Batch(np.ascontiguousarray(tokens["id"]), table, columns)

    @cached_property
    def _token_columns(self) -> dict[str, np.dtype[Any]]:
        return {column.name: np.dtype(column.dtype) for column in self.columns if column.per_token}
