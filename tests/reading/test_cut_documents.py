"""Format 1 has no hashes, so `after=` knows its documents by their ids. A limit cuts one in every partition."""

import pytest

from tests.building.test_after import in_format_1
from tests.support import build, make_texts, texts_in, write
from tokprep.packers import Pad
from tokprep.reading.output import Output
from tokprep.sinks import Llmc, Parquet
from tokprep.tokenization import Tokenizer

# Each has 200 bytes, and the limits below end each of the two partitions in the middle of its third document.
FILES = [[text.encode("ascii", "ignore").decode()[:200] for text in make_texts(5, seed, (90, 99))] for seed in (0, 1)]
PARTITIONS = {"per_file": {"per_file": True, "max_tokens": 500}, "parts": {"parts": 2, "max_tokens": 1000}}
NO_EOS = Tokenizer(name="bytes", add_eos=False)
FORMATS = {
    "eos": {},
    "no_eos": {"tokenizer": NO_EOS},
    "eos_first": {"sink": Llmc()},
    "padded": {"tokenizer": NO_EOS, "sink": Parquet(), "packer": Pad(), "seq_len": 250},
}


@pytest.fixture(params=[(one, other) for one in PARTITIONS for other in FORMATS], ids="-".join)
def earlier(request, monkeypatch):
    for number, texts in enumerate(FILES):
        write(f"data/{number}.jsonl", texts)
    partitions, format_name = request.param
    return in_format_1(monkeypatch, "data", "earlier", **PARTITIONS[partitions], **FORMATS[format_name])


@pytest.mark.thinned
def test_the_last_document_of_each_partition_may_be_cut(earlier):
    split = Output.open(earlier).split("train")
    batches = [batch for start, stop in split.work_ranges(150) for batch in split.documents(start, stop)]
    assert [may_be_cut for batch in batches for _, may_be_cut in batch] == [False, False, True] * 2


@pytest.mark.thinned
def test_a_later_phase_repeats_no_cut_document(earlier):
    assert texts_in(build("data", after=earlier)) == FILES[0][3:] + FILES[1][3:]
