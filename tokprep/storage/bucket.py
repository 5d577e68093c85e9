"""A folder in an S3 bucket: putting, listing, getting and deleting its objects by name."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tokprep.errors import TokprepError, first_line
from tokprep.settings import absolute

Item = TypeVar("Item")

_AT_ONCE = 8  # requests; boto3 keeps ten connections
_PART_BYTES = 32 << 20
_ABSENT = ("NoSuchKey", "404")
_OVERTAKEN = ("PreconditionFailed", "ConditionalRequestConflict", *_ABSENT)
_REMEDIES = {
    "NoSuchBucket": "Create the bucket, or check its name and AWS_ENDPOINT_URL",
    "PreconditionFailed": "It has changed while it was read. Wait until it is at rest",
    **dict.fromkeys(
        ("AccessDenied", "403", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken"),
        "Check your AWS credentials; building takes the rights to list, get, put and delete, and to abort uploads",
    ),
}


class Stat(NamedTuple):
    size: int
    version: str  # its ETag


@dataclass(frozen=True)
class Bucket:
    url: str  # without a closing slash

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> str:
        return f"{self.url}/{name}"

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @contextmanager
    def named_for(self, copy: Path) -> Iterator[None]:
        """Errors about a local copy name the bucket, which is all that the user knows of."""
        try:
            yield
        except TokprepError as error:
            error.args = (str(error).replace(str(copy), self.url),)
            raise

    def objects(self, prefix: str = "") -> dict[str, Stat]:
        """Those whose names begin so."""
        return {
            name: Stat(item["Size"], item["ETag"])
            for name, item in self._listed("list_objects_v2", "Contents", prefix)
            if name and not name.endswith("/")
        }

    def read(self, name: str, span: range | None = None, version: str | None = None) -> bytes:
        from tokprep.storage.remote.retries import retrying

        def get() -> bytes:
            from botocore.exceptions import HTTPClientError, IncompleteReadError

            wanted = {"Range": f"bytes={span[0]}-{span[-1]}"} if span else {}
            wanted |= {"IfMatch": version} if version else {}
            body = client.get_object(**self._address(name), **wanted)["Body"]
            try:
                return body.read()
            except (HTTPClientError, IncompleteReadError) as error:  # boto3 retries only until a reply begins
                raise ConnectionError from error

        with self._client("read", name) as client:
            return retrying(get, self / name)

    def read_version(self, name: str) -> tuple[bytes, str] | None:
        """A small object and its ETag, if it is there."""
        with self._client("read", name, but=_ABSENT) as client:
            reply = client.get_object(**self._address(name))
            return reply["Body"].read(), reply["ETag"]
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._client("write", name) as client:
            client.upload_fileobj(io.BytesIO(content), **self._address(name), Config=_transfers())

    def replace_version(self, name: str, content: bytes, version: str | None) -> str | None:
        """Write an object if it still has that ETag, or with None if it is absent. Gives its new one, if so."""
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        with self._client("write", name, but=_OVERTAKEN) as client:
            return client.put_object(**self._address(name), Body=content, **condition)["ETag"]
        return None

    def upload(self, name: str, path: Path) -> None:
        """It appears whole or not at all."""
        with self._client("write", name) as client:
            client.upload_file(os.fspath(path), **self._address(name), Config=_transfers())

    def download(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._client("read", name) as client:
            client.download_file(**self._address(name), Filename=os.fspath(path), Config=_transfers())

    def delete(self, names: Iterable[str]) -> None:
        def delete(name: str) -> None:
            with self._client("delete", name, but=_ABSENT) as client:
                client.delete_object(**self._address(name))

        side_by_side(delete, names)  # not all compatible services delete in batches

    def abort_uploads(self, is_ours: Callable[[str], bool]) -> None:
        """The parts of an upload that was broken off are no object, but are billed."""
        for name, upload in list(self._listed("list_multipart_uploads", "Uploads", "")):
            if is_ours(name):
                with self._client("abort an upload to", name, but=("NoSuchUpload",)) as client:
                    client.abort_multipart_upload(**self._address(name), UploadId=upload["UploadId"])

    def _address(self, name: str) -> dict[str, str]:
        bucket, _, key = (self / name).removeprefix("s3://").partition("/")
        return {"Bucket": bucket, "Key": key}

    def _listed(self, operation: str, kind: str, prefix: str) -> Iterator[tuple[str, Any]]:
        root = self._address("")
        with self._client("list", prefix) as client:
            for page in client.get_paginator(operation).paginate(Bucket=root["Bucket"], Prefix=root["Key"] + prefix):
                yield from ((item["Key"].removeprefix(root["Key"]), item) for item in page.get(kind, ()))

    @contextmanager
    def _client(self, verb: str, name: str, but: tuple[str, ...] = ()) -> Iterator[Any]:
        """Errors get a remedy, but for those with certain codes, which just end the block."""
        from tokprep.storage.remote import s3

        client = s3.client(self._address("")["Bucket"])
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield client
        except (Boto3Error, BotoCoreError, ClientError) as error:
            refusal = error.__context__ if isinstance(error, Boto3Error) else error
            if (code := getattr(refusal, "response", {}).get("Error", {}).get("Code")) not in but:
                remedy = _REMEDIES.get(code, "Check the network and your AWS settings")
                cause = first_line(refusal or error)
                raise TokprepError(f"Cannot {verb} {self / name}: {cause}. {remedy}, then try again.") from None


def locate_output(path: str | os.PathLike[str] | Bucket) -> Path | Bucket:
    if isinstance(path, Bucket):
        return path
    if not isinstance(path, str | os.PathLike):
        raise TokprepError(f"An output is named by a path, and not by a {type(path).__name__}. Give its folder.")
    if (text := os.fspath(path)).startswith("s3://") and text.removeprefix("s3://").partition("/")[0]:
        return Bucket(text.rstrip("/"))
    if "://" in text:
        raise TokprepError(
            f"An output cannot be at {text}. Use a local folder and copy that, or s3://BUCKET/FOLDER; "
            "for another service that speaks S3, such as GCS or R2, also set AWS_ENDPOINT_URL."
        )
    return Path(absolute(path))


def side_by_side(request: Callable[[Item], object], items: Iterable[Item]) -> None:
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        list(threads.map(request, items))


def _transfers() -> Any:
    from boto3.s3.transfer import TransferConfig

    return TransferConfig(
        multipart_threshold=_PART_BYTES,
        multipart_chunksize=_PART_BYTES,  # boto3 raises it for a file that would have over 10,000 parts
        max_concurrency=_AT_ONCE,
        preferred_transfer_client="classic",  # the other one keeps a lock for the whole machine, and cannot be forked
    )
