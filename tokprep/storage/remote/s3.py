"""Talk to S3: boto3 lists the objects and signs URLs, and `http` downloads from those URLs.

Each process makes its own boto3 clients. What has to be the same for a whole job is cached without the process id, so
that forked workers inherit it: whether to sign requests, and each bucket's region. All caches depend on the AWS
variables in the environment, which a program may change between two jobs.
"""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from tokprep.errors import TokprepError, first_line
from tokprep.inputs import Input
from tokprep.storage.remote import http
from tokprep.storage.remote.certificates import CaBundle, check_certificate_error, tls_context
from tokprep.storage.remote.http import Response, TransientError

try:
    import boto3
    import botocore.session
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
except ImportError:
    raise TokprepError("s3:// paths need boto3. Install it with: pip install boto3") from None

_Settings = tuple[tuple[str, str], ...]
"""The AWS variables in the environment, as names and values."""

_WRONG_REGION_STATUSES = (301, 302, 307, 400)
_EXPIRED_CODES = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
_WRONG_KEY_CODES = ("InvalidAccessKeyId", "SignatureDoesNotMatch")

_locks: dict[int, threading.Lock] = {}  # By process id, since a fork may copy a lock while it is held.


# Objects


def objects(url: str) -> Iterator[Input]:
    """Yield every object whose URL starts with `url`."""
    bucket, prefix = _split(url)
    pages = client(bucket).get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    try:
        for page in pages:
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    yield Input(path=f"s3://{bucket}/{item['Key']}", size=item["Size"], stamp=item.get("ETag", ""))
    except BotoCoreError as error:
        raise TokprepError(
            f"Cannot list {url}: {first_line(error)}. Check the network and your AWS settings."
        ) from None
    except ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        code = error.response["Error"].get("Code")
        remedy = _remedy(status, code)
        if _is_denial(status, code):
            remedy += " Without the right to list, name each object in full."
        if not _signs_requests(_settings()):
            _signs_requests.cache_clear()  # The user may log in before this process runs its next job.
        raise TokprepError(f"Cannot list {url}: {first_line(error)}. {remedy}") from None


def find_object(url: str) -> Input | None:
    """Return the object with exactly this URL, or None if it cannot be read. This needs no right to list."""
    bucket, key = _split(url)
    if not key or key.endswith("/"):
        return None
    try:
        head = client(bucket).head_object(Bucket=bucket, Key=key)
    except (BotoCoreError, ClientError):  # HEAD gives no reason. The caller's listing will fail with one.
        return None
    return Input(path=url, size=head["ContentLength"], stamp=head.get("ETag", ""))


def download(url: str, headers: Mapping[str, str]) -> Response:
    """Request the object at an s3:// URL once."""
    bucket, key = _split(url)
    try:
        signed_url = client(bucket).generate_presigned_url("get_object", {"Bucket": bucket, "Key": key})
    except (BotoCoreError, ClientError) as error:  # Signing first renews temporary credentials that are running out.
        raise TokprepError(
            f"Cannot sign a request for {url}: {first_line(error)}. "
            "Renew your AWS credentials, then run the same command to go on."
        ) from None
    return http.send(signed_url, headers, ca_bundle=_ca_bundle(_settings()))


def check_download(response: Response, url: str) -> None:
    """Raise the error that an unsuccessful download stands for, with S3's own reason."""
    if response.is_refusal:
        raise TokprepError(f"{url} answers {response.reason}. {_remedy(response.status, response.error_code)}")
    http.check_status(response, url)


def _remedy(status: int, code: str | None) -> str:
    """Say what to do about a refusal with this HTTP status and S3 error code."""
    if code in _EXPIRED_CODES:
        return "Renew your AWS credentials, then run the same command to go on."
    if code in _WRONG_KEY_CODES:
        return "Check your AWS credentials, and AWS_ENDPOINT_URL if they are for another service."
    if not _is_denial(status, code):
        return "Check the path and your AWS settings."
    if _signs_requests(_settings()):
        access = "Check that your AWS credentials may read it."
    else:
        access = "boto3 found no AWS credentials, so the request was anonymous. A private bucket needs them."
    # S3 does not say so when a bucket is requester-pays. It gives the same answer as for any missing right.
    return f"{access} tokprep does not read requester-pays buckets; copy those with `aws s3 sync --request-payer`."


def _is_denial(status: int, code: str | None) -> bool:
    """Return whether S3 says that a right is missing. boto3 gives the status as the code if there is no other."""
    return status == 403 and code in (None, "", "403", "AccessDenied")


