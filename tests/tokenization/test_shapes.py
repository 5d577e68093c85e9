"""Which tokenizers each fast engine may take."""

import itertools
import json
import random
import sys

import psutil
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, models, normalizers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Punctuation, Sequence, Split
from transformers import PreTrainedTokenizerFast

from tests.support import slow
from tests.tokenization.made import SAMPLE, byte_level, llama_like
from tokprep.tokenization import engine_checks, engine_table, resolver
from tokprep.tokenization.encoder import CharacterScanner, Encoder, StringScanner
from tokprep.tokenization.engines import ReferenceEngine
from tokprep.tokenization.fast import LOADERS
from tokprep.tokenization.native import PATTERNS
from tokprep.tokenization.patterns import GPT2_PATTERN, as_one_pattern
from tokprep.tokenization.shapes import steps_of, why_not_fast

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
BYTES_ONLY = ByteLevel(add_prefix_space=False, use_regex=False)
PLAIN = ByteLevel(add_prefix_space=False)
NANOCHAT = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"""
    "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
FALCON = [Punctuation("contiguous"), PLAIN, Digits(), Split(Regex("[0-9][0-9][0-9]"), "isolated")]
ATOMS = [*" \n\taZü½٣7.$^—€中", "  ", "\r\n", "'s", "'S", "1234", "the"]


def with_tokens(*tokens, normalizer=None):
    tokenizer = byte_level(PLAIN)
    tokenizer.normalizer = normalizer
    tokenizer.add_tokens(list(tokens))
    return tokenizer


def steps(*cuts):
    return byte_level(Sequence(list(cuts)))


def isolated(pattern):
    return Split(Regex(pattern), "isolated")


def resolved(backend, folder):
    auto = PreTrainedTokenizerFast(tokenizer_object=backend)
    saved = resolver._save(auto, folder, [], None, split_special_tokens=True)
    engine_checks.choose_engine(saved, for_chat=False)
    return saved


@pytest.mark.parametrize(
    ("make", "engines"),
    [
        (lambda: byte_level(BYTES_ONLY), LOADERS),
        (lambda: steps(Split(Regex(LLAMA3), "merged_with_next"), BYTES_ONLY), LOADERS),
        (lambda: steps(Digits(), ByteLevel(add_prefix_space=True)), LOADERS),
        (lambda: with_tokens(AddedToken("cat", single_word=True)), LOADERS),
        (lambda: with_tokens(AddedToken("ab", normalized=True), AddedToken("bc", normalized=False)), LOADERS),
        (lambda: with_tokens(normalizer=normalizers.Lowercase()), LOADERS),
        (lambda: steps(Digits(individual_digits=True), isolated(LLAMA3), BYTES_ONLY), ["gigatoken"]),
        (lambda: with_tokens(AddedToken("é", normalized=True), normalizer=normalizers.NFC()), ["gigatoken"]),
        (lambda: gemma_like(without="<0x01>"), LOADERS),
    ],
)
def test_shapes_on_which_a_fast_engine_may_be_wrong_are_kept_from_it(make, engines):
    assert all(why_not_fast(engine, json.loads(make().to_str()), split_special_tokens=True) for engine in engines)


def gemma_like(without="<0x09>"):
    """Gemma 2 has a tab in place of that byte's token."""
    spec = json.loads(llama_like().backend_tokenizer.to_str())
    vocabulary = spec["model"]["vocab"]
    vocabulary["\t"] = vocabulary.pop(without)
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    backend.normalizer, backend.pre_tokenizer = normalizers.Replace(" ", "▁"), Split(" ", "merged_with_previous")
    backend.add_tokens([AddedToken(token, normalized=False) for token in ("<m>", "\n", "\n\n", "▁▁")])
    return backend


def nanochat_like():
    backend = steps(isolated(NANOCHAT), BYTES_ONLY)
    backend.model.byte_fallback = True
    return backend


def without_a_byte():
    """Its added token leaves a gap among the ids that stand in for the byte."""
    spec = json.loads(steps(isolated(NANOCHAT), BYTES_ONLY).to_str())
    spec["model"]["vocab"]["unused"] = spec["model"]["vocab"].pop("Ą")  # the byte 4
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    backend.add_special_tokens(["<m>"])
    return backend


def legacy_llama(pre_tokenizer):
    backend = tokenizers.Tokenizer.from_str(llama_like().backend_tokenizer.to_str())
    backend.pre_tokenizer = pre_tokenizer
    if pre_tokenizer is None:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return backend


def rarely(*case):
    """Each new shape costs a trial of all code points."""
    return pytest.param(*case, marks=slow)


