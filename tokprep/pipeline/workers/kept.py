"""The fields of `source.keep` on their way to a shard. They lie at a block's end, where its table points."""

import numpy as np

from tokprep.batch import Column
from tokprep.output.sidecars import NO_FIELDS
from tokprep.runtime.block_store import NO_BLOCK, BlockStore
from tokprep.tables import Array

KEPT_REFERENCE = (Column("kept_block", "<u8"), Column("kept_at", "<i8"), Column("kept_bytes", "<u4"))
"""Where an entry's line is, in bytes. `kept_block` is set only once the entry's ids have moved to another block."""


def lay_out(table: Array, lines: list[bytes], first_byte: int, order: Array) -> bytes:
    """Join the entries' lines in the given order, and point the entries at them. They will start at `first_byte`."""
    sizes = np.fromiter(map(len, lines), np.int64, len(lines))
    table["kept_bytes"] = sizes
    table["kept_at"][order] = first_byte + np.cumsum(sizes[order]) - sizes[order]
    return b"".join([lines[index] for index in order.tolist()])


def remember_kept_block(table: Array) -> None:
    """Note the block that has the entries' lines. Call this before their ids move to another block."""
    if has_references(table):
        table["kept_block"] = blocks_of_lines(table)


def kept_lines(store: BlockStore, table: Array) -> list[bytes]:
    """Return a line of JSON for each entry. This reads one range of each block, which must not have been released."""
    lines = [NO_FIELDS] * len(table)
    if not has_references(table) or not table["kept_bytes"].any():
        return lines
    blocks = blocks_of_lines(table)
    with_lines = np.flatnonzero(table["kept_bytes"])
    by_block = with_lines[np.argsort(blocks[with_lines], kind="stable")]
    block_changes = np.flatnonzero(np.diff(blocks[by_block])) + 1
    for indexes in np.split(by_block, block_changes):  # The entries of one block at a time.
        starts = table["kept_at"][indexes]
        stops = starts + table["kept_bytes"][indexes]
        lowest = int(starts.min())
        content = store.read(int(blocks[indexes[0]]), lowest, int(stops.max())).data
        for index, start, stop in zip(indexes.tolist(), starts.tolist(), stops.tolist(), strict=True):
            lines[index] = content[start - lowest : stop - lowest].tobytes()
    return lines


def has_references(table: Array) -> bool:
    return "kept_block" in (table.dtype.names or ())


def blocks_of_lines(table: Array) -> Array:
    return np.where(table["kept_block"] == NO_BLOCK, table["block"], table["kept_block"])
