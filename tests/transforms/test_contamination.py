"""Documents that hold a benchmark's item go, and nothing else does."""

import csv
import json
import re
from dataclasses import fields
from itertools import chain, combinations, pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.manual import arguments_of, example
from tests.support import build, cli, make_texts, manifest_of, slow, texts_in, write
from tests.transforms.planting import CHINESE, ENGLISH, FRENCH, SAMPLE, matches_in, removed_in, restyled
from tokprep import TokprepError
from tokprep.sources import Files
from tokprep.transforms import Decontaminate
from tokprep.transforms.base import Context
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
    assert re.match(r"1 of 4 benchmark items have under 8 words, and are unprotected.*en.jsonl, record 3\. ", warning)
    assert warning.endswith("name more of their fields in transform.decontaminate.text_key.")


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


QUESTION = "Which lamp marks the harbour mouth on a foggy night?"
OTHER_QUESTION = "How many crates fit on the lower deck of the ferry?"
PAGES = [f"Pub quiz. {QUESTION} Nobody knew.", "A page about gulls."]


def caught(pages, saved_settings=None, **settings):
    """The indexes of the pages that would be removed."""
    ready = Decontaminate(**settings).prepared(Context("decontaminate", None, saved_settings))
    return set(ready._phrases.find(words_of([page.encode() for page in pages])).documents.tolist())


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_question_is_protected_on_its_own_and_with_a_later_field(suffix):
    import pyarrow as pa
    import pyarrow.parquet as pq

    items = [
        {"question": QUESTION, "choices": ["the green one", "the red one"], "answer": "green"},
        {"question": "Who rang the harbour bell?", "choices": ["a cook", OTHER_QUESTION], "answer": "the old pilot"},
    ]
    write("quiz.jsonl", items)
    pq.write_table(pa.Table.from_pylist(items), "quiz.parquet")
    pages = [*PAGES, OTHER_QUESTION, "Who rang the harbour bell? The old pilot.", "Who rang the harbour bell? A cook."]
    assert caught(pages, path=f"quiz.{suffix}", text_key=["question", "choices", "answer"]) == {0, 2, 3}
    assert caught(pages, path=f"quiz.{suffix}", text_key=["question", "choices", "answer"], join=None) == {0, 2}


def phrases_by_the_rule(texts_of_fields, ngram):
    """The rule of the docs, applied to each selection of the fields in turn."""
    for count in range(1, len(texts_of_fields) + 1):
        for selection in combinations(texts_of_fields, count):
            texts = [text.split() for text in chain(*selection)]
            words = list(chain(*texts))
            yield from (words[start : start + ngram] for start in range(len(words) - ngram + 1))
            for start, stop in combinations(range(len(texts) + 1), 2):
                if 8 <= len(run := list(chain(*texts[start:stop]))) < ngram:
                    yield run


SIZES_OF_FIELDS = st.lists(st.lists(st.integers(0, 15), max_size=3), min_size=4, max_size=4)


@given(st.lists(SIZES_OF_FIELDS, min_size=1, max_size=3), st.sampled_from([8, 10, 13]), st.randoms())
def test_a_further_field_never_protects_less(sizes_of_items, ngram, random):
    numbers = iter(range(10_000))
    items = [
        {
            key: [" ".join(f"w{next(numbers)}" for _ in range(size)) for size in sizes]
            for key, sizes in zip("abcd", item, strict=True)
        }
        for item in sizes_of_items
    ]
    items.append({key: [QUESTION] for key in "abcd"})
    path = write("items.jsonl", items)
    phrases = [phrase for item in items for phrase in phrases_by_the_rule(list(item.values()), ngram)]
    pages = [" ".join(words) for phrase in phrases for words in (phrase, phrase[1:], phrase[:-1])]

    named, caught_before = [], set()
    for key in random.sample("abcd", 4):
        named = sorted([*named, key])
        expected = [phrases_by_the_rule([item[key] for key in named], ngram) for item in items]
        expected = {f" {' '.join(phrase)} " for phrase in chain(*expected)}
        spaced_pages = [f" {page} " for page in pages]
        caught_now = caught(pages, path=path, text_key=named, ngram=ngram)
        assert caught_now >= caught_before
        assert caught_now == {n for n, page in enumerate(spaced_pages) if any(text in page for text in expected)}
        caught_before = caught_now


@given(st.lists(st.integers(0, 15), min_size=1, max_size=6))
def test_a_further_list_element_never_protects_less(sizes):
    texts = [" ".join(f"w{number}x{word}" for word in range(size)) for number, size in enumerate(sizes)]
    pages = [" ".join(texts[start:stop]) for start, stop in combinations(range(len(texts) + 1), 2)]
    with_fewer = [caught(pages, path=write("a.jsonl", [{"text": some}, LONG])) for some in (texts[1:], texts[:-1])]
    with_all = caught(pages, path=write("a.jsonl", [{"text": texts}, LONG]))
    assert with_all >= with_fewer[0] | with_fewer[1]
    assert with_all == {number for number, page in enumerate(pages) if len(page.split()) >= 8}


