"""Running a job as separate tasks, killing it at a chosen step, and counting the work that it does again."""

import os
import signal
from dataclasses import replace
from functools import partial
from multiprocessing import RawValue
from pathlib import Path

from tests import support
from tokprep.building.apply import open_output
from tokprep.building.part import parts_with_work
from tokprep.building.schedule import PART_PHASE, phases_of, run_task
from tokprep.job import store_of
from tokprep.pipeline.workers.encode import ChunkEncoder

DURABLE_STEPS = ((os, "fsync"), (os, "replace"))


def crashes(run, at_step, *, workers_too=False, durable=DURABLE_STEPS):
    """Call `run` in a child process, which is killed just before its n-th step. Return whether it came that far.

    A step is a call of one of the functions in `durable`. With `workers_too`, the workers' calls count as well.
    """
    child = os.fork()
    if not child:
        try:
            _die_at_step(at_step, durable, workers_too)
            run()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def _die_at_step(at_step, functions, workers_too):
    steps = RawValue("i", 0)  # The workers share it.
    job_process = os.getpid()

    def deadly(function):
        def step(*arguments, **keywords):
            if workers_too or os.getpid() == job_process:
                steps.value += 1
                if steps.value == at_step and job_process in (os.getpid(), os.getppid()):
                    os.kill(job_process, signal.SIGKILL)
            return function(*arguments, **keywords)

        return step

    for holder, name in functions:
        setattr(holder, name, deadly(getattr(holder, name)))


def tasks_of(job, count):
    """Return a function for each task of the job with `resources.tasks=count`, in an order in which they may run.

    These are the encoding tasks, the ordering, the writing tasks, and last an ordinary build.
    """
    spread = replace(job, resources=replace(job.resources, tasks=count))
    resolved = open_output(spread, store_of(spread)).job
    parts = parts_with_work(resolved, spread.part) if resolved else []
    phases = phases_of(resolved, parts) if parts else []
    tasks = [task for phase in phases for task in reversed(phase)]
    calls = [partial(run_task, spread, store_of(spread), task) for task in tasks if task.phase != PART_PHASE]
    return [*calls, replace(job, overwrite=False).run]


def run_as_tasks(job, count):
    """Run all of a job's tasks in turn, and return its folder."""
    for task in tasks_of(job, count):
        task()
    return job.folder


def crash_and_finish(settings, attempts, tasks):
    """Kill a job once for each attempt, and then let it finish with so many tasks.

    An attempt is a number of workers, a number of tasks, and the step at which to kill it.
    """

    def run(workers, count):
        job = support.job(workers=workers, **settings)
        return run_as_tasks(job, count) if count > 1 else job.run()

    for workers, count, step in attempts:
        crashes(partial(run, workers, count), step, workers_too=True)
    run(2, tasks)


def count_encoding(monkeypatch):
    """Return a function that tells how many records the workers have encoded since it was last called."""
    tally = Path("encoded").absolute()  # It gets a byte for each record.
    tally.write_bytes(b"")
    encode = ChunkEncoder.encode

    def counting(self, read, chunk):
        with tally.open("ab") as file:
            file.write(b"." * len(chunk.texts))
        return encode(self, read, chunk)

    def take():
        count = len(tally.read_bytes())
        tally.write_bytes(b"")
        return count

    monkeypatch.setattr(ChunkEncoder, "encode", counting)
    return take
