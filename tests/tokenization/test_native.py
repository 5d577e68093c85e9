"""A SentencePiece model, a tiktoken file and a tekken.json get the ids of their own libraries."""

import base64
import io
import json
import sys
from functools import cache
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
from tiktoken_ext import openai_public
from tokenizers.pre_tokenizers import ByteLevel
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support import auto_ids, build, cli, contents, flat, ids_in, manifest_of, slow, write
from tests.tokenization.made import SAMPLE, byte_level
from tokprep import TokprepError, verify
from tokprep.tokenization import Tokenizer, resolved
from tokprep.tokenization.decoder import Decoder
from tokprep.tokenization.encoder import Encoder
from tokprep.tokenization.native import PATTERNS, read_native, special_tokens_of
from tokprep.tokenization.probes import probes

TEXTS = [*SAMPLE, " a  b" + " " * 31 + "c ", "<s>a</s> <|end|>", "ﬁ ２０ \u088f's ▁a <m>", "a\n \n ", "1234567"]


@cache
def ranks():
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    return {bytes(map(byte_of.get, token)): rank for token, rank in byte_level(ByteLevel()).get_vocab().items()}


def ranks_file(path="ranks.tiktoken"):
    return str(write(path, b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks().items())))


def encoding(pattern, special=None):
    return tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks(), special_tokens=special or {})


def model_file(**options):
    model = io.BytesIO()
    lines = [line for text in SAMPLE[:20] for line in text.splitlines()]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=700,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return str(write("pieces.model", model.getvalue()))


LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}


@slow
@pytest.mark.parametrize(
    ("options", "engine"),
    [
        (LLAMA, "gigatoken"),
        pytest.param({"model_type": "unigram"}, "sentencepiece", marks=slow),
        pytest.param(LLAMA | {"user_defined_symbols": "<m>"}, "sentencepiece", marks=slow),
        pytest.param(LLAMA | {"user_defined_symbols": "<m>", "add_dummy_prefix": False}, "gigatoken", marks=slow),
    ],
)
@pytest.mark.thinned
def test_a_sentencepiece_model(options, engine):
    name = model_file(**options)
    own = sentencepiece.SentencePieceProcessor(model_file=name)
    folder = build(write("a.jsonl", TEXTS), tokenizer=Tokenizer(name=name, add_bos=True))
    assert ids_in(folder) == flat(own.encode(TEXTS, add_bos=True, add_eos=True))
    assert manifest_of(folder)["engine"] == engine
    ids = own.encode("the river is wide")
    assert Decoder(Tokenizer(name=name).resolve()).decode([ids]) == [own.decode(ids)]


@slow
def test_a_tiktoken_file_with_the_special_tokens_listed_beside_it():
    name, special = ranks_file(), {"<|end|>": 1600}
    write("tokenizer_config.json", [{"eos_token": "<|end|>", "added_tokens_decoder": {1600: {"content": "<|end|>"}}}])
    own, tokenizer = encoding(PATTERNS["llama3"], special), Tokenizer(name=name, pattern="llama3")
    folder = build(write("a.jsonl", TEXTS), tokenizer=tokenizer)
    assert ids_in(folder) == flat([*own.encode_ordinary(text), 1600] for text in TEXTS)
    assert manifest_of(folder)["engine"] == "gigatoken"
    for engine in ("auto", "reference"):
        matching = Encoder(tokenizer.resolve().matching_special_tokens(), engine=engine)
        found = matching.encode([text.encode() for text in TEXTS]).tolist()
        assert found == [own.encode(text, allowed_special="all") for text in TEXTS]


@slow
def test_a_pattern_of_ones_own_from_the_command_line():
    pattern = r"\p{L}++|\p{N}{1,2}+|\s++$|[^\p{L}\p{N}]"
    arguments = [f"source.path={write('a.jsonl', TEXTS)}", f"tokenizer.name={ranks_file()}", "output_dir=out"]
    arguments += [
        f"tokenizer.pattern='{pattern}'",
        "tokenizer.extra_tokens=['<|end|>']",
        "tokenizer.eos_token='<|end|>'",
    ]
    cli(*arguments, "sink=npy", "seq_len=null")
    own = encoding(pattern, {"<|end|>": 1500})
    assert ids_in("out") == flat([*own.encode(text, allowed_special="all"), 1500] for text in TEXTS)
    assert manifest_of("out")["engine"] == "fastokens"


