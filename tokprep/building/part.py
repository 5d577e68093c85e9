"""Running one part of a job on this machine, from wherever its journals left off."""

from collections.abc import Iterator

from msgspec.structs import replace

from tokprep.building.assigning import withdraw
from tokprep.building.destination import Destination
from tokprep.building.earlier import write_keys
from tokprep.building.progress import PartProgress
from tokprep.building.repair import repair
from tokprep.errors import log
from tokprep.ordering.shards import all_from
from tokprep.output import lock
from tokprep.output.checkpoint import SPLITS
from tokprep.output.journal import Journal
from tokprep.output.plan import Partition
from tokprep.pipeline import flow
from tokprep.pipeline.machine import open_machine
from tokprep.pipeline.publish import Publisher, Target, put_in_place
from tokprep.pipeline.stages import Stages
from tokprep.pipeline.steps import OpenPartition
from tokprep.runtime.progress import Progress
from tokprep.spec.resolved import ResolvedJob


def run_part(job: ResolvedJob, part: int, destination: Destination, *, defers: bool = False) -> None:
    """With `defers`, only order the documents, and leave it to other tasks to write the shards."""
    name, label = lock.part_name(part), job.folder.name + f", part {part}" * (job.spec.parts > 1)
    write_keys(job)
    with (
        destination.running(job, part) as uploader,
        lock.Lock(job.folder, name) as held,
        open_machine(job, part, name) as machine,
        Progress(label, shares_terminal=job.spec.resources.jobs > 1) as progress,
    ):
        lock.check_none_runs(job.folder, lock.names(job.folder, "write-"))
        if not defers:
            withdraw(job.folder, "write")  # a task that is still queued must not do again what is done here
        stages, publisher = Stages(job, machine), Publisher(job.folder, machine, job.stem, held.check, uploader)
        partitions = [one for one in job.plan.partitions if one.part == part]
        targets = {one.number: _recovered(job, one, has_drafts=not uploader) for one in partitions}
        if uploader:
            uploader.take_over((journal, raw) for _, journal, raw in targets.values())
        repair(job, stages, targets.values(), destination, uploader)
        shown = PartProgress(job, progress, [target.partition for target in targets.values()])

        def unfinished() -> Iterator[OpenPartition]:
            for target in (target for target in targets.values() if not target.journal.finished):
                partition, journal, _ = target
                is_ordered = bool(journal.checkpoint and journal.checkpoint.report)
                if not defers:
                    publisher.add(target, journal.unformatted, are_last=is_ordered)
                if not is_ordered:
                    if journal.checkpoint:
                        log.info(f"Going on with {label} after {len(journal.closed):,} finished shard(s).")
                    journal.folder.mkdir(exist_ok=True)
                    wanted = {split: all_from(journal.made(split)) for split in SPLITS}
                    yield stages.open(partition, journal.folder, journal.checkpoint, wanted=wanted, defers=defers)

        flow.run(stages, unfinished(), lambda steps: publisher.publish(steps, targets), shown.update)
        if not defers:
            machine.remove_store()


def _recovered(job: ResolvedJob, partition: Partition, *, has_drafts: bool) -> Target:
    """Take up the renames that a crash interrupted.

    A bucket has every shard that its journal records. What it still has under a draft's name is an early part of one.
    """
    journal = Journal(partition.work_folder(job.folder))
    raw = job.raw_shards(journal.folder)
    journal.take_over_tasks()
    for formatted in () if journal.finished else journal.formatted.values():
        put_in_place(job.folder, raw, formatted if has_drafts else replace(formatted, drafts={}))
    return Target(partition, journal, raw)
