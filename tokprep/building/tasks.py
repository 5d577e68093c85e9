"""`resources.tasks`: one job on many machines, in the four phases that `flow.run` overlaps on one.

    encode (many tasks)  fill the store with the blocks that the job is estimated to need
    order  (one)         run the flow on their tables, encode whatever is missing, and save each shard's slices
    write  (many)        gather, format and publish the shards
    finish (one)         an ordinary build, which finds little more to do than the manifest

Every phase keeps what it has done, and one machine can take over at any point.
"""

from itertools import groupby
from pathlib import Path

from tokprep.building import assigning
from tokprep.building.assigning import ToEncode, ToWrite
from tokprep.building.build import parts_with_work
from tokprep.building.destination import Destination
from tokprep.building.opening import open_as_planned
from tokprep.building.part import run_part
from tokprep.errors import TokprepError, log
from tokprep.output import lock
from tokprep.output.journal import Journal
from tokprep.pipeline.machine import Machine, open_machine
from tokprep.pipeline.publish import Publisher, Target, put_in_place
from tokprep.runtime.progress import Progress
from tokprep.spec.spec import Spec


def encode(spec: Spec, folder: Path, task: int) -> None:
    job, name = open_as_planned(spec, folder), f"encode-{task}"
    work = assigning.assigned(folder, "encode", task, ToEncode)
    with lock.Lock(folder, name), Progress(f"{folder.name}, {name}", shares_terminal=True) as progress:
        for part, reads in groupby(sorted(work, key=lambda one: one.part), lambda one: one.part):
            with open_machine(job, part, name) as machine:
                _fill_store(machine, list(reads), progress, may_overshoot=job.stops_early)


def order(spec: Spec, folder: Path, task: int) -> None:
    job = open_as_planned(spec, folder)
    assigning.withdraw(folder, "write")
    for part in parts_with_work(job, destination := Destination(folder)):
        run_part(job, part, destination, defers=True)
    assigning.assign_writing(job, spec.resources.tasks)


def write(spec: Spec, folder: Path, task: int) -> None:
    job, name = open_as_planned(spec, folder), f"write-{task}"
    with lock.Lock(folder, name) as held:
        lock.check_none_runs(folder, lock.names(folder, "part-"))
        for part, shards in groupby(
            sorted(assigning.assigned(folder, "write", task, ToWrite), key=lambda one: one.part), lambda one: one.part
        ):
            with open_machine(job, part, name) as machine:
                publisher = Publisher(folder, machine, job.stem, held.check)
                for number, own in groupby(shards, lambda one: one.partition):
                    partition = job.plan.partitions[number]
                    journal = Journal(partition.work_folder(folder), task)
                    target = Target(partition, journal, job.raw_shards(journal.folder))
                    for formatted in journal.formatted.values():
                        put_in_place(folder, target.raw, formatted)
                    waiting = [one.shard for one in own if (one.shard.split, one.shard.number) not in journal.formatted]
                    publisher.add(target, waiting, are_last=False)
                publisher.advance(wait=True)


PHASES = {"encode": encode, "order": order, "write": write}


def _fill_store(machine: Machine, reads: list[ToEncode], progress: Progress, *, may_overshoot: bool) -> None:
    """Damage ends a source here but fails no task, as it may lie past the budget. The ordering finds that out."""
    pool, tokens = machine.pool, 0
    calls = [pool.call(machine.block_writer.fill, one.read, one.start, one.enough_tokens) for one in reads]
    for place, (one, call) in enumerate(zip(reads, calls, strict=True)):
        try:
            made, is_sound = pool.next(call) or (0, True)  # or it was cancelled
        except TokprepError as error:
            if not (may_overshoot and error is call.error):
                raise
            log.info(f"Left to the ordering, which may not need it: {error}")
            made, is_sound = 0, False
        for later, later_call in () if is_sound else zip(reads[place:], calls[place:], strict=True):
            if (later.read.source, later.read.share) == (one.read.source, one.read.share):
                pool.cancel(later_call)
        progress.update(tokens := tokens + made, (place + 1) / len(reads))
