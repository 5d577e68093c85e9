"""`resources.tasks`: who does which work, and how much of it."""

import gzip
import os
from pathlib import Path

import pytest

from tests.interrupting import count_encoding, crashes, run_as_tasks, tasks_of
from tests.ordering.test_order import mix
from tests.support import build, cli, contents, job, jsonl, make_texts, plan, slow, texts_in, write
from tokprep import Job, TokprepError
from tokprep.output import journal
from tokprep.packers import BestFit
from tokprep.runtime import Resources
from tokprep.sources import Files
from tokprep.storage.local_store import LocalStore

SHAPED = {"shuffle": "global", "packer": BestFit(), "seq_len": 64, "shard_tokens": 200_000}


@pytest.fixture
def encoded(monkeypatch):
    for number in range(12):
        write(f"d/{number}.jsonl.gz", gzip.compress(jsonl(make_texts(500, number)), 0))
    return count_encoding(monkeypatch)


def test_each_task_encodes_its_share_and_writes_its_shards_and_the_ordering_does_neither(encoded):
    work = []
    for step in tasks_of(job("d", **SHAPED), 3):
        before = len(list(Path("out").glob("train_*")))
        step()
        work.append((encoded(), len(list(Path("out").glob("train_*"))) - before))
    assert work == [(2000, 0)] * 3 + [(0, 0)] + [(0, 2)] * 3 + [(0, 0)]
    assert sorted(os.listdir("out/.tokprep")) == ["0", "locks", "plan.json"]


@slow
@pytest.mark.parametrize(
    "settings", [{"max_tokens": 300_000}, {"max_docs": 1700}, {"max_tokens": 300_000, "shuffle": "window"}], ids=str
)
@pytest.mark.thinned
def test_a_budget_stops_the_reading(settings, encoded):
    steps = tasks_of(job("d", shuffle_window=100, **settings), 2)
    for step in steps[:2]:
        step()
    assert 1700 <= encoded() <= 2500
    for step in steps[2:]:
        step()
    assert encoded() < 500  # the ordering reads a little ahead
    assert contents("out") == contents(build("d", "expected", shuffle_window=100, **settings))


@slow
def test_a_mix_without_a_budget_encodes_no_more_of_its_large_source_than_it_lasts_for(encoded):
    write("a.jsonl", make_texts(8000))
    write("b.jsonl", make_texts(1000, 1))
    run_as_tasks(job(mix(a={}, b={})), 3)
    assert 2000 <= encoded() < 3000


@slow
def test_the_ordering_encodes_what_an_estimate_fell_short_of(encoded, shrink):
    shrink(forecast_margin=0.3)
    assert contents(run_as_tasks(job("d", max_tokens=600_000), 2)) == contents(build("d", "one", max_tokens=600_000))


@slow
def test_a_killed_task_costs_only_its_unfinished_work_also_with_another_count(encoded):
    first, second, *_ = tasks_of(job("d", workers=1, **SHAPED), 3)
    first()
    assert crashes(second, 10, workers_too=True)  # at the sync of its third file
    assert 3000 <= encoded() <= 3500
    run_as_tasks(job("d", **SHAPED), 5)
    assert encoded() <= 3000
    assert contents("out") == contents(build("d", "expected", **SHAPED))


def test_a_global_shuffle_on_one_machine_does_not_encode_again_after_a_kill(encoded):
    assert crashes(job("d", **SHAPED).run, 25)
    assert encoded() == 6000
    build("d", **SHAPED)
    assert encoded() == 0


@pytest.mark.thinned
@pytest.mark.parametrize(("sync_seconds", "again"), [(60, 6000), (0, 0)])
def test_after_a_restart_only_synced_blocks_are_trusted(sync_seconds, again, encoded, monkeypatch, shrink):
    shrink(block_sync_seconds=sync_seconds)
    assert crashes(job("d", **SHAPED).run, 25)
    encoded()
    monkeypatch.setattr("tokprep.pipeline.workers.blocks._this_boot", lambda: "another boot")
    build("d", **SHAPED)
    assert encoded() == again


