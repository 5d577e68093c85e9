"""The course of a build on one machine: bring the plan up to date, run the parts that have work, and finish."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from tokprep.building import Result
from tokprep.building.apply import Attempt, open_output
from tokprep.building.collect import collect
from tokprep.building.compare import Change
from tokprep.building.finish import finish, is_complete, parts_left_to_others
from tokprep.building.part import announce, parts_with_work, run_part
from tokprep.building.reproduce import check_reproduced
from tokprep.jobspec.resolve import ResolvedJob
from tokprep.jobspec.settings import Spec
from tokprep.output.manifest import Manifest
from tokprep.settings import absolute
from tokprep.storage.store import OutputStore


def build(spec: Spec, store: OutputStore) -> Result:
    """Make an output, go on with it, or find that it is finished."""
    was_finished = True
    with Attempt(store) as attempt:
        for job in _jobs_with_work(spec, store, attempt.note):
            was_finished = False
            if parts := parts_with_work(job, spec.part):
                announce(job)
            for part in parts:
                run_part(job, part)
            if missing_parts := parts_left_to_others(job):
                return _unfinished(store, missing_parts)
            finish(job)
    return replace(_deliver(spec, store), was_finished=was_finished)


def conclude(spec: Spec, store: OutputStore) -> Result:
    """Do what is left of a build after other processes have run its parts.

    The last part to end writes the manifest. This covers the case that it was killed just then.
    """
    for job in _jobs_with_work(replace(spec, overwrite=False), store):
        if missing_parts := parts_left_to_others(job):
            return _unfinished(store, missing_parts)
        finish(job)
    return _deliver(spec, store)


def _jobs_with_work(
    spec: Spec, store: OutputStore, note: Callable[[Change], None] = lambda change: None
) -> Iterator[ResolvedJob]:
    """Yield the job, unless its output is complete. The caller runs it before it asks for the next.

    New inputs can be added only after the old ones are finished. So if some are waiting, a further job follows.
    `note` sees each change before it is applied.
    """
    while True:
        change = open_output(spec, store, note)
        if change.job is None or is_complete(store):
            return
        yield change.job
        if not change.has_waiting_inputs:
            return


def _deliver(spec: Spec, store: OutputStore) -> Result:
    """Carry out `collect_dir` and the check of `reproduce` on a finished output, and return its totals."""
    manifest = Manifest.read(store)
    assert manifest
    if spec.collect_dir:
        collect(store.folder, manifest, Path(absolute(spec.collect_dir)))
    if spec.reproduce:
        check_reproduced(manifest, spec.reproduce)
    return Result(folder=store.location, tokens=manifest.tokens, documents=manifest.documents)


def _unfinished(store: OutputStore, missing_parts: list[int]) -> Result:
    return Result(folder=store.location, tokens=None, documents=None, missing_parts=tuple(missing_parts))
