"""Tables and streams that are written out in a test, so that the ordering can run without files or workers."""

import numpy as np

from tokprep import tables
from tokprep.ordering.mixer import Epochs
from tokprep.ordering.shards import ShardCutter, all_from
from tokprep.output.checkpoint import Extent, ReaderState, ShardsState, SourceState, StreamState
from tokprep.sinks import Layout

ENTRY = np.dtype([*tables.ENTRY.descr, ("held_out", "?")])


def table(*lengths, source=0, held_out=()):
    """Make a table of documents with these lengths. Each source is one input, and `held_out` lists indices."""
    entries = np.zeros(len(lengths), ENTRY)
    entries["length"] = lengths
    entries["ordinal"] = range(len(lengths))
    entries["input"] = source
    entries["held_out"][list(held_out)] = True
    return entries


def names(entries):
    """Name each document by its source's letter and its index, as in "a0 b0 a1"."""
    return " ".join("abc"[source] + str(index) for source, index in entries[["input", "ordinal"]].tolist())


class TableStream:
    """A `Stream` of one table, which offers a few documents at a time and says "not yet" in between."""

    def __init__(self, entries, state, at_a_time):
        self._entries = entries
        self._consumed = state.reader.record
        self._at_a_time = at_a_time
        self._is_ready = False

    def peek(self):
        if not self._is_ready:
            self._is_ready = True
            return tables.EMPTY
        if self._consumed == len(self._entries):
            return None
        return self._entries[self._consumed : self._consumed + self._at_a_time]

    def advance(self, count):
        self._consumed += count
        self._is_ready = False

    def state(self):
        return StreamState(ReaderState(record=self._consumed))

    def counts(self):
        return {"tokens": int(self._entries["length"][: self._consumed].sum())}

    def spent_blocks(self):
        return []

    def close(self):
        return []


def source(entries, max_epochs=1, state=None, at_a_time=100):
    """Make a source that has the same documents in every epoch."""
    return Epochs(lambda _, start: TableStream(entries, start, at_a_time), max_epochs, state or SourceState())


def cutter(shard_tokens=None, row_tokens=None, max_rows=None, *, split="train", whole_documents=False, **keywords):
    """Make a shard cutter for ids of two bytes. By default it starts afresh, and all shards are wanted."""
    layout = Layout(
        dtype=np.dtype("u2"), row_tokens=row_tokens, shard_tokens=shard_tokens, whole_documents=whole_documents
    )
    defaults = {"state": ShardsState(Extent(split)), "wanted": all_from(0)}
    return ShardCutter(layout, max_rows, **defaults | keywords)
