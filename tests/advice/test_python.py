"""Advice to a caller in Python. Code that a message prints is evaluated as it stands."""

import io
import re
from pathlib import Path

import boto3
import datasets
import pytest

from tests.advice.inputs import CHAT, MIX, TEXTS
from tests.advice.stages import shout
from tests.advice.terminal import advised, follows
from tests.release.snapshots import bucket_environment, download
from tests.standin_s3 import standin_s3
from tests.support import GPT2, auto, auto_ids, build, byte_ids, flat, ids_in, jsonl, texts_in
from tokprep import Job, TokenDataset, TokenMix, TokenSampler, TokprepError
from tokprep.sources import Files, Hub
from tokprep.tokenization import Tokenizer
from tokprep.transforms import Dedup


def refusal(says, function, *arguments, **keywords):
    """Check that a call is refused with some words, and return the whole message."""
    with pytest.raises(TokprepError, match=re.escape(says)) as caught:
        function(*arguments, **keywords)
    return str(caught.value)


def keywords_in(message, pattern):
    """Evaluate the keyword arguments that a pattern finds in a message."""
    return eval(f"dict({re.search(pattern, message)[0]})")


@follows("must be a list of KEY=VALUE")
def test_overrides_are_a_list(says, input_files):
    message = refusal(says, Job.from_overrides, "source.path=data/")
    overrides = eval(re.search(r"\[.*\]", message)[0])
    assert Job.from_overrides([*overrides, "tokenizer=bytes"]).run().documents == len(TEXTS)


@follows("a folder from save_pretrained")
def test_a_loaded_tokenizer_is_saved_or_named(says, input_files):
    loaded = auto(GPT2)
    message = refusal(says, Job, source="a.jsonl", tokenizer=loaded)
    loaded.save_pretrained("saved")
    documents = auto_ids(GPT2, TEXTS)
    assert ids_in(build("a.jsonl", "by_folder", tokenizer="saved")) == flat(documents)
    example = eval(re.search(r"Tokenizer\(name=.*?\)", message)[0], {"Tokenizer": Tokenizer})
    assert ids_in(build("a.jsonl", tokenizer=example)) == flat([loaded.bos_token_id, *ids] for ids in documents)


@follows("give Files(path=...)")
def test_a_list_of_paths_is_wrapped(says, input_files, caplog):
    Job(source=["a.jsonl"])
    assert says in caplog.text
    assert texts_in(Job(source=Files(path=["a.jsonl"]), tokenizer="bytes").run().folder) == TEXTS


@follows("a source such as Files(path='data/')")
def test_a_source_is_made_as_in_the_example(says, input_files):
    example = re.search(r"Files\(.*\)", refusal(says, Job, source=5))[0]
    assert texts_in(build(eval(example, {"Files": Files}))) == TEXTS


@follows("Name the data set instead")
def test_a_stream_is_replaced_by_its_name(says, here):
    here.commit("a/b", {"train.jsonl": jsonl(TEXTS)})
    refusal(says, Job, source=datasets.load_dataset("a/b", split="train", streaming=True))
    assert texts_in(build(Hub(name="a/b"))) == TEXTS


@follows("Give every TokenDataset the same seq_len")
def test_the_data_sets_of_a_mix_get_one_row_length(says, terminal):
    terminal.succeed("")
    stages = [(10, {"a": 1, "b": 1})]
    refusal(says, TokenMix, {"a": TokenDataset("out", 8), "b": TokenDataset("out", 16)}, stages)
    assert len(TokenMix({"a": TokenDataset("out", 8), "b": TokenDataset("out", 8)}, stages)) == 10


@follows("or in Python as in transform=")
def test_a_transform_is_an_object_or_a_function(says, input_files):
    message = refusal(says, build, "a.jsonl", transform=[Dedup])
    example = eval(re.search(r"in Python as in transform=(.*)\.", message)[1], {"Dedup": Dedup, "a_function": shout})
    assert texts_in(build("a.jsonl", transform=example)) == [text.upper() for text in TEXTS]


class Signing:
    """A transform that holds an open file."""

    def __init__(self, file):
        self.file = file

    def __call__(self, text):
        return text + self.file.getvalue()


class _Signature(io.StringIO):
    """It stands for a library's class. The warning is given once for each class, so no other test may use it."""

    __module__ = "io"


