"""The ids are AutoTokenizer's."""

import json
import mmap
import os
import shutil
import sys
from functools import cache

import numpy as np
import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer, ByT5Tokenizer

from tests.support import GPT2, auto, auto_ids, build, byte_ids, flat, ids_in, make_texts, manifest_of, slow, write
from tests.tokenization.made import SAMPLE
from tokprep import TokprepError
from tokprep.sinks import Npy
from tokprep.tokenization import Tokenizer, engines, fast, patterns, unicode_mismatches
from tokprep.tokenization.encoder import Encoder
from tokprep.tokenization.native import PATTERNS
from tokprep.tokenization.shapes import DOCUMENT_END

PYTHIA, SMOL = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"
TRICKY = [
    *("<|endoftext|>", "<s>", "</s>", "<|im_end|>", "'s", "'LL", "  ", "\n\n", " ", "\t", "2023", "▁", "a", "\x04"),
    *("\u088f", "\ua7ce", "\U000323b0", "\u1df7", "\u1df9", "e\u0301", "\U00011935\U00011930", DOCUMENT_END),
]
texts = st.lists(st.sampled_from(TRICKY) | st.text(min_size=1, max_size=6), min_size=1, max_size=10).map("".join)


@cache
def encoder(name, special_text="text"):
    return Encoder(Tokenizer(name=name, special_text=special_text).resolve(), add_eos=True)


@pytest.mark.parametrize(
    ("name", "special_text"), [(GPT2, "text"), (PYTHIA, "text"), (SMOL, "text"), ("llama", "text"), ("llama", "token")]
)
@given(documents=st.lists(texts, min_size=1, max_size=30))
@example(documents=["\u088f's", "\ua7ce's", "plain", "\U000323b0's", "\u1df7\u1df9", "a\x04b", "a:<s>->", *SAMPLE])
def test_fast_engine_gives_the_ids_of_auto_tokenizer(name, special_text, documents, llama_like):
    name = llama_like if name == "llama" else name
    assert encoder(name, special_text).engine_name == "gigatoken"
    found = encoder(name, special_text).encode([text.encode() for text in documents]).tolist()
    assert found == auto_ids(name, documents, split_special_tokens=special_text == "text")


@slow
@pytest.mark.parametrize(("name", "engine"), [(PYTHIA, "fastokens"), (SMOL, "fastokens"), ("llama", "gigatoken")])
def test_fastokens_can_be_asked_for_where_it_knows_the_shape(name, engine, llama_like):
    name, documents = llama_like if name == "llama" else name, [*SAMPLE, *(f"a{text}b {text}" for text in TRICKY)]
    folder = build(write("a.jsonl", documents), tokenizer=Tokenizer(name=name, engine="fastokens"))
    assert ids_in(folder) == flat(auto_ids(name, documents))
    assert manifest_of(folder)["engine"] == engine


def test_the_mismatched_characters_are_new_letters_and_not_everyday_ones():
    def is_suspect(name, char):
        return any(start <= ord(char) < stop for start, stop in encoder(name).resolved.facts.mismatched_ranges)

    assert all(is_suspect(GPT2, char) for char in "\u088f\ua7ce\U000323b0")
    assert is_suspect(PYTHIA, "\u1df7")
    assert not any(is_suspect(name, char) for name in (GPT2, PYTHIA) for char in "é\u0301中ж😀’")


@slow
@pytest.mark.parametrize("pattern", ["llama3", "o200k_base"])
def test_trying_characters_in_runs_finds_what_trying_each_among_words_finds(pattern):
    steps = [patterns._split(PATTERNS[pattern]), patterns._TO_BYTES]
    trial = unicode_mismatches._Trial("gigatoken", None, {"type": "Sequence", "pretokenizers": steps}, None)
    chars = "".join(map(chr, [*range(0x80, 0xD800), *range(0xE000, 0x20000)]))
    assert (
        trial.differing(chars, unicode_mismatches._in_runs)
        == trial.differing(chars, unicode_mismatches._among_words)
        != []
    )


def test_bytes_tokenizer_is_what_auto_tokenizer_makes_of_its_saved_form():
    folder = build(write("a.jsonl", SAMPLE))
    assert ids_in(folder) == byte_ids(SAMPLE) == flat(auto_ids(str(folder / "tokenizer"), SAMPLE))


