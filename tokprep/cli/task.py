"""The function that Hydra calls for each job, in whichever process or on whichever node its launcher chooses.

`run_job` is for a command that runs its jobs itself. `WatchedTask` takes its place under any other launcher, where the
command only watches.
"""

import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import msgspec
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from tokprep.building import schedule
from tokprep.building.task_status import Outcome, write_outcome, write_progress
from tokprep.cli import summary
from tokprep.cli.pipes import ignore_closed_pipes
from tokprep.config.composed import PHASE_KEY, job_settings
from tokprep.errors import TokprepError, explained, first_line, log, redacted
from tokprep.job import Job, store_of
from tokprep.jobspec.targets import build_stage
from tokprep.runtime.progress import reporting_to
from tokprep.settings import check_choice
from tokprep.tokenization.tokenizer import seconds_preparing

LOG_NAME = "task.log"

_LAUNCHER_POLL_SECONDS = 0.2


def run_job(config: DictConfig) -> None:
    """Run a job. In a sweep, save its outcome for the table. Otherwise, exit with its error if it has one."""
    ignore_closed_pipes()
    show_messages()
    outcome = _outcome_of(config)
    if _is_in_sweep():
        _save(outcome)
    elif outcome.error:
        sys.exit(f"error: {outcome.error}")  # Hydra would announce an exception as if it were a crash.


@dataclass(frozen=True)
class WatchedTask:
    """Runs a task, and writes its progress, its warnings and its outcome where the waiting command finds them."""

    has_own_log: bool  # Whether the launcher gives each task a log, as SLURM does. If not, it writes `LOG_NAME`.
    parent_pid: int | None = None  # The command's process id, if tasks are its children. They end when it does.

    def __call__(self, config: DictConfig) -> Outcome:
        folder = _task_folder()
        # With `resources.jobs=1`, joblib runs each task in the command's own process.
        if self.parent_pid is not None and self.parent_pid != os.getpid():
            threading.Thread(target=_exit_with_parent, args=[self.parent_pid], daemon=True).start()
        with ExitStack() as stack:
            if not self.has_own_log:
                stack.enter_context(_printing_to(folder / LOG_NAME))
            show_messages()
            warnings = _WarningCollector()
            log.addHandler(warnings)
            stack.enter_context(reporting_to(partial(write_progress, folder)))
            outcome = _outcome_of(config)
            outcome.warnings = warnings.messages
            _save(outcome)
        return outcome


def make_job(config: DictConfig, overrides: list[str]) -> Job:
    """Make the job that a composed config describes. `overrides` are the arguments that it was composed from."""
    return build_stage(job_settings(config, overrides, GlobalHydra.instance().config_loader()))


def describe_failure(error: Exception) -> str:
    """Return the message for any error. The traceback of an unexpected one goes to a file, which the message names."""
    from hydra.errors import HydraException
    from omegaconf.errors import OmegaConfBaseException

    from tokprep.config.mistakes import explain

    if isinstance(error, TokprepError):
        return str(error)
    if isinstance(error, HydraException | OmegaConfBaseException | OSError):
        return str(explain(error))
    path = Path("outputs", "logs", f"traceback-{time.time_ns()}.txt")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(redacted("".join(traceback.format_exception(error))))
    return f"Unexpected {type(error).__name__}: {first_line(error)}. The traceback is in {path}."


def show_messages() -> None:
    """Send tokprep's log to stderr, whatever Hydra has configured."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log.handlers = [handler]
    log.propagate = False
    log.disabled = False
    log.setLevel(logging.INFO)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        return f"warning: {message}" if record.levelno >= logging.WARNING else message


class _WarningCollector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def _outcome_of(config: DictConfig) -> Outcome:
    try:
        with explained():
            return Outcome(findings=msgspec.to_builtins(_act(config)))
    except Exception as error:
        if type(error).__module__.startswith("submitit"):  # This is how it says that no requeue is left.
            raise
        return Outcome(error=describe_failure(error))


def _act(config: DictConfig) -> Any:
    """Do what the config asks for, and return what `json=true` would print."""
    check_choice("action", config.action, ("build", "plan", "inspect", "verify", "search"))
    job = make_job(config, _overrides())
    if PHASE_KEY in config:
        phase, number = config[PHASE_KEY].split("/")
        store = store_of(job)
        with store.working():
            return schedule.run_task(job, store, schedule.TaskId(phase, int(number)))
    if config.action == "build":
        return _build(job, as_json=config.json)
    from tokprep.cli.actions import run_action

    return run_action(job, config, _is_in_sweep())


def _build(job: Job, *, as_json: bool) -> dict[str, Any]:
    started = time.monotonic() - seconds_preparing()
    result = job.run()
    seconds = time.monotonic() - seconds_preparing() - started
    findings = summary.findings(result)
    if not as_json:
        print(summary.summarize(job, result, seconds), flush=True)
    elif not _is_in_sweep():  # A sweep prints one list for all of its jobs.
        summary.print_json(findings)
    return findings


def _save(outcome: Outcome) -> None:
    if outcome.error:
        print(f"error: {outcome.error}", file=sys.stderr)
    write_outcome(_task_folder(), outcome)


def _overrides() -> list[str]:
    """Return the running job's overrides as they were given. Reading them one by one would resolve their `${...}`."""
    return cast(list[str], OmegaConf.to_container(HydraConfig.get().overrides.task))


def _is_in_sweep() -> bool:
    return HydraConfig.get().mode == RunMode.MULTIRUN


def _task_folder() -> Path:
    return Path(HydraConfig.get().runtime.output_dir)


@contextmanager
def _printing_to(path: Path) -> Iterator[None]:
    try:
        with path.open("a", buffering=1) as file, redirect_stdout(file), redirect_stderr(file):
            yield
    finally:
        show_messages()  # The log's handler still has the closed file.


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(_LAUNCHER_POLL_SECONDS)
    os._exit(1)  # Like a kill, this loses no finished work. The workers end with this process.
