"""Transforms run on both sides of the tokenizer, and their columns stay with their tokens all the way to the sink."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytest

from tests.interrupting import run_as_tasks
from tests.pipeline.test_user_packers import NextFit
from tests.support import job, make_texts, manifest_of, write
from tokprep.packers import BestFit, Concat
from tokprep.schema import Column
from tokprep.sinks import Npy
from tokprep.spec.resolved import ResolvedJob
from tokprep.tables import PADDING, Status
from tokprep.transforms.base import Transform
from tokprep.transforms.builtin import SeparatorFirst

TEXTS = make_texts(200)


@dataclass
class Shouting(Transform):
    """Leaves out the texts with a river, and notes how many words the others had."""

    name, columns = "shouting", (Column("words", "<u2", for_sink=True),)

    def apply(self, documents):
        documents.remove(np.flatnonzero([b"river" in text for text in documents.texts]))
        documents.fill("words", [text.count(b" ") for text in documents.texts])
        documents.set_texts(np.arange(len(documents)), [text.upper() for text in documents.texts])

    def explain(self, match):
        return "a river", None


@dataclass
class Vowels:
    """Marks each vowel and EOS, and leaves out the longest documents."""

    columns = (Column("marked", "?", per_token=True, for_sink=True),)

    def on_ids(self, batch, origin):
        batch.columns["marked"][:] = np.isin(batch.ids, [*b"AEIOU", 256])
        batch.table["status"][batch.table["length"] > 150] = Status.FILTERED
        return batch


class WithColumns(Npy):
    def write(self, shard):
        super().write(shard)
        for name, values in shard.columns.items():
            values[:].tofile(shard.create(f".{name}"))


@pytest.fixture(autouse=True)
def _with_transforms(monkeypatch):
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
            sink=WithColumns(shard_tokens=999),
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
