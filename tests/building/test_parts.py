"""One job in several parts, which make one data set."""

from pathlib import Path

import pytest

from tests.ordering.test_order import mix
from tests.support import build, cli, contents, ids_in, job, make_texts, manifest_of, origins_in, slow, texts_in, write
from tokprep import TokenDataset, TokprepError
from tokprep.sources import Tokens

TEXTS = make_texts(4000)


def test_parts_of_one_file_are_balanced_and_hold_every_document_once_with_its_origin():
    folder = build(write("a.jsonl", TEXTS), parts=3)
    assert texts_in(folder) == TEXTS
    sizes = [path.stat().st_size for path in folder.glob("train_*.npy")]
    assert len(sizes) == 3 and max(sizes) < 1.5 * min(sizes)
    assert [record for _, _, record, _ in origins_in(folder)] == list(range(1, 4001))


def test_parts_may_run_in_any_order_and_readers_wait_for_the_last():
    path = write("a.jsonl", TEXTS)
    assert job(path, parts=3, part=2).run().missing_parts == (0, 1)
    with pytest.raises(TokprepError, match="missing parts: 0, 1"):
        TokenDataset("out", 8)
    for part in (0, 1):
        build(path, parts=3, part=part)
    assert contents("out") == contents(build(path, "at_once", parts=3))


@slow
def test_parts_fan_out_under_the_parallel_launcher():
    path = write("a.jsonl", TEXTS)
    cli("source.path=a.jsonl", "tokenizer=bytes", "parts=3", "resources=parallel", "output_dir=out")
    assert len(list(Path("outputs/logs").glob("*/*/outcome.json"))) == 3
    assert contents("out") == contents(build(path, "local", parts=3))


def test_the_budget_is_exact_even_with_empty_parts_and_a_short_part_is_named():
    write("d/a.jsonl", ["a" * 99] * 9)
    write("d/b.jsonl", [{"text": "b" * 9, "ballast": "x" * 90}] * 9)
    assert len(ids_in(build("d", parts=4, max_tokens=101))) == 101
    assert "share: part 1." in manifest_of(build("d", "short", parts=2, max_tokens=600))["warnings"][0]


def test_a_mix_keeps_its_ratio_in_every_part_or_is_refused():
    write("a.jsonl", TEXTS)
    write("b.jsonl", make_texts(2000, seed=1))
    folder = build(mix(a={"weight": 3}, b={}), parts=2, max_tokens=200_000, shard_tokens=100_000)
    owners = [path.endswith("b.jsonl") for ids, path, _, _ in origins_in(folder) for _ in ids]
    assert [round(sum(owners[start : start + 100_000]) / 1000) for start in (0, 100_000)] == [25, 25]
    write("b.jsonl", ["tiny"])
    with pytest.raises(TokprepError, match=r"sources\.b has 1 unit.*parts=1"):
        build(mix(a={}, b={}), "refused", parts=2)


@slow
def test_a_global_shuffle_of_tokens_stays_global():
    tokens = Tokens(path=build(write("a.jsonl", TEXTS), "tokens", shard_tokens=150_000))
    in_parts = texts_in(build(tokens, shuffle="global", parts=3))
    assert sorted(in_parts) == sorted(TEXTS) and in_parts != TEXTS
    assert in_parts == texts_in(build(tokens, "whole", shuffle="global"))
    assert manifest_of("out")["sources"][0]["read"] == manifest_of("whole")["sources"][0]["read"]


def test_an_input_that_changes_between_parts_is_refused():
    path = write("a.jsonl", TEXTS)
    build(path, parts=2, part=0)
    write(path, ["new first line", *TEXTS])
    with pytest.raises(TokprepError, match="has changed"):
        build(path, parts=2, part=1)
