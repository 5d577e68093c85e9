"""What a person types, and what they see."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manual import example
from tests.support import (
    GPT2,
    ROOT,
    auto,
    auto_ids,
    build,
    cli,
    contents,
    flat,
    ids_in,
    make_texts,
    manifest_of,
    slow,
    texts_in,
    write,
)  # fmt: skip
from tests.tokenization.made import SAMPLE
from tokprep import Job, TokprepError
from tokprep.tokenization import Tokenizer


def typed(*arguments):
    """The job that a command line stands for."""
    return Job.from_overrides(arguments)


def test_the_bare_command_encodes_the_sample_without_heavy_imports():
    Tokenizer().resolve()
    done = cli(env={"PYTHONPROFILEIMPORTTIME": "1"})
    (folder,) = Path("outputs").iterdir()
    assert ids_in(folder) == flat(auto_ids(GPT2, SAMPLE))
    for part in (f"documents   {len(SAMPLE)}", f"{len(ids_in(folder)):,}", GPT2, "bytes per token", str(folder)):
        assert part in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "gigatoken" in imported and not imported & {"torch", "transformers", "datasets", "pyarrow"}
    assert "Already finished" in cli().stdout


def test_the_config_files_and_the_constructors_have_the_same_defaults():
    assert typed() == Job()


@pytest.mark.thinned
@pytest.mark.parametrize("path", sorted(ROOT.glob("conf/*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}")
def test_every_option_makes_a_job(path):
    needs = {
        **dict.fromkeys(("files", "tokens", "k2_chunks", "olmo_texts"), "source.path=data"),
        **dict.fromkeys(("oscar", "fineweb2", "oscar_tensors"), "lang=fr"),
        "hub": "source.name=a/b",
        "mix": "source.sources={a:{path:a}}",
        "decontaminate": f"transform.decontaminate.path={ROOT / 'README.md'}",
        "domains": "transform.domains.path=[]",
        "classifier": f"transform.classifier.model={ROOT / 'README.md'}",
        "language": f"transform.language.model={ROOT / 'README.md'} lang=fr",
        "fineweb_recipe": f"transform.language.model={ROOT / 'README.md'} source.path=data",
        "documents": "seed=1",
    }
    job = typed(f"{path.parent.name}={path.stem}", *re.split(r" (?=[\w.]+=)", needs.get(path.stem, "seq_len=8")))
    assert job.folder.parent == Path("outputs").absolute()


@pytest.mark.thinned
@pytest.mark.parametrize("experiment", ["dclm_shards", "k2_chunks", "olmo_texts", "oscar_tensors"])
@pytest.mark.parametrize("source", ["files", "tokens"])
def test_any_group_can_be_swapped_under_an_experiment(experiment, source):
    job = typed(f"experiment={experiment}", f"source={source}", "source.path=d", "tokenizer=bytes", "sink=parquet")
    assert (type(job.source).__name__.lower(), job.sink.format) == (source, "parquet")
    assert job.tokenizer == Tokenizer(name="bytes", special_text="token", add_eos=experiment != "oscar_tensors")


@pytest.mark.parametrize(
    ("argument", "read", "expected"),
    [
        ("lang=no", "lang", "no"),
        ("lang=nan", "lang", "nan"),
        ("source.revision=1234e56", "source.revision", "1234e56"),
        ("source.config=2024_10", "source.config", "2024_10"),
        ("source.where=score>=3 and lang in ['a', b]", "source.where", "score>=3 and lang in ['a', b]"),
        ("source.join=\\n\\n", "source.join", "\n\n"),
        ("source.join=, ", "source.join", ", "),
        ("source.join=null", "source.join", None),
        ("tokenizer.eos_token=[SEP]", "tokenizer.eos_token", "[SEP]"),
        ("tokenizer.extra_tokens=[<|a|>,'<b,c>',[X]]", "tokenizer.extra_tokens", ("<|a|>", "<b,c>", "[X]")),
        ("max_tokens=1.5M", "max_tokens", 1_500_000),
        ("max_tokens=1e9", "max_tokens", 10**9),
        ("shuffle=true", "shuffle", "window"),
        ("val_fraction=1e-3", "val_fraction", 0.001),
    ],
)
def test_values_mean_what_was_typed(argument, read, expected):
    value = typed("source=hub", "source.name=a/b", argument)
    for name in read.split("."):
        value = getattr(value, name)
    assert value == expected


def test_the_example_mix_and_keys_that_a_mix_passes_on():
    job = typed("source=web_code_french", "source.on_error=skip", "source.sources.code.weight=25", "lang=de")
    found = [(one.source.name.split("/")[1], one.source.lang, one.weight) for one in job.source.sources.values()]
    assert found == [("fineweb-edu", None, 70), ("starcoderdata", "de", 25), ("fineweb-2", "fr", 10)]
    assert {one.source.on_error for one in job.source.sources.values()} == {"skip"}


def test_a_source_of_a_mix_may_be_named_by_a_number():
    write("a.jsonl", ["a"])
    job = typed("source=mix", "source.sources={2023:{path:a.jsonl}}", "tokenizer=bytes")
    job.run()
    assert manifest_of(job.run().folder)["sources"][0]["name"] == "2023"


def test_paths_work_as_typed(tmp_path):
    write("l'été, (1)/lang=fr/a b.jsonl", ["déjà"])
    arguments = ("source.path=~/l'été, (1)/lang=${lang}/*.jsonl", "lang=fr", "output_dir=~/résultat = 1")
    cli("source=files", "tokenizer=bytes", *arguments, env={"HOME": str(tmp_path)})
    assert texts_in("résultat = 1") == ["déjà"]


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["max_token=5"], "Did you mean max_tokens"),
        (["sink=numpy"], "Choose from: datatrove"),
        (["lang=fr,zh"], "Add -m"),
        (["source=files"], "source.path is not set"),
        (["label=${source.path}"], "in label refers to a key that has no value. Add source.path=..."),
        (["source=oscar", "source.path=x"], "source=files"),
        (["source.path=absent.jsonl", "tokenizer=bytes"], "Nothing matches source.path"),
        (["data.jsonl"], "KEY=VALUE"),
    ],
)
def test_a_mistake_is_a_line_with_what_to_type(arguments, message):
    Tokenizer(name="bytes").resolve()
    done = cli(*arguments, ok=False)
    assert message in done.stderr and len(done.stderr.splitlines()) <= 2 and not done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["max_tokens=lots"], "1.5M"),
        (["seq_len=0"], "1 or more"),
        (["label=${source.path}"], "{source.path} in label refers to a key that has no value. Add source.path="),
        (["label=${mine}", "+mine=???"], "{mine} in label refers to a key that has no value. Add mine="),
        (["label=${seq_lne}"], "{seq_lne} in label refers to a key that does not exist. Did you mean seq_len"),
        (["label=${oc.env:NOT_SET}"], "in label cannot be resolved .Environment variable 'NOT_SET' not found"),
        (["source=oscar"], "lang=fr"),
        (["source=fineweb", "lang=fr"], "fineweb2"),
        (["packer=best_fit"], "seq_len=2048"),
        (["tokenizer.add_eos=no"], "true or false"),
        (["shuffle=global", "parts=2"], "two commands"),
        (["source=mix", "source.sources={a:{path:a,wieght:2}}"], "source.sources.a: .*wieght"),
        (["source=mix", "source.sources={a:{preset:nope}}"], "no preset nope"),
        (["source=mix", "source.sources={a:{weight:2}}"], "Add source.sources.a.path="),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(arguments, message):
    with pytest.raises(TokprepError, match=message):
        typed(*arguments)


def test_an_override_may_refer_to_another_key_by_a_relative_path():
    cli("tokenizer=bytes", "lang=fr", "source.lang=${..lang}", "output_dir=out")
    assert [Path(file["path"]).name for file in manifest_of("out")["inputs"]] == ["fr.jsonl"]


@slow
def test_reproduce_uses_the_saved_tokenizer_and_this_machines_paths(llama_like):
    shutil.copytree(llama_like, "theirs/tokenizer")
    write("theirs/data/a.jsonl", make_texts(50))
    build("theirs/data", "sent", tokenizer=Tokenizer(name="theirs/tokenizer"), shuffle="window", seq_len=8)
    Path("theirs/data").rename("mine")
    shutil.rmtree("theirs")
    shutil.rmtree("sent/.tokprep")
    assert "the ids match" in cli("reproduce=sent", "source.path=mine", "output_dir=again").stdout
    assert contents("again")["train_000000.npy"] == contents("sent")["train_000000.npy"]
    write("mine/a.jsonl", make_texts(51))
    assert "do not match" in cli("reproduce=sent", "source.path=mine", ok=False).stderr


def test_a_saved_config_runs_no_code_and_looks_nothing_up():
    folder = build(write("a.jsonl", ["a"]))
    manifest = manifest_of(folder)
    manifest["config"] |= {"label": "${oc.env:HOME}"}
    manifest["config"]["tokenizer"]["trust_remote_code"] = True
    write("out/manifest.json", json.dumps(manifest).encode())
    job = typed("reproduce=out")
    assert (job.label, job.tokenizer.trust_remote_code) == ("${oc.env:HOME}", False)
    manifest["config"]["packer"] = {"_target_": "os.mkdir", "path": "ran"}
    write("out/manifest.json", json.dumps(manifest).encode())
    for arguments in ([], ["seed=1"]):
        with pytest.raises(TokprepError, match="not tokprep's"):
            typed("reproduce=out", *arguments)
    assert not Path("ran").exists()


@slow
def test_the_stages_of_the_docs_plug_in_by_target():
    write("my_source.py", example("extending.md", "python", "Sources").encode())
    write("my_sink.py", example("extending.md", "python", "Sinks").encode())
    line = example("extending.md", "sh", "Sinks")
    line = line.replace("tokprep", f"{sys.executable} {ROOT / 'run.py'}")
    subprocess.run(line, shell=True, check=True)
    assert Path("outputs/counting/train_000000.txt").read_text() == "49 256\n50 256\n51 256\n"
    assert "is intact" in cli("action=verify", "output_dir=outputs/counting").stdout


@slow
def test_the_summary_says_how_many_embeddings_extra_tokens_need():
    printed = cli("tokenizer=bytes", "tokenizer.extra_tokens=[<a>,<b>]", "output_dir=out").stdout
    assert f"your model needs {len(auto('out/tokenizer'))}, with the extra tokens" in printed
