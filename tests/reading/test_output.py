"""`Output` gives back what was built, however rows and shards have cut it."""

import pickle
from itertools import pairwise

import pytest

from tests.support import EOS, ROOT, build, byte_ids, make_texts, manifest_of, write
from tokprep import TokprepError, sinks
from tokprep.packers import Pad
from tokprep.reading.output import Output
from tokprep.sources import Files

TEXTS = [*make_texts(12, words=(1, 12)), "long " * 60, *make_texts(5, seed=1, words=(1, 12))]
LAYOUTS = {
    "tiny_shards": {"sink": sinks.Npy(shard_tokens=101)},
    "padded": {"sink": sinks.Npy(shard_tokens=96), "packer": Pad(), "seq_len": 16},
    "encoded": {"sink": sinks.Parquet(shard_tokens=96), "packer": Pad(), "seq_len": 16},
    "eos_first": {"sink": sinks.Llmc(shard_tokens=101)},
}


def documents(split, start, stop):
    return [(ids.tolist(), may_be_cut) for batch in split.documents(start, stop) for ids, may_be_cut in batch]


def test_a_range_has_its_ids_segments_runs_and_origins_across_shards():
    path = write("a.jsonl", [{"text": "a", "id": 1}, {"text": "bcde", "id": 2}, {"text": "f", "id": 3}])
    split = Output.open(build(Files(path=path, keep=["id"]), shard_tokens=4)).split("train")
    span = split.read(1, 8)
    assert span.ids.tolist() == [EOS, *b"bcde", EOS, *b"f"]
    assert span.segments.lengths.tolist() == [1, 2, 3, 1]
    assert span.segments.runs().lengths.tolist() == [1, 5, 1]
    assert span.segments.runs().positions.tolist() == [1, 0, 0]
    assert [(origin.record, origin.kept) for origin in split.origins(1, 8)] == [(n, {"id": n}) for n in (1, 2, 2, 3)]
    assert [split.document_start(number) for number in range(4)] == [0, 2, 7, 9]
    assert [split.document_at(token) for token in range(9)] == [0, 0, 1, 1, 1, 1, 1, 2, 2]
    assert pickle.loads(pickle.dumps(split)).read(1, 8).ids.tolist() == span.ids.tolist()


@pytest.mark.thinned
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranges_of_any_length_give_each_document_once(layout):
    split = Output.open(build(write("a.jsonl", TEXTS), **LAYOUTS[layout])).split("train")
    for step in (1, 7, 96, len(split)):
        ranges = pairwise([*range(0, len(split), step), len(split)])
        read = [ids for start, stop in ranges for ids, _ in documents(split, start, stop)]
        assert read == [byte_ids([text]) for text in TEXTS]


def test_a_range_has_the_loss_mask():
    folder = ROOT / "tests/fixtures/format_2_with_columns"
    span = Output.open(folder).split("train").read(3, 20)
    assert span.columns["mask"].tolist() == list((folder / "train_000000.mask").read_bytes()[3:20])


def test_a_document_without_its_eos_was_cut():
    split = Output.open(build(write("a.jsonl", ["ab", "cd", "efgh"]), max_tokens=8, shard_tokens=3)).split("train")
    assert documents(split, 0, 8) == [([*b"ab", EOS], False), ([*b"cd", EOS], False), ([*b"ef"], True)]


def test_an_unknown_split_and_a_short_file_are_refused():
    folder = build(write("a.jsonl", ["abc"]), sink=sinks.Jsonl())
    with pytest.raises(TokprepError, match=r"no split named val\. It has: train"):
        Output.open(folder).split("val")
    shard = folder / manifest_of(folder)["shards"][0]["file"]
    shard.write_bytes(shard.read_bytes().replace(b"97, ", b"    "))
    with pytest.raises(TokprepError, match="too few ids"):
        Output.open(folder).split("train").read(0, 4)
