"""S3: boto3 lists the objects and signs URLs for them."""

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from tokprep.errors import TokprepError, first_line
from tokprep.inputs import Input

_Account = tuple[tuple[str, str], ...]
"""The environment's AWS settings, which a program may change between two jobs."""

_WRONG_REGION = (301, 302, 307, 400)
_locks: dict[int, threading.Lock] = {}  # by process, as a fork may catch one held


def client(bucket: str) -> Any:
    """A boto3 client of this process for the bucket's region. Threads may share it."""
    account = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    with _locks.setdefault(os.getpid(), threading.Lock()):
        return _client(os.getpid(), account, _other_region(account, bucket))


def objects(url: str) -> Iterator[Input]:
    """Every object whose URL starts with `url`."""
    bucket, prefix = _split(url)
    pages = client(bucket).get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        for page in pages:
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    yield Input(path=f"s3://{bucket}/{item['Key']}", size=item["Size"], stamp=item.get("ETag", ""))
    except (BotoCoreError, ClientError) as error:
        raise TokprepError(
            f"Cannot list {url}: {first_line(error)}. Check the path and your AWS settings. "
            "Without the right to list, name each object in full."
        ) from None


def one_object(url: str) -> Input | None:
    """The object of just this name, if it can be read. That takes no right to list."""
    bucket, key = _split(url)
    service = client(bucket)
    from botocore.exceptions import BotoCoreError, ClientError

    if key and not key.endswith("/"):
        with suppress(BotoCoreError, ClientError):  # the listing that follows tells the cause
            head = service.head_object(Bucket=bucket, Key=key)
            return Input(path=url, size=head["ContentLength"], stamp=head.get("ETag", ""))
    return None


def signed_url(url: str) -> str:
    bucket, key = _split(url)
    return client(bucket).generate_presigned_url("get_object", {"Bucket": bucket, "Key": key})


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


@cache
def _other_region(account: _Account, bucket: str) -> str | None:
    """Where the server sends us, if it does not take the configured region. It tells that without any right.

    boto3 would follow by itself, but not in the URLs that it signs. Workers inherit the answer.
    """
    usual = _client(os.getpid(), account, None)
    from botocore.exceptions import BotoCoreError, ClientError

    regions: list[str | None] = [None]

    def note(response_dict: Any, **_: Any) -> None:
        if response_dict and response_dict["status_code"] in _WRONG_REGION:
            regions.append(response_dict["headers"].get("x-amz-bucket-region"))

    usual.meta.events.register("response-received.s3.HeadBucket", note)
    try:
        with suppress(ClientError):
            usual.head_bucket(Bucket=bucket)
    except BotoCoreError as error:
        raise TokprepError(
            f"Cannot reach s3://{bucket}: {first_line(error)}. Check the name, the network and your AWS settings."
        ) from None
    finally:
        usual.meta.events.unregister("response-received.s3.HeadBucket", note)
    return next(filter(None, regions), None)


@cache
def _client(process: int, account: _Account, region: str | None) -> Any:
    """One for each process: a forked worker must not share its parent's connections."""
    try:
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError
    except ImportError:
        raise TokprepError("s3:// paths need boto3. Install it with: pip install boto3") from None
    try:
        session = boto3.Session(region_name=region)
        signature = "s3v4" if session.get_credentials() else UNSIGNED  # a public bucket needs no account
        config = Config(signature_version=signature, retries={"mode": "standard", "max_attempts": 8})
        made = session.client("s3", config=config)
    except (BotoCoreError, ValueError) as error:
        raise TokprepError(f"boto3 cannot use your AWS settings: {first_line(error)}. Mend those.") from None
    if made.meta.endpoint_url.endswith(".amazonaws.com") and not (made.meta.config.s3 or {}).get("addressing_style"):
        # Or else URLs would name the global host, which does not serve the newer regions.
        return session.client("s3", config=config.merge(Config(s3={"addressing_style": "virtual"})))
    return made
