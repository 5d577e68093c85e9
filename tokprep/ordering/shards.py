"""Decide which tokens of a split go where in which shard. Workers then fetch the ids and write them there."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tokprep import tables
from tokprep.ordering.stream import UNLIMITED
from tokprep.output.checkpoint import Extent, ShardsState
from tokprep.output.sidecars import line_sizes
from tokprep.sinks import Layout
from tokprep.tables import Array

SLICE_BYTES = 48 << 20
"""A slice ends with the segment that brings its ids, or its kept fields, to this size."""


class Slice(NamedTuple):
    """A range of a shard, for one worker to gather and write."""

    after: Extent  # The shard, and how much of it comes before this slice.
    table: Array  # The slice's segments.


ShardNumbers = Sequence[int]
"""The numbers of the shards to make, in ascending order."""


def all_from(number: int) -> ShardNumbers:
    """Return the numbers of one shard and of all that follow it."""
    return range(number, UNLIMITED)


class ShardCutter:
    """Cuts one split's segments into shards, and each shard into slices.

    With shards of 4 tokens, segments of 3 and 6 tokens become the shards [3, 1] and [4], and leave [1] in the open
    shard. Shards that are not `wanted` are counted, but get no slices: that is how a repair skips the intact ones.
    """

    def __init__(
        self,
        layout: Layout,
        max_rows: int | None,
        state: ShardsState,
        wanted: ShardNumbers,
        *,
        slice_bytes: int = SLICE_BYTES,
    ) -> None:
        self._layout = layout
        self._wanted = wanted
        self._slice_bytes = slice_bytes
        self._state = replace(state)
        self._closed: list[Extent] = []
        self.max_ids = UNLIMITED if max_rows is None else max_rows * (layout.row_tokens or 1)

    @property
    def room(self) -> int:
        """The ids left until the open shard is full."""
        return (self._layout.shard_tokens or UNLIMITED) - self._state.open_shard.length

    @property
    def ids_left(self) -> int:
        """The ids left until the split has `max_rows`."""
        return self.max_ids - self._state.written

    @property
    def has_all_wanted(self) -> bool:
        """Whether every wanted shard is closed."""
        return not self._wanted or self._state.open_shard.number > self._wanted[-1]

    def cut(self, table: Array) -> Iterator[Slice]:
        """Append segments to the split, and yield their slices. Tokens past `max_rows` are dropped and counted."""
        table, surplus = tables.split(table, self.ids_left)
        self._count_dropped("past_max_rows", tables.tokens(surplus))
        while len(table):
            head, table = self._split_at_shard_end(table)
            yield from self._append(head)
            if len(table) or self.room <= 0:
                self._close_shard()

    def count_packer(self, gained_tokens: int) -> None:
        """Count the tokens that a user's packer has added, or left out if the number is negative."""
        if gained_tokens < 0:
            self._count_dropped("by_packer", -gained_tokens)
        else:
            self._state.added += gained_tokens

    def finish(self) -> None:
        """Close the last shard. If it ends in an incomplete row, that row is dropped and counted."""
        shard = self._state.open_shard
        short_row = shard.length % (self._layout.row_tokens or 1)
        self._count_dropped("short_row", short_row)
        self._state.open_shard = replace(shard, length=shard.length - short_row)
        if shard.length > short_row:
            self._close_shard()

    def take_closed(self) -> list[Extent]:
        """Return the wanted shards that were closed since the last call."""
        closed, self._closed = self._closed, []
        return closed

    def state(self) -> ShardsState:
        """Return the state for a checkpoint."""
        return replace(self._state)

    @property
    def _open_shard_is_wanted(self) -> bool:
        return self._state.open_shard.number in self._wanted

    def _split_at_shard_end(self, table: Array) -> tuple[Array, Array]:
        """Return the segments that go into the open shard, and the rest."""
        if not self._layout.whole_documents:
            return tables.split(table, self.room)
        count = int(tables.offsets(table).searchsorted(self.room, "right")) - 1
        least = 0 if self._state.open_shard.length else 1  # A document that is larger than a shard gets its own.
        count = max(count, least)
        return table[:count], table[count:]

    def _append(self, table: Array) -> Iterator[Slice]:
        """Add segments to the open shard, one slice at a time."""
        ids_per_slice = self._slice_bytes / self._layout.dtype.itemsize
        while len(table):
            shard = self._state.open_shard
            starts = tables.offsets(table)
            count = min(int(starts.searchsorted(ids_per_slice)), len(table))
            kept_ends = line_sizes(table[:count]).cumsum()
            count = min(int(kept_ends.searchsorted(self._slice_bytes)) + 1, count)
            if self._open_shard_is_wanted:
                yield Slice(shard, table[:count])
            ids = int(starts[count])
            self._state.open_shard = replace(
                shard,
                length=shard.length + ids,
                segments=shard.segments + count,
                kept_bytes=shard.kept_bytes + int(kept_ends[count - 1]),
            )
            self._state.written += ids
            table = table[count:]

    def _close_shard(self) -> None:
        shard = self._state.open_shard
        if self._open_shard_is_wanted:
            self._closed.append(shard)
        self._state.open_shard = Extent(shard.split, shard.number + 1)

    def _count_dropped(self, reason: str, tokens: int) -> None:
        if tokens:
            dropped = self._state.dropped  # Earlier checkpoints share this dict, so it is replaced and not changed.
            self._state.dropped = dropped | {reason: dropped.get(reason, 0) + tokens}
