"""https:// and s3:// paths."""

import base64
import gzip
from pathlib import Path

import pytest

from tests.standin_hub import Fault, parquet_of
from tests.support import build, cli, jsonl, make_texts, texts_in
from tokprep import TokprepError
from tokprep.sources.remote import retries

TEXTS = make_texts(3000)


@pytest.fixture(autouse=True)
def _no_long_waits(monkeypatch):
    monkeypatch.setattr(retries, "WAITS_SECONDS", (0, 0, 0))


@pytest.mark.parametrize("takes_ranges", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_a_url_is_read_through_cut_connections(hub, name, takes_ranges):
    content = {"a.jsonl": jsonl(TEXTS), "a.jsonl.gz": gzip.compress(jsonl(TEXTS)), "a.parquet": parquet_of(TEXTS)}[name]
    hub.plain_files[f"/{name}"], hub.takes_ranges = content, takes_ranges
    hub.faults.append(Fault(name, 0, times=2, after=1))
    assert texts_in(build(f"{hub.url}/{name}")) == TEXTS


def test_a_large_remote_file_is_fetched_about_once(hub):
    texts = [text * 20 for text in TEXTS]
    hub.plain_files["/a.jsonl"] = jsonl(texts)
    assert texts_in(build(f"{hub.url}/a.jsonl")) == texts
    assert 8 << 20 < hub.bytes_sent("a.jsonl") < 1.05 * len(jsonl(texts))


def test_a_server_that_stays_down_is_an_error_and_never_skipped_as_damage(hub):
    from tokprep.sources import Files

    hub.plain_files["/a.parquet"] = parquet_of(TEXTS)
    hub.faults.append(Fault("a.parquet", 500, times=4, after=2))
    with pytest.raises(TokprepError, match=r"Cannot reach .*HTTP 500"):
        build(Files(path=f"{hub.url}/a.parquet", on_error="skip"))
    assert texts_in(build(f"{hub.url}/a.parquet")) == TEXTS


def test_credentials_are_used_and_reach_no_file_or_message(hub):
    hub.plain_files["/a.jsonl"] = jsonl(["a"]) + b"broken\n"
    url = hub.url.replace("//", "//me:hunter2@") + "/a.jsonl?token=t0psecret&v=1"
    done = cli(
        f"source.path={url}",
        "source.on_error=fail,skip",
        "output_dir=${source.on_error}",
        "tokenizer=bytes",
        "-m",
        ok=False,
    )
    assert texts_in("skip") == ["a"]
    assert "line 2" in done.stdout
    assert hub.requests[-1].headers["Authorization"] == "Basic " + base64.b64encode(b"me:hunter2").decode()
    assert hub.requests[-1].path.endswith("token=t0psecret&v=1")
    saved = (
        b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
        + (done.stdout + done.stderr).encode()
    )
    assert b"hunter2" not in saved and b"t0psecret" not in saved


def test_s3(monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        settings = {"ACCESS_KEY_ID": "made-up", "SECRET_ACCESS_KEY": "made-up", "DEFAULT_REGION": "us-east-1"}
        settings["ENDPOINT_URL"] = "http://{}:{}".format(*server.get_host_and_port())
        for key, value in settings.items():
            monkeypatch.setenv(f"AWS_{key}", value)
        client = boto3.client("s3")
        client.create_bucket(Bucket="corpus")
        objects = {"d/1 a.jsonl": jsonl(TEXTS[:9]), "d/2.parquet": parquet_of(TEXTS[9:]), "d2/no.jsonl": jsonl(["no"])}
        for key, body in objects.items():
            client.put_object(Bucket="corpus", Key=key, Body=body)
        assert texts_in(build("s3://corpus/d")) == TEXTS
        assert texts_in(build("s3://corpus/*/1*.jsonl", "glob")) == TEXTS[:9]
        with pytest.raises(TokprepError, match="Cannot list s3://absent"):
            build("s3://absent/d", "absent")
    finally:
        server.stop()
