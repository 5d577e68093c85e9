"""What a job may use. None of it has any effect on the bytes."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tokprep.settings import absolute, count

_CONNECTIONS_FOR_A_WORKER, _MOST_CONNECTIONS = 8, 512


@dataclass(kw_only=True)
class Resources:
    workers: int | str = "auto"
    jobs: int = 1  # that share this machine
    scratch: str | None = None
    tasks: int = 1  # over which the command line spreads one job
    connections: int | str = "auto"  # downloads in flight, of all workers together

    def __post_init__(self) -> None:
        self.jobs, self.tasks = count("resources.jobs", self.jobs), count("resources.tasks", self.tasks)
        if self.workers != "auto":
            self.workers = count("resources.workers", self.workers)
        if self.connections != "auto":
            self.connections = count("resources.connections", self.connections)

    @property
    def worker_count(self) -> int:
        return max(usable_cpus() // self.jobs, 1) if self.workers == "auto" else int(self.workers)

    @property
    def connections_for_a_worker(self) -> int:
        workers = self.worker_count
        usual = min(_CONNECTIONS_FOR_A_WORKER * workers, _MOST_CONNECTIONS)
        return max((usual if self.connections == "auto" else int(self.connections)) // workers, 1)

    @property
    def scratch_folder(self) -> Path | None:
        # Variables are expanded here and not at submission, as `$TMPDIR` differs from node to node.
        return Path(absolute(os.path.expandvars(self.scratch))) if self.scratch else None


@dataclass(kw_only=True)
class Slurm(Resources):
    """The request for each task. Hydra's launcher reads it from the config."""

    partition: str | None = None
    account: str | None = None
    time_min: int = 240
    cpus: int | None = 4
    mem_gb: int | None = 8
    array_width: int = 64
    requeues: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("time_min", "cpus", "mem_gb", "array_width"):
            if getattr(self, key) is not None:
                count(f"resources.{key}", getattr(self, key))


def usable_cpus() -> int:
    """The least of what the affinity mask, the cgroup and SLURM allow."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ["SLURM_CPUS_ON_NODE"]))
    return max(min(limits + cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))), 1)


def cgroup_limits(membership: Path, root: Path) -> list[int]:
    """The CPU quotas of this process's cgroup and of those above it, in either version of cgroups."""
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for level in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            with suppress(OSError, ValueError):  # there is no quota
                quota, period = " ".join((root / controllers / level / file).read_text() for file in files).split()
                if int(quota) > 0:
                    limits.append(math.ceil(int(quota) / int(period)))
    return limits
