"""A later phase leaves out the documents of earlier outputs."""

import gzip
import shutil
from functools import partial
from pathlib import Path

import pytest

from tests.interrupting import crash_and_finish, run_as_tasks
from tests.support import GPT2, build, contents, job, make_texts, manifest_of, origins_in, slow, texts_in, write
from tokprep import Job, TokprepError
from tokprep.packers import BestFit, Pad
from tokprep.sinks import Llmc, Parquet, Text
from tokprep.sources import Files, Ingredient, Mix, Tokens
from tokprep.tokenization import Tokenizer
from tokprep.transforms import Fim

TEXTS = make_texts(1500, words=(20, 120))


@pytest.fixture
def corpus():
    return write("a.jsonl", TEXTS)


def touched(folder, split="train"):
    """The documents of which an output has any token, by its index."""
    return {TEXTS[record - 1] for _, path, record, _ in origins_in(folder, split) if path}


def in_format_1(monkeypatch, *arguments, **settings):
    with monkeypatch.context() as patch:
        patch.setattr("tokprep.output.compat.FORMAT_VERSION", 1)
        folder = build(*arguments, **settings)
    assert manifest_of(folder)["format_version"] == 1 and not list(folder.glob("index/*.hashes"))
    return folder


@slow
def test_the_next_phase_has_just_the_rest_whatever_its_seed_files_and_tokenizer(corpus):
    tokenizer = Tokenizer(name=GPT2, extra_tokens=["<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
    settings = {"tokenizer": tokenizer, "transform": [Fim()], "packer": BestFit(), "seq_len": 64, "shuffle": "global"}
    first = touched(build(corpus, "first", max_tokens=50_001, **settings))
    shutil.rmtree("first/.tokprep")
    corpus.unlink()
    halves = {name: Files(path=write(f"{name}.jsonl", TEXTS[start::2][::-1])) for start, name in enumerate("xy")}
    second = build(["x.jsonl", "y.jsonl"], "second", after="first", seed=7, shuffle="window")
    assert sorted(texts_in(second)) == sorted(set(TEXTS) - first) and 100 < len(first) < 1400
    assert manifest_of(second)["skipped"]["earlier"] == len(first)
    mixed = texts_in(build(Mix(sources={name: Ingredient(source=one) for name, one in halves.items()}), after="first"))
    assert mixed and not first & set(mixed)
    assert not list(second.glob(".tokprep/earlier*"))


@slow
def test_the_validation_rule_holds_on_through_phases(corpus, caplog):
    held_out = set(texts_in(build(corpus, "all", val_fraction=0.2, seed=3), "val"))
    rule = {"val_fraction": 0.2, "val_tokens": 3000, "val_per_source": True}
    build(corpus, "first", seed=3, max_tokens=50_000, **rule)
    second = build(corpus, "second", after="first", seed=8, max_tokens=50_000, **rule)
    assert contents(second)["val_000000.npy"] == contents("first")["val_000000.npy"]
    assert manifest_of(second)["warnings"] == []
    third = texts_in(build(corpus, "third", after=["first", "second"]))
    assert set(third) == set(TEXTS) - held_out - touched("first") - touched(second)
    other_rule = build(corpus, "fourth", after="second", val_fraction=0.3, val_seed=1)
    assert not held_out & set(texts_in(other_rule)) and not touched(second) & set(texts_in(other_rule, "val"))
    assert "came after" in caplog.text


@pytest.mark.thinned
@pytest.mark.parametrize(
    "settings",
    [
        {"shard_tokens": 5000},
        {"seq_len": 128, "shard_tokens": 5000, "packer": BestFit()},
        {"seq_len": 128, "packer": Pad(), "sink": Parquet()},
        {"sink": Llmc(), "tokenizer": Tokenizer(name="bytes")},
        {"tokenizer": Tokenizer(name="bytes", add_eos=False)},
    ],
)
def test_an_output_of_format_1_is_compared_by_its_ids(corpus, settings, monkeypatch):
    cut = sum(len(text.encode()) + settings.get("tokenizer", Tokenizer()).add_eos for text in TEXTS[:400]) + 80
    in_format_1(monkeypatch, corpus, "first", max_tokens=cut, **settings)
    assert texts_in(build(corpus, after="first")) == TEXTS[401:]


@slow
def test_ids_of_another_tokenizer_are_refused_with_a_remedy_that_works(corpus, monkeypatch):
    in_format_1(monkeypatch, corpus, "first", max_docs=100, tokenizer=Tokenizer(name=GPT2))
    with pytest.raises(TokprepError, match=r"only by its ids, as it is of format 1.*reproduce=.*first"):
        build(corpus, after="first")
    Job.from_overrides(["reproduce=first", "output_dir=again"]).run()
    assert texts_in(build(corpus, after="again")) == TEXTS[100:]


@slow
def test_text_and_tokens_go_together_either_way(corpus):
    tokens = Tokens(path=build(corpus, "tokens"))
    build(corpus, "of_text", max_docs=100, sink=Text(), seq_len=32)
    assert texts_in(build(corpus, "a", after="of_text")) == TEXTS[100:]
    with pytest.raises(TokprepError, match="they are not stored"):
        build(tokens, "b", after="of_text")
    assert texts_in(build(tokens, "c", after=build(corpus, "d", max_docs=200))) == TEXTS[200:]
    assert texts_in(build(corpus, "e", after=build(tokens, "f", max_docs=300))) == TEXTS[300:]
    assert texts_in(build(tokens, "g", after="f")) == TEXTS[300:]


@slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_the_plan_says_how_much_is_left(name):
    content = write("plain", TEXTS).read_bytes()
    source = write(name, gzip.compress(content) if name.endswith("gz") else content)
    build(source, "first", max_docs=1000)
    later = job(source, after="first")
    (estimate,) = later.plan().sources
    assert estimate.left == pytest.approx(1 / 3, abs=0.03) and not Path("out").exists()
    assert estimate.tokens == pytest.approx(later.run().tokens, rel=0.1)


@slow
def test_tasks_kills_and_a_cache_change_nothing(corpus, shrink):
    shrink(earlier_keys_in_memory=100)
    build(corpus, "first", max_tokens=200_000, shuffle="global", cache_dir="cache")
    settings = {"source": corpus, "after": "first", "shuffle": "window", "shard_tokens": 30_000, "max_tokens": 150_000}
    expected = contents(build(out="one", **settings))
    assert not touched("one") & touched("first")
    assert contents(build(out="cached", cache_dir="cache", **settings)) == expected
    assert contents(run_as_tasks(job(out="tasks", **settings), 2)) == expected
    crash_and_finish(settings | {"out": "killed"}, [(2, 1, step) for step in (12, 2, 3, 20)], 2)
    assert contents("killed") == expected


def test_an_earlier_output_that_is_missing_or_changed_is_named(corpus):
    with pytest.raises(TokprepError, match=r"after needs a finished output\. .*first does not exist"):
        build(corpus, after="first")
    with pytest.raises(TokprepError, match="after and output_dir name the same folder"):
        build(corpus, after="out")
    build(corpus, after=build(corpus, "first", max_docs=10))
    build(corpus, "first", max_docs=20, overwrite=True)
    with pytest.raises(TokprepError, match="first has changed since"):
        build(corpus, after="first")
    with pytest.raises(TokprepError, match=r"No tokens were written.*1,500 earlier"):
        build(corpus, "empty", after=["first", "out"])
    shutil.rmtree("first")
    assert job(corpus, after="first").run().was_finished


@slow
@pytest.mark.parametrize("format_1", [False, True])
@pytest.mark.parametrize(
    "shape", [{}, {"seq_len": 64, "packer": BestFit(), "shuffle_window": 50}], ids=["plain", "packed"]
)
@pytest.mark.thinned
def test_a_later_phase_keeps_to_the_earlier_output_as_it_was_before_it_grew(corpus, shape, format_1, monkeypatch):
    first = {"source": corpus, "out": "first", "shard_tokens": 20_000, **shape}
    (partial(in_format_1, monkeypatch) if format_1 else build)(max_tokens=50_000, **first)
    second = {"source": corpus, "after": "first", "max_tokens": 30_000, "shard_tokens": 9000}
    expected = contents(build(**second))
    for limit in (55_000, 90_000):
        build(max_tokens=limit, grow=True, **first)
    assert job(**second).run().was_finished
    Path("out/train_000000.npy").unlink()
    assert contents(build(**second)) == expected
    assert contents(Job.from_overrides(["reproduce=out", "output_dir=again"]).run().folder) == expected
    repeated = touched(build(out="third", **second)) & touched("first")
    assert len(repeated) <= format_1  # By ids alone, a document that was cut within its first 64 tokens is missed.


def test_a_later_phase_needs_no_history_of_an_output_that_only_gained_files():
    write("data/a.jsonl", TEXTS[:100])
    build("data", "first")
    expected = contents(build(write("all.jsonl", TEXTS[:300]), after="first"))
    write("data/b.jsonl", TEXTS[100:200])
    build("data", "first", grow=True)
    shutil.rmtree("first/.tokprep")
    Path("out/train_000000.npy").unlink()
    assert contents(build("all.jsonl", after="first")) == expected
    assert texts_in("out") == TEXTS[100:300]


@pytest.mark.parametrize("division", [{"per_file": True, "max_tokens": 20_000}, {"parts": 3, "max_tokens": 60_000}])
@pytest.mark.parametrize("add_eos", [True, False])
@pytest.mark.thinned
def test_the_cut_document_of_each_partition_of_format_1_is_not_repeated(division, add_eos, monkeypatch):
    texts = make_texts(300, words=(100, 200))
    for number in range(3):
        write(f"data/{number}.jsonl", texts[number::3])
    first = in_format_1(monkeypatch, "data", "first", tokenizer=Tokenizer(name="bytes", add_eos=add_eos), **division)
    begun = [bytes(token for token in ids if token < 256) for ids, *_ in origins_in(first)]
    cut = [start for start in begun if start.decode(errors="ignore") not in texts]
    assert sum(len(start) >= 64 for start in cut) >= 1
    known = tuple(start for start in begun if len(start) >= 64)
    assert sorted(texts_in(build("data", after="first"))) == sorted(
        t for t in texts if not t.encode().startswith(known)
    )


def test_a_phase_with_nothing_left_blames_after(corpus):
    with pytest.raises(TokprepError, match=r"1,500 earlier\)\. The outputs in after have used them up"):
        build(corpus, after=build(corpus, "first"))
