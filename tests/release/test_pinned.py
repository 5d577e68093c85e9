"""What the first release made, every later one makes. Never record tests/fixtures/golden.json again."""

import json
import shutil
from pathlib import Path

import pytest

from tests.release import cases
from tests.release.record import PLACEHOLDER, relocate
from tests.support import ROOT, manifest_of, verify

FIXTURES = ROOT / "tests/fixtures"
GOLDEN = json.loads((FIXTURES / "golden.json").read_bytes())


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    cases.write_corpus(folder := tmp_path_factory.mktemp("corpus"))
    cases.job(folder / "tokens", **cases.golden(folder)["plain"]).run()
    return folder


@pytest.mark.parametrize("name", GOLDEN["jobs"])
def test_a_job_gives_the_bytes_and_counts_of_the_first_release(name, corpus):
    cases.assert_result(cases.job("out", **cases.golden(corpus)[name]).run().folder, GOLDEN["jobs"][name])


def test_the_samplers_order():
    assert cases.sampler_orders() == GOLDEN["sampler"]


def test_the_default_folders_name():
    assert cases.folder_names() == GOLDEN["folders"]


def begun_in_format_1(state, name, corpus):
    folder = Path(shutil.copytree(FIXTURES / "begun_in_format_1" / state / name, "out")).absolute()
    relocate(folder, PLACEHOLDER, corpus)
    return cases.job(folder, **cases.stored(corpus)[name])


def assert_as_released(folder, name):
    cases.assert_result(folder, GOLDEN["stored"][name])
    assert manifest_of(folder)["format_version"] == 1
    assert [line.rpartition("/")[2][:16] for line in (folder / "skipped.log").read_text().splitlines()] == [
        "a.jsonl, line 13",
        "a.jsonl, line 34",
    ]
    assert verify(folder, 1)["sound"]


@pytest.mark.parametrize("name", GOLDEN["stored"])
def test_a_half_finished_format_1_folder_is_finished_in_format_1(name, corpus):
    job = begun_in_format_1("unfinished", name, corpus)
    published = {path: path.stat().st_ino for path in job.folder.glob("train_*")}
    assert published and not job.run().was_finished
    assert published == {path: path.stat().st_ino for path in published}
    assert_as_released(job.folder, name)


@pytest.mark.parametrize("name", GOLDEN["stored"])
def test_a_finished_format_1_folder_is_repaired_in_format_1(name, corpus):
    job = begun_in_format_1("finished", name, corpus)
    assert job.run().was_finished
    shards = manifest_of(job.folder)["shards"]
    for lost in (shards[0]["file"], shards[2]["index"], shards[-1]["file"], "skipped.log"):
        (job.folder / lost).unlink()
    job.run()
    assert_as_released(job.folder, name)
