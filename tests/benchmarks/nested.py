"""Nested text, several text keys and `source.where`, against the same text in a flat Parquet column."""

import json
import os

import pyarrow as pa
import pyarrow.parquet as pq


def nested(texts):
    """As in mOSCAR, a record for each line."""
    rows = [[{"text": piece, "text_idx": f"#{n:06}"} for n, piece in enumerate(text.split("\n"))] for text in texts]
    return {"text": rows, "metadata": [{"url": f"https://example.org/{n}"} for n in range(len(texts))]}


def scored(texts):
    return {"text": texts, "score": [1 + n / len(texts) for n in range(len(texts))], "language": ["en"] * len(texts)}


def titled(texts):
    parts = [text.partition("\n") for text in texts]
    parts = [(title, rest) if title and rest else (None, title + end + rest) for title, end, rest in parts]
    return dict(zip(("title", "text"), map(list, zip(*parts, strict=True)), strict=True))


SHAPES = {
    "flat": lambda texts: {"text": texts},
    "lines": lambda texts: {"text": [piece for text in texts for piece in text.split("\n")]},
    "nested": nested,
    "scored": scored,
    "titled": titled,
}


def files(corpus, shape, times):
    def make(folder):
        for number, name in enumerate(corpus.names("en")):
            table, first = pa.table(SHAPES[shape](corpus.texts(name))), folder / f"00-{number}.parquet"
            pq.write_table(table, first, row_group_size=len(table) * 1000 // len(corpus.texts(name)))
            for repeat in range(1, times):
                os.link(first, folder / f"{repeat:02}-{number}.parquet")

    return f"{corpus.once(f'en-{shape}-{times}', make)}/*.parquet"


def compare_all(benchmark, tokenizer):
    benchmark.resolved(tokenizer)
    documents = {
        "flat": ("flat",),
        "nested": ("nested",),
        "where": ("scored", "source.where='score >= 1 and language in [en, fr]'"),
        "two_keys": ("titled", "source.text_key=[title,text]"),
    }
    lines = {"flat": ("lines",), "unjoined": ("nested", "source.join=null")}
    for label, times, cases in (("English x 5", 5, documents), ("English by lines", 1, lines)):
        commands = {
            name: benchmark.ours(files(benchmark.corpus, shape, times), tokenizer, *more)
            for name, (shape, *more) in cases.items()
        }
        benchmark.compare(f"{label}, Parquet", commands, *((name, "flat") for name in cases if name != "flat"))
        shards = (json.loads((benchmark.work / name / "out/manifest.json").read_bytes())["shards"] for name in cases)
        assert len({tuple(shard["ids_xxh3"] for shard in some) for some in shards}) == 1, "the ids differ"
