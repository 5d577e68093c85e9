"""Outputs in a bucket. What is expected of each is what the same job writes into a folder."""

import json
import os
import shutil
import time
import uuid
from dataclasses import replace
from pathlib import Path

import boto3
import pytest
from botocore.client import BaseClient

from tests.interrupting import count_encoding, crashes
from tests.real_s3 import WEED, seaweedfs
from tests.standin_s3 import standin_s3
from tests.support import (
    FULL,
    build,
    cli,
    contents,
    ids_in,
    inspect,
    job,
    jsonl,
    make_texts,
    mosaic_streaming,
    needs,
    slow,
    texts_in,
    verify,
    write,
)
from tokprep import TokenDataset, TokprepError, search
from tokprep.output.journal import Journal
from tokprep.packers import BestFit
from tokprep.pipeline import publish
from tokprep.runtime import Resources
from tokprep.sinks import Litdata, Mds, Megatron, Parquet
from tokprep.sizes import Sizes
from tokprep.sources import Files, Tokens
from tokprep.storage.s3_store import S3Store
from tokprep.transforms import Dedup

TEXTS = make_texts(100)
SMALL = {"shard_tokens": 4000}
REQUESTS = [(BaseClient, "_make_api_call")]

# A test runs on both services, unless it takes long or needs moto's faults.
on_moto = pytest.mark.parametrize("endpoint", ["moto"], indirect=True)
on_the_real_server = pytest.mark.parametrize("endpoint", ["SeaweedFS"], indirect=True)


@pytest.fixture(scope="module")
def service():
    with standin_s3() as running:
        yield running


@pytest.fixture(scope="module")
def real_service():
    with seaweedfs("made-up", "made-up") as url:
        yield url


@pytest.fixture(params=["moto", "SeaweedFS"])
def endpoint(request, service):
    """The URL of each service in turn. The real server is used only in the full run."""
    if request.param == "moto":
        return service[0]
    if not (FULL and WEED):
        pytest.skip("needs TOKPREP_FULL_TESTS=1, and SeaweedFS on PATH")
    return request.getfixturevalue("real_service")


