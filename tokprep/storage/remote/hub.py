"""Talk to the Hugging Face Hub: find a data set's commit, list its files, and download their bytes.

Commits and listings come from the Hub's own client, through `call`. Bytes come through `http`, which takes less CPU.
"""

import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import msgspec
from huggingface_hub import HfApi, RepoFile, constants, errors, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, httpx

from tokprep.errors import TokprepError, causes, duration, log
from tokprep.hashing import fingerprint
from tokprep.inputs import Input
from tokprep.settings import VERSION, cache_root
from tokprep.storage.remote import http
from tokprep.storage.remote.certificates import CaBundle, check_certificate_error
from tokprep.storage.remote.http import Response, Result, TransientError
from tokprep.storage.remote.links import Link

TIMEOUT_SECONDS = 30
SLOW_LISTING_SECONDS = 5.0

_TOKENS_PAGE = "https://huggingface.co/settings/tokens"
_URL = re.compile(
    r"hf://datasets/"
    r"(?P<repository>[^/@]+/[^/@]+|[^/@]+(?=@))"  # An old data set has no owner, and then needs a revision.
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?"
    r"(?:/(?P<path>.*))?"
)


class HubPath(NamedTuple):
    """The parts of an hf:// URL. `str` puts them together again."""

    repository: str
    revision: str | None
    path: str

    @classmethod
    def parse(cls, url: str) -> "HubPath":
        """Split an hf:// URL.

        >>> HubPath.parse("hf://datasets/a/b@v1/data/x.parquet")
        HubPath(repository='a/b', revision='v1', path='data/x.parquet')
        """
        match = _URL.fullmatch(url)
        if not match:
            raise TokprepError(f"{url} is not a data set's URL. Write it like hf://datasets/OWNER/NAME/data/*.parquet.")
        revision = unquote(match["revision"]) if match["revision"] else None
        return cls(match["repository"], revision, match["path"] or "")

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"hf://datasets/{self.repository}{revision}/{self.path}"


# Commits and listings


def commit_of(repository: str, revision: str | None) -> str:
    """Return the commit that a branch or tag points to. None stands for the default branch."""

    def request() -> str:
        info = HfApi().dataset_info(repository, revision=revision, timeout=TIMEOUT_SECONDS, expand=["sha"])
        return str(info.sha)

    return call(request, repository, first_contact=True)


def check_access(repository: str) -> None:
    """Raise a TokprepError with the Hub's own reason if the user may not read a data set."""
    call(lambda: HfApi().auth_check(repository, repo_type="dataset"), repository)


def files_below(folder: HubPath) -> list[Input]:
    """List the files in a folder and its subfolders.

    The folder's revision has to be a commit. A commit never changes, so the list is cached and the files need no stamp.
    """

    def request() -> list[Input]:
        path = folder.path.strip("/") or None
        tree = HfApi().list_repo_tree(
            folder.repository, path, recursive=True, revision=folder.revision, repo_type="dataset"
        )
        try:
            files = [entry for entry in tree if isinstance(entry, RepoFile)]
        except errors.EntryNotFoundError:
            return []
        return [Input(path=str(folder._replace(path=file.path)), size=file.size) for file in files]

    key: list[object] = [constants.ENDPOINT, str(folder)]
    with logging_slow_listing(folder.repository):
        # The client tries each page six times by itself, so the few retries of `first_contact` are enough.
        return cached_listing(key, list[Input], lambda: call(request, folder.repository, first_contact=True))


