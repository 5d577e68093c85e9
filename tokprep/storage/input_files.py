"""What local and remote input files have in common: how they are described when found, and the errors for a change.

`discovery.py` and `remote/` both build on this module.
"""

import os
import stat
from dataclasses import dataclass

from tokprep.errors import TokprepError
from tokprep.inputs import Input

OUTPUT_MARK = "tokenizer/tokprep.json"
"""Every finished output of tokprep has this file."""


@dataclass
class PathMatches:
    """The files that one entry of `source.path` stands for, before the data files are chosen among them."""

    root: str  # The folder to which the files' names are relative. It ends in a slash.
    inputs: list[Input]
    passed_over: list[str]  # What the search itself has skipped, such as hidden files.
    named_outright: bool = False  # The entry names a single file, which is read whatever it is called.
    is_folder: bool = False
    has_the_split: bool = False  # The inputs are already those of `source.split`.
    commit: str | None = None  # The commit of a Hub repository at which the files were listed.


def local_input(path: str, status: os.stat_result | None = None) -> Input:
    """Describe a local file by its size, and by a stamp of its modification and status change times.

    A caller that has the file's `status` already passes it, as each `stat` is slow on a shared file system.
    """
    status = status or os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise TokprepError(f"{path} is not a regular file, so a job could not resume from it. Save it to a file first.")
    return Input(path=path, size=status.st_size, stamp=f"{status.st_mtime_ns} {status.st_ctime_ns}")


def check_unchanged(file: Input, status: os.stat_result) -> None:
    """Raise an error if a local file's size or modification time differs from when it was listed."""
    # The status change time also moves with a chmod or a backup, which must not stop a running job.
    modification_time, _, _ = file.stamp.partition(" ")
    if status.st_size != file.size or str(status.st_mtime_ns) != modification_time:
        raise changed(file)


def is_output(folder: str) -> bool:
    """Tell whether tokprep wrote a folder, or is writing it."""
    return any(os.path.exists(os.path.join(folder, mark)) for mark in (".tokprep", OUTPUT_MARK))


def changed(file: Input) -> TokprepError:
    """Return the error for an input that changed while it was read."""
    return TokprepError(
        f"{file.path} changed while the job ran. When nothing writes to it any more, run the same command to go on."
    )


def vanished(file: Input) -> TokprepError:
    """Return the error for an input that no longer exists."""
    return TokprepError(
        f"The input {file.path} is gone. Put it back and run the same command; "
        "to go on without it, leave an empty file in its place."
    )
