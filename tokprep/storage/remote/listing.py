"""What a URL in `source.path` stands for."""

import re
from collections.abc import Callable, Iterable
from multiprocessing.pool import ThreadPool

from tokprep.errors import TokprepError
from tokprep.inputs import Input
from tokprep.storage import credentials
from tokprep.storage.found import Found
from tokprep.storage.names import fixed_folder, is_hidden
from tokprep.storage.remote.http import check_status, retrying, send

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_AT_ONCE = 32


def find(url: str) -> Found:
    if url.startswith("hf://"):
        from tokprep.storage.remote import hub

        location = hub.HubPath.parse(url)
        location = location._replace(revision=hub.commit_of(location.repository, location.revision))
        url = str(location)
        below = hub.files_below(location) if location.path and not re.search(r"[*?[]", url) else []
        found = _select(url, below or hub.files_below(hub.HubPath.parse(fixed_folder(url))))
        found.commit = location.revision
        return found
    if url.startswith("s3://"):
        from tokprep.storage.remote import s3

        fixed = re.split(r"[*?[]", url)[0]
        return _select(url, [one] if fixed == url and (one := s3.find_object(url)) else s3.objects(fixed))
    if url.startswith(("https://", "http://")):
        file = retrying(lambda: _look_at(url), url, first_contact=True)
        return Found(url.partition("?")[0].rpartition("/")[0] + "/", [file], [], named_outright=True)
    raise TokprepError(f"source.path={url} is not a URL that tokprep reads. Use hf://, https:// or s3://.")


def find_each(urls: list[str], find_one: Callable[[str], Found]) -> list[Found]:
    """Side by side, as each waits for a server. The first error in their order is raised."""
    with ThreadPool(min(len(urls), _AT_ONCE)) as threads:  # unlike an executor's, they hold up no exit
        found = list(threads.imap(find_one, urls))
    threads.join()
    return found


def pin(paths: list[str], revision: str) -> list[str]:
    """Put `source.revision` into the Hub URLs. It is one revision for all, or one for each, parted by commas."""
    from tokprep.storage.remote import hub

    hub_paths = [path for path in paths if path.startswith("hf://")]
    revisions = revision.split(",")
    if len(revisions) not in (1, len(hub_paths)) or not hub_paths:
        raise TokprepError(f"source.revision={revision} does not fit the {len(hub_paths)} hf:// URLs in source.path.")
    pinned = dict(zip(hub_paths, revisions * len(hub_paths), strict=False))
    return [str(hub.HubPath.parse(path)._replace(revision=pinned[path])) if path in pinned else path for path in paths]


def _select(url: str, candidates: Iterable[Input]) -> Found:
    """The file that `url` names, or those in the folders and files that match it."""
    files = list(candidates)
    if exact := [file for file in files if file.path == url]:
        return Found(url.rpartition("/")[0] + "/", exact, [], named_outright=True)
    parts = re.split(r"(\*\*/|\*\*|\*|\?|\[[^]/]+\])", url.rstrip("/"))
    regex = "".join(
        _WILDCARDS.get(part, part.replace("[!", "[^")) if place % 2 else re.escape(part)
        for place, part in enumerate(parts)
    )
    found = Found(fixed_folder(url.rstrip("/") + "/"), [], [], is_folder=len(parts) == 1)
    for file in files:
        if re.fullmatch(f"{regex}(?:/.*)?", file.path):
            if any(map(is_hidden, file.path.removeprefix(found.root).split("/"))):
                found.passed_over.append(file.path)
            else:
                found.inputs.append(file)
    return found


def _look_at(url: str) -> Input:
    # A URL that is signed for GET refuses HEAD.
    with send(credentials.unmask(url), {"Range": "bytes=0-0"}) as response:
        if response.status == 416:
            return Input(path=url, size=0)
        check_status(response, url)
        size, stamp = response.file_size, response.stamp
        if response.status == 206:
            response.read()  # which keeps the connection
    if size is None:
        raise TokprepError(f"{url} does not tell its size, so a cut-off reply would go unnoticed. Download it first.")
    return Input(path=url, size=size, stamp=stamp)
