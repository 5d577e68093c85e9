"""Shows what the tasks of a command are doing, until all of them have ended.

There is one status line for each build, such as

    web: encode (1/4), 1 queued, 2 running, 5 done; 71%, 1.2B tokens, ETA 0:03:10

On a terminal these lines are redrawn, and in a log they are repeated now and then. Each requeue, failure and warning
gets a line of its own, which stays.
"""

import math
import os
import shutil
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

from msgspec.structs import replace

from tokprep.building.launches import Launch, Launched, statuses
from tokprep.building.task_status import (
    Outcome,
    State,
    Status,
    Task,
    TaskProgress,
    count_states,
    current_phase,
    slurm_ids,
)
from tokprep.cli.summary import plural, shown
from tokprep.errors import TokprepError, duration, log, short, visible
from tokprep.runtime.progress import Pace

_LEAST_POLL_SECONDS = 0.5
_MOST_POLL_SECONDS = 30  # A long wait asks SLURM less often.
_MOST_FAILED_POLLS = 10
_LOG_EVERY_SECONDS = 30
_LONGEST_NAME = 24  # On a terminal, a longer name of an output would push the figures off the line.


class Watch:
    """Watches tasks in a thread, while a `with` block lasts.

    Args:
        builds: The tasks of each build.
        own: This command's launch. Any other task was launched by an earlier command.
        logs: The folder of this command's logs.
    """

    def __init__(self, builds: Sequence[Launched], own: Launch, logs: Path) -> None:
        self._builds = [_WatchedBuild(list(tasks)) for tasks in builds]
        self._unended: Launched = {task: launch for tasks in builds for task, launch in tasks.items()}
        self._slurm_ids = " ".join(slurm_ids(self._unended))
        self._statuses: dict[Task, Status] = {}
        self._own = own
        self._logs = logs
        self._warnings: set[str] = set()
        self._stop = threading.Event()
        self._display = _Terminal() if sys.stderr.isatty() else _Log()

    def __enter__(self) -> Self:
        self._introduce()
        self._thread = ThreadPoolExecutor(1)
        self._watching = self._thread.submit(self._poll_until_ended)
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._stop.set()
        self._thread.shutdown()
        self._display.close()
        if isinstance(error, KeyboardInterrupt) and (note := self._note_on_stopping()):
            error.add_note(note)

    def wait(self) -> list[Outcome | None]:
        """Wait for all tasks to end. Return, for each build, the outcome of its first task that has failed."""
        self._watching.result()
        return [build.failure(self._statuses) for build in self._builds]

    def _introduce(self) -> None:
        own = [task for task, launch in self._unended.items() if launch is self._own]
        joined = [task for task, launch in self._unended.items() if launch is not self._own]
        if joined:
            log.info(f"Joining the wait for {plural(len(joined), 'task')} of an earlier command{_ids(joined)}.")
        if own:
            log.info(f"Launched {plural(len(own), 'task')}{_ids(own)}. Their logs are in {shown(self._logs)}.")
        if self._slurm_ids:
            log.info(f"They go on if this command is stopped. To cancel them: scancel {self._slurm_ids}")

    def _note_on_stopping(self) -> str | None:
        """Say which tasks outlive this command, if any do."""
        note = "Stopped waiting, but the tasks go on. Run the same command to watch them again."
        if self._slurm_ids:
            return f"{note}\nTo cancel them: scancel {self._slurm_ids}"
        if self._unended and self._own not in self._unended.values():
            return note
        return None

    def _poll_until_ended(self) -> None:
        started_at = time.monotonic()
        failed_polls = 0
        while True:
            try:
                self._poll()
                failed_polls = 0
            except TokprepError:  # SLURM's controller may be restarting.
                failed_polls += 1
                if failed_polls == _MOST_FAILED_POLLS:
                    raise
            pause = _LEAST_POLL_SECONDS
            if any(task.slurm_id for task in self._unended):
                pause = min(max((time.monotonic() - started_at) / 50, pause), _MOST_POLL_SECONDS)
            if not self._unended or self._stop.wait(pause + failed_polls):
                return

    def _poll(self) -> None:
        latest = statuses(self._unended)
        for task, status in latest.items():
            for message in self._news(task, self._statuses.get(task), status):
                self._display.say(message)
        self._statuses |= latest
        self._unended = {task: launch for task, launch in self._unended.items() if not latest[task].has_ended}
        active = [build for build in self._builds if not self._unended.keys().isdisjoint(build.tasks)]
        self._display.show([build.line(self._statuses) for build in active])

    def _news(self, task: Task, before: Status | None, now: Status) -> list[str]:
        """Return the messages for what has happened to a task since the last poll."""
        messages = []
        label = f"{_name_of(task)}, {task.name}" if task.name else _name_of(task)
        requeues = _requeues(now)
        if requeues > _requeues(before):
            node = before.slurm_job.node if before and before.slurm_job else ""
            where = f" from {node}" if node else ""
            messages.append(
                f"{label}: SLURM job {task.slurm_id} was requeued{where} ({plural(requeues, 'time')} so far), "
                f"and will resume.{_log_hint(task)}"
            )
        if now.has_ended and now.outcome:
            new_warnings = [warning for warning in now.outcome.warnings if warning not in self._warnings]
            self._warnings.update(new_warnings)
            messages += [f"warning: {warning}" for warning in new_warnings]
        if now.state is State.FAILED and _has_started(task, now):
            error = str(_failure(task, now).error).rstrip(".")
            messages.append(f"error: {label}: {error}.{_log_hint(task)}")
        return messages


