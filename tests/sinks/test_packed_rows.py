"""A packed row trains a model as its documents would, each alone."""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import datasets
import pytest
import torch
import transformers

from tests.release import cases
from tests.release.record import PLACEHOLDER, relocate
from tests.sinks.test_trainers import recipe_of
from tests.support import EOS, ROOT, auto, build, needs, write
from tokprep import TokenDataset, sinks
from tokprep.packers import BestFit

pytestmark = pytest.mark.filterwarnings("ignore")
TEXTS = ["river", "of", "stone", "été", "x", "garçon où"]
DOCUMENTS = [[*text.encode(), EOS] for text in TEXTS]
QUIET = {"output_dir": "run", "use_cpu": True, "bf16": False, "report_to": "none"}


@pytest.fixture
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=257, initializer_range=0.5, **sizes))


def build_packed(sink):
    return build(write("a.jsonl", TEXTS), sink=sink, packer=BestFit(), seq_len=16)


def trainer_from_recipe(name, sink, model):
    needs("accelerate")
    folder = build_packed(sink)
    names = {
        "datasets": SimpleNamespace(load_dataset=partial(datasets.load_dataset, cache_dir="cache")),
        "transformers": transformers,
        "model": model,
        "args": transformers.TrainingArguments(**QUIET),
        "tokenizer": auto(str(folder / "tokenizer")),
    }
    if name == "trl":
        trl = needs("trl")
        names["trl"] = SimpleNamespace(SFTTrainer=trl.SFTTrainer, SFTConfig=partial(trl.SFTConfig, **QUIET))
    load, *lines = recipe_of(sink, folder)
    exec(load, names)
    return eval(next(line for line in lines if line.startswith(name)), names)


def keeps_documents_apart(model, batch):
    packed, ids = model(**batch).logits.flatten(0, 1), batch["input_ids"].flatten().tolist()

    def is_as_alone(document):
        start = next(n for n in range(len(ids)) if ids[n : n + len(document)] == document)
        alone = model(torch.tensor([document])).logits[0]
        return torch.allclose(packed[start : start + len(document)], alone, atol=1e-4)

    return all(map(is_as_alone, DOCUMENTS))


def assert_trains_as_alone(trainer):
    (batch,) = trainer.get_train_dataloader()
    model, documents = trainer.model, [torch.tensor([document]) for document in DOCUMENTS]
    assert len(batch["input_ids"]) == 3 and keeps_documents_apart(model, batch)
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
    mean = total / sum(ids.numel() - 1 for ids in documents)
    assert trainer.compute_loss(model, batch).item() == pytest.approx(mean, rel=1e-5)


@pytest.mark.thinned
@pytest.mark.parametrize("sink", [sinks.Parquet, sinks.Jsonl])
@pytest.mark.parametrize("name", ["transformers", "trl"])
def test_the_printed_recipe_gives_each_document_its_own_logits_and_loss(name, sink, model):
    assert_trains_as_alone(trainer_from_recipe(name, sink(), model))


def test_so_does_a_token_dataset(model):
    needs("accelerate")
    data = TokenDataset(build_packed(sinks.Npy()), labels=True, position_ids=True)
    arguments = transformers.TrainingArguments(**QUIET)
    assert_trains_as_alone(transformers.Trainer(model, arguments, transformers.default_data_collator, data))


def test_a_cache_or_the_padding_collator_joins_the_documents(model):
    folder = build_packed(sinks.Npy())
    rows, tokenizer = list(TokenDataset(folder, position_ids=True)), auto(str(folder / "tokenizer"))
    tokenizer.pad_token = tokenizer.eos_token
    plain, padded = transformers.default_data_collator(rows), transformers.DataCollatorWithPadding(tokenizer)(rows)
    assert keeps_documents_apart(model, {**plain, "use_cache": False})
    assert not keeps_documents_apart(model, {**plain, "use_cache": True})
    assert not keeps_documents_apart(model, {**padded, "use_cache": False})


def test_a_document_that_runs_over_a_rows_end_starts_anew():
    folder = build(write("a.jsonl", ["ab", "cdefghi", "jk"]), sink=sinks.Jsonl(boundaries=True), seq_len=4)
    rows = list(map(json.loads, (folder / "train_000000.jsonl").read_bytes().splitlines()))
    assert [row["seq_lengths"] for row in rows] == [[3, 1], [4], [3, 1]]
    for row, pieces in zip(rows, [[b"ab\0", b"c"], [b"defg"], [b"hi\0", b"j"]], strict=True):
        features = [{"input_ids": [byte or EOS for byte in piece]} for piece in pieces]
        theirs = transformers.DataCollatorWithFlattening()(features)
        assert [row["labels"], row["position_ids"]] == [theirs[key][0].tolist() for key in ("labels", "position_ids")]


def test_a_users_sink_keeps_its_labels():
    class Labels(sinks.Sink):
        def write(self, shard):
            (rows,) = shard.rows()
            shard.create(".json").write_text(json.dumps([rows.labels().tolist(), rows.position_ids().tolist()]))

    folder = build(write("a.jsonl", ["ab", "c"]), sink=Labels(), packer=BestFit(), seq_len=6)
    labels, positions = json.loads((folder / "train_000000.json").read_bytes())
    assert (labels, positions) == ([97, 98, EOS, 99, EOS, -100], [0, 1, 2, 0, 1, 0])


def test_the_recipe_of_a_format_1_folder_says_what_it_lacks_and_its_advice_works(tmp_path):
    cases.write_corpus(corpus := tmp_path / "corpus")
    folder = shutil.copytree(ROOT / "tests/fixtures/begun_in_format_1/finished/labels", tmp_path / "out")
    relocate(folder, PLACEHOLDER, corpus)
    _, note = recipe_of(sinks.Jsonl(), folder)
    assert "no seq_lengths" in note and "overwrite=true" in note
    cases.job(folder, **cases.stored(corpus)["labels"], overwrite=True).run()
    assert b"seq_lengths" in (folder / "train_000000.jsonl").read_bytes()
    assert "SFTTrainer" in recipe_of(sinks.Jsonl(), folder)[-1]