@follows("cannot notice every change")
def test_a_change_that_goes_unnoticed_is_built_again(says, input_files, caplog):
    build("titled.jsonl", transform=[Signing(_Signature(" Ann"))])
    assert says in caplog.text and advised(caplog.text, "overwrite") == "overwrite=true"
    changed = [Signing(_Signature(" Bob"))]
    assert texts_in(build("titled.jsonl", transform=changed)) == ["Ebb. Ann"]
    assert texts_in(build("titled.jsonl", transform=changed, overwrite=True)) == ["Ebb. Bob"]


@follows("has no one row length of its own")
def test_a_data_set_gets_a_row_length(says, terminal):
    terminal.succeed("")
    call = re.search(r"TokenDataset\(.*\)", refusal(says, TokenDataset, "out"))[0]
    dataset = eval(call, {"TokenDataset": TokenDataset, "path": "out"})
    assert dataset[0]["input_ids"].tolist() == byte_ids(TEXTS)[:1024]


@follows("To train on their replies alone")
def test_conversations_get_labels(says, terminal, caplog):
    terminal.succeed(CHAT)
    TokenDataset("out", 64)
    assert says in caplog.text
    keywords = keywords_in(caplog.text, r"labels=\w+")
    caplog.clear()
    assert TokenDataset("out", 64, **keywords)[0]["labels"][0] == -100
    assert says not in caplog.text


@follows("which cannot be mapped")
def test_parquet_is_read_by_datasets_or_built_as_npy(says, terminal):
    terminal.succeed("sink=parquet seq_len=64")
    message = refusal(says, TokenDataset, "out")
    rows = datasets.load_dataset("parquet", data_files="out/*.parquet", split="train", cache_dir="datasets")
    terminal.succeed(f"{advised(message, 'sink')} seq_len=64 output_dir=mapped")
    assert TokenDataset("mapped")[0]["input_ids"].tolist() == rows[0]["input_ids"] == byte_ids(TEXTS)[:64]


@follows("TokenDataset maps local files")
def test_an_output_in_a_bucket_is_copied_or_built_for_streaming(says, terminal, monkeypatch):
    with standin_s3() as (url, _):
        for name, value in bucket_environment(url).items():
            monkeypatch.setenv(name, value)
        client = boto3.client("s3")
        client.create_bucket(Bucket="tokens")
        terminal.succeed("seq_len=64 output_dir=s3://tokens/out")
        message = refusal(says, TokenDataset, "s3://tokens/out")
        download(client, "tokens", Path())
        for number, sink in enumerate(re.findall(r"sink=\w+", message)):  # tests/sinks/test_streamed.py reads these.
            terminal.succeed(f"seq_len=64 output_dir=s3://tokens/streamed{number} {sink}")
    assert TokenDataset("out")[0]["input_ids"].tolist() == byte_ids(TEXTS)[:64]


@follows("has no validation set for each source")
def test_each_source_gets_a_validation_set(says, terminal):
    command = f"{MIX} val_fraction=0.4 seq_len=8"
    terminal.succeed(f"{command} output_dir=first")
    message = refusal(says, TokenDataset, "first", split="val", source="a")
    terminal.succeed(f"{command} {advised(message, 'val_per_source')}")
    assert len(TokenDataset("out", split="val", source="a"))


@follows("source goes with split='val'")
def test_a_source_is_read_from_the_validation_split(says, terminal):
    terminal.succeed(f"{MIX} val_fraction=0.4 seq_len=8 val_per_source=true")
    message = refusal(says, TokenDataset, "out", source="c")
    for source in re.search(r"those of: (.*)\.", message)[1].split(", "):
        assert len(TokenDataset("out", source=source, **keywords_in(message, r"split='\w+'")))


@follows("Shorten them, lower the weight")
def test_a_mix_of_data_sets_repeats_one(says, terminal):
    terminal.succeed("seq_len=64")
    datasets = {"tides": TokenDataset("out")}
    stages = [(1000, {"tides": 1})]
    message = refusal(says, TokenMix, datasets, stages)
    assert len(TokenMix(datasets, stages, **keywords_in(message, r"max_epochs=\{.*\}"))) == 1000


@follows("A TokenMix is shuffled already")
def test_a_mix_of_data_sets_is_not_shuffled_again(says, terminal):
    terminal.succeed("seq_len=64")
    mix = TokenMix({"tides": TokenDataset("out")}, [(10, {"tides": 1})])
    message = refusal(says, TokenSampler, mix)
    assert list(TokenSampler(mix, **keywords_in(message, r"shuffle=\w+"))) == list(range(10))
