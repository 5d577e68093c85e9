"""`apply` carries out what `compare` has decided. It is the only code that writes an output's plan.

It holds the folder's lease, and first checks that the plan is still the one that was compared and that no job which
the change would disturb is running. So a command that is refused has written nothing.
Some refusals come only when the input is read. `Attempt` then takes the new output back.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import msgspec

from tokprep.building import leases
from tokprep.building.after import keep_version
from tokprep.building.clearing import clear
from tokprep.building.compare import Change, Kind, compare
from tokprep.building.finish import has_side_files, write_side_files
from tokprep.building.replay import plan_rewinds, rewind
from tokprep.building.stored import Stored, read_if_intact
from tokprep.errors import TokprepError, log
from tokprep.jobspec.resolve import ResolvedJob
from tokprep.jobspec.settings import Spec
from tokprep.output.journal import load_journals
from tokprep.output.manifest import MANIFEST
from tokprep.output.plan import Plan
from tokprep.storage.lease import Busy, check_none_runs, evict
from tokprep.storage.store import PLAN, WORK, OutputStore


class PlanChanged(Exception):
    """Another process has changed the plan since it was compared, as when several parts start together."""


class Attempt:
    """One command's attempt at an output. If it begins the output and fails before making anything, nothing is left.

    Pass `note` to `open_output`. As a context manager, it calls `withdraw` on an error.
    """

    def __init__(self, store: OutputStore) -> None:
        self.store = store
        self._plan: Plan | None = None  # The plan with which this command has begun the output, if it has.
        self._own_folders = [folder for folder in (store.folder, *store.folder.parents) if not os.path.lexists(folder)]

    def note(self, change: Change) -> None:
        """Take note of the change that is about to be applied."""
        job = change.job
        # One part alone leaves the plan for the other parts, which may be about to start.
        if job and change.kind in (Kind.NEW, Kind.OVERWRITE) and job.spec.part is None:
            self._plan = job.plan
            if change.old_plan:  # The folder is an earlier output's, and not one that the user has prepared.
                self._own_folders = [self.store.folder]
        else:
            self._plan = None

    def withdraw(self) -> None:
        """Remove the output, if this command has begun it, it holds no work, and no other job has taken it up."""
        store = self.store
        with suppress(OSError, TokprepError):  # The user needs to see the first error, and not one from here.
            if not self._is_abandoned():
                return
            with leases.holding_folder(store):
                if not self._is_abandoned():
                    return
                check_none_runs(leases.of_all_work(store))
                clear(store)
                store.shut_others_out()
            store.delete_folder(WORK)  # Only now, as NFS cannot remove the folder of a file that is still open.
            for folder in self._own_folders:
                folder.rmdir()

    def _is_abandoned(self) -> bool:
        if self._plan is None:
            return False
        stored = Stored(self.store)
        is_ours = stored.plan and (stored.plan.identity, stored.plan.inputs) == (self._plan.identity, self._plan.inputs)
        return bool(is_ours) and not stored.has_made_something

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, Busy):
            self.withdraw()


def open_output(spec: Spec, store: OutputStore, check: Callable[[Change], None] = lambda change: None) -> Change:
    """Compare an output with a job, and apply the change. `check` may refuse the change before anything is written."""
    while True:
        change = compare(Stored(store), spec)
        check(change)
        try:
            apply(change)
        except PlanChanged:
            continue
        for warning in change.warnings:
            log.warning(warning)
        return change


def apply(change: Change) -> None:
    """Change the stored output so that what is left to do is an ordinary resume."""
    job = change.job
    if job is None or _has_nothing_to_write(change, job):
        return
    store = job.store
    disturbed = leases.disturbed_by_resuming(job) if change.kind is Kind.RESUME else leases.of_all_work(store)
    try:
        check_none_runs(disturbed)
    except Busy:
        _check_plan_is_unchanged(change, store)  # If it has changed, the running job may be just what this one wants.
        raise
    with leases.holding_folder(store):
        _check_plan_is_unchanged(change, store)
        if change.kind is not Kind.RESUME:
            evict(leases.of_all_work(store))
            store.refresh()
        if change.summary:
            log.info(f"{change.summary}.")
        if change.kind in (Kind.NEW, Kind.OVERWRITE):
            clear(store)
        elif change.kind is not Kind.RESUME:
            _reopen(change, job)
        if change.kind is not Kind.RESUME or job.plan != change.old_plan:
            store.write(PLAN, msgspec.json.encode(job.plan))
        write_side_files(job)


def _has_nothing_to_write(change: Change, job: ResolvedJob) -> bool:
    """Return whether the job only resumes, and the output's plan, config and tokenizer can stay as they are."""
    if change.kind is not Kind.RESUME:
        return False
    if job.store.size(MANIFEST) is not None:
        # The plan can differ only in the inputs' dates. Storing those just saves the next start some reading, so a
        # read-only output does without them.
        return job.plan == change.old_plan or not os.access(job.folder, os.W_OK)
    return job.plan == change.old_plan and has_side_files(job)


def _check_plan_is_unchanged(change: Change, store: OutputStore) -> None:
    store.refresh()
    if read_if_intact(Plan.read, store) != change.old_plan:
        raise PlanChanged


def _reopen(change: Change, job: ResolvedJob) -> None:
    """Make an output unfinished, and rewind the partitions on which its new limits have an effect.

    Until the new plan is written, the old command can still finish the output as it was.
    """
    assert change.old_plan
    rewinds = []
    if change.kind is Kind.CHANGE_LIMITS:
        journals = load_journals(job.store, change.old_plan.partitions)
        for journal in journals:
            journal.take_over_tasks()
        rewinds = plan_rewinds(job, change.old_plan, journals)
    keep_version(job, [shard for planned in rewinds for shard in planned.removed_shards])
    job.store.delete([MANIFEST])
    # The last partition goes first. After a crash, none then relies on dedup keys that an earlier one has given up.
    for planned in reversed(rewinds):
        rewind(job, planned)
