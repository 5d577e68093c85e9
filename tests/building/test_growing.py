"""A finished output takes higher limits, or new files."""

import shutil
from functools import partial
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from tests.interrupting import count_encoding, crashes, run_as_tasks
from tests.support import (
    FULL,
    build,
    byte_ids,
    contents,
    ids_in,
    job,
    make_texts,
    manifest_of,
    slow,
    texts_in,
    verify,
    write,
)
from tokprep import Job, TokprepError
from tokprep.packers import BestFit, Concat, Pad
from tokprep.sinks import Jsonl, Llmc, Mds, Megatron, NanoGpt, Npy, Olmo, Parquet, Text
from tokprep.sources import Files, Ingredient, Mix
from tokprep.transforms import Dedup

TEXTS = make_texts(1200)


def stamps(folder, pattern="*.npy"):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in sorted(Path(folder).glob(pattern))}


def two_files():
    records = [{"text": text, "id": number} for number, text in enumerate(TEXTS)]
    return write("data/a.jsonl", records[:700] + records[:30]), write("data/b.jsonl", records[600:])


@slow
@examples(max_examples=60 if FULL else 10)
@given(
    limit=st.sampled_from(["max_tokens", "max_tokens", "max_rows", "max_docs", "val_tokens"]),
    sizes=st.tuples(st.integers(1, 12), st.integers(1, 30)),
    is_mix=st.booleans(),
    shuffle=st.sampled_from(["none", "window", "global"]),
    packer=st.sampled_from([Concat, Concat, BestFit, Pad]),
    sink=st.sampled_from([Npy, Npy, Parquet, Jsonl, Llmc, Mds, Text, Megatron, Olmo]),
    validation=st.sampled_from(
        [{}, {"val_fraction": 0.1}, {"val_tokens": 6000}, {"val_tokens": 5000, "val_per_source": True}]
    ),
    extra=st.sampled_from([{}, {}, {"transform": [Dedup()]}, {"parts": 2}, {"per_file": True, "transform": [Dedup()]}]),
)
def test_a_higher_limit_gives_the_files_of_a_fresh_build(
    limit, sizes, is_mix, shuffle, packer, sink, validation, extra
):
    for folder in ("grown", "fresh"):
        shutil.rmtree(folder, ignore_errors=True)
    a, b = two_files()
    entries = {path.stem: Ingredient(source=Files(path=path, keep=["id"]), max_epochs=3) for path in (a, b)}
    settings = {"source": Mix(sources=entries) if is_mix else Files(path="data", keep=["id"]), "shuffle": shuffle}
    settings |= {"packer": packer(), "sink": sink(shard_tokens=4096), "seq_len": 64, "shuffle_window": 50}
    settings |= {
        "max_tokens": 30_000,
        "val_fraction": 0.2 * bool(validation or limit == "val_tokens"),
        **validation,
        **extra,
    }
    if limit in ("max_rows", "max_docs"):
        del settings["max_tokens"]
    unit = {"max_tokens": 2048, "max_rows": 30, "max_docs": 20, "val_tokens": 700}[limit]
    small, large = (settings | {limit: unit * size} for size in (sizes[0], sum(sizes)))
    try:
        build(out="grown", **small)
    except TokprepError:  # the settings do not go together
        return
    assert contents(build(out="grown", grow=True, **large)) == contents(build(out="fresh", **large))
    assert job(out="grown", **large).run().was_finished


@slow
@pytest.mark.parametrize("sink", [Npy, Parquet, Text])
@pytest.mark.thinned
def test_full_shards_stay_and_little_is_encoded_again(sink, monkeypatch, shrink):
    shrink(chunk_bytes=2000)
    source = write("a.jsonl", make_texts(6000))
    settings = {"source": source, "sink": sink(shard_tokens=20_000), "seq_len": 100, "workers": 1}
    settings |= {"val_fraction": 0.01} if sink is not Text else {}
    before, encoded = stamps(build(max_tokens=600_000, **settings), "train_*"), count_encoding(monkeypatch)
    with pytest.raises(TokprepError, match=r"max_tokens was 600000 and is now 650000\. Add to it with grow=true"):
        build(max_tokens=650_000, **settings)
    folder = build(max_tokens=650_000, grow=True, **settings)
    assert encoded() < 1200 and before.items() < stamps(folder, "train_*").items() and len(before) == 30
    assert contents(folder) == contents(build(out="fresh", max_tokens=650_000, **settings))


