"""The last stage: it formats the raw shards, records them in the journal, and publishes them in the output's store.

The journal in the working folder is written first: a checkpoint before its shards are formatted, and a shard's line
before its files are published. So this machine can always go on from there.

Another machine has only what the store has saved. So a checkpoint is saved last, after its shards are published and
after the work files to which it refers are saved. A shard is *claimed* before it is published, so that whoever takes
over knows its files for ours. For an output on a disk, the store has nothing to save or claim.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tokprep.errors import TokprepError
from tokprep.hashing import checksum
from tokprep.jobspec.partitions import PartitionPlan
from tokprep.output import logs
from tokprep.output.checkpoint import Checkpoint, Extent
from tokprep.output.journal import JOURNAL, Finished, Formatted, Journal, Line, damaged, encode, shards_named_in
from tokprep.output.raw import RawShards
from tokprep.pipeline.machine import Machine
from tokprep.pipeline.slice_batches import write_saved_slices
from tokprep.pipeline.steps import Steps
from tokprep.runtime.backlog import Backlog
from tokprep.runtime.pool import Call, Pool
from tokprep.storage.store import OutputStore, inside

_Pending = Extent | Checkpoint | Finished
"""A shard to format, or a line that has to wait for the shards before it."""


@dataclass(frozen=True, eq=False)
class PartitionWork:
    """A partition, and where its work is kept."""

    plan: PartitionPlan
    journal: Journal
    raw: RawShards

    @property
    def folder_name(self) -> str:
        return self.plan.stored.work_folder

    @property
    def journal_name(self) -> str:
        return f"{self.folder_name}/{self.journal.path.name}"


class Publisher:
    """Formats and publishes shards in the background, in order, while the job's process goes on with the next ones.

    A shard passes three queues: it waits for earlier work files to be saved, is formatted, and is published.
    Checkpoints and the ends of partitions pass the same queues, so that each comes out after the shards before it.
    """

    def __init__(self, store: OutputStore, machine: Machine, uploaders: Pool, check_lease: Callable[[], None]) -> None:
        self._store = store
        self._machine = machine
        self._uploaders = uploaders  # A pool of its own, as the job's workers should not wait for the network.
        self._check_lease = check_lease
        self._saving = Backlog[tuple[PartitionWork, _Pending]](uploaders)
        self._formatting = Backlog[tuple[PartitionWork, _Pending]](machine.pool)
        self._publishing = Backlog[tuple[PartitionWork, Line]](uploaders)
        self._discarding = Backlog[None](uploaders)
        self._saved_bytes = defaultdict[str, int](int)  # How much of each work file the store has, or is getting.
        self._unsaved_lines: list[Line] = []  # Journal lines that have left the queues, but that the store lacks.
        self._has_failed = False

    def take_over(self, works: Iterable[PartitionWork]) -> None:
        """Learn what the store has of these partitions, and discard what was saved after their last checkpoints."""
        for work in works:
            checkpoint = work.journal.checkpoint
            for name, size in _key_logs(checkpoint).items():
                self._saved_bytes[name] = max(self._saved_bytes[name], size)
            if not work.journal.finished:
                self._saved_bytes[work.journal_name] = work.journal.size
                self._saved_bytes.update(self._work_files(work, checkpoint))
                self._store.discard(f"{work.folder_name}/", self._saved_bytes)
        self._store.discard(f"{logs.KEY_LOGS}/", self._saved_bytes)

    def publish(self, steps: Steps, works: Mapping[int, PartitionWork]) -> None:
        """Record each step's checkpoint, and publish the shards that it has closed. `works` is by partition number."""
        try:
            for step in steps:
                if step:
                    work = works[step.partition.plan.number]
                    self._check_lease()
                    work.journal.append(step.checkpoint)
                    self._add_shards(work, step.checkpoint.closed)
                    self._saving.add((work, step.checkpoint), self._save_work_files(work, step.checkpoint))
                    if step.selection.is_last:
                        self.add_end(work)
                self.advance()
        except TokprepError:
            with suppress(TokprepError, OSError):
                self.advance(wait=True)  # The shards before a bad record are valid.
            raise
        self.advance(wait=True)

    def add_recorded(
        self, shards: Sequence[tuple[PartitionWork, Extent]], on_queued: Callable[[Extent], None] = lambda extent: None
    ) -> None:
        """Queue full shards that an earlier process has recorded. If it has only saved their slices, write those."""
        for index in write_saved_slices(self._machine, [(work.raw, extent) for work, extent in shards]):
            work, extent = shards[index]
            self._add_shards(work, [extent])
            on_queued(extent)

    def add_end(self, work: PartitionWork) -> None:
        """Queue the end of a partition, which is recorded once all of its shards are published."""
        self._saving.add((work, Finished()))

    def advance(self, *, wait: bool = False) -> None:
        """Move whatever is ready to its next queue. With `wait`, go on until all queues are empty.

        Even without `wait`, this waits if a queue is long, as raw shards take space on the disk.
        """
        if self._has_failed:  # Nothing after a failed shard may be recorded.
            return
        self._has_failed = True  # It stays so if anything below raises an error.
        for (work, pending), _ in self._saving.finished(wait=wait):
            self._formatting.add((work, pending), self._format(work, pending))
        for (work, pending), results in self._formatting.finished(wait=wait):
            if isinstance(pending, Extent):
                (formatted,) = results
                self._publishing.add((work, formatted), [self._commit(work, formatted)])
            else:
                self._publishing.add((work, pending))
            self._record_published(wait=False)
        self._record_published(wait=wait)
        self._has_failed = False

    def _add_shards(self, work: PartitionWork, closed: Iterable[Extent]) -> None:
        """Queue raw shards that are full."""
        for extent in closed:
            self._saving.add((work, extent))
            self.advance()

    def _save_work_files(self, work: PartitionWork, checkpoint: Checkpoint) -> list[Call]:
        """Save the new bytes of the work files. The next shard waits for this, as formatting changes raw files."""
        ends_shard_or_partition = checkpoint.closed or checkpoint.report
        sizes = _key_logs(checkpoint) if ends_shard_or_partition else {}
        if _is_worth_saving(checkpoint):
            sizes |= self._work_files(work, checkpoint)
        ranges = {name: range(self._saved_bytes[name], size) for name, size in sizes.items()}
        self._saved_bytes.update(sizes)
        return [self._uploaders.call(_save_ranges, self._store, ranges)] if ranges else []

    def _format(self, work: PartitionWork, pending: _Pending) -> list[Call]:
        if not isinstance(pending, Extent):
            return []
        return [self._machine.pool.call(self._machine.formatter.format, work.raw, pending, work.plan.stem(pending))]

    def _commit(self, work: PartitionWork, formatted: Formatted) -> Call:
        """Write a shard's line, and start to publish its files."""
        self._check_lease()
        # The names are checked before the journal has them, or overwrite=true would take a stranger's files for ours.
        if self._store.size(formatted.shard.index) is not None:
            raise damaged(work.journal.path)  # The shard was published before, so the journal has lost its line.
        for name in formatted.shard.files:
            _check_name_is_free(self._store, name)
        work.journal.append(formatted)
        return self._uploaders.call(_claim_and_publish, self._store, work.raw, formatted, _claim_name(work, formatted))

    def _record_published(self, *, wait: bool) -> None:
        """Take the lines that have passed the last queue, and save the journal at a checkpoint or at its end."""
        for (work, line), _ in self._publishing.finished(wait=wait):
            self._unsaved_lines.append(line)
            if isinstance(line, Finished):
                self._finish(work)
            elif isinstance(line, Checkpoint) and _is_worth_saving(line):
                self._save_journal(work)
        for _ in self._discarding.finished(wait=wait):
            pass

    def _save_journal(self, work: PartitionWork) -> None:
        """Save the lines up to a checkpoint. The claims and the raw files of their shards are of no more use then."""
        content = encode(self._unsaved_lines)
        self._check_lease()
        self._store.save_bytes(work.journal_name, content, self._saved_bytes[work.journal_name])
        self._saved_bytes[work.journal_name] += len(content)
        for line in self._unsaved_lines:
            if isinstance(line, Formatted):
                raw_files = self._store.name_of(work.raw.path(Extent(*line.id), ""))
                call = self._uploaders.call(_discard_shard, self._store, raw_files, _claim_name(work, line))
                self._discarding.add(None, [call])
        self._unsaved_lines = []

    def _finish(self, work: PartitionWork) -> None:
        """End the journal, and save it and the lists whole, in place of all else that was saved of the partition."""
        self._check_lease()
        work.journal.finish()
        # The journal is sorted last, so that the store has the lists before it calls the partition finished.
        paths = sorted(work.journal.folder.iterdir(), key=lambda path: path == work.journal.path)
        sizes = {self._store.name_of(path): path.stat().st_size for path in paths}
        self._uploaders.next(self._uploaders.call(_save_finished, self._store, work.folder_name, sizes))
        self._unsaved_lines = []

    def _work_files(self, work: PartitionWork, checkpoint: Checkpoint | None) -> dict[str, int]:
        """Map each work file that a checkpoint needs to its committed length in bytes."""
        if checkpoint is None:
            return {}
        arrays = [
            array for shard in checkpoint.open_shards if shard.length for array in work.raw.arrays(shard).values()
        ]
        # After growing, a shard that stays as it is may be open again. It has no raw files then.
        sizes = {array.path: array.end for array in arrays if array.path.exists()}
        for source, consumed in enumerate(checkpoint.consumed):
            sizes[logs.damage_path(work.raw.folder, source)] = consumed.damage_bytes
            sizes[logs.removals_path(work.raw.folder, source)] = consumed.removed_bytes
        return {self._store.name_of(path): size for path, size in sizes.items() if size}


