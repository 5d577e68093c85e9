"""Documents that hold a benchmark's item go, and nothing else does."""

import re
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import build, make_texts, manifest_of, texts_in, write
from tests.transforms.planting import CHINESE, ENGLISH, FRENCH, SAMPLE, matches_in, removed_in, restyled
from tokprep import TokprepError
from tokprep.transforms import Decontaminate
from tokprep.transforms.words import words_of

LONG = "If a train leaves the station at nine and travels sixty miles an hour, when does it reach the coast?"
SHORT = "Which planet has the most moons of all?"
HAN = "一辆火车九点出发，每小时走六十里，几点到海边"


def first_words(text, count, start=0):
    return " ".join(text.split()[start : start + count])


def test_planted_items_are_found_whatever_their_case_punctuation_and_spacing():
    write("tests/en.jsonl", [LONG, SHORT, "Who wrote it, and in what year?"])
    write("tests/zh.jsonl", [HAN])
    going = [
        f"{ENGLISH[0]} {restyled(LONG)}",
        f"{first_words(LONG, 13, start=4)} {FRENCH[0]}",
        f"{ENGLISH[1]} {SHORT.lower()} {ENGLISH[2]}",
        CHINESE[0] + " ".join(HAN[:14]),  # of which one is a comma
    ]
    staying = [
        *SAMPLE,
        f"{ENGLISH[0]} {first_words(LONG, 12)}",
        f"{first_words(LONG, 8, start=12)} {ENGLISH[3]}",  # with the one before, it would be the whole item
        f"{first_words(SHORT, 7)} {ENGLISH[4]}",
        "Who wrote it, and in what year?",
        CHINESE[1] + HAN[:13],
    ]
    folder = build(write("a.jsonl", [*going, *staying]), transform=[Decontaminate(path="tests")])
    assert texts_in(folder) == staying
    assert list(matches_in(folder).values()) == [("en", 1), ("en", 1), ("en", 2), ("zh", 1)]
    assert [line["reason"].split()[1] for line in removed_in(folder)] == ["13", "13", "8", "13"]
    (warning,) = manifest_of(folder)["warnings"]
    assert re.fullmatch(r"1 of 4 benchmark items have under 8 words, and are unprotected.*en.jsonl, record 3.", warning)


def test_the_advice_for_a_benchmarks_fields_works():
    write("qa.jsonl", [{"question": first_words(LONG, 7), "answer": first_words(LONG, 7, start=7)}])
    path = write("a.jsonl", [LONG, SHORT])
    with pytest.raises(TokprepError, match=r"found: question, answer.*set transform\.decontaminate\.text_key"):
        build(path, transform=[Decontaminate(path="qa.jsonl")])
    both = Decontaminate(path="qa.jsonl", text_key=["question", "answer"])
    assert texts_in(build(path, transform=[both])) == [SHORT]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (b"", "could match nothing: it has 0 item"),
        (["too short", ""], "could match nothing: it has 2 item"),
        (b'{"text": "sound"}\nbroken\n', r"Cannot read the benchmarks: .*items.jsonl, line 2"),
    ],
)
def test_a_benchmark_that_protects_nothing_or_is_damaged_is_refused(items, message):
    with pytest.raises(TokprepError, match=message):
        build(write("a.jsonl", SAMPLE), transform=[Decontaminate(path=write("items.jsonl", items))])
    assert not list(Path().glob("out/*.npy"))


def test_another_benchmark_at_the_same_path_is_another_job_also_for_the_cache():
    path, transform = write("a.jsonl", [LONG, SHORT]), [Decontaminate(path=write("items.jsonl", [LONG]))]
    assert texts_in(build(path, transform=transform, cache_dir="cache")) == [SHORT]
    write("items.jsonl", [SHORT])
    with pytest.raises(TokprepError, match=r"transform\.decontaminate\.contents was"):
        build(path, transform=transform)
    assert texts_in(build(path, "other", transform=transform, cache_dir="cache")) == [LONG]


def assert_words_are_those_of_a_pattern(texts):
    expected = [re.findall(r"[河水今天か]|[^\W_河水今天か]+", text.casefold()) for text in texts]
    hashes, offsets = words_of([text.encode() for text in texts])
    assert [stop - start for start, stop in pairwise(offsets)] == list(map(len, expected))
    pairs = set(zip((word for words in expected for word in words), hashes.tolist(), strict=True))
    assert len(pairs) == len({word for word, _ in pairs}) == len({number for _, number in pairs})


@given(st.lists(st.text("aAbéÉяЯσΣς7河水か🙂_-’。 \n\0\u00a0", max_size=12), max_size=6))
def test_words_are_those_that_a_regular_expression_finds(texts):
    assert_words_are_those_of_a_pattern(texts)


def test_words_of_long_texts():
    assert_words_are_those_of_a_pattern([" ".join(make_texts(2000)), "." * 100_000, *make_texts(500, seed=1)])