class Remote:
    """A new bucket, seen through boto3 alone."""

    def __init__(self):
        self.client, self.name = boto3.client("s3"), uuid.uuid4().hex
        self.client.create_bucket(Bucket=self.name)
        self.url = f"s3://{self.name}/run"

    def names(self):
        listed = self.client.list_objects_v2(Bucket=self.name, Prefix="run/").get("Contents", ())
        return [item["Key"].removeprefix("run/") for item in listed]

    def contents(self):
        names = (name for name in self.names() if not name.startswith(".tokprep/"))
        return {name: self.client.get_object(**self.at(name))["Body"].read() for name in names}

    def uploads(self):
        return [upload["Key"] for upload in self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", ())]

    def at(self, name):
        return {"Bucket": self.name, "Key": f"run/{name}"}


@pytest.fixture
def remote(endpoint, service, monkeypatch):
    settings = {"ACCESS_KEY_ID": "made-up", "SECRET_ACCESS_KEY": "made-up", "DEFAULT_REGION": "us-east-1"}
    for key, value in (settings | {"ENDPOINT_URL": endpoint}).items():
        monkeypatch.setenv(f"AWS_{key}", value)
    service[1].value = 0
    write("a.jsonl", TEXTS)
    return Remote()


@pytest.fixture
def short_leases(shrink):
    shrink(lease_seconds=0.2, bucket_heartbeat_seconds=0.1)


@slow
def test_documents_in_a_bucket_are_read_back(remote):
    job("a.jsonl", remote.url, sink="documents", val_fraction=0.2).run()
    texts = [texts_in(build(Files(path=remote.url, split=split), split)) for split in ("train", "val")]
    assert all(texts) and sorted(texts[0] + texts[1]) == sorted(TEXTS)


def lose_the_machine():
    shutil.rmtree("outputs", ignore_errors=True)


def stop_after_shards(monkeypatch, count):
    """The job fails once so many shards are in the bucket, and journalled there."""
    append = Journal.append

    def appending(self, *lines):
        if any(extent.number >= count for line in lines for extent in getattr(line, "closed", ())):
            raise TokprepError("stopped")
        append(self, *lines)

    monkeypatch.setattr(Journal, "append", appending)


@pytest.mark.parametrize(
    "settings",
    [
        {"shuffle": "global", "packer": BestFit(), "seq_len": 128, "val_fraction": 0.2, **SMALL},
        {"sink": Megatron(shard_tokens=8000), "parts": 2},
        {"sink": Parquet(), "per_file": True},
    ],
)
@pytest.mark.thinned
def test_the_objects_are_a_local_builds_files(remote, settings):
    source = Files(path=["a.jsonl", write("b.jsonl", b"{oops\n" + jsonl(make_texts(30, 1)))], on_error="skip")
    assert build(source, remote.url + "/", **settings) == remote.url
    assert remote.contents() == contents(build(source, **settings))
    assert not [name for name in remote.names() if "@" in name or "lease" in name]
    assert not os.listdir("outputs")
    assert job(source, remote.url, **settings).run().was_finished


@slow
@on_moto
def test_requests_that_fail_or_lose_their_reply_are_tried_again(remote, service, monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    service[1].value = 3
    build("a.jsonl", remote.url, **SMALL)
    service[1].value = 0
    assert remote.contents() == contents(build("a.jsonl", **SMALL))


@slow
@on_moto
def test_the_disk_holds_few_shards_and_the_manifest_comes_last(remote, monkeypatch):
    upload, log = S3Store.upload, Path("log").absolute()

    def slowly(self, name, path):
        time.sleep(0.02)
        held = [name for _, _, names in os.walk("outputs") for name in names if name.endswith((".npy", ".ids"))]
        with log.open("a") as file:
            file.write(f"{name} {len(held)}\n")
        upload(self, name, path)

    monkeypatch.setattr(S3Store, "upload", slowly)
    build("a.jsonl", remote.url, shard_tokens=400)
    names, held = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert names[-1] == "manifest.json"
    assert sum(name.endswith(".npy") for name in names) > 40
    assert max(map(int, held)) <= 20  # the workers, the uploaders, and the queues of both


@slow
@pytest.mark.parametrize("per_file", [False, pytest.param(True, marks=slow)])
@pytest.mark.thinned
@on_the_real_server
def test_an_empty_machine_goes_on_after_a_kill_at_any_request(remote, short_leases, shrink, per_file):
    shrink(cleaning_window_documents=9, cleaning_window_tokens=10_000)
    records = [{"id": number, "text": TEXTS[number * 7 % 70]} for number in range(110)]
    write("d/1.jsonl", jsonl(records[:9]) + b"{oops\n" + jsonl(records[9:50] + records[70:80]))
    write("d/2.jsonl", records[50:])
    source = Files(path="d", on_error="skip", keep=["id"])
    settings = {"shard_tokens": 4000, "val_fraction": 0.3, "shuffle": "window", "shuffle_window": 20}
    settings |= {"transform": [Dedup()], "per_file": per_file}
    expected, step = contents(build(source, **settings)), 4
    while crashes(job(source, remote.url, **settings).run, step, workers_too=True, durable=REQUESTS):
        lose_the_machine()
        build(source, remote.url, **settings)
        assert remote.contents() == expected, step
        remote, step = Remote(), step + (5 if FULL else 19)
    assert step > 30


@slow
def test_uploaded_shards_are_not_made_again(remote, monkeypatch):
    write("a.jsonl", make_texts(2000))
    settings, encoded = {"shard_tokens": 60_000}, count_encoding(monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(TokprepError, match="stopped"):
        stop_after_shards(patch, 4)
        build("a.jsonl", remote.url, **settings)
    assert inspect(remote.url, "train", None, None)["tokens"] == 240_000
    assert [one["file"] for one in verify(remote.url, 2)["problems"]] == ["manifest.json"]
    with pytest.raises(TokprepError, match=f"{remote.url} is unfinished"):
        build(Tokens(path=remote.url))
    remote.client.put_object(**remote.at("train_000000.npy"), Body=(mark := b"?" * 120_128))
    encoded()
    lose_the_machine()
    build("a.jsonl", remote.url, **settings)
    assert encoded() < 1000
    assert remote.contents() == contents(build("a.jsonl", **settings)) | {"train_000000.npy": mark}


def test_a_second_writer_is_refused_while_the_first_lives(remote, shrink):
    shrink(bucket_heartbeat_seconds=0.05)
    another = S3Store(remote.url, sizes=Resources().sizes)
    with another.lease("part-0"):
        with pytest.raises(TokprepError, match=f"Another job .* is writing {remote.url}"):
            build("a.jsonl", remote.url)
        assert not remote.contents()
    build("a.jsonl", remote.url)
    with another.lease("part-0"):
        with pytest.raises(TokprepError, match="Another job"):
            build("a.jsonl", remote.url, overwrite=True)
        assert "manifest.json" in remote.names()


def test_a_writer_that_was_replaced_commits_nothing(remote, short_leases, monkeypatch):
    append = Journal.append

    def stalling(self, *lines):
        remote.client.put_object(**remote.at(".tokprep/leases/part-0"), Body=b"another host 1")
        time.sleep(0.2)
        append(self, *lines)

    monkeypatch.setattr(Journal, "append", stalling)
    with pytest.raises(TokprepError, match="Another job has taken over"):
        build("a.jsonl", remote.url, **SMALL)
    assert not [name for name in remote.names() if "journal@" in name or name.endswith(("journal", "manifest.json"))]


@slow
def test_overwrite_removes_only_what_tokprep_wrote(remote, monkeypatch):
    build("a.jsonl", remote.url, **SMALL)
    with pytest.raises(TokprepError, match=f"{remote.url} .*overwrite=true"):
        build("a.jsonl", remote.url, sink=Megatron())
    upload = S3Store.upload

    def breaking_off(self, name, path):
        if name != "train_000001.bin":
            return upload(self, name, path)
        boto3.client("s3").create_multipart_upload(**remote.at(name))
        raise TokprepError("stopped")

    with monkeypatch.context() as patch, pytest.raises(TokprepError, match="stopped"):
        patch.setattr(S3Store, "upload", breaking_off)
        build("a.jsonl", remote.url, sink=Megatron(shard_tokens=4000), overwrite=True)
    remote.client.put_object(**remote.at("notes/train.txt"), Body=b"mine")
    remote.client.create_multipart_upload(**remote.at("video.mp4"))
    assert len(remote.uploads()) == 2
    build("a.jsonl", remote.url, overwrite=True)
    assert remote.contents() == contents(build("a.jsonl")) | {"notes/train.txt": b"mine"}
    assert remote.uploads() == ["run/video.mp4"]


def test_a_strangers_shard_is_never_replaced(remote):
    remote.client.put_object(**remote.at("train_000001.npy"), Body=b"mine")
    with pytest.raises(TokprepError, match=f"{remote.url} holds train_000001.npy, which tokprep did not write"):
        build("a.jsonl", remote.url, overwrite=True)
    assert remote.names() == ["train_000001.npy"]


@slow
def test_a_shard_of_several_parts_of_an_upload(remote, shrink):
    shrink(upload_part_bytes=5 << 20)
    write("a.jsonl", ["river " * 100_000] * 5)
    build("a.jsonl", remote.url)
    assert remote.client.head_object(**remote.at("train_000000.npy"))["ETag"].endswith('-2"')
    assert remote.contents() == contents(build("a.jsonl"))


@slow
def test_parts_on_machines_of_their_own(remote):
    settings = {"parts": 2, "source": ["a.jsonl", write("b.jsonl", make_texts(90, 1))], **SMALL}
    assert job(out=remote.url, part=1, **settings).run().missing_parts == (0,)
    assert not job(out=remote.url, part=0, **settings).run().missing_parts
    assert remote.contents() == contents(build(**settings))


@slow
@on_the_real_server
def test_verify_finds_bad_objects_and_the_build_makes_them_again(remote):
    settings = {"source": write("a.jsonl", [*TEXTS[:30], *TEXTS]), "transform": [Dedup()], **SMALL}
    build(out=remote.url, **settings)
    expected = remote.contents()
    assert verify(remote.url, 2) | {"folder": ""} == verify(build(**settings), 2) | {"folder": ""}
    remote.client.put_object(**remote.at("train_000001.npy"), Body=expected["train_000000.npy"])
    remote.client.put_object(**remote.at("train_000099.npy"), Body=b"stray")
    remote.client.delete_object(**remote.at("config.yaml"))
    bad = [problem["file"] for problem in verify(remote.url, 2)["problems"]]
    assert bad == ["train_000001.npy", "config.yaml", "train_000099.npy"]
    for name in bad:
        remote.client.delete_object(**remote.at(name))
    build(out=remote.url, **settings)
    assert remote.contents() == expected


@slow
@pytest.mark.parametrize("settings", [SMALL, {"sink": Parquet(shard_tokens=6400), "seq_len": 64}])
@pytest.mark.thinned
def test_an_output_is_read_from_its_bucket(remote, settings):
    source = Files(path=write("a.jsonl", [{"id": n, "text": text} for n, text in enumerate(TEXTS * 2)]), keep=["id"])
    build(source, remote.url, transform=[Dedup()], **settings)
    local = build(source, transform=[Dedup()], **settings)
    in_small_blocks = S3Store(remote.url, sizes=Sizes(download_block_bytes=3001))
    assert search(in_small_blocks, TEXTS[50]).hits == search(local, TEXTS[50]).hits != []
    seen, expected = (inspect(where, "train", None, None) for where in (remote.url, local))
    assert seen == expected | {"folder": remote.url}
    assert ids_in(build(Tokens(path=remote.url + "/"), "again")) == ids_in(build(Tokens(path=local), "expected"))


@slow
@on_the_real_server
def test_commands(remote):
    common = ["source.path=a.jsonl", "tokenizer=bytes", "shuffle=window", f"output_dir={remote.url}"]
    assert f"aws s3 sync {remote.url} " in cli(*common).stdout
    assert f"{remote.url} (finished)" in cli(*common, "action=plan").stdout
    assert f"{remote.url} is intact" in cli(f"output_dir={remote.url}", "action=verify").stdout
    assert f"the ids match those of {remote.url}" in cli(f"reproduce={remote.url}", "output_dir=again").stdout
    swept = cli(*common[:-1], f"output_dir={remote.url}/${{seed}}", "seed=1,2", "resources=parallel", "json=true")
    assert [one["folder"] for one in json.loads(swept.stdout)] == [f"{remote.url}/1", f"{remote.url}/2"]
    assert {"1/manifest.json", "2/manifest.json"} < set(remote.names())


@slow
@pytest.mark.filterwarnings("ignore")
@on_moto
def test_litdata_streams_from_the_bucket(remote, tmp_path):
    litdata = needs("litdata")
    build("a.jsonl", remote.url, sink=Litdata(shard_tokens=6400), seq_len=64)
    loader = litdata.TokensLoader(block_size=64)
    data = litdata.StreamingDataset(f"{remote.url}/train", cache_dir=str(tmp_path / "cache"), item_loader=loader)
    assert [token for row in data for token in row.tolist()] == ids_in(build("a.jsonl", seq_len=64))


@slow
@pytest.mark.filterwarnings("ignore")
@on_moto
def test_mds_streams_from_the_bucket(remote, tmp_path, monkeypatch):
    monkeypatch.setenv("S3_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"])
    build("a.jsonl", remote.url, sink=Mds(shard_tokens=6400), seq_len=64)
    place = {"remote": remote.url, "local": str(tmp_path / "cache"), "split": "train"}
    data = mosaic_streaming().StreamingDataset(**place, batch_size=1)
    ids = [token for row in range(len(data)) for token in data[row]["tokens"].tolist()]
    assert ids == ids_in(build("a.jsonl", seq_len=64))


def test_where_a_url_cannot_work_the_way_round_is_named(remote):
    plain = job("a.jsonl")
    for settings, advice in [
        ({"output_dir": "gs://bucket/run"}, "set AWS_ENDPOINT_URL"),
        ({"output_dir": Path(remote.url)}, "as a string"),
        ({"output_dir": "s3://absent/run"}, "Create the bucket"),
        ({"cache_dir": remote.url}, "cache_dir has to be on a local disk"),
        ({"collect_dir": remote.url}, "collect_dir has to be on a local disk"),
        ({"output_dir": remote.url, "collect_dir": "all"}, "copy the objects"),
        ({"output_dir": remote.url, "resources": Resources(tasks=4)}, "Set parts=4"),
        ({"output_dir": remote.url, "source": Files(path=f"s3://{remote.name}")}, "lie within each other"),
    ]:
        with pytest.raises(TokprepError, match=advice):
            replace(plain, **settings).run()
    with pytest.raises(TokprepError, match="scratch has to be on a local disk"):
        replace(plain, resources=Resources(scratch=remote.url))
    with pytest.raises(TokprepError, match="aws s3 sync"):
        TokenDataset(remote.url)
    with pytest.raises(TokprepError, match=r"Download s3://.*bin first"):
        Tokens(path=f"{remote.url}/train.bin")
    assert {"a.jsonl", "outputs"} >= set(os.listdir())


def discard_nothing(*_):
    pass


@slow
def test_work_files_that_outlive_their_shard_are_not_taken_for_it(remote, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TokprepError, match="stopped"):
        patch.setattr(publish, "_discard_shard", discard_nothing)
        stop_after_shards(patch, 3)
        build("a.jsonl", remote.url, **SMALL)
    assert ".tokprep/0/train-1.ids@0" in remote.names()
    lose_the_machine()
    build("a.jsonl", remote.url, **SMALL)
    assert remote.contents() == contents(build("a.jsonl", **SMALL))


@slow
@on_the_real_server
def test_an_output_grows_in_a_bucket_whenever_the_machine_is_lost(remote, short_leases):
    settings = {"val_fraction": 0.1, "transform": [Dedup()], "workers": 1, **SMALL}
    expected = contents(build("a.jsonl", max_tokens=13_000, **settings))
    for step in range(14, 125, 12):
        build("a.jsonl", remote.url, max_tokens=9000, overwrite=True, **settings)
        grown = job("a.jsonl", remote.url, max_tokens=13_000, grow=True, **settings)
        crashes(grown.run, step, workers_too=True, durable=REQUESTS)
        lose_the_machine()
        grown.run()
        assert remote.contents() == expected
    paths = ["a.jsonl", write("b.jsonl", TEXTS[:9] + make_texts(9, 1))]
    for out in (remote.url, "out"):
        build(paths, out, grow=True, **settings)
    assert remote.contents() == contents("out")


@slow
@slow
def test_a_refused_job_leaves_no_object_and_a_folder_of_outputs_is_listed(remote):
    with pytest.raises(TokprepError, match="no field named body"):
        build(Files(path="a.jsonl", text_key="body"), f"{remote.url}/refused")
    assert not remote.names()
    for seed in (1, 2):
        build("a.jsonl", f"{remote.url}/{seed}", seed=seed)
    listed = inspect(remote.url)["outputs"]
    assert [(output["state"], output["settings"]) for output in listed] == [("finished", {"seed": n}) for n in (1, 2)]
    assert all(output["date"] and output["size"] > output["tokens"] > 0 for output in listed)