def record_only(steps: Steps, works: Mapping[int, PartitionWork], check_lease: Callable[[], None]) -> None:
    """Record each step's checkpoint, and leave its shards for other tasks to publish."""
    for step in steps:
        if step:  # None stands for "no step yet".
            check_lease()
            works[step.partition.plan.number].journal.append(step.checkpoint)


def recover(store: OutputStore, work: PartitionWork) -> None:
    """Finish publishing the shards that a killed job had recorded, and remove those that it had only claimed."""
    if work.journal.finished:
        return
    _remove_unrecorded_shards(store, work.journal)
    for formatted in work.journal.formatted.values():
        for name, draft in reversed(formatted.drafts.items()):
            path = inside(work.raw.folder, draft)
            file = formatted.shard.files[name]
            # A file of the draft's name may be only an early part of the shard, which the store had saved.
            if path.exists() and store.size(name) != file.size and checksum(path) == file.xxh3:
                _check_name_is_free(store, name)
                store.publish(name, path)
        work.raw.remove(Extent(*formatted.id))


def publish_drafts(store: OutputStore, raw: RawShards, formatted: Formatted) -> None:
    """Publish a shard's files. The data file comes last, so that it never lacks its index."""
    for name, draft in reversed(formatted.drafts.items()):
        store.publish(name, raw.folder / draft)
    raw.remove(Extent(*formatted.id))


