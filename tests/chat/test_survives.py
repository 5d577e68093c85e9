"""The mask stays with its ids, whatever a job does to them, and people can see it."""

import shutil
from pathlib import Path

import pytest

from tests.chat.talk import chat, conversations, masked_in, plain_tokenizer, records, reply, shown_in, user
from tests.interrupting import crashes, run_as_tasks
from tests.pipeline.test_user_packers import NextFit
from tests.support import (
    EOS,
    FULL,
    build,
    byte_ids,
    contents,
    ids_in,
    inspect,
    job,
    make_texts,
    manifest_of,
    origins_in,
    plan,
    slow,
    write,
)
from tokprep import TokprepError
from tokprep.actions.html import write_page
from tokprep.cli.summary import aligned
from tokprep.cli.views import inspect_text, plan_lines
from tokprep.packers import BestFit, Concat, Pad
from tokprep.sinks import Megatron, Parquet
from tokprep.sources import Files, Ingredient, Mix, Tokens
from tokprep.transforms import Decontaminate, Dedup, Length

TALKS, TEXTS = conversations(45), make_texts(30, 1)
SHAPES = {
    "plain": {"shuffle": "window", "shuffle_window": 9, "val_fraction": 0.3},
    "best_fit": {"shuffle": "global", "packer": BestFit(), "seq_len": 256, "transform": [Dedup()]},
    "user_packer": {"packer": NextFit(), "seq_len": 256, "cache_dir": "cache"},
    "split": {"packer": Concat(overflow="split"), "seq_len": 50},
}


def by_hand(talk):
    ids, mask = [], []
    for message in talk:
        header, words = f"[{message['role']}]".encode(), [*message["content"].encode(), EOS]
        ids, mask = [*ids, *header, *words], mask + [0] * len(header) + [message["role"] == "assistant"] * len(words)
    return ids, mask


def mixed():
    talks, texts = chat(write("talks.jsonl", records(TALKS))), Files(path=write("texts.jsonl", TEXTS))
    sources = {"talks": Ingredient(source=talks, weight=2), "texts": Ingredient(source=texts, max_epochs=2)}
    return {"source": Mix(sources=sources), "tokenizer": plain_tokenizer(), "shard_tokens": 2600}


@slow
@pytest.mark.parametrize("shape", SHAPES if FULL else ["best_fit"])
@pytest.mark.thinned
def test_in_a_mix_with_plain_text_from_tasks_and_after_kills(shape):
    settings = mixed() | SHAPES[shape]
    folder, seen = build(out="whole", **settings), set()
    for split in manifest_of(folder)["splits"]:
        places = (place for place in origins_in(folder, split) if place[1])
        for found, (ids, path, record, position) in zip(masked_in(folder, split), places, strict=True):
            is_talk = path.endswith("talks.jsonl")
            whole = by_hand(TALKS[record - 1]) if is_talk else (byte_ids([TEXTS[record - 1]]), [1] * 9999)
            assert found == tuple(values[position : position + len(ids)] for values in whole)
            seen.add(is_talk)
    assert seen == {True, False}
    for step in range(9, 60, 8 if FULL else 30):
        shutil.rmtree("out", ignore_errors=True)
        crashes(job(**settings).run, step, workers_too=True)
        assert contents(run_as_tasks(job(**settings), 2)) == contents(folder)


@slow
@pytest.mark.parametrize("settings", [{"shard_tokens": 700}, {"sink": Parquet()}, {"packer": Pad(), "seq_len": 999}])
def test_source_tokens_carries_the_mask_or_drops_it_when_told(settings):
    first = build(chat(write("a.jsonl", records(TALKS))), "first", tokenizer=plain_tokenizer(), **settings)
    assert list(masked_in(build(Tokens(path=first)))) == list(map(by_hand, TALKS))
    packed = build(Tokens(path=first), "packed", packer=BestFit(), seq_len=200)
    assert sorted(masked_in(packed)) == sorted(one for one in map(by_hand, TALKS) if len(one[0]) <= 200)
    with pytest.raises(TokprepError, match=r"set source\.train_on=all"):
        build(Tokens(path=first), "all", sink=Megatron())
    assert manifest_of(build(Tokens(path=first, train_on="all"), "all", sink=Megatron()))["tokens"] == len(
        ids_in("out")
    )