@slow
def test_more_validation_leaves_training_alone_and_the_other_way_round():
    settings = {"source": write("a.jsonl", TEXTS), "shard_tokens": 4000, "val_fraction": 0.3}
    train = stamps(build(max_tokens=50_500, val_tokens=1000, **settings), "train_*")
    val = stamps(build(max_tokens=50_500, val_tokens=45_000, grow=True, **settings), "val_*")
    assert stamps("out", "train_*") == train
    assert stamps(build(val_tokens=45_000, grow=True, **settings), "val_*") == val
    assert contents("out") == contents(build(out="fresh", val_tokens=45_000, **settings))


@slow
def test_a_mix_that_runs_out_goes_on_with_more_epochs_or_comes_down_again():
    a, b = two_files()

    def mix(epochs):
        return Mix(sources={path.stem: Ingredient(source=Files(path=path), max_epochs=epochs) for path in (a, b)})

    expected = contents(build(mix(1), max_tokens=50_000, shard_tokens=9000))
    for last in ({"source": mix(1), "max_tokens": 50_000}, {"source": mix(3), "max_tokens": 400_000}):
        with pytest.raises(TokprepError, match=r"allow repeats with source\.sources\.\w+\.max_epochs"):
            build(mix(1), max_tokens=400_000, shard_tokens=9000, grow=True)
        folder = build(shard_tokens=9000, grow=True, **last)
        assert contents(folder) == (expected or contents(build(out="fresh", shard_tokens=9000, **last)))
        expected = None


@slow
def test_a_kill_at_any_step_loses_nothing():
    two_files()
    settings = {"source": "data", "shard_tokens": 5000, "val_fraction": 0.1, "transform": [Dedup()], "workers": 1}
    expected = contents(build(out="fresh", max_tokens=16_000, **settings))
    build(out="small", max_tokens=12_000, **settings)
    for step in count(1, 1 if FULL else 4):
        shutil.copytree("small", out := f"out{step}")
        grown = job(out=out, max_tokens=16_000, grow=True, **settings)
        was_killed = crashes(grown.run, step)
        assert contents(grown.run().folder) == expected
        if not was_killed:
            break
    assert step > 20


@slow
def test_tasks_grow_an_output_and_it_can_be_repaired():
    two_files()
    settings = {"source": "data", "shard_tokens": 5000, "val_fraction": 0.1, "shuffle": "window", "shuffle_window": 40}
    build(max_tokens=20_000, **settings)
    expected = contents(build(out="fresh", max_tokens=42_000, **settings))
    assert contents(run_as_tasks(job(max_tokens=42_000, grow=True, **settings), 2)) == expected
    for name in ("train_000003.npy", "train_000004.npy", "val_000000.npy"):
        Path("out", name).unlink()
    assert contents(build(max_tokens=42_000, **settings)) == expected


def test_a_damaged_shard_is_not_grown_from():
    settings = {"source": write("a.jsonl", TEXTS), "shard_tokens": 5000, "val_fraction": 0.05}
    path = build(max_tokens=22_000, **settings) / "val_000000.npy"
    path.write_bytes(path.read_bytes()[:200] + b"xx" + path.read_bytes()[202:])
    assert contents(build(max_tokens=30_000, grow=True, **settings)) == contents(
        build(out="fresh", max_tokens=30_000, **settings)
    )


def test_what_cannot_grow_is_refused_and_left_as_it_was():
    source = write("a.jsonl", TEXTS)
    before = contents(build(source, max_tokens=5000))
    for settings in ({"max_tokens": 4000}, {"max_tokens": 6000, "seed": 1}, {"max_tokens": 5000, "max_docs": 9}):
        with pytest.raises(TokprepError, match="grow=true takes only higher limits and new files"):
            build(source, grow=True, **settings)
    source.unlink()
    with pytest.raises(TokprepError, match=r"a\.jsonl"):
        build(source, max_tokens=6000, grow=True)
    assert contents("out") == before and job(source, max_tokens=5000, grow=True).run().was_finished