def _remove_unrecorded_shards(store: OutputStore, journal: Journal) -> None:
    """Remove the files of the shards that were claimed, but whose lines were never saved."""
    claims = journal.folder.glob(f"{JOURNAL}.*")
    claimed = {name for claim in claims for shard in shards_named_in(claim) for name in shard.files}
    if claimed:
        recorded = {name for shard in journal.shards for name in shard.files}
        store.abort_uploads(claimed)
        store.delete(claimed - recorded)


def _check_name_is_free(store: OutputStore, name: str) -> None:
    if store.size(name) is not None:
        raise TokprepError(
            f"{store}/{name} is in the way, and tokprep did not write it. Move it, and run the command again."
        )


def _key_logs(checkpoint: Checkpoint | None) -> dict[str, int]:
    """Map each log of dedup's keys to its committed length in bytes."""
    return {logs.key_log_name(number): size for number, size in checkpoint.owners.items()} if checkpoint else {}


def _is_worth_saving(checkpoint: Checkpoint) -> bool:
    """Return whether a checkpoint closes a shard and is not the last, after which the whole journal is saved anyway."""
    return bool(checkpoint.closed) and checkpoint.report is None


def _claim_name(work: PartitionWork, formatted: Formatted) -> str:
    """Return the name of a shard's claim. It is named like a journal, so that overwrite=true finds the files in it."""
    return f"{work.journal_name}.{formatted.shard.split}-{formatted.number}"


# The uploaders run the functions below.


def _claim_and_publish(store: OutputStore, raw: RawShards, formatted: Formatted, claim: str) -> None:
    store.save_bytes(claim, encode([formatted]))
    publish_drafts(store, raw, formatted)


def _save_ranges(store: OutputStore, ranges: Mapping[str, range]) -> None:
    for name, span in ranges.items():
        if span:
            store.save_range(name, span.start, span.stop)


def _discard_shard(store: OutputStore, raw_files: str, claim: str) -> None:
    store.discard(raw_files)
    store.discard_file(claim)


def _save_finished(store: OutputStore, folder: str, sizes: Mapping[str, int]) -> None:
    """Save the files named in `sizes` whole and in that order, then discard all else that was saved of the folder."""
    for name in sizes:
        store.save(name)
    store.discard(f"{folder}/", sizes)
