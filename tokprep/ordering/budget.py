"""Taking one split's documents out of the mix, as far as its limits go."""

from collections.abc import Sequence

import numpy as np

from tokprep import tables
from tokprep.ordering.shards import ShardCutter
from tokprep.ordering.stream import UNLIMITED
from tokprep.output.checkpoint import BudgetState
from tokprep.packers import Packing
from tokprep.tables import Array


class Budget:
    def __init__(
        self,
        split: str,
        max_tokens: int | None,
        shards: ShardCutter,
        packing: Packing,
        source_stops: Sequence[int],
        state: BudgetState,
    ) -> None:
        """`source_stops` tells each source's inputs from the next one's.

        `shards` is a later stage. Whenever its room matters, each step is cut before the next one begins.
        """
        self.split, self.shards, self._packing = split, shards, packing
        self._max_tokens = UNLIMITED if max_tokens is None else max_tokens
        self._source_stops = np.array(source_stops)
        self._taken, self.closed = list(state.taken), state.closed
        self._held: list[Array] = []
        self._uncut_tokens = 0  # taken in this step, which `shards` has yet to see

    @property
    def has_limit(self) -> bool:
        return min(self._max_tokens, self.shards.max_ids) < UNLIMITED

    @property
    def is_open(self) -> bool:
        return not self.closed and self.limit_reached is None

    @property
    def limit_reached(self) -> str | None:
        if self.taken >= self._max_tokens:
            return "max_tokens" if self.split == "train" else "val_tokens"
        return "max_rows" if self.shards.ids_left <= 0 else None

    @property
    def taken(self) -> int:
        return sum(self._taken)

    @property
    def fraction(self) -> float:
        return max(self.taken / max(self._max_tokens, 1), 1 - self.shards.ids_left / max(self.shards.max_ids, 1))

    @property
    def ends_step(self) -> bool:
        """Whether what it holds fills the open shard, or the last row."""
        return bool(self._uncut_tokens) and min(self._room_in_rows, self._room_in_shard) <= 0

    def fitting(self, table: Array) -> int:
        """How many of the documents to consume before this split's budget, or its shard, is full."""
        lengths = np.where(self._is_mine(table), table["length"], 0)
        return min(int(lengths.cumsum().searchsorted(min(self._room, self._room_in_shard))) + 1, len(table))

    def take(self, table: Array) -> None:
        if not self.is_open:
            return
        # A packer may leave out what it is given, so no document is cut for it before the rows are really full.
        room = self._max_tokens - self.taken if self._packing.by_window else self._room
        table, _ = tables.split(tables.where(table, self._is_mine(table)), room)
        owners = self._source_stops.searchsorted(table["input"], "right")
        for source, tokens in enumerate(np.bincount(owners, table["length"]).tolist()):
            self._taken[source] += int(tokens)
            self._uncut_tokens += int(tokens)
        self._held.append(table)

    def end_window(self) -> Array:
        held, self._held = self._held, []
        return tables.join(held)

    def end_step(self) -> BudgetState:
        self._uncut_tokens = 0
        return BudgetState(list(self._taken), self.closed)

    @property
    def _room(self) -> int:
        return min(self._max_tokens - self.taken, self._room_in_rows)

    @property
    def _room_in_rows(self) -> int:
        return UNLIMITED if self._packing.pads else self.shards.ids_left - self._uncut_tokens

    @property
    def _room_in_shard(self) -> int:
        return UNLIMITED if self._packing.by_window else self.shards.room - self._uncut_tokens

    def _is_mine(self, table: Array) -> Array:
        return table["held_out"] == (self.split == "val")
