"""The back half of a partition, once for each split: the budget, the packer and the shard writer."""

from collections.abc import Container
from pathlib import Path

import msgspec
import numpy as np

from tokprep.batch import Array, Batch
from tokprep.building.setup import Setup
from tokprep.output.journal import Extent, LaneState
from tokprep.output.plan import Partition
from tokprep.output.writer import ShardWriter

UNLIMITED = 1 << 62


class Lane:
    def __init__(
        self,
        setup: Setup,
        partition: Partition,
        split: str,
        folder: Path,
        state: LaneState | None,
        only: Container[int] | None,
    ) -> None:
        self._setup, self.split = setup, split
        self._state = state = (
            _copy(state) if state else LaneState(open_shard=Extent(split), taken=[0] * len(setup.sources))
        )
        self.writer = ShardWriter(folder, setup.layout, state.open_shard, only)
        self._source_stops = np.array([source.stop for source in setup.plan.sources])
        self._window: list[Batch] = []
        tokens, rows = (partition.max_tokens, partition.max_rows) if split == "train" else (partition.val_tokens, None)
        self.has_budget = (tokens, rows) != (None, None)
        self._max_tokens = UNLIMITED if tokens is None else tokens
        self._max_ids = UNLIMITED if rows is None else rows * (setup.layout.row_tokens or 1)

    @property
    def is_open(self) -> bool:
        return not self._state.closed and self.limit_reached is None

    @property
    def limit_reached(self) -> str | None:
        if self.taken >= self._max_tokens:
            return "max_tokens" if self.split == "train" else "val_tokens"
        return "max_rows" if self._state.written >= self._max_ids else None

    @property
    def taken(self) -> int:
        return sum(self._state.taken)

    @property
    def fraction(self) -> float:
        return max(self.taken / max(self._max_tokens, 1), self._state.written / max(self._max_ids, 1))

    def room_in(self, batch: Batch) -> int:
        """How many of the documents to consume before this lane's budget, or its shard, is full."""
        room = self._room if self._setup.job.packer.pads else min(self._room, self.writer.room)
        lengths = np.where(self._is_mine(batch), batch.table["length"], 0)
        return min(int(np.searchsorted(np.cumsum(lengths), room)) + 1, len(batch))

    def take(self, batch: Batch) -> None:
        """Keep this split's documents, as far as the budget goes."""
        batch = batch.where(self._is_mine(batch))
        batch, _ = batch.split(self._room if self.is_open else 0)
        owners = np.searchsorted(self._source_stops, batch.table["input"], "right")
        for source, tokens in enumerate(np.bincount(owners, batch.table["length"]).tolist()):
            self._state.taken[source] += int(tokens)
        self._window.append(batch)

    def flush(self) -> None:
        """Pack and write what was taken."""
        documents, self._window = Batch.join(self._window), []
        if not len(documents):
            return
        row_tokens, packer = self._setup.layout.row_tokens, self._setup.job.packer
        packed = packer.pack(documents, row_tokens, self._setup.plan.tokenizer.pad_id) if row_tokens else [documents]
        for batch in packed:
            batch, surplus = batch.split(self._max_ids - self._state.written)
            self._drop("past_max_rows", surplus.tokens)
            self._state.written += len(batch.ids)
            self.writer.append(batch)

    def close(self) -> None:
        self._state.closed = True

    def finish(self) -> None:
        self._drop("short_row", self.writer.finish())

    def state(self) -> LaneState:
        self.writer.sync()
        self._state.open_shard = self.writer.open_shard
        return _copy(self._state)

    @property
    def _room(self) -> int:
        ids = UNLIMITED if self._setup.job.packer.pads else self._max_ids - self._state.written
        return min(self._max_tokens - self.taken, ids)

    def _is_mine(self, batch: Batch) -> Array:
        return batch.table["held_out"] == (self.split == "val")

    def _drop(self, reason: str, tokens: int) -> None:
        if tokens:
            self._state.dropped[reason] = self._state.dropped.get(reason, 0) + tokens


def _copy(state: LaneState) -> LaneState:
    return msgspec.convert(msgspec.to_builtins(state), LaneState)
