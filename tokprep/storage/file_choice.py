"""Chooses the data files among those of a folder, a glob or an archive, and warns of what looks odd.

It goes by names and sizes alone, and opens nothing. It leaves out metadata, other kinds of file, and other splits.
`discovery.py` uses it for the files that it has found, and the reader of archives for their members.
"""

import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from tokprep.errors import TokprepError, few, visible
from tokprep.storage.file_names import (
    FALLBACK_FORMATS,
    FORMATS,
    canonical_split,
    is_compressed,
    is_held_out,
    is_metadata,
    kind_of,
    may_describe_data,
    split_name,
    splits_of,
    without_compression,
)


class NoSuchSplit(TokprepError):
    """The files do not have the split that `source.split` asks for."""


@dataclass(frozen=True)
class FileFilter:
    """The rule by which a source tells its data files from the others in a folder."""

    tests: Sequence[Callable[[str], object]]
    """Tests of a file's name, in order of preference. The first test that any file passes selects the data.

    If no file passes any test, all files are data.
    """
    split: str | None = "train"  # None takes all splits.
    warns_of_odd_files: bool = False
    always_takes: Callable[[str], bool] = lambda name: False  # Files that pass this are data, whatever `tests` say.


@dataclass
class ChosenFiles:
    """The data files of a folder, a glob or an archive, and what there is to say about the others."""

    names: list[str]
    other_splits: list[str] = field(default_factory=list)
    has_the_split: bool = False  # The names mark the wanted split.
    warnings: list[str] = field(default_factory=list)
    skipped_matches: list[str] = field(default_factory=list)  # Files that a glob asks for, but that look like metadata.


def choose_files(
    sizes: Mapping[str, int], file_filter: FileFilter, root: str, *, by_split: bool, pattern: str = ""
) -> ChosenFiles:
    """Choose the data among the files of a folder, a glob or an archive.

    Args:
        sizes: Each file's size in bytes, by its name within `root`.
        file_filter: The rule for which kinds of file, and which split, are wanted.
        root: A folder with its closing slash, or the path of an archive. Only messages use it.
        by_split: Whether to leave out the files of other splits.
        pattern: The last component of the glob that matched the files, if one did.

    >>> sizes = {"README.md": 1, "train.csv": 9, "test.csv": 3}
    >>> chosen = choose_files(sizes, FileFilter([]), "/d/", by_split=True)
    >>> chosen.names, chosen.other_splits
    (['train.csv'], ['test.csv'])
    """
    candidates, skipped_matches = _without_metadata(list(sizes), pattern)
    data_files = _apply_filter(candidates, file_filter)
    if by_split and file_filter.split:
        chosen = _choose_split(data_files, file_filter.split, root)
    else:
        chosen = ChosenFiles(data_files)
    if file_filter.warns_of_odd_files and data_files:
        chosen_sizes = {name: sizes[name] for name in chosen.names}
        other_files = sorted(set(candidates).difference(data_files))
        chosen.warnings += _mostly_skipped_warnings(other_files, len(data_files), root)
        chosen.warnings += _mixed_kinds_warnings(chosen_sizes, root)
        chosen.warnings += _compressed_twin_warnings(chosen_sizes, root)
        chosen.skipped_matches = skipped_matches
    return chosen


def _without_metadata(names: list[str], pattern: str) -> tuple[list[str], list[str]]:
    """Return the files that may be data, and the files that are skipped although the glob `pattern` asks for them.

    A glob asks for a file if it states how the name ends, as `*.py` does and `train*` does not. Such a file is
    skipped only if it may describe other files that the glob matches.

    >>> _without_metadata(["a.py", "readme.py"], "*.py"), _without_metadata(["a.md", "README.md"], "*.md")
    ((['a.py', 'readme.py'], []), (['a.md'], ['README.md']))
    """
    candidates = []
    skipped_matches = []
    for name in names:
        file_name = name.rpartition("/")[2]
        if not is_metadata(file_name):
            candidates.append(name)
        elif not pattern.endswith("*") and fnmatchcase(file_name, pattern):
            if may_describe_data(file_name):
                skipped_matches.append(name)
            else:
                candidates.append(name)
    if not candidates:
        return skipped_matches, []
    return candidates, sorted(skipped_matches)


def _apply_filter(names: list[str], file_filter: FileFilter) -> list[str]:
    """Return the names of the kinds of file that are data, whatever their split."""
    selected = names
    for test in file_filter.tests:
        passing = [name for name in names if test(name)]
        if passing:
            selected = passing
            break
    return list(dict.fromkeys([*selected, *filter(file_filter.always_takes, names)]))


