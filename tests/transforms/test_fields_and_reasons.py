"""A user's function that reads a document's fields or gives reasons, and what a plan shows of it."""

import zipfile
from pathlib import Path

import pytest

from tests.manual import arguments_of, example
from tests.support import build, ids_in, job, manifest_of, needs, plan, slow, texts_in, write
from tests.transforms.planting import removed_in
from tokprep import Job, TokprepError
from tokprep.cli.views import plan_text
from tokprep.sources import Files
from tokprep.transforms import Drop


def run_recipe(heading, module, monkeypatch):
    """Save the Python code under a heading of the manual, and run the command that follows it."""
    write(f"{module}.py", example("extending.md", "python", heading).encode())
    monkeypatch.syspath_prepend(Path.cwd())
    arguments = arguments_of(example("extending.md", "sh", heading))
    return Job.from_overrides([*arguments, "tokenizer=bytes", "output_dir=out"]).run().folder


@slow
def test_the_recipe_for_code_puts_each_path_in_front(monkeypatch):
    write("repos/a/main.py", b"print(1)\n")
    write("repos/b/data.py", b"x" * 1001)
    folder = run_recipe("Fields and reasons", "my_code", monkeypatch)
    assert ids_in(folder) == [257, *b"a/main.py\nprint(1)\n", 256]
    assert manifest_of(folder)["sources"][0]["rules"] == {"code": {"long lines": 1}}


def test_the_recipe_for_a_filter_of_datatrove_counts_its_reason(monkeypatch):
    needs("datatrove.pipeline.filters")
    long = "\n".join(["word " * 50] * 3)
    write("data/a.jsonl", ["short", long])
    folder = run_recipe("A filter of datatrove", "my_datatrove", monkeypatch)
    assert texts_in(folder) == [long]
    assert [(line["rule"], line["reason"]) for line in removed_in(folder)] == [("< 3 paragraphs", "< 3 paragraphs")]


def with_fields(text, fields):
    return f"{text} {fields}"


def test_each_document_gets_its_own_fields(shrink):
    shrink(chunk_entries=3)
    records = [{"text": "a", "m": {"n": 1}}, {"text": None}, {"text": ["b", "c"], "m": {"n": [2]}}, {"text": "d"}]
    write("d/a.jsonl", records)
    write("d/sub/b.txt", b"e")
    with zipfile.ZipFile("c.zip", "w") as archive:
        archive.writestr("src/c.txt", "f")
    source = Files(path=["d", "c.zip"], keep=["m.n"], join=None)
    assert texts_in(build(source, transform=[with_fields])) == [
        *("a {'m.n': 1}", "b {'m.n': [2]}", "c {'m.n': [2]}", "d {}"),
        *("e {'path': 'd/sub/b.txt'}", "f {'path': 'src/c.txt'}"),
    ]
    by_line = Files(path="d/sub", document_per="line")
    assert texts_in(build(by_line, "lines", transform=[with_fields])) == ["e {}"]
    with pytest.raises(TokprepError, match=r"KeyError.*only what source\.keep names, here: m\.n"):
        build(source, "other", transform=[lambda text, fields: fields["url"]])


def judge(text, fields):
    verdicts = {"a": Drop("spam"), "b": (False, "spam"), "c": (True, "fine"), "d": False, "e": Drop("é" * 40)}
    return verdicts.get(text, f"{text} [{fields['id']}]")


def test_reasons_are_counted_and_the_plan_shows_them_with_examples_and_changes():
    write("a.jsonl", [{"text": text, "id": number} for number, text in enumerate([*"abcde", "f\x1b", "g", "h"])])
    one = job(Files(path="a.jsonl", keep=["id"]), transform=[judge])
    shown = plan_text(plan(one))
    assert "  Removes 25.0% by spam\n    spam; id: 0\n      a\n    spam; id: 1\n      b\n" in shown
    assert "  Changes 37.5%\n    before  f\\x1b\n    after   f\\x1b [5]\n" in shown
    (source,) = manifest_of(one.run().folder)["sources"]
    assert (source["removed"], source["rules"]) == ({"judge": 4}, {"judge": {"spam": 2, "é" * 32: 1}})


def test_only_so_many_reasons_are_counted_by_name():
    texts = [str(number) for number in range(60)]
    folder = build(
        write("a.jsonl", [*texts, "0", "kept"]), transform={"mine": lambda text: text == "kept" or Drop(text)}
    )
    by_rule = {"other reasons": 10, "0": 2} | dict.fromkeys(texts[1:50], 1)
    assert manifest_of(folder)["sources"][0]["rules"] == {"mine": by_rule}
    assert [line["rule"] for line in removed_in(folder)] == [*texts, "0"]