@pytest.mark.parametrize(
    ("make", "engine"),
    [
        (lambda: steps(Split(Regex(LLAMA3), "removed", invert=True), BYTES_ONLY), "gigatoken"),
        (lambda: with_tokens(AddedToken("<m>", lstrip=True, rstrip=True, normalized=False)), "gigatoken"),
        (lambda: legacy_llama(None), "gigatoken"),
        (lambda: legacy_llama(Metaspace(prepend_scheme="always", split=True)), "gigatoken"),
        (gemma_like, "gigatoken"),
        (nanochat_like, "fastokens"),
        (without_a_byte, "fastokens"),
        rarely(lambda: with_tokens(AddedToken("<m>"), AddedToken("é"), normalizer=normalizers.NFC()), "fastokens"),
        rarely(lambda: steps(Digits(individual_digits=True), PLAIN), "fastokens"),
        rarely(lambda: steps(*FALCON), "fastokens"),
        rarely(lambda: steps(isolated(r" ?[^(\s|[.,!?…。])]+"), BYTES_ONLY), "fastokens"),
        rarely(lambda: steps(isolated("[一-龥]+"), Digits(), PLAIN), "fastokens"),
        rarely(lambda: steps(*map(isolated, DEEPSEEK), BYTES_ONLY), "fastokens"),
    ],
)
@pytest.mark.thinned
def test_known_shapes_take_a_fast_engine_and_agree(make, engine, tmp_path):
    backend = make()
    backend.encode_special_tokens = True
    encoder = Encoder(resolved(backend, tmp_path / "saved"))
    assert encoder.engine_name == engine, encoder.why_slow
    atoms = st.sampled_from([*ATOMS, "<m>", "▁", "\u088f", "\u180e", "\u0338", "e\u0301", "\x04"]) | st.text(min_size=1)

    @given(st.lists(st.lists(atoms, min_size=1).map("".join), max_size=20))
    def agree(texts):
        texts = texts + SAMPLE[:2]
        expected = [encoding.ids for encoding in backend.encode_batch(texts, add_special_tokens=False)]
        assert encoder.encode([text.encode() for text in texts]).tolist() == expected

    agree()


@pytest.mark.parametrize(
    "cuts",
    [
        [Digits(individual_digits=True), PLAIN],
        [Digits(), PLAIN],
        [Digits(), isolated(LLAMA3), BYTES_ONLY],
        [isolated(r"\p{N}{1,3}"), PLAIN],
        [Digits(individual_digits=True), isolated(PATTERNS["o200k_base"]), BYTES_ONLY],
        [isolated(NANOCHAT), Digits(individual_digits=True), BYTES_ONLY],
        [isolated(GPT2_PATTERN), Digits(), BYTES_ONLY],
        [Punctuation("contiguous"), PLAIN],
        [Punctuation("contiguous"), PLAIN, Digits(individual_digits=True)],
        [PLAIN, Digits()],
        FALCON,
    ],
)
def test_steps_written_as_one_pattern_give_the_ids_of_the_steps(cuts):
    """On a vocabulary in which any two bytes of these texts merge, so that each cut shows."""
    alphabet = sorted(set(BYTES_ONLY.pre_tokenize_str("".join(ATOMS))[0][0]))
    merges = list(itertools.product(alphabet, repeat=2))
    random.Random(0).shuffle(merges)
    tokens = [*ByteLevel.alphabet(), *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = Sequence(cuts)
    spec = json.loads(backend.to_str())
    assert as_one_pattern(steps_of(spec["pre_tokenizer"]))
    encode, generator = LOADERS["fastokens"](spec), random.Random(1)
    for text in ("".join(generator.choices(ATOMS, k=8)) for _ in range(1000)):
        assert encode(text.encode()).tolist() == backend.encode(text).ids, text


@pytest.mark.parametrize(
    "cuts",
    [
        [isolated(r"\p{N}{1,2}"), isolated(LLAMA3), BYTES_ONLY],
        [Digits(), isolated(LLAMA3.replace(r"\p{L}+", r"\w+")), BYTES_ONLY],
        [Punctuation("contiguous"), isolated(LLAMA3), BYTES_ONLY],
    ],
)
def test_steps_that_the_rules_do_not_cover_are_left_as_they_are(cuts):
    assert as_one_pattern(steps_of(json.loads(steps(*cuts).to_str())["pre_tokenizer"])) is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_tokens(normalizer=normalizers.NFC()),
        rarely(lambda: steps(*map(isolated, DEEPSEEK), BYTES_ONLY)),
    ],
)
def test_new_emoji_stay_on_the_fast_engine(make, tmp_path, monkeypatch):
    backend, posts = make(), [f"so {chr(point)}! a{chr(point)}\u0301" for point in range(0x1FA70, 0x1FB00)]
    encoder = Encoder(resolved(backend, tmp_path / "saved"))
    monkeypatch.delattr(ReferenceEngine, "encode")
    assert encoder.encode([post.encode() for post in posts]).tolist() == [backend.encode(post).ids for post in posts]


def test_a_long_text_starts_no_thread_and_a_refused_one_goes_to_the_reference(tmp_path, monkeypatch):
    backend, load = nanochat_like(), LOADERS["fastokens"]
    saved, texts = resolved(backend, tmp_path / "saved"), ["a b" * 30_000, "too much", "c"]

    def refusing(spec):
        def encode(text, encode=load(spec)):  # noqa: B008
            if b"too much" in text:
                raise ValueError("out of stack")
            return encode(text)

        return encode

    monkeypatch.setitem(LOADERS, "fastokens", refusing)
    expected, threads = [backend.encode(text).ids for text in texts], psutil.Process().num_threads()
    assert Encoder(saved).encode([text.encode() for text in texts]).tolist() == expected
    assert psutil.Process().num_threads() <= threads or sys.platform != "linux"


def test_the_probes_catch_what_the_shape_check_lets_through(monkeypatch, tmp_path):
    monkeypatch.setattr(engine_table, "why_not_fast", lambda engine, *_: engine != "gigatoken")
    monkeypatch.setattr(engine_table, "why_not_word_by_word", lambda *_: "it is not to be tried")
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
