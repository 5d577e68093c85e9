"""A data set's folder gives one split."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import build, cli, contents, ids_in, job, manifest_of, slow, texts_in, write
from tokprep import TokprepError
from tokprep.sources import Files, Tokens

LAYOUTS = [
    ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl", "data/test-00000-of-00001.jsonl"],
    ["train.jsonl", "dev.jsonl", "test.jsonl", "extra.jsonl"],
    ["en_training_1.jsonl", "en_training_2.jsonl", "en-valid.jsonl", "en.eval.jsonl"],
    ["train/a.jsonl", "train/test.jsonl", "validation/a.jsonl", "testing/deep/a.jsonl"],
    ["data/train_sft-00000-of-00001.jsonl", "data/test_sft-00000-of-00001.jsonl"],
]


def folder_of(names):
    for name in names:
        write(f"d/{name}", [name])
    return Path("d").absolute()


@pytest.mark.thinned
@pytest.mark.parametrize("names", LAYOUTS, ids=lambda names: names[0])
def test_each_split_has_the_files_that_datasets_gives_it(names):
    from datasets.data_files import DataFilesDict, get_data_patterns

    folder = folder_of(names)
    splits = DataFilesDict.from_patterns(get_data_patterns(str(folder)), base_path=str(folder))
    assert len(splits) > 1
    for split, paths in splits.items():
        out = build(Files(path=folder, split=str(split)), str(split))
        assert sorted(texts_in(out)) == sorted(str(Path(path).relative_to(folder)) for path in paths)
        (source,) = manifest_of(out)["sources"]
        assert len(source["other_splits"]) == len(names) - len(paths) and not manifest_of(out)["warnings"]


@pytest.mark.parametrize("path", ["d/*.jsonl", ["d/train.jsonl", "d/test.jsonl"]])
def test_files_that_are_named_are_all_read_with_a_warning(path):
    folder_of(["train.jsonl", "test.jsonl"])
    assert sorted(texts_in(build(path))) == ["test.jsonl", "train.jsonl"]
    assert "several splits" in manifest_of("out")["warnings"][0]
    with pytest.raises(TokprepError, match=r"source\.split=test cannot apply"):
        build(Files(path=path, split="test"), "other")


def test_null_takes_all_and_an_absent_split_is_refused():
    folder = folder_of(["dev.jsonl", "test.jsonl"])
    with pytest.raises(TokprepError, match=r"no split named train.*test, validation; or null"):
        build(folder)
    assert texts_in(build(Files(path=folder, split=None))) == ["dev.jsonl", "test.jsonl"]
    assert not manifest_of("out")["warnings"]


def test_titles_that_happen_to_hold_such_words_make_no_data_set():
    names = ["latest.jsonl", "night train.jsonl", "restraint.jsonl", "the test.jsonl", "winter.jsonl"]
    assert texts_in(build(folder_of(names))) == names
    assert "the test.jsonl may be held-out data" in manifest_of("out")["warnings"][0]


def test_token_files_have_splits_too():
    for name, ids in {"train": [1, 256], "val": [2, 256]}.items():
        write(f"d/{name}.bin", np.array(ids, "<u2").tobytes())
    assert ids_in(build(Tokens(path="d", dtype="uint16"))) == [1, 256]
    assert ids_in(build(Tokens(path="d", dtype="uint16", split="val"), "val")) == [2, 256]


@slow
def test_a_folder_of_format_1_keeps_the_files_that_it_was_begun_with(caplog):
    """Then, all files of a folder were read, as they are here with split=None."""
    folder = folder_of(["train.jsonl", "test.jsonl"])
    build(Files(path=folder, split=None), shard_tokens=8)
    plan = json.loads((path := Path("out/.tokprep/plan.json")).read_bytes())
    del plan["identity"]["source.split"]
    plan["format_version"], plan["config"]["source"]["split"] = 1, "train"
    path.write_text(json.dumps(plan))
    shards = {name: content for name, content in contents("out").items() if name.startswith("train_")}
    for name in ("train_000000.npy", "manifest.json", "config.yaml"):
        Path("out", name).unlink()
    job(folder, shard_tokens=8).run()
    assert shards.items() <= contents("out").items()
    assert "holds other splits too" in caplog.text
    shutil.move("out", "old")
    assert "the ids match" in cli("reproduce=old", "output_dir=out").stdout


def test_an_output_keeps_the_choice_of_files_that_a_glob_gave_it():
    """An earlier release skipped readme.py, and listed it in the plan."""
    write("d/main.py", b"main")
    source = Files(path="d/*.py", format="text")
    build(source)
    plan_path = Path("out/.tokprep/plan.json")
    plan = json.loads(plan_path.read_bytes())
    plan["sources"][0]["passed_over"] = [str(write("d/readme.py", b"readme"))]
    plan_path.write_text(json.dumps(plan))
    for name in ("train_000000.npy", "manifest.json"):
        Path("out", name).unlink()
    assert texts_in(build(source)) == ["main"]
    assert texts_in(build(source, "new")) == ["main", "readme"]
