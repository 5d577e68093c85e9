"""The folders that a job writes to, labelled so that an error such as a full disk can say which setting to change."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from tokprep.errors import writing_to


@dataclass(frozen=True)
class LabelledFolder:
    """A folder, with the words that error messages use for it. `/` gives a subfolder with the same label."""

    folder: Path
    label: str  # Such as "the scratch folder".
    setting: str  # The config key with which the user can choose another folder.

    def __truediv__(self, subfolder: str) -> "LabelledFolder":
        return replace(self, folder=self.folder / subfolder)

    def named_in_errors(self) -> AbstractContextManager[None]:
        """Return a context that adds the label and the setting to any `OSError` about this folder."""
        return writing_to(self.label, self.folder, self.setting)


def label_as_output(folder: Path) -> LabelledFolder:
    return LabelledFolder(folder, label="the output folder", setting="output_dir")


def label_as_scratch(folder: Path) -> LabelledFolder:
    return LabelledFolder(folder, label="the scratch folder", setting="resources.scratch")
