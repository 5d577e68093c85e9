"""`length` and `repeats`, and settings that could not work."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import GPT2, auto_ids, build, flat, ids_in, job, manifest_of, slow, texts_in, write
from tests.transforms.planting import SAMPLE, mix, removed_in
from tokprep import TokprepError
from tokprep.sources import Tokens
from tokprep.tokenization import Tokenizer
from tokprep.transforms import Decontaminate, Dedup, Fim, Length, NearDedup, Repeats


def test_characters_are_counted_and_not_bytes():
    texts = ["ab", "abc", "中文", "中文字", "🙂🙂🙂🙂", "abcde", "ééééé"]
    folder = build(write("a.jsonl", texts), transform=[Length(min_chars=3, max_chars=4)])
    assert texts_in(folder) == ["abc", "中文字", "🙂🙂🙂🙂"]
    assert [(line["record"], line["reason"]) for line in removed_in(folder)] == [
        (1, "2 characters, against min_chars=3"),
        (3, "2 characters, against min_chars=3"),
        (6, "5 characters, against max_chars=4"),
        (7, "5 characters, against max_chars=4"),
    ]


@slow
def test_tokens_are_counted_without_bos_and_eos_also_in_tokenized_input():
    documents, tokenizer = auto_ids(GPT2, SAMPLE, eos=False), Tokenizer(add_bos=True)
    least, most = sorted(map(len, documents))[5:21:15]
    expected = flat([50256, *ids, 50256] for ids in documents if least <= len(ids) <= most)
    length, path = [Length(min_tokens=least, max_tokens=most)], write("a.jsonl", SAMPLE)
    assert ids_in(build(path, tokenizer=tokenizer, transform=length)) == expected
    tokens = Tokens(path=build(path, "all", tokenizer=tokenizer))
    assert ids_in(build(tokens, "again", tokenizer=tokenizer, transform=length)) == expected


def test_repeats_follows_olmos_numbers():
    phrase = "abcdefghijklm"
    staying = [*SAMPLE, "x" + "=" * 31, phrase * 31 + phrase[:-1], (phrase + "n") * 40, "-" * 20, "-" * 20]
    going = [SAMPLE[0] + "=" * 32, phrase * 32 + SAMPLE[1]]
    folder = build(write("a.jsonl", [going[0], *staying, going[1]]), transform=[Repeats()])
    assert texts_in(folder) == staying
    assert [line["reason"] for line in removed_in(folder)] == [
        f"1 token(s) come 32 times in a row, from token {len(SAMPLE[0])}",
        "13 token(s) come 32 times in a row, from token 0",
    ]


@slow
@settings(max_examples=10)
@given(st.lists(st.text("abc", min_size=1, max_size=16), min_size=20, max_size=40), st.booleans())
def test_repeats_against_a_plain_search(texts, add_eos):
    def repeats(text):
        return any(text[n : n + size] * 3 in text for size in (1, 2, 3) for n in range(len(text) - size + 1))

    path, tokenizer = write("a.jsonl", [*texts, "z"]), Tokenizer(name="bytes", add_eos=add_eos)
    folder = build(path, tokenizer=tokenizer, transform=[Repeats(max_period=3, count=3)], overwrite=True)
    assert [line["record"] for line in removed_in(folder)] == [n for n, text in enumerate(texts, 1) if repeats(text)]


def test_a_transform_applies_to_the_sources_that_it_names():
    write("web.jsonl", ["short", "long enough", "long enough too"])
    write("code.jsonl", ["x=1", "y=2"])
    folder = build(mix(web={"weight": 9}, code={}), transform=[Length(min_chars=6, sources=["web"])])
    assert texts_in(folder) == ["long enough", "x=1", "long enough too"]
    assert [source.get("removed") for source in manifest_of(folder)["sources"]] == [{"length": 1}, None]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Length(min_chars=1), "min_chars=1 would remove nothing"),
        (lambda: Length(min_tokens=9, max_tokens=8), "no document would stay"),
        (lambda: Length(min_chars=9999), "26 removed by length.*Loosen transform.length"),
        (lambda: Repeats(count=1), "transform.repeats.count"),
        (lambda: Repeats(max_period=10**6), "Choose up to 1000"),
        (lambda: NearDedup(bands=1000), "Lower either"),
        (lambda: Decontaminate(path="a.jsonl", ngram=101), "Choose up to 100 words"),
        (lambda: Fim(rate=0), "rate=0 must be above 0"),
        (lambda: Fim(prefix_token="a"), "three different sentinels"),
        (lambda: Dedup(sources=["web"]), "It is for source=mix"),
        (lambda: 5, "which is no transform"),
    ],
)
def test_what_could_not_work_is_refused(make, message):
    with pytest.raises(TokprepError, match=message):
        job(write("a.jsonl", SAMPLE), transform=[make()]).run()
