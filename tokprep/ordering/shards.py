"""Deciding which tokens of a split go where in which shard."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tokprep import tables
from tokprep.ordering.stream import UNLIMITED
from tokprep.output.checkpoint import Extent, ShardsState
from tokprep.output.kept import line_sizes
from tokprep.sinks import Layout
from tokprep.tables import Array

SLICE_BYTES = 48 << 20


class Slice(NamedTuple):
    """A stretch of a shard, for one worker to gather."""

    after: Extent
    table: Array


Wanted = Sequence[int]
"""The numbers of some shards, in order."""


def all_from(number: int) -> Wanted:
    return range(number, UNLIMITED)


class ShardCutter:
    def __init__(self, layout: Layout, max_rows: int | None, state: ShardsState, wanted: Wanted) -> None:
        """Shards that are not `wanted` are counted, but get no slices."""
        self._layout, self._wanted, self._state = layout, wanted, replace(state)
        self.max_ids = UNLIMITED if max_rows is None else max_rows * (layout.row_tokens or 1)
        self._closed: list[Extent] = []

    @property
    def room(self) -> int:
        """Ids until the open shard is full."""
        return (self._layout.shard_tokens or UNLIMITED) - self._state.open_shard.length

    @property
    def ids_left(self) -> int:
        """Until `max_rows`."""
        return self.max_ids - self._state.written

    @property
    def has_all_wanted(self) -> bool:
        return not self._wanted or self._state.open_shard.number > self._wanted[-1]

    def cut(self, table: Array) -> Iterator[Slice]:
        table, surplus = tables.split(table, self.ids_left)
        self._drop("past_max_rows", tables.tokens(surplus))
        while len(table):
            if self._layout.whole_documents:
                fitting = int(tables.offsets(table).searchsorted(self.room, "right")) - 1
                fitting = max(fitting, not self._state.open_shard.length)  # one larger than a shard gets its own
                head, table = table[:fitting], table[fitting:]
            else:
                head, table = tables.split(table, self.room)
            yield from self._append(head)
            if len(table) or self.room <= 0:
                self._close_shard()

    def count_packer(self, gained_tokens: int) -> None:
        self._drop("by_packer", max(-gained_tokens, 0))
        self._state.added += max(gained_tokens, 0)

    def finish(self) -> None:
        """Close the last shard, without its last short row."""
        shard = self._state.open_shard
        short = shard.length % (self._layout.row_tokens or 1)
        self._drop("short_row", short)
        self._state.open_shard = replace(shard, length=shard.length - short)
        if shard.length > short:
            self._close_shard()

    def take_closed(self) -> list[Extent]:
        closed, self._closed = self._closed, []
        return closed

    def state(self) -> ShardsState:
        return replace(self._state)

    @property
    def _is_wanted(self) -> bool:
        return self._state.open_shard.number in self._wanted

    def _append(self, table: Array) -> Iterator[Slice]:
        while len(table):
            starts, shard = tables.offsets(table), self._state.open_shard
            count = min(int(starts.searchsorted(SLICE_BYTES / self._layout.dtype.itemsize)), len(table))
            line_ends = line_sizes(table[:count]).cumsum()
            count = min(int(line_ends.searchsorted(SLICE_BYTES)) + 1, count)
            if self._is_wanted:
                yield Slice(shard, table[:count])
            ids, table = int(starts[count]), table[count:]
            self._state.open_shard = replace(
                shard,
                length=shard.length + ids,
                segments=shard.segments + count,
                kept_bytes=shard.kept_bytes + int(line_ends[count - 1]),
            )
            self._state.written += ids

    def _close_shard(self) -> None:
        shard = self._state.open_shard
        if self._is_wanted:
            self._closed.append(shard)
        self._state.open_shard = Extent(shard.split, shard.number + 1)

    def _drop(self, reason: str, tokens: int) -> None:
        if tokens:
            self._state.dropped = self._state.dropped | {reason: self._state.dropped.get(reason, 0) + tokens}
