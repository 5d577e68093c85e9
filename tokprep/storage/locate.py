"""Choosing the kind of store for a path or URL. A further kind of bucket gets a line in `_BUCKETS`."""

import os
from pathlib import Path

from tokprep.errors import TokprepError
from tokprep.settings import absolute
from tokprep.sizes import DEFAULT_SIZES, Sizes
from tokprep.storage.bucket_store import BucketStore
from tokprep.storage.local_store import LocalStore
from tokprep.storage.s3_store import S3Store
from tokprep.storage.store import Location, OutputStore

_BUCKETS: dict[str, type[BucketStore]] = {"s3": S3Store}


def locate_output(location: Location) -> Path | str:
    """Return the absolute path of an output, or its URL without a closing slash."""
    if not isinstance(location, str | os.PathLike):
        raise TokprepError(f"An output is named by a path, and not by a {type(location).__name__}. Give its folder.")
    text = os.fspath(location)
    scheme, separator, rest = text.partition("://")
    if not separator:
        return Path(absolute(location))
    if scheme not in _BUCKETS or not rest.partition("/")[0]:
        raise TokprepError(
            f"An output cannot be at {text}. Use a local folder and copy that, or s3://BUCKET/FOLDER; "
            "for another service that speaks S3, such as R2 or MinIO, also set AWS_ENDPOINT_URL."
        )
    return text.rstrip("/")


def open_store(
    location: Location | OutputStore, working_folder: Path | None = None, sizes: Sizes = DEFAULT_SIZES
) -> OutputStore:
    """Return the store of an output. A build names the `working_folder` to use if the output is not on a disk."""
    if isinstance(location, OutputStore):
        return location
    located = locate_output(location)
    if isinstance(located, Path):
        return LocalStore(located, sizes)
    return _BUCKETS[located.partition("://")[0]](located, working_folder, sizes)
