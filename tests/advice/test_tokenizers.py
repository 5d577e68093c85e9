"""Advice about tokenizers. Each case prepares one or two, which takes seconds."""

import os
import re
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from tests.advice.inputs import CHAT
from tests.advice.terminal import Case, advised, follows, for_each
from tests.chat.talk import SMOL, records, reply, user
from tests.support import auto_ids, byte_ids, flat, ids_in, slow, write
from tests.tokenization.test_native import model_file, ranks_file
from tests.tokenization.test_resolving import DROPS_DASHES, T5, own_class
from tokprep.tokenization.fast import BpeEngine

FIM_MIX = (
    "-source.path source=mix 'source.sources={a:{path:a.jsonl},b:{path:chat.jsonl,chat:true}}' transform=[fim] "
    "tokenizer.chat_template=plain.jinja 'tokenizer.extra_tokens=[<fim_prefix>,<fim_suffix>,<fim_middle>]'"
)
CASES = [
    Case("transform=[fim]", "lacks the sentinels of fim", "tokenizer.extra_tokens"),
    Case("tokenizer.add_bos=true tokenizer.name=no_bos", "Set tokenizer.add_bos=false", "tokenizer.add_bos"),
    Case("tokenizer.name=no_eos", "Name one with", "tokenizer.add_eos"),
    Case("tokenizer.eos_token=END", "Choose one that is, or add it", "tokenizer.extra_tokens"),
    Case("tokenizer.name=no_bos tokenizer.pattern=gpt2", "set tokenizer.pattern=null", "tokenizer.pattern"),
    Case("tokenizer.name=wide sink.dtype=uint16", "Set sink.dtype=", "sink.dtype"),
    Case(f"{CHAT} tokenizer.chat_template=marked.jinja", "If they are meant as tokens", "tokenizer.extra_tokens"),
    Case(FIM_MIX, "Set 'transform.", "transform.fim.sources"),
    Case(
        f"{CHAT} tokenizer.chat_template=numbered.jinja",
        "The replies cannot be told from the rest",
        "source.train_on | tokenizer.chat_template=tagged.jinja",
    ),
    Case(
        f"{CHAT} tokenizer.name=in_python",
        "This Python tokenizer does not tell",
        "source.train_on | tokenizer.name=no_bos/tokenizer.json",
    ),
    Case(
        "tokenizer.name=in_python 'tokenizer.extra_tokens=[<new>]'",
        "This Python tokenizer cannot match",
        "tokenizer.special_text",
    ),
]


