"""The progress display: its phases, its counts, and when it gives estimates."""

import os
import pty
import re
import subprocess
from types import SimpleNamespace

import pytest

from tests.support import build, command, make_texts, slow, write
from tokprep.runtime.progress import Phase, Progress
from tokprep.transforms import Dedup, Length


@pytest.fixture
def every_line(monkeypatch, caplog):
    """Have each update logged."""
    monkeypatch.setattr("tokprep.runtime.progress.LINE_EVERY_SECONDS", 0)
    monkeypatch.setattr(Progress, "is_due", True)
    caplog.set_level("INFO", "tokprep")
    return caplog


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("settings", "phases"),
    [
        ({}, ["tokenizing"]),
        ({"transform": [Length(min_chars=100), Dedup()]}, ["tokenizing"]),
        ({"shuffle": "window"}, ["reading to shuffle", "tokenizing"]),
        ({"shuffle": "global"}, ["reading to shuffle", "shuffling and writing"]),
        ({"val_tokens": 20_000, "val_fraction": 0.1}, ["tokenizing", "filling validation"]),
        ({"val_tokens": 20_000, "val_fraction": 0.1, "val_per_source": True}, ["tokenizing", "filling validation"]),
    ],
)
def test_each_phase_is_named_and_no_count_passes_the_limit_unexplained(settings, phases, every_line, shrink):
    shrink(chunk_bytes=5000)
    build(write("a.jsonl", make_texts(3000)), max_tokens=50_000, **settings)
    lines = re.findall(r"out: \d+%, ([a-z ]+)(?:: ([\d.]+)(k?) ([^,\n]+))?", every_line.text)
    first, *middle, last = dict.fromkeys(name for name, *_ in lines)
    assert (first, last) == ("reading the first documents", "finishing the last shards")
    assert sorted(middle) == sorted(phases)
    assert {unit for *_, unit in lines} <= {"", "tokens read", "of 50k tokens"}
    taken = [float(count) * (1000 if kilo else 1) for _, count, kilo, unit in lines if unit == "of 50k tokens"]
    assert max(taken) == 50_000


def lines_for(updates, monkeypatch, caplog):
    """Return the line that is logged for each of some updates, given as seconds, tokens and fraction."""
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("tokprep.runtime.progress.time", clock)
    with Progress("job", shares_terminal=True) as progress:
        for seconds, tokens, fraction in updates:
            clock.monotonic = lambda seconds=seconds: seconds
            progress.update(tokens, fraction, Phase("tokenizing", tokens))
    return caplog.messages


def test_estimates_wait_for_evidence_and_ignore_a_slow_start(monkeypatch, every_line):
    updates = [(0, 0, 0), (30, 0, 0), (40, 1000, 1 / 64), (41, 2000, 2 / 64), (42, 3000, 3 / 64), (47, 8000, 8 / 64)]
    assert lines_for(updates, monkeypatch, every_line) == [
        "job: 0%, tokenizing",
        "job: 0%, tokenizing",
        "job: 2%, tokenizing: 1k tokens",
        "job: 3%, tokenizing: 2k tokens",
        "job: 5%, tokenizing: 3k tokens, 1k/s",
        "job: 12%, tokenizing: 8k tokens, 1k/s, ETA 0:00:56",
    ]


def test_input_that_gives_no_tokens_gives_no_estimate(monkeypatch, every_line):
    updates = [(0, 0, 0), (5, 0, 0.01), (100, 0, 0.2)]
    assert lines_for(updates, monkeypatch, every_line)[-1] == "job: 20%, tokenizing"


def test_a_long_resumed_job_gets_its_estimate_after_a_minute(monkeypatch, every_line):
    updates = [(seconds, 1_000_000 + 100 * seconds, 0.5 + seconds / 8192) for seconds in (0, 1, 60, 64)]
    assert lines_for(updates, monkeypatch, every_line)[-2:] == [
        "job: 51%, tokenizing: 1M tokens, 100/s",
        "job: 51%, tokenizing: 1M tokens, 100/s, ETA 1:07:12",  # 4,096 - 64 seconds
    ]


@slow
def test_a_terminal_gets_a_bar_and_messages_on_lines_of_their_own():
    write("a.jsonl", write("a.jsonl", make_texts(300)).read_bytes() + b"damaged\n")
    arguments = command("source.path=a.jsonl", "tokenizer=bytes", "sink.shard_tokens=2k")
    subprocess.run(arguments, capture_output=True)  # It stops at the damage, so the next run says that it goes on.
    ours, theirs = pty.openpty()
    with subprocess.Popen([*arguments, "source.on_error=skip"], stderr=theirs, stdout=subprocess.DEVNULL):
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal:
            shown = b"".join(iter(lambda: _read(terminal), b"")).decode()
    assert re.search(r"\r *\d+% \|.{12}\| tokenizing", shown)
    assert re.search(r"\| reading the first documents\r *\r+Going on with", shown)


def _read(terminal):
    try:
        return terminal.read(4096)
    except OSError:  # The other end was closed.
        return b""
