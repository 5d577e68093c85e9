"""Commands whose output nobody reads, as after `| head -1`."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support import build, command, make_texts, slow, texts_in, write

TEXTS = make_texts(20)
SOURCE = ("source.path=a.jsonl", "tokenizer=bytes")


@pytest.fixture(autouse=True)
def _output():
    build(write("a.jsonl", TEXTS))


def run_unread(*arguments, streams=("stdout",)):
    """Run a command with some of its streams going into a pipe whose reader has gone."""
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        targets = {"stderr": subprocess.PIPE} | dict.fromkeys(streams, pipe)
        return subprocess.run(command(*arguments), text=True, timeout=240, **targets)


@slow
@pytest.mark.thinned
@pytest.mark.parametrize(
    "arguments",
    [
        "action=inspect output_dir=out",
        "action=verify output_dir=out json=true",
        "action=search text=river output_dir=out",
        "action=plan source.path=a.jsonl tokenizer=bytes",
        "source.path=a.jsonl tokenizer=bytes output_dir=new",
        "--help",
        "--cfg job",
    ],
)
def test_a_closed_stdout_is_no_error(arguments):
    done = run_unread(*arguments.split())
    assert done.returncode == 0
    assert "error" not in done.stderr.lower() and "pipe" not in done.stderr


@slow
@pytest.mark.parametrize("launcher", ["local", pytest.param("parallel", marks=slow)])
def test_a_sweep_runs_all_of_its_jobs_without_a_reader(launcher):
    arguments = (*SOURCE, "max_docs=2,3", "output_dir=first${max_docs}", f"resources={launcher}", "-m")
    assert run_unread(*arguments, streams=("stdout", "stderr")).returncode == 0
    assert (texts_in("first2"), texts_in("first3")) == (TEXTS[:2], TEXTS[:3])


@slow
def test_damage_is_still_an_error_without_a_reader():
    Path("out/train_000000.npy").write_bytes(b"lost")
    done = run_unread("action=verify", "output_dir=out")
    assert done.returncode == 1
    assert "train_000000.npy" in done.stderr


@slow
def test_a_job_runs_with_both_streams_closed_from_the_start():
    subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "sh", *command(*SOURCE, "output_dir=new")], check=True, timeout=240)
    assert texts_in("new") == TEXTS
