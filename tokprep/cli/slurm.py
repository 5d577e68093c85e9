"""Submits tasks to SLURM through submitit.

Hydra's submitit launcher supplies the settings, and runs each task on its node. Its own `launch` submits one array
without dependencies, and waits for it through `sacct`, which not every cluster has. So the submitting is done here.
"""

import os
import signal
import socket
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from hydra.core.singleton import Singleton
from omegaconf import OmegaConf

from tokprep.building.task_status import Outcome, Task, write_outcome
from tokprep.errors import TokprepError, few, first_line
from tokprep.runtime import slurm_queue

_CACHE_SECONDS = 5  # How long a node gets to notice a file that was just made elsewhere.

# SLURM warns of the time limit with USR2, and submitit then requeues the task. But until submitit has started up, that
# signal kills the task. These lines end the batch script, and requeue it in that case.
_REQUEUE_IF_WARNED_EARLY = """\
status=$?
if [ $status = {killed_by_warning} ] && [ ${{SLURM_RESTART_COUNT:-0}} -lt {requeues} ]; then
  scontrol requeue ${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
fi"""


class Call(NamedTuple):
    """A task, with what it takes to run it."""

    task: Task
    overrides: list[str]
    shared_paths: dict[str, str]  # What its node has to see. Each path maps to what it is, such as "the input".


def is_slurm(launcher: Any) -> bool:
    return type(launcher).__name__ == "SlurmLauncher"


def submit(launcher: Any, calls: Sequence[Call], after: Collection[Task]) -> Iterator[list[Task]]:
    """Submit one phase, to start once all tasks in `after` have succeeded. Yield each array's tasks with their ids."""
    earlier_arrays = sorted({slurm_queue.array_of(task.slurm_id) for task in after})
    after_earlier_phase = [f"afterok:{':'.join(earlier_arrays)}"] if after else []
    after_previous_array: list[str] = []  # This makes `array_width` hold for all arrays of the phase together.
    size = slurm_queue.largest_array()
    for first in range(0, len(calls), size):
        array = calls[first : first + size]
        try:
            executor = _executor(launcher, _job_name(launcher, array), after_earlier_phase + after_previous_array)
            jobs = executor.map_array(_OnNode(launcher), array, [Singleton.get_state()] * len(array))
        except Exception as error:
            raise TokprepError(
                f"SLURM refused a job: {first_line(error)}. "
                "Check that sbatch works here, and resources.partition, resources.account and resources.cpus."
            ) from error
        after_previous_array = [f"afterany:{slurm_queue.array_of(jobs[0].job_id)}"]
        yield [
            msgspec.structs.replace(call.task, slurm_id=job.job_id, array_size=len(array), log=_log_of(launcher, job))
            for call, job in zip(array, jobs, strict=True)
        ]


def _job_name(launcher: Any, array: Sequence[Call]) -> str:
    """Return a name such as "web:encode", unless the user has chosen one with `hydra.launcher.name`."""
    if launcher.params["name"] != launcher.config.hydra.job.name:
        return launcher.params["name"]
    outputs = dict.fromkeys(call.task.output.rpartition("/")[2] for call in array)
    return f"{few(outputs, 2)}:{array[0].task.phase}".replace(", ", ",")


def _log_of(launcher: Any, job: Any) -> str:
    return str(job.paths.stdout if launcher.params["stderr_to_stdout"] else job.paths.stderr)


def _executor(launcher: Any, name: str, dependencies: list[str]) -> Any:
    """Return submitit's executor with the launcher's settings, and with those that tokprep's tasks need."""
    import submitit
    from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

    settings = launcher.params | {"name": name}
    folder = settings.pop("submitit_folder")
    requeues = settings.pop("max_num_timeout")

    sbatch_options = {"requeue": True} | (settings["additional_parameters"] or {})  # A cluster may default to no.
    if dependencies:
        sbatch_options |= {"dependency": ",".join(dependencies), "kill_on_invalid_dep": "yes"}
    settings["additional_parameters"] = sbatch_options
    if cpus := settings["cpus_per_task"]:  # From SLURM 22.05 on, srun does not inherit this from sbatch.
        settings["srun_args"] = [f"--cpus-per-task={cpus}"]
    requeue = _REQUEUE_IF_WARNED_EARLY.format(killed_by_warning=128 + signal.SIGUSR2, requeues=requeues)
    settings["teardown"] = [requeue, "exit $status"]

    executor = submitit.AutoExecutor(folder, cluster="slurm", slurm_max_num_timeout=requeues)
    general_keys = OmegaConf.structured(BaseQueueConf).keys()
    executor.update_parameters(**{key if key in general_keys else f"slurm_{key}": settings[key] for key in settings})
    return executor


class _OnNode:
    """Runs a task on its node. Unlike Hydra, it exits with an error if the task fails, as dependencies go by that."""

    def __init__(self, launcher: Any) -> None:
        self._launcher = launcher

    def __call__(self, call: Call, singletons: Any) -> None:
        folder = Path(call.task.folder)
        if error := _visibility_error(call.shared_paths):
            write_outcome(folder, Outcome(error=error))
            sys.exit(f"error: {error}")
        number = int(folder.name)
        returned = self._launcher(call.overrides, "hydra.sweep.dir", number, f"job_id_for_{number}", singletons)
        if returned.return_value.error:
            sys.exit(1)

    def checkpoint(self, *arguments: Any) -> Any:
        """Return the same call again. submitit requeues a task only if it has this method."""
        import submitit

        return submitit.helpers.DelayedSubmission(self, *arguments)


def _visibility_error(shared_paths: dict[str, str]) -> str | None:
    """Return a message if this node cannot see one of the paths that the command saw."""
    if not all(map(os.path.exists, shared_paths)):
        time.sleep(_CACHE_SECONDS)
    for path, what in shared_paths.items():
        if not os.path.exists(path):
            return (
                f"The node {socket.gethostname()} cannot see {what}, {path}. It has to be on a shared file system. "
                "Move it there, or restore it if it was removed, and run the command again."
            )
    return None
