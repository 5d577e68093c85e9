"""Trainers' own readers get the mask."""

from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers

from tests.chat.talk import SMOL, chat, conversations, expected, masked_in, plain_tokenizer, records
from tests.manual import arguments_of, example
from tests.sinks.test_packed_rows import QUIET
from tests.sinks.test_trainers import recipe_of
from tests.support import auto, build, cli, ids_in, mosaic_streaming, needs, slow, verify, write
from tokprep import TokenDataset, TokprepError, sinks
from tokprep.packers import BestFit
from tokprep.sources import Tokens

pytestmark = pytest.mark.filterwarnings("ignore")
TALKS = conversations(12)
ROWS = {"packer": BestFit(), "seq_len": 512}


def made(sink, out=None, **settings):
    source = chat(write("a.jsonl", records(TALKS)))
    return build(source, out or sink.format, sink=sink, tokenizer=plain_tokenizer(), **settings)


@pytest.fixture
def rows():
    """The ids and the mask of the plainest sink."""
    folder = made(sinks.Npy(), **ROWS)
    mask = np.fromfile(folder / "train_000000.mask", bool)
    return np.reshape(ids_in(folder), (-1, 512)), mask.reshape(-1, 512)


def tiny_model(vocabulary_size):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary_size, **sizes))


@slow
def test_trl_takes_steps_on_the_command_of_the_docs():
    trl, _ = needs("trl"), needs("accelerate")
    write("chats.jsonl", records(TALKS))
    line = example("conversations.md", "sh")
    assert "of those tokens" in cli(*arguments_of(line), "output_dir=out").stdout
    data = datasets.load_dataset("out", split="train", cache_dir="cache")
    config = trl.SFTConfig(
        max_length=None, max_steps=2, learning_rate=0.1, logging_steps=1, save_strategy="no", **QUIET
    )
    trainer = trl.SFTTrainer(tiny_model(len(auto(SMOL))), config, train_dataset=data, processing_class=auto(SMOL))
    (batch,) = trainer.get_train_dataloader()
    trained = [token for talk in TALKS for token, flag in zip(*expected(talk), strict=True) if flag]
    assert sorted(batch["labels"][batch["labels"] >= 0].tolist()) == sorted(trained)
    trainer.train()
    first, second = (entry["loss"] for entry in trainer.state.log_history[:2])
    assert second < first


@pytest.mark.parametrize("sink", [sinks.Npy(shard_tokens=1024), sinks.Torch()])
def test_no_gradient_comes_from_what_the_user_said(rows, sink):
    data, (ids, mask) = TokenDataset(made(sink, "out", **ROWS), labels=True, position_ids=True), rows
    batch = transformers.default_data_collator([data[row] for row in range(len(data))])
    output = tiny_model(257)(**batch, use_cache=False)
    output.logits.retain_grad()
    output.loss.backward()
    assert batch["input_ids"].tolist() == ids.tolist()
    assert (output.logits.grad.abs().sum(-1) > 0)[:, :-1].tolist() == mask[:, 1:].tolist()


@pytest.mark.parametrize(("sink", "loader"), [(sinks.Parquet(), "parquet"), (sinks.Jsonl(), "json")])
def test_without_rows_the_columns_are_those_that_axolotl_asks_for(sink, loader):
    folder, plain = made(sink), list(masked_in(made(sinks.Npy())))
    data = datasets.load_dataset(loader, data_files=f"{folder}/train_*.{sink.format}", split="train", cache_dir="cache")
    assert [name for name in data.column_names if name != "source"] == ["input_ids", "attention_mask", "labels"]
    for record, (ids, mask) in zip(data, plain, strict=True):
        assert (record["input_ids"], record["attention_mask"]) == (ids, [1] * len(ids))
        assert record["labels"] == np.where(mask, ids, -100).tolist()
    assert verify(folder, 1)["sound"]


def test_olmo_with_the_printed_recipe(rows):
    module, sink = needs("olmo_core.data"), sinks.Olmo(shard_tokens=1024)
    config = eval(recipe_of(sink, made(sink, **ROWS))[0], vars(module))
    config.work_dir = "work"
    data = config.build()
    found = [[data[row][key].tolist() for row in range(len(data))] for key in ("input_ids", "label_mask")]
    assert found == [values.tolist() for values in rows]


def test_mds(rows):
    folder = made(sinks.Mds(shard_tokens=1024), **ROWS)
    data = mosaic_streaming().StreamingDataset(local=str(folder), split="train", batch_size=1)
    found = [[data[row][key].tolist() for row in range(len(data))] for key in ("tokens", "loss_mask")]
    assert found == [values.tolist() for values in rows] and verify(folder, 1)["sound"]
    assert list(masked_in(build(Tokens(path=folder)))) == list(masked_in("npy"))


@pytest.mark.thinned
@pytest.mark.parametrize(
    "sink", [sinks.Megatron, sinks.Datatrove, sinks.Llmc, sinks.NanoGpt, sinks.Litdata, sinks.Text]
)
def test_a_sink_without_masks_refuses_unless_all_is_trained(sink):
    with pytest.raises(TokprepError, match=r"takes no loss mask.*set source\.train_on=all"):
        made(sink())
    folder = build(chat("a.jsonl", train_on="all"), sink=sink(), tokenizer=plain_tokenizer())
    assert verify(folder, 1)["sound"] and not list(Path(folder).rglob("*.mask"))
