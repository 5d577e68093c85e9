"""Fetching the tokens that a table refers to, and writing them into a raw shard."""

from dataclasses import dataclass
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

    def write(self, raw: RawShards, slice_: Slice) -> None:
        lines = kept_lines(self.store, slice_.table) if raw.keeps_fields else []
        raw.write(slice_.after, self.gather(slice_.table), lines)

    def write_deferred(self, raw: RawShards, path: Path) -> None:
        self.write(raw, deferred.load(path))

    def gather(self, table: Array) -> Batch:
        """This reads one stretch of each block. Entries that refer to none are padding."""
        offsets, width = tables.offsets(table), self.schema.token_type.itemsize
        tokens = np.zeros(offsets[-1], self.schema.token_type)
        if (table["block"] == NO_BLOCK).any():
            tokens["id"] = self.pad_id
        memory = tables.as_bytes(tokens).data
        blocks, sources, targets = _copies(table, offsets)
        for first, stop in pairwise([*np.unique(blocks, return_index=True)[1].tolist(), len(blocks)]):
            low, high = int(sources[first:stop].min()), int(sources[first:stop].max())
            stretch = self.store.read(int(blocks[first]), low * width, high * width).data
            spans = np.hstack([sources[first:stop] - low, targets[first:stop]]) * width
            for source, source_end, target, target_end in spans.tolist():
                memory[target:target_end] = stretch[source:source_end]
        return self.schema.batch_of(tokens, table)


def _copies(table: Array, offsets: Array) -> tuple[Array, Array, Array]:
    """By block: the spans to copy from, and those to copy to. Neighbours are copied in one go."""
    blocks, starts = table["block"], table["start"] + table["position"]
    follows = (blocks[1:] == blocks[:-1]) & (starts[1:] == starts[:-1] + table["length"][:-1])
    edges = np.flatnonzero(np.concatenate([[True], ~follows, [True]]))
    firsts, targets = edges[:-1], np.column_stack([offsets[edges[:-1]], offsets[edges[1:]]])
    sources = targets + (starts - offsets[:-1])[firsts, None]
    order = np.argsort(blocks[firsts], kind="stable")
    order = order[blocks[firsts][order] != NO_BLOCK]
    return blocks[firsts][order], sources[order], targets[order]
