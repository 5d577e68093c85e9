"""Copies and near copies that are planted in real text go, and nothing else does."""

import random
from collections import Counter

import numpy as np
import pytest

from tests.support import build, byte_ids, job, make_texts, manifest_of, texts_in, write
from tests.transforms.planting import CHINESE, ENGLISH, FRENCH, SAMPLE, matches_in, mix, removed_in, restyled
from tokprep import TokprepError
from tokprep.transforms import Dedup, Length, NearDedup
from tokprep.transforms.duplicates import band_keys


@pytest.mark.parametrize("per_file", [False, True])
def test_the_first_of_some_exact_copies_stays(per_file):
    write("d/a.jsonl", [*ENGLISH, ENGLISH[2], *FRENCH])
    write("d/b.jsonl", [FRENCH[0], ENGLISH[2]])
    write("d/c.jsonl", [*CHINESE, CHINESE[0], ENGLISH[0] + " "])
    folder = build("d", transform=[Dedup()], per_file=per_file)
    written = sorted(np.load(path).tolist() for path in folder.glob("*.npy"))
    files = [[*ENGLISH, *FRENCH], [*CHINESE, ENGLISH[0] + " "]]
    assert written == (sorted(map(byte_ids, files)) if per_file else [byte_ids(files[0] + files[1])])
    assert matches_in(folder) == {("a", 11): ("a", 3), ("b", 1): ("a", 12), ("b", 2): ("a", 3), ("c", 9): ("c", 1)}
    (source,) = manifest_of(folder)["sources"]
    assert (source["removed"], source["read"]["documents"], source["read"]["records"]) == ({"dedup": 4}, 27, 31)


def test_near_copies_go_and_texts_that_only_overlap_stay():
    near = [restyled(ENGLISH[0]), ENGLISH[1] + " Enjoy!", "Lu : " + FRENCH[0], CHINESE[0][1:], restyled(CHINESE[1])]
    staying = [*SAMPLE, ENGLISH[3][:60] + ENGLISH[4][-60:], "one two", "two one", "...", "!!!"]
    folder = build(write("a.jsonl", [*staying, *near, "One, two.", "..."]), transform=[NearDedup()])
    assert texts_in(folder) == staying
    assert [record for _, record in matches_in(folder).values()] == [1, 2, 11, 19, 20, 28, 30]


def test_a_near_copy_of_a_removed_one_goes_but_a_later_bridge_joins_nothing():
    """With 2 rows in 200 bands, texts that share half of one's words are sure to meet."""
    first, second = (" ".join(f"{letter}{n}" for n in range(50)) for letter in "ab")
    near = [NearDedup(bands=200, rows=2)]
    assert texts_in(build(write("a.jsonl", [first, second, f"{first} {second}"]), transform=near)) == [first, second]
    assert texts_in(build(write("b.jsonl", [first, f"{first} {second}", second]), "b", transform=near)) == [first]


def test_a_threshold_chooses_how_similar_copies_are():
    words = [f"w{number}" for number in range(204)]
    texts = [" ".join(words[:count]) for count in (204, 154, 54)]  # They share 75% and 25% of the first's 5-grams.
    path = write("a.jsonl", texts)
    assert texts_in(build(path, "loose", transform=[NearDedup(threshold=0.5)])) == texts[::2]
    assert texts_in(build(path, "strict", transform=[NearDedup(threshold=0.95)])) == texts
    for settings in ({"threshold": 80}, {"threshold": 0.8, "bands": 20}):
        with pytest.raises(TokprepError, match=r"transform\.near_dedup\.threshold"):
            NearDedup(**settings)


@pytest.mark.parametrize("similarity", [0.3, 0.5, 0.7, 0.8, 0.9])
def test_pairs_share_a_band_as_often_as_theory_says(similarity):
    generator, shared = random.Random(0), round(100 * similarity)
    words = [[f"{generator.getrandbits(40):x}" for _ in range(104)] for _ in range(1000)]  # 100 5-grams
    wholes, starts = (band_keys([" ".join(one[:n]).encode() for one in words], 5, 14, 8) for n in (104, shared + 4))
    chance = 1 - (1 - similarity**8) ** 14
    assert abs((wholes == starts).any(axis=1).mean() - chance) < 3.5 * (chance * (1 - chance) / 1000) ** 0.5
    assert not np.isin(wholes[:500], starts[500:]).any()


def test_a_texts_keys_do_not_depend_on_its_neighbours():
    texts = [text.encode() for text in ["a", " ".join(make_texts(3000)), "?", *SAMPLE]]
    assert band_keys(texts, 5, 14, 8).tolist() == [band_keys([text], 5, 14, 8)[0].tolist() for text in texts]


def test_the_order_of_the_transforms_counts():
    path = write("a.jsonl", ["One, two, three!!!", "one two three", "ONE TWO THREE", "four"])
    short = Length(max_chars=15)
    assert texts_in(build(path, "a", transform=[short, NearDedup()])) == ["one two three", "four"]
    assert texts_in(build(path, "b", transform=[NearDedup(), short])) == ["four"]
    assert [line["transform"] for line in removed_in("b")] == ["length", "near_dedup", "near_dedup"]
    assert texts_in(build(path, "c", transform=[str.lower, Dedup()])) == ["one, two, three!!!", "one two three", "four"]
    assert len(texts_in(build(path, "d", transform=[Dedup(), str.lower]))) == 4


@pytest.mark.thinned
@pytest.mark.parametrize("shuffle", ["none", "window", "global"])
def test_budgets_and_shares_count_what_is_kept_and_repeats_are_no_copies(shuffle):
    web, books = ([f"{name} {n:05}" for n in range(count)] for name, count in (("web", 400), ("lit", 25)))
    write("web.jsonl", [text for text in web for _ in range(3)])
    write("books.jsonl", [*books, "x", *books[:5], *web[:70]])
    source, transform = mix(web={"weight": 3}, books={"max_epochs": 4}), [Length(min_chars=2), Dedup()]
    folder = build(source, transform=transform, max_tokens=4000, shuffle=shuffle)
    written = Counter(texts_in(folder))
    assert [written[text] for text in books] == [4] * 25
    assert Counter(written[text] for text in web) == {1: 300, 0: 100}
    sources = manifest_of(folder)["sources"]
    assert [source["tokens"] for source in sources] == [3000, 1000]
    assert [source["removed"] for source in sources] == [{"length": 0, "dedup": 800}, {"length": 1, "dedup": 75}]
    assert Counter(line["source"] for line in removed_in(folder)) == {"web": 800, "books": 76}


def test_parts_are_refused_with_the_way_to_spread_the_work():
    with pytest.raises(TokprepError, match=r"Set parts=1, and resources\.tasks=2"):
        job("a.jsonl", transform=[NearDedup()], parts=2)
