"""The files that transforms need beside the corpus, such as models and block lists, and the libraries that read them.

Such a file is named by a path, by `hf://OWNER/NAME/FILE` for a model on the Hub, or by any URL that a source takes. A
remote one is downloaded once, and then stays as it is. Its hash is part of the output's identity.
"""

import importlib
import os
import re
import shutil
import tempfile
from functools import lru_cache
from pathlib import Path
from types import ModuleType

from tokprep.errors import TokprepError, first_line, log, writing_to
from tokprep.hashing import checksum, fingerprint
from tokprep.inputs import Input
from tokprep.settings import cache_root
from tokprep.storage import durable
from tokprep.storage.discovery import clean_paths, list_paths
from tokprep.storage.file_choice import FileFilter
from tokprep.storage.input_files import local_input

_HUB_MODEL_FILE = re.compile(r"hf://(?!datasets/)(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")


def clean_location(key: str, location: object) -> str:
    """Return a setting that names a file as an absolute path, or as a URL whose secrets are masked."""
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise TokprepError(f"{key}={location} names no file. Give one path or URL.")
    return clean_paths(location)[0]


def local_file(key: str, location: str) -> Path:
    """Return the file at a clean location, or a local copy of it. `key` is the setting that errors name."""
    if match := _HUB_MODEL_FILE.fullmatch(location):
        return _from_hub(key, match)
    if "://" in location:
        return _download(key, location)
    if not os.path.isfile(location):
        raise TokprepError(f"{key}={location} is not a file. Check the path. On the Hub, write hf://OWNER/NAME/FILE.")
    return Path(location)


def content_hash(path: Path) -> str:
    """Return a file's checksum. It is read again only if it has changed, as a job asks for this several times."""
    return _checksum(local_input(str(path)))


def import_extra(module: str, needed_by: str) -> ModuleType:
    """Import a library of the extra `filters`, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise TokprepError(
            f"{needed_by} needs the extra `filters`. In a checkout, install it with: pip install -e '.[filters]'"
        ) from None


@lru_cache(maxsize=64)
def _checksum(file: Input) -> str:
    return checksum(Path(file.path))


def _from_hub(key: str, url: re.Match[str]) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, revision, file = url.groups()
    try:
        path = try_to_load_from_cache(repository, file, revision=revision)
        if not isinstance(path, str):
            log.info(f"Downloading {url[0]}. This happens once.")
            path = hf_hub_download(repository, file, revision=revision)
    except Exception as error:  # The client raises its own errors, and those of its HTTP library.
        cause = first_line(error.__cause__ or error)
        raise TokprepError(
            f"Cannot download {url[0]}: {cause}. Check the name and your access (`hf auth login`), "
            f"or download the file elsewhere and set {key}=PATH."
        ) from None
    return Path(path)


def _download(key: str, url: str) -> Path:
    from tokprep.storage.remote.file import RemoteFile

    folder = cache_root() / "downloads"
    path = folder / fingerprint(url)
    if path.exists():
        return path
    log.info(f"Downloading {url}. This happens once.")
    try:
        file, *others = list_paths([url], FileFilter([], split=None)).inputs
        if others:
            raise TokprepError("That is several files. Name one.")
        with writing_to("the cache of downloads", folder, "TOKPREP_CACHE"):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as drafts, RemoteFile(file, file.size) as remote:
                draft = Path(drafts, "draft")
                with draft.open("wb") as copy:
                    shutil.copyfileobj(remote, copy)
                durable.sync(draft)
                draft.replace(path)
    except TokprepError as error:
        raise TokprepError(f"Cannot download {key}: {str(error).replace('source.path', key)}") from None
    return path
