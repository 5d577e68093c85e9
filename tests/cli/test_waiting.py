"""What the command shows while tasks run, under `resources=parallel`. tests/cluster has the same for SLURM."""

import os
import pty
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.gated import Gated
from tests.support import ROOT, build, cli, command, contents, inspect, make_texts, slow, wait_for, write

GATED = (
    *("source.path=a.jsonl", "source._target_=tests.gated.Gated", "tokenizer=bytes", "sink.shard_tokens=20k"),
    *("resources=parallel", "resources.workers=1", "output_dir=out"),
)


@pytest.fixture
def start():
    """A function that starts a job which pauses until the file `open` exists. It prints to the file of a given name."""
    write("a.jsonl", make_texts(6000))
    processes = []

    def start(log_name, *arguments):
        with open(log_name, "w") as log:
            environment = os.environ | {"PYTHONPATH": str(ROOT)}
            processes.append(subprocess.Popen(command(*GATED, *arguments), stdout=log, stderr=log, env=environment))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def wait_to_say(log_name, text):
    wait_for(lambda: text in Path(log_name).read_text())


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@slow
def test_the_same_command_joins_the_wait_and_inspect_knows_of_the_tasks(start):
    first = start("first", "resources.tasks=2")
    wait_to_say("first", "out: encode (1/4), 0 queued, 1 running, 1 done; ")
    report = inspect("out")
    assert report["running"]
    assert report["tasks"] == {"phase": "encode", "queued": 0, "running": 1, "done": 1, "failed": 0}

    second = start("second", "resources.tasks=2")
    wait_to_say("second", "Joining the wait for 6 tasks of an earlier command.")
    wait_to_say("second", "out: encode (1/4), 0 queued, 1 running, 1 done; ")
    Path("open").touch()
    assert (first.wait(200), second.wait(200)) == (0, 0)
    assert re.search(r"1 done; \d+%, [\d.]+[kM] tokens read", Path("second").read_text())
    assert len(list(Path("outputs/logs").glob("*/*/outcome.json"))) == 6
    assert contents("out") == contents(build(Gated(path="a.jsonl"), "local", shard_tokens=20_000))


@slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=slow)], ids=["kill", "term"])
def test_tasks_end_with_their_command(stop, start):
    launcher = start("log", "resources.tasks=2")
    wait_for(lambda: len(list(Path("outputs/logs").glob("*/*/task.log"))) == 2)
    wait_to_say("log", "1 running, 1 done")
    children = psutil.Process(launcher.pid).children(recursive=True)
    assert len(children) >= 3  # Two processes for tasks, and the worker of the one that is paused.
    launcher.send_signal(stop)
    launcher.wait(60)
    wait_for(lambda: all(map(has_ended, children)), seconds=30)
    report = inspect("out")
    assert (report["running"], report["tasks"]) == (False, None)


@slow
def test_a_killed_task_keeps_its_little_work(start):
    launcher = start("log", "resources.tasks=2", "resources.jobs=2")
    wait_to_say("log", "1 running, 1 done")
    for child in psutil.Process(launcher.pid).children():
        if child.children():  # Only the paused task has a worker.
            child.kill()
    assert launcher.wait(200) == 1
    assert "run the same command to go on" in Path("log").read_text()
    assert list(Path("out/.tokprep/store-0").glob("*/*"))


@slow
def test_a_task_that_fails_by_itself_leaves_no_folder_whatever_its_message_advises():
    write("a.jsonl", ["hello"])
    write("failing.py", b"def fail(text):\n    raise ValueError('no')\n")
    settings = ("source.path=a.jsonl", "tokenizer=bytes", "transform.mine._target_=failing.fail")
    done = cli("resources=parallel", *settings, "output_dir=out", ok=False, env={"PYTHONPATH": os.getcwd()})
    assert "run the same command to go on" in done.stdout
    assert not Path("out").exists()


@slow
@pytest.mark.parametrize("jobs", [1, pytest.param(2, marks=slow)])
def test_a_failure_is_shown_once_with_its_log_and_the_later_phases_do_not_run(jobs):
    write("a.jsonl", b'{"text": "hello"}\nbroken\n')
    settings = ("source.path=a.jsonl", "tokenizer=bytes", "resources.tasks=2", f"resources.jobs={jobs}")
    done = cli("resources=parallel", *settings, "output_dir=out", ok=False)
    (log,) = re.findall(r"error: out, order 0: .*line 2: broken JSON.*\n.* Its log is (\S+)", done.stderr)
    assert "broken JSON" in Path(log).read_text()
    assert done.stderr.count("error: out, ") == 1
    assert "line 2: broken JSON" in done.stdout
    assert len(list(Path("outputs/logs").glob("*/*/task.log"))) == 2  # Of the one encoding task, and of the ordering.


@slow
def test_a_terminal_keeps_one_status_line_and_is_left_clean():
    write("a.jsonl", make_texts(6000))
    terminal, its_other_end = pty.openpty()
    line = command(*GATED, "resources.jobs=1")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "COLUMNS": "30", "LINES": "24"}
    with subprocess.Popen(line, stdout=its_other_end, stderr=its_other_end, env=environment) as process:
        os.close(its_other_end)
        received = b""
        with suppress(OSError):  # This is how Linux says that the other end is closed.
            while chunk := os.read(terminal, 4096):
                received += chunk
                if received.count(b"1 run") >= 2:
                    Path("open").touch()
    os.close(terminal)
    assert process.returncode == 0
    text = received.decode()
    assert "out: build, 0 queued, 1 runni\r\n" in text  # It is cut to the terminal's width.
    left_on_screen = re.sub(r"[^\n\x1b]*\r\n\r\x1b\[1A\x1b\[J", "", text)  # A line, and the codes that erase it.
    assert [line.split()[0] for line in left_on_screen.splitlines()[:2]] == ["Launched", "Finished"]