@contextmanager
def logging_slow_listing(repository: str) -> Iterator[None]:
    """Log a line every few seconds until the block ends. Neither library tells how far its listing has come."""
    started = time.monotonic()
    has_ended = threading.Event()

    def keep_logging() -> None:
        while not has_ended.wait(SLOW_LISTING_SECONDS):
            elapsed = duration(time.monotonic() - started)
            log.info(f"Listing the files of {repository}, {elapsed} so far. Later jobs will reuse the list.")

    thread = threading.Thread(target=keep_logging, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def cached_listing(key: list[object], listing_type: type[Result], list_files: Callable[[], Result]) -> Result:
    """Return the listing saved on disk under `key`, or else call `list_files` and save what it returns.

    The key has to name a commit. A cache that is damaged or cannot be written only costs time.
    """
    path = cache_root() / "listings" / f"{fingerprint([VERSION, *key])}.json"
    with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        checksum, _, content = path.read_text("utf-8").partition("\n")
        if checksum == fingerprint(content):
            return msgspec.json.decode(content, type=listing_type)
    listing = list_files()
    _save_listing(path, listing)
    return listing


def _save_listing(path: Path, listing: object) -> None:
    content = msgspec.json.encode(listing).decode()
    temporary = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_text(f"{fingerprint(content)}\n{content}", "utf-8")
        os.replace(temporary, path)
    except OSError:
        with suppress(OSError):
            temporary.unlink()


# The Hub's client


def call(action: Callable[[], Result], repository: str, *, first_contact: bool = False) -> Result:
    """Run code that uses `huggingface_hub` or `datasets`, retry its transient errors, and explain the others."""
    what = f"the Hub for {repository}"
    return http.retrying(lambda: _call_once(action, repository), what, first_contact=first_contact)


def _call_once(action: Callable[[], Result], repository: str) -> Result:
    # The client lists files without a timeout, and has no argument for one. So a hook adds it during this call.
    hooks = get_session().event_hooks["request"]
    hooks.append(_add_timeout)
    try:
        return action()
    except TokprepError:
        raise
    except Exception as error:
        if translated := _translate(error, repository):
            raise translated from None
        raise
    finally:
        hooks.remove(_add_timeout)


def _add_timeout(request: httpx.Request) -> None:
    timeouts = request.extensions.get("timeout") or httpx.Timeout(None).as_dict()
    request.extensions["timeout"] = {phase: seconds or TIMEOUT_SECONDS for phase, seconds in timeouts.items()}


def _translate(error: Exception, repository: str) -> Exception | None:
    """Return the TransientError or TokprepError that a client's error stands for, if it is about the Hub."""
    hub_host = http.host_of(constants.ENDPOINT)
    for cause in causes(error):
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return TokprepError(
                f"{repository} is on the Hub, but offline mode is on. Unset HF_HUB_OFFLINE, or download the files "
                "elsewhere and use source=files source.path=FOLDER."
            )
        if isinstance(cause, errors.HFValidationError):
            return _no_such_data_set(repository)
        if isinstance(cause, httpx.TransportError):
            host = hub_host
            with suppress(RuntimeError):  # The error has no request.
                host = http.host_of(str(cause.request.url))
            check_certificate_error(cause, host, CaBundle.default())
            return TransientError.from_connection(cause, host)
        # `datasets` looks for files that need not exist, so a missing one explains nothing.
        if isinstance(cause, errors.HfHubHTTPError) and not isinstance(cause, errors.EntryNotFoundError):
            return _translate_response(cause, repository)
    if any(isinstance(cause, ConnectionError) for cause in causes(error)):
        return TransientError.from_connection(error, hub_host)
    return None


def _translate_response(error: errors.HfHubHTTPError, repository: str) -> Exception:
    reply = error.response
    code = reply.headers.get("X-Error-Code", "")
    response = Response(str(reply.url), reply.status_code, reply.headers, code, error.server_message or "")
    if response.is_transient or _is_stale_link(response):
        return TransientError.from_response(response)
    if denial := _access_error(response, repository):
        return denial
    if isinstance(error, errors.RevisionNotFoundError):
        return TokprepError(f"{repository} has no such revision. Check source.revision.")
    if isinstance(error, errors.RepositoryNotFoundError):
        return _no_such_data_set(repository)
    return TokprepError(f"The Hub refuses a request for {repository} ({response.reason}). Check the source's settings.")


def _no_such_data_set(repository: str) -> TokprepError:
    return TokprepError(
        f"The Hub has no data set named {repository}, or it is private. "
        "Check the name; for a private one, log in with `hf auth login`."
    )


def _access_error(response: Response, repository: str) -> TokprepError | None:
    """Return the error for a response that denies the user access, or None for any other response."""
    if response.status == 402 or response.error_code == "EgressLimitReached":
        return TokprepError(
            f"The Hub sends no more of {repository}, as the download allowance is used up ({response.reason}). "
            "Log in with `hf auth login` if you have not, or raise the account's allowance, or wait; "
            "then run the same command."
        )
    if response.status == 401 and "authorization" in build_hf_headers():
        return TokprepError(
            f"The Hub does not accept your token, which is wrong, revoked or expired ({response.reason}). Correct or "
            f"unset HF_TOKEN if that is set, or else run `hf auth login --force`. New tokens are at {_TOKENS_PAGE}."
        )
    if response.error_code == "GatedRepo":
        return TokprepError(
            f"{repository} is gated ({response.reason}). Accept its terms at "
            f"https://huggingface.co/datasets/{repository}, then log in with `hf auth login` or set HF_TOKEN."
        )
    if response.status == 403:
        return TokprepError(
            f"The Hub refuses access to {repository} ({response.reason}). Check that your account may read it, "
            f"and that your token has that permission: {_TOKENS_PAGE}."
        )
    return None


# Downloads


def download(url: str, link: Link, headers: Mapping[str, str]) -> Response:
    """Request the file at an hf:// URL once. `link` remembers where its bytes are, for the next request."""
    try:
        direct_url = link.get_or_find(lambda: _find_direct_url(url))
    except _NoLink as failure:
        return failure.response
    response = http.send(direct_url, {**_headers_for(direct_url), **headers})
    if _is_stale_link(response):
        link.forget(direct_url)
        raise TransientError.from_response(response)
    return response


def check_download(response: Response, url: str) -> None:
    """Raise the error that an unsuccessful download stands for, with the Hub's own reason."""
    if response.is_refusal and (denial := _access_error(response, HubPath.parse(url).repository)):
        raise denial
    http.check_status(response, url)


class _NoLink(Exception):
    """The Hub did not say where a file's bytes are."""

    def __init__(self, response: Response) -> None:
        self.response = response


def _find_direct_url(url: str) -> str:
    """Follow the Hub's redirects until they end or lead to its CDN.

    It asks for no range, because the CDN's signature would then be valid for that range alone.
    """
    repository, revision, path = HubPath.parse(url)
    direct_url = hf_hub_url(repository, path, repo_type="dataset", revision=revision)
    for _ in range(http.MAX_REDIRECTS):
        with http.send(direct_url, _headers_for(direct_url), "HEAD", follow_redirects=False) as response:
            response.read()  # This keeps the connection for the next request.
        if not response.redirect_url:
            if not response.is_success:
                raise _NoLink(response)
            break
        direct_url = response.redirect_url
        if not _is_the_hub(direct_url):
            break
    return direct_url


def _is_stale_link(response: Response) -> bool:
    """Return whether the CDN refused a link, so that a fresh one may work.

    The Hub itself decides on access. Its CDN refuses a signature that has expired, and sometimes a valid one.
    """
    return response.is_refusal and response.status != 402 and not _is_the_hub(response.url)


def _headers_for(url: str) -> dict[str, str]:
    """Return the headers with the user's token, which goes only to the Hub and never to its CDN."""
    return build_hf_headers(library_name="tokprep") if _is_the_hub(url) else {}


def _is_the_hub(url: str) -> bool:
    return http.same_origin(url, constants.ENDPOINT)
