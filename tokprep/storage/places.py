"""The folders that a job writes to, as a full disk's message names them."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from tokprep.errors import writing_to


@dataclass(frozen=True)
class Place:
    folder: Path
    name: str
    setting: str  # that moves it

    def __truediv__(self, inner: str) -> "Place":
        return replace(self, folder=self.folder / inner)

    def named_in_errors(self) -> AbstractContextManager[None]:
        return writing_to(self.name, self.folder, self.setting)


def output_place(folder: Path) -> Place:
    return Place(folder, "the output folder", "output_dir")


def scratch_place(folder: Path) -> Place:
    return Place(folder, "the scratch folder", "resources.scratch")
