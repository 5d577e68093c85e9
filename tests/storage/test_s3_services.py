"""Services that speak S3 differ. Each case here is moto, changed to answer as one of them is documented to."""

import uuid
from contextlib import contextmanager

import boto3
import pytest
from werkzeug import Request, Response

from tests.release.snapshots import bucket_environment
from tests.standin_s3 import serving
from tests.support import build, contents, make_texts, slow, write
from tokprep import TokprepError
from tokprep.sizes import Sizes
from tokprep.storage.s3_store import S3Store


def refusal(status, code):
    return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)


def like_ceph(request):
    """An ETag in quotes never matches."""
    if request.method == "PUT" and request.headers.get("If-Match", "").startswith('"'):
        return refusal(412, "PreconditionFailed")
    return None


def ignoring_conditions(request):
    for header in ("HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"):
        request.environ.pop(header, None)


def ignoring_if_match(request):
    request.environ.pop("HTTP_IF_MATCH", None)


def refusing_conditions(request):
    return refusal(501, "NotImplemented") if "If-None-Match" in request.headers else None


def without_the_right_to_list_uploads(request):
    return refusal(403, "AccessDenied") if request.method == "GET" and "uploads" in request.args else None


@contextmanager
def bucket_at(quirk, monkeypatch):
    """Yield the URL of an output at a service where `quirk` may change each request, or answer it."""

    def make_application():
        from moto.server import create_backend_app

        moto = create_backend_app("s3")

        @Request.application
        def application(request):
            answer = quirk(request)
            if answer is None:
                return Response.from_app(moto, request.environ, buffered=True)
            request.get_data()
            return answer

        return application

    with serving(make_application) as endpoint:
        for name, value in bucket_environment(endpoint).items():
            monkeypatch.setenv(name, value)
        bucket = uuid.uuid4().hex
        boto3.client("s3").create_bucket(Bucket=bucket)
        yield f"s3://{bucket}/out"


def objects_in(url):
    store = S3Store(url)
    return {name: store.read(name) for name in store.names()}


@slow
def test_a_lease_is_renewed_and_taken_over_where_etags_must_not_be_quoted(monkeypatch):
    with bucket_at(like_ceph, monkeypatch) as url:
        store = S3Store(url, sizes=Sizes(lease_seconds=0.2, bucket_heartbeat_seconds=0.1))
        store.put_object(".tokprep/leases/part-0", b"dead elsewhere 1")
        with store.lease("part-0") as lease:
            before = lease.record.look().version
            lease.record.renew()
            assert lease.record.look().version != before
            lease.check()
        build(write("a.jsonl", make_texts(20)), url)
        assert objects_in(url) == contents(build("a.jsonl"))


@slow
@pytest.mark.parametrize("quirk", [ignoring_conditions, ignoring_if_match, refusing_conditions])
@pytest.mark.thinned
def test_a_service_without_conditional_writes_is_refused_before_anything_is_written(quirk, monkeypatch):
    with bucket_at(quirk, monkeypatch) as url:
        with pytest.raises(TokprepError, match=r"does not honour If-Match.*local output_dir"):
            build(write("a.jsonl", ["a"]), url)
        assert not S3Store(url).exists()


@slow
def test_without_the_right_to_list_uploads_a_job_warns_and_goes_on(monkeypatch, caplog):
    with bucket_at(without_the_right_to_list_uploads, monkeypatch) as url:
        build(write("a.jsonl", make_texts(20)), url)
        build("a.jsonl", url, max_tokens=100, overwrite=True)
        assert objects_in(url) == contents(build("a.jsonl", max_tokens=100))
    assert "Interrupted uploads" in caplog.text and "lifecycle rule" in caplog.text
