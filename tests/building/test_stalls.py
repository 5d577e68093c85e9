"""A task stalls, another one takes over, and the first wakes up and runs on. It must then change nothing.

The stalled task runs in a child process that claims to be on another host. It stops just before one of its operations
on files, and so after any check that it has made.
"""

import os
import signal
import socket
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from multiprocessing import RawValue
from pathlib import Path
from typing import ClassVar

import psutil
import pytest
from botocore.client import BaseClient

from tests.building.test_buckets import endpoint, real_service, remote, service  # noqa: F401
from tests.interrupting import tasks_of
from tests.support import FULL, build, contents, job, jsonl, make_texts, slow, wait_for, write
from tokprep import TokprepError
from tokprep.output.journal import Journal
from tokprep.runtime import Resources
from tokprep.sources import Files
from tokprep.transforms import Dedup

TEXTS = make_texts(80)
FILE_OPERATIONS = {"open", "os.rename", "os.remove", "os.mkdir", "os.truncate", "shutil.rmtree"}
SETTINGS = {"shard_tokens": 3000, "val_fraction": 0.2, "workers": 1}


@pytest.fixture(autouse=True)
def _corpus_and_short_leases(_work_in_tmp_path, shrink):
    for number in range(4):
        write(f"d/{number}.jsonl", jsonl(TEXTS[15 * number : 15 * number + 35]) + b"broken\n")
    shrink(cleaning_window_documents=9, cleaning_window_tokens=10_000)
    shrink(lease_seconds=0.5, heartbeat_seconds=0.1, bucket_heartbeat_seconds=0.1, slots_per_worker=0)
    shrink(chunk_bytes=2000, slice_bytes=2000, step_bytes=2000)
    yield
    while StalledTask.started:
        StalledTask.started.pop().kill()


def source():
    return Files(path="d", on_error="skip")


class StalledTask:
    """Runs a task in a child process until the n-th operation after it has taken its lease, and stops it there."""

    started: ClassVar = []

    def __init__(self, run, at_operation, lease_name):
        self._operations = RawValue("i", 0)
        self._at_operation = at_operation
        self._lease_name = lease_name
        child = os.fork()
        if not child:
            try:
                self._run_counting(run)
            finally:
                os._exit(0)
        self._process = psutil.Process(child)
        self.started.append(self)
        wait_for(lambda: self._operations.value >= at_operation or self._process.status() == psutil.STATUS_ZOMBIE)
        self.had_stalled = self._operations.value >= at_operation  # If not, it has come to its end.
        self._signal_all(signal.SIGSTOP)

    def run_on(self):
        """Wake the task, and wait until it has ended."""
        if not self._process.is_running():
            return
        self._operations.value = -1000
        self._signal_all(signal.SIGCONT)
        self._process.wait(60)

    def kill(self):
        if self._process.is_running():
            self._signal_all(signal.SIGKILL)
            self._process.wait(60)

    def _signal_all(self, number):
        for process in [self._process, *self._process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _run_counting(self, run):
        socket.gethostname = lambda: "elsewhere"
        make_api_call = BaseClient._make_api_call

        def counted_request(client, operation, parameters):
            self._count(parameters.get("Key", ""))
            return make_api_call(client, operation, parameters)

        def on_audit_event(event, arguments):
            if event in FILE_OPERATIONS and (isinstance(arguments[0], int) or "/.tokprep" in str(arguments[0])):
                self._count(str(arguments[0]))

        BaseClient._make_api_call = counted_request
        sys.addaudithook(on_audit_event)
        run()

    def _count(self, name):
        operations = self._operations
        if operations.value < 0 or "/locks/" in name or "/leases/" in name:
            return
        if operations.value or f"-{self._lease_name}." in name or name.endswith("@0"):
            operations.value += 1
        while operations.value >= self._at_operation:
            time.sleep(0.005)


def files_of_successor():
    """Return all files in the output and in the scratch folder, except for leases."""
    paths = [*Path("out").rglob("*"), *Path("scratch").rglob("*")]
    return {path: path.read_bytes() for path in paths if path.is_file() and "locks" not in path.parts}


@contextmanager
def waking_in_the_middle(stalled):
    """Let the stalled task run on at the successor's second commit, or else at the end. Check what that changes."""
    commits = count(1)
    append = Journal.append
    earlier_children = set(psutil.Process().children())
    woken = []

    def wake():
        successors = set(psutil.Process().children()) - earlier_children  # They must not write meanwhile.
        for worker in successors:
            worker.suspend()
            wait_for(lambda worker=worker: worker.status() == psutil.STATUS_STOPPED)
        before = files_of_successor()
        stalled.run_on()
        woken.append(before.items() <= files_of_successor().items() and not new_work_files(before))
        for worker in successors:
            worker.resume()

    def appending(journal, *lines):
        if next(commits) == 2:
            wake()
        append(journal, *lines)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Journal, "append", appending)
        yield
    if not woken:
        wake()
    assert woken == [True]