def save_byte_level(folder, **named_tokens):
    vocabulary = {char: number for number, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>"])
    PreTrainedTokenizerFast(tokenizer_object=backend, **named_tokens).save_pretrained(folder)


@pytest.fixture
def tokenizer_folders(wide):
    save_byte_level("no_bos", eos_token="<|endoftext|>")
    save_byte_level("no_eos")
    ByT5Tokenizer().save_pretrained("in_python")
    Path("wide").symlink_to(wide)


@for_each(CASES)
@slow
def test_the_advice_works_as_typed(case, terminal, tokenizer_folders):
    terminal.follow(case)


@follows("runs its own Python code")
def test_a_tokenizer_with_code_is_trusted(says, terminal):
    own_class("    pass\n")
    terminal.follow(Case("tokenizer.name=own", says, "tokenizer.trust_remote_code"))


@follows("If it comes with Python code that you trust")
def test_an_outputs_tokenizer_with_code_is_trusted(says, terminal, shell):
    own_class("    def encode(self, *arguments, **keywords):\n        return super().encode(*arguments, **keywords)\n")
    terminal.succeed("tokenizer.name=own tokenizer.trust_remote_code=true")
    message = shell.provoke("action=inspect", says)
    shell.succeed(f"action=inspect {advised(message, 'tokenizer.trust_remote_code')}")


@follows("To read its file with the library")
def test_a_folder_that_only_sentencepiece_can_read(says, terminal):
    write("pieces/pieces.model", Path(model_file()).read_bytes())
    terminal.follow(Case("tokenizer.name=pieces", says, "tokenizer.name"))


@follows("Set tokenizer.name to the model's Hub id")
def test_sentencepiece_cannot_place_the_tokens_of_a_conversation(says, terminal, tokenizer_folders):
    """SentencePiece and its converted copy normalize a letter with two accents differently."""
    write("odd.jsonl", records([[user("e\u0301\u0301"), reply("the river")]]))
    command = f"{CHAT} source.path=odd.jsonl tokenizer.name={model_file(model_type='unigram')}"
    terminal.follow(Case(command, says, "source.train_on | tokenizer.name=no_bos/tokenizer.json"))


@follows("has only a tiktoken file")
def test_a_folder_of_ranks_gets_its_own_pattern(says, terminal):
    ranks_file("ranks/tokenizer.model")
    write("ranks/tokenizer_config.json", [{"tokenizer_class": "PreTrainedTokenizerFast"}])
    terminal.follow(
        Case("tokenizer.name=ranks tokenizer.add_eos=false", says, "tokenizer.name tokenizer.pattern=qwen2")
    )


@follows("Cannot use tokenizer.pattern=")
def test_a_broken_pattern_is_replaced_by_a_named_one(says, terminal):
    command = f"tokenizer.name={ranks_file()} tokenizer.add_eos=false"
    message = terminal.provoke(f"{command} tokenizer.pattern=*", says)
    first_name = re.search(r"or to (\w+)", message)[1]
    terminal.succeed(f"{command} tokenizer.pattern={first_name}")


@follows("Set tokenizer.pattern to the regular expression")
def test_a_tiktoken_file_gets_a_pattern(says, terminal):
    terminal.follow(Case(f"tokenizer.name={ranks_file()} tokenizer.add_eos=false", says, "tokenizer.pattern=llama3"))


@follows("Turn off any sampling in it")
def test_a_tokenizer_that_saving_changes_is_read_from_its_file(says, terminal):
    own_class(DROPS_DASHES.format(when="self.name_or_path.endswith('own')"))
    command = "tokenizer.name=own tokenizer.trust_remote_code=true"
    terminal.follow(Case(command, says, "tokenizer.name=own/tokenizer.json"))


@follows("If your code loads that file by itself")
def test_the_published_file_is_followed(says, terminal):
    published = hf_hub_download(SMOL, "tokenizer.json")
    terminal.follow(Case(f"tokenizer.name={SMOL}", says, f"tokenizer.name={published}"))


@follows("and the reference engine disagree")
def test_the_reference_engine_replaces_one_that_is_wrong(says, terminal, monkeypatch):
    encode = BpeEngine.encode

    def encode_wrongly(self, texts, joined):
        return encode(self, texts, joined.replace(b"Ebb", b"ebb"))

    monkeypatch.setattr(BpeEngine, "encode", encode_wrongly)
    terminal.follow(Case("source.path=titled.jsonl", says, "tokenizer.engine"))
    assert ids_in("out") == byte_ids(["Ebb."])


@follows("For exact ids, build again")
def test_an_output_of_format_1_gets_exact_ids(says, terminal):
    texts = ["a ------- b"]
    command = f"source.path={write('dashes.jsonl', texts)} tokenizer.name={T5}"
    terminal.follow(Case(command, says, "overwrite", built=command, format_version=1))
    assert ids_in("out") == flat(auto_ids(T5, texts))


@follows("Move it to a folder that you can write to")
def test_the_cache_is_moved(says, terminal, monkeypatch):
    writable = os.environ["TOKPREP_CACHE"]
    monkeypatch.setenv("TOKPREP_CACHE", "a.jsonl/cache")  # Nobody can make a folder in a file, not even root.
    variable = re.search(r"`export (\w+)=FOLDER`", terminal.provoke("", says))[1]
    monkeypatch.setenv(variable, writable)
    terminal.succeed("")
