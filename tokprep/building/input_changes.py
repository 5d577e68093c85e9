"""Compares a plan's inputs with the files that are there now.

What a job has consumed may not change, and what follows it may. The journal has a digest of each unit that was
consumed. So a file whose size, date or path has changed is read again, without encoding, and compared by its content.
"""

import dataclasses
import os
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from tokprep.building.stored import Conflict, Stored
from tokprep.errors import TokprepError, few, log
from tokprep.inputs import Input, Listing, UnitId, unit_digests
from tokprep.jobspec.partitions import PartitionPlan
from tokprep.jobspec.resolve import ResolvedJob
from tokprep.output.checkpoint import Consumed
from tokprep.pipeline.reads import BEGINNING, Read
from tokprep.pipeline.workers.read import read_texts
from tokprep.sources import Files
from tokprep.storage.file_choice import NoSuchSplit
from tokprep.storage.file_names import split_name
from tokprep.storage.input_files import local_input, vanished
from tokprep.transforms.id_transforms import ShuffleKey

_MOST_CANDIDATES = 4  # How many new files of the same size are read in search of one that is gone.


@dataclass
class InputChanges:
    """How the files that are there now differ from a plan's inputs."""

    planned: list[Input]  # The plan's inputs, with the sizes, dates and paths that they have now.
    added: list[Input] = field(default_factory=list)
    moved: list[str] = field(default_factory=list)  # The old paths of those that were recognised under a new one.
    gone: list[int] = field(default_factory=list)  # The numbers of those that the source no longer lists.
    listing_error: Exception | None = None  # It is raised only if inputs are needed, which a finished output's are not.
    warnings: list[str] = field(default_factory=list)

    @property
    def are_all_there(self) -> bool:
        return not self.gone and self.listing_error is None

    def require(self, numbers: Collection[int]) -> None:
        """Raise an error unless the inputs with these numbers can be read."""
        if needed := [number for number in self.gone if number in numbers]:
            raise vanished(self.planned[needed[0]])
        if self.listing_error:
            raise self.listing_error

    def check_all_are_named(self, stored: Stored) -> None:
        """Refuse a new `source.path` that cannot be listed, or that leaves out an old input which still exists."""
        if self.listing_error:
            raise self.listing_error
        for file in (self.planned[number] for number in self.gone):
            if file.is_remote or os.path.exists(file.path):
                raise Conflict(f"source.path no longer names {file.path}, which {stored.store} has read", "Name it too")

    def namesake_warnings(self) -> list[str]:
        """Warn of new files that are named like inputs which are gone. They may be the same text, packed otherwise."""
        gone_stems = {_stem(self.planned[number]) for number in self.gone}
        if not (namesakes := [file.path for file in self.added if _stem(file) in gone_stems]):
            return []
        return [
            f"These new files are named like inputs that are gone, but are no exact copies: {few(namesakes, 3)}. "
            "If they hold the same text, it is now in the output twice. In that case, start again with overwrite=true."
        ]


class _ConsumedUnit(NamedTuple):
    """A unit that a partition has consumed, wholly or in part. A unit without records counts once it was passed."""

    partition: PartitionPlan
    source: int
    id: UnitId
    stop: int | None  # The ordinal of the first entry that was not consumed, or None if all were.
    digest: int


def looks_unchanged(job: ResolvedJob, part: int | None) -> bool:
    """Return whether the local files of one part, or of all, have their old sizes and dates. This lists nothing."""
    numbers = {number for partition in job.partitions_in(part) for number in partition.input_numbers}
    files = (job.plan.inputs[number] for number in numbers)
    try:
        return all(file.is_remote or not file.stamp or local_input(file.path).stamp == file.stamp for file in files)
    except OSError:
        return False