@slow
@pytest.mark.parametrize("kind", ["tiktoken", "sentencepiece"])
def test_an_output_is_reproduced_without_the_file_under_other_versions(kind, monkeypatch):
    name, pattern = (ranks_file(), "llama3") if kind == "tiktoken" else (model_file(model_type="unigram"), None)
    path, tokenizer = write("a.jsonl", TEXTS), Tokenizer(name=name, pattern=pattern, add_eos=False)
    first = build(path, tokenizer=tokenizer)
    assert verify(first, workers=1).sound
    Path(name).unlink()
    monkeypatch.setattr(resolved, "_version", lambda library: "another")
    again = build(path, "again", tokenizer=tokenizer, reproduce=first)
    assert contents(again)["train_000000.npy"] == contents(first)["train_000000.npy"]
    assert manifest_of(again)["engine"] == manifest_of(first)["engine"]


@slow
def test_the_tekken_file_that_mistral_common_ships():
    import mistral_common
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    whole = json.loads((Path(mistral_common.__file__).parent / "data/tekken_240911.json").read_bytes())
    whole["config"]["default_vocab_size"], whole["vocab"] = 9000, whole["vocab"][:9000]
    own, path = Tekkenizer.from_file(write("model/tekken.json", [whole])), write("a.jsonl", TEXTS)
    folder = build(path, tokenizer=Tokenizer(name="model/tekken.json", add_bos=True))
    assert ids_in(folder) == flat(own.encode(text, bos=True, eos=True) for text in TEXTS)
    assert manifest_of(folder)["engine"] == "gigatoken"
    write("model/config.json", [{"model_type": "mistral"}])
    folder = build(path, "by-folder", tokenizer=Tokenizer(name="./model", add_eos=False))
    assert ids_in(folder) == flat(own.encode(text, bos=False, eos=False) for text in TEXTS)


@pytest.mark.parametrize("name", ["r50k_base", "p50k_base", "cl100k_base", "o200k_base"])
def test_the_names_mean_what_they_mean_to_tiktoken(name, monkeypatch):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: {})  # it would download them
    theirs = getattr(openai_public, name)()
    one, other = encoding(PATTERNS[name]), encoding(theirs["pat_str"])
    assert all(one.encode(text) == other.encode(text) for text in probes([]) + TEXTS)
    known = [special for size in range(50_000, 200_000) if (special := special_tokens_of(name, size))]
    assert known == [{"<|endoftext|>": theirs["special_tokens"]["<|endoftext|>"]}]


@slow
def test_a_folder_of_ranks_keeps_the_pattern_of_llama_3_with_a_warning(caplog):
    file, path = ranks_file("ranks/tokenizer.model"), write("a.jsonl", SAMPLE)
    write("ranks/tokenizer_config.json", [{"tokenizer_class": "PreTrainedTokenizerFast"}])
    folder = build(path, tokenizer=Tokenizer(name="./ranks", add_eos=False))
    assert ids_in(folder) == flat(auto_ids(str(Path("ranks").absolute()), SAMPLE, eos=False))
    assert f"set tokenizer.name={file} and tokenizer.pattern" in caplog.text
    with pytest.raises(TokprepError, match="path of the file itself"):
        Tokenizer(name="./ranks", pattern="qwen2").resolve()


@pytest.mark.parametrize(
    ("pattern", "message"),
    [(None, "does not say how"), ("lama3", "would drop"), ("(", "Cannot use"), ("a*", "pattern")],
)
def test_a_missing_or_wrong_pattern_is_refused_with_the_choices(pattern, message):
    with pytest.raises(TokprepError, match=f"{message}.*cl100k_base"):
        read_native(Path(ranks_file()), pattern, {})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"YQ== 0\nYg==\n", "Line 2"),
        (b"YQ== 0\n", "256 bytes"),
        (b"\n\xff", "cannot read"),
        (b"", "not a tokenizer.json"),
    ],
)
def test_a_damaged_file_is_refused(content, message):
    with pytest.raises(TokprepError, match=message):
        read_native(write("file.model", content), "llama3", {})


@pytest.mark.parametrize(
    ("module", "extra", "make"),
    [
        ("tiktoken", "tiktoken", ranks_file),
        ("sentencepiece", "sentencepiece", lambda: write("a.model", b"\n")),
        (
            "mistral_common.tokens.tokenizers.tekken",
            "tekken",
            lambda: write("tekken.json", [{"config": {"default_vocab_size": 1}, "vocab": [{"token_bytes": ""}]}]),
        ),
    ],
)
def test_a_missing_library_names_its_extra(module, extra, make, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(TokprepError, match=rf"pip install 'tokprep\[{extra}\]'"):
        read_native(Path(make()), "llama3", {})
