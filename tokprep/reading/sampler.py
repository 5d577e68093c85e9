"""`TokenSampler`, which shuffles without storing its order, and resumes on any number of ranks.

An epoch is one order of all rows, and a *position* counts along that order. The ranks take the positions in turn:

    position   0  1  2  3  4  5  6
    row        4  0  6  2  5  1  3
    rank       0  1  0  1  0  1  -     (The last row is left out, so that both ranks get equally many.)

The row at a position is computed from the seed and the epoch. So one position is all that has to be saved.
"""

from collections.abc import Iterator, Mapping, Sized

import numpy as np
import torch.distributed
from torch.utils.data import Sampler

from tokprep.errors import TokprepError, log
from tokprep.hashing import scramble
from tokprep.reading.mix import TokenMix
from tokprep.reading.permutation import permute

_BLOCK_ROWS = 4096  # How many positions are turned into rows at a time.


class TokenSampler(Sampler[int]):
    """Shuffle a data set's rows, and divide them among the ranks. The sampler's position can be saved and restored.

    All ranks get equally many rows, so up to `world_size - 1` rows are left out of each epoch.

    Args:
        dataset: The data set. It may be any object with a length.
        seed: With the epoch, this decides the order. It has to be the same on all ranks.
        shuffle: With False, the rows come in their stored order. A `TokenMix` is shuffled already, and needs False.
        rank: This process's number. It defaults to that of `torch.distributed`, or else to 0.
        world_size: The number of ranks. It defaults to that of `torch.distributed`, or else to 1.

    Examples:
        ```python
        sampler = TokenSampler(dataset, seed=42)
        loader = DataLoader(dataset, batch_size=32, sampler=sampler)
        for epoch in range(3):
            sampler.set_epoch(epoch)
            for batch in loader:
                ...
        ```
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
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if rank is None:
            rank = torch.distributed.get_rank() if is_distributed else 0
        if world_size is None:
            world_size = torch.distributed.get_world_size() if is_distributed else 1
        if not 0 <= rank < world_size:
            raise TokprepError(f"rank={rank} must be at least 0 and below world_size={world_size}.")
        self._mix = dataset if isinstance(dataset, TokenMix) else None
        if self._mix and shuffle:
            raise TokprepError(
                "A TokenMix is shuffled already, and a second shuffle would blur its stages. Set shuffle=False."
            )
        self._rank = rank
        self._world_size = world_size
        self._rows = len(dataset)
        self._seed = seed
        self._shuffle = shuffle
        self._epoch = 0
        self._start = 0  # The position at which this iteration began.
        self._yielded = 0  # How many rows this rank has had since.
        self._is_resuming = False  # Whether the next iteration begins at a loaded position, and not at 0.

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order. After `load_state_dict`, setting the same epoch keeps the restored position."""
        if epoch != self._epoch:
            self._epoch = epoch
            self._move_to(0, is_resuming=False)

    def __len__(self) -> int:
        return max(self._rows - self._start, 0) // self._world_size

    def __iter__(self) -> Iterator[int]:
        self._move_to(self._start if self._is_resuming else 0, is_resuming=False)
        total = len(self)
        for first in range(0, total, _BLOCK_ROWS):
            turns = np.arange(first, min(first + _BLOCK_ROWS, total))
            positions = self._start + self._rank + self._world_size * turns
            rows = permute(positions, self._rows, scramble(self._seed, self._epoch)) if self._shuffle else positions
            for row in rows.tolist():
                self._yielded += 1
                yield row

    def state_dict(self, rows_done: int | None = None) -> dict[str, int]:
        """Return the state to save with a checkpoint. It is the same on every rank, if taken after the same step.

        A DataLoader with workers asks for rows ahead of their use. With such a loader, set `rows_done` to the number
        of rows that this rank has trained on since it began iterating. Count from 0 again in each epoch, and after each
        restart.
        """
        if rows_done is None:
            rows_done = self._yielded
        if 0 < self._yielded < min(rows_done, len(self)):  # At the end, a short batch may have been counted as full.
            log.warning(
                f"rows_done={rows_done}, but this rank has had only {self._yielded} rows, so resuming would skip some. "
                "Count from 0 again in each epoch, and after each restart."
            )
        position = self._start + self._world_size * rows_done
        return {**self._order_settings(position), "epoch": self._epoch, "position": position}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next iteration continue from a saved state. The number of ranks may have changed.

        The stages of a `TokenMix` may also have changed, but only after the saved position.
        """
        position = state["position"]
        if self._mix and (position > self._rows or state.get("mix") != self._mix._fingerprint_before(position)):
            raise TokprepError(
                f"The sampler was saved after {position:,} rows, and this mix does not begin with the same rows. "
                "Restore the seed, the data sets and the stages up to there. To change the weights from now on, "
                "end the running stage there and add a new one."
            )
        for key, value in self._order_settings(position).items():
            if state.get(key) != value:
                raise TokprepError(
                    f"The saved sampler had {key}={state.get(key)}, and this one has {value}. Make them equal."
                )
        self._epoch = state["epoch"]
        self._move_to(position, is_resuming=True)

    def _move_to(self, position: int, *, is_resuming: bool) -> None:
        self._start = position
        self._yielded = 0
        self._is_resuming = is_resuming

    def _order_settings(self, position: int) -> dict[str, int]:
        """Return everything besides the epoch on which the order before a position depends."""
        if self._mix:
            return {"version": 1, "mix": self._mix._fingerprint_before(position)}
        return {"version": 1, "rows": self._rows, "seed": self._seed, "shuffle": self._shuffle}
