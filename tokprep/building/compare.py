"""`compare` finds out what has to change for a stored output to become the one that a job wants. It writes nothing.

    The output ...                                                   The change
    has no plan, or is an attempt that made nothing                  NEW
    is to be replaced                                                OVERWRITE
    has the job's settings and inputs                                RESUME
    has further or moved inputs, and may take them                   ADD_INPUTS
    has other limits, and may take the job's                         CHANGE_LIMITS
    differs in any other way                                         `Conflict` is raised

A conflict advises `grow=true` only after `compare` has tried that itself, so the advice cannot be refused.
"""

import copy
import dataclasses
import json
import re
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import replace

from tokprep.building import after
from tokprep.building.clearing import check_nothing_in_the_way
from tokprep.building.input_changes import InputChanges, compare_inputs, looks_unchanged
from tokprep.building.planning import plan_job, resolve_stored
from tokprep.building.replay import plan_rewinds
from tokprep.building.stored import Conflict, Stored, lost_files, read_if_intact
from tokprep.errors import TokprepError, few
from tokprep.jobspec.identity import Difference, config_of, differences, identity_in_format, updated_config
from tokprep.jobspec.partitions import NewInputs
from tokprep.jobspec.resolve import ResolvedJob
from tokprep.jobspec.settings import LIMITS, Spec
from tokprep.output.manifest import Manifest
from tokprep.output.plan import Plan
from tokprep.settings import flatten
from tokprep.storage.store import WORK

_SOURCE_PATH = "source.path"


class Kind(Enum):
    """The kinds of change. The table at the top says when each applies."""

    NEW = auto()
    OVERWRITE = auto()
    RESUME = auto()
    ADD_INPUTS = auto()
    CHANGE_LIMITS = auto()


@dataclass(frozen=True)
class Change:
    """What has to be done to a stored output for it to become the one that a job wants."""

    kind: Kind
    old_plan: Plan | None
    job: ResolvedJob | None  # With the new plan. None for a finished copy that has no plan, and needs nothing done.
    summary: str = ""  # What it does beyond resuming, such as "Adding 3 file(s) to out".
    warnings: list[str] = field(default_factory=list)
    has_waiting_inputs: bool = False  # Some new inputs can be added only when this job has finished.


class _NeedsGrow(Conflict):
    """A conflict that `grow=true` may resolve."""

    def __init__(self, difference: str, undo: str, with_grow: str) -> None:
        super().__init__(difference, undo)
        self.with_grow = with_grow  # The advice to give if `grow=true` does resolve it.


def compare(stored: Stored, spec: Spec) -> Change:
    """Return what has to change, or raise an error that says why the job cannot use this output."""
    if spec.overwrite:
        return _start_afresh(stored, spec, Kind.OVERWRITE)
    if stored.plan is None:
        manifest = Manifest.read(stored.store)
        return _keep_copy(stored, spec, manifest) if manifest else _start_afresh(stored, spec, Kind.NEW)
    try:
        return _go_on(stored, stored.plan, spec)
    except Conflict as conflict:
        if spec.part is None and not stored.has_made_something:
            return _start_afresh(stored, spec, Kind.NEW)
        raise _with_tested_advice(conflict, stored, stored.plan, spec) from None


def _start_afresh(stored: Stored, spec: Spec, kind: Kind) -> Change:
    """Plan the output from nothing. `kind` is NEW or OVERWRITE."""
    old_plan = read_if_intact(Plan.read, stored.store)
    job = plan_job(spec, stored.store)
    _check_inputs_are_elsewhere(job)
    check_nothing_in_the_way(stored.store)
    warnings = []
    if spec.grow and old_plan is None and not spec.output_dir:
        # There is nothing here to grow. The likely cause is a raised limit, which changes the default folder's name.
        warnings.append(
            "Other limits give another default folder, so this one is new. To grow one, name it in output_dir."
        )
    return Change(kind, old_plan, job, warnings=warnings)


def _keep_copy(stored: Stored, spec: Spec, manifest: Manifest) -> Change:
    """Accept a finished output that was copied without its hidden folder, if it is this job's and is whole."""
    if changed := differences(spec, manifest):
        raise _other_config(stored, spec, changed)
    if lost := lost_files(stored.store, manifest):
        raise TokprepError(
            f"{stored.store} has lost all or part of {few(lost, 3)}, and has no journal. "
            "Copy it again, or build it again with overwrite=true."
        )
    return Change(Kind.RESUME, None, None)


