"""From raw shards to files in place: the sink's format in a worker, a line in the journal, then the renames."""

import os
from collections import deque
from pathlib import Path

from tokprep.building.formatting import format_shard
from tokprep.building.workshop import Workshop
from tokprep.errors import TokprepError
from tokprep.output import durable
from tokprep.output.journal import Extent, Finished, Formatted, Journal
from tokprep.output.lock import Lock
from tokprep.output.plan import Partition
from tokprep.output.writer import raw_paths
from tokprep.runtime.pool import Group, Task


def put_in_place(output: Path, folder: Path, formatted: Formatted) -> None:
    """Rename those drafts that are still there. The data file comes last, so that it never lacks its index."""
    for name, draft in reversed(formatted.drafts.items()):
        if (source := durable.inside(folder, draft)).exists():
            target = _free_path(output, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(source, target)
            for parent in target.relative_to(output).parents:
                durable.sync(output / parent)
    for path in raw_paths(folder, Extent(formatted.shard.split, formatted.number)):
        path.unlink(missing_ok=True)


def _free_path(output: Path, name: str) -> Path:
    if (path := durable.inside(output, name)).exists():
        raise TokprepError(f"{path} is in the way, and tokprep did not write it. Move it, and run the command again.")
    return path


class Publisher:
    """Keeps the shards of a part's partitions on their way, while the job's process goes on to the next."""

    def __init__(self, shop: Workshop, lock: Lock) -> None:
        self._shop, self._lock = shop, lock
        self._group = Group(urgent=True)
        self._queue: deque[tuple[Journal, Task | None]] = deque()  # None stands for the end of a partition

    def recover(self, partition: Partition, journal: Journal) -> None:
        """Take up whatever a crash interrupted."""
        for formatted in journal.formatted.values():
            put_in_place(self._shop.setup.folder, journal.folder, formatted)
        self.add(partition, journal, [extent for key, extent in journal.closed.items() if key not in journal.formatted])

    def add(self, partition: Partition, journal: Journal, closed: list[Extent]) -> None:
        for extent in closed:
            self._queue.append(
                (journal, self._shop.pool.submit(self._group, format_shard, partition, journal.folder, extent))
            )
            self.advance()

    def end_partition(self, journal: Journal) -> None:
        self._queue.append((journal, None))

    def advance(self, *, wait: bool = False) -> None:
        """Publish the shards that are ready, in order. If many are waiting, wait too: raw shards take disk space."""
        while self._queue:
            journal, task = self._queue[0]
            if task and not (wait or task.results or task.ended or len(self._queue) > 2 * len(self._shop.pool) + 2):
                return
            self._queue.popleft()
            try:
                self._publish(journal, task)
            except BaseException:
                self._queue.clear()  # what follows may not pass for finished
                raise

    def _publish(self, journal: Journal, task: Task | None) -> None:
        if task is None:
            self._lock.check()
            journal.clear_work_files()
            journal.append(Finished())
            return
        formatted: Formatted = self._shop.pool.next(task)
        self._shop.pool.cancel(task)
        self._lock.check()
        for name in formatted.drafts:  # before the journal claims them, or `overwrite` would take them for ours
            _free_path(self._shop.setup.folder, name)
        journal.append(formatted)
        put_in_place(self._shop.setup.folder, journal.folder, formatted)
