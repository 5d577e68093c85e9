"""Who had a key first. That never changes, so a document that is read again fares as it did before.

The log is a work file with a row for each document that owns a key. Its length is in each checkpoint, and the map
from keys to rows is made from it again at each start. It stays when the job is finished, for repairs.
"""

from pathlib import Path

import numpy as np

from tokprep import tables
from tokprep.arrays import FileArray
from tokprep.ordering.keymap import ABSENT, KeyMap, read_rows
from tokprep.output.damage import cut_back
from tokprep.storage import durable
from tokprep.storage.places import Place
from tokprep.tables import Array

_WHO = ["input", "piece", "ordinal"]
_ROWS_AT_ONCE = 1 << 14


class Owners:
    def __init__(self, log: Path, size: int, shape: tuple[int, int], scratch: Place) -> None:
        """`shape` is the keys of a document, and the 64-bit numbers of a key. The map goes by the first number.

        So of two longer keys that start alike, the later has no owner: its copies are missed, and nothing is lost.
        """
        self.log, self._scratch, self._map = log, scratch, KeyMap(scratch.folder)
        origin = [(name, tables.ENTRY[name]) for name in (*_WHO, "record", "after_byte")]
        self._row = np.dtype([*origin, ("keys", "<u8", shape)])  # those that it does not own are 0
        self._rows = rows = size // self._row.itemsize
        if not log.exists() and not rows:
            log.parent.mkdir(exist_ok=True)
            log.touch()
            durable.sync_existing([log.parent, log.parent.parent])
        cut_back(log, size)
        stored = FileArray(log, self._row, 0, rows)
        for first in range(0, rows, _ROWS_AT_ONCE):
            self._remember(stored[first : first + _ROWS_AT_ONCE], first)

    @property
    def size(self) -> int:
        """Of the log, in bytes."""
        return self._rows * self._row.itemsize

    def claim(self, table: Array, keys: Array) -> tuple[Array, Array]:
        """Give the documents, in order, the keys that nobody owns.

        Returns the places of those of which another owns a key, and that owner's row.
        """
        keys, width = keys.copy(), keys.shape[1]
        keys[:, :, 0] |= keys[:, :, 0] == 0
        distinct, firsts, which = _distinct(keys[:, :, 0].ravel())
        rows = self._map.get(distinct)
        is_new = rows == ABSENT
        owns = np.zeros(keys.shape[:2], bool)
        owns.flat[firsts[is_new]] = True
        is_owner = owns.any(axis=1)
        own_rows = np.where(is_owner, self._rows + np.cumsum(is_owner) - 1, ABSENT)
        rows[is_new] = own_rows[firsts[is_new] // width]
        self._append(table.take(np.flatnonzero(is_owner)), (keys * owns[:, :, None])[is_owner])

        rows = rows[which].reshape(-1, width)
        places, columns = np.nonzero(rows != own_rows[:, None])
        needed, among = np.unique(rows[places, columns], return_inverse=True)
        owners = read_rows(self.log, self._row, needed)
        is_same_key = (owners["keys"][among, columns] == keys[places, columns]).all(axis=1)
        is_other = np.logical_or.reduce([owners[name][among] != table[name][places] for name in _WHO])
        places, among = places[is_same_key & is_other], among[is_same_key & is_other]
        places, firsts = np.unique(places, return_index=True)
        return places, owners.take(among[firsts])

    def _append(self, table: Array, keys: Array) -> None:
        rows = tables.convert(table, self._row)
        rows["keys"] = keys
        with self.log.open("ab") as file:
            file.write(tables.as_bytes(rows).data)
        self._remember(rows, self._rows)
        self._rows += len(rows)

    def _remember(self, rows: Array, first: int) -> None:
        keys = rows["keys"][:, :, 0].ravel()
        owned = np.flatnonzero(keys)
        with self._scratch.named_in_errors():
            self._map.add(keys[owned], first + owned // self._row["keys"].shape[0])


def _distinct(keys: Array) -> tuple[Array, Array, Array]:
    """What `np.unique` gives with the index and the inverse. It would take a stable sort, which is far slower."""
    order = np.argsort(keys)
    opens = np.diff(keys[order], prepend=np.uint64(0)) != 0
    starts, which = np.flatnonzero(opens), np.empty(len(keys), np.int64)
    which[order] = np.cumsum(opens) - 1
    return keys[order[starts]], np.minimum.reduceat(order, starts), which
