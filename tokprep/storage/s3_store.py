"""The requests that keep an output in S3, or in another service that speaks its protocol."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from tokprep.errors import TokprepError, first_line, log
from tokprep.storage.bucket import REQUESTS_AT_ONCE, Stat, Versioned
from tokprep.storage.bucket_store import BucketStore
from tokprep.storage.store import WORK

_MISSING = ("NoSuchKey", "404")
_CONDITION_FAILED = ("PreconditionFailed", "ConditionalRequestConflict", *_MISSING)
_FORBIDDEN = ("AccessDenied", "403")
_UNSUPPORTED = ("NotImplemented", "501", "InvalidArgument", "MethodNotAllowed")
_CHECK_RIGHTS = "Check your AWS credentials; building takes the rights to list, get, put and delete"
_REMEDIES = {
    "NoSuchBucket": "Create the bucket, or check its name and AWS_ENDPOINT_URL",
    "ExpiredToken": "Renew your AWS credentials",
    **dict.fromkeys((*_FORBIDDEN, "InvalidAccessKeyId", "SignatureDoesNotMatch"), _CHECK_RIGHTS),
}


class _RequestFailed(TokprepError):
    """A request has failed for good, after boto3's retries."""

    code: str | None = None  # The service's name for the error.
    cause: str = ""


