import os
import pickle
import subprocess
import sys
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate

from tests.support import ROOT, build, byte_ids, make_texts, write
from tokprep import TokenDataset, TokenSampler, TokprepError, sinks
from tokprep.packers import BestFit

TEXTS = make_texts(30)
ROWS = np.array(byte_ids(TEXTS)[: len(byte_ids(TEXTS)) // 50 * 50]).reshape(-1, 50).tolist()


def all_of(data, key="input_ids"):
    return [item[key].tolist() for item in data]


@pytest.mark.thinned
@pytest.mark.parametrize("sink", [sinks.Npy, sinks.Megatron, sinks.Datatrove, sinks.Olmo, sinks.NanoGpt, sinks.Torch])
def test_windows_run_across_shards_and_positions_restart_only_at_documents(sink):
    data = TokenDataset(build(write("a.jsonl", TEXTS), sink=sink(shard_tokens=1333)), 50, position_ids=True)
    assert all_of(data) == ROWS
    assert data[-1]["input_ids"].dtype == data[0]["position_ids"].dtype == torch.int64
    positions = np.concatenate([np.arange(len(text.encode()) + 1) for text in TEXTS])[: 50 * len(ROWS)]
    assert all_of(data, "position_ids") == np.minimum(positions.reshape(-1, 50), np.arange(50)).tolist()


def test_labels_and_positions_come_from_the_index_and_not_from_a_search_for_eos():
    from tokprep.tokenization import Tokenizer

    path, tokenizer = write("a.jsonl", ["a<|endoftext|>b", "c"]), Tokenizer(name="bytes", special_text="token")
    folder = build(path, seq_len=8, packer=BestFit(), tokenizer=tokenizer)
    (item,) = TokenDataset(folder, labels=True, position_ids=True)
    assert {key: value.tolist() for key, value in item.items()} == {
        "input_ids": [97, 256, 98, 256, 99, 256, 256, 256],
        "labels": [-100, 256, 98, 256, -100, 256, -100, -100],
        "position_ids": [0, 1, 2, 3, 0, 1, 0, 1],
    }
    assert all_of(TokenDataset(folder, labels=True), "labels") == [[97, 256, 98, 256, 99, 256, -100, -100]]


def test_bare_files():
    ids = np.array(byte_ids(TEXTS), np.uint32)
    ids.tofile("bare.npy")
    np.save("real.npy", ids)
    build(write("a.jsonl", TEXTS), sink=sinks.Megatron())
    for path, dtype in [("bare.npy", "uint32"), ("real.npy", None), ("out/train_000000", None), ("out/*.bin", None)]:
        assert all_of(TokenDataset(path, 50, dtype=dtype)) == ROWS
    with pytest.raises(TokprepError, match="Set dtype to uint16 or uint32"):
        TokenDataset("bare.npy", 50)
    with pytest.raises(TokprepError, match="dtype=uint32"):
        TokenDataset("bare.npy", 50, dtype="uint16")


@pytest.mark.thinned
@pytest.mark.parametrize("start_method", [None, "fork", "spawn"])
def test_data_loaders(start_method):
    data = TokenDataset(build(write("a.jsonl", TEXTS), seq_len=50))
    assert data[0]["input_ids"].numpy().astype("<u2").tobytes() not in pickle.dumps(data)
    loader = DataLoader(data, batch_size=8, num_workers=int(bool(start_method)), multiprocessing_context=start_method)
    assert torch.cat([batch["input_ids"] for batch in loader]).tolist() == ROWS


def test_a_collate_function_that_changes_items_is_obeyed():
    def shorten(items):
        for item in items:
            item["input_ids"] = item["input_ids"][:2]
        return default_collate(items)

    data = TokenDataset(build(write("a.jsonl", TEXTS), seq_len=50))
    assert next(iter(DataLoader(data, 2, collate_fn=shorten)))["input_ids"].tolist() == [row[:2] for row in ROWS[:2]]


def test_open_files_are_bounded():
    folder = build(write("a.jsonl", TEXTS), shard_tokens=100, seq_len=50)
    data = TokenDataset([folder] * 3, labels=True)
    assert 3 * len(list(folder.glob("*.npy"))) > 100
    before = psutil.Process().num_fds()
    assert all_of(data) == ROWS * 3
    assert psutil.Process().num_fds() <= before + 64


def test_unfinished_and_truncated_outputs_are_refused():
    shard = build(write("a.jsonl", TEXTS), seq_len=50) / "train_000000.npy"
    shard.write_bytes(shard.read_bytes()[:-2])
    with pytest.raises(TokprepError, match=r"train_000000\.npy is truncated"):
        TokenDataset("out")
    Path("out/manifest.json").unlink()
    with pytest.raises(TokprepError, match="unfinished"):
        TokenDataset("out")


@given(st.integers(1, 300), st.integers(1, 5), st.integers(1, 5), st.data())
def test_the_sampler_resumes_on_another_world_size_with_no_row_lost_or_repeated(rows, before, after, data):
    order = list(TokenSampler(range(rows), seed=3))
    assert sorted(order) == list(range(rows))
    steps, seen = data.draw(st.integers(0, rows // before)), []
    for rank in range(before):
        sampler = TokenSampler(range(rows), seed=3, rank=rank, world_size=before)
        given_rows = iter(sampler)
        seen += [next(given_rows) for _ in range(steps)]
    for rank in range(after):
        resumed = TokenSampler(range(rows), seed=3, rank=rank, world_size=after)
        resumed.load_state_dict(sampler.state_dict())
        resumed.set_epoch(0)
        share = list(resumed)
        assert len(resumed) == (rows - steps * before) // after == len(share)
        seen += share
    assert len(seen) > rows - after and sorted(seen) == sorted(order[: len(seen)])


def test_the_sampler_warns_of_rows_that_it_has_not_given(caplog):
    sampler = TokenSampler(range(20))
    rows = iter(sampler)
    next(rows)
    sampler.state_dict(rows_done=8)
    assert "resuming would skip some" in caplog.text

    caplog.clear()
    list(rows)
    sampler.load_state_dict(sampler.state_dict(rows_done=24))  # Three batches of eight, of which the last was short.
    assert (list(sampler), caplog.text) == ([], "")


def test_the_sampler_shuffles_by_seed_and_epoch_in_constant_memory():
    sampler = TokenSampler(range(10**12))
    first = [row for row, _ in zip(sampler, range(2000), strict=False)]
    assert np.histogram(first, 10, (0, 10**12))[0].min() > 150
    assert sampler.state_dict(rows_done=5)["position"] == 5
    sampler.set_epoch(1)
    assert len({first[0], next(iter(sampler)), next(iter(TokenSampler(range(10**12), seed=1)))}) == 3
    with pytest.raises(TokprepError, match="rows="):
        TokenSampler(range(5)).load_state_dict(sampler.state_dict())


def test_a_tiny_model_learns_the_order_of_an_outputs_ids():
    """Each text walks round the alphabet. A model that knew only the letters' frequencies could not beat ln 26."""
    from transformers import GPT2Config, GPT2LMHeadModel

    texts = [(ascii_lowercase * 3)[n % 26 :][: 10 + n % 21] for n in range(400)]
    folder = build(write("a.jsonl", texts), seq_len=32, packer=BestFit(), shuffle="global")
    data, letters = TokenDataset(folder, labels=True, position_ids=True), torch.tensor([list(ascii_lowercase.encode())])

    def loss_after_training(change):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=257, n_positions=32, n_embd=32, n_layer=1, n_head=2))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        for batch in DataLoader(data, batch_size=4, sampler=TokenSampler(data)):
            model(**change(batch), use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.eval()(letters, labels=letters).loss.item()

    def shuffle_ids(batch):
        ids = batch["input_ids"][:, torch.randperm(32)]
        return batch | {"input_ids": ids, "labels": ids.where(batch["labels"] != -100, -100)}

    assert loss_after_training(lambda batch: batch) < 0.5
    assert loss_after_training(shuffle_ids) > 3


def test_a_trainer_needs_only_numpy_torch_msgspec_and_xxhash():
    folder = build(write("a.jsonl", TEXTS), seq_len=50)
    script = f"""
import sys, msgspec, numpy, torch.utils.data, xxhash
packages = lambda: {{name.partition(".")[0] for name in sys.modules}} - sys.stdlib_module_names
before = packages()
from tokprep import TokenDataset, TokenMix, TokenSampler
data = TokenDataset({str(folder)!r}, labels=True, position_ids=True)
row = next(iter(TokenSampler(data)))
data[row], data.origins(row), data.token_bytes, TokenMix({{"a": data}}, [(1, {{"a": 1}})])[0]
print(*packages() - before)
"""
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split() == ["tokprep"]
