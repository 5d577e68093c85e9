"""`language` and `classifier`, with small models that are trained here. fastText's own `predict` is the reference."""

import json
import random
import subprocess
import sys
from pathlib import Path

import fasttext
import numpy as np
import pytest

from tests.support import build, cli, inspect, job, manifest_of, plan, slow, texts_in, write
from tests.transforms.planting import removed_in
from tokprep import Job, TokprepError
from tokprep.actions.html import write_page, write_plan_page
from tokprep.sources import Files, Mix
from tokprep.transforms import Classifier, GopherRepetition, Language

WORDS = {
    "eng_Latn": ["the", "and", "of", "river", "stone", "house", "garden", "light", "water", "morning"],
    "fra_Latn": ["le", "et", "de", "rivière", "pierre", "maison", "jardin", "lumière", "eau", "matin"],
    "cmn_Hani": ["的", "和", "河", "石", "房", "园", "光", "水", "早", "天"],
}
TRAIN = """import fasttext
settings = dict(dim=8, bucket=1000, wordNgrams=2, epoch=20, lr=0.5, thread=1, verbose=0)
for name in ("long", "short"):
    fasttext.train_supervised(f"{name}.txt", **settings).save_model(f"{name}.bin")
"""


def sentence(generator, *labels, words=12):
    return " ".join(generator.choice(WORDS[generator.choice(labels)]) for _ in range(words))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two models of the same languages: long.bin has labels such as fra_Latn, and short.bin such as fr."""
    folder = tmp_path_factory.mktemp("models")
    generator = random.Random(0)
    lines = "".join(f"__label__{label} {sentence(generator, label)}\n" for label in list(WORDS) * 70)
    (folder / "long.txt").write_text(lines)
    (folder / "short.txt").write_text(
        lines.replace("eng_Latn", "en").replace("fra_Latn", "fr").replace("cmn_Hani", "zh")
    )
    subprocess.run([sys.executable, "-c", TRAIN], cwd=folder, check=True)
    return folder


@pytest.fixture
def three():
    """A text in each language. They are in a.jsonl too."""
    texts = [sentence(random.Random(1), label).replace(" ", "\n", 2) for label in WORDS]
    write("a.jsonl", texts)
    return texts


def mixed_texts(count):
    generator = random.Random(2)
    return [sentence(generator, "eng_Latn", "fra_Latn", words=9) for _ in range(count)]


def scores_of(model, label, texts):
    loaded = fasttext.load_model(str(model))
    return np.array([dict(zip(*loaded.predict(text, k=-1), strict=True))[f"__label__{label}"] for text in texts])


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("model", "lang", "keep", "kept"),
    [
        ("long", "fr", None, [1]),
        ("short", "fra_Latn", None, [1]),
        ("long", "fr", ["zh", "eng"], [0, 2]),
        ("short", None, ["cmn_Hani", "__label__en"], [0, 2]),
    ],
)
def test_a_language_is_kept_in_whichever_spelling_the_model_has(models, three, model, lang, keep, kept):
    language = Language(model=models / f"{model}.bin", keep=keep)
    assert texts_in(build("a.jsonl", transform=[language], lang=lang)) == [three[index] for index in kept]


def test_the_model_reads_past_an_end_of_sentence_token_and_the_log_names_the_other_language(models, three):
    english, french, _ = three
    path = write("b.jsonl", [f"{english} </s> {' '.join([french] * 20)}", english])
    assert texts_in(build(path, transform=[Language(model=models / "short.bin")], lang="en")) == [english]
    assert removed_in("out")[0]["reason"].endswith("for en, against min_score=0.65; most like fr")


def test_the_plan_tells_the_threshold_that_keeps_the_best_tenth_and_the_build_counts_the_scores(models):
    texts = mixed_texts(500)
    scores = scores_of(models / "short.bin", "en", texts)
    settings = {"model": models / "short.bin", "label": "en"}
    (effect,) = plan(job(write("a.jsonl", texts), transform=[Classifier(**settings)]))["sources"][0]["effects"]
    threshold = effect["scores"]["to_keep"]["10%"]
    assert effect["rules"][0]["removed"] == pytest.approx(np.mean(scores < 0.5))

    folder = build("a.jsonl", transform=[Classifier(**settings, min_score=threshold)])
    assert texts_in(folder) == [text for text, score in zip(texts, scores, strict=True) if score >= threshold]
    assert len(texts_in(folder)) == pytest.approx(50, abs=2)
    histogram = np.histogram(scores.clip(max=1), 50, (0, 1))[0].tolist()
    assert manifest_of(folder)["sources"][0]["scores"] == {
        "classifier": {"threshold": threshold, "histogram": histogram}
    }


@slow
@pytest.mark.parametrize("action", ["plan", pytest.param("build", marks=slow)])
def test_a_sweep_has_the_removed_share(models, action):
    texts = mixed_texts(200)
    scores = scores_of(models / "short.bin", "en", texts)
    settings = [f"source.path={write('a.jsonl', texts)}", "tokenizer=bytes", "transform=[classifier]"]
    settings += [f"transform.classifier.model={models}/short.bin", "transform.classifier.label=en"]
    table = cli(*settings, f"action={action}", "transform.classifier.min_score=0.2,0.8", "-m").stdout.splitlines()[-2:]
    assert [row.split()[1] for row in table] == [f"{np.mean(scores < limit):.1%}" for limit in (0.2, 0.8)]


@slow
def test_the_reports_show_the_funnel_the_threshold_and_the_examples(models):
    texts = [f"{text} <b>" for text in mixed_texts(200)]
    kept = np.sum(scores_of(models / "short.bin", "en", texts) >= 0.8)
    one = job(write("a.jsonl", texts), transform=[Classifier(model=models / "short.bin", label="en", min_score=0.8)])
    write_plan_page(Path("planned.html"), plan(one), [])
    write_page(Path("built.html"), inspect(one.run().folder), [])
    for page in (Path("planned.html").read_text(), Path("built.html").read_text()):
        assert "<th>records read</th><td>200</td>" in page and f"<th>after classifier</th><td>{kept}</td>" in page
        assert "min_score=0.8</text>" in page and "&lt;b&gt;" in page and "<b>" not in page


def test_the_model_is_part_of_the_identity(models, three):
    write("model.bin", (models / "long.bin").read_bytes())
    build("a.jsonl", transform=[Language(model="model.bin")], lang="fr")
    write("model.bin", (models / "short.bin").read_bytes())
    with pytest.raises(TokprepError, match=r"transform\.language\.contents"):
        build("a.jsonl", transform=[Language(model="model.bin")], lang="fr")


def test_the_cache_tells_the_languages_apart(models, three):
    for lang, text in (("en", three[0]), ("fr", three[1])):
        folder = build("a.jsonl", lang, transform=[Language(model=models / "long.bin")], lang=lang, cache_dir="cache")
        assert texts_in(folder) == [text]


def test_a_remote_model_is_downloaded_once(models, three, here):
    here.plain_files["/model.bin"] = (models / "long.bin").read_bytes()
    repository = Path("hf/hub/models--owner--lid")  # This is how the Hub's client keeps what it has downloaded.
    write(repository / "refs/main", b"0" * 40)
    write(repository / f"snapshots/{'0' * 40}/model.bin", here.plain_files["/model.bin"])
    for number, url in enumerate([f"{here.url}/model.bin", f"{here.url}/model.bin", "hf://owner/lid/model.bin"]):
        assert texts_in(build("a.jsonl", f"out{number}", transform=[Language(model=url)], lang="fr")) == [three[1]]
        here.plain_files.clear()
    with pytest.raises(
        TokprepError, match=r"Cannot download hf://cis-lmu/glotlid/.* set transform.language.model=PATH"
    ):
        build("a.jsonl", transform=["language"], lang="fr")


@pytest.mark.parametrize(
    ("stage", "settings", "message"),
    [
        (Language, {}, "language needs a language to keep"),
        (Language, {"keep": "de"}, "de, in transform.language.keep, is no label of .* It has: .*fra_Latn"),
        (Language, {"keep": "fr", "min_score": 65}, "is not a probability"),
        (Classifier, {}, "Set transform.classifier.label to the label of the documents to keep: .*fra_Latn"),
        (Classifier, {"label": "hq"}, "transform.classifier.label=hq is no label"),
        (Classifier, {"model": "a.jsonl"}, "is not a fastText classifier: it has another format"),
        (Classifier, {"model": "cut.bin"}, "is not a fastText classifier: it is cut off"),
        (Classifier, {"model": "owner/name"}, "is not a file. .* write hf://OWNER/NAME/FILE"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(models, three, stage, settings, message):
    write("cut.bin", (models / "long.bin").read_bytes()[:200])
    with pytest.raises(TokprepError, match=message):
        build("a.jsonl", transform=[stage(**{"model": models / "long.bin"} | settings)])
    assert not Path("out").exists()


def test_the_fineweb_recipe_takes_wet_files_to_clean_documents(models):
    generator = random.Random(3)
    english = [*WORDS["eng_Latn"], *(f"{word}{letter}" for word in WORDS["eng_Latn"] for letter in "sdy")]
    good = "\n".join(" ".join(generator.choices(english, k=14)) + "." for _ in range(12))
    pages = {
        "https://a.example/": f"Menu\n{good}\nWrite to ann@mail.example for more.",
        "https://www.spam.example/": good,
        "https://b.example/": sentence(generator, "fra_Latn"),
        "https://c.example/": "the river stone. " * 50,
        "https://d.example/": " ".join(english[:40]),
        "https://e.example/": f"{good}\nthe garden {{ water",
        "https://f.example/": good.replace(".", ""),
        "https://g.example/": f"{good}\nWrite to bob@mail.example for more.",
    }
    header = "WARC/1.0\r\nWARC-Type: conversion\r\nWARC-Target-URI: {}\r\nContent-Length: {}\r\n\r\n{}\r\n\r\n"
    write(
        "crawl/a.warc.wet",
        "".join(header.format(url, len(text.encode()), text) for url, text in pages.items()).encode(),
    )
    write("blocked.txt", b"spam.example\n")
    settings = ["source.path=crawl", "source.keep=[url]", "transform.domains.path=blocked.txt", "output_dir=out"]
    settings += [f"transform.language.model={models}/short.bin", "sink=documents", "sink.container=jsonl"]
    Job.from_overrides(["experiment=fineweb_recipe", *settings]).run()
    assert "c4" not in Job.from_overrides(["experiment=fineweb_recipe", *settings, "~transform.c4"]).transform
    order = ["domains", "language", "gopher_repetition", "gopher_quality", "c4", "fineweb_lines", "near_dedup"]
    assert [line["transform"] for line in removed_in("out")] == order
    expected = {"text": f"{good}\nWrite to email@example.com for more.", "url": "https://a.example/"}
    assert json.loads(Path("out/train_000000.jsonl").read_text()) == expected


def warnings_of_rules(models, keep, lang):
    write("a.jsonl", ["the and of river"])
    transforms = [Language(model=models / "long.bin", keep=keep), GopherRepetition()]
    warnings = plan(job("a.jsonl", transform=transforms, lang=lang))["sources"][0]["warnings"]
    return " ".join(warning for warning in warnings if "rules for English" in warning)


def test_the_rule_sets_go_by_the_languages_that_are_kept(models):
    assert warnings_of_rules(models, ["eng_Latn"], "zh") == ""
    french = warnings_of_rules(models, ["__label__fra_Latn"], "en")
    assert "transform.language.keep is fra_Latn" in french
    assert "such as fra_Latn.yml" in french
    assert "will remove good text in fr, zh, which" in warnings_of_rules(models, ["en", "fr", "zh"], None)
    with pytest.raises(TokprepError, match=r"transform\.language\.keep is zh.*cmn_Hani\.yml"):
        warnings_of_rules(models, ["zh"], "en")


def test_the_rule_sets_ignore_the_languages_of_other_sources(models):
    path = write("a.jsonl", ["the and of river"])
    mix = Mix(sources={name: Files(path=path) for name in ("english", "chinese")})
    chinese = Language(model=models / "long.bin", keep=["zh"], sources=["chinese"])
    findings = plan(job(mix, transform=[chinese, GopherRepetition(sources=["english"])], lang="en"))
    assert "rules for English" not in str(findings)
