"""`action=inspect` on a folder of outputs."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support import ROOT, build, byte_ids, cli, inspect, job, make_texts, slow, write
from tokprep import TokprepError, sinks
from tokprep.cli.views import overview_text
from tokprep.job import store_of
from tokprep.packers import BestFit
from tokprep.sources import Files, Ingredient, Mix
from tokprep.transforms import Length

TEXTS = make_texts(20)


def listed(field):
    return {output["name"]: output[field] for output in inspect("outputs")["outputs"]}


@slow
def test_outputs_are_listed_by_date_with_just_the_settings_that_differ():
    path = write("a.jsonl", TEXTS)
    plain = build(path, "outputs/plain", shuffle="window")
    other = build(
        path, "outputs/other", shuffle="window", seed=1, sink=sinks.Megatron(), transform=[Length(min_tokens=2)]
    )
    os.utime(plain / "manifest.json", (0, 86400))
    write("outputs/logs/manifest.json", b"{}")
    write("outputs/notes.txt", b"")
    assert list(listed("settings").items()) == [
        ("plain", {"seed": 42, "sink": "npy"}),
        ("other", {"seed": 1, "sink": "megatron", "transform": ["length"], "transform.length.min_tokens": 2}),
    ]
    assert listed("tokens") == dict.fromkeys(["plain", "other"], len(byte_ids(TEXTS)))
    assert listed("size")["other"] == sum(path.stat().st_size for path in other.rglob("*") if path.is_file())

    printed = cli("action=inspect", "output_dir=outputs", env={"TZ": "UTC"}).stdout.splitlines()
    assert printed[2].split()[:5] == ["plain", "finished", "1970-01-02", "00:00", f"{len(byte_ids(TEXTS)):,}"]
    assert printed[5].strip() == "seed=1 sink=megatron transform=[length] transform.length.min_tokens=2"
    with pytest.raises(TokprepError, match="Name one of them"):
        inspect("outputs", row=0)


def test_a_mixs_keys_are_those_of_the_command_line():
    path = write("a.jsonl", TEXTS)
    for name, on_error, weight in [("first", "skip", 1), ("second", "replace", 3)]:
        web = Ingredient(source=Files(path=path, on_error=on_error), weight=weight)
        build(Mix(sources={"web": web}), f"outputs/{name}", seq_len=64, packer=BestFit())
    assert listed("settings")["second"] == {"source.sources.web.on_error": "replace", "source.sources.web.weight": 3}


def test_a_weight_of_zero_is_no_change_of_order_and_paths_are_relative():
    first, second = write("a.jsonl", TEXTS), write("b.jsonl", TEXTS)

    def build_mix(name, weights, path=first):
        sources = {entry: Ingredient(source=Files(path=path), weight=weight) for entry, weight in weights.items()}
        build(Mix(sources=sources), f"outputs/{name}")

    build_mix("both", {"zh": 1, "fr": 1})
    build_mix("french", {"zh": 0, "fr": 1})
    assert listed("settings")["french"] == {"source.sources.zh.weight": 0}
    build_mix("swapped", {"fr": 1, "zh": 1}, second)
    printed = overview_text(inspect("outputs"))
    assert "source.sources=[fr,zh]" in printed and "source.sources.fr.path=[b.jsonl]" in printed


def test_each_state_is_told_and_one_bad_output_hides_no_other():
    finished = build(write("a.jsonl", TEXTS), "outputs/finished", shard_tokens=1000)
    for name in ("unfinished", "running", "lost", "garbled\x1b[2J"):
        shutil.copytree(finished, f"outputs/{name}")
    for name in ("unfinished/manifest.json", "running/manifest.json", "lost/train_000001.npy"):
        Path("outputs", name).unlink()
    Path("outputs/garbled\x1b[2J/manifest.json").write_text("{")
    with store_of(job("a.jsonl", "outputs/running")).lease("part-0"):
        overview = inspect("outputs")
    outputs = {output["name"].partition("\x1b")[0]: output for output in overview["outputs"]}
    assert {name: output["state"] for name, output in outputs.items()} == {
        "finished": "finished",
        "unfinished": "unfinished",
        "running": "running",
        "lost": "damaged",
        "garbled": "damaged",
    }
    assert outputs["unfinished"]["tokens"] == len(byte_ids(TEXTS))
    assert "train_000001.npy" in outputs["lost"]["problem"]
    assert "\x1b" not in overview_text(overview)


def test_outputs_of_other_releases_do_not_differ_by_the_keys_that_those_lacked():
    Path("outputs").mkdir()
    for version in (1, 2):
        Path(f"outputs/{version}").symlink_to(ROOT / f"tests/fixtures/format_{version}")
    configs = [json.loads(path.read_bytes())["config"] for path in Path("outputs").glob("*/manifest.json")]
    assert configs[0].keys() != configs[1].keys()
    assert overview_text(inspect("outputs")).endswith("They have the same settings.")
