"""Kept fields in the store. Their lines end a block, and the entries of its table point at them."""

import numpy as np

from tokprep.output.kept import NO_FIELDS
from tokprep.runtime.store import NO_BLOCK, Store
from tokprep.schema import Column
from tokprep.tables import Array

KEPT_REFERENCE = (Column("kept_block", "<u8"), Column("kept_at", "<i8"), Column("kept_bytes", "<u4"))
"""Where an entry's line is, in bytes. `kept_block` is set only once the entry's ids have moved to another block."""


def lay_out(table: Array, lines: list[bytes], at: int, order: Array) -> bytes:
    """Point the entries at their lines, which are to lie from `at` in the given order."""
    table["kept_bytes"] = sizes = np.fromiter(map(len, lines), np.int64, len(lines))
    table["kept_at"][order] = at + np.cumsum(sizes[order]) - sizes[order]
    return b"".join([lines[place] for place in order.tolist()])


def stay_behind(table: Array) -> None:
    """Call this before the entries get another block for their ids."""
    if "kept_block" in (table.dtype.names or ()):
        table["kept_block"] = _blocks(table)


def kept_lines(store: Store, table: Array) -> list[bytes]:
    """A line of JSON for each entry, also for one that was removed. Its block must not have been released.

    This reads one stretch of each block.
    """
    lines = [NO_FIELDS] * len(table)
    if "kept_block" not in (table.dtype.names or ()) or not len(places := np.flatnonzero(table["kept_bytes"])):
        return lines
    blocks = _blocks(table)
    places = places[np.argsort(blocks[places], kind="stable")]
    for some in np.split(places, np.flatnonzero(np.diff(blocks[places])) + 1):
        starts = table["kept_at"][some]
        low, stops = int(starts.min()), starts + table["kept_bytes"][some]
        stretch = store.read(int(blocks[some[0]]), low, int(stops.max())).data
        for place, start, stop in zip(some.tolist(), (starts - low).tolist(), (stops - low).tolist(), strict=True):
            lines[place] = stretch[start:stop].tobytes()
    return lines


def _blocks(table: Array) -> Array:
    return np.where(table["kept_block"] == NO_BLOCK, table["block"], table["kept_block"])