def _go_on(stored: Stored, old_plan: Plan, spec: Spec) -> Change:
    """Keep what the output has, and take over the job's new settings and inputs as far as that is allowed."""
    changed = differences(spec, old_plan)
    _check_settings(stored, spec, changed)
    job = resolve_stored(spec, stored.store, old_plan)
    _check_damage_rules(stored, old_plan, spec)
    if spec.part is None:
        after.check_unchanged(job)

    has_new_path = any(difference.key == _SOURCE_PATH for difference in changed)
    # There may be a thousand parts. So a single part does not list the sources, unless its own files look changed.
    if spec.part is not None and not changed and looks_unchanged(job, spec.part):
        inputs = InputChanges(old_plan.inputs)
    else:
        inputs = compare_inputs(job, stored, relist_fixed_sources=has_new_path)
    if has_new_path:
        inputs.check_all_are_named(stored)

    change = _take_inputs(stored, _with_plan(job, replace(old_plan, inputs=inputs.planned)), inputs)
    assert change.job
    has_new_generation = len(change.job.plan.generations) > len(old_plan.generations)
    if changed and not has_new_generation:  # A new generation has the new limits already.
        change = _take_limits(stored, change)
    assert change.job
    _check_needed_inputs(stored, change, inputs)

    plan = change.job.plan
    # An unfinished output takes the job's settings even if it only resumes, as `source.on_error` may have changed.
    if change.kind is not Kind.RESUME or not stored.is_finished:
        plan = replace(plan, identity=identity_in_format(spec, plan.compat), config=updated_config(plan.config, spec))
    return dataclasses.replace(change, job=_with_plan(job, plan))


def _check_settings(stored: Stored, spec: Spec, changed: list[Difference]) -> None:
    """Refuse the differences of identity that this output cannot take."""

    def relieves_a_shortage(difference: Difference) -> bool:
        """Return whether this is a lower `max_tokens` or a higher `max_epochs` for an unfinished output.

        The error for a mix that has run out advises these changes, so they do not need grow=true.
        """
        is_lower_limit = difference.key == "max_tokens" and not _is_growth(difference)
        is_more_epochs = _is_max_epochs(difference.key) and _is_growth(difference)
        return not stored.is_finished and (is_lower_limit or is_more_epochs)

    others = [difference for difference in changed if not relieves_a_shortage(difference)]
    if not all(map(_is_growth, others)):
        raise _other_config(stored, spec, changed)
    if others and not spec.grow:
        is_path_only = [difference.key for difference in changed] == [_SOURCE_PATH]
        advice = "Take it with grow=true, which adds no file twice" if is_path_only else "Add to it with grow=true"
        raise _NeedsGrow(_other_config(stored, spec, changed).difference, "Undo that", advice)


def _is_growth(difference: Difference) -> bool:
    """Return whether `grow=true` takes a difference: a higher limit, or another path."""
    key, then, now = difference
    if key not in LIMITS and not _is_max_epochs(key):
        return key == _SOURCE_PATH
    if then is None:
        return False
    if now is None:
        return key != "val_tokens"  # Validation without a size of its own is not a larger one.
    return bool(now > then)


def _is_max_epochs(key: str) -> bool:
    return re.fullmatch(r"source\.sources\..*\.max_epochs", key) is not None


def _other_config(stored: Stored, spec: Spec, changed: list[Difference]) -> Conflict:
    """Return the error that lists the settings in which a job differs from the stored output."""

    def shown(value: object) -> str:
        return json.dumps(value, ensure_ascii=False).strip('"')

    listed = few((f"{key} was {shown(then)} and is now {shown(now)}" for key, then, now in changed), 4)
    difference = f"{stored.store} was made with another config: {listed}"
    if spec.grow:
        difference += f". grow=true takes only higher limits and new files, and needs the output's {WORK} folder"
    return Conflict(difference)


def _check_damage_rules(stored: Stored, plan: Plan, spec: Spec) -> None:
    """Refuse a change of `on_error` or `max_document_bytes` that could affect a record which was already read."""
    before = flatten(plan.config)
    for key, now in flatten(config_of(spec)).items():
        then = before.get(key, now)
        if now == then or not key.endswith((".max_document_bytes", ".on_error")):
            continue
        consumed = [
            source for journal in stored.journals if journal.checkpoint for source in journal.checkpoint.consumed
        ]
        has_skipped = any(source.damaged for source in consumed)
        has_replaced = any("replaced" in source.notes for source in consumed)
        if key.endswith(".on_error"):
            differs = (now == "replace" and has_skipped) or (then == "replace" and has_replaced)
        else:
            differs = now < then or has_skipped
        if differs:
            raise Conflict(f"{stored.store} was begun with {key}={then}, which decides what is skipped")


def _take_inputs(stored: Stored, job: ResolvedJob, inputs: InputChanges) -> Change:
    """Add the new inputs to the job's plan, or leave them waiting, or refuse them."""
    name = stored.store.name
    new_inputs = job.partitioning.new_inputs
    _check_may_take_inputs(stored, job.spec, new_inputs, inputs)
    change = Change(Kind.RESUME, stored.plan, job, warnings=inputs.warnings)
    if inputs.moved:
        summary = f"Recording the new paths of {len(inputs.moved):,} file(s) that {name} has"
        change = dataclasses.replace(change, kind=Kind.ADD_INPUTS, summary=summary)
    if not inputs.added:
        return change

    ends = []  # The last checkpoint of each partition.
    if new_inputs is NewInputs.WHEN_GROWN:
        if not all(journal.finished for journal in stored.journals):
            return dataclasses.replace(change, has_waiting_inputs=job.spec.part is None)
        ends = [journal.checkpoint for journal in stored.journals if journal.checkpoint]
    if (plan := job.partitioning.with_inputs(job.plan, inputs.added, ends)) is None:
        if differences(job.spec, job.plan):  # The new limits may make room, once the old inputs are read to their end.
            return dataclasses.replace(change, has_waiting_inputs=job.spec.part is None)
        paths = few((file.path for file in inputs.added), 3)
        warning = f"{name} is at its limit, so it does not take {paths}. Raise the limit too."
        return dataclasses.replace(change, warnings=[*change.warnings, warning])
    summary = f"Adding {len(inputs.added):,} file(s) to {name}"
    warnings = [*change.warnings, *inputs.namesake_warnings()]
    return Change(Kind.ADD_INPUTS, stored.plan, _with_plan(job, plan), summary, warnings)


