"""Which tokenizers the fast engine may take."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, normalizers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split
from transformers import PreTrainedTokenizerFast

from tests.tokenization.made import SAMPLE, byte_level, llama_like
from tokprep.tokenization import resolver
from tokprep.tokenization.encoder import Encoder
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.scanner import CharacterScanner, StringScanner
from tokprep.tokenization.shapes import why_not_fast

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
BYTES_ONLY = ByteLevel(add_prefix_space=False, use_regex=False)
PLAIN = ByteLevel(add_prefix_space=False)


def with_tokens(*tokens, normalizer=None):
    tokenizer = byte_level(PLAIN)
    tokenizer.normalizer = normalizer
    tokenizer.add_tokens(list(tokens))
    return tokenizer


def resolved(backend, folder):
    facts = resolver._save(PreTrainedTokenizerFast(tokenizer_object=backend), folder, [], split_special_tokens=True)
    facts.why_slow = resolver._qualify_fast_engine(Resolved(folder, facts))
    return Resolved(folder, facts)


@pytest.mark.parametrize(
    "make",
    [
        lambda: byte_level(BYTES_ONLY),
        lambda: byte_level(Sequence([Digits(individual_digits=True), Split(Regex(LLAMA3), "isolated"), BYTES_ONLY])),
        lambda: byte_level(Sequence([Split(Regex(LLAMA3), "merged_with_next"), BYTES_ONLY])),
        lambda: with_tokens(AddedToken("cat", single_word=True)),
        lambda: with_tokens(AddedToken("ab", normalized=True), AddedToken("bc", normalized=False)),
        lambda: with_tokens(AddedToken("é", normalized=True), normalizer=normalizers.NFC()),
        lambda: with_tokens(normalizer=normalizers.Lowercase()),
    ],
)
def test_shapes_on_which_the_fast_engine_may_be_wrong_are_kept_from_it(make):
    assert why_not_fast(json.loads(make().to_str()), split_special_tokens=True)


def legacy_llama(pre_tokenizer):
    backend = tokenizers.Tokenizer.from_str(llama_like().backend_tokenizer.to_str())
    backend.pre_tokenizer = pre_tokenizer
    if pre_tokenizer is None:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return backend


@pytest.mark.parametrize(
    "make",
    [
        lambda: byte_level(Sequence([Split(Regex(LLAMA3), "removed", invert=True), BYTES_ONLY])),
        lambda: with_tokens(AddedToken("<m>", lstrip=True, rstrip=True, normalized=False)),
        lambda: legacy_llama(None),
        lambda: legacy_llama(Metaspace(prepend_scheme="always", split=True)),
    ],
)
def test_known_shapes_take_the_fast_engine_and_agree(make, tmp_path):
    backend = make()
    encoder = Encoder(resolved(backend, tmp_path / "saved"))
    assert encoder.engine_name == "gigatoken", encoder.why_slow
    atoms = st.sampled_from([" ", "\n", "\r\n", "'S", "1234", "the", "<m>", "▁", "\u088f"]) | st.text(min_size=1)

    @given(st.lists(st.lists(atoms, min_size=1).map("".join), max_size=20))
    def agree(texts):
        texts = texts + SAMPLE[:2]
        expected = [encoding.ids for encoding in backend.encode_batch(texts, add_special_tokens=False)]
        assert encoder.encode([text.encode() for text in texts]).tolist() == expected

    agree()


def test_the_probes_catch_what_the_shape_check_lets_through(monkeypatch, tmp_path):
    monkeypatch.setattr(resolver, "why_not_fast", lambda *_: None)
    assert "other ids" in resolved(with_tokens(AddedToken("he", single_word=True)), tmp_path / "saved").facts.why_slow


@given(st.text(), st.lists(st.characters(min_codepoint=128, codec="utf-8"), unique=True))
def test_the_scanner_finds_exactly_the_wanted_characters(text, wanted):
    text += "".join(wanted[::2])
    expected = [len(text[:place].encode()) for place, char in enumerate(text) if char in wanted]
    assert CharacterScanner([(ord(char), ord(char) + 1) for char in wanted]).find(text.encode()).tolist() == expected


@given(st.text("<>a!", max_size=12), st.lists(st.text("<>a!", min_size=1, max_size=3)), st.sampled_from([1, 200]))
def test_the_scanner_finds_strings_whether_they_are_rare_or_everywhere(text, wanted, repeats):
    text *= repeats
    expected = [place for place in range(len(text)) if text.startswith(tuple(wanted), place)]
    assert StringScanner(wanted).find(text.encode()).tolist() == expected
