"""What a release has stored, every later one resumes and repairs, and with the result that the release itself gave."""

import json
import shutil
import uuid
from pathlib import Path

import boto3
import pytest

import tokprep
from tests.release import snapshots
from tests.release.snapshots import Stop
from tests.standin_s3 import standin_s3

RESULTS = snapshots.recorded_results()


def case_of(archive, folder=snapshots.RECORDED_FOLDER):
    return snapshots.cases(folder)[archive.name.removesuffix(".tar.xz")]


def for_each_snapshot(is_wanted):
    """Run a test on each archive whose case is wanted."""
    archives = [archive for archive in RESULTS if is_wanted(case_of(archive))]
    return pytest.mark.parametrize("archive", archives, ids=lambda path: f"{path.parent.name}/{path.name}")


@pytest.fixture
def folder(archive):
    with snapshots.restored(archive) as restored:
        yield restored


@pytest.fixture(scope="module")
def endpoint():
    with standin_s3() as (url, _):
        yield url


def assert_as_released(output, archive):
    assert snapshots.result_of(output) == RESULTS[archive]
    assert tokprep.verify(output, workers=1).sound


def lose_some_files(output):
    """Delete the first and the last shard, an index file between them, and the logs."""
    shards = json.loads((output / "manifest.json").read_bytes())["shards"]
    for name in (shards[0]["file"], shards[len(shards) // 2]["index"], shards[-1]["file"]):
        (output / name).unlink()
    for log in output.glob("*.log"):
        log.unlink()


@for_each_snapshot(lambda case: case.stop is not Stop.FINISHED and not case.in_bucket)
def test_a_half_finished_folder_is_finished_and_keeps_its_shards(archive, folder):
    output = folder / "out"
    shards = [path for path in output.glob("*") if path.suffix in (".npy", ".jsonl", ".bin")]
    dates = [path.stat().st_mtime_ns for path in shards]
    assert not tokprep.inspect(output).finished
    assert not snapshots.job(output, case_of(archive, folder).settings).run().was_finished
    assert [path.stat().st_mtime_ns for path in shards] == dates
    assert_as_released(output, archive)


@for_each_snapshot(lambda case: case.stop is Stop.FINISHED and not case.in_bucket)
def test_a_finished_folder_is_accepted_and_repaired(archive, folder):
    job = snapshots.job(folder / "out", case_of(archive, folder).settings)
    assert job.run().was_finished
    lose_some_files(folder / "out")
    job.run()
    assert_as_released(folder / "out", archive)


@for_each_snapshot(lambda case: case.stop is Stop.FINISHED and not case.in_bucket and not case.earlier)
def test_a_finished_folder_is_reproduced(archive, folder):
    tokprep.Job.from_overrides([f"reproduce={folder}/out", "output_dir=copy", "resources.workers=1"]).run()
    assert snapshots.result_of(Path("copy"))["sha256"] == RESULTS[archive]["sha256"]


@for_each_snapshot(lambda case: case.in_bucket)
def test_a_bucket_is_finished_or_repaired_from_its_objects_alone(archive, folder, endpoint, monkeypatch):
    for name, value in snapshots.bucket_environment(endpoint).items():
        monkeypatch.setenv(name, value)
    case = case_of(archive, folder)
    if case.stop is Stop.FINISHED:
        lose_some_files(folder / "out")
    client = boto3.client("s3")
    bucket = uuid.uuid4().hex
    client.create_bucket(Bucket=bucket)
    for path in snapshots.files_in(folder / "out"):
        client.put_object(Bucket=bucket, Key=str(path.relative_to(folder)), Body=path.read_bytes())
    shutil.rmtree(folder / "out")

    snapshots.job(f"s3://{bucket}/out", case.settings).run()
    snapshots.download(client, bucket, folder)
    assert_as_released(folder / "out", archive)
