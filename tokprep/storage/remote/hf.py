"""The Hugging Face Hub: commits, file lists and addresses."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple
from urllib.parse import unquote

from huggingface_hub import HfApi, RepoFile, errors, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from tokprep.errors import TokprepError
from tokprep.inputs import Input
from tokprep.storage.remote.retries import Result, causes, retrying, status_of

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
        return retrying(action, f"the Hub for {repository}", first_contact=first_contact)
    except Exception as error:
        for cause in causes(error):
            if isinstance(cause, errors.OfflineModeIsEnabled):
                raise TokprepError(
                    f"{repository} is on the Hub, but offline mode is on. Unset HF_HUB_OFFLINE, or download the files "
                    "elsewhere and use source=files source.path=FOLDER."
                ) from None
            if isinstance(cause, errors.GatedRepoError) or status_of(cause) == 403:
                raise gated(f"hf://datasets/{repository}@main") from None
            if isinstance(cause, errors.RevisionNotFoundError):
                raise TokprepError(f"{repository} has no such revision. Check source.revision.") from None
            if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
                raise TokprepError(
                    f"The Hub has no data set named {repository}, or it is private. "
                    "Check the name; for a private one, log in with `hf auth login`."
                ) from None
        raise


def gated(url: str) -> TokprepError:
    name = Location.parse(url).repository
    return TokprepError(
        f"{name} is gated. Accept its terms at https://huggingface.co/datasets/{name}, "
        "then log in with `hf auth login` or set HF_TOKEN."
    )


def commit_of(repository: str, revision: str | None) -> str:
    def request() -> str:
        return str(HfApi().dataset_info(repository, revision=revision, timeout=30, expand=["sha"]).sha)

    return ask(request, repository, first_contact=True)


def files_below(folder: Location) -> Iterator[Input]:
    """A commit never changes, so these inputs need no stamp."""

    def request() -> list[object]:
        api, where = HfApi(), folder.path.strip("/") or None
        try:
            return list(
                api.list_repo_tree(
                    folder.repository, where, recursive=True, revision=folder.revision, repo_type="dataset"
                )
            )
        except errors.EntryNotFoundError:
            return []

    for entry in ask(request, folder.repository):
        if isinstance(entry, RepoFile):
            yield Input(path=str(folder._replace(path=entry.path)), size=entry.size)


def address(url: str) -> tuple[str, dict[str, str]]:
    repository, revision, path = Location.parse(url)
    return hf_hub_url(repository, path, repo_type="dataset", revision=revision), build_hf_headers(
        library_name="tokprep"
    )
