"""Which files of a folder, a glob or an archive are the data, and what is odd about them."""

import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from tokprep.errors import TokprepError, few, visible
from tokprep.storage.names import (
    FORMATS,
    LESSER_FORMATS,
    is_metadata,
    kind_of,
    may_describe_data,
    split_name,
    without_compression,
)
from tokprep.storage.splits import is_held_out, splits_of, usual_name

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
