"""The four experiments, end to end, against what AutoTokenizer gives."""

import json
from pathlib import Path

import numpy as np
import torch
import yaml
from transformers import AutoTokenizer

from tests.sources.test_hub import moscar
from tests.standin_hub import parquet_of
from tests.support import ROOT, auto, auto_ids, cli, flat, make_texts, manifest_of, slow, write


@slow
def test_dclm_shards(hub, online, llama_like):
    texts = [*make_texts(59), "a control token: </s>"]
    files = {f"filtered/shard_{n}.parquet": parquet_of(texts[20 * n :][:20]) for n in range(3)}
    hub.commit("mlfoundations/dclm-baseline-1.0-parquet", files)
    documents = auto_ids(llama_like, texts, split_special_tokens=False)
    total = len(flat(documents)) - 1
    sizes = (f"tokenizer.name={llama_like}", f"max_tokens={total}", "sink.shard_tokens=1Ki", "output_dir=${shuffle}")
    cli("experiment=dclm_shards", "shuffle=none,window", "-m", *sizes, env=online)
    plain, shuffled = (
        [np.load(path) for path in sorted(Path(name).glob("train_*.npy"))] for name in ("none", "window")
    )
    assert [shard.tolist() for shard in plain] == [flat(documents)[:total][n : n + 1024] for n in range(0, total, 1024)]
    assert {shard.dtype for shard in plain} == {np.dtype("uint16")}
    ids = [*np.concatenate(shuffled).tolist(), 2]
    assert ids != flat(documents) and sorted(ids) == sorted(flat(documents))


@slow
def test_k2_chunks(llama_like):
    texts = {name: [*make_texts(40, seed), "<reponame>a<fim_prefix> b"] for seed, name in enumerate(["web/0", "law/1"])}
    write("in/web/0.jsonl", [{"content": text} for text in texts["web/0"]])
    write("in/law/1.jsonl", [{"text": {"text": t} if n % 2 else t} for n, t in enumerate(texts["law/1"])])
    cli("experiment=k2_chunks", "source.path=in", f"tokenizer.name={llama_like}", "seq_len=4", "output_dir=out")
    extra = yaml.safe_load((ROOT / "conf/tokenizer/k2.yaml").read_text())["extra_tokens"]
    tokenizer = AutoTokenizer.from_pretrained(llama_like)
    assert tokenizer.add_special_tokens({"additional_special_tokens": extra}) == 18
    for name, some in texts.items():
        ids = flat(auto_ids(tokenizer, some, split_special_tokens=False))
        rows = [{"token_ids": ids[n : n + 4], "source": name[:3]} for n in range(0, len(ids) - 3, 4)]
        assert Path(f"out/{name}.jsonl").read_text() == "".join(json.dumps(row) + "\n" for row in rows)


@slow
def test_olmo_texts(wide):
    ids = {name: flat(auto_ids(wide, make_texts(30, seed))) for seed, name in enumerate(["wiki_train", "c4"])}
    Path("raw").mkdir()
    np.array(ids["wiki_train"], np.uint32).tofile("raw/wiki_train.npy")
    np.save("raw/c4.npy", np.array(ids["c4"], np.uint32))
    arguments = ("source.path=raw", f"tokenizer.name={wide}", "max_rows=31", "output_dir=out/${seq_len}")
    cli("experiment=olmo_texts", *arguments, "seq_len=range(100,300,100)", "collect_dir=processed", "-m")
    for width in (100, 200):
        cut = 0
        for name, tokens in ids.items():
            windows = [tokens[n : n + width] for n in range(0, len(tokens) - width + 1, width)][:31]
            expected = [auto(wide).decode(window, skip_special_tokens=True) for window in windows]
            assert torch.load(f"processed/{name}_seq_len_{width}.pt") == expected
            cut += sum(not _is_utf8(bytes(token for token in window if token < 256)) for window in windows)
        assert manifest_of(f"out/{width}")["counts"]["rows_that_cut_a_character"] == cut > 0


def _is_utf8(data):
    return data.decode(errors="ignore").encode() == data


@slow
def test_oscar_tensors(hub, online, gpt2_folder):
    records = [make_texts(3, seed) for seed in range(8)]
    moscar(hub, {"fra_Latn": records, "zho_Hans": records[::-1]})
    sizes = (f"tokenizer.name={gpt2_folder}", "max_docs=6", "model_id=org/model", "collect_dir=train-data")
    assert "short of max_tokens" in cli("experiment=oscar_tensors", "lang=fr", *sizes, env=online).stderr
    tensor = torch.load("train-data/oscar.fr.train.org_model")
    assert (tensor.dtype, tensor.tolist()) == (torch.int64, flat(auto_ids(gpt2_folder, flat(records[:6]), eos=False)))
