"""The function that Hydra calls for each job, in whichever process or on whichever node its launcher chooses."""

import logging
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import msgspec
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from tokprep.building import schedule
from tokprep.cli import summary
from tokprep.cli.pipes import ignore_closed_pipes
from tokprep.config.composed import PHASE_KEY, job_settings
from tokprep.errors import TokprepError, explained, first_line, log, redacted
from tokprep.job import Job, store_of
from tokprep.jobspec.targets import build_stage
from tokprep.settings import check_choice
from tokprep.tokenization.tokenizer import seconds_preparing

_OUTCOME = "outcome.json"


class Outcome(msgspec.Struct, kw_only=True):
    """How a job of a sweep ended. It goes by file, which is still there if the launcher itself fails."""

    error: str | None = None
    findings: Any = None


def run_task(config: DictConfig) -> None:
    ignore_closed_pipes()
    hydra = HydraConfig.get()
    in_sweep, logs = hydra.mode == RunMode.MULTIRUN, Path(hydra.runtime.output_dir)
    show_messages()
    outcome = Outcome()
    try:
        with explained():
            outcome.findings = msgspec.to_builtins(_act(config, list(hydra.overrides.task), in_sweep))
    except Exception as error:
        if type(error).__module__.startswith("submitit"):  # its way of saying that the time is up
            raise
        outcome.error = describe_failure(error)
        if not in_sweep:
            sys.exit(f"error: {outcome.error}")  # Hydra would announce an exception as if it were a crash
        print(f"error: {outcome.error}", file=sys.stderr)
    if in_sweep:
        (logs / _OUTCOME).write_bytes(msgspec.json.encode(outcome))


def make_job(config: DictConfig, overrides: list[str]) -> Job:
    return build_stage(job_settings(config, overrides, GlobalHydra.instance().config_loader()))


def read_outcome(logs: Path, number: int) -> Outcome | None:
    path = logs / str(number) / _OUTCOME
    return msgspec.json.decode(path.read_bytes(), type=Outcome) if path.exists() else None


def describe_failure(error: Exception) -> str:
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
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log.handlers, log.propagate, log.disabled = [handler], False, False
    log.setLevel(logging.INFO)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "warning: " * (record.levelno >= logging.WARNING) + record.getMessage()


def _act(config: DictConfig, overrides: list[str], in_sweep: bool) -> Any:
    check_choice("action", config.action, ("build", "plan", "inspect", "verify", "search"))
    job = make_job(config, overrides)
    if PHASE_KEY in config:
        phase, task = config[PHASE_KEY].split("/")
        store = store_of(job)
        with store.working():
            return schedule.run_task(job, store, schedule.TaskId(phase, int(task)))
    if config.action == "build":
        started = time.monotonic() - seconds_preparing()
        result = job.run()
        findings = summary.findings(result)
        if not config.json:
            print(summary.summarize(job, result, time.monotonic() - seconds_preparing() - started), flush=True)
        elif not in_sweep:
            summary.print_json(findings)
        return findings
    from tokprep.cli.actions import run_action

    return run_action(job, config, in_sweep)
