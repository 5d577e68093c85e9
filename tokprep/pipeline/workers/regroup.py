"""Copies ranges of many blocks into one new block for each slice. `pipeline/slice_batches.py` says why.

A slice's ranges are sorted by their old block, and lie back to back in that order in its new block. So the ranges from
a group of old blocks with neighbouring numbers fill one unbroken *piece* of the new block, and take a single write.
The lines of `source.keep` go into a second new block in the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokprep.output.raw import RawShards
from tokprep.pipeline import saved_slices
from tokprep.pipeline.workers.gather import Gatherer
from tokprep.pipeline.workers.kept import blocks_of_lines, has_references
from tokprep.runtime.block_store import NO_BLOCK, BlockStore
from tokprep.tables import Array

RANGE = np.dtype([("block", "<u8"), ("start", "<i8"), ("size", "<i8")])
"""Some bytes of a block."""


class NewBlocks(NamedTuple):
    """The numbers of a slice's new blocks."""

    tokens: int
    kept_lines: int


class Piece(NamedTuple):
    """Ranges of old blocks that are copied back to back into a new block."""

    ranges: Array  # Of the type `RANGE`.
    new_block: int
    offset: int  # The byte of the new block at which the first range goes.


@dataclass
class Regrouper:
    """The workers' three steps: list a slice's ranges, copy those of many slices, and write a slice from its copy."""

    store: BlockStore
    gatherer: Gatherer
    gap_bytes: int  # Two ranges of a block are read in one go if they are at most this far apart.

    def list_ranges(self, path: Path, new_blocks: NewBlocks) -> list[Piece]:
        """Return all that has to be copied for a saved slice."""
        return self._redirect(saved_slices.load(path).table, new_blocks)

    def copy(self, pieces: Sequence[Piece]) -> None:
        """Copy pieces into their new blocks. Ranges that lie close together in an old block are fetched in one read."""
        ranges = np.concatenate([piece.ranges for piece in pieces])
        targets = np.cumsum(ranges["size"]) - ranges["size"]  # Where each range goes in `content`.
        content = np.empty(ranges["size"].sum(), np.uint8).data
        order = np.lexsort((ranges["start"], ranges["block"]))
        ranges = ranges[order]
        targets = targets[order]
        for first, stop in pairwise(_run_edges(ranges, self.gap_bytes).tolist()):
            starts = ranges["start"][first:stop]
            sizes = ranges["size"][first:stop]
            block = int(ranges["block"][first])
            source = self.store.read(block, int(starts[0]), int((starts + sizes).max())).data
            for start, size, target in np.column_stack([starts - starts[0], sizes, targets[first:stop]]).tolist():
                content[target : target + size] = source[start : start + size]
        for piece in pieces:
            size = int(piece.ranges["size"].sum())
            self.store.write_piece(piece.new_block, piece.offset, content[:size])
            content = content[size:]

    def write(self, raw: RawShards, path: Path, new_blocks: NewBlocks) -> None:
        """Write a saved slice from its new blocks, and free those."""
        slice_ = saved_slices.load(path)
        self._redirect(slice_.table, new_blocks)
        self.gatherer.write(raw, slice_)
        for block in new_blocks:
            self.store.release(block)

    def _redirect(self, table: Array, new_blocks: NewBlocks) -> list[Piece]:
        """Change a table in place so that it refers to the new blocks. Return the pieces to copy into those."""
        pieces = []
        if has_references(table):
            with_lines = np.flatnonzero(table["kept_bytes"])
            entries = table.take(with_lines)
            ranges, offsets = _lay_out(blocks_of_lines(entries), entries["kept_at"], entries["kept_bytes"])
            table["kept_block"][with_lines] = new_blocks.kept_lines
            table["kept_at"][with_lines] = offsets
            pieces.append(Piece(ranges, new_blocks.kept_lines, 0))

        token_bytes = self.gatherer.schema.token_type.itemsize
        with_tokens = np.flatnonzero((table["block"] != NO_BLOCK) & (table["length"] > 0))
        entries = table.take(with_tokens)
        # `start` is where an entry's document starts in its block, and `position` where the entry starts in that.
        starts = entries["start"] + entries["position"]
        ranges, offsets = _lay_out(entries["block"], starts * token_bytes, entries["length"] * token_bytes)
        table["block"][with_tokens] = new_blocks.tokens
        table["start"][with_tokens] = offsets // token_bytes - entries["position"]
        return [*pieces, Piece(ranges, new_blocks.tokens, 0)]


def _lay_out(blocks: Array, starts: Array, sizes: Array) -> tuple[Array, Array]:
    """Return the ranges sorted, with those that touch joined, and the offset of each given range in the new block.

    >>> ranges, offsets = _lay_out(np.array([9, 7, 7]), np.array([0, 14, 10]), np.array([5, 2, 4]))
    >>> ranges.tolist(), offsets.tolist()
    ([(7, 10, 6), (9, 0, 5)], [6, 4, 0])
    """
    order = np.lexsort((starts, blocks))
    ranges = np.empty(len(order), RANGE)
    ranges["block"] = blocks[order]
    ranges["start"] = starts[order]
    ranges["size"] = sizes[order]
    bytes_before = np.concatenate([[0], np.cumsum(ranges["size"])])
    offsets = np.empty(len(order), np.int64)
    offsets[order] = bytes_before[:-1]
    edges = _run_edges(ranges, gap_bytes=0)
    joined = ranges.take(edges[:-1])
    joined["size"] = np.diff(bytes_before[edges])
    return joined, offsets


def _run_edges(ranges: Array, gap_bytes: int) -> Array:
    """Return the index at which each run of sorted ranges starts, and then their count.

    Within a run, each range begins in the same block as the one before, and from 0 to `gap_bytes` after its end.
    """
    gaps = ranges["start"][1:] - (ranges["start"] + ranges["size"])[:-1]
    is_edge = np.ones(len(ranges) + 1, bool)
    is_edge[1:-1] = (ranges["block"][1:] != ranges["block"][:-1]) | (gaps < 0) | (gaps > gap_bytes)
    return np.flatnonzero(is_edge)
