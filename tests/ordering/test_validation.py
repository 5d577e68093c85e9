"""Validation sets that stay put, weights of 0, and epochs."""

import glob
import json
import re
from pathlib import Path

import numpy as np
import pytest

import tokprep
from tests.interrupting import crash_and_finish, run_as_tasks
from tests.support import (
    as_json,
    build,
    byte_ids,
    contents,
    ids_in,
    job,
    make_texts,
    manifest_of,
    slow,
    texts_in,
    write,
)
from tokprep import TokenDataset, TokprepError
from tokprep.cli.summary import summarize
from tokprep.cli.views import inspect_text
from tokprep.packers import BestFit
from tokprep.runtime.progress import Progress
from tokprep.sinks.base import built_in
from tokprep.sources import Files, Ingredient, Mix
from tokprep.tokenization import Tokenizer
from tokprep.tokenization.encoder import Encoder
from tokprep.transforms import Dedup, Fim, NearDedup

TEXTS = {name: make_texts(900, seed) for seed, name in enumerate(["web", "code", "code_fr"])}


def mix(max_epochs=1, **weights):
    paths = {name: Path(f"{name}.jsonl") for name in weights}
    for name, path in paths.items():
        path.exists() or write(path, TEXTS[name])
    entries = {
        name: Ingredient(source=Files(path=paths[name]), weight=weight, max_epochs=max_epochs)
        for name, weight in weights.items()
    }
    return Mix(sources=entries)


def shards_of(folder, pattern="*.npy"):
    return {path.name: path.read_bytes() for path in Path(folder).glob(pattern)}


@slow
def test_val_seed_keeps_the_split_while_seed_changes_the_order():
    settings = {"source": write("a.jsonl", TEXTS["web"]), "val_fraction": 0.1, "shuffle": "global"}
    usual, other = build(out="usual", **settings), build(out="other", seed=43, val_seed=42, **settings)
    assert set(texts_in(other, "val")) == set(texts_in(usual, "val")) and texts_in(other) != texts_in(usual)
    assert manifest_of(other)["warnings"] == manifest_of(usual)["warnings"] == []
    moved = build(out="moved", seed=43, **settings)
    assert set(texts_in(moved, "val")) & set(texts_in(usual))
    assert "val_seed=42" in manifest_of(moved)["warnings"][0]
    partial = build(out="partial", seed=43, val_seed=42, val_tokens=2000, **settings)
    assert "val_per_source=true" in manifest_of(partial)["warnings"][0]


@slow
def test_a_sources_validation_set_depends_on_nothing_but_the_source():
    common = {"val_per_source": True, "val_tokens": 3000, "val_fraction": 0.1, "val_seed": 5, "shard_tokens": 2000}
    first = build(mix(web=1, code=1), "first", **common)
    others = [
        build(mix(code_fr=1, code=9, web=1), "weights", max_tokens=5000, shuffle="window", seed=1, **common),
        build(mix(web=0, code=1, max_epochs=2), "none", shuffle="global", max_docs=10, **common),
        build(mix(code=1, web=2), "parts", parts=2, **common),
    ]
    assert len(expected := shards_of(first, "val_*")) == 4
    for folder in others:
        assert {name: shards_of(folder)[name] for name in expected} == expected
    held_out = texts_in(build("code.jsonl", "plain", val_fraction=0.1, val_seed=5), "val")
    assert ids_in(first, "val_code") == byte_ids(held_out)[:3000]
    assert not set(held_out) & set(texts_in(first))
    found = TokenDataset(others[0], 100, "val", source="code")
    assert np.concatenate([row["input_ids"] for row in found]).tolist() == byte_ids(held_out)[:3000]
    with pytest.raises(TokprepError, match="has those of: code, code_fr, web"):
        TokenDataset(others[0], 100, "val", source="math")
    with pytest.raises(TokprepError, match="val_per_source=true"):
        TokenDataset("plain", 100, "val", source="code")


