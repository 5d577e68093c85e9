"""What a job holds and writes on the side grows no faster than it must."""

import gc
import gzip
import os
import time
from pathlib import Path

import psutil
import pytest

from tests.interrupting import count_encoding
from tests.ordering.test_order import mix
from tests.support import build, byte_ids, ids_in, job, jsonl, make_texts, manifest_of, plan, slow, texts_in, write
from tokprep import TokprepError
from tokprep.runtime.block_store import BlockStore
from tokprep.sources import Files


def most_blocks_at_once(monkeypatch, shrink):
    """With no shared memory, each block is a file."""
    shrink(slots_per_worker=0, chunk_bytes=10_000, temporary_block_bytes=1, step_bytes=40_000)
    put = BlockStore.put

    def counting(self, *arguments, **options):
        with open("blocks", "a") as file:
            print(sum(len(files) for _, _, files in os.walk(self.spill.folder)), file=file)
        return put(self, *arguments, **options)

    monkeypatch.setattr(BlockStore, "put", counting)
    return lambda: max(map(int, Path("blocks").read_text().split()))


class SlowStart(Files):
    def read(self, unit):
        time.sleep(unit.input.name == "0.jsonl.gz")
        return super().read(unit)


@slow
@pytest.mark.thinned
@pytest.mark.parametrize("settings", [{}, {"shuffle": "window", "shuffle_window": 100, "val_tokens": 500}], ids=str)
def test_reading_ahead_is_bounded_in_bytes_and_blocks_are_freed(settings, monkeypatch, shrink):
    for number in range(4):  # of about 70 blocks each
        write(f"d/{number}.jsonl.gz", gzip.compress(jsonl(make_texts(4000, number)), 1))
    shrink(read_ahead_bytes=50_000)
    most = most_blocks_at_once(monkeypatch, shrink)
    assert manifest_of(build(SlowStart(path="d"), workers=3, **settings))["sources"][0]["read"]["documents"] == 16_000
    assert 5 < most() < 45


def test_a_small_share_of_each_of_many_sources_encodes_little_of_them(monkeypatch):
    content, encoded = gzip.compress(jsonl(make_texts(6000)), 1), count_encoding(monkeypatch)
    for number in range(30):
        write(f"s{number}.jsonl", content)
    assert len(ids_in(build(mix(**{f"s{number}": {} for number in range(30)}), max_tokens=150_000))) == 150_000
    assert encoded() < 30 * 500


def test_a_reading_that_stopped_too_soon_goes_on():
    texts = ["x" * 3000] * 900  # far longer than the first guess
    assert texts_in(build(write("a.jsonl.gz", gzip.compress(jsonl(texts), 1)), max_docs=800)) == texts[:800]


@slow
def test_skipped_records_are_listed_in_full_but_not_in_the_journal():
    folder = build(Files(path=write("a.jsonl", jsonl(["a"]) + b"{}\n" * 60_000), on_error="skip"))
    numbers = [int(line.split("line ")[1].partition(":")[0]) for line in (folder / "skipped.log").open()]
    assert numbers == list(range(2, 60_002))
    assert (
        sum(path.stat().st_size for path in folder.glob(".tokprep/0/*")) < 0.1 * (folder / "skipped.log").stat().st_size
    )


def test_a_checkpoint_does_not_grow_with_the_epochs_which_may_have_no_end():
    write("a.jsonl", ["abcd"])
    one = job(mix(a={"max_epochs": 1e308}), max_tokens=1000, shard_tokens=100)
    assert plan(one)["budget_met"]
    assert ids_in(one.run().folder) == byte_ids(["abcd"] * 200)
    sizes = [len(line) for line in Path("out/.tokprep/0/journal").read_text().splitlines() if "sources" in line]
    assert sizes[-2] < 1.1 * sizes[0]
    with pytest.raises(TokprepError, match="never end"):
        job(mix(a={"max_epochs": 1e308}))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("weight", [1e-305, 1e308])
def test_only_the_ratio_of_the_weights_counts(weight):
    write("a.jsonl", ["a" * 9999] * 3)
    write("b.jsonl", ["b" * 9999] * 3)
    folder = build(mix(a={"weight": weight}, b={"weight": weight}), max_tokens=40_000)
    assert [text[0] for text in texts_in(folder)] == [*"abab"]


def test_a_finished_job_keeps_no_shared_memory():
    def shared_bytes():
        return sum(area.size for area in psutil.Process().memory_maps(grouped=False) if area.perms.endswith("s"))

    gc.collect()
    gc.disable()
    try:
        before = shared_bytes()
        build(write("a.jsonl", ["a"]))
        assert shared_bytes() == before
    finally:
        gc.enable()
