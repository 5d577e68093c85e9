"""Follows the README and each guide on made-up data. `tests/cluster/test_guide.py` follows the guide to clusters."""

import contextlib
import json
import math
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.chat.talk import SMOL
from tests.guides import Reader, provide_gpt2, steps_of
from tests.standin_hub import parquet_of
from tests.support import GPT2, auto, contents, flat, make_texts, manifest_of, needs, origins_in, slow, write
from tests.transforms.test_rule_sets import FRENCH_LIMITS
from tokprep import Job, TokenDataset

LONG = (60, 120)  # A text of so many words passes `transform=[length]`.


def follow(guide, reader=None):
    reader = reader or Reader()
    reader.follow(steps_of(f"docs/guides/{guide}.md"))
    return reader


@pytest.mark.parametrize("page", ["README.md", "docs/index.md"])
def test_the_first_command(page):
    steps = steps_of(page)
    assert "pip install" in steps[0].code
    Reader().follow(steps)


@slow
def test_own_files():
    texts = make_texts(1500, words=LONG)
    write("data/part-1.jsonl", [*texts, texts[0], "Too short."])
    follow("own-files")
    removed = [json.loads(line) for line in Path("outputs/mine/removed.log").read_text().splitlines()]
    assert sorted(line["transform"] for line in removed) == ["dedup", "length"]


@slow
def test_the_hub(hub, online, gpt2_folder, monkeypatch):
    long_texts = {seed: make_texts(1000, seed, words=(2000, 3000)) for seed in range(3)}
    english = {f"sample/10BT/{seed}.parquet": parquet_of(long_texts[seed], row_group_size=100) for seed in (0, 1)}
    hub.commit("HuggingFaceFW/fineweb-edu", english, {"sample-10BT": "sample/10BT/*"})
    hub.commit("HuggingFaceFW/fineweb-2", {"fr/0.parquet": parquet_of(long_texts[2])}, {"fra_Latn": "fr/*"})
    provide_gpt2(gpt2_folder, Path())
    for name, value in online.items():
        monkeypatch.setenv(name, value)

    follow("hub")
    assert len(TokenDataset("outputs/edu")) == 10_000_000 // 2048
    assert len(TokenDataset("outputs/edu", split="val")) == 50_000 // 2048
    shares = [source["share"] for source in manifest_of("outputs/mix")["sources"]]
    assert shares == pytest.approx([0.8, 0.2], abs=0.001)


ENGLISH = [
    word + ending
    for word in ("river", "stone", "house", "garden", "light", "water", "morning", "bridge", "cloud", "field")
    for ending in ("", "s", "ed", "ing", "y")
] + ["the", "and", "of", "with"]
FRENCH = ["le", "et", "de", "rivière", "pierre", "maison", "jardin", "lumière", "eau", "matin"]


def made_up_page(generator, vocabulary, numbers_per_line=0):
    """Return 15 lines of 20 words each, of which some may be numbers."""
    lines = []
    for _ in range(15):
        words = generator.choices(vocabulary, k=20 - numbers_per_line)
        words += [str(generator.randrange(1000, 9999)) for _ in range(numbers_per_line)]
        lines.append(" ".join(words) + ".")
    return "\n".join(lines)


def train_a_language_model(generator):
    """Save `languages.bin`, a fastText model that tells the two vocabularies apart."""
    vocabularies = [("en", ENGLISH), ("fr", FRENCH)] * 100
    lines = [f"__label__{label} {' '.join(generator.choices(words, k=12))}\n" for label, words in vocabularies]
    Path("languages.txt").write_text("".join(lines))
    training = "train_supervised('languages.txt', dim=8, bucket=1000, wordNgrams=2, epoch=20, lr=0.5, thread=1)"
    subprocess.run(
        [sys.executable, "-c", f"import fasttext; fasttext.{training}.save_model('languages.bin')"], check=True
    )


@slow
def test_a_crawl():
    generator = random.Random(0)
    train_a_language_model(generator)
    # Only the guide's lower limit lets the pages with numbers pass.
    kinds = {"prose": (ENGLISH, 0), "numbers": (ENGLISH, 4), "french": (FRENCH, 0)}
    pages = {f"https://{kind}.example/{n}": made_up_page(generator, *kinds[kind]) for kind in kinds for n in range(20)}
    header = "WARC/1.0\r\nWARC-Type: conversion\r\nWARC-Target-URI: {}\r\nContent-Length: {}\r\n\r\n{}\r\n\r\n"
    records = (header.format(url, len(text.encode()), text) for url, text in pages.items())
    write("crawl/a.warc.wet", "".join(records).encode())

    write("fra_Latn.yml", json.dumps(FRENCH_LIMITS | {"stopwords": FRENCH[:3]}).encode())

    steps = steps_of("docs/guides/crawl.md")
    for step in steps:  # As the guide tells those to do who have a model already.
        step.code = step.code.replace("=fineweb_recipe", "=fineweb_recipe transform.language.model=languages.bin")
    Reader().follow(steps)
    assert "min_words_with_letter" in Path("plan.html").read_text()
    kept = pq.read_table("outputs/clean/train_000000.parquet")["url"].to_pylist()
    assert kept == [url for url in pages if "french" not in url]
    assert "https://french.example/0" in Path("outputs/clean/removed.log").read_text()