def compare_inputs(job: ResolvedJob, stored: Stored, *, relist_fixed_sources: bool = False) -> InputChanges:
    """List the job's sources again. Raise `Conflict` if something that was consumed has changed.

    A source at a fixed commit cannot change, so it is skipped unless `relist_fixed_sources` is set.
    """
    changes = InputChanges(list(job.plan.inputs))
    touched: list[int] = []  # The numbers of the inputs whose size or date has changed.
    for source_number, source in enumerate(job.plan.sources):
        if source.commit and not relist_fixed_sources:
            continue
        numbers = range(source.first, source.stop)
        try:
            listed = _list_again(job, source_number, changes.warnings)
        except (TokprepError, OSError) as error:
            changes.listing_error = error
            changes.gone += [number for number in numbers if not _may_exist(changes.planned[number])]
            continue
        gone = []
        for number in numbers:
            then = changes.planned[number]
            if (now := listed.pop(then.path, None)) is None:
                gone.append(number)
            elif (now.size, now.stamp) != (then.size, then.stamp):
                changes.planned[number] = replace(then, size=now.size, stamp=now.stamp)
                touched.append(number)
        # By now, `listed` has only the files that the plan lacks.
        moved = _find_moved(job, stored, gone, list(listed.values())) if gone and listed else {}
        for number, file in moved.items():
            changes.moved.append(changes.planned[number].path)
            changes.planned[number] = file
            del listed[file.path]
        changes.gone += [number for number in gone if number not in moved]
        changes.added += listed.values()
    if touched:
        _check_consumed(job, stored, changes.planned, touched)
    return changes


def _list_again(job: ResolvedJob, source: int, warnings: list[str]) -> dict[str, Input]:
    """Return a source's files by path, and append any warning to `warnings`.

    Releases may differ in which files they take for data. An output keeps the choice with which it was begun.
    """
    planned = job.plan.sources[source]
    old_files = {file.path: file for file in job.plan.inputs[planned.first : planned.stop]}
    try:
        listing = job.sources[source].stage.listing()
    except NoSuchSplit:
        if job.plan.compat.knows_local_splits:
            raise
        listing = Listing(inputs=[], passed_over=list(old_files))
    if other_splits := sorted(old_files.keys() & listing.other_splits):
        warnings.append(
            f"{job.store} holds other splits too: {few(other_splits, 3)}. To leave them out, set overwrite=true."
        )

    left_out_now = {*listing.other_splits, *listing.passed_over}
    left_out_then = set(planned.passed_over) - old_files.keys()
    still_read = [
        file if file.is_remote else local_input(path) for path, file in old_files.items() if path in left_out_now
    ]
    return {file.path: file for file in [*still_read, *listing.inputs] if file.path not in left_out_then}


def _may_exist(file: Input) -> bool:
    return file.is_remote or os.path.exists(file.path)


def _stem(file: Input) -> str:
    return split_name(posixpath.basename(file.path)).stem


def _find_moved(job: ResolvedJob, stored: Stored, gone: list[int], new_files: list[Input]) -> dict[int, Input]:
    """Recognise inputs that are gone among the new files. Return each by its number, with its new path."""
    by_size = defaultdict[int, dict[str, Input]](dict)
    by_size_and_name = defaultdict[tuple[int, str], list[Input]](list)
    for file in new_files:
        by_size[file.size][file.path] = file
        by_size_and_name[file.size, _stem(file)].append(file)
    maybe_moved = [number for number in gone if job.plan.inputs[number].size in by_size]
    consumed = _consumed_units(job, stored, job.plan.inputs, maybe_moved)
    if maybe_moved:
        log.info(f"Checking whether {len(maybe_moved):,} input(s) of {job.store.name} have only moved.")

    inputs = list(job.plan.inputs)
    moved = {}
    for number in maybe_moved:
        then = job.plan.inputs[number]
        unmatched = by_size[then.size]
        candidates = [file for file in by_size_and_name[then.size, _stem(then)] if file.path in unmatched]
        if consumed[number]:  # Otherwise there is no content to compare, so the name has to match too.
            candidates += islice(unmatched.values(), _MOST_CANDIDATES)
        for candidate in list(dict.fromkeys(candidates))[:_MOST_CANDIDATES]:
            inputs[number] = _at_new_path(job, then, candidate)
            if all(_digest_now(job, inputs, unit) == unit.digest for unit in consumed[number]):
                moved[number] = inputs[number]
                del unmatched[candidate.path]
                break
    return moved