@pytest.mark.thinned
@pytest.mark.parametrize("add_bos", [False, True])
@pytest.mark.parametrize("add_eos", [False, True])
@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_bos_and_eos_are_ids_and_independent(llama_like, add_bos, add_eos, engine):
    documents = ["I love you.", " b"]
    tokenizer = Tokenizer(name=llama_like, add_bos=add_bos, add_eos=add_eos, engine=engine)
    expected = [[1] * add_bos + ids + [2] * add_eos for ids in auto_ids(llama_like, documents, eos=False)]
    assert ids_in(build(write("a.jsonl", documents), tokenizer=tokenizer)) == flat(expected)


def test_text_of_a_control_token_stays_text_and_is_counted():
    folder = build(write("a.jsonl", ["a<|endoftext|>b", "<b>c"]), tokenizer=Tokenizer())
    assert ids_in(folder).count(50256) == manifest_of(folder)["documents"] == 2
    assert manifest_of(folder)["counts"]["special_text"] == 1


@slow
@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_extra_tokens_are_matched_while_other_special_text_is_not(engine):
    tokenizer = Tokenizer(name="bytes", extra_tokens=["<x>", "<end>"], eos_token="<end>", engine=engine)
    folder = build(write("a.jsonl", ["a<x><|endoftext|>"]), tokenizer=tokenizer)
    assert ids_in(folder) == [97, 257, *b"<|endoftext|>", 258]
    assert auto(str(folder / "tokenizer")).convert_tokens_to_ids(["<x>", "<end>"]) == [257, 258]


@slow
def test_unigram_runs_on_the_word_cache_with_its_own_eos():
    folder = build(write("a.jsonl", SAMPLE), tokenizer=Tokenizer(name="google-t5/t5-small"))
    assert ids_in(folder) == flat(auto_ids("google-t5/t5-small", SAMPLE))
    assert manifest_of(folder)["engine"] == "word cache"


@slow
def test_saved_truncation_does_not_apply_and_a_missing_eos_is_refused_first(tmp_path):
    name, long = "sentence-transformers/all-MiniLM-L6-v2", " ".join(SAMPLE)
    path = write("a.jsonl", [long, "short", " \x00"])
    with pytest.raises(TokprepError, match=r"tokenizer.eos_token=\[SEP\]"):
        build(path, tokenizer=Tokenizer(name=name))
    assert not (tmp_path / "out").exists()
    folder = build(path, tokenizer=Tokenizer(name=name, add_eos=False))
    assert len(ids_in(folder)) > 128
    assert ids_in(folder) == flat(auto_ids(name, [long, "short"], eos=False))
    assert manifest_of(folder)["skipped"]["empty"] == 1


@slow
def test_remote_code_runs_only_when_trusted(tmp_path):
    ByT5Tokenizer().save_pretrained("own")
    write(
        "own/shouting.py",
        f"import pathlib, transformers\npathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class ShoutingTokenizer(transformers.ByT5Tokenizer):\n"
        "    def _tokenize(self, text):\n        return super()._tokenize(text.upper())\n".encode(),
    )
    config = json.loads((tmp_path / "own/tokenizer_config.json").read_bytes())
    config |= {
        "tokenizer_class": "ShoutingTokenizer",
        "auto_map": {"AutoTokenizer": ["shouting.ShoutingTokenizer", None]},
    }
    write("own/tokenizer_config.json", json.dumps(config).encode())
    path = write("a.jsonl", ["ab"])
    with pytest.raises(TokprepError, match=r"tokenizer\.trust_remote_code=true"):
        build(path, tokenizer=Tokenizer(name="./own"))
    assert not (tmp_path / "ran").exists()
    folder = build(path, tokenizer=Tokenizer(name="./own", trust_remote_code=True))
    assert ids_in(folder) == [ord("A") + 3, ord("B") + 3, 1]
    assert manifest_of(folder)["engine"] == "transformers"


