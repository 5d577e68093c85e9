"""A job that fails before it has made anything leaves no folder, and takes nothing else with it."""

import os
from pathlib import Path

import pytest

from tests.support import build, cli, contents, job, make_texts, slow, write
from tokprep import TokprepError
from tokprep.building.apply import Attempt, open_output
from tokprep.job import store_of
from tokprep.sources import Files

TEXTS = make_texts(300)


def refused(source, out, message, **settings):
    with pytest.raises(TokprepError, match=message):
        build(source, out, **settings)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [(TEXTS, {"text_key": "body"}, "no field named body"), ([""], {}, "No tokens"), (b"{broken\n", {}, "line 1")],
)
def test_a_refusal_while_reading_leaves_none_of_the_new_folders(content, settings, message):
    refused(Files(path=write("a.jsonl", content), **settings), "new/and/deep", message)
    assert os.listdir() == ["a.jsonl"]


def test_a_folder_that_the_user_made_stays_with_its_files():
    source = Files(path=write("a.jsonl", TEXTS), text_key="body")
    Path("empty").mkdir()
    write("noted/notes.txt", b"mine")
    for folder, names in [("empty", []), ("noted", ["notes.txt"])]:
        refused(source, folder, "body")
        assert os.listdir(folder) == names


def test_an_output_stays_unless_it_was_overwritten():
    source = Files(path=write("a.jsonl", TEXTS), text_key="body")
    before = contents(build("a.jsonl"))
    refused(source, "out", "another config")
    refused("absent.jsonl", "out", "absent", overwrite=True)
    assert contents("out") == before
    refused(source, "out", "body", overwrite=True)
    assert not Path("out").exists()


@slow
def test_finished_shards_stay(shrink):
    shrink(chunk_bytes=1000)
    write("data/a.jsonl", TEXTS)
    write("data/b.jsonl", b"{broken\n")
    refused("data", "out", "line 1", shard_tokens=500, workers=1)
    assert Path("out/train_000000.npy").exists()


def test_the_plan_stays_for_other_parts_and_for_a_job_that_has_taken_it_up():
    source = Files(path=write("a.jsonl", TEXTS), text_key="body")
    refused(source, "parts", "body", parts=2, part=0)
    assert Path("parts/.tokprep/plan.json").exists()

    store = store_of(begun := job(source))
    attempt = Attempt(store)
    open_output(begun, store, attempt.note)
    with store.lease("part-0"):
        attempt.withdraw()
    assert Path("out/.tokprep/plan.json").exists()
    attempt.withdraw()
    assert not Path("out").exists()


@slow
@pytest.mark.parametrize("spread", ["parts=2", "resources.tasks=2"])
def test_a_sweep_of_tasks_keeps_only_the_job_that_works(spread):
    write("a.jsonl", TEXTS)
    common = ["source.path=a.jsonl", "tokenizer=bytes", "resources=parallel", "output_dir=out/${source.text_key}"]
    assert "1 of 2 jobs failed" in cli(*common, spread, "source.text_key=text,body", "-m", ok=False).stderr
    assert os.listdir("out") == ["text"]
