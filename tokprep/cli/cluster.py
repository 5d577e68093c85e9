"""Seeing a launch through when the launcher gives up on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokprep.errors import TokprepError, first_line, log


@contextmanager
def watching(launcher: Any, logs: Path, tasks: int) -> Iterator[dict[int, str]]:
    """Gives, for each task that ended without an outcome, what is known of its end.

    Hydra's submitit launcher raises at the first task that was killed, while the others may still be running.
    """
    trouble: dict[int, str] = {}
    on_slurm = type(launcher).__name__ == "SlurmLauncher"
    if on_slurm:
        log.info(f"Submitting {tasks} task(s) to SLURM; their logs go to {logs / '.submitit'}.")
        log.info("They go on if this command is stopped. Run it again later to see how they ended.")
    try:
        yield trouble
    except Exception as error:
        jobs = _submitted(launcher, logs) if on_slurm else []
        if on_slurm and not jobs:
            raise TokprepError(
                f"SLURM took no job: {first_line(error)}. "
                "Check that sbatch works here, and resources.partition, resources.account and resources.cpus."
            ) from error
        for number, job in enumerate(jobs):
            job.wait()
            trouble[number] = (
                f"SLURM job {job.job_id} ended as {job.state} (see {job.paths.stderr}); run the same command to go on"
            )
        for number in range(len(jobs), tasks):
            trouble[number] = f"the launcher stopped ({first_line(error)}); run the same command to go on"


def _submitted(launcher: Any, logs: Path) -> list[Any]:
    import submitit

    names = (path.name.removesuffix("_submitted.pkl") for path in logs.glob(".submitit/*/*_submitted.pkl"))
    ids = sorted(
        (name for name in names if name.replace("_", "").isdigit()), key=lambda name: [*map(int, name.split("_"))]
    )
    return [submitit.SlurmJob(launcher.params["submitit_folder"], job_id) for job_id in ids]
