"""MDS and litdata, through their own readers."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support import build, byte_ids, ids_in, make_texts, mosaic_streaming, needs, verify, write
from tokprep import TokenDataset, TokprepError
from tokprep.sinks import Litdata, Mds
from tokprep.sources import Tokens

pytestmark = pytest.mark.filterwarnings("ignore")
TEXTS = make_texts(60)
SETTINGS = {"seq_len": 32, "val_fraction": 0.3}


@pytest.fixture
def rows():
    """By split, those of the plainest sink."""
    folder = build(write("a.jsonl", TEXTS), "plain", **SETTINGS)
    return {split: np.reshape(ids_in(folder, split), (-1, 32)).tolist() for split in ("train", "val")}


@pytest.mark.parametrize("dtype", ["auto", "uint16"])
def test_mds(rows, dtype):
    streaming = mosaic_streaming()
    folder = build("a.jsonl", sink=Mds(shard_tokens=1000, dtype=dtype), **SETTINGS)
    for split, expected in rows.items():
        data = streaming.StreamingDataset(local=str(folder), split=split, batch_size=1)
        assert [data[row]["tokens"].tolist() for row in range(len(data))] == expected
    name = "int32" if dtype == "auto" else dtype
    with streaming.MDSWriter(out="theirs", columns={"tokens": f"ndarray:{name}:32"}, size_limit=None) as writer:
        for row in rows["train"][:31]:
            writer.write({"tokens": np.array(row, name)})
    assert Path("theirs/shard.00000.mds").read_bytes() == (folder / "train/train_000000.mds").read_bytes()


@pytest.mark.parametrize("dtype", ["auto", "uint16"])
def test_litdata(rows, dtype):
    litdata = needs("litdata")
    folder = build("a.jsonl", sink=Litdata(shard_tokens=1000, dtype=dtype), **SETTINGS)
    for split, expected in rows.items():
        for shuffle, order in ((False, list), (True, sorted)):
            loader = litdata.TokensLoader(block_size=32)
            data = litdata.StreamingDataset(str(folder / split), item_loader=loader, shuffle=shuffle)
            assert order(item.tolist() for item in data) == order(expected)


@pytest.mark.thinned
@pytest.mark.parametrize("sink", [Mds, Litdata])
def test_they_are_read_back_repaired_collected_and_overwritten(sink):
    settings = {"sink": sink(shard_tokens=1000), "seq_len": 32, "collect_dir": "all"}
    folder, ids = build(write("a.jsonl", TEXTS), **settings), byte_ids(TEXTS)
    index = (folder / "train/index.json").read_bytes()
    assert Path("all/out_train/index.json").read_bytes() == index and len(json.loads(index)) > 1
    (folder / "train/index.json").unlink()
    assert verify(build("a.jsonl", **settings), 1)["sound"]
    assert TokenDataset(folder)[1]["input_ids"].tolist() == ids[32:64]
    assert ids_in(build(Tokens(path=folder), "back")) == ids[: len(ids) // 32 * 32]
    build("a.jsonl", overwrite=True)
    assert not (folder / "train").exists()


@pytest.mark.parametrize(
    ("settings", "said"),
    [({"sink": Mds()}, "seq_len=2048"), ({"sink": Litdata(), "per_file": True}, "per_file=false")],
)
def test_refusals(settings, said):
    with pytest.raises(TokprepError, match=said):
        build(write("a.jsonl", TEXTS), **settings)