def test_the_work_files_of_a_validation_set_do_not_grow_with_the_other_sources():
    def journal_bytes(out, **weights):
        folder = build(mix(**weights), out, val_per_source=True, val_fraction=0.1)
        return (folder / ".tokprep/0/journal").stat().st_size

    assert journal_bytes("three", web=1, code=1, code_fr=1) == journal_bytes("one", web=1)


def test_the_removals_from_a_validation_set_are_listed_under_its_source():
    write("code.jsonl", TEXTS["code"][:100] * 2)
    folder = build(mix(web=1, code=0), transform=[Dedup()], val_per_source=True, val_fraction=0.2)
    removed = [json.loads(line) for line in (folder / "removed.log").read_text().splitlines()]
    assert [line["source"] for line in removed] == ["code"] * len(texts_in(folder, "val_code")) != []
    assert [source["removed"]["dedup"] for source in manifest_of(folder)["sources"]] == [0, len(removed)]


def test_it_encodes_no_training_document_to_find_validation(monkeypatch):
    encoded = Path("count").absolute()

    def counting(self, texts, *rest, encode=Encoder.encode):
        with encoded.open("ab") as file:
            file.write(b"." * len(texts))
        return encode(self, texts, *rest)

    monkeypatch.setattr(Encoder, "encode", counting)
    manifest = manifest_of(build(write("a.jsonl", [*TEXTS["web"], ""]), val_per_source=True, val_fraction=0.2))
    assert encoded.stat().st_size == 900 == sum(split["documents"] for split in manifest["splits"].values())
    assert (manifest["skipped"]["held_out"], manifest["skipped"]["empty"]) == (
        manifest["splits"]["val"]["documents"],
        1,
    )
    assert not any(manifest["dropped"].values())


