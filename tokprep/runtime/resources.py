"""The settings for what a job may use: workers, connections, scratch space and cluster nodes."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tokprep.settings import PATH, TEXT, absolute, count
from tokprep.sizes import DEFAULT_SIZES, Sizes

_DEFAULT_CONNECTIONS_PER_WORKER = 8
_MAX_DEFAULT_CONNECTIONS = 512


@dataclass(kw_only=True)
class Resources:
    """What a job may use on its machine. It changes no byte of the output, so a job can resume with other resources.

    Args:
        workers: The number of worker processes. "auto" takes the CPUs that the affinity mask, the cgroup and SLURM
            allow, divided by `jobs`.
        jobs: How many jobs share this machine.
        scratch: A folder for temporary files, in which variables such as `$TMPDIR` are expanded. By default they go
            into the output folder.
        tasks: The number of tasks over which the command line spreads one job.
        connections: How many downloads all workers together may have in flight. "auto" is 8 for each worker, and at
            most 512.

    Examples:
        >>> from tokprep import Job
        >>> from tokprep.sources import Files
        >>> job = Job(source=Files(path="data/"), resources=Resources(workers=4, scratch="$TMPDIR"))
    """

    workers: int | str = "auto"
    jobs: int = 1
    scratch: str | None = field(default=None, metadata=PATH)
    tasks: int = 1
    connections: int | str = "auto"

    def __post_init__(self) -> None:
        self.jobs = count("resources.jobs", self.jobs)
        self.tasks = count("resources.tasks", self.tasks)
        if self.workers != "auto":
            self.workers = count("resources.workers", self.workers)
        if self.connections != "auto":
            self.connections = count("resources.connections", self.connections)

    @property
    def worker_count(self) -> int:
        """The number of workers, with "auto" resolved for this machine."""
        if self.workers == "auto":
            return max(usable_cpus() // self.jobs, 1)
        return int(self.workers)

    @property
    def connections_for_a_worker(self) -> int:
        """Each worker's share of the connections, which is at least 1."""
        workers = self.worker_count
        if self.connections == "auto":
            total = min(_DEFAULT_CONNECTIONS_PER_WORKER * workers, _MAX_DEFAULT_CONNECTIONS)
        else:
            total = int(self.connections)
        return max(total // workers, 1)

    @property
    def memory_bytes(self) -> int:
        """The memory that the job may use."""
        return usable_memory() // self.jobs

    @property
    def scratch_folder(self) -> Path | None:
        """The absolute path of `scratch` on this machine, or None if it is not set."""
        # Variables are expanded here and not at submission, as `$TMPDIR` differs from node to node.
        return Path(absolute(os.path.expandvars(self.scratch))) if self.scratch else None

    @property
    def sizes(self) -> Sizes:
        """The sizes of the job's buffers and batches. Tests override this to make them small."""
        return DEFAULT_SIZES


@dataclass(kw_only=True)
class Slurm(Resources):
    """What each task of a job requests from SLURM, besides the arguments of `Resources`.

    Only the command line submits tasks. In Python, `Job.run` always runs on the current machine.

    Args:
        partition: The SLURM partition, or None for the cluster's default.
        account: The account to charge, or None for the user's default.
        time_min: The time limit of a task, in minutes.
        cpus: The CPUs of a task.
        mem_gb: The memory of a task, in gigabytes. Allow 0.5 for each worker, and 1 more.
        array_width: How many tasks may run at once.
        requeues: How many times a task that runs out of time is queued again. It resumes where it stopped.

    Examples:
        ```sh
        tokprep source=fineweb resources=slurm resources.tasks=16 resources.cpus=8 resources.partition=cpu
        ```
    """

    partition: str | None = field(default=None, metadata=TEXT)
    account: str | None = field(default=None, metadata=TEXT)
    time_min: int = 240
    cpus: int | None = 4
    mem_gb: int | None = 8
    array_width: int = 64
    requeues: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("time_min", "cpus", "mem_gb", "array_width"):
            value = getattr(self, key)
            if value is not None:
                count(f"resources.{key}", value)  # This only checks it. Hydra's launcher reads it from the config.

    @property
    def memory_bytes(self) -> int:
        return min(self.mem_gb * 10**9, usable_memory()) if self.mem_gb else usable_memory()


def usable_memory() -> int:
    """Return the bytes of memory that this process may use: the least that the machine, a container and SLURM allow."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, ValueError):  # It holds "max" if there is no limit.
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_MEM_PER_NODE"]) << 20)
    return min(limit for limit in limits if limit > 0)  # To SLURM, 0 means the whole node.


def usable_cpus() -> int:
    """Return how many CPUs this process may use: the least of what its affinity mask, cgroup and SLURM allow."""
    limits = cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    else:
        limits.append(os.cpu_count() or 1)
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ["SLURM_CPUS_ON_NODE"]))
    return max(min(limits), 1)


def cgroup_limits(membership: Path, root: Path) -> list[int]:
    """Return the CPU quotas of a process's cgroup and of those above it, rounded up to whole CPUs.

    Args:
        membership: The file that lists the process's cgroups, in lines such as `2:cpu,cpuacct:/a/b`. A line of
            cgroups version 2 names no controllers, as in `0::/a/b`.
        root: The folder where the cgroups are mounted.
    """
    if not membership.exists():
        return []
    limits = []
    for line in membership.read_text().splitlines():
        _, controllers, group_name = line.split(":", 2)
        if not controllers:
            file_names = ["cpu.max"]
        elif "cpu" in controllers.split(","):
            file_names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(group_name.lstrip("/"))
        for level in (group, *group.parents):
            if limit := _read_cpu_quota([root / controllers / level / name for name in file_names]):
                limits.append(limit)
    return limits


def _read_cpu_quota(files: list[Path]) -> int | None:
    """Return the CPUs allowed by files that together hold a quota and its period, or None if there is no quota."""
    try:
        words = " ".join(file.read_text() for file in files).split()
        quota, period = map(int, words)
    except (OSError, ValueError):  # Version 2 writes "max" for no quota.
        return None
    return math.ceil(quota / period) if quota > 0 else None
