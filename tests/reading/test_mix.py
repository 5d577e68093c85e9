"""`TokenMix`. Most outputs here are bare files whose ids count up, so that a row shows where it is from."""

import pickle
import re
import resource
import tracemalloc
from ast import literal_eval
from fractions import Fraction

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.chat.talk import chat, plain_tokenizer, records, reply, user
from tests.support import EOS, build, make_texts, write
from tokprep import TokenDataset, TokenMix, TokenSampler, TokprepError

FOREVER = float("inf")
WEIGHTS = st.dictionaries(st.sampled_from("abcdef"), st.sampled_from([0.0005, 0.01, 0.3, 1, 2, 7]), min_size=1)
STAGES = st.lists(st.tuples(st.integers(1, 300), WEIGHTS), min_size=1, max_size=4)


def counting(**rows):
    """Return data sets with so many rows of two ids: the data set's number, and the row's."""
    datasets = {}
    for number, (name, length) in enumerate(rows.items()):
        np.save(f"{name}.npy", np.column_stack([np.full(length, number), np.arange(length)]).astype("u4").ravel())
        datasets[name] = TokenDataset(f"{name}.npy", 2)
    return datasets


def sparse(name, rows):
    """Return a data set of any length, in a file that takes no room."""
    with open(f"{name}.bin", "wb") as file:
        file.truncate(2 * rows)
    return TokenDataset(f"{name}.bin", 1, dtype="uint16")


@pytest.fixture
def six():
    return counting(a=1, b=2, c=17, d=64, e=65, f=300)


def order(mix, start=0, stop=None):
    return [mix.locate(position) for position in range(start, len(mix) if stop is None else stop)]


def rows_of(loader):
    return [row for batch in loader for row in batch["input_ids"].tolist()]


def test_a_seeds_order_never_changes():
    """Checkpoints of running jobs depend on these. Never record them again."""
    small = TokenMix(counting(web=10, code=4), [(8, {"web": 3, "code": 1}), (6, {"web": 1, "code": 1})], max_epochs=2)
    assert " ".join(f"{name[0]}{row}" for name, row in order(small)) == "w4 w3 c2 w9 w5 w2 w8 c0 w6 c3 c1 w7 c0 w1"
    datasets = {f"s{number}": sparse(f"s{number}", 10**9 + number) for number in range(7)}
    stages = [(10**10, {name: 0.0005 + number / 7 for number, name in enumerate(datasets)})] * 2
    large = TokenMix(datasets, stages, seed=7, max_epochs=6)
    assert order(large, 15 * 10**9, 15 * 10**9 + 3) == [("s3", 729155797), ("s6", 378774246), ("s5", 902421974)]


@given(stages=STAGES, seed=st.integers(0, 2**32))
def test_each_epoch_has_every_row_once_also_across_stages(six, stages, seed):
    located = order(TokenMix(six, stages, seed=seed, max_epochs=FOREVER))
    for name, dataset in six.items():
        rows = [row for source, row in located if source == name]
        epochs = [tuple(rows[start : start + len(dataset)]) for start in range(0, len(rows), len(dataset))]
        assert all(len(set(epoch)) == len(epoch) and max(epoch) < len(dataset) for epoch in epochs)
        whole_epochs = epochs[:-1]
        assert len(dataset) < 17 or len(set(whole_epochs)) == len(whole_epochs)


@given(stages=STAGES, later=STAGES, cut=st.integers(1, 300))
def test_later_stages_and_the_order_of_the_dicts_change_nothing(six, stages, later, cut):
    *earlier, (rows, weights) = stages
    branched = [*earlier, (min(cut, rows), dict(reversed(weights.items()))), *later]
    shared = sum(rows for rows, _ in branched[: len(stages)])
    used = {name: six[name] for name in reversed(six) if any(name in weights for _, weights in stages)}
    first, second = TokenMix(used, stages, max_epochs=FOREVER), TokenMix(six, branched, max_epochs=FOREVER)
    assert order(first, 0, shared) == order(second, 0, shared)


@given(stages=STAGES, data=st.data())
def test_a_row_depends_only_on_its_position(six, stages, data):
    mix = TokenMix(six, stages, max_epochs=FOREVER)
    expected = [["abcdef".index(name), row] for name, row in order(mix)]
    batches = data.draw(st.lists(st.lists(st.integers(-len(mix), len(mix) - 1), min_size=1, max_size=4), max_size=4))
    fresh = pickle.loads(pickle.dumps(TokenMix(six, stages, max_epochs=FOREVER)))
    assert rows_of(DataLoader(fresh, batch_sampler=batches)) == [expected[p] for batch in batches for p in batch]
    assert mix[np.int64(0)]["input_ids"].tolist() == expected[0]
    with pytest.raises(IndexError):
        mix[len(mix)]


