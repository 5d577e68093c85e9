"""What a search for inputs finds, and the errors for one that is no longer as it was found."""

import os
import stat
from dataclasses import dataclass, field

from tokprep.errors import TokprepError
from tokprep.inputs import Input


@dataclass
class Found:
    """What one entry of `source.path` stands for."""

    root: str  # names are relative to this; it ends in a slash
    inputs: list[Input]
    passed_over: list[str]
    named_outright: bool = False
    is_folder: bool = False
    has_the_split: bool = False  # its inputs are those of `source.split`
    commit: str | None = None
    skipped_matches: list[str] = field(default_factory=list)


def changed(file: Input) -> TokprepError:
    return TokprepError(f"{file.path} changed while the job ran. When it is at rest, run the same command to go on.")


def vanished(file: Input) -> TokprepError:
    return TokprepError(
        f"The input {file.path} is gone. Put it back and run the same command; "
        "to go on without it, leave an empty file in its place."
    )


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