@slow
def test_fields_that_combine_without_end_are_refused_with_advice_that_works():
    keys = [f"f{number}" for number in range(400)]
    path = write("wide.jsonl", [dict.fromkeys(keys, "word"), dict.fromkeys(keys, "") | {"f0": QUESTION}])
    with pytest.raises(TokprepError, match=r"fields combine into over .* transform\.decontaminate\.join=null"):
        caught(PAGES, path=path, text_key=keys)
    assert caught(PAGES, path=path, text_key=keys, join=None) == {0}


def test_it_has_every_key_that_says_how_to_read_files():
    own, theirs = ({key.name: key.default for key in fields(stage)} for stage in (Decontaminate, Files))
    assert theirs.keys() - own.keys() == {"keep", "train_on", "close_last_reply"}
    assert [key for key in own.keys() & theirs.keys() if own[key] != theirs[key]] == ["split"]


CHAT = [{"messages": [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "Green."}]}]
WRAPPED = json.dumps({"title": "t", "examples": [{"input": QUESTION}, {"input": OTHER_QUESTION}]}, indent=1).encode()


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("name", "content", "settings", "advice", "remedy"),
    [
        ("q.txt", f"{QUESTION}\n{OTHER_QUESTION}\n".encode(), {}, "document_per=line", {"document_per": "line"}),
        ("q.json", WRAPPED, {"text_key": "examples.input"}, "join=null", {"join": None}),
        ("q.json", WRAPPED, {"text_key": "input"}, "records=examples", {"records": "examples"}),
        ("q.csv", f"{QUESTION},green,red,A\n".encode(), {"text_key": 1}, "header=false", {"header": False}),
        ("q.csv", f"id|text\n1|{QUESTION}\n".encode(), {}, "delimiter=|", {"delimiter": "|"}),
        ("q.jsonl", CHAT, {}, "chat=true", {"chat": True}),
        ("q.jsonl", [QUESTION], {"max_document_bytes": 20}, "max_document_bytes", {"max_document_bytes": "1k"}),
        ("q.txt", f"{QUESTION} é".encode("cp1252"), {"ngram": 9}, "encoding=cp1252", {"encoding": "cp1252"}),
        ("q.txt", f"{QUESTION} é".encode("cp1252"), {}, "on_error=replace", {"on_error": "replace"}),
    ],
)
def test_advice_names_a_key_of_the_transform_and_works(name, content, settings, advice, remedy):
    pages, settings = write("pages.jsonl", PAGES), {"path": write(name, content), **settings}
    try:
        (message,) = manifest_of(build(pages, "first", transform={"quiz": Decontaminate(**settings)}))["warnings"]
    except TokprepError as error:
        message = str(error)
    assert f"transform.quiz.{advice}" in message and "source." not in message
    folder = build(pages, transform={"quiz": Decontaminate(**settings | remedy)})
    assert texts_in(folder) == PAGES[1:]
    assert not manifest_of(folder)["warnings"]


def test_skipped_damage_is_counted_and_filtered_records_are_no_items():
    records = [{"text": QUESTION, "set": "test"}, {"text": 7, "set": "test"}, {"text": OTHER_QUESTION, "set": "train"}]
    transform = Decontaminate(path=write("q.jsonl", records), where="set=='test'", on_error="skip")
    folder = build(write("a.jsonl", [*PAGES, OTHER_QUESTION]), transform=[transform])
    assert texts_in(folder) == [PAGES[1], OTHER_QUESTION]
    (warning,) = manifest_of(folder)["warnings"]
    assert re.match(r"1 benchmark record\(s\) are damaged, and unprotected. The first is .*q.jsonl, line 2", warning)


def test_the_command_of_the_docs_for_several_layouts():
    write("data/a.jsonl", [*PAGES, OTHER_QUESTION])
    write("arc/test.jsonl", [{"question": {"stem": QUESTION, "choices": [{"text": "green", "label": "A"}]}}])
    with write("mmlu/ships_test.csv", b"").open("w") as file:
        csv.writer(file).writerow([OTHER_QUESTION, "ten, or so", "forty", "six", "two", "B"])
    line = example("transforms.md", "sh", "Benchmarks of several layouts")
    cli(*arguments_of(line), "tokenizer=bytes", "output_dir=out")
    assert texts_in("out") == PAGES[1:]
    assert [line["transform"] for line in removed_in("out")] == ["arc", "mmlu"]


def test_settings_saved_without_the_key_join_keep_the_rule_of_joined_fields():
    path = write("quiz.jsonl", [{"question": QUESTION, "choices": ["the green one", "the red one"]}])
    pages, settings = [*PAGES, f"{QUESTION} The green one."], {"path": path, "text_key": ["question", "choices"]}
    assert caught(pages, saved_settings=settings, **settings) == {2}
    assert caught(pages, saved_settings=settings | {"join": "\n"}, **settings) == {0, 2}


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
