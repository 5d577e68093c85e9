"""Running one part of a job on this machine, from wherever its journals have left off."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tokprep.building import after, leases
from tokprep.building.clearing import TASK_LISTS
from tokprep.building.progress import PartProgress
from tokprep.building.replay import missing_shards, repair
from tokprep.errors import log
from tokprep.jobspec.resolve import ResolvedJob
from tokprep.jobspec.settings import reads_text
from tokprep.output.journal import Journal, damaged, load_journals
from tokprep.output.logs import KEY_LOGS
from tokprep.output.manifest import MANIFEST
from tokprep.pipeline import flow
from tokprep.pipeline.machine import Machine, SliceWriter
from tokprep.pipeline.publish import PartitionWork, Publisher, record_only, recover
from tokprep.pipeline.setup import make_stages, open_machine
from tokprep.pipeline.stages import Stages
from tokprep.pipeline.steps import OpenPartition, Steps
from tokprep.runtime.pool import Pool
from tokprep.runtime.progress import Progress
from tokprep.storage.lease import evict


@dataclass(frozen=True)
class _OpenPart:
    """A part whose lease this process holds, and whose recorded shards are all there."""

    label: str  # For messages.
    machine: Machine
    stages: Stages  # They write each slice at once.
    works: dict[int, PartitionWork]  # By partition number.
    check_lease: Callable[[], None]
    progress: PartProgress

    def run(self, stages: Stages, partitions: Iterable[OpenPartition], publish: Callable[[Steps], None]) -> None:
        """Run the pipeline, and show its progress."""
        flow.run(stages, partitions, lambda steps: publish(self.progress.framing(steps)), self.progress.update)

    def resume(self, stages: Stages, work: PartitionWork) -> OpenPartition:
        if work.journal.checkpoint:
            log.info(f"Going on with {self.label} after {len(work.journal.closed):,} finished shard(s).")
        return stages.resume(work.plan, work.journal, work.raw)


def run_part(job: ResolvedJob, part: int) -> None:
    """Make and publish all shards that a part lacks."""
    store = job.store
    with _open_part(job, part) as opened, Pool(store.upload_processes(len(opened.machine.pool))) as uploaders:
        store.delete_folder(f"{TASK_LISTS}/write")  # A task that is still queued must not do again what is done here.
        publisher = Publisher(store, opened.machine, uploaders, opened.check_lease)
        publisher.take_over(opened.works.values())

        def unfinished() -> Iterator[OpenPartition]:
            """Queue each partition's full shards for publishing, and yield the partitions that have more to read."""
            for work in opened.works.values():
                if not work.journal.finished:
                    publisher.add_recorded([(work, extent) for extent in work.journal.unformatted])
                    if work.journal.is_ordered:
                        publisher.add_end(work)
                    else:
                        yield opened.resume(opened.stages, work)

        opened.run(opened.stages, unfinished(), lambda steps: publisher.publish(steps, opened.works))
        opened.machine.remove_durable_blocks()


def order_part(job: ResolvedJob, part: int) -> None:
    """Decide which documents go into which shard of a part, and save that as slices for other tasks to write."""
    with _open_part(job, part) as opened:
        stages = replace(opened.stages, slice_writer=SliceWriter.for_tasks())
        unordered = (opened.resume(stages, work) for work in opened.works.values() if not work.journal.is_ordered)
        opened.run(stages, unordered, lambda steps: record_only(steps, opened.works, opened.check_lease))


def parts_with_work(job: ResolvedJob, only: int | None = None) -> list[int]:
    """Return the parts that are unfinished or have lost a shard. With `only`, look at that one alone."""
    store = job.store
    store.refresh()
    partitions = [partition for partition in job.plan.partitions if only in (None, partition.part)]
    was_finished = store.size(MANIFEST) is not None
    parts = set()
    for partition, journal in zip(partitions, load_journals(store, partitions), strict=True):
        if was_finished and not journal.finished:
            raise damaged(journal.path)
        if not journal.finished or missing_shards(store, journal):
            parts.add(partition.part)
    return sorted(parts)


def announce(job: ResolvedJob) -> None:
    """Log the job's warnings, and what will make it slow, before the work starts."""
    spec = job.spec
    for source in job.plan.sources:
        for warning in source.warnings:
            log.warning(warning)
    for warning in job.warnings:
        log.warning(warning)
    if job.has_older_conversations:
        log.warning(
            "This output was begun by an earlier release, which read and masked some conversations differently. It "
            "goes on under today's rules, and its finished shards stay. To redo those too, set overwrite=true."
        )
    if reads_text(spec) and job.encoder.resolved.facts.warning:
        log.warning(job.encoder.resolved.facts.warning)
    if reads_text(spec) and job.encoder.why_slow:
        log.info(f"Encoding with the reference engine, which is much slower than a fast one: {job.encoder.why_slow}.")
    if job.shuffle.reads_everything and (spec.max_tokens or spec.max_rows):
        log.info(
            "For a uniform sample, shuffle=global has to read the whole source first, however small the budget is."
        )
    if spec.val_per_source and not spec.val_tokens and (spec.max_tokens or spec.max_rows or spec.max_docs):
        log.info("Without val_tokens, val_per_source has to read each source to its end, however small the budget is.")
    if spec.seq_len and not job.layout.row_tokens:
        log.info(f"The trainer of sink={spec.sink.format} cuts its own rows, so seq_len only goes into its arguments.")


@contextmanager
def _open_part(job: ResolvedJob, part: int) -> Iterator[_OpenPart]:
    """Take a part's lease, start its workers, and repair what a crash or a deleted shard has broken."""
    store = job.store
    lease_name = f"{leases.PART}{part}"
    label = store.name if job.spec.parts == 1 else f"{store.name}, part {part}"
    with store.holding(lease_name) as lease:
        evict(leases.of_kind(store, leases.WRITE))
        leases.wait_for_folder(store)
        leases.check_plan_is_current(job)
        after.write_keys(job)
        works = _restore_work(job, part)
        with (
            open_machine(job, part, lease_name) as machine,
            Progress(label, shares_terminal=job.spec.resources.jobs > 1) as progress,
        ):
            stages = make_stages(job, machine, SliceWriter.now(machine), [work.journal for work in works])
            repair(job, stages, works, lease.check)
            shown = PartProgress(progress, [work.plan for work in works])
            by_number = {work.plan.number: work for work in works}
            yield _OpenPart(label, machine, stages, by_number, lease.check, shown)


def _restore_work(job: ResolvedJob, part: int) -> list[PartitionWork]:
    """Bring a part's work files into the working folder, and complete the publishing that a crash has interrupted."""
    partitions = job.partitions_in(part)
    job.store.restore([f"{KEY_LOGS}/", *(f"{partition.stored.work_folder}/" for partition in partitions)])
    job.store.take_files_over(job.store.path(KEY_LOGS).glob("*"))
    works = []
    for partition in partitions:
        folder = job.store.path(partition.stored.work_folder)
        job.store.take_files_over(folder.glob("*"))
        journal = Journal(folder)
        journal.take_over_tasks()
        work = PartitionWork(partition, journal, job.raw_shards(journal.folder))
        recover(job.store, work)
        works.append(work)
    return works