class S3Store(BucketStore):
    """An output at s3://BUCKET/FOLDER."""

    def list_objects(self, prefix: str) -> dict[str, Stat]:
        listed = self._paginate("list_objects_v2", "Contents", prefix)
        return {
            name: Stat(item["Size"], item["ETag"], item["LastModified"].timestamp())
            for name, item in listed
            if name and not name.endswith("/")
        }

    def get_object(self, name: str, span: range | None = None) -> Versioned | None:
        from tokprep.storage.remote import http

        def get() -> Versioned:
            from botocore.exceptions import HTTPClientError, IncompleteReadError

            byte_range = {"Range": f"bytes={span[0]}-{span[-1]}"} if span else {}
            reply = client.get_object(**self._address(name), **byte_range)
            try:
                return Versioned(reply["Body"].read(), reply["ETag"])
            except (HTTPClientError, IncompleteReadError) as error:  # boto3 retries only until a reply begins.
                raise http.TransientError.from_connection(error, http.host_of(client.meta.endpoint_url)) from None

        with self._request("read", name, ignoring=_MISSING) as client:
            return http.retrying(get, f"{self}/{name}")
        return None

    def put_object(self, name: str, content: bytes) -> None:
        with self._request("write", name) as client:
            client.put_object(**self._address(name), Body=content)

    def put_object_if(self, name: str, content: bytes, version: str | None) -> str | None:
        if not self._wants_quoted_etags and version:
            version = version.strip('"')
        return self._put_if(name, content, version, failures=_CONDITION_FAILED)

    def upload(self, name: str, path: Path) -> None:
        with self._request("write", name) as client:
            client.upload_file(os.fspath(path), **self._address(name), Config=self._transfer_config())

    def download(self, name: str, path: Path) -> None:
        with self._request("read", name) as client:
            client.download_file(**self._address(name), Filename=os.fspath(path), Config=self._transfer_config())

    def delete_object(self, name: str) -> None:
        with self._request("delete", name, ignoring=_MISSING) as client:
            client.delete_object(**self._address(name))

    def abort_uploads(self, names: Iterable[str]) -> None:
        """Abort multipart uploads that were broken off. Their parts are billed, though no listing shows them."""
        ours = set(names)
        try:
            for name, upload in list(self._paginate("list_multipart_uploads", "Uploads", "")):
                if name in ours:
                    with self._request("abort an upload to", name, ignoring=("NoSuchUpload",)) as client:
                        client.abort_multipart_upload(**self._address(name), UploadId=upload["UploadId"])
        except _RequestFailed as error:
            if error.code not in (*_FORBIDDEN, *_UNSUPPORTED):
                raise
            log.warning(
                f"Interrupted uploads to {self} cannot be removed ({error.cause}). The job goes on, but their parts "
                "may be billed. Give the bucket a lifecycle rule that aborts incomplete multipart uploads."
            )

    @cached_property
    def _wants_quoted_etags(self) -> bool:
        """Probe how the service treats conditional writes, on which leases rest, and refuse it if they do not work.

        AWS and R2 take an ETag in quotes. Ceph and DigitalOcean match it only without them. Google's endpoint
        documents the conditions for reads alone.
        """
        name = f"{WORK}/probe-{uuid.uuid4().hex}"
        try:
            # Each condition must let one write through, and must stop the same write when it is repeated.
            first_version = self._probe(name, etag=None)
            if first_version and not self._probe(name, etag=None):
                for is_quoted in (True, False):
                    etag = first_version if is_quoted else first_version.strip('"')
                    if self._probe(name, etag):
                        if not self._probe(name, etag):  # That ETag is outdated now.
                            return is_quoted
                        break
        finally:
            self.delete_object(name)
        raise TokprepError(
            f"The service behind {self} does not honour If-Match and If-None-Match on writes, so two jobs could "
            "overwrite each other. Build in a local output_dir, and copy that to the bucket."
        )

    def _probe(self, name: str, etag: str | None) -> str | None:
        """Try a conditional write. Return the new ETag if it took effect, whatever the service has answered."""
        content = uuid.uuid4().bytes
        self._put_if(name, content, etag, failures=(*_CONDITION_FAILED, *_UNSUPPORTED))
        stored = self.get_object(name)
        return stored.version if stored and stored.content == content else None

    def _put_if(self, name: str, content: bytes, etag: str | None, failures: tuple[str, ...]) -> str | None:
        condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
        with self._request("write", name, ignoring=failures) as client:
            return client.put_object(**self._address(name), Body=content, **condition)["ETag"]
        return None

    def _address(self, name: str) -> dict[str, str]:
        bucket, _, key = f"{self}/{name}".removeprefix("s3://").partition("/")
        return {"Bucket": bucket, "Key": key}

    def _paginate(self, operation: str, field: str, prefix: str) -> Iterator[tuple[str, Any]]:
        """Yield the items of a listing that may have many pages, each with its name in the output."""
        root = self._address("")
        with self._request("list", prefix) as client:
            for page in client.get_paginator(operation).paginate(Bucket=root["Bucket"], Prefix=root["Key"] + prefix):
                for item in page.get(field, ()):
                    yield item["Key"].removeprefix(root["Key"]), item

    @contextmanager
    def _request(self, verb: str, name: str, ignoring: tuple[str, ...] = ()) -> Iterator[Any]:
        """Provide a client, and give its errors a remedy. An error whose code is in `ignoring` just ends the block."""
        from tokprep.storage.remote import s3

        client = s3.client(self._address("")["Bucket"])
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield client
        except (Boto3Error, BotoCoreError, ClientError) as error:
            refusal = error.__context__ if isinstance(error, Boto3Error) else error
            code = getattr(refusal, "response", {}).get("Error", {}).get("Code")
            if code in ignoring:
                return
            cause = first_line(refusal or error)
            remedy = _REMEDIES.get(code, "Check the network and your AWS settings")
            failure = _RequestFailed(f"Cannot {verb} {self}/{name}: {cause}. {remedy}, then try again.")
            failure.code = code
            failure.cause = cause
            raise failure from None

    def _transfer_config(self) -> Any:
        from boto3.s3.transfer import TransferConfig

        return TransferConfig(
            multipart_threshold=self.sizes.upload_part_bytes,
            multipart_chunksize=self.sizes.upload_part_bytes,  # boto3 raises it for a file of over 10,000 parts.
            max_concurrency=REQUESTS_AT_ONCE,
            preferred_transfer_client="classic",  # The other one locks the whole machine, and cannot be forked.
        )