def _choose_split(names: list[str], split: str, root: str) -> ChosenFiles:
    """Choose the files of one split if the names mark splits, and otherwise all of them."""
    names_by_split = splits_of(names)
    wanted = canonical_split(split)
    marked_names = {name for files in names_by_split.values() for name in files}
    held_out_names = sorted(name for other, files in names_by_split.items() if is_held_out(other) for name in files)
    # Among many books, one called "night train" and one called "the test" do not make a data set.
    is_data_set = len(names_by_split) > 1 and 2 * len(marked_names) >= len(names)
    is_default_split = wanted == "train"

    if wanted in names_by_split:
        wanted_names = names_by_split[wanted]
        if is_data_set or not is_default_split or len(wanted_names) == len(names):
            return ChosenFiles(wanted_names, sorted(set(names).difference(wanted_names)), has_the_split=True)
    if (is_data_set and held_out_names) or (names_by_split and not is_default_split):
        raise NoSuchSplit(
            f"{root} has no split named {split}. Set source.split to one of: {few(sorted(names_by_split))}; or null."
        )
    if held_out_names:
        concern = f"{few(held_out_names, 3)} may be held-out data"
    elif "train" in names_by_split:
        concern = f"only {few(names_by_split['train'], 3)} may be for training"
    else:
        return ChosenFiles(names)
    warning = f"All files of {root} are read, though by name {concern}. To choose, {_how_to_narrow(root)}."
    return ChosenFiles(names, warnings=[warning])


# Errors and warnings about the choice


def no_such_split(split: str, where: str) -> NoSuchSplit:
    """Return the error for a `source.split` where no names mark any split."""
    return NoSuchSplit(
        f"source.split={split} cannot apply: it chooses among the files of a folder or an archive by names such as "
        f"train, validation and test, and {where} has none such. Leave it out, and name the files in source.path."
    )


def skipped_matches_warning(path: str, root: str, names: Sequence[str]) -> str:
    """Warn that the glob `path` matches files that are skipped as metadata, and say how to read them too."""
    entry = f"{root}**/{visible(os.path.basename(names[0]))}"
    setting = shlex.quote(f"source.path=[{path},{entry}]")
    return (
        f"{path} matches files that were skipped, because their names mark them as documentation or metadata: "
        f"{few(names, 3)}. To read such files too, add an entry, as in {setting}."
    )


def mixed_splits_warnings(names: Sequence[str]) -> Iterator[str]:
    """Warn if files that are all read belong to several splits, of which one is held out."""
    names_by_split = splits_of(names)
    if len(names_by_split) > 1 and any(map(is_held_out, names_by_split)):
        examples = few((files[0] for files in names_by_split.values()), 4)
        yield (
            f"Files of several splits are read together: {examples}. "
            "To take one split, name only its files, or name their folder and set source.split."
        )


def _mostly_skipped_warnings(skipped: list[str], read_count: int, root: str) -> Iterator[str]:
    """Warn if more files are skipped for their kind than are read."""
    if len(skipped) > read_count:
        commonest_kind, _ = Counter(map(kind_of, skipped)).most_common(1)[0]
        advice = _how_to_narrow(root, [name for name in skipped if kind_of(name) == commonest_kind])
        yield (
            f"Most files of {root} were skipped ({_count_by_kind(skipped)}), and {read_count:,} read. "
            f"If those are the data, {advice}, with source.format=text if they are plain text."
        )


def _mixed_kinds_warnings(sizes: Mapping[str, int], root: str) -> Iterator[str]:
    """Warn if several kinds of file are read, and say how to read only the known kind that has the most bytes."""
    bytes_by_kind = Counter[str]()
    for name, size in sizes.items():
        bytes_by_kind[kind_of(name)] += size
    if len(bytes_by_kind) > 1:
        known_kinds = [kind for kind in bytes_by_kind if f".{kind}" in FORMATS | FALLBACK_FORMATS]
        main_kind = max(known_kinds or bytes_by_kind, key=lambda kind: bytes_by_kind[kind])
        advice = _how_to_narrow(root, [name for name in sizes if kind_of(name) == main_kind])
        yield (
            f"{root} has several kinds of file, and all are read: {_count_by_kind(list(sizes))}. "
            f"For {main_kind} alone, {advice}."
        )


def _compressed_twin_warnings(sizes: Mapping[str, int], root: str) -> Iterator[str]:
    """Warn if a file is read beside what may be its compressed copy."""
    twins = [name for name in sizes if is_compressed(name) and without_compression(name) in sizes]
    if twins:
        plain = without_compression(twins[0])
        more = f", like {len(twins) - 1:,} more pair(s)" if len(twins) > 1 else ""
        advice = _how_to_narrow(root, [plain])
        yield f"Both {plain} and {twins[0]} are read{more}. If one is a copy of the other, {advice}."


def _count_by_kind(names: list[str]) -> str:
    """Return a summary such as "12 jsonl, 1 txt"."""
    return few((f"{count:,} {kind}" for kind, count in Counter(map(kind_of, names)).most_common()), 5)


def _how_to_narrow(root: str, examples: Sequence[str] = ()) -> str:
    """Return advice on how to read only the files whose names end as those of the `examples` do.

    >>> _how_to_narrow("/d/", ["a.jsonl.gz"])
    "set 'source.path=/d/**/*.jsonl.gz'"
    """
    is_archive = not root.endswith("/")
    if is_archive:
        return "unpack it and name the files in source.path"
    endings = sorted({os.path.basename(name.removeprefix(split_name(name).stem)) for name in examples})
    if not endings or "" in endings:
        return "name the files in source.path"
    globs = [f"{root}**/*{ending}" for ending in endings]
    value = globs[0] if len(globs) == 1 else f"[{','.join(globs)}]"
    return "set " + shlex.quote(f"source.path={value}")
