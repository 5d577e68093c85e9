"""Comparing a plan's inputs with what is there now. What was consumed may not change; what follows it may."""

import dataclasses
import os
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from tokprep import units
from tokprep.errors import TokprepError, few, log
from tokprep.inputs import Input, Listing
from tokprep.output.checkpoint import Consumed
from tokprep.output.journal import JOURNAL, Journal, ends_finished
from tokprep.output.plan import Partition, Plan
from tokprep.pipeline.reads import BEGINNING, Read
from tokprep.pipeline.workers.read import CHUNK_BYTES, read_texts
from tokprep.sources import Mix
from tokprep.spec.identity import Conflict
from tokprep.spec.resolved import ResolvedJob
from tokprep.storage.choosing import NoSuchSplit
from tokprep.storage.found import vanished
from tokprep.storage.local import local_input
from tokprep.transforms.builtin import ShuffleKey
from tokprep.units import UnitId


def look_unchanged(plan: Plan, part: int) -> bool:
    """A quick look at one part's local files, without listing anything."""
    shares = [share for partition in plan.partitions if partition.part == part for share in partition.shares]
    files = (file for share in shares for file in share.files(plan.inputs))
    try:
        return all(file.is_remote or not file.stamp or local_input(file.path).stamp == file.stamp for file in files)
    except OSError:
        return False


def updated_plan(job: ResolvedJob, *, finished: bool) -> Plan:
    """The plan for the inputs as they are now. A finished output does not mind that inputs are gone."""
    old = job.plan
    plan = replace(old, inputs=list(old.inputs), sources=list(old.sources), partitions=list(old.partitions))
    changed: list[int] = []
    for number, source in enumerate(old.sources):
        if source.commit:
            continue
        try:
            now = files_now(job, number)
        except (TokprepError, OSError):
            if finished:
                continue
            gone = [file for file in old.inputs if not file.is_remote and not os.path.exists(file.path)]
            if gone:
                raise vanished(gone[0]) from None
            raise
        for place in range(source.first, source.stop):
            then = old.inputs[place]
            if (file := now.pop(then.path, None)) is None:
                if not (finished or _is_done_with(job, place)):
                    raise vanished(then)
            elif (file.size, file.stamp) != (then.size, then.stamp):
                plan.inputs[place] = replace(then, size=file.size, stamp=file.stamp)
                changed.append(place)
        if now:
            _add_inputs(job, plan, list(now.values()))
    if changed:
        _check_consumed(dataclasses.replace(job, plan=plan), old, changed)
    return plan


def files_now(job: ResolvedJob, source: int) -> dict[str, Input]:
    """A folder keeps the choice of files with which it was begun, though a later release may choose otherwise."""
    planned = job.plan.sources[source]
    old = job.plan.inputs[planned.first : planned.stop]
    try:
        listing = job.sources[source].stage.listing()
    except NoSuchSplit:
        if job.plan.format_version > 1:
            raise
        listing = Listing(inputs=[], passed_over=[file.path for file in old])
    then_passed_over, now_left_out = set(planned.passed_over), {*listing.other_splits, *listing.passed_over}
    if held_out := sorted({file.path for file in old}.intersection(listing.other_splits)):
        log.warning(f"{job.folder} holds other splits too: {few(held_out, 3)}. To leave them out, set overwrite=true.")
    kept = [file if file.is_remote else local_input(file.path) for file in old if file.path in now_left_out]
    return {file.path: file for file in [*kept, *listing.inputs] if file.path not in then_passed_over}


def _is_done_with(job: ResolvedJob, number: int) -> bool:
    plan = job.plan
    if plan.generations and number < plan.generations[-1].first_input:
        readers = [partition for partition in plan.partitions if partition.generation < len(plan.generations)]
    else:
        readers = plan.partitions[number : number + 1] if job.partitioning.keeps_files_apart else []
    return bool(readers) and all(ends_finished(one.work_folder(job.folder) / JOURNAL) for one in readers)


def takes_generations(job: ResolvedJob) -> bool:
    return not (job.partitioning.keeps_files_apart or isinstance(job.spec.source, Mix) or job.layout.stems)


def _add_inputs(job: ResolvedJob, plan: Plan, added: list[Input]) -> None:
    if not job.partitioning.keeps_files_apart:
        if job.spec.grow and takes_generations(job):
            return  # they wait until the others are read
        names = few((file.path for file in added), 3)
        difference = f"The source has files that it did not have when {job.folder} was begun: {names}"
        if takes_generations(job):
            raise Conflict(difference, "Add them with grow=true, move them away")
        raise Conflict(
            f"{difference}. grow=true cannot add files to a mix, or to an output of one file",
            f"Move them away, build the rest elsewhere with after={job.folder}",
        )
    plan.inputs += added
    plan.sources[0] = replace(plan.sources[0], stop=len(plan.inputs))
    plan.partitions = job.partitioning.partitions(plan)


def _check_consumed(job: ResolvedJob, old: Plan, changed: list[int]) -> None:
    """Read again, without encoding, what was consumed of the inputs whose size or date has changed."""
    names = few((old.inputs[number].path for number in changed), 3)
    log.info(f"Size or date has changed for {names}. Checking what was already read.")
    suspects = set(changed)
    for partition in old.partitions:
        if partition.input is not None and partition.input not in suspects:
            continue
        history = [one.consumed for one in Journal(partition.work_folder(job.folder)).checkpoints()]
        for source, consumed in enumerate(zip(*history, strict=True)):
            for unit_id, stop, digest in _consumed_units(job.units(partition, source), consumed):
                if unit_id[0] in suspects and _digest(job, partition, source, unit_id, stop) != digest:
                    path = old.inputs[unit_id[0]].path
                    raise Conflict(f"{path} has changed in a part that went into {job.folder}", "Restore it")


def _consumed_units(now: units.Units, history: Sequence[Consumed]) -> Iterator[tuple[UnitId, int | None, int]]:
    """Each unit that was consumed, or would have been; the ordinal up to which it was; and its digest."""
    digests = {(number, piece): digest for consumed in history for number, piece, digest in consumed.digests}
    front, ended = history[-1].front, history[-1].ended
    place = now.place_of(front[:2]) if front else None
    passed = len(now) if ended else 0 if place is None else place + 1
    ahead = () if place is None else now.ids(passed, len(now))  # a global shuffle that resumed may have read them once
    for unit_id in sorted({*now.ids(0, passed), *digests}.difference(ahead)):
        yield unit_id, front[2] if front and front[:2] == unit_id and not ended else None, digests.get(unit_id, 0)


def _digest(job: ResolvedJob, partition: Partition, source: int, unit_id: UnitId, stop: int | None) -> int:
    read, total = Read(source, 0, partition.shares[source], [unit_id]), 0
    for found in read_texts(job.sources[source], job.plan.inputs, read, BEGINNING, CHUNK_BYTES):
        table = found.table[ShuffleKey(job.spec.seed).in_range(found.table, *(read.share.key_range or (0, 1)))]
        table = table if stop is None else table[table["ordinal"] < stop]
        total += units.digests(table)[0][1] if len(table) else 0
        if stop is not None and found.info.end[1] >= stop:
            break
    return total % 2**64
