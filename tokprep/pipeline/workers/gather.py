"""Fetching the tokens that a table refers to, and writing them into a raw shard."""

from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from tokprep import tables
from tokprep.batch import Batch
from tokprep.ordering.shards import Slice
from tokprep.output.raw import RawShards
from tokprep.pipeline import deferred
from tokprep.pipeline.workers.kept import kept_lines
from tokprep.runtime.store import NO_BLOCK, Store
from tokprep.schema import Schema
from tokprep.tables import Array


@dataclass
class Gatherer:
    store: Store
    schema: Schema
    pad_id: int
    _buffer: Array = field(default_factory=lambda: np.empty(0, np.uint8))  # new pages cost more than the copying

    def write(self, raw: RawShards, slice_: Slice) -> None:
        size = int(slice_.table["length"].sum()) * self.schema.token_type.itemsize
        if len(self._buffer) < size:
            self._buffer = np.empty(size + size // 8, np.uint8)
        lines = kept_lines(self.store, slice_.table) if raw.keeps_fields else []
        raw.write(slice_.after, self._gather(slice_.table, self._buffer[:size].view(self.schema.token_type)), lines)

    def write_deferred(self, raw: RawShards, path: Path) -> None:
        self.write(raw, deferred.load(path))

    def gather(self, table: Array) -> Batch:
        return self._gather(table, np.empty(table["length"].sum(), self.schema.token_type))

    def _gather(self, table: Array, tokens: Array) -> Batch:
        """This reads one stretch of each block."""
        memory, width = tables.as_bytes(tokens).data, tokens.itemsize
        blocks, sources, targets = _copies(table, tables.offsets(table))
        for first, stop in pairwise([*np.unique(blocks, return_index=True)[1].tolist(), len(blocks)]):
            low, high = int(sources[first:stop].min()), int(sources[first:stop].max())
            stretch = self._stretch(int(blocks[first]), low, high).data
            spans = np.hstack([sources[first:stop] - low, targets[first:stop]]) * width
            for source, source_end, target, target_end in spans.tolist():
                memory[target:target_end] = stretch[source:source_end]
        return self.schema.batch_of(tokens, table)

    def _stretch(self, block: int, start: int, stop: int) -> Array:
        """As bytes. Entries that refer to no block are padding."""
        width = self.schema.token_type.itemsize
        if block != NO_BLOCK:
            return self.store.read(block, start * width, stop * width)
        padding = np.zeros(stop - start, self.schema.token_type)
        padding["id"] = self.pad_id
        return tables.as_bytes(padding)


def _copies(table: Array, offsets: Array) -> tuple[Array, Array, Array]:
    """By block: the spans to copy from, and those to copy to. Neighbours are copied in one go."""
    blocks, starts = table["block"], table["start"] + table["position"]
    follows = (blocks[1:] == blocks[:-1]) & (starts[1:] == starts[:-1] + table["length"][:-1])
    edges = np.flatnonzero(np.concatenate([[True], ~follows, [True]]))
    firsts, targets = edges[:-1], np.column_stack([offsets[edges[:-1]], offsets[edges[1:]]])
    sources = targets + (starts - offsets[:-1])[firsts, None]
    order = np.argsort(blocks[firsts], kind="stable")
    return blocks[firsts][order], sources[order], targets[order]
