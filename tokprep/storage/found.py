"""What a search for inputs finds, and the errors for one that is no longer as it was found."""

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
