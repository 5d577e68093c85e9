"""S3: boto3 lists the objects and signs URLs for them."""

import os
from collections.abc import Iterator
from functools import cache
from typing import Any

from tokprep.errors import TokprepError, first_line
from tokprep.inputs import Input


def objects(url: str) -> Iterator[Input]:
    """Every object whose URL starts with `url`."""
    client = _client(os.getpid())
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    try:
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    yield Input(path=f"s3://{bucket}/{item['Key']}", size=item["Size"], stamp=item.get("ETag", ""))
    except (BotoCoreError, ClientError) as error:
        raise TokprepError(f"Cannot list {url}: {first_line(error)}. Check the path and your AWS settings.") from None


def signed_url(url: str) -> str:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return _client(os.getpid()).generate_presigned_url("get_object", {"Bucket": bucket, "Key": key})


@cache
def _client(process: int) -> Any:
    try:
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config
    except ImportError:
        raise TokprepError("s3:// paths need boto3. Install it with: pip install boto3") from None
    session = boto3.Session()
    signature = "s3v4" if session.get_credentials() else UNSIGNED  # a public bucket needs no account
    return session.client(
        "s3", config=Config(signature_version=signature, retries={"mode": "standard", "max_attempts": 8})
    )
