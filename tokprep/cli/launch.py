"""Running the tasks of a sweep's jobs under Hydra's launcher, and finding out how each ended."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import msgspec

from tokprep.cli import slurm
from tokprep.cli.task import Outcome, read_outcome
from tokprep.errors import TokprepError, first_line, log
from tokprep.job import Job, location_of
from tokprep.storage.store import WORK

_SUBMITTED = f"{WORK}/submitted.json"
_GO_ON = "run the same command to go on"


@dataclass(eq=False)
class Task:
    """One call of `run_task`."""

    overrides: list[str] = field(default_factory=list)  # on top of its job's
    name: str = ""
    part: int | None = None  # None if it concerns all
    number: int = 0  # of its folder of logs
    trouble: str = f"it was killed or cancelled; {_GO_ON}"  # should it leave no outcome


@dataclass
class SweepJob:
    overrides: list[str]
    name: str
    action: str = "build"
    job: Job | None = None
    phases: list[list[Task]] = field(default_factory=list)  # each starts when all of the one before has succeeded
    outcome: Outcome = field(default_factory=Outcome)


def launch(launcher: Any, jobs: Sequence[SweepJob], logs: Path) -> None:
    """Gives each job the outcome of its first task that failed, or else of its last."""
    (_on_slurm if slurm.is_slurm(launcher) else _phase_by_phase)(launcher, [job for job in jobs if job.phases], logs)


def queued_parts(launcher: Any, folder: Path) -> set[int | None]:
    """The parts for which an earlier command's tasks are still in SLURM's queue."""
    submitted = _submitted(folder) if slurm.is_slurm(launcher) else {}
    return {submitted[job_id] for job_id in submitted.keys() & slurm.states().keys()} if submitted else set()


def _phase_by_phase(launcher: Any, jobs: list[SweepJob], logs: Path) -> None:
    launched = 0
    for phases in zip_longest(*(job.phases for job in jobs), fillvalue=[]):
        tasks = [
            (job, task) for job, phase in zip(jobs, phases, strict=True) if not job.outcome.error for task in phase
        ]
        for number, (_, task) in enumerate(tasks, launched):
            task.number = number
        try:
            if tasks:
                launcher.launch([job.overrides + task.overrides for job, task in tasks], initial_job_idx=launched)
        except Exception as error:
            for _, task in tasks:
                task.trouble = f"the launcher stopped ({first_line(error)}); {_GO_ON}"
        launched += len(tasks)
        _take_outcomes(tasks, logs)


def _on_slurm(launcher: Any, jobs: list[SweepJob], logs: Path) -> None:
    if not (tasks := [(job, task) for job in jobs for phase in job.phases for task in phase]):
        return
    for number, (_, task) in enumerate(tasks):
        task.number = number
    log.info(f"Submitting {len(tasks)} task(s) to SLURM; their logs go to {logs / '.submitit'}.")
    submitter, submitted = slurm.Submitter(launcher, logs), dict[int, Any]()
    # Jobs of one phase share an array. Each of the others has a chain of its own, so that it fails alone.
    chains = [[[task for job in jobs if len(job.phases) == 1 for task in job.phases[0]]]]
    try:
        for chain in chains + [job.phases for job in jobs if len(job.phases) > 1]:
            after: list[str] = []
            for phase in chain:
                numbered = [(task.number, tasks[task.number][0].overrides + task.overrides) for task in phase]
                for array in submitter.submit(numbered, after):
                    submitted |= array
                    _remember([(*tasks[number], job.job_id) for number, job in array.items()])
                after = [submitted[task.number].job_id for task in phase]
    except TokprepError as error:
        if not submitted:
            raise
        for _, task in tasks:
            task.trouble = str(error)
    log.info("They go on if this command is stopped. Run it again later to see how they ended.")
    ends = slurm.wait_for([job.job_id for job in submitted.values()])
    for number, job in submitted.items():
        state = f" as {ends[job.job_id]}" if job.job_id in ends else ""
        tasks[number][1].trouble = f"SLURM job {job.job_id} ended{state} (see {job.paths.stderr}); {_GO_ON}"
    _take_outcomes(tasks, logs)


def _take_outcomes(tasks: list[tuple[SweepJob, Task]], logs: Path) -> None:
    for job, task in tasks:
        if not job.outcome.error:
            job.outcome = read_outcome(logs, task.number) or Outcome(error=task.trouble)
            if job.outcome.error and task.name:
                job.outcome.error = f"{task.name}: {job.outcome.error}"


def _submitted(folder: Path) -> dict[str, int | None]:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((folder / _SUBMITTED).read_bytes(), type=dict[str, int | None])
    return {}


def _remember(tasks: list[tuple[SweepJob, Task, str]]) -> None:
    """A task that waits in the queue holds no lock, so its SLURM id is kept with its output."""
    by_folder: dict[Path, dict[str, int | None]] = {}
    for job, task, job_id in tasks:
        if job.job and isinstance(location_of(job.job), Path):  # in a bucket, only leases tell of other tasks
            by_folder.setdefault(job.job.folder, {})[job_id] = task.part
    for folder, added in by_folder.items():
        (folder / _SUBMITTED).write_bytes(msgspec.json.encode(_submitted(folder) | added))
