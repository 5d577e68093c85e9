"""Transforms run on both sides of the tokenizer, and their columns stay with their tokens all the way to the sink."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest

from tests.interrupting import run_as_tasks
from tests.pipeline.test_user_packers import NextFit
from tests.support import build, contents, job, make_texts, manifest_of, slow, verify, write
from tokprep.batch import Column
from tokprep.jobspec.resolve import ResolvedJob
from tokprep.output import sidecars
from tokprep.output.sidecars import Per, Sidecar
from tokprep.packers import BestFit, Concat
from tokprep.reading.output import Output
from tokprep.sinks import Npy
from tokprep.tables import PADDING, Status
from tokprep.transforms.base import Transform
from tokprep.transforms.id_transforms import SeparatorFirst

TEXTS = make_texts(200)


@dataclass
class Shouting(Transform):
    """Leaves out the texts with a river, and notes how many words the others had."""

    name, columns = "shouting", (Column("words", "<u2"),)

    def apply(self, documents):
        documents.remove(np.flatnonzero([b"river" in text for text in documents.texts]))
        documents.fill("words", [text.count(b" ") for text in documents.texts])
        documents.set_texts(np.arange(len(documents)), [text.upper() for text in documents.texts])

    def explain(self, match, rule):
        return "a river", None


@dataclass
class Vowels:
    """Marks each vowel and EOS, and leaves out the longest documents."""

    columns = (Column("marked", "?", per_token=True),)

    def on_ids(self, batch, origin):
        batch.columns["marked"][:] = np.isin(batch.ids, [*b"AEIOU", 256])
        batch.table["status"][batch.table["length"] > 150] = Status.FILTERED
        return batch


NEW_SIDECARS = [
    Sidecar("marked", np.dtype("?"), Per.TOKEN, "{}.marked"),
    Sidecar("words", np.dtype("<u2"), Per.SEGMENT, "{}.words"),
]


@pytest.fixture(autouse=True)
def _with_columns(monkeypatch):
    """All that a further column needs is an entry in the table of sidecars, and the code that fills it."""
    monkeypatch.setattr(sidecars, "SIDECARS", [*sidecars.SIDECARS, *NEW_SIDECARS])
    built_in = ResolvedJob.transforms.func

    def transforms(self):
        return replace(built_in(self), of_ids=[*built_in(self).of_ids, Vowels(), SeparatorFirst(256)])

    (patched := cached_property(transforms)).__set_name__(ResolvedJob, "transforms")
    monkeypatch.setattr(ResolvedJob, "transforms", patched)


@pytest.mark.parametrize(
    ("shuffle", "packer", "tasks"),
    [("none", Concat, 1), ("window", NextFit, 2), ("global", BestFit, 1), ("global", NextFit, 2)],
)
@pytest.mark.thinned
def test_columns_survive_the_cache_shuffles_packers_and_tasks(shuffle, packer, tasks):
    path = write("a.jsonl", TEXTS)
    kept = {
        n: text.encode().upper() for n, text in enumerate(TEXTS, 1) if "river" not in text and len(text.encode()) < 150
    }
    for out in ("fills_the_cache", "reads_it"):
        one = job(
            path,
            out,
            sink=Npy(shard_tokens=999),
            packer=packer(),
            seq_len=32,
            shuffle=shuffle,
            cache_dir="cache",
            transform=[Shouting()],
        )
        folder, seen = run_as_tasks(one, tasks) if tasks > 1 else one.run().folder, Counter()
        for shard in manifest_of(folder)["shards"]:
            ids, segments, stem = (
                np.load(folder / shard["file"]),
                np.load(folder / shard["index"]),
                folder / shard["file"],
            )
            is_real = np.repeat(segments["input"] != PADDING, np.diff(segments["end"].astype(int), prepend=0))
            assert np.array_equal(
                np.fromfile(stem.with_suffix(".marked"), bool), np.isin(ids, [*b"AEIOU", 256]) & is_real
            )
            words, start = np.fromfile(stem.with_suffix(".words"), "<u2").tolist(), 0
            for (end, record, _, number, position), count in zip(segments.tolist(), words, strict=True):
                if number != PADDING:
                    assert ids[start:end].tolist() == [256, *kept[record]][position : position + end - start]
                    assert count == kept[record].count(b" ")
                    seen[record] += end - start
                start = end
        manifest = manifest_of(folder)
        assert seen.total() + manifest["dropped"]["short_row"] == sum(len(text) + 1 for text in kept.values())
        assert manifest["skipped"]["filtered"] + manifest["sources"][0]["removed"]["shouting"] == len(TEXTS) - len(kept)


@slow
def test_a_new_sidecar_is_grown_repaired_collected_read_and_cleared():
    settings = {"source": write("a.jsonl", make_texts(1000)), "transform": [Shouting()], "shard_tokens": 999}
    settings["val_fraction"] = 0.2
    expected = contents(build(out="fresh", max_tokens=3500, **settings))
    build(max_tokens=2500, **settings)
    assert contents(build(max_tokens=3500, grow=True, **settings)) == expected

    Path("out/train_000001.marked").unlink()
    assert contents(build(max_tokens=3500, collect_dir="all", **settings)) == expected
    assert contents("all")["out_train_000001.marked"] == expected["train_000001.marked"]
    assert verify("out")["problems"] == []

    span = Output.open("out").split("train").read(900, 2100)
    assert np.array_equal(span.columns["marked"], np.isin(span.ids, [*b"AEIOU", 256]))

    build(max_tokens=500, overwrite=True, **settings)
    assert sorted(path.name for path in Path("out").glob("train_*.marked")) == ["train_000000.marked"]
