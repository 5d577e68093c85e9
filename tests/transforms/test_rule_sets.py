"""The four rule sets, against worked examples and against datatrove's own filters."""

import random
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.support import FULL, build, byte_ids, job, manifest_of, needs, plan, texts_in, verify, write
from tests.transforms.planting import removed_in
from tokprep import TokprepError
from tokprep.sources import Tokens
from tokprep.transforms import C4, Dedup, FinewebLines, GopherQuality, GopherRepetition
from tokprep.transforms.ngram_bounds import DUPLICATE_SIZES, TOP_SIZES, NgramBounds
from tokprep.transforms.splitter import Splitter

NOUNS = [f"{first}{second}ra" for first in ("ba", "ko", "mi", "tu", "le", "so", "ni", "da") for second in "bcdfghjklm"]
FIVE_SENTENCES = [f"This is the {noun} sentence." for noun in NOUNS[:5]]
FRENCH_LIMITS = {  # The layout is that of FineWeb-2's files. The numbers are made up.
    "dup_line_frac": 0,
    "top_n_grams": [[2, 0.3], [3, 0.3], [4, 0.3]],
    "dup_n_grams": [[5, 0.2]],
    "line_punct_thr": -1,
    "new_line_ratio": 0.2,
    "min_avg_word_length": 2,
    "max_avg_word_length": 11,
    "max_non_alpha_words_ratio": 0.7,
    "stopwords": ["l'", "de", "的", "是"],
    "language_score": 0.8,
}
RULES_BY_REASON = {
    "dup_para_frac": "max_duplicate_paragraphs",
    "dup_para_char_frac": "max_duplicate_paragraph_chars",
    "dup_line_frac": "max_duplicate_lines",
    "dup_line_char_frac": "max_duplicate_line_chars",
    **{f"top_{size}_gram": f"max_top_{size}_gram_chars" for size in (2, 3, 4)},
    **{f"duplicated_{size}_n_grams": f"max_duplicate_{size}_gram_chars" for size in range(5, 11)},
    "gopher_short_doc": "min_words",
    "gopher_long_doc": "max_words",
    "gopher_below_avg_threshold": "min_mean_word_chars",
    "gopher_above_avg_threshold": "max_mean_word_chars",
    "gopher_too_many_hashes": "max_hashes_per_word",
    "gopher_too_many_ellipsis": "max_ellipses_per_word",
    "gopher_too_many_bullets": "max_bullet_lines",
    "gopher_too_many_end_ellipsis": "max_ellipsis_lines",
    "gopher_below_alpha_threshold": "min_words_with_letter",
    "gopher_enough_stop_words": "min_stop_words",
    "lorem_ipsum": "drop_lorem_ipsum",
    "curly_bracket": "drop_curly_brackets",
    "too_few_sentences": "min_sentences",
    "empty": "blank",
    "line_punct_ratio": "min_sentence_lines",
    "short_line_ratio": "max_short_lines",
    "char_dup_ratio": "max_duplicate_line_chars",
    "list_ratio": "max_breaks_per_word",
}


def results(texts, transform, **settings):
    """Return for each text the rule that removes it, or else the text that is written."""
    folder = build(write("in.jsonl", texts), transform=[transform], overwrite=True, workers=1, **settings)
    rules = {line["record"]: line["rule"] for line in removed_in(folder)} if Path("out/removed.log").exists() else {}
    kept = iter(texts_in(folder))
    return [rules.get(number) or next(kept) for number in range(1, len(texts) + 1)]


def limits_file(name):
    return write(name, yaml.safe_dump(FRENCH_LIMITS).encode())


