"""After any crash, the same job ends with the bytes of an undisturbed one."""

import errno
import os
import signal
import subprocess
from itertools import count
from pathlib import Path

import psutil
import pytest

from tests.interrupting import count_encoding, crashes
from tests.support import build, cli, command, contents, job, jsonl, make_texts, slow, wait_for, write
from tokprep import TokprepError
from tokprep.packers import BestFit
from tokprep.sinks import Jsonl, Megatron, NanoGpt, Npy
from tokprep.sources import Files, Ingredient, Mix


def mix():
    return Mix(
        sources={
            "a": Ingredient(source=Files(path="a.jsonl", on_error="skip"), weight=3),
            "b": Ingredient(source=Files(path="b.jsonl"), max_epochs=9),
        }
    )


@pytest.fixture(autouse=True)
def _corpus(_work_in_tmp_path, shrink):
    write("a.jsonl", jsonl(make_texts(15)) + b"broken\n" + jsonl(["", *make_texts(25, seed=1)]))
    write("b.jsonl", make_texts(6, seed=2))
    shrink(sort_in_memory=15)


@slow
def test_a_crash_at_each_step_of_the_commit_sequence():
    settings = {"sink": Megatron(shard_tokens=600), "workers": 1}
    expected = contents(build("b.jsonl", "expected", **settings))
    for step in count(1):
        if not crashes(job("b.jsonl", f"out{step}", **settings).run, step):
            break
        left = contents(f"out{step}")
        assert all(content == expected[name] for name, content in left.items()), "half a file is visible"
        assert "manifest.json" not in left or left == expected
        assert contents(build("b.jsonl", f"out{step}", **settings)) == expected
    assert step > 30


@pytest.mark.parametrize(
    "settings",
    [
        {"sink": Npy(shard_tokens=700), "seq_len": 64},
        {"sink": Npy(shard_tokens=700), "shuffle": "window", "shuffle_window": 12, "val_fraction": 0.3},
        {"sink": Jsonl(shard_tokens=700), "shuffle": "global", "packer": BestFit(), "seq_len": 64, "shuffle_window": 9},
        {"sink": NanoGpt(), "shuffle": "global", "val_fraction": 0.3, "val_tokens": 900},
        {"sink": Npy(shard_tokens=700), "source": "mix", "max_tokens": 5000, "shuffle": "window", "val_fraction": 0.2},
        {"sink": Npy(shard_tokens=700), "source": "mix", "max_tokens": 5000, "shuffle": "global"},
        {"sink": Npy(), "source": ["a.jsonl", "b.jsonl"], "per_file": True},
    ],
)
@pytest.mark.thinned
def test_crash_after_crash_with_other_worker_counts(settings, shrink):
    shrink(checkpoint_seconds=0)
    settings = dict(settings)
    source = settings.pop("source", "a.jsonl")
    source = mix() if source == "mix" else Files(path=source, on_error="skip")
    expected = contents(build(source, "expected", **settings))
    attempts = 0
    while crashes(job(source, workers=1 + attempts % 3, **settings).run, 9 + attempts % 13):
        attempts += 1
        assert attempts < 150, "it makes no progress"
    assert attempts > 2
    assert contents("out") == expected


def test_half_a_journal_line_is_ignored():
    assert crashes(job("b.jsonl", shard_tokens=200).run, 30)
    journal = Path("out/.tokprep/0/journal")
    journal.write_bytes(journal.read_bytes() + journal.read_bytes()[:40])
    assert contents(build("b.jsonl", shard_tokens=200)) == contents(build("b.jsonl", "expected", shard_tokens=200))


def test_resuming_encodes_about_one_shard_again(monkeypatch):
    path = write("long.jsonl", ["x" * 99] * 200)
    for _ in range(2):
        assert crashes(job(path, shard_tokens=1000).run, 35)
    done, encoded = len(list(Path("out").glob("train_*.npy"))), count_encoding(monkeypatch)
    build(path, shard_tokens=1000)
    assert done > 2
    assert 0 < encoded() <= 200 - 10 * done


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("code", "message"), [(errno.ENOSPC, "No space left.*Free some space"), (errno.EROFS, "Read-only.*output_dir")]
)
@pytest.mark.parametrize("step", [1, 12, 25])
def test_a_disk_that_fails(code, message, step, monkeypatch):
    steps, fsync = count(1), os.fsync

    def failing(descriptor):
        if next(steps) >= step:
            raise OSError(code, os.strerror(code))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(TokprepError, match=message):
        patch.setattr(os, "fsync", failing)
        build("b.jsonl", shard_tokens=200)
    assert not Path("out/manifest.json").exists()
    assert contents(build("b.jsonl", shard_tokens=200)) == contents(build("b.jsonl", "expected", shard_tokens=200))


class TestRealProcesses:
    ARGUMENTS = ("source.path=d", "tokenizer=bytes", "sink.shard_tokens=5k", "output_dir=out", "resources.workers=2")

    @pytest.fixture(autouse=True)
    def _long_job(self, _work_in_tmp_path):
        for number in range(30):
            write(f"d/{number}.jsonl", make_texts(250, seed=number))
        self.expected = contents(build("d", "expected", shard_tokens=5000))

    def start(self, shards=3):
        before = len(list(Path().glob("out/train_*.npy")))
        process = subprocess.Popen(
            command(*self.ARGUMENTS),
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # `pytest &` inherits it as ignored
        )
        wait_for(lambda: len(list(Path().glob("out/train_*.npy"))) >= before + shards)
        process.send_signal(signal.SIGSTOP)  # so that it cannot finish while the test looks at it
        return process, psutil.Process(process.pid).children()

    def finish(self, process, workers, message=""):
        process.send_signal(signal.SIGCONT)
        errors = process.communicate(timeout=30)[1]
        assert process.returncode and message in errors and "Traceback" not in errors, errors
        wait_for(lambda: not any(map(_is_alive, workers)), 10)
        assert not Path("out/manifest.json").exists()

    @slow
    def test_signals_and_a_killed_worker(self):
        process, workers = self.start()
        assert len(workers) == 2
        assert "Another job" in cli(*self.ARGUMENTS, ok=False).stderr
        process.kill()
        self.finish(process, workers)

        process, workers = self.start()
        os.killpg(process.pid, signal.SIGINT)
        self.finish(process, workers, "Run the same command")

        process, workers = self.start()
        process.terminate()
        self.finish(process, workers, "Run the same command")

        process, workers = self.start()
        workers[0].kill()
        self.finish(process, workers, "was killed")

        cli(*self.ARGUMENTS, "resources.workers=3")
        assert contents("out") == self.expected

    @slow
    def test_an_input_that_vanishes_or_changes(self):
        last = Path("d/29.jsonl")
        content = last.read_bytes()
        process, workers = self.start()
        last.unlink()
        self.finish(process, workers, "29.jsonl is gone")
        assert "29.jsonl is gone" in cli(*self.ARGUMENTS, ok=False).stderr
        last.write_bytes(content)
        Path("out").rename("first")
        process, workers = self.start()
        last.write_bytes(content[:-40])
        self.finish(process, workers, "29.jsonl changed while")
        last.write_bytes(content)
        for folder in ("out", "first"):
            assert contents(build("d", folder, shard_tokens=5000)) == self.expected


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
