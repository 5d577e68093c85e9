"""A job: the stages and settings that make one output folder."""

from dataclasses import dataclass
from pathlib import Path

from tokprep.building import Result
from tokprep.building.build import build
from tokprep.errors import TokprepError, explained
from tokprep.settings import absolute
from tokprep.spec.identity import folder_name
from tokprep.spec.spec import Spec
from tokprep.storage.places import output_place


@dataclass(kw_only=True)
class Job(Spec):
    """Each argument is the config key of the same name; docs/config.md describes them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reproduce and self.folder == Path(absolute(self.reproduce)):
            raise TokprepError("reproduce and output_dir name the same folder. Choose another output_dir.")

    def run(self) -> Result:
        """Build the output on this machine, go on with it, or find that it is finished."""
        with explained(), output_place(folder := self.folder).named_in_errors():
            return build(self, folder)

    @property
    def folder(self) -> Path:
        if self.output_dir:
            return Path(absolute(self.output_dir))
        return Path("outputs", folder_name(self)).absolute()