def odd_pages(count):
    """Make pages that lie around the limits: each has its own vocabulary, signs, line lengths and repetitions."""
    generator = random.Random(0)
    signs = [
        "#",
        "...",
        "…",
        ",",
        "1",
        "[2]",
        "[edit]",
        "{",
        "JavaScript",
        "Lorem Ipsum",
        "use cookies",
        "é",
        "中",
        "•",
    ]
    pages = [" \n "]
    for _ in range(count):
        vocabulary = generator.sample(NOUNS, generator.choice([8, 80, 80])) + ["the", "and"] * generator.randint(0, 2)
        vocabulary += generator.choice([[], [], ["a", "ab", "b"] * 60, ["unpronounceablenesses"] * 90])
        vocabulary += [generator.choice(signs)] * generator.choice([0, 1, 30])
        opening = generator.choice(["", "", "", " - "])
        endings = generator.choice([["."], [""], [".", "", '."', "\r", "! "], ["...", "."]])
        most_words = generator.choice([2, 5, 12, 30])
        lines = []
        for _ in range(generator.randint(1, 30)):
            words = generator.choices(vocabulary, k=generator.randint(1, most_words))
            lines.append(opening + " ".join(words) + generator.choice(endings))
        for _ in range(generator.choice([0, 0, 1, 3, 9])):
            lines.append(generator.choice(lines) + generator.choice(["", "", " " + generator.choice(NOUNS)]))
        pages.append(generator.choice(["\n", "\n", "\n\n", "\n\n\n\n"]).join(lines) + generator.choice(["", "\n"]))
    return pages


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("ours", "name", "settings", "fewest_rules"),
    [
        (GopherRepetition(), "GopherRepetitionFilter", {}, 9),
        (GopherQuality(max_words=300), "GopherQualityFilter", {"max_doc_words": 300}, 10),
        (FinewebLines(), "FineWebQualityFilter", {}, 5),
        (C4(min_sentences=1), "C4QualityFilter", {"filter_no_terminal_punct": False, "min_num_sentences": 1}, 3),
        (C4(min_sentences=1, cut_unfinished_lines=True), "C4QualityFilter", {"min_num_sentences": 1}, 3),
    ],
)
def test_given_the_same_words_datatrove_has_the_same_reasons_and_texts(ours, name, settings, fewest_rules, monkeypatch):
    theirs = getattr(needs("datatrove.pipeline.filters"), name)(**settings)
    module = needs(type(theirs).__module__)
    monkeypatch.setattr(module, "split_into_words", lambda text, _: Splitter().split(text), raising=False)
    monkeypatch.setattr(module, "split_into_sentences", lambda line, _: [line], raising=False)
    pages = odd_pages(3000 if FULL else 500)
    expected = []
    for page in pages:
        document = needs("datatrove.data").Document(page, "id")
        verdict = theirs.filter(document)
        expected.append((document.text or "no_lines") if verdict is True else RULES_BY_REASON[verdict[1]])
    assert results(pages, ours) == expected
    assert len(set(expected) & set(RULES_BY_REASON.values())) >= fewest_rules


def test_no_bound_is_below_what_datatrove_counts():
    theirs = needs("datatrove.pipeline.filters.gopher_repetition_filter")
    generator = random.Random(0)
    # Runs of these words are often equal once they are joined, though they are cut at other places.
    vocabulary = ["a", "aa", "aaa", "aaaaaaa", "ab", "b", "中"]
    recut = [" ".join(generator.choices(vocabulary, k=generator.randrange(60))) for _ in range(200)]
    texts = recut + odd_pages(50)
    bounds = NgramBounds(Splitter().table(texts))
    for number, text in enumerate(texts):
        words = Splitter().split(text)
        for size in TOP_SIZES:
            ngrams = theirs.get_n_grams(words, size)
            assert not ngrams or bounds.max_characters[size][number] >= theirs.find_top_duplicate(ngrams)
        for size in DUPLICATE_SIZES:
            assert bounds.max_characters[size][number] >= theirs.find_all_duplicate(words, size)


