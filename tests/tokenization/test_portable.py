"""An output's tokenizer loads as the original did. `.ci/old-transformers` runs this against transformers 4.57 too."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import tokenizers
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer, GemmaTokenizer, PreTrainedTokenizerFast, T5Tokenizer

from tests.chat.talk import PLAIN, SMOL
from tests.support import ROOT, auto, build, contents, flat, ids_in, job, slow, verify, write
from tests.tokenization import loaded, made
from tokprep import sinks
from tokprep.packers import BestFit
from tokprep.sources import Tokens
from tokprep.tokenization import Tokenizer

T5 = "google-t5/t5-small"
# A Unigram model has several equally good splits for each of these, so the last bit of a score decides.
TIES = [f"x {mark * length} y" for mark in "-.=_*" for length in range(2, 40)]
TEXTS = [*made.SAMPLE[::4], " A space first, <tool> and two  spaces.\n", *TIES]
OTHER_PYTHON = os.environ.get("TOKPREP_OTHER_TRANSFORMERS")
"""The interpreter of an environment with another version of transformers."""


def assert_loads_like(original, folder):
    expected = loaded.describe(original, TEXTS)
    saved = str(folder / "tokenizer")
    assert flat([*ids, original.eos_token_id] for ids in expected["ids"]) == ids_in(folder)
    assert loaded.describe(AutoTokenizer.from_pretrained(saved), TEXTS) == expected
    if OTHER_PYTHON:
        request = json.dumps([[saved], TEXTS])
        reply = subprocess.check_output([OTHER_PYTHON, "-I", loaded.__file__], input=request, text=True)
        assert json.loads(reply) == [expected]
    assert verify(folder, 1)["sound"]


def built(name, **settings):
    return build(write("a.jsonl", TEXTS), tokenizer=Tokenizer(name=name, **settings))


@pytest.mark.thinned
@pytest.mark.parametrize("fixture", ["llama_like", "wide"])
def test_a_tokenizer_with_and_without_a_class_of_its_own(fixture, request):
    name = request.getfixturevalue(fixture)
    assert_loads_like(auto(name), built(name))


@slow
@pytest.mark.parametrize("name", [SMOL, T5])
def test_real_tokenizers_with_further_special_tokens(name):
    assert_loads_like(auto(name), built(name))


def scores_in(definition):
    return [score for _, score in json.loads(definition)["model"]["vocab"]]


@slow
def test_every_parser_reads_a_unigram_models_exact_scores(caplog):
    folder = built(T5)
    saved = (folder / "tokenizer/tokenizer.json").read_text()
    expected = scores_in(auto(T5).backend_tokenizer.to_str())
    assert scores_in(saved) == expected
    assert scores_in(tokenizers.Tokenizer.from_str(saved).to_str()) == expected
    assert "transformers 4" not in caplog.text
    converted = build(Tokens(path=folder), "converted", tokenizer=Tokenizer())
    assert contents(converted / "tokenizer") == contents(folder / "tokenizer")


@slow
def test_a_score_that_the_older_version_cannot_read_gives_a_warning(caplog):
    special = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0)]
    vocabulary = [*special, ("▁", -2.0122928619384766), ("-", -14.416056632995605)]  # These are from T5 and XLM-R.
    T5Tokenizer(vocabulary, extra_ids=0).save_pretrained("unigram")
    saved = (built("./unigram") / "tokenizer/tokenizer.json").read_text()
    assert "transformers 4 cannot read the exact scores of 1 of this tokenizer's 5 tokens" in caplog.text
    assert scores_in(saved) == [score for _, score in vocabulary]


@slow
def test_a_class_that_would_add_a_bos_and_a_token_with_a_name_of_its_own():
    model = json.loads(made.llama_like().backend_tokenizer.to_str())["model"]
    merges = list(map(tuple, model["merges"]))
    GemmaTokenizer(model["vocab"], merges, extra_special_tokens={"image_token": "<image>"}).save_pretrained("gemma")
    original = AutoTokenizer.from_pretrained("gemma")
    assert original.image_token == "<image>"
    assert_loads_like(original, built("./gemma"))


@slow
def test_a_prefix_space_and_all_that_a_job_adds():
    backend = made.byte_level(ByteLevel(add_prefix_space=True))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained("spaced")
    Path("template.jinja").write_text(PLAIN)
    original = AutoTokenizer.from_pretrained("spaced", chat_template=PLAIN)
    original.add_special_tokens({"extra_special_tokens": ["<tool>", "<end>"]})
    original.eos_token = "<end>"
    folder = built("./spaced", extra_tokens=["<tool>", "<end>"], eos_token="<end>", chat_template="template.jinja")
    assert_loads_like(original, folder)


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_output_keeps_its_tokenizers_bytes_and_a_conversion_gets_the_new_form(version):
    folder = Path(shutil.copytree(ROOT / f"tests/fixtures/format_{version}", "out")).absolute()
    config = (folder / "tokenizer/tokenizer_config.json").read_bytes()
    assert b"TokenizersBackend" in config
    converted = build(Tokens(path=folder), "converted")
    assert b"PreTrainedTokenizerFast" in (converted / "tokenizer/tokenizer_config.json").read_bytes()
    assert contents(build(Tokens(path=converted), "again") / "tokenizer") == contents(converted / "tokenizer")

    shutil.rmtree(folder / "tokenizer")
    job("/corpus/a.jsonl", sink=sinks.Npy(shard_tokens=16), seq_len=8, packer=BestFit()).run()
    assert (folder / "tokenizer/tokenizer_config.json").read_bytes() == config
    assert verify(folder, 1)["sound"]
