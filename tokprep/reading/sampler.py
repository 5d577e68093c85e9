"""A shuffling sampler that needs no memory for its order, and resumes on any number of ranks."""

from collections.abc import Iterator, Mapping, Sized

import numpy as np
import torch.distributed
from torch.utils.data import Sampler

from tokprep.errors import TokprepError
from tokprep.hashing import scramble
from tokprep.tables import Array

_BLOCK_ROWS = 4096
_ROUNDS = 6


class TokenSampler(Sampler[int]):
    """Each epoch is one seeded order of all rows, which the ranks take in turn.

    All ranks get equally many rows, so an epoch's last rows, fewer than `world_size`, are left out. `rank` and
    `world_size` default to those of `torch.distributed`.
    """

    def __init__(
        self,
        dataset: Sized,
        *,
        seed: int = 42,
        shuffle: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._rank = rank if rank is not None else torch.distributed.get_rank() if distributed else 0
        self._ranks = world_size if world_size is not None else torch.distributed.get_world_size() if distributed else 1
        if not 0 <= self._rank < self._ranks:
            raise TokprepError(f"rank={self._rank} must be at least 0 and below world_size={self._ranks}.")
        self._rows, self._seed, self._shuffle = len(dataset), seed, shuffle
        self._epoch = 0
        self._start = self._given = 0  # where in the order this pass began, and what this rank has had since
        self._resuming = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order. Naming the epoch that was just loaded keeps the loaded position."""
        if epoch != self._epoch:
            self._epoch, self._start, self._given, self._resuming = epoch, 0, 0, False

    def __len__(self) -> int:
        return (self._rows - self._start) // self._ranks

    def __iter__(self) -> Iterator[int]:
        self._start, self._given, self._resuming = self._start * self._resuming, 0, False
        for first in range(0, total := len(self), _BLOCK_ROWS):
            places = self._start + self._rank + self._ranks * np.arange(first, min(first + _BLOCK_ROWS, total))
            for row in (self._permute(places) if self._shuffle else places).tolist():
                self._given += 1
                yield row

    def state_dict(self, rows_done: int | None = None) -> dict[str, int]:
        """The same on every rank, if taken after the same step.

        A DataLoader with workers asks for rows ahead of their use. There, pass as `rows_done` how many this rank has
        trained on since it began iterating.
        """
        position = self._start + self._ranks * (self._given if rows_done is None else rows_done)
        return {**self._order(), "epoch": self._epoch, "position": position}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        for key, value in self._order().items():
            if state[key] != value:
                raise TokprepError(
                    f"The saved sampler had {key}={state[key]}, and this one has {value}. Make them equal."
                )
        self._epoch, self._start, self._given, self._resuming = state["epoch"], state["position"], 0, True

    def _order(self) -> dict[str, int]:
        return {"version": 1, "rows": self._rows, "seed": self._seed, "shuffle": self._shuffle}

    def _permute(self, places: Array) -> Array:
        """A Feistel network permutes a power of four. What lands beyond the rows goes through it again."""
        half = np.uint64(max(((self._rows - 1).bit_length() + 1) // 2, 2))
        mask, rows = (np.uint64(1) << half) - np.uint64(1), places.astype(np.uint64)
        pending = np.arange(len(rows))
        while len(pending):
            left, right = rows[pending] >> half, rows[pending] & mask
            for step in range(_ROUNDS):
                left, right = right, left ^ (scramble(self._seed, self._epoch, step, right) & mask)
            rows[pending] = left << half | right
            pending = pending[rows[pending] >= self._rows]
        return rows
