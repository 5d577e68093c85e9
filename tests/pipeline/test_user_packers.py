"""A packer of the user's own gets real ids, and can lose none uncounted."""

import numpy as np
import pytest

from tests.manual import example
from tests.support import build, byte_ids, ids_in, job, make_texts, manifest_of, origins_in, write
from tokprep import TokenDataset, TokprepError
from tokprep.batch import Batch
from tokprep.cli.summary import summarize
from tokprep.packers import BestFit, fill_rows
from tokprep.sinks import Npy

exec(example("extending.md", "python", "Packers"))
NextFit = globals()["NextFit"]


class Packing:
    def __init__(self, pack, pads=False):
        self.pack, self.pads = pack, pads


def test_the_padding_packer_of_the_docs():
    folder = build(write("a.jsonl", ["ab", "cd", "e", "fghijkl", "m"]), packer=NextFit(), seq_len=5)
    assert [item["labels"].tolist() for item in TokenDataset(folder, labels=True)] == [
        [*b"ab", 256, -100, -100],
        [*b"cd", 256, *b"e", 256],
        [*b"fghij"],
        [*b"kl", 256, *b"m", 256],
    ]
    assert [(record, position) for _, path, record, position in origins_in(folder) if path][3:5] == [(4, 0), (4, 5)]
    assert (manifest_of(folder)["tokens"], manifest_of(folder)["documents"]) == (18, 5)


def test_tokens_that_it_leaves_out_are_counted():
    def only_short(documents, row_tokens, pad_id):
        yield documents.where(documents.table["length"] <= 3)

    one = job(write("a.jsonl", ["ab", "too long", "cd"]), packer=Packing(only_short), seq_len=2)
    assert "9 tokens left out by the packer" in summarize(one, one.run(), 0)
    assert ids_in("out") == byte_ids(["ab", "cd"])
    assert manifest_of("out")["dropped"] == {"short_row": 0, "past_max_rows": 0, "by_packer": 9, "past_budget": 0}


def test_it_may_make_batches_of_its_own_with_any_id_that_the_sink_holds():
    def separating(documents, row_tokens, pad_id):
        yield Batch.join([part for n in range(len(documents)) for part in (documents[n : n + 1], Batch.of([[70_000]]))])

    build(write("a.jsonl", ["a", "b"]), packer=Packing(separating), seq_len=3, sink=Npy(dtype="uint32"))
    assert ids_in("out") == [97, 256, 70_000, 98, 256, 70_000]
    assert manifest_of("out")["counts"]["added_by_packer"] == 2


def test_a_subclass_of_a_built_in_packer_is_run_on_ids_and_agrees_with_its_parent_on_tables():
    class Watched(BestFit):
        def pack(self, documents, row_tokens, pad_id):
            write("first_id", bytes([documents.ids[0]]))
            return super().pack(documents, row_tokens, pad_id)

    path = write("a.jsonl", make_texts(300))
    assert ids_in(build(path, packer=Watched(), seq_len=99)) == ids_in(build(path, "own", packer=BestFit(), seq_len=99))
    assert (path.parent / "first_id").read_bytes() == b"0"


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (lambda documents, *_: [documents], "no whole rows of 4.*fill_rows"),
        (lambda documents, *_: [Batch(documents.ids[:4], documents.table)], "4 ids with a table of 6"),
        (lambda documents, *rest: fill_rows(documents, np.zeros(2), *rest), "6 tokens into a row of 4.*cut"),
        (lambda *_: [], "the packer left out 6"),
    ],
)
def test_its_mistakes_are_named(pack, message):
    with pytest.raises(TokprepError, match=message):
        build(write("a.jsonl", ["ab", "cd"]), packer=Packing(pack, pads=True), seq_len=4)
