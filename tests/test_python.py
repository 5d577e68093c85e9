"""tokprep in a program or a notebook."""

from dataclasses import dataclass
from pathlib import Path

import datasets
import pytest
from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra

import tokprep
from tests.support import GPT2, auto, auto_ids, build, flat, ids_in, make_texts, manifest_of, slow, texts_in, write
from tokprep import Job, TokprepError
from tokprep.packers import BestFit
from tokprep.sinks import Megatron
from tokprep.sources import Files, Ingredient, InMemory, Input, Listing, Mix, Records, Sample
from tokprep.transforms import Dedup

TEXTS = make_texts(3000)


def test_overrides_give_the_job_of_the_command_line():
    path = write("l'été.jsonl", TEXTS[:9])
    job = Job.from_overrides([f"source.path={path}", "sink=megatron", "transform=[dedup]", "max_tokens=1k", "+note=a"])
    assert job == Job(source=Files(path=path), sink=Megatron(), transform=[Dedup()], max_tokens=1000)
    assert job == Job(
        source=path, tokenizer="gpt2", sink="megatron", packer="concat", transform=["dedup"], max_tokens="1k"
    )
    assert not GlobalHydra.instance().is_initialized()
    for overrides, problem in [("sink=npy", "must be a list"), (["sink=nyp"], "Choose from"), (["sed=1"], "seed")]:
        with pytest.raises(TokprepError, match=problem):
            Job.from_overrides(overrides)


def test_the_compose_api_finds_the_groups_and_is_not_disturbed():
    with initialize_config_module("tokprep.conf", version_base="1.3"):
        assert Job.from_overrides(["source=mix", "source.sources={a:{preset:sample}}"]).source.sources["a"].weight == 1
        config = compose("config", ["sink=megatron", "source=oscar", "lang=fr"])
    assert (config.sink._target_, config.max_tokens) == ("tokprep.sinks.Megatron", "100M")


def test_plan_inspect_verify_and_search_give_typed_results():
    job = Job(source=TEXTS, tokenizer="bytes", output_dir="out", seq_len=64, packer=BestFit())
    estimate, result = job.plan(), job.run()
    assert estimate.tokens == pytest.approx(result.tokens, rel=0.05) and estimate.folder_state == "new"
    (first, *_) = tokprep.inspect(result.folder, row=0).rows[0].segments
    assert first.text in TEXTS[int(first.origin.removeprefix("<memory>, record ")) - 1]
    assert tokprep.search(result.folder, "0-2999 ").hits[0].record == 3000
    assert tokprep.verify(result.folder).sound
    Path("out/train_000000.npy").unlink()
    verdict = tokprep.verify("out")
    assert not verdict and (verdict.problems[0].file, verdict.problems[0].problem) == ("train_000000.npy", "is missing")


def test_strings_and_a_data_set_give_autotokenizers_ids():
    data = datasets.Dataset.from_dict({"id": range(3000), "text": TEXTS})
    for out, source, texts in [("list", TEXTS, TEXTS), ("chosen", data.select(range(2999, 0, -2)), TEXTS[:0:-2])]:
        assert ids_in(Job(source=source, output_dir=out).run().folder) == flat(auto_ids(GPT2, texts))


@slow
def test_data_in_memory_has_the_keys_of_files_and_is_part_of_the_identity():
    records = [{"body": text, "n": number} for number, text in enumerate(TEXTS)]
    keys = {"text_key": "body", "where": "n < 2000", "keep": ["n"]}
    for out, data in [("records", records), ("data_set", datasets.Dataset.from_list(records))]:
        folder = build(Mix(sources={"a": Ingredient(source=InMemory(data=data, **keys))}), out, shuffle="window")
        assert sorted(texts_in(folder)) == sorted(TEXTS[:2000])
        assert tokprep.search(folder, "0-1999 ").hits[0].kept == {"n": 1999}
    with pytest.raises(TokprepError, match=r"no field named text.*InMemory"):
        Job(source=datasets.Dataset.from_list(records), tokenizer="bytes").run()
    assert Job(source=["a", "b"]).folder == Job(source=("a", "b")).folder != Job(source=["ab"]).folder
    assert manifest_of(Job(source=["a", None, ""], tokenizer="bytes").run().folder)["skipped"]["null"] == 1
    with pytest.raises(TokprepError, match="<memory>, item 2: found 7"):
        Job(source=["a", 7], tokenizer="bytes").run()


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (lambda: {"tokenizer": auto(GPT2)}, "save_pretrained"),
        (lambda: {"tokenizer": None}, "its name"),
        (lambda: {"sink": Megatron}, "sink cannot be a class"),
        (lambda: {"sink": "megatorn"}, "Choose from: .*megatron"),
        (lambda: {"packer": {"name": "pad"}}, "packer cannot be a dict"),
        (lambda: {"resources": 4}, r"Resources\(workers=4\)"),
        (lambda: {"source": None}, "Give a path"),
        (lambda: {"source": Files}, "A class is no source"),
        (lambda: {"source": []}, "is empty"),
        (lambda: {"source": iter(TEXTS)}, "a list of strings"),
        (lambda: {"source": datasets.DatasetDict()}, r"data\['train'\]"),
        (lambda: {"source": Mix(sources=[Files(path="a")])}, "names its sources"),
        (lambda: {"transform": Dedup}, "is no transform"),
        (lambda: {"output_dir": 5}, "named by a path"),
        (lambda: {"cache_dir": True}, "Give a path"),
        (lambda: {"after": [5]}, "names no outputs"),
        (lambda: {"grow": "yes"}, "true or false"),
    ],
)
def test_a_wrong_argument_gets_a_clear_error(arguments, advice):
    with pytest.raises(TokprepError, match=advice):
        Job(**arguments())


def test_a_language_that_does_not_reach_the_source_is_warned_of(caplog):
    Job(source=Sample(lang="fr"), lang="fr")
    assert not caplog.text
    Job(source=Sample(), lang="fr")
    assert "lang=fr only names the output" in caplog.text


@dataclass
class Pinned:
    def listing(self):
        return Listing(inputs=[Input(path="words", size=1)], commit="one")

    def read(self, unit):
        yield Records([b"some words"])


def test_a_source_of_ones_own_with_a_commit_and_no_names():
    Job(source=Pinned(), tokenizer="bytes", output_dir="out").run()
    again = Job.from_overrides(["reproduce=out", f"source._target_={__name__}.Pinned"])
    assert texts_in(again.run().folder) == ["some words"]
    with pytest.raises(TokprepError, match="Give the Input of words a name"):
        Job(source=Pinned(), tokenizer="bytes", per_file=True).run()
