"""The Hugging Face Hub: commits, file lists and addresses."""

import os
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

import httpx2
import msgspec
from huggingface_hub import HfApi, RepoFile, constants, errors, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from tokprep.errors import TokprepError
from tokprep.hashing import fingerprint
from tokprep.inputs import Input
from tokprep.release import VERSION
from tokprep.settings import cache_root
from tokprep.storage.remote.http import Passing, Result, causes, is_refusal, retrying, same_host

TIMEOUT_SECONDS = 30
_URL = re.compile(r"hf://datasets/([^/@]+/[^/@]+|[^/@]+(?=@))(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*))?")


class Location(NamedTuple):
    repository: str
    revision: str | None
    path: str

    @classmethod
    def parse(cls, url: str) -> "Location":
        """
        >>> Location.parse("hf://datasets/a/b@v1/data/x.parquet")
        Location(repository='a/b', revision='v1', path='data/x.parquet')
        """
        if not (match := _URL.fullmatch(url)):
            raise TokprepError(f"{url} is not a data set's URL. Write it like hf://datasets/OWNER/NAME/data/*.parquet.")
        return cls(match[1], match[2] and unquote(match[2]), match[3] or "")

    def __str__(self) -> str:
        return f"hf://datasets/{self.repository}{f'@{self.revision}' if self.revision else ''}/{self.path}"


def ask(action: Callable[[], Result], repository: str, *, first_contact: bool = False) -> Result:
    """Call the Hub's client, with retries, and with a way out for each kind of refusal."""
    try:
        return retrying(lambda: _try(action), f"the Hub for {repository}", first_contact=first_contact)
    except Exception as error:
        for cause in causes(error):
            if isinstance(cause, errors.OfflineModeIsEnabled):
                raise TokprepError(
                    f"{repository} is on the Hub, but offline mode is on. Unset HF_HUB_OFFLINE, or download the files "
                    "elsewhere and use source=files source.path=FOLDER."
                ) from None
            if isinstance(cause, errors.HfHubHTTPError) and (refused := refusal(cause.response, repository)):
                raise refused from None
            if isinstance(cause, errors.RevisionNotFoundError):
                raise TokprepError(f"{repository} has no such revision. Check source.revision.") from None
            if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
                raise TokprepError(
                    f"The Hub has no data set named {repository}, or it is private. "
                    "Check the name; for a private one, log in with `hf auth login`."
                ) from None
        raise


def refusal(response: httpx2.Response, repository: str) -> TokprepError | None:
    """What is particular to the Hub, if anything."""
    status, code = response.status_code, response.headers.get("X-Error-Code")
    if status == 402:
        return TokprepError(
            f"The Hub sends no more of {repository}, as the download allowance is used up (HTTP 402). Log in with "
            "`hf auth login` if you have not, or raise the account's allowance, or wait; then run the same command."
        )
    if status == 401 and "Authorization" in response.request.headers:
        return TokprepError(
            "The Hub does not accept your token, which is wrong, revoked or expired. Correct or unset HF_TOKEN if that "
            "is set, or else run `hf auth login --force`. New tokens are at https://huggingface.co/settings/tokens."
        )
    return gated(repository) if code == "GatedRepo" or status == 403 else None


def gated(repository: str) -> TokprepError:
    return TokprepError(
        f"{repository} is gated. Accept its terms at https://huggingface.co/datasets/{repository}, "
        "then log in with `hf auth login` or set HF_TOKEN."
    )


def is_passing(response: httpx2.Response) -> bool:
    """The Hub decides on access. Its CDN refuses a signature that has run out, and now and then a sound one."""
    return is_refusal(response) and response.status_code != 402 and not is_the_hub(response.url)


def commit_of(repository: str, revision: str | None) -> str:
    def request() -> str:
        return str(HfApi().dataset_info(repository, revision=revision, timeout=TIMEOUT_SECONDS, expand=["sha"]).sha)

    return ask(request, repository, first_contact=True)


def files_below(folder: Location) -> list[Input]:
    """`folder` is at a commit. That never changes, so these inputs need no stamp."""

    def request() -> list[Input]:
        where = folder.path.strip("/") or None
        tree = HfApi().list_repo_tree(
            folder.repository, where, recursive=True, revision=folder.revision, repo_type="dataset"
        )
        try:
            files = [entry for entry in tree if isinstance(entry, RepoFile)]
        except errors.EntryNotFoundError:
            return []
        return [Input(path=str(folder._replace(path=file.path)), size=file.size) for file in files]

    # The client tries each page six times by itself.
    return kept([constants.ENDPOINT, str(folder)], lambda: ask(request, folder.repository, first_contact=True))


def address(url: str) -> str:
    repository, revision, path = Location.parse(url)
    return hf_hub_url(repository, path, repo_type="dataset", revision=revision)


def headers_for(url: str) -> dict[str, str]:
    """The token goes to the Hub alone."""
    return build_hf_headers(library_name="tokprep") if is_the_hub(url) else {}


def is_the_hub(url: httpx2.URL | str) -> bool:
    return same_host(url, constants.ENDPOINT)


def _try(action: Callable[[], Result]) -> Result:
    """The client lists without a timeout, and takes none for that. A program's other calls stay as they are."""
    hooks = get_session().event_hooks["request"]
    hooks.append(_set_timeout)
    try:
        return action()
    except Exception as error:
        for cause in causes(error):
            if isinstance(cause, errors.HfHubHTTPError) and is_passing(cause.response):
                raise Passing(cause.response) from None
        raise
    finally:
        hooks.remove(_set_timeout)


def _set_timeout(request: httpx2.Request) -> None:
    timeouts = request.extensions.get("timeout") or httpx2.Timeout(None).as_dict()
    request.extensions["timeout"] = {phase: seconds or TIMEOUT_SECONDS for phase, seconds in timeouts.items()}


def kept(key: list[object], make: Callable[[], list[Input]]) -> list[Input]:
    """A cache that is damaged or cannot be written only costs the time."""
    path = cache_root() / "listings" / f"{fingerprint([VERSION, *key])}.json"
    with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        checksum, _, content = path.read_text("utf-8").partition("\n")
        if checksum == fingerprint(content):
            return msgspec.json.decode(content, type=list[Input])
    inputs = make()
    content, draft = msgspec.json.encode(inputs).decode(), path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(f"{fingerprint(content)}\n{content}", "utf-8")
        os.replace(draft, path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
    return inputs
