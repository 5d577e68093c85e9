"""Keeps track of which commands have launched tasks for an output, so that no work is launched twice.

A task that waits in a queue holds no lease. So each command lists its tasks in a folder among its logs, which is called
a *launch* here, and the output lists the launches that concern it:

    OUTPUT/.tokprep/launches.json   ["/home/me/outputs/logs/DATE/.launch-1f3a"]
    LOGS/.launch-1f3a/tasks.jsonl   one `Task` to a line

A command enters itself in that list before it decides what to launch. A second command waits until the first has listed
its tasks, leaves that work to them, and watches them too.
"""

import os
import time
import uuid
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from tokprep.building import leases
from tokprep.building.apply import Attempt, open_output
from tokprep.building.compare import Change, Kind
from tokprep.building.part import parts_with_work
from tokprep.building.task_status import Status, Task, local_status, slurm_status
from tokprep.errors import TokprepError, few, log
from tokprep.jobspec.resolve import ResolvedJob
from tokprep.jobspec.settings import Spec
from tokprep.runtime import slurm_queue
from tokprep.storage.lease import Busy, Lease, running
from tokprep.storage.local_store import LocalStore
from tokprep.storage.store import WORK, OutputStore

_LAUNCHES = f"{WORK}/launches.json"
_SUBMITTED = f"{WORK}/submitted.json"  # The first release wrote this instead. It maps each SLURM id to its part.
_TASKS = "tasks.jsonl"

_PREPARING = "preparing"  # The lease that a command holds until it has listed all of its tasks.
_ALIVE = "alive"  # The lease that a command holds until it exits.


class Launch:
    """The tasks of one command, as any other process sees them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def tasks(self) -> list[Task]:
        """Return the tasks that are listed so far. There are none if the logs are gone, or cannot be read from here."""
        with suppress(OSError, msgspec.DecodeError):
            *lines, _unfinished_line = (self.folder / _TASKS).read_bytes().split(b"\n")
            return [msgspec.json.decode(line, type=Task) for line in lines]
        return []

    def is_alive(self) -> bool:
        """Return whether the command is still running. This may take a few seconds."""
        return self._is_held(_ALIVE)

    def is_preparing(self) -> bool:
        """Return whether the command may still list more tasks. This may take a few seconds."""
        return self._is_held(_PREPARING)

    def _is_held(self, name: str) -> bool:
        return os.access(self.folder, os.R_OK) and bool(running([self._lease(name)]))

    def _lease(self, name: str) -> Lease:
        return LocalStore(self.folder).lease(name)


class OwnLaunch(Launch):
    """This command's launch, for use in a `with` block. Nothing is written until it begins."""

    def __init__(self, logs: Path) -> None:
        super().__init__(logs.absolute() / f".launch-{uuid.uuid4().hex[:12]}")
        self._preparing = ExitStack()
        self._alive = ExitStack()
        self._has_begun = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._preparing.close()
        self._alive.close()

    def is_alive(self) -> bool:
        return True

    def begin(self) -> None:
        """Make the folder and take the leases, unless that has been done."""
        if not self._has_begun:
            self._has_begun = True
            self._alive.enter_context(self._lease(_ALIVE))
            self._preparing.enter_context(self._lease(_PREPARING))
            (self.folder / _TASKS).touch()

    def add(self, tasks: Iterable[Task]) -> None:
        with (self.folder / _TASKS).open("ab") as file:
            file.writelines(msgspec.json.encode(task) + b"\n" for task in tasks)

    def end_preparing(self) -> None:
        """Let other commands know that all tasks are listed."""
        self._preparing.close()


Launched = dict[Task, Launch | None]
"""Maps tasks, in the order of their phases, to their launches. A task that the first release submitted has None."""


class Claim(NamedTuple):
    """How an output's remaining work is divided between this command and earlier ones."""

    job: ResolvedJob | None
    parts: list[int]  # The parts that this command has to launch.
    joined: Launched  # The tasks of earlier commands that it has to wait for.


def claim(spec: Spec, store: OutputStore, launch: OwnLaunch, attempt: Attempt | None = None) -> Claim:
    """Bring an output's plan up to date, and claim the parts that are neither finished nor under way.

    If the claimed parts then fail, the caller can pass its `attempt` to `withdraw_if_idle`.
    """

    def refuse_while_busy(change: Change) -> None:
        if change.kind is not Kind.RESUME and _is_busy(store, launch):
            verb = "overwrite" if change.kind is Kind.OVERWRITE else "change"
            raise Busy(f"Tasks are running or queued for {store}. Wait for them or cancel them, then {verb} it.")
        if attempt:
            attempt.note(change)

    job = open_output(spec, store, refuse_while_busy).job
    parts = parts_with_work(job, spec.part) if job else []
    if not parts:
        return Claim(job, [], {})

    under_way = _enter(store, launch)
    joined = {task: its_launch for task, its_launch in under_way.items() if task.part is None or task.part in parts}
    busy_parts = {task.part for task in under_way} | leases.running_parts(store)
    a_task_has_all_parts = None in busy_parts
    needs_all_parts = spec.resources.tasks > 1
    if a_task_has_all_parts or (busy_parts and needs_all_parts):
        busy_parts = set(parts)
    running_elsewhere = [part for part in parts if part in busy_parts]
    if running_elsewhere and not joined:
        log.info(f"Still running in {store.name}, and not started again: part {few(running_elsewhere, 20)}.")
    return Claim(job, [part for part in parts if part not in busy_parts], joined)


