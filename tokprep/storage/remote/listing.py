"""Find the files that a URL in `source.path` stands for."""

import re
from collections.abc import Callable, Iterable
from multiprocessing.pool import ThreadPool

from tokprep.errors import TokprepError
from tokprep.inputs import Input
from tokprep.storage import credentials
from tokprep.storage.file_names import fixed_folder, is_hidden
from tokprep.storage.input_files import PathMatches
from tokprep.storage.remote import http

_WILDCARD_START = re.compile(r"[*?[]")
_WILDCARD = re.compile(r"(\*\*/|\*\*|\*|\?|\[[^]/]+\])")
_WILDCARD_REGEXES = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_MAX_THREADS = 32


def find(url: str) -> PathMatches:
    """List the files of a URL. An hf:// or s3:// URL may name a file, a folder or a glob; any other is one file."""
    if url.startswith("hf://"):
        return _find_on_hub(url)
    if url.startswith("s3://"):
        return _find_in_s3(url)
    if url.startswith(("https://", "http://")):
        return _find_on_web(url)
    raise TokprepError(f"source.path={url} is not a URL that tokprep reads. Use hf://, https:// or s3://.")


def find_each(urls: list[str], find_one: Callable[[str], PathMatches]) -> list[PathMatches]:
    """Call `find_one` for all URLs in parallel. If several fail, raise the error of the first in the list."""
    # An executor's threads would delay the exit after an error or Ctrl-C. These do not.
    with ThreadPool(min(len(urls), _MAX_THREADS)) as threads:
        results = list(threads.imap(find_one, urls))
    threads.join()
    return results


def pin(paths: list[str], revision: str) -> list[str]:
    """Put `source.revision` into the hf:// URLs. It is one revision for all, or one for each, separated by commas.

    >>> pin(["hf://datasets/a/b/data", "local.jsonl"], "v2")
    ['hf://datasets/a/b@v2/data', 'local.jsonl']
    """
    from tokprep.storage.remote.hub import HubPath

    hub_urls = [path for path in paths if path.startswith("hf://")]
    revisions = revision.split(",")
    if len(revisions) == 1:
        revisions *= len(hub_urls)
    if not hub_urls or len(revisions) != len(hub_urls):
        raise TokprepError(f"source.revision={revision} does not fit the {len(hub_urls)} hf:// URLs in source.path.")
    pinned = {
        url: str(HubPath.parse(url)._replace(revision=its_revision))
        for url, its_revision in zip(hub_urls, revisions, strict=True)
    }
    return [pinned.get(path, path) for path in paths]


def _find_on_hub(url: str) -> PathMatches:
    from tokprep.storage.remote import hub  # Its library is slow to import.

    path = hub.HubPath.parse(url)
    commit = hub.commit_of(path.repository, path.revision)
    path = path._replace(revision=commit)
    pinned_url = str(path)
    may_be_folder = path.path and not _WILDCARD_START.search(pinned_url)
    candidates = hub.files_below(path) if may_be_folder else []
    if not candidates:
        candidates = hub.files_below(hub.HubPath.parse(fixed_folder(pinned_url)))
    matches = _match(pinned_url, candidates)
    matches.commit = commit
    return matches


def _find_in_s3(url: str) -> PathMatches:
    from tokprep.storage.remote import s3  # Its library is optional.

    prefix = _WILDCARD_START.split(url)[0]
    named_object = s3.find_object(url) if prefix == url else None
    return _match(url, [named_object] if named_object else s3.objects(prefix))


def _find_on_web(url: str) -> PathMatches:
    file = http.retrying(lambda: _stat(url), url, first_contact=True)
    without_query = url.partition("?")[0]
    return PathMatches(_folder_of(without_query), [file], [], named_outright=True)


def _stat(url: str) -> Input:
    """Ask a web server for a file's size and stamp.

    This requests the file's first byte, because a URL that is signed for GET refuses HEAD.
    """
    with http.send(credentials.unmask(url), {"Range": "bytes=0-0"}) as response:
        if response.status == 416:  # There is no first byte.
            return Input(path=url, size=0)
        http.check_status(response, url)
        if response.is_range:
            response.read()  # This keeps the connection for the next request.
    if response.file_size is None:
        raise TokprepError(
            f"{url} does not give its size, so an incomplete download would go unnoticed. Download it first."
        )
    return Input(path=url, size=response.file_size, stamp=response.stamp)


def _match(url: str, candidates: Iterable[Input]) -> PathMatches:
    """Select the file that `url` names, or else the files that match it as a glob or lie in a folder that does."""
    files = list(candidates)
    if exact := [file for file in files if file.path == url]:
        return PathMatches(_folder_of(url), exact, [], named_outright=True)
    glob = url.rstrip("/")
    itself_or_below = re.compile(f"{_glob_to_regex(glob)}(?:/.*)?")
    matches = PathMatches(fixed_folder(glob + "/"), [], [], is_folder=not _WILDCARD.search(glob))
    for file in files:
        if not itself_or_below.fullmatch(file.path):
            continue
        names = file.path.removeprefix(matches.root).split("/")
        if any(is_hidden(name) for name in names):
            matches.passed_over.append(file.path)
        else:
            matches.inputs.append(file)
    return matches


def _glob_to_regex(glob: str) -> str:
    r"""Translate a glob, in which only `**` crosses folders.

    >>> print(_glob_to_regex("data/**/[!a]*.txt"))
    data/(?:.*/)?[^a][^/]*\.txt
    """
    regex = ""
    for index, part in enumerate(_WILDCARD.split(glob)):  # Plain text and wildcards alternate.
        if index % 2 == 0:
            regex += re.escape(part)
        elif part.startswith("["):
            regex += part.replace("[!", "[^")
        else:
            regex += _WILDCARD_REGEXES[part]
    return regex


def _folder_of(url: str) -> str:
    return url.rpartition("/")[0] + "/"