def _split(url: str) -> tuple[str, str]:
    """Return the bucket and the key of an s3:// URL."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


# Clients


def client(bucket: str) -> Any:
    """Return this process's boto3 client for a bucket's region. Threads may share it."""
    settings = _settings()

    def get_client() -> Any:
        with _lock():
            return _client(os.getpid(), settings, _signs_requests(settings), _region_of(bucket, settings))

    return http.retrying(get_client, f"s3://{bucket}")


def decide_on_signing() -> None:
    """Settle whether requests are signed. Call it before workers are forked, so that they all do the same."""
    with _lock():
        _signs_requests(_settings())


def _settings() -> _Settings:
    names = sorted(name for name in os.environ if name.startswith("AWS_") or name == "REQUESTS_CA_BUNDLE")
    return tuple((name, os.environ[name]) for name in names)


def _lock() -> threading.Lock:
    """Return the lock for making clients, since a boto3 session is not safe for threads."""
    return _locks.setdefault(os.getpid(), threading.Lock())


@cache
def _signs_requests(settings: _Settings) -> bool:
    """Return whether boto3 finds credentials. Without them requests are anonymous, which a public bucket allows."""
    with _explaining_bad_settings():
        return _session(os.getpid(), settings).get_credentials() is not None


@cache
def _ca_bundle(settings: _Settings) -> CaBundle:
    """Return the certificates that boto3 is set to trust, so that downloads trust the same."""
    configured = botocore.session.get_session().get_config_variable("ca_bundle")
    return CaBundle("AWS_CA_BUNDLE", configured or os.environ.get("REQUESTS_CA_BUNDLE") or None)


@cache
def _region_of(bucket: str, settings: _Settings) -> str | None:
    """Return a bucket's region if the server refuses the configured one, or else None.

    boto3 follows such a redirect in its own requests, but not in the URLs that it signs. The server names the region
    in a header, even to a user without any rights.
    """
    default_client = _client(os.getpid(), settings, _signs_requests(settings), None)
    region = None

    def note_region(response_dict: Any, **_: Any) -> None:
        nonlocal region
        if response_dict and response_dict["status_code"] in _WRONG_REGION_STATUSES:
            region = region or response_dict["headers"].get("x-amz-bucket-region")

    event = "response-received.s3.HeadBucket"
    default_client.meta.events.register(event, note_region)
    try:
        with suppress(ClientError):
            default_client.head_bucket(Bucket=bucket)
    except BotoCoreError as error:
        raise TokprepError(
            f"Cannot reach s3://{bucket}: {first_line(error)}. Check the name, the network and your AWS settings."
        ) from None
    finally:
        default_client.meta.events.unregister(event, note_region)
    return region


@cache
def _session(pid: int, settings: _Settings) -> Any:
    """Return the boto3 session of a process. The arguments only key the cache, so a forked worker gets its own."""
    return boto3.Session()


@cache
def _client(pid: int, settings: _Settings, signs_requests: bool, region: str | None) -> Any:
    with _explaining_bad_settings():
        session = _session(pid, settings)
        if signs_requests:
            _require_credentials(session)
        signature = "s3v4" if signs_requests else UNSIGNED
        config = Config(
            region_name=region, signature_version=signature, retries={"mode": "standard", "max_attempts": 8}
        )
        new_client = session.client("s3", config=config)
        endpoint = new_client.meta.endpoint_url
        has_addressing_style = (new_client.meta.config.s3 or {}).get("addressing_style")
        if endpoint.endswith(".amazonaws.com") and not has_addressing_style:
            # Otherwise signed URLs would name the global host, which does not serve the newer regions.
            new_client = session.client("s3", config=config.merge(Config(s3={"addressing_style": "virtual"})))
        if endpoint.startswith("https://"):
            _fail_fast_on_certificates(new_client, _ca_bundle(settings))
    return new_client


def _require_credentials(session: Any) -> None:
    """Raise a TransientError unless a process finds the credentials that its job found at the start.

    A cloud machine's metadata service may fail when all workers ask at once, and boto3 then finds no credentials.
    """
    try:
        if session.get_credentials():
            return
        cause = "the AWS credentials that the job began with are no longer found"
    except BotoCoreError as error:
        cause = first_line(error)
    raise TransientError("boto3", cause, remedy="Check your AWS credentials, then run the same command to go on.")


def _fail_fast_on_certificates(new_client: Any, ca_bundle: CaBundle) -> None:
    """Make a client explain a bad certificate at once. boto3 would first retry it like a broken connection."""
    if ca_bundle.path:
        tls_context(ca_bundle)  # This refuses a file that cannot be read.
    host = http.host_of(new_client.meta.endpoint_url)

    def check(exception: Exception | None, **_: Any) -> None:
        check_certificate_error(exception, host, ca_bundle)

    new_client.meta.events.register("response-received.s3", check)


@contextmanager
def _explaining_bad_settings() -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ValueError) as error:
        raise TokprepError(
            f"boto3 cannot use your AWS settings: {first_line(error)}. Check the AWS_ variables and ~/.aws."
        ) from None
