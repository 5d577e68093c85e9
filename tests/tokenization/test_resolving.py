"""A saved tokenizer is held to the live one, and the resolver ends cleanly."""

import json
import re
import resource
import subprocess
import sys
from pathlib import Path

import msgspec
import psutil
import pytest
import tokenizers
from transformers import AutoTokenizer

from tests.support import ROOT, auto_ids, build, cli, command, flat, ids_in, manifest_of, slow, wait_for, write
from tokprep import TokprepError, verify
from tokprep.tokenization import Tokenizer
from tokprep.tokenization.encoder import Encoder
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.tokenizer import seconds_preparing

T5 = "google-t5/t5-small"
TIES = ["a ------- b", *(f"x {mark * length} y" for mark in "-.=_*" for length in range(18, 40))]


def encoded(resolved, texts):
    return Encoder(resolved).encode([text.encode() for text in texts]).tolist()


@pytest.mark.parametrize("extra_tokens", [[], ["<new>"]])
@pytest.mark.thinned
def test_unigram_breaks_ties_as_auto_tokenizer_does(extra_tokens):
    folder = build(write("a.jsonl", TIES), tokenizer=Tokenizer(name=T5, extra_tokens=extra_tokens))
    assert ids_in(folder) == flat(auto_ids(T5, TIES))
    assert manifest_of(folder)["engine"] == "word cache"
    assert verify(folder, workers=1).sound


def test_uncorrected_it_gives_the_ids_and_files_of_format_1():
    resolved = Tokenizer(name=T5).resolve()
    assert (resolved.correction, Tokenizer(name="bytes").resolve().correction) == ("scores", None)
    assert resolved.facts.hash == "cafef955aeea3b899406b28d29c0ce84"  # as the first release has it
    for name, content in resolved.uncorrected().contents():
        write(f"copy/{name}", content)
    assert "correction" not in json.loads(Path("copy/tokprep.json").read_bytes())
    plain = tokenizers.Tokenizer.from_file("copy/tokenizer.json")
    expected = [plain.encode(text, add_special_tokens=False).ids for text in TIES]
    assert encoded(Resolved.open(Path("copy")), TIES) == expected != encoded(resolved, TIES)


def test_the_route_through_transformers_breaks_ties_rightly_too():
    resolved = Tokenizer(name=T5).resolve()
    rerouted = Resolved(resolved.folder, msgspec.structs.replace(resolved.facts, correction="transformers"))
    assert encoded(rerouted, TIES) == auto_ids(T5, TIES, eos=False)


def own_class(body):
    """The bytes tokenizer in a class with more code."""
    write("own/tokenizer.json", (ROOT / "tokprep/data/bytes/tokenizer.json").read_bytes())
    config = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]}}
    write("own/tokenizer_config.json", json.dumps(config | {"eos_token": "<|endoftext|>"}).encode())
    write(
        "own/own.py",
        f"from transformers import TokenizersBackend\nclass OwnTokenizer(TokenizersBackend):\n{body}".encode(),
    )
    return Tokenizer(name="./own", trust_remote_code=True)


DROPS_DASHES = """
    def _convert_encoding(self, *args, **kwargs):
        found, encodings = super()._convert_encoding(*args, **kwargs)
        if {when}:
            found["input_ids"] = [ids[:1] if ids.count(45) > 5 else ids for ids in found["input_ids"]]
        return found, encodings
"""


@slow
def test_a_mismatch_with_the_live_tokenizer_falls_back_to_transformers():
    folder = build(write("a.jsonl", TIES), tokenizer=own_class(DROPS_DASHES.format(when=True)))
    assert ids_in(folder) == flat(auto_ids(AutoTokenizer.from_pretrained("own", trust_remote_code=True), TIES))
    assert ids_in(folder)[:2] == [ord("a"), 256]
    assert manifest_of(folder)["engine"] == "transformers"
    assert verify(folder, workers=1, trust_remote_code=True).sound


@slow
def test_a_tokenizer_that_saving_changes_is_refused():
    with pytest.raises(TokprepError, match=r"other ids for .*--.* once it is saved"):
        own_class(DROPS_DASHES.format(when="self.name_or_path.endswith('own')")).resolve()


@slow
def test_the_steps_of_preparing_are_told_and_timed_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TOKPREP_CACHE", str(tmp_path / "cache"))
    caplog.set_level("INFO", "tokprep")
    before = seconds_preparing()
    Tokenizer(name="bytes").resolve()
    once = seconds_preparing()
    Tokenizer(name="bytes").resolve()
    assert [line.split()[0] for line in caplog.messages] == ["Preparing", "loading", "comparing", "prepared"]
    assert before < once == seconds_preparing()


@slow
def test_a_full_tokenizer_cache_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKPREP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python would leave its cached bytecode cut off at the limit
    done = subprocess.run(
        command("tokenizer=bytes"),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)),
    )
    assert f"no room in the tokenizer cache, {tmp_path / 'cache'}" in done.stderr and "TOKPREP_CACHE=" in done.stderr


@slow
def test_a_home_that_cannot_be_written_gets_advice_that_works(tmp_path):
    home = write("home", b"Nobody can make a folder in a file, not even root.")
    variables = {"HOME": str(home), "TOKPREP_CACHE": "", "XDG_CACHE_HOME": ""}
    message = cli("tokenizer=bytes", "output_dir=out", ok=False, env=variables).stderr
    assert f"Cannot write to the tokenizer cache, {home}/.cache/tokprep" in message and "output_dir" not in message
    variable = re.search(r"`export (\w+)=FOLDER`", message)[1]
    cli("tokenizer=bytes", "output_dir=out", env=variables | {variable: str(tmp_path / "elsewhere")})
    assert ids_in("out")


@slow
@pytest.mark.parametrize("variable", ["HF_HOME", "HF_HUB_CACHE"])
def test_a_hub_cache_that_cannot_be_written_gets_advice_that_works(tmp_path, monkeypatch, variable):
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)  # It would take the place of the folder in HF_HOME.
    blocker = write("blocker", b"Nobody can make a folder in a file, not even root.")
    variables = {"TOKPREP_CACHE": str(tmp_path / "cache"), variable: str(blocker / "hub")}
    message = cli("output_dir=out", ok=False, env=variables).stderr
    assert f"Cannot write to the Hub's cache, {blocker}/hub" in message and f"`export {variable}=FOLDER`" in message
    cli("output_dir=out", env=variables | {variable: str(tmp_path / "elsewhere")})
    assert ids_in("out")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a process with its parent")
@slow
def test_the_resolver_dies_with_the_job(tmp_path):
    own_class(f"    open({str(tmp_path / 'stuck')!r}, 'w').close()\n    __import__('time').sleep(600)\n")
    with subprocess.Popen(command("tokenizer.name=./own", "tokenizer.trust_remote_code=true")) as process:
        try:
            wait_for((tmp_path / "stuck").exists)
            (resolver,) = psutil.Process(process.pid).children()
        finally:
            process.kill()

    def is_gone():
        try:
            return resolver.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(is_gone)
