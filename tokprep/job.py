"""A job: the stages and settings that make one output folder."""

from dataclasses import dataclass
from pathlib import Path

from tokprep.building import Result
from tokprep.building.build import build
from tokprep.building.destination import Destination
from tokprep.errors import TokprepError, explained
from tokprep.hashing import fingerprint
from tokprep.settings import absolute
from tokprep.sources import Files
from tokprep.spec.identity import folder_name
from tokprep.spec.spec import Spec, ingredients
from tokprep.storage.bucket import Bucket, locate_output
from tokprep.storage.listing import clean_paths


@dataclass(kw_only=True)
class Job(Spec):
    """Each argument is the config key of the same name; docs/config.md describes them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reproduce and location_of(self) == locate_output(self.reproduce):
            raise TokprepError("reproduce and output_dir name the same folder. Choose another output_dir.")
        folders = {
            "cache_dir": self.cache_dir,
            "collect_dir": self.collect_dir,
            "resources.scratch": self.resources.scratch,
        }
        for key, folder in folders.items():
            absolute(folder or "", key)
        if self.output_dir and isinstance(bucket := locate_output(self.output_dir), Bucket):
            self._check_for(bucket)

    def run(self) -> Result:
        """Build the output on this machine, go on with it, or find that it is finished."""
        with explained(), destination_of(self).in_use() as destination:
            return build(self, destination)

    @property
    def folder(self) -> Path:
        """The output; or if that is in a bucket, the folder in which it is made."""
        if isinstance(location := location_of(self), Path):
            return location
        home = f".tokprep-{fingerprint([location.url, self.part])[:16]}"
        return (self.resources.scratch_folder or Path("outputs").absolute()) / home / location.name

    def _check_for(self, bucket: Bucket) -> None:
        if self.resources.tasks > 1:
            raise TokprepError(
                "The tasks of resources.tasks share a disk, so they cannot write to a bucket. "
                f"Set parts={self.resources.tasks} in its place, or build in a folder and copy that."
            )
        if self.collect_dir:
            raise TokprepError("collect_dir links local files. For a bucket, drop it and copy the objects there.")
        sources = [one.source for one in ingredients(self).values() if isinstance(one.source, Files)]
        for path in (path for source in sources for path in clean_paths(source.path)):
            if (bucket / "").startswith(path.rstrip("/") + "/") or path.startswith(bucket / ""):
                raise TokprepError(f"source.path={path} and {bucket} lie within each other. Choose another output_dir.")


def location_of(job: Job) -> Path | Bucket:
    return locate_output(job.output_dir) if job.output_dir else Path("outputs", folder_name(job)).absolute()


def destination_of(job: Job) -> Destination:
    if isinstance(location := location_of(job), Path):
        return Destination(location)
    from tokprep.building.in_bucket import InBucket

    return InBucket(location, job.folder)
