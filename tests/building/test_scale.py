"""Very large jobs: how much their tasks read, by counting real reads at a small scale, and the warnings."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tests.interrupting import tasks_of
from tests.support import build, contents, job, plan, slow, write
from tokprep.building.scale import ShuffledStore, count_blocks
from tokprep.packers import BestFit
from tokprep.runtime import block_store
from tokprep.sizes import Sizes
from tokprep.sources import Files
from tokprep.transforms import Dedup, NearDedup

# Blocks and slices have 1/4000 of their real size. As at a trillion tokens, a slice needs little of each block.
SMALL = {"chunk_entries": 10, "durable_block_bytes": 16_000, "slice_bytes": 12_000, "read_gap_bytes": 1000}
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


@slow
def test_tasks_write_neighbouring_shards_and_read_each_block_once_for_a_batch(write_counting):
    writing = write_counting(job("a.jsonl", **SHUFFLED), 2)
    assert sorted(writing.shards_by_task) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9, 10]]
    written_bytes = 2 * sum(len(np.load(path)) for path in Path("out").glob("train_*"))
    assert sum(writing.read_sizes) == written_bytes

    sizes = Sizes(**SMALL)
    blocks = count_blocks(Path("a.jsonl").stat().st_size, sum(writing.block_sizes), 1 << 20, sizes)
    model = ShuffledStore(blocks=blocks, written_bytes=written_bytes, written_documents=3000)
    assert 0.8 < len(writing.read_sizes) / model.reads(sizes, tasks=2) <= 1
    assert len(writing.read_sizes) < model.reads(sizes, tasks=None) / 8
    assert contents("out") == contents(build("a.jsonl", "expected", **SHUFFLED))


@slow
def test_packing_validation_duplicates_and_kept_fields_read_little_more_than_the_store(write_counting, shrink):
    shrink(chunk_entries=200, batch_bytes=10**9, batch_ranges=1000)
    settings = {"packer": BestFit(), "seq_len": 150, "shuffle_window": 200, "val_fraction": 0.1, "transform": [Dedup()]}
    settings |= {"source": Files(path="a.jsonl", keep=["id"]), **SHUFFLED}
    writing = write_counting(job(**settings), 2)
    assert sum(writing.read_sizes) <= 1.2 * sum(writing.block_sizes)
    assert contents("out") == contents(build(out="expected", **settings))


@pytest.mark.parametrize("tasks", [2, 32, 128])
@pytest.mark.parametrize("tokens_per_input_byte", [0.22, 0.36], ids=["jsonl", "parquet"])
def test_the_model_of_a_trillion_tokens_has_under_ten_million_reads_of_over_100_kb(tasks, tokens_per_input_byte):
    tokens, documents = 1e12, 1e9
    blocks = count_blocks(tokens / tokens_per_input_byte, 2 * tokens + 90 * documents, 8 << 20, Sizes())
    reads = ShuffledStore(blocks=blocks, written_bytes=2 * tokens, written_documents=documents).reads(Sizes(), tasks)
    assert reads < 10_000_000
    assert 2 * tokens / reads > 100_000


def test_plan_and_the_submission_warn_of_a_job_that_is_too_large(shrink, caplog):
    write("a.jsonl", [f"{number:04} " + "x" * 80 for number in range(100)])
    large = job("a.jsonl", shuffle="global", transform=[NearDedup()])
    large.resources.tasks = 2
    shrink(many_dedup_keys=1500, many_documents=110, many_reads=10)
    tasks_of(large, 2)
    assert not caplog.messages

    shrink(many_dedup_keys=1300, many_documents=90, many_reads=0)
    (source,) = plan(large)["sources"]
    keys, documents, reads = source["warnings"]
    assert "about 1,400 keys" in keys  # Each document has 14 bands.
    assert "about 100 documents" in documents
    assert "shuffle=window" in reads
    tasks_of(large, 2)
    assert caplog.messages == source["warnings"]
