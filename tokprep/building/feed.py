"""A source's chunks in order, with the workers as far ahead as is of use."""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from tokprep.building.chunks import spool_task
from tokprep.building.gathering import Task
from tokprep.building.workshop import Workshop
from tokprep.ordering.units import Units
from tokprep.runtime import pool
from tokprep.runtime.chunk import Chunk

_MOST_FILES_IN_A_TASK = 512
_GUESS_BYTES_PER_TOKEN, _GUESS_BYTES_PER_RECORD = 1, 100  # on the low side, until the first chunk tells


@dataclass(frozen=True)
class Need:
    """At most how much will be asked of a feed. It only steers the read-ahead."""

    tokens: float = float("inf")
    records: float = float("inf")


class Feed:
    def __init__(self, shop: Workshop, first: Task, units: Units, place: int, need: Need) -> None:
        """`first` gives the source, share, epoch and first ordinal; `place` is the unit to start at."""
        self._shop, self._template, self._units, self._need = shop, first, units, need
        self._starts = np.concatenate([[0], np.cumsum(units.sizes)])
        self._first = self._submitted = place
        self._reached = int(self._starts[place])  # in bytes
        self._tokens = self._records = 0
        self._group = pool.Group(discard=shop.spool.discard)
        self._tasks: deque[tuple[pool.Task, int]] = deque()
        self._read_ahead()

    @property
    def fraction(self) -> float:
        return self._reached / max(int(self._starts[-1]), 1)

    def next(self) -> Chunk | None:
        if not self._tasks:
            return None
        task, start = self._tasks[0]
        chunk = self._shop.spool.take(self._shop.pool.next(task))
        if chunk.note.resume_at is None:
            self._shop.pool.cancel(self._tasks.popleft()[0])
        self._reached = start + chunk.note.consumed
        self._tokens += len(chunk.batch.ids)
        self._records += len(chunk.batch)
        self._read_ahead()
        return chunk

    def close(self) -> None:
        while self._tasks:
            self._shop.pool.cancel(self._tasks.pop()[0])

    def _read_ahead(self) -> None:
        while self._submitted < len(self._units) and len(self._tasks) <= 2 * len(self._shop.pool):
            if self._tasks and self._starts[self._submitted] - self._reached >= self._bytes_needed():
                return
            place, stop = self._submitted, self._end_of_task(self._submitted)
            ordinal = self._template.first_ordinal if place == self._first else 0
            task = replace(self._template, units=self._units.ids(place, stop), first_ordinal=ordinal)
            submitted = self._shop.pool.submit(self._group, spool_task, task)
            self._tasks.append((submitted, int(self._starts[place])))
            self._submitted = stop

    def _bytes_needed(self) -> float:
        read = self._reached - int(self._starts[self._first])
        if not read:
            return min(self._need.tokens * _GUESS_BYTES_PER_TOKEN, self._need.records * _GUESS_BYTES_PER_RECORD)
        return read * (min(self._need.tokens / (self._tokens + 1), self._need.records / (self._records + 1)) - 1)

    def _end_of_task(self, place: int) -> int:
        """Small files go together, up to the size of one piece of a large file."""
        whole_files = self._units.is_whole_file[place : place + _MOST_FILES_IN_A_TASK]
        fitting = (
            int(np.searchsorted(self._starts, self._starts[place] + self._template.share.stride, "right")) - 1 - place
        )
        return place + max(min(fitting, int(np.append(whole_files, False).argmin())), 1)
