"""Running one part of a job, from wherever its journals left off."""

from collections import deque
from contextlib import suppress

from tokprep.building.pipeline import Pipeline
from tokprep.building.publisher import Publisher
from tokprep.building.repair import repair
from tokprep.building.setup import Setup
from tokprep.building.workshop import Workshop, open_workshop
from tokprep.errors import TokprepError, log
from tokprep.output.journal import Journal
from tokprep.output.lock import Lock, part_lock
from tokprep.output.plan import Partition
from tokprep.runtime.progress import Progress


def run_part(setup: Setup, part: int) -> None:
    label = setup.folder.name + (f", part {part}" if setup.job.parts > 1 else "")
    with (
        part_lock(setup.folder, part) as lock,
        open_workshop(setup, part) as shop,
        Progress(label, shares_terminal=setup.job.resources.jobs > 1) as progress,
    ):
        _Part(shop, part, lock, progress).run()


class _Part:
    """The partitions of one part, in turn."""

    def __init__(self, shop: Workshop, part: int, lock: Lock, progress: Progress) -> None:
        self._shop, self._lock, self._progress = shop, lock, progress
        self._partitions = [partition for partition in shop.setup.plan.partitions if partition.part == part]
        self._publisher = Publisher(shop, lock)
        self._total_bytes = sum(map(self._size, self._partitions))
        self._done_bytes = self._done_tokens = 0

    def run(self) -> None:
        # The next few are opened early, so that with `per_file` each worker has a file to read.
        opened: deque[tuple[Partition, Journal, Pipeline]] = deque()
        try:
            for partition in self._partitions:
                if pair := self._open(partition):
                    opened.append((partition, *pair))
                if len(opened) > len(self._shop.pool):
                    self._pour(*opened[0])
                    opened.popleft()
            while opened:
                self._pour(*opened[0])
                opened.popleft()
        except TokprepError:
            with suppress(TokprepError, OSError):
                self._publisher.advance(wait=True)  # the shards before a bad record are sound
            raise
        finally:
            for _, _, pipeline in opened:
                with suppress(OSError):
                    pipeline.close()
        self._publisher.advance(wait=True)

    def _open(self, partition: Partition) -> tuple[Journal, Pipeline] | None:
        journal = Journal(partition.work_folder(self._shop.setup.folder))
        journal.folder.mkdir(exist_ok=True)
        self._publisher.recover(partition, journal)
        repair(self._shop, partition, journal)
        if journal.checkpoint and journal.checkpoint.report:
            if not journal.finished:
                self._publisher.end_partition(journal)
            self._done_bytes += self._size(partition)
            return None
        if journal.checkpoint:
            log.info(f"Going on with {self._shop.setup.folder.name} after {len(journal.closed):,} finished shard(s).")
        return journal, Pipeline(self._shop, partition, journal.folder, journal.checkpoint)

    def _pour(self, partition: Partition, journal: Journal, pipeline: Pipeline) -> None:
        def on_step() -> None:
            self._publisher.advance()
            fraction = (self._done_bytes + pipeline.fraction * self._size(partition)) / self._total_bytes
            self._progress.update(self._done_tokens + pipeline.tokens_read, fraction)

        for checkpoint in pipeline.checkpoints(on_step):
            self._lock.check()
            journal.append(checkpoint)
            self._publisher.add(partition, journal, checkpoint.closed)
        self._publisher.end_partition(journal)
        self._done_bytes += self._size(partition)
        self._done_tokens += pipeline.tokens_read

    def _size(self, partition: Partition) -> int:
        """Its weight in the progress bar."""
        return 1 + (0 if partition.input is None else self._shop.setup.plan.inputs[partition.input].size)