def test_paragraphs_count_as_copies_although_only_stripping_makes_them_equal():
    paragraph = " ".join(NOUNS[:40])
    assert (
        results([f" {paragraph}\n\n{paragraph}", " ".join(NOUNS)], GopherRepetition())[0] == "max_duplicate_paragraphs"
    )


@pytest.mark.parametrize(
    ("text", "spacy_words"),
    [
        ("Don't stop... It's Mr. Smith's", "Do n't stop ... It 's Mr. Smith 's"),
        ("well-known e.g. (3.14, 1,000).", "well - known e.g. ( 3.14 , 1,000 ) ."),
        ("a_b x=y --- *** --help", "a_b x = y --- * * * --help"),
        ("“Été\u00a0naïf,” 1+2", "“ Été naïf , ” 1 + 2"),
    ],
)
def test_the_words_are_those_of_spacy(text, spacy_words):
    assert Splitter().split(text) == spacy_words.split()


def test_a_long_text_is_split_in_pieces_to_the_same_words():
    sentence = "Don't ask Dr. Lee (well-known)... "
    assert Splitter().split(sentence * 20_000) == Splitter().split(sentence) * 20_000


@pytest.mark.parametrize("transform", [GopherRepetition(), FinewebLines()])
def test_an_empty_document_among_stored_tokens_is_removed(transform):
    text = " ".join(NOUNS) + "."
    np.array(byte_ids([text, "", text]), np.uint16).tofile("a.bin")
    folder = build(Tokens(path="a.bin", dtype="uint16"), transform=[transform])
    assert texts_in(folder) == [text, text]
    assert [line["rule"] for line in removed_in(folder)] == ["blank"]


def test_c4_finds_its_phrases_in_any_case():
    kept = "\n".join(FIVE_SENTENCES)
    assert results([f"{kept}\nThis site uses COO\N{KELVIN SIGN}IES."], C4()) == [kept]


def test_a_value_at_a_limit_passes():
    fifty, eighty = (" ".join(["the", "and", *NOUNS[: count - 2]]) for count in (50, 80))
    texts = [
        fifty,
        fifty.rpartition(" ")[0] + " .",
        eighty + " ," * 20,
        eighty + " ," * 21,
        fifty.replace("and", "the"),
    ]
    assert results(texts, GopherQuality()) == [fifty, "min_words", texts[2], "min_words_with_letter", "min_stop_words"]
    assert removed_in("out")[0]["reason"] == "words: 49, against min_words=50"
    assert (
        results(texts, GopherQuality(min_words=None, max_words="1k", min_words_with_letter=0, stop_words=NOUNS[:2]))
        == texts
    )


@pytest.mark.parametrize(
    ("text", "characters"),
    [("a b c d e " * 2, 5), ("a b c d e f " * 2, 5), ("a " * 12, 10), ("ab c d e f a bc d e f", 6)],
)
def test_repeated_ngrams_are_compared_without_spaces_and_do_not_overlap(text, characters):
    only_5_grams = dict.fromkeys(GopherRepetition.rules) | {"max_duplicate_5_gram_chars": 0.01}
    results([text, "kept"], GopherRepetition(**only_5_grams))
    assert f": {characters / len(text):.6g}, against" in removed_in("out")[0]["reason"]


def test_c4_counts_sentences_within_lines_and_verify_replays_its_changes():
    five = "\n".join(FIVE_SENTENCES)
    cases = {
        " ".join(FIVE_SENTENCES): " ".join(FIVE_SENTENCES),
        " ".join(FIVE_SENTENCES[:4]): "min_sentences",
        'Ask Mr. Lee. "Why?" He is out! So go. Now.': 'Ask Mr. Lee. "Why?" He is out! So go. Now.',
        "Ask Mr. Lee or Dr. Kim at 3.14. Go. Now. Fast.": "min_sentences",
        f"{five}\nf() {{": five,
        f"{five}\njavascript f() {{": five,
        f"{five}\nint f() {{": "drop_curly_brackets",
        f"{five}\nSee [1] [2]\nuse x[0] here\n\n{'x' * 1001} b c": f"{five}\nSee  \nuse x here",
    }
    assert results(list(cases), C4()) == list(cases.values())
    assert verify("out", 1)["sample"].startswith("5 segments encoded again")


