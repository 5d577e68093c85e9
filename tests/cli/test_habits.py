"""What users of Hydra expect to work."""

from pathlib import Path

import pytest
import yaml

from tests.support import cli, contents, make_texts, slow, texts_in, write
from tokprep import Job
from tokprep.sources import Files, Tokens


@slow
def test_keys_of_ones_own_and_the_jobs_number_go_into_a_path():
    write("a.jsonl", make_texts(900))
    arguments = ["source.path=a.jsonl", "tokenizer=bytes", "+note=hello", "output_dir=out/${note}-${hydra:job.num}"]
    done = cli(*arguments, "+max_token=5", "max_docs=2,800", "parts=2", "resources=parallel")
    assert "Did you mean max_tokens?" in done.stderr
    assert {path.name: len(texts_in(path)) for path in Path("out").iterdir()} == {"hello-0": 2, "hello-1": 800}
    assert "Already finished" in cli(*arguments, "max_docs=2", "parts=2").stdout


def test_a_path_goes_with_any_experiment():
    assert isinstance(Job.from_overrides(["experiment=dclm_shards", "source.path=data"]).source, Files)
    assert isinstance(Job.from_overrides(["experiment=olmo_texts", "source.path=data"]).source, Tokens)


def test_the_resolved_config_names_the_folder():
    shown = yaml.safe_load(cli("lang=fr", "--cfg", "job", "--resolve").stdout)
    assert shown["output_dir"] == str(Job.from_overrides(["lang=fr"]).folder)


@slow
def test_a_config_that_cannot_run_gets_a_hint_that_works():
    write("mine/small.yaml", b"max_docs: 2\noutput_dir: out\n")
    for flag in ("--config-path", "--config-dir"):
        hint = cli(flag, "mine", "--config-name", "small", "tokenizer=bytes", ok=False).stderr
        assert "`defaults: [config, _self_]`" in hint and "--config-dir FOLDER --config-name" in hint
    write("mine/small.yaml", b"defaults: [config, _self_]\nmax_docs: 2\noutput_dir: out\n")
    cli("--config-dir", "mine", "--config-name", "small", "tokenizer=bytes")
    assert len(texts_in("out")) == 2
    assert "run with reproduce=out." in cli("--config-path", "out", ok=False).stderr
    assert contents(Job.from_overrides(["reproduce=out", "output_dir=again"]).run().folder) == contents("out")


@slow
@pytest.mark.parametrize(("limits", "outputs"), [("1", {"1": 1}), ("1,2", {"1": 1, "2": 2})])
def test_an_experiment_of_ones_own_can_ask_for_a_sweep(limits, outputs):
    write("mine/experiment/swept.yaml", b"# @package _global_\nhydra:\n  mode: MULTIRUN\n")
    own_experiment = (f"hydra.searchpath=[{Path('mine').absolute()}]", "experiment=swept")
    cli(*own_experiment, "tokenizer=bytes", f"max_docs={limits}", "output_dir=out/${max_docs}")
    assert {folder.name: len(texts_in(folder)) for folder in Path("out").iterdir()} == outputs
    assert Path("outputs/logs").exists()  # Only a sweep has logs.


def test_a_single_job_follows_hydras_own_keys():
    cli("tokenizer=bytes", "output_dir=out", "hydra.run.dir=run", "hydra.job.chdir=true", "hydra.output_subdir=saved")
    assert Path("run/out/manifest.json").exists()
    assert "tokenizer=bytes" in Path("run/saved/overrides.yaml").read_text()
