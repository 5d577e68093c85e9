"""`Job` is the entry point for Python programs: the stages and settings that make one output."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokprep.building import Result
from tokprep.building.build import build
from tokprep.config.location import CONF
from tokprep.errors import TokprepError, explained, log
from tokprep.hashing import fingerprint
from tokprep.jobspec.identity import folder_name
from tokprep.jobspec.settings import Spec, earlier_outputs, ingredients
from tokprep.jobspec.targets import build_stage
from tokprep.settings import absolute
from tokprep.sources import Files
from tokprep.sources.given import as_source
from tokprep.storage.discovery import clean_paths
from tokprep.storage.locate import locate_output, open_store
from tokprep.storage.store import OutputStore
from tokprep.tokenization import Tokenizer

if TYPE_CHECKING:
    from tokprep.actions.plan import Estimate

_REQUIRED_ATTRIBUTES = {
    "tokenizer": ("resolve",),
    "packer": ("pack", "pads"),
    "sink": ("layout", "write"),
    "resources": ("worker_count",),
}
_WHAT_TO_GIVE = {
    "tokenizer": "its name, a folder from save_pretrained, or such as Tokenizer(name='gpt2', add_bos=True)",
    "packer": "a name such as 'best_fit', or an object such as BestFit(), with `pack` and `pads`",
    "sink": "a name such as 'megatron', or an object such as Npy(shard_tokens='1B')",
    "resources": "an object such as Resources(workers=4)",
}


@dataclass(kw_only=True)
class Job(Spec):
    """A job turns a corpus into token files. Its arguments are named like the keys of the command line.

    The main ones are below, and docs/reference/keys.md describes the others.

    Args:
        source: A path, a list of texts, a `datasets.Dataset`, or an object from `tokprep.sources`.
        tokenizer: A name on the Hub, a folder, or a `Tokenizer`.
        transform: The transforms in order, each as a name, a function, or an object from `tokprep.transforms`.
        packer: A name such as "best_fit", or an object from `tokprep.packers`.
        sink: The format, as a name such as "megatron" or an object from `tokprep.sinks`.
        seq_len: The length of a row in tokens. Without it, documents follow each other without rows.
        max_tokens: Stop after this many training tokens, as in 1000 or "10B".
        shuffle: "none", "window" or "global".
        val_fraction: The fraction of the documents that is held out for validation.
        resources: A `Resources`, with the number of workers.
        output_dir: A folder or s3://BUCKET/FOLDER. By default, a folder in outputs/ that is named after the settings.

    Examples:
        ```python
        job = Job(source="data/", tokenizer="gpt2", seq_len=2048, output_dir="out")
        print(job.run().tokens)
        ```
    """

    def __post_init__(self) -> None:
        self._build_stages()
        super().__post_init__()
        if self.lang and getattr(self.source, "lang", self.lang) is None:
            log.warning(f"lang={self.lang} only names the output. To read that language, give the source its own lang.")
        self._check_locations()

    @classmethod
    def from_overrides(cls, overrides: Sequence[str]) -> "Job":
        """Return the job of a command line, such as `["source.path=data/", "sink=megatron"]`."""
        from tokprep.config.composing import settings_from

        with explained():
            return build_stage(settings_from(overrides))

    def plan(self) -> "Estimate":
        """Estimate what `run` would make, from a sample. This writes no output."""
        from tokprep.actions.plan import plan

        with explained():
            return plan(self, open_store(location_of(self)))

    def run(self) -> Result:
        """Build the output on this machine. An unfinished output is resumed, and a finished one is left as it is."""
        with explained():
            store = store_of(self)
            with store.working():
                return build(self, store)

    @property
    def folder(self) -> Path:
        """The output's folder. For an output in a bucket, it is the local folder in which the job works."""
        location = location_of(self)
        if isinstance(location, Path):
            return location
        home = f".tokprep-{fingerprint([location, self.part])[:16]}"
        return (self.resources.scratch_folder or Path("outputs").absolute()) / home / location.rpartition("/")[2]

    def _build_stages(self) -> None:
        """Replace each name or plain value by the stage that it stands for."""
        self.source = as_source(self.source)
        for group in _REQUIRED_ATTRIBUTES:
            setattr(self, group, _as_stage(group, getattr(self, group)))
        if isinstance(self.transform, str):
            self.transform = [self.transform]
        if isinstance(self.transform, list | tuple):
            self.transform = [_option("transform", item) if isinstance(item, str) else item for item in self.transform]

    def _check_locations(self) -> None:
        """Refuse a folder that is no path, and an output that would replace something which the job reads."""
        # `absolute` is called only for its error, which it raises if the value is no path.
        absolute(self.cache_dir or "", "cache_dir")
        absolute(self.collect_dir or "", "collect_dir")
        absolute(self.resources.scratch or "", "resources.scratch")
        if not (self.output_dir or self.reproduce):
            return
        location = location_of(self)
        output = open_store(location)
        if self.reproduce and output.is_at(locate_output(self.reproduce)):
            raise TokprepError("reproduce and output_dir name the same folder. Choose another output_dir.")
        if any(map(output.is_at, earlier_outputs(self))):
            raise TokprepError("after and output_dir name the same folder. Choose another output_dir, or grow=true.")
        if isinstance(location, str):
            self._check_for_bucket(location)

    def _check_for_bucket(self, url: str) -> None:
        """Refuse the settings that cannot work with an output in a bucket."""
        if self.resources.tasks > 1:
            raise TokprepError(
                "The tasks of resources.tasks share a disk, so they cannot write to a bucket. "
                f"Set parts={self.resources.tasks} in its place, or build in a folder and copy that."
            )
        if self.collect_dir:
            raise TokprepError("collect_dir links local files. For a bucket, drop it and copy the objects there.")
        file_sources = [entry.source for entry in ingredients(self).values() if isinstance(entry.source, Files)]
        for path in (path for source in file_sources for path in clean_paths(source.path)):
            output_is_in_source = f"{url}/".startswith(path.rstrip("/") + "/")
            source_is_in_output = path.startswith(f"{url}/")
            if output_is_in_source or source_is_in_output:
                raise TokprepError(f"source.path={path} and {url} lie within each other. Choose another output_dir.")


def location_of(job: Job) -> Path | str:
    """Return the absolute path or the URL of a job's output."""
    return locate_output(job.output_dir) if job.output_dir else Path("outputs", folder_name(job)).absolute()


def store_of(job: Job) -> OutputStore:
    """Return the store through which a job builds its output."""
    return open_store(location_of(job), job.folder, job.resources.sizes)


def _as_stage(group: str, given: Any) -> Any:
    """Return the stage for the argument named `group`, such as "sink".

    A string names a file in conf/GROUP/. For the tokenizer, any other string is a name on the Hub or a folder.
    """
    if group == "tokenizer" and isinstance(given, str | os.PathLike):
        is_option = isinstance(given, str) and given in {path.stem for path in CONF.glob("tokenizer/*.yaml")}
        return _option(group, str(given)) if is_option else Tokenizer(name=os.fspath(given))
    if isinstance(given, str):
        return _option(group, given)
    if isinstance(given, type) or not all(hasattr(given, name) for name in _REQUIRED_ATTRIBUTES[group]):
        kind = "class" if isinstance(given, type) else type(given).__name__
        raise TokprepError(f"{group} cannot be a {kind}. Give {_WHAT_TO_GIVE[group]}.")
    return given


def _option(group: str, name: str) -> Any:
    """Build the stage that conf/GROUP/NAME.yaml describes."""
    from tokprep.config.composing import option  # Hydra takes a while to import.

    return option(group, name)