def withdraw_if_idle(attempt: Attempt) -> None:
    """Remove the empty output that a failed command has begun, unless tasks for it are still queued or running."""
    with suppress(OSError, TokprepError), attempt.store.working():
        if not statuses_under_way(attempt.store):
            attempt.withdraw()


def statuses(tasks: Launched) -> dict[Task, Status]:
    """Return each task's status. This asks SLURM at most once."""
    needs_queue = any(task.slurm_id for task in tasks) and slurm_queue.is_installed()
    queue = slurm_queue.jobs() if needs_queue else {}
    launches = {launch for task, launch in tasks.items() if launch and not task.slurm_id}
    alive = {launch for launch in launches if launch.is_alive()}

    def status_of(task: Task) -> Status:
        if task.slurm_id:
            return slurm_status(task, queue.get(task.slurm_id))
        return local_status(task, launcher_is_alive=tasks[task] in alive)

    return {task: status_of(task) for task in tasks}


def statuses_under_way(store: OutputStore) -> dict[Task, Status]:
    """Return the statuses of the tasks that are queued or running for an output, and of those launched with them."""
    return statuses(_under_way(store, _launches_of(store)))


def _enter(store: OutputStore, launch: OwnLaunch) -> Launched:
    """Enter a launch in an output's list, and return the tasks that other launches have under way there."""
    launch.begin()
    while True:
        listed = _launches_of(store)
        others = [other for other in listed if other.folder != launch.folder]
        _wait_until_prepared(others, store)
        under_way = _under_way(store, others)
        with leases.holding_folder(store):
            list_is_unchanged = _folders(_launches_of(store)) == _folders(listed)
            if list_is_unchanged:  # Otherwise another command has entered itself meanwhile, so start again.
                still_needed = [other for other in others if other in under_way.values()]
                store.write(_LAUNCHES, msgspec.json.encode(_folders([*still_needed, launch])))
                return under_way


def _wait_until_prepared(launches: Sequence[Launch], store: OutputStore) -> None:
    if any(launch.is_preparing() for launch in launches):
        log.info(f"Another command is preparing tasks for {store.name}. Waiting for it.")
        while any(launch.is_preparing() for launch in launches):
            time.sleep(store.sizes.heartbeat_seconds)


def _is_busy(store: OutputStore, launch: OwnLaunch) -> bool:
    """Tell whether another command is preparing, has queued or is running any work for an output."""
    others = [other for other in _launches_of(store) if other.folder != launch.folder]
    if any(other.is_preparing() for other in others):
        return True
    return bool(_under_way(store, others) or leases.running_parts(store))


def _under_way(store: OutputStore, launches: Collection[Launch]) -> Launched:
    """Return the queued and running tasks that some launches have for an output.

    A task that has ended is included while its launch has another for the same part, so that progress can count it.
    """
    tasks: Launched = dict.fromkeys(_submitted_by_first_release(store))
    for launch in launches:
        # An output may have been copied along with its list, and a sweep launches tasks for other outputs too.
        tasks |= {task: launch for task in launch.tasks() if store.is_at(task.output)}
    unended = {task for task, status in statuses(tasks).items() if not status.has_ended}
    busy_parts = {(tasks[task], task.part) for task in unended if tasks[task]}  # Pairs of a launch and a part.
    return {task: launch for task, launch in tasks.items() if task in unended or (launch, task.part) in busy_parts}


def _launches_of(store: OutputStore) -> list[Launch]:
    with suppress(OSError, msgspec.DecodeError):
        return [Launch(Path(folder)) for folder in msgspec.json.decode(store.read(_LAUNCHES), type=list[str])]
    return []


def _submitted_by_first_release(store: OutputStore) -> list[Task]:
    with suppress(OSError, msgspec.DecodeError):
        parts = msgspec.json.decode(store.read(_SUBMITTED), type=dict[str, int | None])
        return [Task(output=str(store), phase="build", part=part, slurm_id=job_id) for job_id, part in parts.items()]
    return []


def _folders(launches: Iterable[Launch]) -> list[str]:
    return [str(launch.folder) for launch in launches]