SHORT, LONG, LATE = ([user("a" * n), reply("b" * m)] for n, m in ((1, 1), (1, 20), (20, 1)))


@pytest.mark.parametrize(
    ("overflow", "kept", "skipped"),
    [
        ("auto", ["{" + "t" * 24 + "}", "{tttttt$}"], {"too_long": 2}),
        ("drop", [], {"too_long": 3}),
        ("truncate", ["[user]a$[assistant]{bbbbb}", "{" + "t" * 24 + "}"], {"untrained": 1}),
    ],
)
def test_what_is_longer_than_a_row(overflow, kept, skipped):
    talks, texts = chat(write("a.jsonl", records([LATE, LONG, SHORT]))), Files(path=write("b.jsonl", ["t" * 30]))
    source = Mix(sources={"a": Ingredient(source=talks), "b": Ingredient(source=texts, weight=1e-3)})
    if overflow == "drop":
        source = Mix(sources={"a": Ingredient(source=talks, weight=1e-3), "b": Ingredient(source=texts)})
    folder = build(source, tokenizer=plain_tokenizer(), packer=Pad(overflow=overflow), seq_len=24)
    manifest = manifest_of(folder)
    assert sorted(shown_in(folder)) == sorted(["[user]a$[assistant]{b$}", *kept])
    assert {name: count for name, count in manifest["skipped"].items() if count} == skipped
    read = sum(source["read"]["tokens"] for source in manifest["sources"])
    assert read == 21 + 40 + 40 + 31 == manifest["tokens"] + sum(manifest["dropped"].values())
    assert ("2 of 4 documents" in str(manifest["warnings"])) == (overflow == "auto")


def test_overflow_applies_to_plain_text_too():
    folder = build(write("a.jsonl", ["abcdef", "g"]), packer=BestFit(overflow="truncate"), seq_len=3)
    assert [ids for ids, path, *_ in origins_in(folder) if path] == [[*b"abc"], [*b"g", EOS]]
    assert not list(folder.glob("*.mask"))


def test_transforms_see_the_words_of_the_messages():
    item = "one two three four five six seven eight"
    talks = [
        SHORT,
        LONG,
        LONG,
        [user("one two three four"), reply("five six seven eight")],
        [user("x" * 9), reply("y")],
    ]
    transform = [
        Length(min_chars=5),
        Dedup(),
        Decontaminate(path=write("items.jsonl", [item])),
        lambda text: "x" not in text,
    ]
    settings = {"source": chat(write("a.jsonl", records(talks))), "tokenizer": plain_tokenizer()}
    assert list(masked_in(build(**settings, transform=transform))) == [by_hand(LONG)]
    with pytest.raises(TokprepError, match="record 1, which is a conversation"):
        build(**settings, out="changed", transform=[str.upper])


def test_plan_inspect_and_the_page_show_what_is_trained():
    one = job(chat(write("a.jsonl", records([[user("<i>"), reply("\x1b<b>")]]))), tokenizer=plain_tokenizer())
    text = "[user]<i><|endoftext|>[assistant]⟦\\x1b<b><|endoftext|>⟧"
    planned = aligned(plan_lines(plan(one)))
    assert text in planned and "19% of them trained" in planned
    found = inspect(one.run().folder, "train", 0, None)
    assert text in (shown := inspect_text(found, whole_rows=True)) and "5 of those tokens (19.2%)" in shown
    write_page(Path("page.html"), found, [])
    assert "[assistant]<mark>\\x1b&lt;b&gt;&lt;|endoftext|&gt;</mark>" in Path("page.html").read_text()