class _Line(NamedTuple):
    """A build's status."""

    name: str
    counts: str
    progress: str  # It is empty, or begins with a separator.


class _WatchedBuild:
    """Sums up the tasks of one build."""

    def __init__(self, tasks: list[Task]) -> None:
        self.tasks = tasks
        self._phase_names = list(dict.fromkeys(task.phase for task in tasks))
        self._paces = defaultdict[str, Pace](Pace)  # By phase.
        # The last report of each task. A requeued task has none for a while.
        self._reached: dict[Task, TaskProgress] = {}

    def failure(self, all_statuses: Mapping[Task, Status]) -> Outcome | None:
        """Return why the first task failed. One that was running says more than one that was cancelled in the queue."""
        failed = [task for task in self.tasks if all_statuses[task].state is State.FAILED]
        if not failed:
            return None
        task = next((task for task in failed if _has_started(task, all_statuses[task])), failed[0])
        failure = _failure(task, all_statuses[task])
        return replace(failure, error=f"{task.name}: {failure.error}") if task.name else failure

    def line(self, all_statuses: Mapping[Task, Status]) -> _Line:
        phase = current_phase({task: all_statuses[task] for task in self.tasks})
        counts = count_states(phase)
        title = counts.phase
        if len(self._phase_names) > 1:
            title += f" ({self._phase_names.index(counts.phase) + 1}/{len(self._phase_names)})"
        progress = self._progress(counts.phase, phase)
        if not counts.running and (reason := _reason_to_wait(phase.values())):
            progress = f"; SLURM's reason: {reason}"
        return _Line(_name_of(self.tasks[0]), f"{title}, {counts}", progress)

    def _progress(self, name: str, phase: Mapping[Task, Status]) -> str:
        """Return the fraction of a phase that is done, its tokens, and the time that it still needs."""
        self._reached |= {task: status.reached for task, status in phase.items() if status.reached}
        reached = {task: self._reached.get(task, TaskProgress()) for task in phase}
        tokens = sum(report.tokens for report in reached.values())
        if not tokens:
            return ""
        fractions = [1 if status.state is State.DONE else reached[task].fraction for task, status in phase.items()]
        fraction = min(sum(fractions) / len(phase), 0.99)  # It is an estimate, and 100% would look like a hang.
        pace = self._paces[name]
        pace.observe(fraction, time.monotonic())
        text = f"; {fraction:.0%}, {short(tokens)} tokens {'written' if name == 'write' else 'read'}"
        return f"{text}, ETA {duration(math.ceil(pace.seconds_left))}" if pace.seconds_left else text


