"""Finds out how far the tasks of a launcher have come.

Each task has a folder among its command's logs. It writes its progress there while it runs, and its outcome as it ends.
For a task under SLURM, the queue says the rest. Any other task lives only as long as the command that launched it.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tokprep.runtime import slurm_queue
from tokprep.runtime.slurm_queue import SlurmJob

Record = TypeVar("Record")

_PROGRESS = "progress.json"
_OUTCOME = "outcome.json"


class Task(msgspec.Struct, frozen=True, kw_only=True):
    """One process that a launcher starts for an output."""

    output: str  # The output's absolute path, or its URL.
    phase: str  # "encode", "order", "write" and "finish" with `resources.tasks`, and otherwise "build".
    name: str = ""  # For messages, such as "encode 2" or "part 7". It is empty for a whole job.
    part: int | None = None  # The part that it works on. None stands for all parts.
    folder: str = ""  # It writes its progress and outcome here. This is empty if the first release submitted it.
    log: str = ""
    slurm_id: str = ""
    array_size: int = 0  # How many tasks SLURM got in the same array.


class TaskProgress(msgspec.Struct):
    """How far a task has come."""

    tokens: int = 0
    fraction: float = 0


class Outcome(msgspec.Struct, kw_only=True):
    """How a task, or a job of a sweep, has ended. It is saved as a file, so it outlasts a launcher that fails."""

    error: str | None = None
    was_killed: bool = False  # Whether it was ended from outside, and not by an error of its own.
    findings: Any = None
    warnings: list[str] = []


class State(Enum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"


@dataclass(frozen=True)
class Status:
    """What is known of a task at one moment."""

    state: State
    reached: TaskProgress | None = None
    outcome: Outcome | None = None  # A task that was killed leaves none.
    slurm_job: SlurmJob | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in (State.DONE, State.FAILED)


class PhaseCounts(msgspec.Struct, kw_only=True):
    """How many tasks of one phase are in each state."""

    phase: str
    queued: int
    running: int
    done: int
    failed: int

    def __str__(self) -> str:
        text = f"{self.queued} queued, {self.running} running, {self.done} done"
        return f"{text}, {self.failed} failed" if self.failed else text


def new_task_folders(logs: Path) -> Iterator[Path]:
    """Make and yield numbered folders in `logs`. They start after any that an earlier command has left there."""
    logs.mkdir(parents=True, exist_ok=True)
    first = max((int(name) + 1 for name in os.listdir(logs) if name.isdecimal()), default=0)
    for number in count(first):
        folder = logs / str(number)
        folder.mkdir()
        yield folder


def write_progress(folder: Path, tokens: int, fraction: float) -> None:
    with suppress(OSError):  # No task should fail for the sake of a display.
        (folder / _PROGRESS).write_bytes(msgspec.json.encode(TaskProgress(tokens, fraction)))


def write_outcome(folder: Path, outcome: Outcome) -> None:
    draft = folder / f"{_OUTCOME}.draft"
    draft.write_bytes(msgspec.json.encode(outcome))
    draft.replace(folder / _OUTCOME)


def read_outcome(folder: Path) -> Outcome | None:
    return _read(folder, _OUTCOME, Outcome)


def slurm_status(task: Task, job: SlurmJob | None) -> Status:
    """Return the status of a task under SLURM. `job` is None if SLURM has forgotten it."""
    if job and job.is_waiting:
        return Status(State.QUEUED, slurm_job=job)
    reached, outcome = _reports(task)
    if job is None and not task.folder:
        state = State.DONE  # It could not report. The output itself shows later whether anything is missing.
    elif job is None:
        has_succeeded = outcome is not None and outcome.error is None
        state = State.DONE if has_succeeded else State.FAILED
    elif job.has_succeeded:
        state = State.DONE
    else:
        state = State.FAILED if job.has_failed else State.RUNNING
    return Status(state, reached, outcome, job)


def local_status(task: Task, *, launcher_is_alive: bool) -> Status:
    """Return the status of a task outside SLURM. Such a task dies with the command that launched it."""
    reached, outcome = _reports(task)
    if outcome:
        state = State.FAILED if outcome.error else State.DONE
    elif not launcher_is_alive:
        state = State.FAILED
    else:
        state = State.RUNNING if os.path.exists(task.log) else State.QUEUED
    return Status(state, reached, outcome)


def current_phase(statuses: Mapping[Task, Status]) -> dict[Task, Status]:
    """Return an output's tasks of the first phase that has not succeeded, or else those of the last phase."""
    unfinished = [task for task, status in statuses.items() if status.state is not State.DONE]
    phase = unfinished[0].phase if unfinished else list(statuses)[-1].phase
    return {task: status for task, status in statuses.items() if task.phase == phase}


def count_states(phase: Mapping[Task, Status]) -> PhaseCounts:
    counts = Counter(status.state for status in phase.values())
    return PhaseCounts(phase=next(iter(phase)).phase, **{state.value: counts[state] for state in State})


def slurm_ids(tasks: Iterable[Task]) -> list[str]:
    """Return the ids by which `scancel` takes these tasks and no others. One id stands for a whole array."""
    arrays = defaultdict[str, list[Task]](list)
    for task in tasks:
        if task.slurm_id:
            arrays[slurm_queue.array_of(task.slurm_id)].append(task)
    ids = []
    for array_id, members in arrays.items():
        is_whole_array = len(members) == members[0].array_size
        ids += [array_id] if is_whole_array else [task.slurm_id for task in members]
    return ids


def _reports(task: Task) -> tuple[TaskProgress | None, Outcome | None]:
    if not task.folder:
        return None, None
    return _read(Path(task.folder), _PROGRESS, TaskProgress), read_outcome(Path(task.folder))


def _read(folder: Path, name: str, record_type: type[Record]) -> Record | None:
    """Return what a file holds, or None if it is missing or just being written."""
    with suppress(OSError, msgspec.DecodeError):
        # Opening a missing file would make NFS cache that it is missing, and hide it for a while once it is written.
        if name in os.listdir(folder):
            return msgspec.json.decode((folder / name).read_bytes(), type=record_type)
    return None
