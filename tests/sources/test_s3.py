"""s3:// paths, against moto behind a front that has regions and rights."""

import os
import threading
import traceback
from urllib.parse import unquote

import boto3
import pytest
from botocore.credentials import CredentialResolver
from moto.server import create_backend_app
from werkzeug import Request, Response
from werkzeug.middleware.http_proxy import ProxyMiddleware
from werkzeug.serving import make_server

from tests.standin_hub import parquet_of, tls_for_loopback
from tests.standin_s3 import serving
from tests.support import build, jsonl, make_texts, slow, texts_in
from tokprep import TokprepError
from tokprep.errors import explained
from tokprep.inputs import Input
from tokprep.runtime.pool import Pool
from tokprep.storage.remote import links
from tokprep.storage.remote.file import RemoteFile

TEXTS = make_texts(3000)
SESSION = "madeUpSessionTokenForTheTest"
pytestmark = pytest.mark.usefixtures("no_long_waits")


def _error(status, code, message):
    """Answer as S3 does, which also quotes the session token."""
    fields = f"<Code>{code}</Code><Message>{message}</Message><Token-0>{SESSION}</Token-0>"
    return Response(f"<Error>{fields}</Error>", status, content_type="application/xml")


def _front():
    """A bucket's name says how it behaves, once it has been filled."""
    moto = create_backend_app("s3")

    @Request.application
    def application(request):
        bucket, _, key = request.path[1:].partition("/")
        signature = request.headers.get("Authorization", "") + unquote(request.args.get("X-Amz-Credential", ""))
        is_download = "X-Amz-Signature" in request.args
        if request.method != "PUT":
            is_elsewhere = bucket == "far" and "/eu-north-1/" not in signature
            if is_elsewhere or (bucket == "moving" and is_download):
                return Response(status=301, headers={"x-amz-bucket-region": "eu-north-1"})
            if bucket == "unlisted" and not key:
                return Response(status=403)
            if bucket == "expired" or (bucket == "expiring" and is_download):
                return _error(400, "ExpiredToken", "The provided token has expired.")
            if bucket == "paid" or (bucket == "listed" and is_download) or (bucket == "private" and not signature):
                return _error(403, "AccessDenied", "Access Denied")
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


@slow
def test_folders_and_globs(fill):
    fill("corpus")
    assert texts_in(build("s3://corpus/d")) == TEXTS
    assert texts_in(build("s3://corpus/*/1*.jsonl", "glob")) == TEXTS[:9]
    with pytest.raises(TokprepError, match="Cannot list s3://absent"):
        build("s3://absent/d", "absent")


@slow
def test_reads_are_signed_for_the_buckets_region(fill):
    fill("far")
    assert texts_in(build("s3://far/d")) == TEXTS


@slow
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


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("bucket", "message"),
    [
        ("expired", "Cannot list .*ExpiredToken.*The provided token has expired. Renew your AWS credentials"),
        ("expiring", "HTTP 400: ExpiredToken: The provided token has expired. Renew your AWS credentials"),
        ("paid", "Cannot list .*AccessDenied.*does not read requester-pays buckets"),
        ("listed", "HTTP 403: AccessDenied: Access Denied.*does not read requester-pays buckets"),
    ],
)
def test_a_refusal_gives_the_services_reason(fill, bucket, message):
    fill(bucket)
    with pytest.raises(TokprepError, match=message) as raised:
        build(f"s3://{bucket}/d")
    assert SESSION not in str(raised.value)


def test_an_anonymous_request_is_called_so_and_a_later_login_counts(fill, monkeypatch):
    fill("private")
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
        monkeypatch.delenv(f"AWS_{name}")
    with pytest.raises(TokprepError, match="found no AWS credentials, so the request was anonymous"):
        build("s3://private/d")
    with open(os.environ["AWS_SHARED_CREDENTIALS_FILE"], "w") as file:
        file.write("[default]\naws_access_key_id=made-up\naws_secret_access_key=made-up\n")
    assert texts_in(build("s3://private/d")) == TEXTS


def fail_lookups_in_workers(monkeypatch, count):
    """Make each worker's first look-ups find no credentials, as they do when a metadata service is overloaded."""
    parent = os.getpid()
    load_credentials = CredentialResolver.load_credentials
    failures = iter(range(1, count + 1))  # Each worker has its own copy after the fork.

    def load_unreliably(resolver):
        if os.getpid() != parent and next(failures, None):
            return None
        return load_credentials(resolver)

    monkeypatch.setattr(CredentialResolver, "load_credentials", load_unreliably)


@slow
def test_a_worker_whose_lookup_fails_does_not_become_anonymous(fill, monkeypatch):
    fill("private")
    fail_lookups_in_workers(monkeypatch, 2)
    assert texts_in(build("s3://private/d")) == TEXTS


def test_workers_agree_on_signing_even_if_the_job_has_listed_nothing(fill, monkeypatch):
    fill("private")
    fail_lookups_in_workers(monkeypatch, 99)
    file = Input(path="s3://private/d2/no.jsonl", size=len(jsonl(["no"])))

    def read():
        return RemoteFile(file, file.size).read()

    expected = "credentials that the job began with are no longer found, 4 tries"
    with links.sharing([file]), Pool(1, read) as pool, pytest.raises(TokprepError, match=expected):
        pool.next(pool.call(read))


@pytest.fixture
def behind_tls(fill, endpoint, monkeypatch, tmp_path):
    """Put TLS in front of a filled bucket, with a certificate that the authority in ca.pem has signed.

    It yields a list that gains an item for each connection.
    """
    fill("secure")
    connections = []
    context = tls_for_loopback(tmp_path / "ca.pem")
    context.sni_callback = lambda *_: connections.append(None)
    proxy = ProxyMiddleware(Response(status=404), {"/": {"target": endpoint}})
    proxy.targets = {"/": proxy.targets["//"]}  # It takes no empty prefix in its constructor.
    server = make_server("127.0.0.1", 0, proxy, threaded=True, ssl_context=context)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{server.port}")
    for name in ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    yield connections
    server.shutdown()


@pytest.mark.thinned
@pytest.mark.parametrize("setting", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "config file"])
def test_downloads_trust_the_certificates_that_boto3_trusts(behind_tls, monkeypatch, tmp_path, setting):
    if setting == "config file":
        with open(os.environ["AWS_CONFIG_FILE"], "w") as file:
            file.write(f"[default]\nca_bundle={tmp_path / 'ca.pem'}\n")
    else:
        monkeypatch.setenv(setting, str(tmp_path / "ca.pem"))
    assert texts_in(build("s3://secure/d")) == TEXTS


def test_a_bad_certificate_is_named_and_not_retried(behind_tls, monkeypatch):
    with pytest.raises(TokprepError, match=r"certificate of 127.0.0.1:\d+ cannot be verified.*set AWS_CA_BUNDLE"):
        build("s3://secure/d")
    assert len(behind_tls) == 1
    monkeypatch.setenv("AWS_CA_BUNDLE", "absent.pem")
    with pytest.raises(TokprepError, match=r"Cannot read certificates from absent.pem.*Set AWS_CA_BUNDLE"):
        build("s3://secure/d")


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
