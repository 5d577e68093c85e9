"""Comparing a plan's inputs with what is there now. What was consumed may not change; what follows it may."""

import dataclasses
import os

from msgspec.structs import replace

from tokprep.building.chunks import shuffle_keys
from tokprep.building.gathering import Task, read_task
from tokprep.building.identity import Conflict
from tokprep.building.planning import add_file_partitions
from tokprep.building.setup import Setup
from tokprep.errors import TokprepError, few, log
from tokprep.ordering.ledger import all_digests, unit_digests
from tokprep.ordering.units import UnitId
from tokprep.output.journal import Journal
from tokprep.output.plan import Partition, Plan
from tokprep.sources import Input
from tokprep.sources.listing import local_input, vanished


def look_unchanged(plan: Plan, part: int) -> bool:
    """A quick look at one part's local files, without listing anything."""
    shares = [share for partition in plan.partitions if partition.part == part for share in partition.shares]
    files = (file for share in shares for file in plan.inputs[share.first[0] : share.stop[0] + bool(share.stop[1])])
    try:
        return all(file.is_remote or not file.stamp or local_input(file.path).stamp == file.stamp for file in files)
    except OSError:
        return False


def updated_plan(setup: Setup, *, finished: bool) -> Plan:
    """The plan for the inputs as they are now. A finished output does not mind that inputs are gone."""
    old = setup.plan
    plan = replace(old, inputs=list(old.inputs), sources=list(old.sources), partitions=list(old.partitions))
    changed: list[int] = []
    for number, source in enumerate(old.sources):
        if source.commit:
            continue
        try:
            now = {file.path: file for file in setup.sources[number].source.listing().inputs}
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
                if not (finished or _is_done_with(setup, place)):
                    raise vanished(then)
            elif (file.size, file.stamp) != (then.size, then.stamp):
                plan.inputs[place] = replace(then, size=file.size, stamp=file.stamp)
                changed.append(place)
        if now:
            _add_inputs(setup, plan, list(now.values()))
    if changed:
        _check_consumed(dataclasses.replace(setup, plan=plan), old, changed)
    return plan


def _is_done_with(setup: Setup, number: int) -> bool:
    return setup.job.per_file and Journal(setup.plan.partitions[number].work_folder(setup.folder)).finished


def _add_inputs(setup: Setup, plan: Plan, added: list[Input]) -> None:
    if not setup.job.per_file:
        names = few((file.path for file in added), 3)
        raise Conflict(
            f"The source has files that it did not have when {setup.folder} was begun: {names}", "Move them away"
        )
    plan.inputs += added
    plan.sources[0] = replace(plan.sources[0], stop=len(plan.inputs))
    add_file_partitions(setup.job, plan)


def _check_consumed(setup: Setup, old: Plan, changed: list[int]) -> None:
    """Read again, without encoding, what was consumed of the inputs whose size or date has changed."""
    names = few((old.inputs[number].path for number in changed), 3)
    log.info(f"Size or date has changed for {names}. Checking what was already read.")
    suspects = set(changed)
    for partition in old.partitions:
        if partition.input is not None and partition.input not in suspects:
            continue
        checkpoints = list(Journal(partition.work_folder(setup.folder)).checkpoints())
        for source in range(len(old.sources)) if checkpoints else ():
            expected = all_digests(checkpoint.ledgers[source] for checkpoint in checkpoints)
            ledger, units = checkpoints[-1].ledgers[source], setup.units(partition, source)
            front = units.place_of(ledger.front[:2]) if ledger.front else None
            consumed = units.ids(0, len(units) if ledger.ended else 0 if front is None else front + 1)
            for unit_id in sorted({*consumed, *expected}):
                if unit_id[0] in suspects:
                    stop = (
                        ledger.front[2] if ledger.front and ledger.front[:2] == unit_id and not ledger.ended else None
                    )
                    if _digest(setup, partition, source, unit_id, stop) != expected.get(unit_id, 0):
                        raise Conflict(
                            f"{old.inputs[unit_id[0]].path} has changed in a part that went into {setup.folder}",
                            "Restore it",
                        )


def _digest(setup: Setup, partition: Partition, source: int, unit_id: UnitId, stop: int | None) -> int:
    share, total = partition.shares[source], 0
    for found in read_task(setup, Task(source, share, [unit_id]), (0, 0)):
        table = found.table[share.keeps(shuffle_keys(found.table, setup.job.seed, 0))]
        table = table if stop is None else table[table["ordinal"] < stop]
        total += unit_digests(table)[0][1] if len(table) else 0
        if stop is not None and found.note.resume_at and found.note.resume_at[1] >= stop:
            break
    return total % 2**64
