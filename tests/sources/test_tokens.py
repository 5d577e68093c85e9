"""`source=tokens`: one format converts to another without tokenizing again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.standin_hub import parquet_of
from tests.support import EOS, build, byte_ids, ids_in, make_texts, manifest_of, origins_in, slow, write
from tokprep import TokprepError, sinks
from tokprep.packers import Pad
from tokprep.sources import Tokens
from tokprep.tokenization import Tokenizer

# The EOS inside a text shows whether boundaries come from an index.
TEXTS = [*make_texts(400), "in<|endoftext|>side", "long " * 30_000, *make_texts(400, seed=1)]
DOCUMENTS = [[*b"in", EOS, *b"side", EOS] if "<|" in text else byte_ids([text]) for text in TEXTS]
TOKENIZER = Tokenizer(name="bytes", special_text="token")


def documents_in(folder):
    return [ids for ids, *_ in origins_in(folder)]


@slow
@pytest.mark.parametrize(
    "settings",
    [
        *({"sink": sink(shard_tokens=60_001)} for sink in (sinks.Npy, sinks.Llmc, sinks.Megatron, sinks.Parquet)),
        {"sink": sinks.Jsonl()},
        {"sink": sinks.Npy(shard_tokens=60_000), "packer": Pad(), "seq_len": 100},
    ],
)
@pytest.mark.thinned
def test_an_output_is_read_with_its_documents_and_its_own_tokenizer(settings):
    first = build(write("a.jsonl", TEXTS), "first", tokenizer=TOKENIZER, **settings)
    folder = build(Tokens(path=first), tokenizer=Tokenizer())
    assert documents_in(folder) == DOCUMENTS
    assert manifest_of(folder)["tokenizer"]["name"] == "bytes"


@slow
@pytest.mark.thinned
@pytest.mark.parametrize("sink", [sinks.Megatron, sinks.Datatrove, sinks.Olmo])
def test_files_from_elsewhere_are_read_by_their_own_index(sink):
    first = build(write("a.jsonl", TEXTS), "first", tokenizer=TOKENIZER, sink=sink(shard_tokens=200_000))
    Path("elsewhere").mkdir()
    for path in first.glob("train_*"):
        shutil.copy(path, "elsewhere")
    assert documents_in(build(Tokens(path="elsewhere"))) == DOCUMENTS


def test_the_split_that_is_not_read_is_named():
    first = build(write("a.jsonl", make_texts(200)), "first", val_fraction=0.2)
    (source,) = manifest_of(build(Tokens(path=first)))["sources"]
    assert [Path(path).name for path in source["other_splits"]] == ["val_000000.npy"]


def test_a_file_without_an_index_is_cut_after_each_eos():
    texts = make_texts(2000)
    np.array(byte_ids(texts) + [7] * 30, np.uint32).tofile("bare.npy")
    folder = build(Tokens(path="bare.npy", dtype="uint32"))
    assert documents_in(folder) == [*(byte_ids([text]) for text in texts), [7] * 30]
    assert manifest_of(folder)["warnings"] == []


@slow
def test_a_file_without_any_eos_gets_a_warning_whose_advice_works():
    np.array(list(b"Low tide.!High tide.!"), np.uint16).tofile("bare.bin")
    source = Tokens(path="bare.bin", dtype="uint16")
    (warning,) = manifest_of(build(source))["warnings"]
    assert "bare.bin" in warning and "no EOS (id 256)" in warning and "tokenizer.eos_token" in warning
    folder = build(source, "again", tokenizer=Tokenizer(name="bytes", eos_token="!"))
    assert documents_in(folder) == [list(b"Low tide.!"), list(b"High tide.!")]
    assert manifest_of(folder)["warnings"] == []


def test_millions_of_ids_without_an_eos_are_cut_with_a_warning():
    block = 4_194_304
    ids = np.full(2 * block + 5, 7, np.uint16)
    ids[9] = EOS
    np.save("long.npy", ids)
    folder = build(Tokens(path="long.npy"))
    assert np.load(folder / "index/train_000000.segments")["end"].tolist() == [10, 2 * block, 2 * block + 5]
    (warning,) = manifest_of(folder)["warnings"]
    assert "no EOS (id 256) in 4,194,304 ids" in warning


def test_a_real_npy_file_is_told_by_its_header():
    np.save("real.npy", np.array([[1, 2], [3, 256]], np.uint16))
    assert ids_in(build(Tokens(path="real.npy", dtype="uint32"))) == [1, 2, 3, 256]


@pytest.mark.parametrize(("stored", "claimed"), [("uint32", "uint16"), ("uint16", "uint32")])
def test_a_wrong_dtype_is_caught_in_both_directions(stored, claimed):
    np.array(byte_ids(make_texts(9))[:1000], stored).tofile("bare.npy")
    with pytest.raises(TokprepError, match=f"source.dtype={stored}"):
        build(Tokens(path="bare.npy", dtype=claimed))


def test_ids_of_another_tokenizer_are_refused():
    np.save("real.npy", np.array([1, 300]))
    with pytest.raises(TokprepError, match=r"tokenizer\.name"):
        build(Tokens(path="real.npy"))


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_input_ids_of_other_tools_without_their_padding(name):
    records = [{"input_ids": [1, 2, 256], "attention_mask": [1, 1, 1]}, {"input_ids": [3, 0], "attention_mask": [1, 0]}]
    path = write(f"d/{name}", parquet_of(records) if name.endswith("parquet") else records)
    assert ids_in(build(Tokens(path=path.parent))) == [1, 2, 256, 3]
    assert manifest_of("out")["documents"] == 2


@pytest.mark.parametrize(
    ("record", "said"),
    [({"input_ids": [257]}, "tokenizer has only 257"), ({"input_ids": [0.5]}, "whole numbers"), ("a", "source=files")],
)
def test_records_that_are_no_ids_are_refused(record, said):
    with pytest.raises(TokprepError, match=rf"a\.jsonl, line 2: .*{said}"):
        build(Tokens(path=write("a.jsonl", [{"input_ids": [1]}, record])))
