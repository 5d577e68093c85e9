"""Each trainer's own reader opens the output."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from tests.support import auto, auto_ids, build, flat, job, make_texts, manifest_of, needs, slow, write
from tokprep import TokprepError, sinks
from tokprep.cli import summary
from tokprep.packers import BestFit, Pad
from tokprep.reading.output import Output
from tokprep.tokenization import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")
TEXTS = make_texts(40)


@pytest.fixture(params=[2, 4], ids=["16-bit", "32-bit"])
def case(request, llama_like, wide):
    """Bytes to an id, a function that builds, and the documents that AutoTokenizer gives."""
    name = llama_like if request.param == 2 else wide

    def make(sink, **settings):
        return build(write("a.jsonl", TEXTS), tokenizer=Tokenizer(name=name), sink=sink, **settings)

    return request.param, make, auto_ids(name, TEXTS)


def rows_of(tokens, width):
    return np.array(tokens[: len(tokens) // width * width]).reshape(-1, width).tolist()


def recipe_of(sink, folder):
    return sink.recipe(Output.open(folder).manifest, folder)


def test_megatron(case):
    module, (size, make, documents) = needs("megatron.core.datasets.indexed_dataset"), case
    folder = make(sinks.Megatron(shard_tokens=2000), seq_len=16)
    readers = [module.IndexedDataset(str(path.with_suffix(""))) for path in sorted(folder.glob("*.bin"))]
    assert len(readers) > 1
    assert [reader[n].tolist() for reader in readers for n in range(len(reader))] == documents
    builder = module.IndexedDatasetBuilder("theirs.bin", dtype={2: np.uint16, 4: np.int32}[size])
    for document in documents[: len(readers[0])]:
        builder.add_document(torch.tensor(document), [len(document)])
    builder.finalize("theirs.idx")
    assert Path("theirs.idx").read_bytes() == (folder / "train_000000.idx").read_bytes()


def test_datatrove_keeps_rows_of_one_token_more(case):
    module, (size, make, documents) = needs("datatrove.utils.dataset"), case
    folder = make(sinks.Datatrove(shard_tokens=2000), seq_len=31)
    data = module.DatatroveFolderDataset(str(folder), 31, "*.ds", token_size=size, return_positions=True)
    items = [data[n] for n in range(len(data))]
    assert [item["input_ids"].tolist() for item in items] == rows_of(flat(documents), 32)
    positions = rows_of(flat(range(len(document)) for document in documents), 32)
    expected = [[min(position, place) for place, position in enumerate(row)] for row in positions]
    assert [item["positions"].tolist() for item in items] == expected


def test_datatrove_files_equal_its_writers(case):
    module, (size, make, documents) = needs("datatrove.pipeline.tokens.tokenizer"), case
    folder = make(sinks.Datatrove())
    name = manifest_of(folder)["tokenizer"]["name"]
    theirs = module.TokenizedFile(
        str(Path.cwd()), "theirs.ds", tokenizer_name_or_path=name, save_final_metadata=True, token_size=size
    )
    for document in documents:
        theirs.write(document, None)
    theirs.close()
    for suffix in (".ds", ".ds.index", ".ds.metadata"):
        assert (folder / f"train_000000{suffix}").read_bytes() == Path(f"theirs{suffix}").read_bytes()


def test_olmo_with_the_printed_recipe(case):
    module, (_, make, documents) = needs("olmo_core.data"), case
    folder = make(sinks.Olmo(shard_tokens=2000), seq_len=32)
    (recipe,) = recipe_of(sinks.Olmo(), folder)
    config = eval(recipe, vars(module))
    config.work_dir = "work"
    data = config.build()
    assert [data[n]["input_ids"].tolist() for n in range(len(data))] == rows_of(flat(documents), 32)


def test_olmo_finds_the_documents_by_search_and_by_csv(case):
    module, (size, make, documents) = needs("olmo_core.data.utils"), case
    paths, dtype = sorted(make(sinks.Olmo(shard_tokens=2000)).glob("*.npy")), {2: np.uint16, 4: np.uint32}[size]
    for search in (True, False):
        options = {"use_array_if_local": search, "eos_token_id": documents[0][-1], "dtype": dtype}
        spans = [(path, *span) for path in paths for span in module.iter_document_indices(str(path), **options)]
        assert [np.fromfile(path, dtype)[start:end].tolist() for path, start, end in spans] == documents


def test_llmc_has_its_header_and_the_separator_in_front(case):
    size, make, documents = case
    tokens = []
    for path in sorted(make(sinks.Llmc(shard_tokens=2000)).glob("train_*.bin")):
        magic, version, count, *rest = struct.unpack("<256i", path.read_bytes()[:1024])
        assert (magic, version, any(rest)) == ({2: 20240520, 4: 20240801}[size], {2: 1, 4: 7}[size], False)
        assert path.stat().st_size == 1024 + count * size
        tokens += np.fromfile(path, f"<u{size}", offset=1024).tolist()
    assert tokens == flat([document[-1], *document[:-1]] for document in documents)


def test_nanogpt(case):
    size, make, documents = case
    if size == 4:
        with pytest.raises(TokprepError, match="holds only uint16"):
            make(sinks.NanoGpt())
        return
    folder = make(sinks.NanoGpt(), val_fraction=0.3)
    train, val = (np.memmap(folder / name, np.uint16, "r").tolist() for name in ("train.bin", "val.bin"))
    found = [part.tolist() for part in np.split(train + val, np.flatnonzero(np.array(train + val) == 2) + 1)[:-1]]
    assert val and sorted(found) == sorted(documents)


@pytest.mark.thinned
@pytest.mark.parametrize("seq_len", [None, 32])
def test_parquet_opens_with_datasets(case, seq_len):
    from datasets import load_dataset

    _, make, documents = case
    folder = make(sinks.Parquet(shard_tokens=2000), seq_len=seq_len)
    data = load_dataset(str(folder), split="train", cache_dir="cache")
    assert list(data["input_ids"]) == (rows_of(flat(documents), 32) if seq_len else documents)


def test_torch_gives_one_int64_tensor(case):
    _, make, documents = case
    tensor = torch.load(make(sinks.Torch(), lang="fr", model_id="org/model") / "a.fr.train.org_model")
    assert (tensor.dtype, tensor.tolist()) == (torch.int64, flat(documents))


@pytest.mark.parametrize("sink", [sinks.Jsonl, sinks.Parquet])
def test_position_ids_and_labels_are_right_when_the_pad_id_is_the_eos(sink):
    import pyarrow.parquet as pq

    (path,) = build(write("a.jsonl", ["ab", "c", "defgh"]), sink=sink(), packer=BestFit(), seq_len=6).glob("train_*")
    rows = (
        pq.read_table(path).to_pylist()
        if sink is sinks.Parquet
        else list(map(json.loads, path.read_bytes().splitlines()))
    )
    assert rows[0]["input_ids" if sink is sinks.Parquet else "token_ids"] == [97, 98, 256, 99, 256, 256]
    assert [row["labels"] for row in rows] == [[-100, 98, 256, -100, 256, -100], [-100, 101, 102, 103, 104, 256]]
    assert [row["position_ids"] for row in rows] == [[0, 1, 2, 0, 1, 0], [0, 1, 2, 3, 4, 5]]
    assert [row["seq_lengths"] for row in rows] == [[3, 2, 1], [6]]


@slow
@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"sink": sinks.Megatron(), "packer": BestFit(), "seq_len": 8}, "packer=concat"),
        ({"sink": sinks.NanoGpt(), "packer": Pad(), "seq_len": 8}, "packer=concat"),
        ({"sink": sinks.Megatron(dtype="uint32")}, "uint16, int32"),
        ({"sink": sinks.Llmc(shard_tokens="2B")}, "sink.shard_tokens=100M"),
        ({"sink": sinks.Olmo(), "tokenizer": Tokenizer(name="bytes", add_eos=False)}, "add_eos=true"),
        ({"sink": sinks.NanoGpt(), "parts": 2}, "parts=1"),
        ({"sink": sinks.Torch(), "parts": 2}, "parts=1"),
        ({"sink": sinks.Npy(shard_tokens=4), "seq_len": 8}, "8 or more"),
    ],
)
def test_what_a_trainer_would_misread_is_refused_before_any_work(settings, fix):
    with pytest.raises(TokprepError, match=fix):
        build(write("a.jsonl", TEXTS), **settings)
    assert not Path("out").exists()


def test_the_summary_has_the_lines_for_megatron():
    one = job(write("a.jsonl", TEXTS), sink=sinks.Megatron(), seq_len=2048)
    text = summary.summarize(one, one.run(), 0)
    assert f"--data-path {Path('out/train_000000').absolute()}\n" in text and "--seq-length 2048" in text


def test_megatron_is_told_to_train_on_everything():
    module = needs("megatron.core.datasets.blended_megatron_dataset_config")
    path, sink = write("a.jsonl", TEXTS), sinks.Megatron()
    words = " ".join(recipe_of(sink, build(path, sink=sink))).split()
    assert module.parse_and_normalize_split(words[words.index("--split") + 1]) == [1, 0, 0]
    assert words[words.index("--eval-iters") + 1] == "0"
    # It refuses --split beside a path for each split.
    assert "--split" not in " ".join(recipe_of(sink, build(path, "both", sink=sink, val_fraction=0.3)))


@slow
def test_llmc_has_flags_for_each_of_its_trainers(case):
    size, make, _ = case
    folder = make(sinks.Llmc(), val_fraction=0.3, seq_len=16)
    commands = [line.partition("  #")[0] for line in recipe_of(sinks.Llmc(), folder) if not line.startswith("#")]
    train, val = f'"{folder}/train_*.bin"', f'"{folder}/val_*.bin"'
    for_python, for_c = f"--input_bin {train} --input_val_bin {val} --sequence_length 16", f"-i {train} -j {val} -t 16"
    assert commands == ([for_python, for_c] if size == 2 else [for_python])


@pytest.mark.parametrize(("tokens", "is_enough"), [(10_000_000, False), (10_485_761, False), (10_485_762, True)])
def test_too_little_validation_for_modded_nanogpt_is_pointed_out(tokens, is_enough):
    folder = build(write("a.jsonl", TEXTS), sink=sinks.Llmc(), val_fraction=0.3)
    manifest = Output.open(folder).manifest
    manifest.tokenizer.eos_id = 50256
    next(shard for shard in manifest.shards if shard.split == "val").length = tokens
    assert any("val_tokens=11M" in line for line in sinks.Llmc().recipe(manifest, folder)) != is_enough


@slow
def test_nanotron_is_given_a_tokenizer_that_has_the_extra_tokens(llama_like):
    module, sink, path = needs("datatrove.utils.dataset"), sinks.Datatrove(), write("a.jsonl", ["a<x>b"] * 9)
    plain = build(path, "plain", sink=sink, tokenizer=Tokenizer(name=llama_like))
    assert yaml.safe_load(recipe_of(sink, plain)[-1]) == {"dataset_folder": str(plain)}

    folder = build(path, sink=sink, seq_len=7, tokenizer=Tokenizer(name=llama_like, extra_tokens=["<x>"]))
    config = yaml.safe_load(recipe_of(sink, folder)[-1])
    (links := Path(config["dataset_folder"]).absolute()).mkdir()
    for name in ("train_000000.ds", "train_000000.ds.index"):
        (links / name).symlink_to(folder / name)
    data = module.DatatroveFolderDataset(str(links), 7, "*.ds", token_size=config["token_size_in_bytes"])
    assert data[0]["input_ids"].max() == len(auto(llama_like))  # one past the tokenizer that .metadata names
    assert len(auto(config["tokenizer_name"])) == config["vocab_size"] == len(auto(llama_like)) + 1


def test_nanotron_is_given_a_folder_without_the_validation_files(llama_like):
    sink = sinks.Datatrove()
    path = write("a.jsonl", [f"text {number}" for number in range(40)])
    folder = build(path, sink=sink, seq_len=7, val_fraction=0.5, tokenizer=Tokenizer(name=llama_like))
    *_, instruction, setting = recipe_of(sink, folder)
    assert "link the train_* files into a new folder, LINKS" in instruction
    assert yaml.safe_load(setting) == {"dataset_folder": "LINKS"}


def test_nanogpt_says_that_it_takes_no_shards(monkeypatch):
    monkeypatch.setattr("tokprep.errors.log.warning", (warnings := []).append)
    folder = build(write("a.jsonl", ["x" * 99] * 3), sink=sinks.NanoGpt(shard_tokens=100))
    assert np.fromfile(folder / "train.bin", np.uint16).size == 300
    assert "sink.shard_tokens has no effect" in warnings[0]
