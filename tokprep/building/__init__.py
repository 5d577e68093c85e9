"""Running a job: plan it, pour each partition into shards, and write the manifest."""

from tokprep.building.result import Result
from tokprep.building.runner import build

__all__ = ["Result", "build"]
