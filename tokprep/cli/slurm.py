"""Submitting tasks to SLURM through submitit, and asking how they are.

Hydra's submitit launcher supplies the settings and runs each task. Its own `launch` submits one array and waits for it
through `sacct`, which not every cluster has, so the submitting and the waiting are done here.
"""

import os
import re
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton
from omegaconf import OmegaConf

from tokprep.cli.task import read_outcome
from tokprep.errors import TokprepError, first_line

_DEFAULT_ARRAY_SIZE = 1001
_LEAST_POLL_SECONDS, _MOST_POLL_SECONDS = 0.5, 30
_FAILED_POLLS = 10


def is_slurm(launcher: Any) -> bool:
    return type(launcher).__name__ == "SlurmLauncher"


class Submitter:
    def __init__(self, launcher: Any, logs: Path) -> None:
        self._launcher, self._logs = launcher, logs.absolute()
        logs.mkdir(parents=True, exist_ok=True)
        if "mode" in launcher.config.hydra.sweep:
            os.chmod(logs, int(str(launcher.config.hydra.sweep.mode), 8))

    def submit(self, tasks: Sequence[tuple[int, list[str]]], after: Collection[str]) -> Iterator[dict[int, Any]]:
        """Submit numbered overrides, to start once all jobs in `after` have succeeded. Gives each array's jobs."""
        conditions, size = [f"afterok:{':'.join(sorted(set(map(_array_of, after))))}"] * bool(after), _largest_array()
        previous: list[str] = []
        for first in range(0, len(tasks), size):
            numbers, overrides = zip(*tasks[first : first + size], strict=True)
            try:
                jobs = self._executor(conditions + previous).map_array(
                    _Task(self._launcher, self._logs), numbers, overrides, [Singleton.get_state()] * len(numbers)
                )
            except Exception as error:
                raise TokprepError(
                    f"SLURM refused a job: {first_line(error)}. "
                    "Check that sbatch works here, and resources.partition, resources.account and resources.cpus."
                ) from error
            previous = [f"afterany:{_array_of(jobs[0].job_id)}"]  # so that `array_width` holds for all of them together
            yield dict(zip(numbers, jobs, strict=True))

    def _executor(self, conditions: list[str]) -> Any:
        import submitit
        from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

        settings, general = dict(self._launcher.params), OmegaConf.structured(BaseQueueConf).keys()
        folder, requeues = settings.pop("submitit_folder"), settings.pop("max_num_timeout")
        if conditions:
            waits = {"dependency": ",".join(conditions), "kill_on_invalid_dep": "yes"}
            settings["additional_parameters"] = (settings["additional_parameters"] or {}) | waits
        if cpus := settings["cpus_per_task"]:  # from SLURM 22.05, srun does not inherit this from sbatch
            settings["srun_args"] = [f"--cpus-per-task={cpus}"]
        executor = submitit.AutoExecutor(folder, cluster="slurm", slurm_max_num_timeout=requeues)
        executor.update_parameters(**{key if key in general else f"slurm_{key}": settings[key] for key in settings})
        return executor


class _Task:
    """What a node runs. Hydra makes a success of every job that ends, and dependencies need the truth."""

    def __init__(self, launcher: Any, logs: Path) -> None:
        self._launcher, self._logs = launcher, logs

    def __call__(self, number: int, overrides: list[str], singletons: Any) -> None:
        self._launcher(overrides, "hydra.sweep.dir", number, f"job_id_for_{number}", singletons)
        if not (outcome := read_outcome(self._logs, number)) or outcome.error:
            sys.exit(1)

    def checkpoint(self, *arguments: Any) -> Any:
        """submitit requeues a task that has this."""
        import submitit

        return submitit.helpers.DelayedSubmission(self, *arguments)


def states(*, with_ended: bool = False) -> dict[str, str]:
    """This user's jobs. Those that have ended are known for some minutes."""
    listing = _ask("squeue", "--me", "--noheader", "--array", "--format=%i %T", *["--states=all"] * with_ended)
    return dict(line.split(None, 1) for line in listing.splitlines())


def wait_for(job_ids: Collection[str]) -> dict[str, str]:
    """Gives the state in which each job ended, as far as SLURM told."""
    started, failures, waiting, ends = time.monotonic(), 0, set(job_ids), dict[str, str]()
    while waiting:
        time.sleep(min(max((time.monotonic() - started) / 50, _LEAST_POLL_SECONDS), _MOST_POLL_SECONDS))
        try:
            if ended := waiting - states().keys():
                ends |= {job: state for job, state in states(with_ended=True).items() if job in ended}
            waiting, failures = waiting - ended, 0
        except TokprepError:
            if (failures := failures + 1) == _FAILED_POLLS:
                raise
            time.sleep(failures)
    return ends


def _largest_array() -> int:
    config = _ask("scontrol", "show", "config")
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks) *= *(\d+)", config)
    return max(min(map(int, limits), default=_DEFAULT_ARRAY_SIZE), 1)


def _array_of(job_id: str) -> str:
    return job_id.partition("_")[0]


def _ask(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        cause = first_line(Exception(getattr(error, "stderr", None) or error))
        raise TokprepError(
            f"{command[0]} failed: {cause}. Run the command again where SLURM's commands work; "
            "any tasks that were submitted go on."
        ) from None
