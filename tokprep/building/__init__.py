"""The life of an output. Start with `build` in `build.py`.

`compare` finds out what has to change in a stored output, and `apply` changes its plan. `part` then runs the pipeline
on one machine, or `schedule` spreads it over tasks. `finish` writes the manifest.
"""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `Job.run` returns.

    Attributes:
        folder: The output. A string is the URL of a bucket.
        tokens: The tokens in the training split, or None until all parts are finished.
        documents: The documents in the training split, or None until then.
        missing_parts: The parts that other jobs have yet to finish, if this one has run only its `part`.
        was_finished: Whether the output was finished before this run.
    """

    folder: Path | str
    tokens: int | None
    documents: int | None
    missing_parts: tuple[int, ...] = ()
    was_finished: bool = False