@slow
@pytest.mark.filterwarnings("ignore")
def test_fine_tuning():
    needs("trl"), needs("accelerate")
    from tests.chat.test_trainers import tiny_model

    example, *commands, training = steps_of("docs/guides/fine-tuning.md")
    others = (example.code.replace("1 + 1", f"{n} + 1").replace("is 2", f"is {n + 1}") for n in range(2, 60))
    Path("chats.jsonl").write_text(example.code + "".join(others))
    reader = Reader()
    reader.follow(commands)

    # transformers prefers a folder to the Hub's model of the same name, which would take minutes to train.
    tiny_model(len(auto(SMOL))).save_pretrained(SMOL)
    auto(SMOL).save_pretrained(SMOL)
    reader.follow([training])
    trainer = reader.variables["trainer"]
    assert trainer.state.global_step == 3
    assert any("eval_loss" in entry for entry in trainer.state.log_history)
    (batch,) = trainer.get_train_dataloader()
    replies = auto(SMOL).decode(batch["labels"][batch["labels"] >= 0]).split("<|im_end|>")
    assert len(replies) > 40 and set(replies) <= {"", *(f"It is {n}." for n in range(61))}


def documents_in(name, split="train"):
    return {(path, record) for _, path, record, _ in origins_in(f"outputs/ablation/{name}", split)}


@slow
def test_a_series():
    for seed, (name, count) in enumerate({"web": 16_000, "code": 5000, "books": 5000}.items()):
        write(f"data/{name}/a.jsonl", make_texts(count, seed))
    follow("series")

    names = ["code_0", "code_1", "code_3", "anneal"]
    sets = [{path.name: path.read_bytes() for path in Path("outputs/ablation", name).glob("val_*")} for name in names]
    assert len(sets[0]) == 3 and all(validation == sets[0] for validation in sets)
    assert not any(documents_in(name) & documents_in("code_0", "val") for name in names)
    shares = [source["share"] for source in manifest_of("outputs/ablation/code_3")["sources"]]
    assert shares == pytest.approx([10 / 13, 3 / 13, 0], abs=0.001)
    assert not documents_in("anneal") & documents_in("code_3")
    fresh = Job.from_overrides(["reproduce=outputs/ablation/code_3", "output_dir=fresh"]).run()
    assert contents(fresh.folder) == contents("outputs/ablation/code_3")
    assert fresh.tokens == 800_000 // 1024 * 1024


class Crash(Exception):
    """Stands for the end of the training process."""


def rows_trained_on(setup, loop, batches_before_crash=None):
    """Run the guide's training program in a new namespace, and return the rows on which it trains."""
    batches = []

    def train(batch):
        if len(batches) == batches_before_crash:
            raise Crash
        batches.append(batch["input_ids"].tolist())

    with contextlib.suppress(Crash):
        exec(setup.code + loop.code.replace("# Train here", "train(batch)  #"), {"train": train})
    return [row for batch in batches for row in batch]


@slow
def test_a_trainer():
    write("data/a.jsonl", make_texts(1500, words=LONG))
    *commands, setup, loop = steps_of("docs/guides/trainer.md")
    Reader().follow([*commands, setup])
    assert np.fromfile("outputs/megatron/train_000000.bin", np.uint16)[-1] == auto(GPT2).eos_token_id

    rows = np.load("outputs/rows/train_000000.npy").reshape(-1, 512).tolist()
    uninterrupted = rows_trained_on(setup, loop)
    assert sorted(uninterrupted) == sorted(rows * 2)

    # Each crash comes just after a checkpoint: two in the first epoch, and one in the second.
    Path("checkpoint.pt").unlink()
    rest_of_first_epoch = math.ceil(len(rows) / 8) - 40
    assert rest_of_first_epoch > 0
    runs = [rows_trained_on(setup, loop, batches) for batches in (20, 20, rest_of_first_epoch + 20, None)]
    assert all(runs) and flat(runs) == uninterrupted
