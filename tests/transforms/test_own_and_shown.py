"""A user's own transform, and what plan, inspect and verify make of transforms."""

import logging
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.manual import arguments_of, example
from tests.support import (
    ROOT,
    build,
    cli,
    inspect,
    job,
    make_texts,
    manifest_of,
    plan,
    slow,
    texts_in,
    verify,
    wait_for,
    write,
)
from tests.transforms.planting import SAMPLE, removed_in
from tokprep import TokprepError
from tokprep.actions.html import write_page
from tokprep.cli.views import inspect_text
from tokprep.sources import Files
from tokprep.transforms import Dedup, Function, Length


def shortened(text, to=5):
    return text[:to].strip() or None


@slow
def test_the_filter_of_the_docs_plugs_in_by_target():
    write("my_filters.py", example("extending.md", "python", "Transforms").encode())
    write("data/a.jsonl", ["letters 123", "12345 x", "letters 123", "words"])
    line = example("extending.md", "sh", "Transforms").strip()
    line = line.replace("tokprep", f"{sys.executable} {ROOT / 'run.py'}") + " tokenizer=bytes output_dir=out"
    assert "1 by letters (25.0%), 1 by dedup (25.0%)" in subprocess.check_output(line, shell=True, text=True)
    assert texts_in("out") == ["letters 123", "words"]
    assert "is intact" in cli("action=verify", "output_dir=out").stdout
    assert "If you trust it" in cli("reproduce=out", ok=False).stderr


def test_a_function_changes_and_drops_texts_and_its_arguments_are_part_of_the_identity():
    path = write("a.jsonl", ["river stone", "     gone", "été", "river bank"])
    folder = build(path, transform=[shortened, Dedup()])
    assert texts_in(folder) == ["river", "été"]
    (source,) = manifest_of(folder)["sources"]
    assert (source["removed"], source["changed"]) == ({"shortened": 1, "dedup": 1}, {"shortened": 1})
    assert verify(folder, 1)["sound"]
    assert job(path, transform=[shortened, Dedup()]).run().was_finished
    with pytest.raises(TokprepError, match=r"transform\.shortened\.to was"):
        build(path, transform=[partial(shortened, to=7), Dedup()])


@pytest.mark.parametrize(("function", "cause"), [(lambda text: 1 / 0, "ZeroDivisionError"), (len, "not a text")])
def test_a_function_that_fails_is_named_with_the_record(function, cause):
    with pytest.raises(TokprepError, match=f"failed on .*a.jsonl, record 1: .*{cause}"):
        build(write("a.jsonl", ["a"]), transform=[function])


class Impatient(Function):
    _stall_seconds = 0.05


def waits_for_the_warning(text):
    return text != "slow" or wait_for(lambda: "record 2" in Path("log").read_text())


def backtracks(text):
    return text != "slow" or not re.fullmatch("(a+)+b", "a" * 24)


@pytest.mark.thinned
@pytest.mark.parametrize("function", [waits_for_the_warning, backtracks])
def test_a_function_that_stalls_is_named_with_the_record_and_may_go_on(function, monkeypatch):
    with open("log", "w") as file:
        monkeypatch.setattr(logging.getLogger("tokprep"), "handlers", [logging.StreamHandler(file)])
        folder = build(write("a.jsonl", ["quick", "slow", "last"]), transform={"mine": Impatient(function)})
    assert re.search(r"The transform mine has been on .*a.jsonl, record 2 for", Path("log").read_text())
    assert texts_in(folder) == ["quick", "slow", "last"]


@pytest.mark.thinned
@pytest.mark.parametrize("shuffle", ["none", "global"])
def test_removed_documents_keep_their_fields_also_where_a_whole_file_goes(shuffle, shrink):
    shrink(small_file_bytes=0, temporary_block_bytes=1)
    files = {"a": SAMPLE[:3], **{f"b{number:02}": ["<b>\x1b"] for number in range(30)}, "c": SAMPLE[2:4]}
    for name, texts in files.items():
        write(f"d/{name}.jsonl", [{"id": f"{name}-{n}", "text": text} for n, text in enumerate(texts, 1)])
    folder = build(Files(path="d", keep=["id"]), transform=[Length(min_chars=9), Dedup()], shuffle=shuffle)
    assert [line["kept"]["id"] for line in removed_in(folder)] == [*(f"b{n:02}-1" for n in range(30)), "c-1"]
    found = inspect(folder, "train", None, None)
    write_page(Path("page.html"), found, [])
    shown, page = inspect_text(found, whole_rows=False), Path("page.html").read_text()
    assert "b00.jsonl, record 1: 4 characters, against min_chars=9\n    · id: b00-1\n    <b>\\x1b" in shown
    assert f"a copy of an earlier document, {Path('d/a.jsonl').absolute()}, record 3" in shown
    assert r"&lt;b&gt;\x1b" in page and "id: c-1" in page


def test_the_plan_estimates_what_a_sample_can_tell():
    texts = make_texts(400)
    one = job(write("a.jsonl", texts), transform=[Length(min_chars=150), Dedup()])
    kept, found = [text for text in texts if len(text) >= 150], plan(one)
    assert found["sources"][0]["removed"] == {"length": pytest.approx(1 - len(kept) / 400, abs=0.02), "dedup": None}
    assert found["tokens"] == pytest.approx(sum(len(text.encode()) + 1 for text in kept), rel=0.03)


@slow
def test_the_command_of_the_docs_and_reproducing_it():
    write("data/a.jsonl", [SAMPLE[0] * 2, "short", SAMPLE[1] * 2, SAMPLE[0] * 2])
    write("benchmarks/test.jsonl", [SAMPLE[1]])
    line = example("transforms.md", "sh")
    cli(*arguments_of(line), "tokenizer=bytes", "output_dir=out")
    assert texts_in("out") == [SAMPLE[0] * 2]
    assert [line["transform"] for line in removed_in("out")] == ["length", "decontaminate", "dedup"]
    assert "the ids match" in cli("reproduce=out", "output_dir=again").stdout
