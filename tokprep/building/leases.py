"""The leases of an output, and who has to keep out of whose way.

    folder             is held briefly, to write the files that all parts share
    part-N             is held while a part runs, or while a task orders it
    PHASE-N            is held by a task of `resources.tasks`: encode-N, order-0 or write-N

Each process takes its own lease first, and only then looks at the others. So of two that must not run together, at
least one sees the other.
"""

from contextlib import AbstractContextManager

from tokprep.jobspec.resolve import ResolvedJob
from tokprep.output.plan import Plan
from tokprep.storage.lease import Busy, Lease, running
from tokprep.storage.store import OutputStore

_FOLDER = "folder"
PART = "part-"
WRITE = "write-"


def holding_folder(store: OutputStore) -> AbstractContextManager[Lease]:
    """Wait for the folder's lease, and hold it."""
    return store.holding(_FOLDER, wait=True)


def wait_for_folder(store: OutputStore) -> None:
    """Return once nobody is writing the shared files."""
    store.lease(_FOLDER, wait=True).wait_until_free()


def of_kind(store: OutputStore, prefix: str) -> list[Lease]:
    """Return the leases of all parts, or of all tasks of one phase."""
    return [store.lease(name) for name in store.lease_names() if name.startswith(prefix)]


def of_all_work(store: OutputStore) -> list[Lease]:
    """Return the leases of all parts and all tasks."""
    return [store.lease(name) for name in store.lease_names() if name != _FOLDER]


def disturbed_by_resuming(job: ResolvedJob) -> list[Lease]:
    """Return the leases that have to be free before a job that only resumes changes the plan.

    Such a job only records new dates of inputs, or new settings for damage. Other parts can keep running meanwhile.
    """
    if job.spec.parts == 1:
        return of_all_work(job.store)
    return [] if job.spec.part is None else [job.store.lease(f"{PART}{job.spec.part}")]


def running_parts(store: OutputStore) -> set[int | None]:
    """Return the parts that a living process works on. None stands for a task, which may work on any."""
    names = {store.lease(name): name for name in store.lease_names() if name != _FOLDER}
    held = [names[lease] for lease in running(names)]
    return {int(name.removeprefix(PART)) if name.startswith(PART) else None for name in held}


def check_plan_is_current(job: ResolvedJob) -> None:
    """Raise `Busy` if another command has replaced or grown the output since this job opened it."""
    job.store.refresh()
    stored = Plan.read(job.store)
    if stored is None or (stored.identity, stored.partitions) != (job.plan.identity, job.plan.partitions):
        raise Busy(f"Another job has changed the plan of {job.store}. Run this command again.")
