"""The word cache gives AutoTokenizer's ids, and takes only tokenizers that encode each word by itself."""

import json
import random
import string
import tracemalloc
from functools import cache

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, trainers
from tokenizers.normalizers import NFKC, Lowercase, Nmt, Prepend, Replace, Strip
from tokenizers.pre_tokenizers import ByteLevel, Metaspace, Punctuation, Sequence, Whitespace, WhitespaceSplit
from transformers import PreTrainedTokenizerFast

from tests.chat.talk import chat, conversations, masked_in, plain_tokenizer, records
from tests.support import auto, auto_ids, build, flat, ids_in, manifest_of, slow, write
from tests.tokenization.made import SAMPLE, byte_level
from tests.tokenization.test_shapes import resolved
from tokprep import TokprepError
from tokprep.tokenization import Tokenizer, engine_table, word_cache
from tokprep.tokenization.encoder import Encoder
from tokprep.tokenization.engine_table import WORD_CACHE
from tokprep.tokenization.engines import ReferenceEngine
from tokprep.tokenization.shapes import DOCUMENT_END
from tokprep.tokenization.word_cache import WordCache
from tokprep.tokenization.word_shapes import why_not_word_by_word

T5, XLM_R, BERT = "google-t5/t5-small", "FacebookAI/xlm-roberta-base", "google-bert/bert-base-uncased"
FRAGMENTS = [
    *("</s>", "<unk>", "<mask>", "<extra_id_7>", "[SEP]", "[MASK]", "<m>", "<", "cat", "▁", "##", DOCUMENT_END),
    *"     \n\n\t\r\x0b\x0c\x85\xa0\u1680\u2003\u2028\u3000\u200b\u200d\ufeff",
    *"\x00\x01\x1c\x1f\x7f\xad\ufffd\ue000\U000e0001",
    *"\u0301\u0344\u0345\u0903\u0600\u0d4e\ufe0f\uff9e´¨ﬁ½ΣİＡ",
    *("\r\n", "the", "The", " sea", "'s", "2023", ".", ",", "-" * 9, "{", "``", "中文", "한", "ไทย", "😀", "🇫"),
    *(" QR", " xv", "a" * 150),
]


def awkward_texts(count, seed=0):
    generator = random.Random(seed)
    mixtures = ["".join(generator.choices(FRAGMENTS, k=generator.randint(1, 12))) for _ in range(count)]
    return [*mixtures, "pneumono" * 3000, "今天天气很好。" * 500, " ", *SAMPLE[:3]]


def encode_in_chunks(encoder, texts):
    """Later chunks find most of their words in the cache."""
    chunks = (texts[start : start + 200] for start in range(0, len(texts), 200))
    return [ids for chunk in chunks for ids in encoder.encode([text.encode() for text in chunk]).tolist()]


@pytest.mark.parametrize(
    ("name", "special_text"),
    [
        (T5, "text"),
        (BERT, "token"),
        pytest.param(T5, "token", marks=slow),
        pytest.param(BERT, "text", marks=slow),
        pytest.param(XLM_R, "token", marks=slow),
    ],
)
def test_awkward_texts_get_the_ids_of_auto_tokenizer(name, special_text):
    encoder = Encoder(Tokenizer(name=name, special_text=special_text).resolve())
    assert encoder.engine_name == WORD_CACHE
    texts = awkward_texts(3000)
    expected = auto_ids(name, texts, eos=False, split_special_tokens=special_text == "text")
    assert encode_in_chunks(encoder, texts) == expected


@slow
@pytest.mark.parametrize(
    "added",
    [
        [],
        ["a-b", AddedToken("x\N{GREEK QUESTION MARK}y", normalized=True)],  # The second is matched as x;y.
        [AddedToken("cat", single_word=True)],
    ],
)
def test_cuts_at_punctuation_change_no_id_of_a_tokenizer_like_bert(added, tmp_path):
    backend = tokenizers.Tokenizer.from_str(auto(BERT).backend_tokenizer.to_str())
    backend.add_tokens(added)
    backend.encode_special_tokens = True
    encoder = Encoder(resolved(backend, tmp_path / "saved"))
    assert encoder.engine_name == WORD_CACHE, encoder.why_slow
    generator = random.Random(0)
    fragments = [*FRAGMENTS, *string.punctuation, "\u0338", *["a-b", "x;y", "cat_"] * 3]
    texts = ["".join(generator.choices(fragments, k=12)) for _ in range(3000)]
    assert encode_in_chunks(encoder, texts) == [backend.encode(text, add_special_tokens=False).ids for text in texts]


@cache
def _trained_unigram():
    """It is trained without splitting, so that its tokens cross words and any wrong cut shows in the ids."""
    backend = tokenizers.Tokenizer(models.Unigram())
    backend.pre_tokenizer = Metaspace(split=False)
    trainer = trainers.UnigramTrainer(vocab_size=600, unk_token="<unk>", special_tokens=["<unk>"], show_progress=False)
    backend.train_from_iterator(SAMPLE[:10], trainer)
    return backend.to_str()


def unigram(steps=(), normalize=(), tokens=()):
    backend = tokenizers.Tokenizer.from_str(_trained_unigram())
    backend.pre_tokenizer = Sequence(list(steps or [WhitespaceSplit(), Metaspace()]))
    backend.normalizer = normalizers.Sequence(list(normalize))
    backend.add_tokens(list(tokens))
    return backend


def lower_case_bytes():
    backend = byte_level(ByteLevel(add_prefix_space=True))
    backend.normalizer = Lowercase()
    return backend


def shortening_spaces():
    return unigram([Metaspace()], [Nmt(), NFKC(), Replace(Regex(" {2,}"), " ")])