@slow
def test_new_files_follow_what_is_there_without_its_duplicates(monkeypatch):
    write("data/m.jsonl", TEXTS[:500])
    settings = {"source": "data", "shard_tokens": 20_000, "transform": [Dedup()], "shuffle": "global"}
    old, before = texts_in(build(**settings)), stamps("out")
    write("data/a.jsonl", TEXTS[400:800])
    with pytest.raises(TokprepError, match=r"a\.jsonl\. Add them with grow=true"):
        build(**settings)
    encoded = count_encoding(monkeypatch)
    Path("data/m.jsonl").rename("m.jsonl")  # what was read may be gone
    texts = texts_in(build(grow=True, **settings))
    assert encoded() == 400 and before.items() < stamps("out").items()
    assert texts[:500] == old and sorted(texts[500:]) == sorted(TEXTS[500:800])
    Path("m.jsonl").rename("data/m.jsonl")
    write("data/z/a.jsonl", TEXTS[700:])
    grown = contents(build(grow=True, **settings))
    assert sorted(texts_in("out")) == sorted(TEXTS) and verify("out")["sound"]
    assert manifest_of("out")["sources"][0]["removed"] == {"dedup": 200}

    Path("out/train_000005.npy").unlink()
    assert contents(build(**settings)) == grown
    shutil.copytree("data", "copy")
    write("copy/later.jsonl", ["not yet"])
    assert ids_in(Job.from_overrides(["reproduce=out", "source.path=copy", "output_dir=again"]).run().folder) == ids_in(
        "out"
    )


@slow
@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.thinned
def test_new_files_share_the_limit_and_wait_for_the_old_ones(parts, caplog):
    first, second = write("m.jsonl", TEXTS[:600]), write("a.jsonl", TEXTS[600:])
    size, settings = len(byte_ids(TEXTS[:600])), {"shard_tokens": 20_000, "parts": parts, "grow": True}
    before = contents(build([first], max_tokens=size - 9000, **settings))
    build([first, second], max_tokens=size - 9000, **settings)
    assert "is at its limit, so it does not take" in caplog.text and ids_in("out") and before
    for limit in (size + 5000, size + 30_000):
        assert job([first, second], max_tokens=limit, **settings).run().tokens == limit
        assert parts > 1 or ids_in("out") == byte_ids(TEXTS)[:limit]
    assert manifest_of("out")["warnings"] == []
    Job.from_overrides(["reproduce=out", "output_dir=again"]).run()
    assert contents("again") == contents("out")
    with pytest.raises(TokprepError, match=r"no longer names .*m\.jsonl"):
        build([second], max_tokens=limit, **settings)


@slow
def test_a_kill_while_files_are_added_loses_nothing():
    write("data/m.jsonl", TEXTS[:100])
    settings = {"source": "data", "shard_tokens": 9000, "val_per_source": True, "val_tokens": 2200, "val_fraction": 0.1}
    shutil.copytree(build(out="small", **settings), "whole")
    write("data/a.jsonl", TEXTS[100:200])
    expected = contents(build(out="whole", grow=True, **settings))
    assert manifest_of("whole")["splits"]["val"]["tokens"] == 2200 > manifest_of("small")["splits"]["val"]["tokens"]
    for step in range(1, 30, 2 if FULL else 7):
        shutil.copytree("small", out := f"out{step}")
        crashes(partial(build, out=out, grow=True, **settings), step)
        assert contents(build(out=out, grow=True, **settings)) == expected


def test_new_files_for_a_mix_or_a_single_file_go_into_a_next_phase():
    write("data/m.jsonl", TEXTS[:100])
    cases = {"mix": {"source": Mix(sources={"a": Files(path="data")})}, "one": {"source": "data", "sink": NanoGpt()}}
    for out, settings in cases.items():
        build(out=out, **settings)
    write("data/a.jsonl", TEXTS[100:150])
    for out, settings in cases.items():
        with pytest.raises(TokprepError, match=f"build the rest elsewhere with after=.*{out}"):
            build(out=out, grow=True, **settings)
        assert texts_in(build("data", f"after_{out}", after=out)) == TEXTS[100:150]
