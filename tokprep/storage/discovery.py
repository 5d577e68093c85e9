"""Which files of a folder, a glob or an archive are the data, and what is odd about them."""

import glob
import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import xxhash
from msgspec.structs import replace

from tokprep.errors import TokprepError, few, visible
from tokprep.inputs import Input, Listing
from tokprep.settings import absolute
from tokprep.storage import credentials
from tokprep.storage.file_names import (
    FORMATS,
    LESSER_FORMATS,
    archive_type,
    common_folder,
    fixed_folder,
    is_held_out,
    is_hidden,
    is_metadata,
    kind_of,
    may_describe_data,
    natural_key,
    split_name,
    splits_of,
    usual_name,
    without_compression,
)
from tokprep.storage.input_files import Found, is_output, local_input

OF_THE_SPLIT = "of the split"
"""The `detail` of an archive that was chosen by its own name, so that its members need not mark the split again."""


class NoSuchSplit(TokprepError):
    pass


@dataclass(frozen=True)
class Wanted:
    tests: Sequence[Callable[[str], object]]
    """The files that pass the first test that any passes are the data. If none passes any, all are."""
    split: str | None = "train"  # None for all
    is_text: bool = False  # so that odd kinds of file are worth a warning
    also: Callable[[str], bool] = lambda name: False  # data beside any others


@dataclass
class Choice:
    names: list[str]
    other_splits: list[str] = field(default_factory=list)
    has_the_split: bool = False
    warnings: list[str] = field(default_factory=list)
    skipped_matches: list[str] = field(default_factory=list)


def choose(sizes: Mapping[str, int], wanted: Wanted, root: str, *, by_split: bool, glob: str = "") -> Choice:
    """`sizes` is by name within `root`. That ends in a slash, or else is an archive."""
    candidates, skipped_matches = _without_metadata(list(sizes), glob)
    data = next((found for test in wanted.tests if (found := list(filter(test, candidates)))), candidates)
    data = list(dict.fromkeys([*data, *filter(wanted.also, candidates)]))
    choice = _split(data, wanted.split, root) if by_split and wanted.split else Choice(data)
    if wanted.is_text and data:
        unknown = sorted(set(candidates).difference(data))
        choice.warnings += _doubts({name: sizes[name] for name in choice.names}, unknown, len(data), root)
        choice.skipped_matches = skipped_matches
    return choice


def _without_metadata(names: list[str], glob: str) -> tuple[list[str], list[str]]:
    """Return the files that may be data, and those that are skipped although `glob` asks for them.

    A glob asks for a file if it spells out how the name ends, as `*.py` does and `train*` does not. Such a file is
    skipped only if it may describe other files that the glob matches.

    >>> _without_metadata(["a.py", "readme.py"], "*.py"), _without_metadata(["a.md", "README.md"], "*.md")
    ((['a.py', 'readme.py'], []), (['a.md'], ['README.md']))
    """
    pattern = os.path.basename(glob)
    candidates: list[str] = []
    skipped_matches: list[str] = []
    for name in names:
        file_name = name.rpartition("/")[2]
        if not is_metadata(file_name):
            candidates.append(name)
        elif not pattern.endswith("*") and fnmatchcase(file_name, pattern):
            (skipped_matches if may_describe_data(file_name) else candidates).append(name)
    return (candidates, sorted(skipped_matches)) if candidates else (skipped_matches, [])


def no_such_split(split: str, where: str) -> NoSuchSplit:
    return NoSuchSplit(
        f"source.split={split} cannot apply: it chooses among the files of a folder or an archive by names such as "
        f"train, validation and test, and {where} has none such. Leave it out, and name the files in source.path."
    )


def skipped_matches_warning(glob: str, root: str, names: Sequence[str]) -> str:
    entry = f"{root}**/{visible(os.path.basename(names[0]))}"
    return (
        f"{glob} matches files that were skipped, because their names mark them as documentation or metadata: "
        f"{few(names, 3)}. To read such files too, add an entry, as in {shlex.quote(f'source.path=[{glob},{entry}]')}."
    )


def mixed_splits(names: Sequence[str]) -> str | None:
    """A warning, if files that are all read look like those of several splits."""
    splits = splits_of(names)
    if len(splits) < 2 or not any(map(is_held_out, splits)):
        return None
    return (
        f"Files of several splits are read together: {few((files[0] for files in splits.values()), 4)}. "
        "To take one split, name only its files, or name their folder and set source.split."
    )


def _split(names: list[str], split: str, root: str) -> Choice:
    splits, wanted = splits_of(names), usual_name(split)
    marked = {name for files in splits.values() for name in files}
    has_held_out = any(map(is_held_out, splits))
    # Among many books, one called "night train" and one called "the test" do not make a data set.
    is_data_set = len(splits) > 1 and 2 * len(marked) >= len(names)
    if wanted in splits and (is_data_set or wanted != "train" or len(splits[wanted]) == len(names)):
        return Choice(splits[wanted], sorted(set(names).difference(splits[wanted])), has_the_split=True)
    if (is_data_set and has_held_out) or (splits and wanted != "train"):
        raise NoSuchSplit(
            f"{root} has no split named {split}. Set source.split to one of: {few(sorted(splits))}; or null."
        )
    if not (has_held_out or "train" in splits):
        return Choice(names)
    held_out = sorted(name for other in splits if is_held_out(other) for name in splits[other])
    odd = (
        f"{few(held_out, 3)} may be held-out data"
        if held_out
        else f"only {few(splits['train'], 3)} may be for training"
    )
    return Choice(names, warnings=[f"All files of {root} are read, though by name {odd}. To choose, {_narrow(root)}."])


