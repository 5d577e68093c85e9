"""Taking the removed documents out of a source's stream: those that a worker has marked, and the duplicates.

It goes a window at a time, when the source is due. So which copy is first, in a mix, depends on counts alone.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tokprep import tables
from tokprep.hashing import scramble
from tokprep.ordering import stream
from tokprep.ordering.owners import Owners
from tokprep.ordering.stream import Window
from tokprep.ordering.windows import Windowed
from tokprep.output import removed
from tokprep.output.checkpoint import Counts, StreamState
from tokprep.pipeline.reader import Reader, StoppedAtDamage
from tokprep.pipeline.workers.kept import kept_lines
from tokprep.runtime.store import Store
from tokprep.tables import Array
from tokprep.transforms.chain import Link
from tokprep.transforms.duplicates import KEYS

REMOVED, CHANGED = "removed by ", "changed by "
"""With a transform's name, these are keys of a source's counts."""


class Cleaner(Windowed):
    _FIELD = "cleaned"

    def __init__(
        self,
        reader: Reader,
        state: StreamState,
        links: Sequence[Link],
        owners: Mapping[int, Owners],
        store: Store,
        validates: int | None,
    ) -> None:
        """`owners` has those of each transform that compares keys, by its number."""
        self._validates = validates
        self._reader, self._links, self._owners, self._store = reader, links, owners, store
        self._held: list[Array] = []
        self._blocks_in_use: set[int] = set()
        self._damage: StoppedAtDamage | None = None
        super().__init__(reader, state, lambda: Window(*stream.CLEANING_WINDOW))

    def peek(self) -> Array | None:
        if (table := super().peek()) is None and self._damage:
            raise self._damage
        return table

    def _peek_upstream(self) -> Array | None:
        """Damage ends the window, and ends the job only if more is asked for."""
        try:
            return self._reader.peek()
        except StoppedAtDamage as damage:
            self._damage = damage
            return None

    def _spent_upstream(self) -> list[int]:
        """A block of nothing but duplicates is freed at once, as no step may end for a long while."""
        spent = set(self._reader.spent_blocks())
        for block in spent - self._blocks_in_use:
            self._store.release(block)
        spent &= self._blocks_in_use
        self._blocks_in_use -= spent
        return list(spent)

    def _take_in(self, table: Array) -> None:
        self._held.append(table)

    def _hand_on(self, skip: int) -> Iterator[Array]:
        table, self._held = tables.join(self._held), []
        if not len(table):
            return iter(())
        rows = self._verdicts(table)
        goes = rows["removed_by"] > 0
        gone, kept, rows = tables.where(table, goes), tables.where(table, ~goes), tables.where(rows, goes)
        counts = self._reader.take_back(gone, self._counts(rows, kept))
        total = sum(counts.get(REMOVED + link.name, 0) for link in self._links)
        self._reader.log.add_removed(rows, lambda: kept_lines(self._store, gone), total)
        self._blocks_in_use.update(np.unique(kept["block"]).tolist())
        return iter([_without_keys(kept[skip:])])

    def _verdicts(self, table: Array) -> Array:
        """A row of the list for each document. One that stays has 0 in `removed_by`."""
        rows = tables.convert(table, removed.ROW)
        rows["origin"] = tables.convert(table, removed.ORIGIN)
        for link in (link for link in self._links if link.number in self._owners):
            reached = np.flatnonzero((rows["removed_by"] == 0) | (rows["removed_by"] > link.number))
            if len(reached):
                some, (column,) = table.take(reached), link.transform.columns
                places, owners = self._claim(self._owners[link.number], some, some[column.name])
                rows["removed_by"][reached[places]] = link.number
                rows["owner"][reached[places]] = tables.convert(owners, removed.ORIGIN)
        return rows

    def _claim(self, owners: Owners, table: Array, keys: Array) -> tuple[Array, Array]:
        """A source's own validation set keeps its copies out of training, but is compared only with itself."""
        found = owners.claim(table, keys)
        return found if self._validates is None else owners.claim(table, keys ^ scramble(self._validates))

    def _counts(self, rows: Array, kept: Array) -> Counts:
        counts: Counts = {}
        for number, name, _, _ in self._links:
            counts[REMOVED + name] = int(np.count_nonzero(rows["removed_by"] == number))
            counts[CHANGED + name] = int(np.count_nonzero(kept["changed_by"] & 1 << (number - 1)))
        return counts


def _without_keys(table: Array) -> Array:
    """They may be most of an entry, which a global shuffle sorts on disk."""
    return tables.convert(table, np.dtype([field for field in table.dtype.descr if not field[0].startswith(KEYS)]))
