"""Shuffles, mixes and the validation split."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import build, ids_in, make_texts, manifest_of, origins_in, slow, texts_in, write
from tokprep import TokprepError
from tokprep.inputs import Units, apportion, divide_share, share_of_inputs
from tokprep.sizes import DEFAULT_SIZES
from tokprep.sources import Files, Ingredient, Input, Mix, Tokens
from tokprep.tokenization import Tokenizer


def numbered_files(files=20, each=200):
    for file in range(files):
        write(f"d/{file}.jsonl", [str(file * each + n) for n in range(each)])
    return list(range(files * each))


def order_of(folder):
    return [int(text) for text in texts_in(folder)]


def unevenness(order, bins=10):
    """Chi-squared of where documents were against where they are. A uniform permutation gives about 81."""
    table = np.histogram2d(order, np.arange(len(order)), bins)[0]
    return ((table - table.mean()) ** 2 / table.mean()).sum()


def test_the_window_shuffle_moves_files_and_documents():
    numbers = numbered_files()
    order = order_of(build("d", shuffle="window", shuffle_window=200))
    files = [{number // 200 for number in order[start : start + 200]} for start in range(0, 4000, 200)]
    assert sorted(order) == numbers
    assert all(len(one) == 1 for one in files) and files != sorted(files, key=min)
    assert order[:200] != sorted(order[:200])
    assert order != order_of(build("d", "other", shuffle="window", shuffle_window=200, seed=1))


def test_the_global_shuffle_is_uniform_where_a_local_one_is_not():
    numbers = numbered_files()
    order = order_of(build("d", shuffle="global", shuffle_window=1000))
    assert sorted(order) == numbers
    assert unevenness(order) < 137  # exceeded once in 10,000 times
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.06
    assert unevenness(order_of(build("d", "local", shuffle="window", shuffle_window=1000))) > 1000


@slow
def test_the_global_order_does_not_depend_on_memory_and_a_budget_samples_all_of_it(shrink, caplog):
    numbered_files()
    in_memory = ids_in(build("d", shuffle="global"))
    shrink(sort_in_memory=9)  # buckets have to be sorted on disk in turn
    assert ids_in(build("d", "on_disk", shuffle="global")) == in_memory
    caplog.set_level("INFO", "tokprep")
    assert ids_in(build("d", "sample", shuffle="global", max_tokens=999)) == in_memory[:999]
    assert "whole source" in caplog.text


def splitmix(*values):
    state = 0
    for value in values:
        state = (state + value + 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        state ^= state >> 31
    return state


def test_a_seeds_order_is_the_documented_one():
    numbered_files(files=3, each=5)
    key = {file * 5 + line: splitmix(7, 0, file << 32, line) for file in range(3) for line in range(5)}
    assert order_of(build("d", shuffle="global", seed=7)) == sorted(key, key=key.get)
    files = sorted(range(3), key=lambda file: splitmix(7, 0, file, 0))
    expected = [number for file in files for number in sorted(range(file * 5, file * 5 + 5), key=key.get)]
    assert order_of(build("d", "window", shuffle="window", shuffle_window=5, seed=7)) == expected


def mix(**entries):
    return Mix(sources={name: Ingredient(source=Files(path=f"{name}.jsonl"), **keys) for name, keys in entries.items()})


def test_every_shard_of_a_mix_is_on_the_ratio_of_tokens():
    write("a.jsonl", ["a" * (1 + n % 9) for n in range(20_000)])
    write("b.jsonl", ["b" * (20 + n % 30) for n in range(3000)])
    folder = build(mix(a={"weight": 3}, b={"weight": 1}), max_tokens=100_003, shard_tokens=10_000)
    assert len(ids_in(folder)) == 100_003
    owners = np.array([path.endswith("b.jsonl") for ids, path, _, _ in origins_in(folder) for _ in ids])
    assert np.abs(owners[:100_000].reshape(10, -1).sum(axis=1) - 2500).max() <= 2 * 50
    reported = [
        (source["name"], source["tokens"], round(source["share"], 2)) for source in manifest_of(folder)["sources"]
    ]
    assert reported == [("a", (~owners).sum(), 0.75), ("b", owners.sum(), 0.25)]


def test_a_source_that_runs_out_says_how_much_it_has_unless_it_may_repeat():
    write("a.jsonl", ["a" * 9] * 100)
    write("b.jsonl", [f"b{n:08}" for n in range(10)])
    with pytest.raises(TokprepError, match=r"sources\.b runs out: it has 100 tokens.* 250.*b.max_epochs=3"):
        build(mix(a={}, b={}), max_tokens=500)
    folder = build(mix(a={}, b={"max_epochs": 3}), max_tokens=500, shuffle="window")
    repeated = [text for text in texts_in(folder) if text[0] == "b"]
    assert sorted(Counter(repeated).values()) == [2] * 5 + [3] * 5
    assert repeated[:10] != repeated[10:20]
    assert manifest_of(folder)["sources"][1]["epochs"] == 2.5


@pytest.mark.parametrize(("max_epochs", "from_b"), [(1, 10), (1.5, 15)])
def test_without_a_budget_the_mix_ends_with_its_first_source(max_epochs, from_b):
    write("a.jsonl", ["a"] * 100)
    write("b.jsonl", ["b"] * 10)
    assert "".join(texts_in(build(mix(a={}, b={"max_epochs": max_epochs})))) == "ab" * from_b + "a"


def test_token_sources_of_different_tokenizers_are_refused(wide):
    path = write("a.jsonl", ["a"])
    folders = {"x": build(path, "x"), "y": build(path, "y", tokenizer=Tokenizer(name=wide))}
    with pytest.raises(TokprepError, match="y was made by another tokenizer"):
        build(Mix(sources={name: Ingredient(source=Tokens(path=folder)) for name, folder in folders.items()}))


@slow
def test_a_document_keeps_its_side_when_the_corpus_grows_or_is_reordered():
    texts = make_texts(2000)
    small = build(write("a.jsonl", texts[:1000]), val_fraction=0.1)
    held = texts_in(small, "val")
    assert 60 < len(held) < 140
    assert texts_in(small) == [text for text in texts[:1000] if text not in held]
    large = build(write("b.jsonl", texts[::-1] + texts), "large", val_fraction=0.1, shuffle="global")
    assert set(texts_in(large, "val")) & set(texts[:1000]) == set(held)
    assert not set(texts_in(large, "val")) & set(texts_in(large))
    assert texts_in(build("a.jsonl", "seeded", val_fraction=0.1, seed=1), "val") != held


@pytest.mark.thinned
@pytest.mark.parametrize("shuffle", ["none", "window", "global"])
def test_val_tokens_is_exact_whatever_max_tokens_is(shuffle):
    write("a.jsonl", make_texts(3000))
    write("b.jsonl", make_texts(900, seed=1))
    source, found = mix(a={"weight": 2}, b={"max_epochs": 2}), []
    for max_tokens in (100, 300_000, None):
        folder = build(source, f"out{max_tokens}", val_tokens=2500, max_tokens=max_tokens, shuffle=shuffle)
        assert max_tokens in (None, len(ids_in(folder)))
        found.append(ids_in(folder, "val"))
    assert len(found[0]) == 2500 and found[0] == found[1] == found[2]
    assert len(set(texts_in(folder, "val"))) == len(texts_in(folder, "val"))


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 900_000), st.booleans()), min_size=1, max_size=9), st.integers(1, 12))
def test_parts_hold_every_unit_once_and_are_balanced(files, parts):
    inputs = [Input(path=str(n), size=size, splittable=splittable) for n, (size, splittable) in enumerate(files)]
    share = share_of_inputs(inputs, 0, len(inputs), DEFAULT_SIZES, parts)
    every, shares = Units(inputs, share), [Units(inputs, one) for one in divide_share(inputs, share, parts)]
    assert [unit for units in shares for unit in units.ids(0, len(units))] == every.ids(0, len(every))
    assert sum(map(bool, shares)) == min(parts, len(every))
    assert max(units.sizes.sum() for units in shares) <= every.sizes.sum() / parts + every.sizes.max()


@given(st.integers(0, 10**13), st.lists(st.integers(0, 10**13), min_size=1, max_size=9), st.integers(1, 4096))
def test_a_budget_is_divided_exactly(total, weights, step):
    shares = apportion(total, weights, step)
    assert sum(shares) == total and min(shares) >= 0
    assert sum(share % step != 0 for share in shares) <= 1