@slow
def test_damage_is_reported_by_the_ordering_and_only_its_file_is_encoded_again(encoded):
    write("d/5.jsonl.gz", gzip.compress(jsonl(make_texts(499, 5)) + b"broken\n", 0))
    with pytest.raises(TokprepError, match=r"5\.jsonl\.gz, line 500: broken JSON"):
        run_as_tasks(job("d", shard_tokens=200_000), 12)
    encoded()
    source = Files(path="d", on_error="skip")
    run_as_tasks(job(source, shard_tokens=200_000), 4)
    assert encoded() == 500
    assert contents("out") == contents(build(source, "expected", shard_tokens=200_000))


def test_an_input_that_cannot_be_read_past_the_budget_fails_no_task(encoded, shrink):
    shrink(forecast_margin=1e9)
    steps = tasks_of(job("d", max_tokens=100), 2)
    Path("d/11.jsonl.gz").rename("aside")
    for step in steps[:-1]:
        step()
    assert Path("out/train_000000.npy").exists()


@slow
@pytest.mark.thinned
@pytest.mark.parametrize("lost", ["store-0/*/*[!d]", "0/train-1.slices/*"])
def test_a_lost_work_file_is_an_error_and_never_zeros(lost, encoded, shrink):
    shrink(slice_bytes=100_000)
    steps = tasks_of(job("d", shard_tokens=300_000), 2)
    for step in steps[:3]:
        step()
    max(Path("out/.tokprep").glob(lost), key=lambda path: (path.stat().st_size, path.name)).unlink()
    with pytest.raises(TokprepError, match=r"deleted or cut short.*overwrite=true"):
        build("d", shard_tokens=300_000)
    assert len(texts_in(build("d", shard_tokens=300_000, overwrite=True))) == 6000


def test_one_machine_and_a_writing_task_exclude_each_other(encoded, shrink):
    shrink(grace_seconds=0.1)
    *_, order, write_task, _, _ = tasks_of(job("d"), 2)
    order()
    store = LocalStore(Path("out").absolute())
    with store.lease("write-1"), pytest.raises(TokprepError, match="Another job"):
        build("d")
    with store.lease("part-0"), pytest.raises(TokprepError, match="Another job"):
        write_task()


def test_a_part_that_is_not_the_last_reads_no_journal_but_its_own(encoded, monkeypatch):
    for part in range(2):
        build("d", parts=4, part=part)
    seen, read = set(), journal._read
    monkeypatch.setattr(journal, "_read", lambda path: seen.add(path.parent.name) or read(path))
    assert job("d", parts=4, part=3).run().missing_parts == (2,)
    assert seen == {"3"}


@slow
def test_plan_gives_the_disk_space_at_the_peak(encoded):
    one = job("d", **SHAPED)
    *steps, _ = tasks_of(one, 2)
    for step in steps:
        step()
    used = sum(path.stat().st_size for path in Path("out").rglob("*") if path.is_file())
    one.resources.tasks = 2
    assert used < plan(one)["peak_disk_bytes"] < 1.3 * used
    assert (plain := plan(job("d")))["peak_disk_bytes"] == plain["disk_bytes"]


@slow
def test_one_command_under_the_parallel_launcher(encoded):
    shaped = ("shuffle=global", "packer=best_fit", "seq_len=64", "sink.shard_tokens=200k")
    cli("source.path=d", "tokenizer=bytes", *shaped, "resources=parallel", "resources.tasks=3", "output_dir=out")
    assert len(list(Path("outputs/logs").glob("*/*/outcome.json"))) == 3 + 1 + 3 + 1
    assert contents("out") == contents(build("d", "local", **SHAPED))
    assert "resources=parallel or resources=slurm" in cli("resources.tasks=3", ok=False).stderr
    with pytest.raises(TokprepError, match="goes with no"):
        Job(parts=2, part=0, resources=Resources(tasks=2))
