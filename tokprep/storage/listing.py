"""Turning `source.path` into a list of data files."""

import os
from collections.abc import Callable, Sequence

import xxhash
from msgspec.structs import replace

from tokprep.errors import TokprepError, few
from tokprep.inputs import Input, Listing
from tokprep.settings import absolute
from tokprep.storage import credentials, local
from tokprep.storage.found import Found
from tokprep.storage.names import common_folder, is_metadata, natural_key

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_MOST_HASHED_BYTES = 16 << 20


def clean_paths(path: Paths | None, taken: dict[str, str] | None = None) -> list[str]:
    """Absolute paths, and URLs that are masked apart from each other and from those in `taken`."""
    if not path:
        raise TokprepError("source.path is not set. Give a file, a folder or a glob, as in source.path=data/.")
    paths = [os.fspath(item) for item in ([path] if isinstance(path, str | os.PathLike) else path)]
    paths = [item.removeprefix("file://") if item.startswith("file://") else item for item in paths]
    taken = {} if taken is None else taken
    paths = [credentials.mask(item, taken) if "://" in item else absolute(item) for item in paths]
    credentials.use(paths)
    return paths


def list_paths(
    paths: Sequence[str], is_data: Callable[[str], bool], split: str = "train", *, into_outputs: bool = False
) -> Listing:
    """Entries keep their order; the files within an entry are in natural order.

    Outputs of tokprep are passed over, except by a glob with `into_outputs`.
    """
    credentials.use(paths)
    found = [_find_remote(str(path)) if "://" in path else local.find(path, split, into_outputs) for path in paths]
    root = common_folder([entry.root for entry in found])
    inputs: dict[str, Input] = {}
    passed_over = [path for entry in found for path in entry.passed_over]
    for path, entry in zip(paths, found, strict=True):
        chosen = entry.inputs
        if not entry.named_outright:
            chosen = [file for file in chosen if not is_metadata(os.path.basename(file.path))]
            # Files of no known format are data only where nothing else is, as in a folder of Markdown.
            chosen = [file for file in chosen if is_data(file.path)] or chosen
            passed_over += sorted({file.path for file in entry.inputs} - {file.path for file in chosen})
        if not chosen:
            others = f" Passed over: {few(passed_over)}." if passed_over else ""
            raise TokprepError(f"source.path={path} holds no data files.{others} Check the path, or name a file.")
        for file in sorted(chosen, key=lambda file: (natural_key(file.path), file.path)):
            if file.path in inputs:
                passed_over.append(f"{file.path} (named twice)")
            name = file.path.removeprefix(root).rpartition("://")[2]
            name = name.partition("?")[0] if file.is_remote else name
            inputs.setdefault(file.path, Input(path=file.path, size=file.size, stamp=file.stamp, name=name.lstrip("/")))
    commits = [entry.commit for entry in found]
    commit = ",".join(map(str, commits)) if all(commits) else None
    return Listing(inputs=list(inputs.values()), passed_over=passed_over, commit=commit)


def _find_remote(url: str) -> Found:
    from tokprep.storage.remote.file import RemoteFile
    from tokprep.storage.remote.listing import find

    found = find(url)
    # Between two runs, only size and stamp tell a fresh signature from another file, and small files share sizes.
    for place, file in enumerate(found.inputs):
        if not file.stamp and file.size <= _MOST_HASHED_BYTES and credentials.unmask(file.path) != file.path:
            with RemoteFile(file, file.size) as content:
                found.inputs[place] = replace(file, stamp=xxhash.xxh3_64_hexdigest(content.read()))
    return found
