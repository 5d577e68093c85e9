"""Advice about the Hub, downloads and buckets. The servers are stand-ins on loopback."""

import re
import subprocess
import sys
from pathlib import Path

import boto3
import pytest

from tests.advice.inputs import TEXTS
from tests.advice.terminal import Case, advised, follows, for_each
from tests.release.snapshots import bucket_environment, download
from tests.standin_hub import Fault, parquet_of
from tests.standin_s3 import standin_s3
from tests.support import jsonl, slow, texts_in, write

SENTENCES = {"en": "the river and the stone", "fr": "la rivière et la pierre", "de": "der Fluss und der Stein"}
TRAIN = (
    "import fasttext\n"
    "settings = dict(dim=8, bucket=1000, wordNgrams=2, epoch=20, lr=0.5, thread=1, verbose=0)\n"
    "fasttext.train_supervised('labelled.txt', **settings).save_model('model.bin')"
)
LANGUAGES = "source.path=languages.jsonl transform=[language]"
CASES = [
    Case("-source.path source=hub source.name=null", "source.name is not set. Name", "source.name"),
    Case("-source.path source=sample lang=de", "The sample has no lang=", "source | lang=fr"),
    Case("-source.path source=fineweb lang=fr", "For others, use source=fineweb2", "source"),
    Case("-source.path source=fineweb2 lang=en", "For English, use source=fineweb", "source"),
    Case("-source.path source=mix", "source.sources is not set", "source.sources"),
    Case("-source.path source=fineweb source.split=test", "Set source.split to one of:", "source.split=train"),
    Case("-source.path source=fineweb source.config=sample", "Set source.config to one", "source.config=sample-10BT"),
    Case("tokenizer.name=nobody/nothing", "which needs no download", "tokenizer -tokenizer.name"),
    Case(
        "-source.path source.name=a/filtered",
        "The filters of the data set's card",
        "source.path source.where=score>0 -source.name",
        fill=("...", "a/filtered/train.parquet"),
    ),
]


@pytest.fixture
def corpora(here):
    """The stand-in for the Hub, with the data sets that the messages name."""
    shard = parquet_of(TEXTS)
    here.commit("HuggingFaceFW/fineweb", {"en/0.parquet": shard}, {"default": "en/*", "sample-10BT": "en/*"})
    languages = {name: f"{name}/*" for name in ("deu_Latn", "fra_Latn", "cmn_Hani")}
    for corpus in ("HuggingFaceFW/fineweb-2", "oscar-corpus/mOSCAR"):
        here.commit(corpus, {f"{name}/0.parquet": shard for name in languages}, languages)
    scored = {"train.parquet": parquet_of([{"text": "Ebb.", "score": 1}])}
    here.commit("a/filtered", scored, {"default": "*.parquet"}, filters=[["score", ">", "none"]])
    return here


@for_each(CASES)
@slow
def test_the_advice_works_as_typed(case, terminal, corpora):
    terminal.follow(case)


@follows("has many languages")
def test_one_language_or_several(says, terminal, shell, corpora):
    command = "-source.path -output_dir source=fineweb2"
    message = terminal.provoke(command, says)
    one, several = re.search(r"one with (\S+), or several with (.*)\.", message).groups()
    terminal.succeed(f"{command} {one}")
    shell.succeed(f"{command} {several}")
    assert [texts_in(folder) for folder in Path("outputs").glob("fineweb2-*")] == [TEXTS, TEXTS]


@follows("but offline mode is on")
def test_offline_mode_is_left_or_the_files_are_local(says, shell, corpora, monkeypatch):
    command = "-source.path source=fineweb"
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    message = shell.provoke(command, says)
    shell.succeed(f"{command} {advised(message.replace('FOLDER', 'd'), 'source source.path')} output_dir=local")
    monkeypatch.delenv(re.search(r"Unset (\w+)", message)[1])
    shell.succeed(command)
    assert texts_in("out") == texts_in("local") == TEXTS


@follows("Check the network and any proxy")
def test_a_server_that_is_down(says, terminal, hub, no_long_waits):
    hub.plain_files["/a.jsonl"] = jsonl(TEXTS)
    hub.faults.append(Fault("a.jsonl", 503, times=1000))
    command = f"source.path={hub.url}/a.jsonl"
    terminal.follow(Case(f"{command} output_dir=local", says, "source source.path", fill=("FOLDER", "d")))
    hub.faults.clear()
    terminal.succeed(command)
    assert texts_in("out") == texts_in("local") == TEXTS


@pytest.fixture
def language_model():
    """Write a sentence in each of three languages, and a model that tells them apart."""
    write("languages.jsonl", list(SENTENCES.values()))
    write("labelled.txt", "".join(f"__label__{code} {text}\n" for code, text in SENTENCES.items()).encode() * 70)
    subprocess.run([sys.executable, "-c", TRAIN], check=True)
    return "model.bin"


@follows("or download the file elsewhere")
def test_a_model_that_cannot_be_downloaded(says, terminal, here, language_model):
    terminal.follow(Case(f"{LANGUAGES} lang=fr", says, "transform.language.model", fill=("PATH", language_model)))
    assert texts_in("out") == [SENTENCES["fr"]]


@follows("needs a language to keep")
def test_the_language_to_keep(says, terminal, language_model):
    for key, codes in {"lang": ["fr"], "transform.language.keep": ["fr", "de"]}.items():
        terminal.follow(Case(f"{LANGUAGES} transform.language.model={language_model}", says, key))
        assert texts_in("out") == [SENTENCES[code] for code in codes]


@follows("so they cannot write to a bucket")
def test_parts_write_to_a_bucket_in_place_of_tasks(says, shell, monkeypatch):
    with standin_s3() as (url, _):
        for name, value in bucket_environment(url).items():
            monkeypatch.setenv(name, value)
        client = boto3.client("s3")
        client.create_bucket(Bucket="tokens")
        command = "source.path=[a.jsonl,b.jsonl] output_dir=s3://tokens/out resources=parallel resources.tasks=2"
        shell.follow(Case(command, says, "parts -resources.tasks"))
        download(client, "tokens", Path())
    assert texts_in("out")[: len(TEXTS)] == TEXTS