def like_deberta():
    return unigram([Metaspace()], [Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), Strip()])


STRIPPING = AddedToken("<m>", lstrip=True, normalized=False)


@slow
@pytest.mark.parametrize(
    "make",
    [
        shortening_spaces,
        pytest.param(like_deberta, marks=slow),
        pytest.param(lower_case_bytes, marks=slow),
        pytest.param(lambda: unigram([Metaspace()], tokens=[STRIPPING]), marks=slow),
        pytest.param(lambda: unigram(normalize=[Replace("``", '"'), NFKC(), Lowercase()]), marks=slow),
        pytest.param(lambda: unigram([Whitespace()], tokens=[AddedToken("cat", single_word=True)]), marks=slow),
    ],
)
def test_other_known_shapes_take_the_word_cache_and_agree(make, tmp_path):
    backend = make()
    backend.encode_special_tokens = True
    encoder = Encoder(resolved(backend, tmp_path / "saved"))
    assert encoder.engine_name == WORD_CACHE, encoder.why_slow
    texts = [*awkward_texts(3000), "a\xa0 b", "a\u2003 <m>"]
    assert encode_in_chunks(encoder, texts) == [backend.encode(text, add_special_tokens=False).ids for text in texts]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: unigram([Metaspace(split=False)]), "steps"),
        (lambda: unigram([Punctuation()]), "steps"),
        (lambda: unigram([WhitespaceSplit(), Metaspace(prepend_scheme="first")]), "steps"),
        (lambda: unigram(normalize=[Prepend("x")]), "steps"),
        (lambda: unigram(normalize=[Replace("New York", "NY")]), "steps"),
        (lambda: unigram(normalize=[Replace(Regex(r"\s+"), "")]), "steps"),
        (lambda: unigram(normalize=[Replace(Regex("a.b"), " ")]), "steps"),
        (lambda: unigram([Metaspace(prepend_scheme="never")], [Strip()]), "steps"),
        (lambda: unigram(tokens=["New York"]), "white space"),
        (lambda: unigram(normalize=[NFKC()], tokens=["a´"]), "white space"),  # NFKC makes a space and a mark of that.
        (lambda: unigram(tokens=[AddedToken("<m>", rstrip=True)]), "rstrip"),
    ],
)
def test_a_tokenizer_whose_words_may_depend_on_each_other_is_kept_from_it(make, reason):
    assert reason in why_not_word_by_word(json.loads(make().to_str()), split_special_tokens=True)


@slow
def test_such_a_tokenizer_runs_on_the_reference_engine_and_the_job_says_why(caplog):
    caplog.set_level("INFO", "tokprep")
    PreTrainedTokenizerFast(tokenizer_object=unigram(tokens=["of the"]), eos_token="<unk>").save_pretrained("mine")
    folder = build(write("a.jsonl", SAMPLE), tokenizer=Tokenizer(name="./mine"))
    assert ids_in(folder) == flat(auto_ids(str(folder / "tokenizer"), SAMPLE))
    assert manifest_of(folder)["engine"] == "tokenizers"
    assert "an added token with white space" in caplog.text


@slow
def test_the_probes_catch_what_the_shape_check_lets_through(monkeypatch, tmp_path):
    monkeypatch.setattr(engine_table, "why_not_word_by_word", lambda *_: None)
    assert "other ids" in resolved(unigram(tokens=["of the"]), tmp_path / "saved").facts.why_slow


def test_the_audit_stops_a_job_whose_words_are_cut_wrongly(monkeypatch):
    monkeypatch.setattr(word_cache, "punctuation_that_starts_words", lambda spec: "e")
    with pytest.raises(TokprepError, match="word cache and the reference engine disagree"):
        build(write("a.jsonl", SAMPLE), tokenizer=Tokenizer(name=T5))


def test_known_words_are_not_encoded_again(monkeypatch):
    engine = WordCache(Tokenizer(name=T5).resolve())
    engine.encode([b"so the tide comes in"])
    monkeypatch.delattr(ReferenceEngine, "encode_each")
    monkeypatch.delattr(ReferenceEngine, "encode_pieces")
    assert (
        engine.encode([b"so in comes the tide"]).ids[:-1].tolist()
        == auto_ids(T5, ["so in comes the tide"], eos=False)[0]
    )


def test_the_cache_stays_within_its_bound():
    bound = 1 << 20
    engine = WordCache(Tokenizer(name=T5).resolve(), cache_bytes=bound)
    texts = [" ".join(f"the w{number}x" for number in range(start, start + 1000)) for start in range(0, 30_000, 1000)]
    expected = auto_ids(T5, texts, eos=False)
    engine.encode([b"Arrow is imported now."])
    tracemalloc.start()
    try:
        for text, ids in zip(texts, expected, strict=True):
            assert engine.encode([text.encode()]).ids[:-1].tolist() == ids
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2 * bound  # All of these words would take four times the bound.


def test_texts_without_any_token_get_only_their_eos():
    encoder = Encoder(Tokenizer(name=T5).resolve(), add_eos=True)
    assert encoder.encode([b" ", b"\n\x01"]).tolist() == auto_ids(T5, [" ", "\n\x01"]) == [[1], [1]]


@slow
def test_conversations_get_the_ids_and_masks_of_the_reference_engine():
    path = write("a.jsonl", records(conversations(30)))
    cached, reference = (
        build(chat(path), engine, tokenizer=plain_tokenizer(name=T5, engine=engine)) for engine in ("auto", "reference")
    )
    assert manifest_of(cached)["engine"] == WORD_CACHE
    assert list(masked_in(cached)) == list(masked_in(reference)) != []