def _check_may_take_inputs(stored: Stored, spec: Spec, new_inputs: NewInputs, inputs: InputChanges) -> None:
    """Refuse added or moved files if this kind of output cannot take them, or needs grow=true for that."""
    if new_inputs is NewInputs.ANY_TIME:
        return
    if inputs.added:
        paths = few((file.path for file in inputs.added), 3)
        difference = f"The source has files that it did not have when {stored.store} was begun: {paths}"
        if new_inputs is NewInputs.NEVER:
            raise Conflict(
                f"{difference}. grow=true cannot add files to a mix, or to an output of one file",
                f"Move them away, build the rest elsewhere with after={stored.store}",
            )
        if not spec.grow:
            raise _NeedsGrow(difference, "Move them away", "Add them with grow=true")
    if inputs.moved and not spec.grow:
        difference = f"Files that {stored.store} was begun with have moved: {few(inputs.moved, 3)}"
        raise _NeedsGrow(difference, "Move them back", "Record their new paths with grow=true")


def _take_limits(stored: Stored, change: Change) -> Change:
    """Give the partitions the job's limits. Without grow=true, no token that is written may lie beyond them."""
    assert change.job
    job = _with_plan(change.job, change.job.partitioning.with_limits(change.job.plan))
    for partition, journal in zip(job.plan.partitions, stored.journals, strict=False):
        training = journal.checkpoint and journal.checkpoint.budgets.get("train")
        is_over_limit = training and partition.max_tokens is not None and sum(training.taken) > partition.max_tokens
        if is_over_limit and not job.spec.grow:
            difference = f"{stored.store} has already written more than max_tokens={job.spec.max_tokens} allows"
            raise _NeedsGrow(difference, "Raise that limit", "Remove the surplus with grow=true")
    return dataclasses.replace(change, kind=Kind.CHANGE_LIMITS, job=job)


def _check_needed_inputs(stored: Stored, change: Change, inputs: InputChanges) -> None:
    """Refuse the change if a partition has work left whose inputs are gone. A finished one does not need them."""
    assert change.job and stored.plan
    if inputs.are_all_there or (change.kind is Kind.RESUME and stored.is_finished):
        return
    job = change.job
    with_work = [
        partition for partition, journal in zip(job.partitions, stored.journals, strict=False) if not journal.finished
    ]
    if change.kind is Kind.CHANGE_LIMITS:
        with_work += [rewind.partition for rewind in plan_rewinds(job, stored.plan, stored.journals)]
    if with_work:
        inputs.require({number for partition in with_work for number in partition.input_numbers})


def _check_inputs_are_elsewhere(job: ResolvedJob) -> None:
    """Refuse an input in the output folder, unless it is named in full and nothing is overwritten.

    A folder or a glob would not find its files again, as the search for inputs skips outputs.
    """
    if not job.store.exists():
        return
    source_settings = json.dumps(job.plan.config["source"])
    for file in job.plan.inputs:
        is_named_in_full = json.dumps(file.path) in source_settings
        is_safe = is_named_in_full and not job.spec.overwrite
        if job.store.contains(file.path) and not is_safe:
            raise TokprepError(f"The input {file.path} is inside the output folder. Choose another output_dir.")


def _with_tested_advice(conflict: Conflict, stored: Stored, plan: Plan, spec: Spec) -> Conflict:
    """Advise `grow=true` if the same command would get through with it."""
    if not isinstance(conflict, _NeedsGrow):
        return conflict
    growing = copy.copy(spec)
    growing.grow = True
    try:
        change = _go_on(stored, plan, growing)
    except TokprepError as error:
        cause = error.difference if isinstance(error, Conflict) else str(error).partition(". ")[0]
        return Conflict(f"{conflict.difference}. It cannot grow either: {cause}", conflict.undo)
    advice = conflict.with_grow
    if change.kind is Kind.RESUME and stored.is_finished:
        advice += " and a higher limit"
    undo_in_lower_case = conflict.undo[0].lower() + conflict.undo[1:]
    return Conflict(conflict.difference, f"{advice}. Otherwise, {undo_in_lower_case}")


def _with_plan(job: ResolvedJob, plan: Plan) -> ResolvedJob:
    return job if plan == job.plan else dataclasses.replace(job, plan=plan)