def _reason_to_wait(phase: Iterable[Status]) -> str:
    """Return why SLURM does not start a phase's queued tasks, if it says so."""
    jobs = [status.slurm_job for status in phase if status.slurm_job]
    return next((job.reason for job in jobs if job.is_waiting and job.reason), "")


def killed(cause: str) -> Outcome:
    """Return the outcome of a task that was ended from outside, and so has left none."""
    return Outcome(error=f"{cause}; run the same command to go on", was_killed=True)


def _failure(task: Task, status: Status) -> Outcome:
    """Return the outcome of a task that has failed. Its error says why, and what to do about it."""
    if status.outcome and status.outcome.error:
        return status.outcome
    if not task.slurm_id:
        return killed("the command that launched it has ended")
    job = status.slurm_job
    ending = f"SLURM job {task.slurm_id} ended as {job.state}" if job else f"SLURM job {task.slurm_id} ended"
    if job and job.state == "FAILED" and job.node and task.log and not os.path.exists(task.log):
        return Outcome(
            error=f"{ending} and left no log, so the node {job.node} probably cannot see {Path(task.folder).parent}. "
            "The working folder has to be on a shared file system: run the command from one"
        )
    return killed(ending)


def _has_started(task: Task, status: Status) -> bool:
    return bool(status.slurm_job and status.slurm_job.node) or os.path.exists(task.log)


def _requeues(status: Status | None) -> int:
    return status.slurm_job.requeues if status and status.slurm_job else 0


def _log_hint(task: Task) -> str:
    return f" Its log is {shown(task.log)}" if os.path.exists(task.log) else ""


def _name_of(task: Task) -> str:
    return task.output.rpartition("/")[2]


def _ids(tasks: Sequence[Task]) -> str:
    """Return a text such as " (SLURM job ids: encode 41, order 44)", which is empty for other launchers."""
    phases = dict.fromkeys(task.phase for task in tasks if task.slurm_id)
    arrays = [f"{phase} {' '.join(slurm_ids(task for task in tasks if task.phase == phase))}" for phase in phases]
    return f" (SLURM job ids: {', '.join(arrays)})" if arrays else ""


class _Log:
    """Prints a status line when its counts change, and otherwise at most twice a minute."""

    def __init__(self) -> None:
        self._stream = sys.stderr  # A task that runs in this process redirects `sys.stderr` to its own log.
        self._printed: set[tuple[str, str]] = set()  # The names and counts of the last poll.
        self._due_at = time.monotonic() + _LOG_EVERY_SECONDS

    def say(self, message: str) -> None:
        print("\n".join(map(visible, message.split("\n"))), file=self._stream, flush=True)

    def show(self, lines: Sequence[_Line]) -> None:
        is_due = time.monotonic() >= self._due_at
        if is_due:
            self._due_at = time.monotonic() + _LOG_EVERY_SECONDS
        for line in lines:
            if is_due or (line.name, line.counts) not in self._printed:
                self.say(f"{line.name}: {line.counts}{line.progress}")
        self._printed = {(line.name, line.counts) for line in lines}

    def close(self) -> None:
        pass


class _Terminal(_Log):
    """Keeps the status lines at the bottom of the terminal, and prints messages above them."""

    _lines_drawn = 0

    def say(self, message: str) -> None:
        self.close()
        super().say(message)

    def show(self, lines: Sequence[_Line]) -> None:
        columns, rows = shutil.get_terminal_size()
        most_lines = max(rows // 2, 1)
        texts = [visible(f"{line.name[-_LONGEST_NAME:]}: {line.counts}{line.progress}") for line in lines[:most_lines]]
        if len(lines) > most_lines:
            texts.append(f"and {len(lines) - most_lines:,} more")
        self._redraw([text[: columns - 1] for text in texts])  # A line that wraps could not be erased.

    def close(self) -> None:
        self._redraw([])

    def _redraw(self, texts: Sequence[str]) -> None:
        erase = f"\r\x1b[{self._lines_drawn}A\x1b[J" if self._lines_drawn else ""  # Move up, and clear what is below.
        print(erase + "".join(f"{text}\n" for text in texts), end="", file=self._stream, flush=True)
        self._lines_drawn = len(texts)