def _doubts(sizes: Mapping[str, int], unknown: list[str], known: int, root: str) -> Iterator[str]:
    if len(unknown) > known:
        kind = Counter(map(kind_of, unknown)).most_common(1)[0][0]
        advice = _narrow(root, [name for name in unknown if kind_of(name) == kind])
        yield (
            f"Most files of {root} were passed over ({_by_kind(unknown)}), and {known:,} read. "
            f"If those are the data, {advice}, with source.format=text if they are plain text."
        )
    bytes_by_kind = Counter[str]()
    for name, size in sizes.items():
        bytes_by_kind[kind_of(name)] += size
    if len(bytes_by_kind) > 1:
        kind = max(bytes_by_kind, key=lambda kind: (f".{kind}" in FORMATS | LESSER_FORMATS, bytes_by_kind[kind]))
        advice = _narrow(root, [name for name in sizes if kind_of(name) == kind])
        yield f"{root} has unlike kinds of file, and all are read: {_by_kind(list(sizes))}. For {kind} alone, {advice}."
    if twins := [name for name in sizes if split_name(name)[2] and without_compression(name) in sizes]:
        plain = without_compression(twins[0])
        more = f", like {len(twins) - 1:,} more pair(s)" * (len(twins) > 1)
        yield f"Both {plain} and {twins[0]} are read{more}. If one is a copy of the other, {_narrow(root, [plain])}."


def _by_kind(names: list[str]) -> str:
    return few((f"{count:,} {kind}" for kind, count in Counter(map(kind_of, names)).most_common()), 5)


def _narrow(root: str, examples: Sequence[str] = ()) -> str:
    """How to read just the files that end as these do."""
    endings = sorted({_ending(name) for name in examples})
    if not root.endswith("/"):
        return "unpack it and name the files in source.path"
    if not endings or "" in endings:
        return "name the files in source.path"
    globs = [f"{root}**/*{ending}" for ending in endings]
    return "set " + shlex.quote(f"source.path={globs[0] if len(globs) == 1 else '[' + ','.join(globs) + ']'}")


def _ending(name: str) -> str:
    return os.path.basename(name.removeprefix(split_name(name)[0]))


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
    found = [next(remote) if "://" in path else _find_local(path, split, into_outputs) for path in paths]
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


def _find_local(path: str, split: str, into_outputs: bool) -> Found:
    if os.path.lexists(path) and not os.path.isdir(path):
        return Found(os.path.dirname(path).rstrip("/") + "/", [local_input(path)], [], named_outright=True)
    found = Found(path.rstrip("/") + "/", [], [])
    if os.path.isdir(path):
        if is_output(path):
            raise TokprepError(f"source.path={path} is an output of tokprep. To read its tokens, set source=tokens.")
        matches, found.is_folder = [path], True
    else:
        found.root = fixed_folder(path)
        while os.path.isdir(deeper := found.root + path.removeprefix(found.root).partition("/")[0]):
            found.root = deeper + "/"  # a folder's real name may look like a pattern
        matches = glob.glob(glob.escape(found.root) + path.removeprefix(found.root), recursive=True)
        if not matches:
            several = " For several, write 'source.path=[a,b]', or add -m for a job for each." * ("," in path)
            raise TokprepError(
                f"Nothing matches source.path={path}. Give a file, a folder or a glob that exists.{several}"
            )
    files: dict[str, None] = {}
    outputs = () if into_outputs else _enclosing_outputs(matches, found.root)
    found.passed_over += outputs
    for match in matches:
        if not match.startswith(outputs):
            files |= dict.fromkeys(_walk(match, split, found, ()) if os.path.isdir(match) else [match])
    found.inputs = [local_input(file) for file in files]
    found.passed_over = sorted(set(found.passed_over))
    return found


def _enclosing_outputs(paths: list[str], root: str) -> tuple[str, ...]:
    folders: set[str] = set()
    for path in paths:
        while len(path := os.path.dirname(path)) >= len(root) and path not in folders:
            folders.add(path)
    return tuple(folder + "/" for folder in folders if is_output(folder))


def _walk(folder: str, split: str, found: Found, ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors or is_output(folder):
        found.passed_over.append(folder + "/")
        return
    entries = list(os.scandir(folder))
    has_splits = any(entry.name == "dataset_dict.json" for entry in entries)  # `DatasetDict.save_to_disk`
    if has_splits and not os.path.isdir(os.path.join(folder, split)):
        splits = few(sorted(entry.name for entry in entries if entry.is_dir()))
        raise TokprepError(f"{folder} has no split named {split}. Set source.split to one of: {splits}.")
    found.has_the_split |= has_splits
    for entry in entries:
        if is_hidden(entry.name) or (has_splits and entry.name != split):
            found.passed_over.append(entry.path + "/" * entry.is_dir())
        elif entry.is_dir():
            yield from _walk(entry.path, split, found, (*ancestors, real))
        else:
            yield entry.path