@slow
def test_transforms_leave_it_independent_and_training_loses_its_near_copies():
    held_out = texts_in(
        build(write("code.jsonl", long := make_texts(300, 1, (200, 300))), "plain", val_fraction=0.1), "val"
    )
    write("web.jsonl", [*(f"{text} more" for text in long), *long[:50]])
    tokenizer = Tokenizer(name="bytes", extra_tokens=["<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
    common = {"val_per_source": True, "val_fraction": 0.1, "val_seed": 42, "tokenizer": tokenizer}
    cleaned = {"transform": [Dedup(), NearDedup(), Fim()], **common}
    alone, mixed = build(mix(code=1), "alone", **cleaned), build(mix(web=1, code=1), "mixed", seed=9, **cleaned)
    assert ids_in(mixed, "val_code") == ids_in(alone, "val_code") != byte_ids(held_out)
    assert tokprep.verify(mixed).sound
    trained = texts_in(build(mix(web=1, code=0), "near", transform=[NearDedup()], **common))
    assert len(trained) > 200 and not {f"{text} more" for text in held_out} & set(trained)


@slow
def test_tasks_and_kills_give_the_same_sets():
    settings = {
        "source": mix(web=2, code=1, code_fr=0),
        "val_per_source": True,
        "val_tokens": 4000,
        "val_fraction": 0.1,
    }
    settings |= {"shuffle": "global", "packer": BestFit(), "seq_len": 128, "shard_tokens": 3000, "max_tokens": 20_000}
    expected = contents(build(out="one", transform=[Dedup()], **settings))
    assert contents(run_as_tasks(job(out="tasks", transform=[Dedup()], **settings), 3)) == expected
    crash_and_finish(settings | {"out": "killed", "transform": [Dedup()]}, [(2, 1, 25), (1, 2, 40), (2, 1, 30)], 1)
    assert contents("killed") == expected
    Path("killed/val_code_000001.npy").unlink()
    assert contents(build(out="killed", transform=[Dedup()], **settings)) == expected


@pytest.mark.thinned
@pytest.mark.parametrize(
    "sink", [sink for sink in built_in() if sink.format not in ("text", "documents")], ids=lambda sink: sink.format
)
def test_each_recipe_names_the_sets(sink):
    one = job(mix(code=1, code_fr=1), sink=sink(), seq_len=64, val_per_source=True, val_fraction=0.1)
    recipe = summarize(one, one.run(), 1).partition("to read it")[2]
    assert "code_fr" in recipe and tokprep.verify("out", workers=1).sound
    files = [str(one.folder / shard["file"]) for shard in manifest_of("out")["shards"] if shard.get("source") == "code"]
    for pattern in re.findall(r"val_code_\?+[.\w]+", recipe):
        assert glob.glob(f"{one.folder}/{pattern}") == files


def test_inspect_gives_the_shares_of_the_split_that_it_shows():
    folder = build(mix(web=9, code=1), val_per_source=True, val_tokens=1000, val_fraction=0.1)
    found = tokprep.inspect(folder, split="val")
    assert found.tokens_by_source == {"web": 1000, "code": 1000}
    assert tokprep.inspect(folder, split="val_code").tokens_by_source == {"web": 0, "code": 1000}
    text = inspect_text(as_json(found), whole_rows=False)
    assert re.search(r"val from code +1,000 tokens, 50.0%", text) and "90.0%" not in text


def test_a_weight_of_0_gives_the_bytes_of_the_mix_without_that_source():
    source = mix(code=0, web=2, code_fr=1)
    Path("code.jsonl").unlink()
    settings = {"shuffle": "window", "val_fraction": 0.1}
    assert shards_of(build(source, **settings)) == shards_of(build(mix(web=2, code_fr=1), "other", **settings))
    assert tokprep.inspect("out").rows and tokprep.verify("out").sound
    with pytest.raises(TokprepError, match="Every source of the mix has the weight 0"):
        mix(web=0)


@pytest.mark.thinned
@pytest.mark.parametrize("shuffle", ["window", "global"])
def test_epochs_are_given_for_a_source_that_a_shuffle_has_read_to_its_end(shuffle):
    whole = len(ids_in(build(write("web.jsonl", TEXTS["web"]), "whole", val_fraction=0.2)))
    web, _ = manifest_of(build(mix(web=1, code=1), shuffle=shuffle, max_tokens=50_000, val_fraction=0.2))["sources"]
    assert web["epochs"] == round(web["tokens"] / whole, 4)


def test_epochs_are_given_for_sources_that_end_together():
    twins = {name: Ingredient(source=Files(path=write(f"{name}.jsonl", [name * 9] * 5))) for name in "ab"}
    assert [source["epochs"] for source in manifest_of(build(Mix(sources=twins)))["sources"]] == [1, 1]


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": 2000, "val_tokens": 30_000, "val_fraction": 0.02},
        {"max_tokens": 2_000_000, "shuffle": "global"},
        {"max_tokens": 20_000, "shuffle": "window", "shuffle_window": 5000},
    ],
)
def test_progress_follows_the_work(settings, monkeypatch, shrink):
    seen = []
    monkeypatch.setattr(Progress, "is_due", True)
    monkeypatch.setattr(Progress, "update", lambda self, tokens, fraction, phase: seen.append((tokens, fraction)))
    shrink(chunk_bytes=20_000)
    sources = {
        name: Files(path=write(f"{name}.jsonl", make_texts(size, size))) for name, size in [("a", 9000), ("b", 20_000)]
    }
    build(Mix(sources={name: Ingredient(source=one, max_epochs=50) for name, one in sources.items()}), **settings)
    total = seen[-1][0]
    middle = [(tokens / total, fraction) for tokens, fraction in seen if 0.2 < tokens / total < 0.8]
    assert len(middle) > 5 and all(read / 2 < fraction < min(read * 2, 0.95) for read, fraction in middle), middle
    assert seen[-1][1] > 0.9
