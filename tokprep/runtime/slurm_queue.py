"""Asks SLURM about this user's jobs and about its limits. This needs `squeue` and `scontrol`, and no accounting."""

import os
import re
import shutil
import subprocess
from typing import NamedTuple

from tokprep.errors import TokprepError, first_line

_DEFAULT_ARRAY_SIZE = 1001
_COLUMNS = ("JobArrayID", "State", "RestartCnt", "NodeList", "Reason")
_COLUMN_WIDTH = 80

_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_FAILED = {"BOOT_FAIL", "CANCELLED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}


class SlurmJob(NamedTuple):
    """What `squeue` says of a job, or of one element of an array."""

    state: str  # SLURM's own word, such as "PENDING".
    requeues: int
    node: str  # It is empty unless the job has started.
    reason: str  # Why it waits, such as "Resources".

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def has_succeeded(self) -> bool:
        return self.state == "COMPLETED"

    @property
    def has_failed(self) -> bool:
        return self.state in _FAILED


def is_installed() -> bool:
    """Return whether this machine has SLURM's commands."""
    return shutil.which("squeue") is not None


def jobs() -> dict[str, SlurmJob]:
    """Return this user's jobs by id, also those in hidden partitions. A job that has ended is known for minutes."""
    layout = ",".join(f"{column}:{_COLUMN_WIDTH}" for column in _COLUMNS)
    listing = _ask("squeue", "--me", "--all", "--states=all", "--array", "--noheader", f"--Format={layout}")
    starts = range(0, len(_COLUMNS) * _COLUMN_WIDTH, _COLUMN_WIDTH)
    jobs_by_id = {}
    for line in listing.splitlines():
        job_id, state, requeues, node, reason = (line[start : start + _COLUMN_WIDTH].strip() for start in starts)
        jobs_by_id[job_id] = SlurmJob(state, int(requeues), node, "" if reason == "None" else reason)
    return jobs_by_id


def largest_array() -> int:
    """Return how many elements a job array may have."""
    config = _ask("scontrol", "show", "config")
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks) *= *(\d+)", config)
    return max(min(map(int, limits), default=_DEFAULT_ARRAY_SIZE), 1)


def array_of(job_id: str) -> str:
    """Return the id that stands for a job's whole array.

    >>> array_of("41_7"), array_of("42")
    ('41', '42')
    """
    return job_id.partition("_")[0]


def _ask(*command: str) -> str:
    # A user's defaults, such as SQUEUE_PARTITION, would hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        cause = first_line(Exception(getattr(error, "stderr", None) or error))
        raise TokprepError(
            f"{command[0]} failed: {cause}. Run the command again where SLURM's commands work; "
            "any tasks that were submitted go on."
        ) from None
