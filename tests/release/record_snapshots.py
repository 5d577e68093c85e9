"""Record the snapshots of the format in which this checkout begins new outputs.

    python -m tests.release.record_snapshots

It writes them to tests/fixtures/begun_in_format_N, and leaves alone those that are there already. Run it when a new
format is released. To add a case for an older format, copy tests/release and tests/fixtures into a checkout of its
release, and run it there. Format 2 was recorded with commit ebb67bc.
"""

import json
import multiprocessing
import os
import shutil
import signal
import socket
import tarfile
import uuid
from contextlib import chdir, contextmanager

import boto3
from botocore.client import BaseClient

from tests.interrupting import tasks_of
from tests.release import snapshots
from tests.release.snapshots import RECORDED_FOLDER, Stop
from tests.standin_s3 import standin_s3

OUTPUT = RECORDED_FOLDER / "out"


@contextmanager
def work_folder():
    """Work in a new folder that holds the inputs, and remove it afterwards."""
    RECORDED_FOLDER.mkdir()
    try:
        snapshots.write_inputs(RECORDED_FOLDER)
        with chdir(RECORDED_FOLDER):
            yield
    finally:
        shutil.rmtree(RECORDED_FOLDER)


def kill_when(is_time, run, holder, function_name):
    """Call `run` in a child process, and kill that after the first call of a function at which `is_time` is true."""
    function = getattr(holder, function_name)

    def run_until_killed():
        job_process = os.getpid()

        def deadly(*arguments):
            result = function(*arguments)
            if os.getpid() == job_process and is_time(*arguments):
                os.kill(job_process, signal.SIGKILL)
            return result

        setattr(holder, function_name, deadly)
        run()

    child = multiprocessing.get_context("fork").Process(target=run_until_killed)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL


def kill_after_shards(count, run):
    """Kill a run in a local folder when it has published `count` more shards."""

    def shard_count():
        return len(list(OUTPUT.glob("index/**/*.segments")))

    wanted = shard_count() + count
    kill_when(lambda *_: shard_count() >= wanted, run, os, "fsync")


def kill_after_uploads(count, run):
    """Kill a run in a bucket when it has journalled `count` shards there."""
    pieces = []

    def is_time(client, operation, parameters):
        if operation == "PutObject" and "/journal@" in parameters["Key"]:
            pieces.append(parameters["Key"])
        return len(pieces) >= count

    kill_when(is_time, run, BaseClient, "_make_api_call")


def run_up_to(stop, case):
    """Run a case as far as `stop`, and leave what it has stored in `out/`."""
    output = OUTPUT
    if case.in_bucket:
        bucket = uuid.uuid4().hex
        boto3.client("s3").create_bucket(Bucket=bucket)
        output = f"s3://{bucket}/out"
    if case.earlier:
        snapshots.job(RECORDED_FOLDER / "earlier", case.earlier).run()
    if case.grown_from:
        snapshots.job(output, case.settings | case.grown_from).run()

    job = snapshots.job(output, case.settings, workers=1)
    if stop is Stop.FINISHED:
        job.run()
    elif stop is Stop.KILLED and case.in_bucket:
        kill_after_uploads(case.shards_before_kill, job.run)
    elif stop is Stop.KILLED:
        kill_after_shards(case.shards_before_kill, job.run)
    else:
        run_tasks_up_to(stop, case, job)
    if case.in_bucket:
        snapshots.download(boto3.client("s3"), bucket, RECORDED_FOLDER)
        shutil.rmtree(OUTPUT / ".tokprep/leases", ignore_errors=True)  # A test would have to wait until they run out.
    assert (OUTPUT / "manifest.json").exists() == (stop is Stop.FINISHED)


def run_tasks_up_to(stop, case, job):
    """Run the phases of `resources.tasks=3` in turn, as far as `stop`."""
    *encoders, order, first_writer, second_writer, _, _ = tasks_of(job, 3)
    for encode in encoders:
        encode()
    if stop is not Stop.ENCODED:
        order()
    if stop is Stop.WRITING:
        first_writer()
        kill_after_shards(case.shards_before_kill, second_writer)


def pack(archive):
    """Archive the work folder, without owners and dates."""

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "w:xz") as files:
        for name in ("data", "earlier", "out"):
            if (RECORDED_FOLDER / name).exists():
                files.add(RECORDED_FOLDER / name, name, filter=anonymous)


def record(name, case):
    """Store a case's snapshot, and the result of running it without a break."""
    with work_folder():
        run_up_to(Stop.FINISHED, case)
        result = snapshots.result_of(OUTPUT)
    target = snapshots.FIXTURES / f"begun_in_format_{result['format_version']}"
    target.mkdir(exist_ok=True)
    results_path = target / "results.json"
    results = json.loads(results_path.read_bytes()) if results_path.exists() else {}
    if name in results:
        return
    with work_folder():
        run_up_to(case.stop, case)
        pack(target / f"{name}.tar.xz")
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in (results | {name: result}).items()]
    results_path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    socket.gethostname = lambda: snapshots.RECORDED_HOST
    with standin_s3() as (endpoint, _):
        os.environ.update(snapshots.bucket_environment(endpoint))
        for name, case in snapshots.cases(RECORDED_FOLDER).items():
            record(name, case)


if __name__ == "__main__":
    main()
