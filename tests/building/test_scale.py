"""Very large jobs: how much their tasks read, by counting real reads at a small scale, and the warnings."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tests.interrupting import tasks_of
from tests.support import build, contents, job, write
from tokprep.packers import BestFit
from tokprep.runtime import block_store
from tokprep.sources import Files
from tokprep.transforms import Dedup

# A block has 1/4000 of its real size here, and a slice too. So a batch needs a few documents of each block.
SMALL = {"chunk_entries": 40, "durable_block_bytes": 16_000, "slice_bytes": 12_000, "read_gap_bytes": 1000}
SMALL |= {"batch_bytes": 150_000, "regroup_bytes": 40_000}
SHUFFLED = {"shuffle": "global", "shard_tokens": 32_000}


@dataclass
class Writing:
    """What the tasks that write have read of the store."""

    read_sizes: list[int]
    block_sizes: list[int]
    shards_by_task: list[list[int]]


@pytest.fixture
def write_counting(shrink, monkeypatch):
    """A function that runs a job as tasks, and returns their `Writing`. The corpus has 3,000 short documents."""
    lengths = np.random.default_rng(0).integers(20, 200, 3000)
    write("a.jsonl", [{"text": str(n % 2700).ljust(lengths[n % 2700], "x"), "id": n} for n in range(3000)])
    shrink(**SMALL)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    tally = Path("reads").absolute()
    read_range = block_store.read_range

    def counting(path, start, stop):
        if "store-0" in path.parts:
            with tally.open("a") as file:
                file.write(f"{stop - start}\n")
        return read_range(path, start, stop)

    def run(a_job, tasks):
        *before, finish = tasks_of(a_job, tasks)
        for task in before[:-tasks]:
            task()
        blocks = [path for path in Path("out/.tokprep/store-0").glob("??/*") if not path.suffix]
        writing = Writing([], [path.stat().st_size for path in blocks], [])
        with monkeypatch.context() as patch:
            patch.setattr(block_store, "read_range", counting)
            for task in before[-tasks:]:
                earlier = set(Path("out").glob("train_*"))
                task()
                new = set(Path("out").glob("train_*")) - earlier
                writing.shards_by_task.append(sorted(int(path.stem.removeprefix("train_")) for path in new))
        finish()
        writing.read_sizes = [int(line) for line in tally.read_text().split()]
        return writing

    return run


def test_tasks_write_neighbouring_shards_and_read_each_block_once_for_a_batch(write_counting):
    writing = write_counting(job("a.jsonl", **SHUFFLED), 2)
    assert sorted(writing.shards_by_task) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9, 10]]
    assert sum(writing.read_sizes) == 2 * sum(len(np.load(path)) for path in Path("out").glob("train_*"))
    assert contents("out") == contents(build("a.jsonl", "expected", **SHUFFLED))


def test_packing_validation_duplicates_and_kept_fields_read_little_more_than_the_store(write_counting, shrink):
    shrink(batch_bytes=10**9, batch_ranges=1000)
    settings = {"packer": BestFit(), "seq_len": 150, "shuffle_window": 50, "val_fraction": 0.1, "transform": [Dedup()]}
    settings |= {"source": Files(path="a.jsonl", keep=["id"]), **SHUFFLED}
    writing = write_counting(job(**settings), 2)
    assert sum(writing.read_sizes) <= 1.2 * sum(writing.block_sizes)
    assert contents("out") == contents(build(out="expected", **settings))
