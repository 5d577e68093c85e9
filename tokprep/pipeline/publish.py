"""From raw shards to files in place: the sink's format in a worker, a line in the journal, then the renames."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tokprep.errors import TokprepError
from tokprep.output.checkpoint import Checkpoint, Extent
from tokprep.output.journal import Finished, Formatted, Journal, Line, damaged
from tokprep.output.plan import Partition
from tokprep.output.raw import RawShards
from tokprep.pipeline import deferred
from tokprep.pipeline.machine import Machine
from tokprep.pipeline.steps import Steps
from tokprep.pipeline.upload import Uploader
from tokprep.runtime.backlog import Backlog
from tokprep.runtime.pool import Call
from tokprep.storage import durable


class Target(NamedTuple):
    """A partition, and where its work is kept."""

    partition: Partition
    journal: Journal
    raw: RawShards


class Publisher:
    """Keeps shards on their way, in order, while the job's process goes on to the next."""

    def __init__(
        self,
        output: Path,
        machine: Machine,
        stem: Callable[[Partition, Extent], str],
        check_lock: Callable[[], None],
        uploader: Uploader | None = None,
    ) -> None:
        self._output, self._machine, self._stem, self._check_lock = output, machine, stem, check_lock
        self._uploader = uploader
        # Checkpoints and the ends of partitions wait in line with the shards.
        self._gathering = Backlog[tuple[Target, Extent | Checkpoint | Finished]](machine.pool)
        self._formatting = Backlog[tuple[Target, Extent | Checkpoint | Finished]](machine.pool)
        self._has_failed = False

    def publish(self, steps: Steps, targets: dict[int, Target]) -> None:
        """Journal each step's checkpoint, and see its shards into place unless other machines are to."""
        try:
            for step in steps:
                if step:
                    target = targets[step.partition.planned.number]
                    self._check_lock()
                    target.journal.append(step.checkpoint)
                    if not step.partition.defers:
                        self.add(target, step.checkpoint.closed, step.checkpoint, are_last=step.selection.is_last)
                self.advance()
        except TokprepError:
            with suppress(TokprepError, OSError):
                self.advance(wait=True)  # the shards before a bad record are sound
            raise
        self.advance(wait=True)

    def add(self, target: Target, closed: Iterable[Extent], by: Checkpoint | None = None, *, are_last: bool) -> None:
        pool, gatherer = self._machine.pool, self._machine.gatherer
        for extent in closed:
            slices = deferred.waiting(target.raw, extent)
            self._gathering.add(
                (target, extent), [pool.call(gatherer.write_deferred, target.raw, one) for one in slices]
            )
            self.advance()
        if by and self._uploader:
            self._gathering.add((target, by), self._uploader.save_work(pool, target.raw, by))
        if are_last:
            self._gathering.add((target, Finished()))

    def advance(self, *, wait: bool = False) -> None:
        """Publish the shards that are ready. If many are waiting, this waits too: raw shards take disk space."""
        if self._has_failed:  # what follows may not pass for finished
            return
        self._has_failed = True
        for (target, entry), _ in self._gathering.finished(wait=wait):
            self._formatting.add((target, entry), [self._format(target, entry)] if isinstance(entry, Extent) else [])
        for (target, entry), results in self._formatting.finished(wait=wait):
            self._check_lock()
            line: Line = results[0] if isinstance(entry, Extent) else entry
            if isinstance(line, Formatted):
                self._commit(target, line)
            elif isinstance(line, Finished):
                target.journal.finish()
            if self._uploader:
                self._uploader.add(target.journal, line)
        if self._uploader:
            self._uploader.advance(wait=wait)
        self._has_failed = False

    def _format(self, target: Target, extent: Extent) -> Call:
        stem = self._stem(target.partition, extent)
        return self._machine.pool.call(self._machine.formatter.format, target.raw, extent, stem)

    def _commit(self, target: Target, formatted: Formatted) -> None:
        # Before the journal claims the names, or `overwrite` would take a stranger's files for ours.
        if durable.inside(self._output, formatted.shard.index).exists():
            raise damaged(target.journal.path)  # it has lost this shard's line
        for name in formatted.drafts:
            _free_path(self._output, name)
        target.journal.append(formatted)
        put_in_place(self._output, target.raw, formatted)


def put_in_place(output: Path, raw: RawShards, formatted: Formatted) -> None:
    """Rename those drafts that are still there. The data file comes last, so that it never lacks its index."""
    for name, draft in reversed(formatted.drafts.items()):
        if (source := durable.inside(raw.folder, draft)).exists():
            target = _free_path(output, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(source, target)
            for parent in target.relative_to(output).parents:
                durable.sync(output / parent)
    for array in raw.arrays(Extent(*formatted.id)).values():
        array.path.unlink(missing_ok=True)


def _free_path(output: Path, name: str) -> Path:
    if (path := durable.inside(output, name)).exists():
        raise TokprepError(f"{path} is in the way, and tokprep did not write it. Move it, and run the command again.")
    return path
