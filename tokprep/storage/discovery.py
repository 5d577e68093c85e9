"""Turning `source.path` into the list of data files that a job reads.

`list_paths` does it in two steps for each entry of `source.path`. It first finds all files that the entry stands for,
on the local disk or through `remote/`. `file_choice.py` then picks the data among them.
"""

import glob
import os
import stat
from collections.abc import Callable, Iterator, Sequence

import xxhash
from msgspec.structs import replace

from tokprep.errors import TokprepError, few
from tokprep.inputs import Input, Listing
from tokprep.settings import absolute
from tokprep.storage import credentials
from tokprep.storage.file_choice import (
    ChosenFiles,
    FileFilter,
    choose_files,
    mixed_splits_warnings,
    no_such_split,
    skipped_matches_warning,
)
from tokprep.storage.file_names import (
    archive_type,
    common_folder,
    fixed_folder,
    is_hidden,
    natural_key,
)
from tokprep.storage.input_files import OUTPUT_MARK, PathMatches, is_output, local_input

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

OF_THE_SPLIT = "of the split"
"""The `detail` of an archive whose own name marks the wanted split, so that its members need not mark it again."""

_MAX_HASHED_BYTES = 16 << 20


def clean_paths(path: Paths | None, taken: dict[str, str] | None = None) -> list[str]:
    """Return the entries of `source.path` as absolute paths, and as URLs whose secrets are masked.

    URLs that differ only in their secrets get different masks. To keep them apart across several sources, pass the
    same dict as `taken` for each.
    """
    if not path:
        raise TokprepError("source.path is not set. Give a file, a folder or a glob, as in source.path=data/.")
    if taken is None:
        taken = {}
    entries = [path] if isinstance(path, str | os.PathLike) else path
    paths = [_clean_path(os.fspath(entry), taken) for entry in entries]
    credentials.use(paths)
    return paths


def _clean_path(path: str, taken: dict[str, str]) -> str:
    if path.startswith("file://"):  # `removeprefix` alone would make a masked URL a plain string, without its original.
        path = path.removeprefix("file://")
    return credentials.mask(path, taken) if "://" in path else absolute(path)


def list_paths(
    paths: Sequence[str],
    file_filter: FileFilter,
    *,
    into_outputs: bool = False,
    files_of_output: Callable[[str], list[str]] | None = None,
) -> Listing:
    """List the data files of cleaned paths. The entries keep their order, and the files of each are in natural order.

    Outputs of tokprep are skipped. With `into_outputs`, a glob may match files inside one. For an entry that
    is itself an output, `files_of_output` returns the names of the files to read.
    """
    credentials.use(paths)
    split = file_filter.split or "train"
    remote_matches = iter(_find_remotes([str(path) for path in paths if "://" in path]))
    entries = []
    for path in paths:
        remote = next(remote_matches) if "://" in path else None
        if files_of_output and (_is_output_in_bucket(remote) if remote else is_output(path)):
            entries.append(_find_in_output(path.rstrip("/") + "/", files_of_output(path), remote))
        else:
            entries.append(remote or _find_local(path, split, into_outputs))

    builder = _ListingBuilder(entries, file_filter)
    for path, entry in zip(paths, entries, strict=True):
        builder.add(path, entry)
    listing = builder.finish()

    lacks_the_split = split != "train" and not builder.has_the_split
    # An archive may hold the split among its members, which are not known until it is read.
    if lacks_the_split and not any(archive_type(file.name) for file in listing.inputs):
        raise no_such_split(split, few(paths, 3))
    return listing