@given(stages=STAGES, before=st.integers(1, 4), after=st.integers(1, 4), data=st.data())
def test_any_ranks_give_one_order_and_resume_into_a_longer_mix(six, stages, before, after, data):
    short = TokenMix(six, stages, max_epochs=FOREVER)
    longer = TokenMix(six, [*stages, (9, {"f": 1})], max_epochs=FOREVER)
    steps = data.draw(st.integers(0, len(short) // before))

    def interleaved(mix, ranks, state=None):
        samplers = [TokenSampler(mix, shuffle=False, rank=rank, world_size=ranks) for rank in range(ranks)]
        for sampler in samplers if state else []:
            sampler.load_state_dict(state)
        shares = [rows_of(DataLoader(mix, 50, sampler=sampler)) for sampler in samplers]
        return [row for step in zip(*shares, strict=True) for row in step], samplers[0]

    begun, sampler = interleaved(short, before)
    resumed, _ = interleaved(longer, after, sampler.state_dict(rows_done=steps))
    seen = begun[: steps * before] + resumed
    assert len(seen) > len(longer) - after
    assert seen == interleaved(longer, 1)[0][: len(seen)]


@pytest.mark.parametrize(
    "weights",
    [
        [0.9995, 0.0005],
        [99] + [1] * 99,
        [0.0005] * 50 + [1 / number for number in range(1, 51)],
        [1.6**n for n in range(20)],
    ],
    ids=["tiny", "many alike", "long tail", "deep"],
)
@pytest.mark.parametrize("start", [0, 10**10])
def test_every_stretch_has_its_shares_to_within_a_few_rows(weights, start):
    dataset = sparse("any", 1000)
    named = {str(number): weight for number, weight in enumerate(weights)}
    mix = TokenMix(dict.fromkeys(named, dataset), [(start + 8000, named)], max_epochs=FOREVER)
    sources = np.array([int(name) for name, _ in order(mix, start)])
    for number, weight in enumerate(weights):
        surplus = np.cumsum([0, *(sources == number)]) - np.arange(8001) * weight / sum(weights)
        assert surplus.max() - surplus.min() < 4  # The largest error of any stretch.


def test_every_rank_sees_every_data_set(six):
    sources = [name for name, _ in order(TokenMix(six, [(4000, {"e": 1, "f": 1})], max_epochs=FOREVER))]
    assert all(200 < sources[rank::8].count("e") < 300 for rank in range(8))


def test_weights_by_length_give_exactly_one_epoch_of_everything(six):
    weights = {name: len(dataset) for name, dataset in six.items()}
    mix = TokenMix(six, [(sum(weights.values()), weights)])
    assert sorted(order(mix)) == [(name, row) for name in six for row in range(weights[name])]


def test_only_the_ratios_of_the_weights_count_and_the_seed(six):
    def mixed(first, second, seed=42):
        return order(TokenMix(six, [(90, {"f": first, "e": second, "a": 0})], seed=seed))

    assert mixed(7, 3) == mixed(0.7, 0.3) == mixed(np.float32(0.7), Fraction(3, 10)) != mixed(7, 3, seed=1)


@given(stages=STAGES)
def test_too_few_rows_are_refused_exactly_when_one_would_repeat_and_the_advice_works(six, stages):
    located = order(TokenMix(six, stages, max_epochs=FOREVER))
    if len(set(located)) == len(located):
        assert order(TokenMix(six, stages)) == located
        return
    with pytest.raises(TokprepError, match="The stages take") as refusal:
        TokenMix(six, stages)
    advice = literal_eval(re.search(r"max_epochs=(\{.*\})", str(refusal.value))[1])
    assert order(TokenMix(six, stages, max_epochs=advice)) == located


@pytest.mark.parametrize(
    ("stages", "options", "message"),
    [
        ([], {}, "a list of"),
        ((10, {"f": 1}), {}, "a list of"),
        ([(0, {"f": 1})], {}, r"rows of stages\[0\]"),
        ([(5, {"f": 1}), (5, {"g": 1})], {}, r"stages\[1\] names g"),
        ([(5, {"f": 0})], {}, "no weight above 0"),
        *(([(5, {"f": weight})], {}, "Give a number of 0 or more") for weight in (-1, float("nan"), FOREVER, "1")),
        ([(5, {"f": 1})], {"max_epochs": {"g": 2}}, "max_epochs names g"),
        ([(5, {"f": 1})], {"max_epochs": None}, "Give a number above 0"),
        ([(151, {"f": 1})], {"max_epochs": 0.5}, "151 of the 300 rows of f"),
        ([(2**60, {"f": 1})], {"max_epochs": FOREVER}, "Shorten them"),
    ],
)
def test_bad_arguments_are_refused(six, stages, options, message):
    with pytest.raises(TokprepError, match=message):
        TokenMix(six, stages, **options)


def test_outputs_that_do_not_go_together_are_refused(wide):
    path = write("a.jsonl", make_texts(5))
    first = TokenDataset(build(path, "first", seq_len=8))
    for other, message in [
        (TokenDataset(build(path, "second", seq_len=8, tokenizer=wide)), "different vocabularies"),
        (TokenDataset("first", 16), "the same seq_len"),
        (TokenDataset("first", position_ids=True), "position_ids"),
        ("first", "map names to TokenDatasets"),
    ]:
        with pytest.raises(TokprepError, match=message):
            TokenMix({"a": first, "b": other}, [(2, {"a": 1, "b": 1})])
    with pytest.raises(TokprepError, match="shorter than one row"):
        TokenMix({"a": TokenDataset("first", 10**6)}, [(1, {"a": 1})], max_epochs=FOREVER)


def test_a_sampler_refuses_to_shuffle_a_mix_or_to_resume_another_one(six):
    mix = TokenMix(six, [(40, {"e": 1, "f": 1})])
    with pytest.raises(TokprepError, match="shuffle=False"):
        TokenSampler(mix)
    state = TokenSampler(mix, shuffle=False).state_dict(rows_done=20)
    for other in [
        TokenMix(six, [(40, {"e": 1, "f": 2})]),
        TokenMix(six, [(40, {"e": 1, "f": 1})], seed=1),
        TokenMix(six | {"e": six["d"]}, [(40, {"e": 1, "f": 1})]),
        TokenMix(six, [(19, {"e": 1, "f": 1})]),
        TokenMix(six, [(19, {"e": 1, "f": 1}), (21, {"f": 1})]),
    ]:
        with pytest.raises(TokprepError, match="does not begin with the same rows"):
            TokenSampler(other, shuffle=False).load_state_dict(state)
    advised = TokenSampler(TokenMix(six, [(20, {"e": 1, "f": 1}), (2, {"f": 1})]), shuffle=False)
    advised.load_state_dict(state)
    assert list(advised) == [20, 21]


def test_outputs_with_and_without_a_loss_mask_mix():
    conversation = write("chat.jsonl", records([[user("a"), reply("b")]]))
    datasets = {
        "text": TokenDataset(build(write("text.jsonl", ["x" * 20]), "text"), 21),
        "chat": TokenDataset(build(chat(conversation), "chat", tokenizer=plain_tokenizer()), 21, labels=True),
    }
    mix = TokenMix(datasets, [(2, {"text": 1, "chat": 1})])
    (batch,) = DataLoader(mix, 2)
    labels = {mix.locate(position)[0]: batch["labels"][position].tolist() for position in range(2)}
    assert labels == {"text": [*b"x" * 20, EOS], "chat": [-100] * 19 + [*b"b", EOS]}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_data_loader_resumes_twice(six, workers):
    mix = TokenMix(six, [(60, {"e": 1, "f": 3})])
    for dataset, shuffle in [(mix, False), (six["e"], True)]:
        seen, state = [], {}
        for steps in (3, 4, 100):
            loader = StatefulDataLoader(dataset, 5, sampler=TokenSampler(dataset, shuffle=shuffle), num_workers=workers)
            loader.load_state_dict(state)
            seen += rows_of(batch for _, batch in zip(range(steps), loader, strict=False))
            state = loader.state_dict()
        assert seen == rows_of(DataLoader(dataset, 5, sampler=TokenSampler(dataset, shuffle=shuffle)))


def test_a_hundred_data_sets_of_ten_billion_rows_need_little_memory_and_few_files(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (256, 256))
    datasets = {str(number): sparse(number, 10**8) for number in range(100)}
    open_files = psutil.Process().num_fds()
    tracemalloc.start()
    mix = TokenMix(datasets, [(10**10, dict.fromkeys(datasets, 1))])
    (batch,) = DataLoader(mix, 300, sampler=range(10**10 - 300, 10**10))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert torch.equal(batch["input_ids"], torch.zeros(300, 1, dtype=torch.int64))
    assert peak_bytes < 5_000_000
    assert psutil.Process().num_fds() <= open_files + 64
