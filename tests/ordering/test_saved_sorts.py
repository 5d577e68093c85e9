"""A global shuffle that is stopped goes on from its last snapshot, and gives the same bytes."""

import os
import shutil
from pathlib import Path

import pytest

from tests.interrupting import crashes, tasks_of
from tests.ordering.test_order import mix
from tests.support import build, contents, job, make_texts, slow, write
from tokprep.ordering.sorting import Sorter
from tokprep.output.journal import Journal
from tokprep.packers import BestFit
from tokprep.pipeline.prefetch import ChunkPrefetcher
from tokprep.transforms import Dedup

BLOCK_IS_READ = ((ChunkPrefetcher, "_receive"),)
BLOCKS_IN_A_RUN = 9


@pytest.fixture(autouse=True)
def corpus(shrink, monkeypatch):
    """Two sources of 12 blocks each, and sizes with which every table is followed by a checkpoint."""
    write("a.jsonl", make_texts(240, words=(3, 6)))
    write("b.jsonl", make_texts(240, 1, words=(3, 6)))
    shrink(chunk_entries=20, durable_block_bytes=1, sort_in_memory=70, sort_bucket_bits=2, checkpoint_seconds=0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # A kill loses nothing that was written.


def shuffled(out="out", **settings):
    return job("a.jsonl", out, shuffle="global", workers=1, **settings)


def kill_while_sorting(a_job):
    assert crashes(a_job.run, BLOCKS_IN_A_RUN, durable=BLOCK_IS_READ)
    assert Journal(Path("out/.tokprep/0")).checkpoint.sorts


def documents_sorted_by(run, monkeypatch):
    """Count the documents that a run gives to the shuffle."""
    counts = []
    add = Sorter.add

    def counting(self, table):
        counts.append(0 if self._depth else len(table))
        add(self, table)

    monkeypatch.setattr(Sorter, "add", counting)
    run()
    return sum(counts)


@slow
def test_an_ordering_that_never_has_time_to_read_a_whole_source_ends_after_some_restarts():
    # The second source, and the second epoch, are each read in the middle of a window of the packer.
    settings = {"shuffle": "global", "packer": BestFit(), "seq_len": 64, "shard_tokens": 8000, "workers": 1}
    settings |= {"source": mix(a={"max_epochs": 2}, b={"weight": 0.5}), "val_fraction": 0.1}
    *encode, order, _, _, finish = tasks_of(job(**settings), 2)
    for task in encode:
        task()
    restarts = 0
    while crashes(order, BLOCKS_IN_A_RUN, durable=BLOCK_IS_READ):
        restarts += 1
        assert restarts < 40
    finish()
    assert restarts >= 3
    assert contents("out") == contents(build(out="expected", **settings))


def test_duplicates_are_removed_and_listed_once_across_restarts(shrink):
    write("c.jsonl", [str(number) for number in [*range(6000), *range(0, 6000, 150)]])  # Three cleaning windows.
    shrink(chunk_entries=400, sort_in_memory=2000)
    settings = {"source": "c.jsonl", "shuffle": "global", "transform": [Dedup()], "workers": 1}
    restarts = 0
    while crashes(job(**settings).run, BLOCKS_IN_A_RUN, durable=BLOCK_IS_READ):
        restarts += 1
        assert restarts < 40
    assert restarts >= 2
    assert len(Path("out/removed.log").read_text().splitlines()) == 40
    assert contents("out") == contents(build(out="expected", **settings))


def test_a_restart_sorts_only_the_rest(monkeypatch):
    kill_while_sorting(shuffled())
    assert documents_sorted_by(shuffled().run, monkeypatch) < 200


@pytest.mark.thinned
@pytest.mark.parametrize("change", ["no store", "a short bucket", "a changed input"])
def test_a_snapshot_that_is_no_longer_valid_is_not_used(change, monkeypatch):
    kill_while_sorting(shuffled())
    if change == "no store":
        shutil.rmtree("out/.tokprep/store-0")
    elif change == "a short bucket":
        for bucket in Path("out/.tokprep/store-0").glob("sorts-0/*/*/1"):
            os.truncate(bucket, 0)
    else:
        write("a.jsonl", [*make_texts(239, words=(3, 6)), "another last text"])
    assert documents_sorted_by(shuffled().run, monkeypatch) == 240
    assert contents("out") == contents(shuffled("expected").run().folder)