class _ListingBuilder:
    """Collects the data files of the entries of `source.path` into one listing."""

    def __init__(self, entries: list[PathMatches], file_filter: FileFilter) -> None:
        self.has_the_split = False  # Some entry had files that are marked as the wanted split.
        self._filter = file_filter
        self._root = common_folder([entry.root for entry in entries])
        self._has_several_entries = len(entries) > 1
        self._inputs: dict[str, Input] = {}
        self._names_of_any_split: list[str] = []  # Files that are read whichever split they belong to.
        self._skipped_matches: list[tuple[str, PathMatches, ChosenFiles]] = []
        self._listing = Listing(inputs=[], passed_over=[path for entry in entries for path in entry.passed_over])
        commits = [entry.commit for entry in entries]
        if all(commits):
            self._listing.commit = ",".join(map(str, commits))

    def add(self, path: str, entry: PathMatches) -> None:
        """Add the data files of one entry. `entry` has all the files that were found for `path`."""
        files = entry.inputs if entry.named_outright else self._choose(path, entry)
        if not files:
            skipped = f" Skipped: {few(self._listing.passed_over)}." if self._listing.passed_over else ""
            raise TokprepError(f"source.path={path} holds no data files.{skipped} Check the path, or name a file.")
        self.has_the_split |= entry.has_the_split
        takes_any_split = not entry.is_folder or (self._has_several_entries and not entry.has_the_split)
        for file in _in_natural_order(files):
            name = self._relative_name(file)
            if takes_any_split:
                self._names_of_any_split.append(name)
            if file.path in self._inputs:
                self._listing.passed_over.append(f"{file.path} (named twice)")
                continue
            detail = OF_THE_SPLIT if entry.has_the_split and archive_type(name) else ""
            self._inputs[file.path] = Input(path=file.path, size=file.size, stamp=file.stamp, name=name, detail=detail)

    def finish(self) -> Listing:
        """Return the listing. A file that one entry skips and another entry names does not count as skipped."""
        listing = self._listing
        listing.inputs = list(self._inputs.values())
        listing.passed_over = [path for path in listing.passed_over if path not in self._inputs]
        for path, entry, chosen in self._skipped_matches:
            names = [name for name in chosen.skipped_matches if entry.root + name not in self._inputs]
            if names:
                listing.warnings.append(skipped_matches_warning(path, entry.root, names))
        if self._filter.split:
            listing.warnings += mixed_splits_warnings(self._names_of_any_split)
        return listing

    def _choose(self, path: str, entry: PathMatches) -> list[Input]:
        """Return the data files of a folder or a glob, and note the other files in the listing."""
        files = {file.path.removeprefix(entry.root): file for file in entry.inputs}
        chosen = choose_files(
            {name: file.size for name, file in files.items()},
            self._filter,
            entry.root,
            by_split=entry.is_folder and not entry.has_the_split,
            pattern="" if entry.is_folder else os.path.basename(path),
        )
        entry.has_the_split |= chosen.has_the_split
        skipped_names = files.keys() - {*chosen.names, *chosen.other_splits}
        self._listing.passed_over += sorted(files[name].path for name in skipped_names)
        self._listing.other_splits += [files[name].path for name in chosen.other_splits]
        self._listing.warnings += chosen.warnings
        self._skipped_matches.append((path, entry, chosen))
        return [files[name] for name in chosen.names]

    def _relative_name(self, file: Input) -> str:
        """Return a file's path below the folder that all entries share, without a URL's scheme or query."""
        name = file.path.removeprefix(self._root).rpartition("://")[2]
        if file.is_remote:
            name = name.partition("?")[0]
        return name.lstrip("/")


def _in_natural_order(files: list[Input]) -> list[Input]:
    folder = common_folder([file.path for file in files])  # Leaving it out of the keys saves time.
    return sorted(files, key=lambda file: (natural_key(file.path.removeprefix(folder)), file.path))


# Finding the files that an entry stands for


def _find_local(path: str, split: str, into_outputs: bool) -> PathMatches:
    """Find the files that a local file name, folder or glob stands for."""
    if os.path.isdir(path):
        matches = PathMatches(path.rstrip("/") + "/", [], [], is_folder=True)
        paths = [path]
    elif os.path.lexists(path):
        return PathMatches(os.path.dirname(path).rstrip("/") + "/", [local_input(path)], [], named_outright=True)
    else:
        root, paths = _expand_glob(path)
        matches = PathMatches(root, [], [])

    outputs = () if into_outputs else _enclosing_outputs(paths, matches.root)
    files: dict[str, Input] = {}
    for matched_path in paths:
        if matched_path.startswith(outputs):
            continue
        status = os.stat(matched_path)
        if stat.S_ISDIR(status.st_mode):
            files |= {file: local_input(file) for file in _walk(matched_path, split, matches, ancestors=())}
        else:
            files[matched_path] = local_input(matched_path, status)
    matches.inputs = list(files.values())
    matches.passed_over = sorted({*matches.passed_over, *outputs})
    return matches


