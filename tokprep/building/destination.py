"""Where a job's finished files go. A build always works in a local folder, and tells this what it is about to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from tokprep.building.opening import open_folder
from tokprep.output.journal import unfinished_parts
from tokprep.output.plan import Plan
from tokprep.pipeline.upload import Uploader
from tokprep.spec.resolved import ResolvedJob
from tokprep.spec.spec import Spec
from tokprep.storage.durable import inside
from tokprep.storage.places import output_place


class Destination:
    """The plain case, in which they stay in that folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.location: Path | str = folder

    @contextmanager
    def in_use(self) -> Iterator[Self]:
        with output_place(self.folder).named_in_errors():
            yield self

    def size(self, name: str) -> int | None:
        """Of a finished file, if it is there."""
        return path.stat().st_size if (path := inside(self.folder, name)).exists() else None

    def open(self, spec: Spec) -> ResolvedJob:
        return open_folder(spec, self.folder)

    @contextmanager
    def running(self, job: ResolvedJob, part: int) -> Iterator[Uploader | None]:
        yield None

    def unfinished_parts(self, plan: Plan) -> list[int]:
        """If there are none, the folder then has the journals of all."""
        return unfinished_parts(self.folder, plan)

    @contextmanager
    def finishing(self) -> Iterator[None]:
        yield
