"""Across the options and the sinks: tokens in are tokens written plus the counted drops, and origins are true."""

import json
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support import FULL, build, byte_ids, make_texts, manifest_of, write
from tokprep import packers, sinks
from tokprep.sources import Files, Ingredient, Mix

SINKS = [sinks.Npy, sinks.Jsonl, sinks.Parquet, sinks.Megatron, sinks.Datatrove, sinks.Olmo, sinks.Llmc, sinks.NanoGpt]


def stored_ids(path, dtype):
    if path.suffix == ".parquet":
        return [token for row in pq.read_table(path)["input_ids"].to_pylist() for token in row]
    if path.suffix == ".jsonl":
        return [token for line in path.read_bytes().splitlines() for token in json.loads(line)["token_ids"]]
    content = path.read_bytes()
    header = 128 if content.startswith(b"\x93NUMPY") else 1024 if content[:4] == (20240520).to_bytes(4, "little") else 0
    return np.frombuffer(content, dtype, offset=header).tolist()


@settings(max_examples=70 if FULL else 10)
@given(
    sink=st.sampled_from(SINKS),
    packer=st.sampled_from([packers.Concat, packers.BestFit, packers.Pad]),
    seq_len=st.sampled_from([None, 7, 64]),
    shuffle=st.sampled_from(["none", "window", "global"]),
    val_fraction=st.sampled_from([0, 0.3]),
    limit=st.sampled_from([{}, {}, {"max_tokens": 1500}, {"max_rows": 9}]),
    mixed=st.booleans(),
    parts=st.sampled_from([1, 1, 2]),
)
def test_nothing_is_lost_uncounted(sink, packer, seq_len, shuffle, val_fraction, limit, mixed, parts):
    assume(seq_len or not (packer.pads or "max_rows" in limit))
    assume(not (sink.trainer_cuts_rows and (packer.pads or "max_rows" in limit)))
    assume(parts == 1 or (shuffle != "global" and sink is not sinks.NanoGpt))
    texts = {str(write(f"{'ab'[n // 2]}/{n}.jsonl", make_texts(14, n))): make_texts(14, n) for n in range(4)}
    source = Mix(sources={name: Ingredient(source=Files(path=name)) for name in "ab"}) if mixed else ["a", "b"]
    options = {
        "seq_len": seq_len,
        "shuffle": shuffle,
        "shuffle_window": 9,
        "val_fraction": val_fraction,
        "parts": parts,
    }
    folder = build(source, sink=sink(shard_tokens=2000), packer=packer(), overwrite=True, **options, **limit)
    manifest, seen = manifest_of(folder), Counter()
    for shard in manifest["shards"]:
        ids, start = stored_ids(folder / shard["file"], manifest["dtype"]), 0
        for end, record, _, number, position in np.load(folder / shard["index"]).tolist():
            if number != 2**32 - 1:
                document = byte_ids([texts[manifest["inputs"][number]["path"]][record - 1]])
                document = [256, *document[:-1]] if sink is sinks.Llmc else document
                assert ids[start:end] == document[position : position + end - start]
                seen.update((number, record, place) for place in range(position, position + end - start))
            start = end
        assert start == len(ids)
    assert set(seen.values()) == {1}
    assert len(seen) == sum(split["tokens"] for split in manifest["splits"].values())
    read = sum(source["read"]["tokens"] for source in manifest["sources"])
    assert read == len(seen) + sum(manifest["dropped"].values())
    if not (limit or mixed):
        assert read == sum(len(byte_ids(some)) for some in texts.values())
        assert not manifest["dropped"]["past_budget"]
    if "max_rows" in limit:
        assert manifest["splits"]["train"]["rows"] == 9
