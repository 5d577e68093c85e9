"""Documents with their tokens: one flat array of ids, a table that cuts it into runs, and any columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from tokprep import tables
from tokprep.tables import ENTRY, Array, Status

Fate = Status
"""The name under which sources written for the first release import it, to fill in `Records.skips`."""

PADDING = tables.PADDING


@dataclass(frozen=True)
class Batch:
    """Documents, or after packing the segments of rows. `table["length"]` cuts `ids` into them."""

    ids: Array
    table: Array
    columns: Mapping[str, Array] = field(default_factory=dict)
    """Arrays with a value for each id. A column with a value for each document is a field of the table."""

    @classmethod
    def of(cls, documents: Sequence[Sequence[int]]) -> "Batch":
        table = np.zeros(len(documents), ENTRY)
        table["length"] = [len(document) for document in documents]
        return cls(np.array([token for document in documents for token in document], np.uint32), table)

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> "Batch":
        """A batch that lacks a column of the others gets zeros."""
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
        """Where each entry starts in `ids`, and where the last one ends."""
        return tables.offsets(self.table)

    @property
    def tokens(self) -> int:
        """The ids that are not padding."""
        return tables.tokens(self.table)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, entries: slice) -> "Batch":
        start, stop, _ = entries.indices(len(self.table))
        return self._rearranged(self.table[start:stop], lambda values: values[self.offsets[start] : self.offsets[stop]])

    def column(self, name: str, dtype: np.dtype[np.generic]) -> Array:
        return self.columns[name] if name in self.columns else np.zeros(len(self.ids), dtype)

    def tolist(self) -> list[list[int]]:
        return cut_into_lists(self.ids, self.offsets)

    def take(self, order: Array) -> "Batch":
        """Copy entries in the given order.

        >>> Batch.of([[1], [2, 2], [3]]).take(np.array([1, 2, 0])).tolist()
        [[2, 2], [3], [1]]
        """
        if not len(order):
            return self[:0]
        breaks = np.flatnonzero(np.diff(order) != 1)  # neighbours are copied in one go
        starts = self.offsets[order[np.concatenate([[0], breaks + 1])]].tolist()
        stops = self.offsets[order[np.concatenate([breaks, [-1]])] + 1].tolist()

        def copy(values: Array) -> Array:
            view = np.ascontiguousarray(values).data
            runs = [view[start:stop] for start, stop in zip(starts, stops, strict=True)]
            return np.frombuffer(bytearray().join(runs), values.dtype)

        return self._rearranged(self.table.take(order), copy)

    def where(self, mask: Array) -> "Batch":
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def split(self, tokens: int) -> tuple["Batch", "Batch"]:
        """Cut after a number of tokens, inside an entry if need be.

        >>> [half.tolist() for half in Batch.of([[1], [2, 3, 4]]).split(2)]
        [[[1], [2]], [[3, 4]]]
        """
        head, tail = tables.split(self.table, tokens)
        return self._rearranged(head, lambda all_: all_[:tokens]), self._rearranged(tail, lambda all_: all_[tokens:])

    def move_separator(self, separator: int, *, to_front: bool) -> "Batch":
        """Move the separator to the other end of each document that has one.

        >>> Batch.of([[5, 6, 0], [7, 0], [8]]).move_separator(0, to_front=True).tolist()
        [[0, 5, 6], [0, 7], [8]]
        """
        filled = self.table["length"] > 0
        firsts, lasts = self.offsets[:-1][filled], self.offsets[1:][filled] - 1
        old, new = (lasts, firsts) if to_front else (firsts, lasts)
        found = self.ids[old] == separator
        leaves, stays = np.ones(len(self.ids), bool), np.ones(len(self.ids), bool)
        leaves[old[found]] = stays[new[found]] = False

        def move(values: Array) -> Array:
            moved = np.empty_like(values)
            moved[stays], moved[new[found]] = values[leaves], values[old[found]]
            return moved

        return self._rearranged(self.table, move)

    def _rearranged(self, table: Array, rearrange: Callable[[Array], Array]) -> "Batch":
        """Whatever happens to the ids happens to their columns."""
        return Batch(rearrange(self.ids), table, {name: rearrange(values) for name, values in self.columns.items()})


def replace_entries(batch: Batch, places: Array, new: Batch) -> Batch:
    """
    >>> replace_entries(Batch.of([[1], [2], [3]]), np.array([1]), Batch.of([[7, 7]])).tolist()
    [[1], [7, 7], [3]]
    """
    order = np.arange(len(batch))
    order[places] = len(batch) + np.arange(len(places))
    return Batch.join([batch, new]).take(order)


def cut_into_lists(values: Array, offsets: Array) -> list[list[int]]:
    return [values[start:stop].tolist() for start, stop in pairwise(offsets.tolist())]