def _at_new_path(job: ResolvedJob, then: Input, now: Input) -> Input:
    """Return a planned input at another path. It keeps its name and its cuts, on which shards and orders depend."""
    is_text_file = any(isinstance(source.stage, Files) for source in job.sources)
    moved = replace(then, path=now.path, stamp=now.stamp, detail=then.detail if is_text_file else now.detail)
    return moved.cut_like(then.copy_of or then.path)


def _check_consumed(job: ResolvedJob, stored: Stored, inputs: list[Input], touched: list[int]) -> None:
    """Raise `Conflict` if an input whose size or date has changed differs in a part that was consumed."""
    paths = few((inputs[number].path for number in touched), 3)
    log.info(f"Size or date has changed for {paths}. Checking what was already read.")
    for number, consumed in _consumed_units(job, stored, inputs, touched).items():
        if any(_digest_now(job, inputs, unit) != unit.digest for unit in consumed):
            raise Conflict(f"{inputs[number].path} has changed in a part that went into {job.store}", "Restore it")


def _consumed_units(
    job: ResolvedJob, stored: Stored, inputs: list[Input], numbers: list[int]
) -> dict[int, list[_ConsumedUnit]]:
    """Return, for each of some inputs, the units that any partition has consumed. `inputs` have their present sizes."""
    consumed: dict[int, list[_ConsumedUnit]] = {number: [] for number in numbers}
    for partition, journal in zip(job.partitions, stored.journals, strict=True):
        if consumed.keys().isdisjoint(partition.input_numbers):
            continue
        partition = dataclasses.replace(partition, inputs=inputs)
        histories = zip(*(checkpoint.consumed for checkpoint in journal.checkpoints()), strict=True)
        for source, history in zip(partition.sources, histories, strict=False):  # It may have no checkpoint.
            for unit in _units_in_history(partition, source, history):
                input_number, _ = unit.id
                if input_number in consumed:
                    consumed[input_number].append(unit)
    return consumed


def _units_in_history(partition: PartitionPlan, source: int, history: Sequence[Consumed]) -> Iterator[_ConsumedUnit]:
    """Yield the units that a partition has consumed of a source, from that source's state in each checkpoint."""
    digests = {(number, piece): digest for state in history for number, piece, digest in state.digests}
    last = history[-1]
    all_units = partition.units(source)
    front_index = all_units.index_of(last.front.unit_id) if last.front else None
    units_reached = 0 if front_index is None else front_index + 1
    if last.ended:
        units_reached = len(all_units)
    unit_ids = {*all_units.ids(0, units_reached), *digests}
    if front_index is not None:
        # A global shuffle that has resumed may have digests of later units. It reads those again, so they may change.
        unit_ids -= set(all_units.ids(units_reached, len(all_units)))
    for unit_id in sorted(unit_ids):
        stop = None
        if last.front and last.front.unit_id == unit_id and not last.ended:  # The reader is within this unit.
            stop = last.front.ordinal
        yield _ConsumedUnit(partition, source, unit_id, stop, digests.get(unit_id, 0))


def _digest_now(job: ResolvedJob, inputs: list[Input], unit: _ConsumedUnit) -> int:
    """Read the consumed part of a unit again, and return its digest."""
    share = unit.partition.sources[unit.source].share
    read = Read(source=unit.source, epoch=0, share=share, units=[unit.id])
    total = 0
    for chunk in read_texts(job.sources[unit.source], inputs, read, BEGINNING, job.store.sizes):
        table = chunk.table
        if share.key_range:
            table = table[ShuffleKey(job.spec.seed).in_range(table, *share.key_range)]
        if unit.stop is not None:
            table = table[table["ordinal"] < unit.stop]
        if len(table):
            ((_, digest),) = unit_digests(table)
            total += digest
        if unit.stop is not None and chunk.info.end.ordinal >= unit.stop:
            break
    return total % 2**64
