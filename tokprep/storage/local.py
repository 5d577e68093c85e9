"""Inputs on a local disk: what a path, a folder or a glob stands for."""

import glob
import os
import stat
from collections.abc import Iterator

from tokprep.errors import TokprepError, few
from tokprep.inputs import Input
from tokprep.storage.found import Found, changed
from tokprep.storage.names import fixed_folder, is_hidden


def local_input(path: str) -> Input:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise TokprepError(f"{path} is not a regular file, so a job could not resume from it. Save it to a file first.")
    return Input(path=path, size=status.st_size, stamp=f"{status.st_mtime_ns} {status.st_ctime_ns}")


def check_unchanged(file: Input, status: os.stat_result) -> None:
    # The stamp's second half also moves with a chmod or a backup. That is reason to look again at the next start only.
    if (status.st_size, str(status.st_mtime_ns)) != (file.size, file.stamp.partition(" ")[0]):
        raise changed(file)


def is_output(folder: str) -> bool:
    """Whether tokprep wrote a folder, or is writing it."""
    return any(os.path.exists(os.path.join(folder, mark)) for mark in (".tokprep", "tokenizer/tokprep.json"))


def find(path: str, split: str, into_outputs: bool) -> Found:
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
