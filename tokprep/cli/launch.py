"""Runs a sweep's builds as tasks under Hydra's launcher, and waits for them.

SLURM gets all phases at once, chained by dependencies, so its tasks need this command no more. Any other launcher gets
one phase at a time. Either way, a `Watch` shows the tasks, along with those that an earlier command has launched.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

from tokprep.building.apply import Attempt
from tokprep.building.launches import Launched, OwnLaunch, claim
from tokprep.building.schedule import PART_PHASE, TaskId, phases_of
from tokprep.building.task_status import Outcome, Task, new_task_folders, read_outcome, write_outcome
from tokprep.cli import slurm
from tokprep.cli.slurm import Call
from tokprep.cli.task import LOG_NAME, WatchedTask
from tokprep.cli.waiting import Watch, killed
from tokprep.config.composed import PHASE_KEY
from tokprep.errors import TokprepError, first_line, log
from tokprep.job import Job, store_of
from tokprep.jobspec.resolve import ResolvedJob
from tokprep.storage.store import PLAN

_PRIVATE_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm", "/run")  # Each machine usually has its own.


@dataclass
class Build:
    """The tasks that one job of a sweep waits for."""

    phases: list[list[Call]] = field(default_factory=list)  # Each starts when all of the one before has succeeded.
    joined: Launched = field(default_factory=dict)  # An earlier command has launched these.
    launched: list[Task] = field(default_factory=list)  # This command has launched these.
    failure: Outcome | None = None

    @property
    def has_tasks(self) -> bool:
        return bool(self.phases or self.joined)


class TaskRunner:
    """Prepares builds one by one, and then runs all of their tasks."""

    def __init__(self, launcher: Any, launch: OwnLaunch, logs: Path) -> None:
        self._launcher = launcher
        self._launch = launch
        self._logs = logs.absolute()
        self._folders = new_task_folders(self._logs)
        self._is_slurm = slurm.is_slurm(launcher)

    def prepare(self, job: Job, overrides: list[str], attempt: Attempt) -> Build:
        """List a job's source and resolve its tokenizer, once for all of its tasks, and decide on those tasks."""
        store = store_of(job)
        with store.working():
            resolved, parts, joined = claim(job, store, self._launch, attempt)
            if resolved is None or not parts:
                return Build(joined=joined)
            phases = phases_of(resolved, parts)
        shared_paths = _shared_paths(resolved) if self._is_slurm else {}
        _warn_of_private_folders(shared_paths)
        calls = [[self._call(resolved, task, overrides, shared_paths) for task in phase] for phase in phases]
        return Build(calls, joined)

    def run(self, builds: Sequence[Build]) -> None:
        """Launch the builds' tasks and wait for them. Each build gets the outcome of its first failed task."""
        if not any(build.has_tasks for build in builds):
            return
        self._set_launcher_up()
        if self._is_slurm:
            self._submit(builds)
        else:
            for build in builds:
                self._record(build, [call.task for phase in build.phases for call in phase])
        self._launch.end_preparing()

        tasks = [build.joined | dict.fromkeys(build.launched, self._launch) for build in builds]
        with Watch(tasks, self._launch, self._logs) as watch:
            if not self._is_slurm:
                self._run_phase_by_phase(builds)
            failures = watch.wait()
        for build, failure in zip(builds, failures, strict=True):
            build.failure = build.failure or failure

    def _call(self, job: ResolvedJob, task_id: TaskId, overrides: list[str], shared_paths: dict[str, str]) -> Call:
        """Describe a task, and add the overrides that make the job's command run just that."""
        phase, number = task_id
        if phase != PART_PHASE:
            own_overrides = [f"+{PHASE_KEY}={phase}/{number}"]
            name = f"{phase} {number}"
        else:
            own_overrides = [f"part={number}"]
            name = f"part {number}" if job.spec.parts > 1 else ""
            phase = "build"
            if job.spec.resources.tasks > 1:
                own_overrides.append("resources.tasks=1")
                phase = "finish"
        folder = next(self._folders)
        part = number if phase == "build" else None
        log_path = str(folder / LOG_NAME)
        task = Task(output=str(job.store), phase=phase, name=name, part=part, folder=str(folder), log=log_path)
        own_overrides += ["overwrite=false", f"hydra.sweep.subdir={folder.name}"]
        return Call(task, overrides + own_overrides, shared_paths)

    def _set_launcher_up(self) -> None:
        launcher = self._launcher
        has_children = type(launcher).__name__ == "JoblibLauncher"
        task_function = WatchedTask(has_own_log=self._is_slurm, parent_pid=os.getpid() if has_children else None)
        launcher.setup(hydra_context=launcher.hydra_context, task_function=task_function, config=launcher.config)
        if "mode" in launcher.config.hydra.sweep:
            os.chmod(self._logs, int(str(launcher.config.hydra.sweep.mode), 8))

    def _record(self, build: Build, tasks: list[Task]) -> None:
        self._launch.add(tasks)
        build.launched += tasks

    def _submit(self, builds: Sequence[Build]) -> None:
        """Submit all builds to SLURM. If it refuses the very first array, raise that error."""
        build_of = {call.task.folder: build for build in builds for phase in build.phases for call in phase}
        try:
            for chain in _chains(builds):
                earlier_phase: list[Task] = []
                for calls in chain:
                    phase = []
                    for array in slurm.submit(self._launcher, calls, after=earlier_phase):
                        phase += array
                        for task in array:
                            self._record(build_of[task.folder], [task])
                    earlier_phase = phase
        except TokprepError as error:
            if not any(build.launched for build in builds):
                raise
            log.warning(f"{error} The tasks that it has taken go on. Run the same command once they have ended.")
            for build in builds:
                if len(build.launched) < sum(map(len, build.phases)):
                    build.failure = Outcome(error=str(error))
        except KeyboardInterrupt as interrupt:
            interrupt.add_note("Stopped while submitting. The tasks that SLURM has taken go on; see squeue --me.")
            raise

    def _run_phase_by_phase(self, builds: Sequence[Build]) -> None:
        """Run the first phases of all builds together, then the second ones, and so on."""
        failed: set[int] = set()
        for phases in zip_longest(*(build.phases for build in builds), fillvalue=[]):
            calls = [call for index, phase in enumerate(phases) if index not in failed for call in phase]
            trouble = "it was killed"
            try:
                if calls:
                    self._launcher.launch([call.overrides for call in calls], initial_job_idx=0)
            except Exception as error:
                trouble = f"the launcher stopped ({first_line(error)})"
            for index, phase in enumerate(phases):
                default = Outcome(error="an earlier phase has failed") if index in failed else killed(trouble)
                outcomes = [_settle(call.task, default) for call in phase]
                if any(outcome.error for outcome in outcomes):
                    failed.add(index)


