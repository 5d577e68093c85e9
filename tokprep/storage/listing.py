"""Turning `source.path` into a list of data files."""

import os
from collections.abc import Sequence

import xxhash
from msgspec.structs import replace

from tokprep.errors import TokprepError, few
from tokprep.inputs import Input, Listing
from tokprep.settings import absolute
from tokprep.storage import credentials, local
from tokprep.storage.choosing import OF_THE_SPLIT, Wanted, choose, mixed_splits, no_such_split, skipped_matches_warning
from tokprep.storage.found import Found
from tokprep.storage.names import archive_type, common_folder, natural_key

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


def list_paths(paths: Sequence[str], wanted: Wanted, *, into_outputs: bool = False) -> Listing:
    """Entries keep their order; the files within an entry are in natural order.

    Outputs of tokprep are passed over, except by a glob with `into_outputs`.
    """
    credentials.use(paths)
    split = wanted.split or "train"
    remote = iter(_find_remotes([str(path) for path in paths if "://" in path]))
    found = [next(remote) if "://" in path else local.find(path, split, into_outputs) for path in paths]
    root, inputs = common_folder([entry.root for entry in found]), dict[str, Input]()
    listing = Listing(inputs=[], passed_over=[path for entry in found for path in entry.passed_over])
    unsorted: list[str] = []  # the files that are read whatever their split
    for path, entry in zip(paths, found, strict=True):
        if not (chosen := entry.inputs if entry.named_outright else _choose(path, entry, wanted, listing)):
            others = f" Passed over: {few(listing.passed_over)}." if listing.passed_over else ""
            raise TokprepError(f"source.path={path} holds no data files.{others} Check the path, or name a file.")
        for file in sorted(chosen, key=lambda file: (natural_key(file.path), file.path)):
            if file.path in inputs:
                listing.passed_over.append(f"{file.path} (named twice)")
            name = file.path.removeprefix(root).rpartition("://")[2]
            name = (name.partition("?")[0] if file.is_remote else name).lstrip("/")
            detail = OF_THE_SPLIT if entry.has_the_split and archive_type(name) else ""
            inputs.setdefault(
                file.path, Input(path=file.path, size=file.size, stamp=file.stamp, name=name, detail=detail)
            )
            unsorted += [name] * (not entry.is_folder or (len(found) > 1 and not entry.has_the_split))
    listing.inputs = list(inputs.values())
    listing.passed_over = [path for path in listing.passed_over if path not in inputs]  # Another entry may name them.
    for path, entry in zip(paths, found, strict=True):
        if skipped := [name for name in entry.skipped_matches if entry.root + name not in inputs]:
            listing.warnings.append(skipped_matches_warning(path, entry.root, skipped))
    has_archives = any(archive_type(file.name) for file in listing.inputs)  # those are asked when they are read
    if split != "train" and not (has_archives or any(entry.has_the_split for entry in found)):
        raise no_such_split(split, few(paths, 3))
    if wanted.split and (warning := mixed_splits(unsorted)):
        listing.warnings.append(warning)
    commits = [entry.commit for entry in found]
    listing.commit = ",".join(map(str, commits)) if all(commits) else None
    return listing


def _choose(path: str, entry: Found, wanted: Wanted, listing: Listing) -> list[Input]:
    files = {file.path.removeprefix(entry.root): file for file in entry.inputs}
    sizes = {name: file.size for name, file in files.items()}
    by_split = entry.is_folder and not entry.has_the_split
    choice = choose(sizes, wanted, entry.root, by_split=by_split, glob="" if entry.is_folder else path)
    entry.skipped_matches = choice.skipped_matches
    entry.has_the_split |= choice.has_the_split
    listing.other_splits += [files[name].path for name in choice.other_splits]
    listing.passed_over += sorted(files[name].path for name in files.keys() - {*choice.names, *choice.other_splits})
    listing.warnings += choice.warnings
    return [files[name] for name in choice.names]


def _find_remotes(urls: list[str]) -> list[Found]:
    if len(urls) < 2:
        return list(map(_find_remote, urls))
    from tokprep.storage.remote.listing import find_each

    return find_each(urls, _find_remote)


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
