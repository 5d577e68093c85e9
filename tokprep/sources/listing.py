"""Turning `source.path` into a list of data files."""

import glob
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import xxhash
from msgspec.structs import replace

from tokprep import credentials
from tokprep.errors import TokprepError, few
from tokprep.settings import absolute
from tokprep.sources.base import Input, Listing
from tokprep.sources.names import common_folder, is_hidden, is_metadata, natural_key

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_MOST_HASHED_BYTES = 16 << 20


@dataclass
class Found:
    """What one entry of `source.path` stands for."""

    root: str  # names are relative to this; it ends in a slash
    inputs: list[Input]
    passed_over: list[str]
    named_outright: bool = False
    commit: str | None = None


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
    found = [_find_remote(str(path)) if "://" in path else _find_local(path, split, into_outputs) for path in paths]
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


def local_input(path: str) -> Input:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise TokprepError(f"{path} is not a regular file, so a job could not resume from it. Save it to a file first.")
    return Input(path=path, size=status.st_size, stamp=f"{status.st_mtime_ns} {status.st_ctime_ns}")


def check_unchanged(file: Input, status: os.stat_result) -> None:
    # The stamp's second half also moves with a chmod or a backup. That is reason to look again at the next start only.
    if (status.st_size, str(status.st_mtime_ns)) != (file.size, file.stamp.partition(" ")[0]):
        raise changed(file)


def changed(file: Input) -> TokprepError:
    return TokprepError(f"{file.path} changed while the job ran. When it is at rest, run the same command to go on.")


def vanished(file: Input) -> TokprepError:
    return TokprepError(
        f"The input {file.path} is gone. Put it back and run the same command; "
        "to go on without it, leave an empty file in its place."
    )


def is_output(folder: str) -> bool:
    """Whether tokprep wrote a folder, or is writing it."""
    return any(os.path.exists(os.path.join(folder, mark)) for mark in (".tokprep", "tokenizer/tokprep.json"))


def _find_remote(url: str) -> Found:
    from tokprep.sources.remote.file import RemoteFile
    from tokprep.sources.remote.listing import find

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
        matches = [path]
    else:
        found.root = fixed_folder(path)
        while os.path.isdir(deeper := found.root + path.removeprefix(found.root).partition("/")[0]):
            found.root = deeper + "/"  # a folder's real name may look like a pattern
        matches = glob.glob(glob.escape(found.root) + path.removeprefix(found.root), recursive=True)
        if not matches:
            raise TokprepError(f"Nothing matches source.path={path}. Give a file, a folder or a glob that exists.")
    files: dict[str, None] = {}
    outputs = () if into_outputs else _enclosing_outputs(matches, found.root)
    found.passed_over += outputs
    for match in matches:
        if not match.startswith(outputs):
            files |= dict.fromkeys(_walk(match, split, found.passed_over, ()) if os.path.isdir(match) else [match])
    found.inputs = [local_input(file) for file in files]
    found.passed_over = sorted(set(found.passed_over))
    return found


def fixed_folder(pattern: str) -> str:
    """The folder above a pattern's first wildcard."""
    first = min((pattern.index(char) for char in "*?[" if char in pattern), default=len(pattern))
    return pattern[:first].rpartition("/")[0] + "/"


def _enclosing_outputs(paths: list[str], root: str) -> tuple[str, ...]:
    folders: set[str] = set()
    for path in paths:
        while len(path := os.path.dirname(path)) >= len(root) and path not in folders:
            folders.add(path)
    return tuple(folder + "/" for folder in folders if is_output(folder))


def _walk(folder: str, split: str, passed_over: list[str], ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors or is_output(folder):
        passed_over.append(folder + "/")
        return
    entries = list(os.scandir(folder))
    has_splits = any(entry.name == "dataset_dict.json" for entry in entries)  # `DatasetDict.save_to_disk`
    if has_splits and not os.path.isdir(os.path.join(folder, split)):
        splits = few(sorted(entry.name for entry in entries if entry.is_dir()))
        raise TokprepError(f"{folder} has no split named {split}. Set source.split to one of: {splits}.")
    for entry in entries:
        if is_hidden(entry.name) or (has_splits and entry.name != split):
            passed_over.append(entry.path + "/" * entry.is_dir())
        elif entry.is_dir():
            yield from _walk(entry.path, split, passed_over, (*ancestors, real))
        else:
            yield entry.path
