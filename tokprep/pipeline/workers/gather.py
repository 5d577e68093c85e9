"""Copies the tokens that a table refers to out of their blocks, and writes them into a raw shard."""

from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokprep import tables
from tokprep.batch import Batch, Schema
from tokprep.ordering.shards import Slice
from tokprep.output.raw import RawShards
from tokprep.pipeline import saved_slices
from tokprep.pipeline.workers.kept import kept_lines
from tokprep.runtime.block_store import NO_BLOCK, BlockStore
from tokprep.tables import Array


@dataclass
class Gatherer:
    """Turns tables back into tokens. It reads a single range of each block that a table refers to."""

    store: BlockStore
    schema: Schema
    pad_id: int
    _buffer: Array = field(default_factory=lambda: np.empty(0, np.uint8))  # New pages would cost more than the copying.

    def write(self, raw: RawShards, slice_: Slice) -> None:
        """Write a slice into its raw shard."""
        size = int(slice_.table["length"].sum()) * self.schema.token_type.itemsize
        if len(self._buffer) < size:
            self._buffer = np.empty(size + size // 8, np.uint8)
        batch = self._gather_into(self._buffer[:size].view(self.schema.token_type), slice_.table)
        raw.write(slice_.after, batch, kept_lines(self.store, slice_.table) if raw.keeps_fields else [])

    def write_saved(self, raw: RawShards, path: Path) -> None:
        """Write a slice that was saved for a task."""
        self.write(raw, saved_slices.load(path))

    def gather(self, table: Array) -> Batch:
        """Return a table's documents with their tokens."""
        return self._gather_into(np.empty(table["length"].sum(), self.schema.token_type), table)

    def _gather_into(self, tokens: Array, table: Array) -> Batch:
        target = tables.as_bytes(tokens).data
        copies = _plan_copies(table)
        block_edges = [*np.unique(copies.blocks, return_index=True)[1].tolist(), len(copies.blocks)]
        for first, stop in pairwise(block_edges):
            source_ranges = copies.source_ranges[first:stop]
            lowest = int(source_ranges.min())
            source = self._read_tokens(int(copies.blocks[first]), lowest, int(source_ranges.max())).data
            byte_ranges = np.hstack([source_ranges - lowest, copies.target_ranges[first:stop]]) * tokens.itemsize
            for source_start, source_stop, target_start, target_stop in byte_ranges.tolist():
                target[target_start:target_stop] = source[source_start:source_stop]
        return self.schema.batch_of(tokens, table)

    def _read_tokens(self, block: int, start: int, stop: int) -> Array:
        """Return the bytes of a range of a block's tokens. Entries that refer to no block are padding."""
        if block == NO_BLOCK:
            padding = np.zeros(stop - start, self.schema.token_type)
            padding["id"] = self.pad_id
            return tables.as_bytes(padding)
        token_bytes = self.schema.token_type.itemsize
        return self.store.read(block, start * token_bytes, stop * token_bytes)


class _Copies(NamedTuple):
    """Ranges of tokens to copy, sorted by block. Each range is a row with a start and a stop."""

    blocks: Array
    source_ranges: Array  # In the block.
    target_ranges: Array  # In the gathered tokens.


def _plan_copies(table: Array) -> _Copies:
    """Return the copies that gather a table. Entries that are neighbours in their block too are copied in one go."""
    blocks = table["block"]
    source_starts = table["start"] + table["position"]
    target_starts = tables.offsets(table)  # It has one more element, for the end.
    follows_previous = (blocks[1:] == blocks[:-1]) & (source_starts[1:] == source_starts[:-1] + table["length"][:-1])
    edges = np.flatnonzero(np.concatenate([[True], ~follows_previous, [True]]))
    first_entries = edges[:-1]
    target_ranges = np.column_stack([target_starts[first_entries], target_starts[edges[1:]]])
    shifts = source_starts[first_entries] - target_starts[first_entries]
    source_ranges = target_ranges + shifts[:, None]
    order = np.argsort(blocks[first_entries], kind="stable")
    return _Copies(blocks[first_entries][order], source_ranges[order], target_ranges[order])