def test_a_language_file_gives_the_limits_and_the_splitter_and_a_typed_key_wins():
    french = "l'homme de " + " ".join(NOUNS[:50]) + " ," * 15
    path = limits_file("fra_Latn.yml")
    english = "the and " + " ".join(NOUNS)
    assert results([french, english], GopherQuality(limits=path)) == [french, "min_stop_words"]
    stricter = GopherQuality(limits=path, min_words_with_letter=0.8, min_stop_words=None)
    assert results([french, english], stricter) == ["min_words_with_letter", english]
    repeated_lines = "\n".join([" ".join(NOUNS), "a", "a", "a"])  # The file's 0 turns that rule off.
    assert results([repeated_lines], GopherRepetition(limits=path)) == [repeated_lines]
    assert results(["{ a b"], C4(limits=path)) == ["{ a b"]
    assert "c4 does nothing" in manifest_of("out")["warnings"][0]

    path.write_text(path.read_text().replace("0.7", "0.6"))
    with pytest.raises(TokprepError, match=r"transform\.c4\.contents"):
        build("in.jsonl", transform=[C4(limits=path)])


def test_chinese_is_segmented():
    text = "今天的天气是很好。" * 10  # It has five words and a full stop in each sentence, or more.
    assert results([text, text[:-36]], GopherQuality(limits=limits_file("cmn_Hani.yml"), min_mean_word_chars=1)) == [
        text,
        "min_words",
    ]


@pytest.mark.parametrize(
    ("settings", "lang", "message"),
    [
        ({}, "th", "whose script has no spaces"),
        ({}, "zh", r"limits to FineWeb-2's file for that language, such as cmn_Hani\.yml"),
        ({"limits": "jpn_Jpan.yml"}, None, "whose script has no spaces"),
        ({"limits": "mine.yml"}, None, "has to be named after its language"),
        ({"limits": "deu_Latn.yml"}, None, "is not one of FineWeb-2's files"),
        ({"limits": "spa_Latn.yml"}, None, "is not a file"),
        ({"min_words_with_letter": 80}, None, "is not a share from 0 to 1"),
        ({"min_words": "many"}, None, "is not a number"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(settings, lang, message):
    limits_file("jpn_Jpan.yml"), limits_file("mine.yml"), write("deu_Latn.yml", b"<html>")
    with pytest.raises(TokprepError, match=message):
        build(write("a.jsonl", ["a"]), transform=[GopherQuality(**settings)], lang=lang)
    assert not Path("out").exists()


def test_removals_are_counted_by_rule_and_a_rule_that_takes_most_is_named():
    prose = "the and " + " ".join(NOUNS)
    manual = [prose + " =" * (30 + number) for number in range(4)]
    one = job(write("a.jsonl", [prose, "short", "short", *manual]), transform=[Dedup(), GopherQuality()], lang="de")
    assert "loses 57% of the documents that reach gopher_quality" in plan(one)["sources"][0]["warnings"][1]
    manifest = manifest_of(one.run().folder)
    assert manifest["sources"][0]["rules"] == {"gopher_quality": {"min_words_with_letter": 4, "min_words": 1}}
    other_language, main_rule = manifest["warnings"]
    assert "such as deu_Latn.yml" in other_language
    assert "67% of the documents that reach gopher_quality to one rule, min_words_with_letter" in main_rule
    assert "set transform.gopher_quality.min_words_with_letter=null" in main_rule
    with pytest.raises(TokprepError, match="gopher_quality, which removed most by min_words,"):
        build(write("b.jsonl", ["short"]), "other", transform=[GopherQuality()])