def _settle(task: Task, default: Outcome) -> Outcome:
    """Return the outcome of a task that will run no more. If it has left none, write one for those who watch it."""
    outcome = read_outcome(Path(task.folder))
    if outcome is None:
        outcome = default
        write_outcome(Path(task.folder), outcome)
    return outcome


def _chains(builds: Sequence[Build]) -> Iterator[list[list[Call]]]:
    """Yield chains of phases. The builds of one phase share an array. Each other has its own chain, and fails alone."""
    if shared := [call for build in builds if len(build.phases) == 1 for call in build.phases[0]]:
        yield [shared]
    yield from (build.phases for build in builds if len(build.phases) > 1)


def _shared_paths(job: ResolvedJob) -> dict[str, str]:
    """Return the paths that a job's nodes have to see, each with what it is."""
    paths = {os.getcwd(): "the working folder"}
    if isinstance(job.store.location, Path):
        # The node may have a folder of its own at the same path, but hardly one with a plan.
        paths |= dict.fromkeys([str(job.folder), str(job.folder / PLAN)], "the output")
    # One input stands for all whose paths begin with the same two folders, as those are likely on one file system.
    inputs = {tuple(file.path.split("/")[:3]): file.path for file in job.plan.inputs if os.path.isabs(file.path)}
    return paths | {path: "the input" for path in inputs.values() if os.path.exists(path)}


def _warn_of_private_folders(shared_paths: dict[str, str]) -> None:
    private_folders = (*_PRIVATE_FOLDERS, tempfile.gettempdir())
    warned_of = set()
    for path, what in shared_paths.items():
        private = [folder for folder in private_folders if Path(path).resolve().is_relative_to(folder)]
        if private and what not in warned_of:
            warned_of.add(what)
            log.warning(
                f"{what.capitalize()}, {path}, lies in {private[0]}, which the nodes probably cannot see. "
                "If a task fails to find it, move it to a shared file system."
            )
