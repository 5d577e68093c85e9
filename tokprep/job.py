"""A job: the stages and settings that make one output folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokprep.building import Result
from tokprep.building.build import build
from tokprep.building.destination import Destination
from tokprep.config.location import CONF
from tokprep.errors import TokprepError, explained, log
from tokprep.hashing import fingerprint
from tokprep.settings import absolute
from tokprep.sources import Files
from tokprep.sources.given import as_source
from tokprep.spec.identity import folder_name
from tokprep.spec.spec import Spec, earlier_outputs, ingredients
from tokprep.spec.targets import build_stage
from tokprep.storage.bucket import Bucket, locate_output
from tokprep.storage.listing import clean_paths
from tokprep.tokenization import Tokenizer

if TYPE_CHECKING:
    from tokprep.actions.estimate import Estimate

_METHODS = {
    "tokenizer": ("resolve",),
    "packer": ("pack", "pads"),
    "sink": ("layout", "write"),
    "resources": ("worker_count",),
}
_EXAMPLES = {
    "tokenizer": "its name, a folder from save_pretrained, or such as Tokenizer(name='gpt2', add_bos=True)",
    "packer": "a name such as 'best_fit', or an object such as BestFit(), with `pack` and `pads`",
    "sink": "a name such as 'megatron', or an object such as Npy(shard_tokens='1B')",
    "resources": "an object such as Resources(workers=4)",
}


@dataclass(kw_only=True)
class Job(Spec):
    """Its arguments are named like the config's keys. docs/python.md has the differences."""

    def __post_init__(self) -> None:
        self.source = as_source(self.source)
        for group in _METHODS:
            setattr(self, group, _as_stage(group, getattr(self, group)))
        if isinstance(self.transform, str | list | tuple):
            given = [self.transform] if isinstance(self.transform, str) else self.transform
            self.transform = [_option("transform", one) if isinstance(one, str) else one for one in given]
        super().__post_init__()
        if self.lang and getattr(self.source, "lang", self.lang) is None:
            log.warning(f"lang={self.lang} only names the output. To read that language, give the source its own lang.")
        if self.reproduce and location_of(self) == locate_output(self.reproduce):
            raise TokprepError("reproduce and output_dir name the same folder. Choose another output_dir.")
        if self.output_dir and str(location_of(self)) in earlier_outputs(self):
            raise TokprepError("after and output_dir name the same folder. Choose another output_dir, or grow=true.")
        folders = {
            "cache_dir": self.cache_dir,
            "collect_dir": self.collect_dir,
            "resources.scratch": self.resources.scratch,
        }
        for key, folder in folders.items():
            absolute(folder or "", key)
        if self.output_dir and isinstance(bucket := locate_output(self.output_dir), Bucket):
            self._check_for(bucket)

    @classmethod
    def from_overrides(cls, overrides: Sequence[str]) -> "Job":
        """The job of a command line, such as `["source.path=data/", "sink=megatron"]`."""
        from tokprep.config.composing import settings_from

        with explained():
            return build_stage(settings_from(overrides))

    def plan(self) -> "Estimate":
        """What `run` would make, from a sample. This writes no output."""
        from tokprep.actions.plan import plan

        with explained():
            return plan(self, location_of(self))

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


def _as_stage(group: str, given: Any) -> Any:
    """A name stands for an option of the group, or else for a tokenizer."""
    if group == "tokenizer" and isinstance(given, str | os.PathLike):
        is_option = isinstance(given, str) and given in {path.stem for path in CONF.glob("tokenizer/*.yaml")}
        return _option(group, str(given)) if is_option else Tokenizer(name=os.fspath(given))
    if isinstance(given, str):
        return _option(group, given)
    if isinstance(given, type) or not all(hasattr(given, method) for method in _METHODS[group]):
        kind = "class" if isinstance(given, type) else type(given).__name__
        raise TokprepError(f"{group} cannot be a {kind}. Give {_EXAMPLES[group]}.")
    return given


def _option(group: str, name: str) -> Any:
    from tokprep.config.composing import option  # Hydra takes a while to import

    return option(group, name)


def location_of(job: Job) -> Path | Bucket:
    return locate_output(job.output_dir) if job.output_dir else Path("outputs", folder_name(job)).absolute()


def destination_of(job: Job) -> Destination:
    if isinstance(location := location_of(job), Path):
        return Destination(location)
    from tokprep.building.in_bucket import InBucket

    return InBucket(location, job.folder)
