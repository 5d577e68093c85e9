"""Running jobs as tasks, and killing them."""

import os
import signal
from dataclasses import replace
from functools import partial
from multiprocessing import RawValue
from pathlib import Path

from tests import support
from tokprep.building import tasks
from tokprep.building.assigning import assign_encoding
from tokprep.building.opening import open_folder
from tokprep.pipeline.workers.encode import ChunkEncoder


def crashes(run, at_step, *, workers_too=False, durable=((os, "fsync"), (os, "replace"))):
    """Run in a child that is killed just before its n-th durable step. Says whether it came to that."""
    if not (child := os.fork()):
        steps, owner = RawValue("i", 0), os.getpid()

        def deadly(function):
            def step(*arguments, **keywords):
                if workers_too or os.getpid() == owner:
                    steps.value += 1
                    if steps.value == at_step and owner in (os.getpid(), os.getppid()):
                        os.kill(owner, signal.SIGKILL)
                return function(*arguments, **keywords)

            return step

        for holder, name in durable:
            setattr(holder, name, deadly(getattr(holder, name)))
        try:
            run()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def tasks_of(job, count):
    """What a command with `resources.tasks` does, as a function for each task, in an order that may come about."""
    spread = replace(job, resources=replace(job.resources, tasks=count))
    encoders = assign_encoding(open_folder(spread, job.folder), count)
    calls = [(tasks.encode, task) for task in reversed(range(encoders))] + [(tasks.order, 0)]
    calls += [(tasks.write, task) for task in reversed(range(count))]
    return [lambda step=step, task=task: step(spread, job.folder, task) for step, task in calls] + [job.run]


def run_as_tasks(job, count):
    for step in tasks_of(job, count):
        step()
    return job.folder


def crash_and_finish(settings, attempts, tasks):
    """Each attempt has its workers, its tasks and the step at which it is killed. A last run is left to finish."""

    def run(workers, count):
        one = support.job(workers=workers, **settings)
        return run_as_tasks(one, count) if count > 1 else one.run()

    for workers, count, step in attempts:
        crashes(partial(run, workers, count), step, workers_too=True)
    run(2, tasks)


def count_encoding(monkeypatch):
    """Gives a function that tells how many records the workers have encoded since it was last called."""
    tally, encode = Path("encoded").absolute(), ChunkEncoder.encode
    tally.write_bytes(b"")

    def counting(self, source, texts, table):
        with tally.open("ab") as file:
            file.write(b"." * len(texts))
        return encode(self, source, texts, table)

    def take():
        count = len(tally.read_bytes())
        tally.write_bytes(b"")
        return count

    monkeypatch.setattr(ChunkEncoder, "encode", counting)
    return take
