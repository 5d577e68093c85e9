"""s3:// paths, against moto behind a front that has regions and rights."""

import traceback
from urllib.parse import unquote

import boto3
import pytest
from moto.server import create_backend_app
from werkzeug import Request, Response

from tests.standin_hub import parquet_of
from tests.standin_s3 import serving
from tests.support import build, jsonl, make_texts, texts_in
from tokprep import TokprepError
from tokprep.errors import explained

TEXTS = make_texts(3000)
SESSION = "madeUpSessionTokenForTheTest"
pytestmark = pytest.mark.usefixtures("no_long_waits")


def _front():
    """A bucket's name says how it behaves, once it has been filled."""
    moto = create_backend_app("s3")

    @Request.application
    def application(request):
        bucket, _, key = request.path[1:].partition("/")
        signature = request.headers.get("Authorization", "") + unquote(request.args.get("X-Amz-Credential", ""))
        if request.method != "PUT":
            is_elsewhere = bucket == "far" and "/eu-north-1/" not in signature
            if is_elsewhere or (bucket == "moving" and "X-Amz-Signature" in request.args):
                return Response(status=301, headers={"x-amz-bucket-region": "eu-north-1"})
            if bucket == "unlisted" and not key:
                return Response(status=403)
        return Response.from_app(moto, request.environ, buffered=True)

    return application


@pytest.fixture(scope="module")
def endpoint():
    with serving(_front) as url:
        yield url


@pytest.fixture
def fill(endpoint, monkeypatch, tmp_path):
    settings = {"ACCESS_KEY_ID": "made-up", "SECRET_ACCESS_KEY": "made-up", "SESSION_TOKEN": SESSION}
    settings |= dict.fromkeys(("CONFIG_FILE", "SHARED_CREDENTIALS_FILE"), str(tmp_path / "absent"))
    for key, value in (settings | {"DEFAULT_REGION": "us-east-1", "ENDPOINT_URL": endpoint}).items():
        monkeypatch.setenv(f"AWS_{key}", value)

    def fill(bucket, **rights):
        client = boto3.Session().client("s3")
        client.create_bucket(Bucket=bucket, **rights)
        objects = {"d/1 a.jsonl": jsonl(TEXTS[:9]), "d/2.parquet": parquet_of(TEXTS[9:]), "d2/no.jsonl": jsonl(["no"])}
        for key, body in objects.items():
            client.put_object(Bucket=bucket, Key=key, Body=body, **rights)

    return fill


def test_folders_and_globs(fill):
    fill("corpus")
    assert texts_in(build("s3://corpus/d")) == TEXTS
    assert texts_in(build("s3://corpus/*/1*.jsonl", "glob")) == TEXTS[:9]
    with pytest.raises(TokprepError, match="Cannot list s3://absent"):
        build("s3://absent/d", "absent")


def test_reads_are_signed_for_the_buckets_region(fill):
    fill("far")
    assert texts_in(build("s3://far/d")) == TEXTS


def test_a_public_bucket_needs_no_credentials(fill, monkeypatch):
    fill("public", ACL="public-read")
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
        monkeypatch.delenv(f"AWS_{name}")
    assert texts_in(build("s3://public/d")) == TEXTS


def test_objects_that_are_named_need_no_right_to_list(fill):
    fill("unlisted")
    with pytest.raises(TokprepError, match="name each object in full"):
        build("s3://unlisted/d")
    assert texts_in(build(["s3://unlisted/d/1 a.jsonl", "s3://unlisted/d/2.parquet"])) == TEXTS


def test_a_301_shows_no_signature(fill):
    fill("moving")
    with pytest.raises(TokprepError, match=r"s3://moving/d/.* answers HTTP 301") as raised:
        build("s3://moving/d")
    shown = "".join(traceback.format_exception(raised.value))
    assert SESSION not in shown and "Signature=" not in shown


def test_whatever_a_library_quotes_is_redacted_where_errors_leave(fill):
    url = boto3.Session().client("s3").generate_presigned_url("get_object", {"Bucket": "a", "Key": "b"})
    with pytest.raises(RuntimeError) as raised, explained():
        raise RuntimeError(f"failed with {SESSION}") from ValueError(f"301 for url '{url}'")
    shown, (signature,) = "".join(traceback.format_exception(raised.value)), (p for p in url.split("&") if "Sig" in p)
    assert SESSION not in shown and signature not in shown and "/a/b?" in shown
