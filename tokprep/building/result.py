"""What running a job gives back."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Result:
    folder: Path | str  # a string is the URL of a bucket
    tokens: int | None  # of the training split; None until all parts are finished
    documents: int | None
    missing_parts: tuple[int, ...] = ()
    was_finished: bool = False  # before this run