@slow
def test_disagreement_with_the_published_file_is_warned_of_and_the_file_can_be_followed(caplog):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer as Backend

    path = write("a.jsonl", ["a ½"])
    assert ids_in(build(path, tokenizer=Tokenizer(name=SMOL))) == flat(auto_ids(SMOL, ["a ½"]))
    assert "disagree" in caplog.text and "path of tokenizer.json" in caplog.text
    assert "you need not act" in caplog.text
    assert "disagree" in manifest_of("out")["warnings"][0]
    file = hf_hub_download(SMOL, "tokenizer.json")
    followed = ids_in(build(path, "followed", tokenizer=Tokenizer(name=file)))
    assert followed == [*Backend.from_file(file).encode("a ½").ids, auto(SMOL).eos_token_id] != ids_in("out")


def test_a_mismatch_in_the_sample_stops_the_job_with_the_origin(monkeypatch, tmp_path):
    Tokenizer(name="bytes").resolve()
    honest = fast.BpeEngine.encode

    def wrong_on_one_word(self, texts, joined):
        return honest(self, texts, joined.replace(b"liar", b"Liar"))

    monkeypatch.setattr(fast.BpeEngine, "encode", wrong_on_one_word)
    path = write("a.jsonl", ["true"] + [f"liar {n}" for n in range(20_000)])
    with pytest.raises(TokprepError, match=r"a\.jsonl, record \d+\. .*tokenizer\.engine=reference"):
        build(path)
    assert not (tmp_path / "out/manifest.json").exists()


class CountingEngine(fast.BpeEngine):
    loads = 0

    def _load(self):
        self.loads += 1
        super()._load()

    def check(self, text):
        ids, _, _ = self.encode([text], text + DOCUMENT_END.encode())
        assert np.array_equal(ids[:-1], np.frombuffer(text, np.uint8))


def test_the_engine_is_reloaded_when_its_cache_outgrows_the_bound():
    engine = CountingEngine(Tokenizer(name="bytes").resolve(), cache_bytes=1 << 20)
    letters = np.random.default_rng(0).integers(97, 123, (6, 1 << 20), np.uint8)
    letters[:, ::12] = 32
    for text in letters:
        engine.check(text.tobytes())
    assert engine.loads > 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which memory is shared")
@pytest.mark.parametrize(("sharing", "loads"), [(mmap.MAP_SHARED, 1), (mmap.MAP_PRIVATE, 2)])
def test_other_memory_does_not_have_the_engine_reloaded_again_and_again(sharing, loads):
    engine = CountingEngine(Tokenizer(name="bytes").resolve(), cache_bytes=100 << 20)
    with mmap.mmap(-1, 200 << 20, sharing) as memory:
        memory[::4096] = b"x" * (len(memory) // 4096)
        for _ in range(30):
            engine.check(b"one word " * 120_000)
    assert engine.loads == loads


@slow
def test_the_largest_id_decides_the_type(wide, tmp_path):
    path = write("a.jsonl", ["a"])
    with pytest.raises(TokprepError, match=r"65,536 do not fit in uint16. Set sink\.dtype=uint32"):
        build(path, tokenizer=Tokenizer(name=wide), sink=Npy(dtype="uint16"))
    assert not (tmp_path / "out").exists()
    ids = np.load(build(path, tokenizer=Tokenizer(name=wide)) / "train_000000.npy")
    assert (ids.dtype, ids.tolist()) == (np.uint32, [97, 65536])


@slow
def test_a_tokenizer_that_now_encodes_differently_is_refused(llama_like):
    shutil.copytree(llama_like, "mine")
    path = write("a.jsonl", make_texts(5))
    build(path, tokenizer=Tokenizer(name="./mine"))
    changed = AutoTokenizer.from_pretrained("mine")
    changed.add_tokens(["river"])
    changed.save_pretrained("mine")
    with pytest.raises(TokprepError, match=r"tokenizer .* has changed"):
        build(path, tokenizer=Tokenizer(name="./mine"))


def test_the_reference_engine_is_loaded_once_for_all_workers(monkeypatch, tmp_path):
    Tokenizer(name="bytes").resolve()
    engines._load_backend.cache_clear()
    load = tokenizers.Tokenizer.from_buffer

    def noting_the_process(content):
        (tmp_path / f"loaded-by-{os.getpid()}").touch()
        return load(content)

    monkeypatch.setattr(tokenizers.Tokenizer, "from_buffer", noting_the_process)
    assert ids_in(build(write("a.jsonl", SAMPLE))) == byte_ids(SAMPLE)
    assert [path.name for path in tmp_path.glob("loaded-by-*")] == [f"loaded-by-{os.getpid()}"]