def new_work_files(before):
    return [path for path in files_of_successor().keys() - before.keys() if path.parts[0] == "out"]


def operations_to_try(step):
    return count(2, step if FULL else 6 * step)


def with_scratch(one):
    return replace(one, resources=Resources(workers=1, scratch="scratch"))


@slow
@pytest.mark.parametrize("division", [{"transform": [Dedup()]}, pytest.param({"parts": 2, "part": 1}, marks=slow)])
def test_a_stalled_build_or_part(division):
    settings = {"source": source(), **SETTINGS, **division}
    whole = settings | {"part": None}
    expected = contents(build(out="expected", **whole))
    for at_operation in operations_to_try(47):
        stalled = StalledTask(with_scratch(job(**settings)).run, at_operation, f"part-{division.get('part', 0)}")
        with waking_in_the_middle(stalled):
            with_scratch(job(**settings)).run()
        assert contents(build(**whole)) == expected, at_operation
        assert [path.name for path in Path("out").glob(".*")] == [".tokprep"]
        if not stalled.had_stalled:
            break
        Path("out").rename(f"out{at_operation}")
    assert at_operation > 100


@slow
@pytest.mark.parametrize(("index", "lease_name"), [(0, "encode-0"), (1, "part-0"), (2, "write-1")])
def test_a_stalled_task_of_each_phase(index, lease_name):
    """The input is so small that one task encodes it. The ordering is stalled while it holds the part's lease."""
    settings = {"source": source(), "transform": [Dedup()], "shuffle": "global", **SETTINGS}
    expected = contents(build(out="expected", **settings))
    for at_operation in operations_to_try(5 if index == 0 else 23):
        tasks = tasks_of(job(**settings), 2)
        for task in tasks[:index]:
            task()
        stalled = StalledTask(tasks[index], at_operation, lease_name)
        with waking_in_the_middle(stalled):
            tasks[index]()
        for task in tasks[index + 1 :]:
            task()
        assert contents("out") == expected, at_operation
        if not stalled.had_stalled:
            break
        Path("out").rename(f"out{at_operation}")
    assert at_operation > 10


@slow
@pytest.mark.parametrize("endpoint", ["moto"], indirect=True)
@pytest.mark.parametrize("shares_the_disk", [True, False])
def test_a_stalled_build_in_a_bucket(remote, shares_the_disk):  # noqa: F811
    settings = {"source": source(), "transform": [Dedup()], **SETTINGS}
    expected = contents(build(out="expected", **settings))
    for at_operation in (3, 60, 140):
        remote = type(remote)()
        first = job(out=remote.url, **settings)
        stalled = StalledTask((first if shares_the_disk else with_scratch(first)).run, at_operation, "none")
        append = Journal.append

        def waking_then_failing(journal, *lines, stalled=stalled, append=append, commits=count(1)):  # noqa: B008
            if (commit := next(commits)) == 4:
                stalled.run_on()
            if commit == 6:
                raise TokprepError("stopped")
            append(journal, *lines)

        # The successor fails too, so that a third job has to go on from what is in the bucket.
        with pytest.MonkeyPatch.context() as patch, suppress(TokprepError):
            patch.setattr(Journal, "append", waking_then_failing)
            first.run()
        stalled.run_on()
        first.run()
        assert remote.contents() == expected, at_operation