def _is_output_in_bucket(matches: PathMatches) -> bool:
    is_bucket_folder = matches.is_folder and matches.root.startswith("s3://")
    return is_bucket_folder and any(file.path == matches.root + OUTPUT_MARK for file in matches.inputs)


def _find_in_output(root: str, names: list[str], remote: PathMatches | None) -> PathMatches:
    """Describe some files of an output. `remote` has all of its files, if it is in a bucket."""
    paths = {root + name for name in names}
    inputs = [file for file in remote.inputs if file.path in paths] if remote else list(map(local_input, paths))
    return PathMatches(root, inputs, [], named_outright=True, has_the_split=True)


def _expand_glob(pattern: str) -> tuple[str, list[str]]:
    """Return the deepest folder that a glob names literally, and the paths that the glob matches."""
    root = fixed_folder(pattern)
    while True:  # A real folder's name, such as "set [1]", may look like a pattern.
        next_component = pattern.removeprefix(root).partition("/")[0]
        if not os.path.isdir(root + next_component):
            break
        root += next_component + "/"
    paths = glob.glob(glob.escape(root) + pattern.removeprefix(root), recursive=True)
    if not paths:
        hint = " For several, write 'source.path=[a,b]', or add -m for a job for each." if "," in pattern else ""
        raise TokprepError(f"Nothing matches source.path={pattern}. Give a file, a folder or a glob that exists.{hint}")
    return root, paths


def _enclosing_outputs(paths: list[str], root: str) -> tuple[str, ...]:
    """Return the outputs of tokprep below `root` that contain any of the paths, each with a closing slash."""
    folders: set[str] = set()
    for parent in {path.rpartition("/")[0] for path in paths}:
        folder = os.path.dirname(f"{parent}/")  # This strips repeated slashes.
        while len(folder) >= len(root) and folder not in folders:
            folders.add(folder)
            folder = os.path.dirname(folder)
    return tuple(folder + "/" for folder in folders if is_output(folder))


def _walk(folder: str, split: str, matches: PathMatches, ancestors: tuple[str, ...]) -> Iterator[str]:
    """Yield the files below a folder, and note in `matches` what is skipped.

    `ancestors` holds the real paths of the folders above, so that a link back to one of them is not followed.
    """
    real_path = os.path.realpath(folder)
    if real_path in ancestors or is_output(folder):
        matches.passed_over.append(folder + "/")
        return
    children = list(os.scandir(folder))
    # `DatasetDict.save_to_disk` writes this file, and a folder for each split.
    is_dataset_dict = any(child.name == "dataset_dict.json" for child in children)
    if is_dataset_dict:
        if not os.path.isdir(os.path.join(folder, split)):
            splits = few(sorted(child.name for child in children if child.is_dir()))
            raise TokprepError(f"{folder} has no split named {split}. Set source.split to one of: {splits}.")
        matches.has_the_split = True
    for child in children:
        if is_hidden(child.name) or (is_dataset_dict and child.name != split):
            matches.passed_over.append(child.path + "/" if child.is_dir() else child.path)
        elif child.is_dir():
            yield from _walk(child.path, split, matches, (*ancestors, real_path))
        else:
            yield child.path


def _find_remotes(urls: list[str]) -> list[PathMatches]:
    """Find the files that each URL stands for. Several URLs are looked up at the same time."""
    if len(urls) < 2:
        return [_find_remote(url) for url in urls]
    from tokprep.storage.remote.listing import find_each

    return find_each(urls, _find_remote)


def _find_remote(url: str) -> PathMatches:
    """Find the files that a URL stands for. A small signed file without a stamp is stamped with its hash."""
    from tokprep.storage.remote.file import RemoteFile
    from tokprep.storage.remote.listing import find

    matches = find(url)
    # Secrets are masked, so a later run has only the size and the stamp to tell whether a URL still leads to the same
    # file. Small files often have equal sizes, so the size alone is not enough.
    for index, file in enumerate(matches.inputs):
        if not file.stamp and file.size <= _MAX_HASHED_BYTES and credentials.unmask(file.path) != file.path:
            with RemoteFile(file, file.size) as content:
                matches.inputs[index] = replace(file, stamp=xxhash.xxh3_64_hexdigest(content.read()))
    return matches
