"""The plan of an output: its inputs and who reads what. It is frozen at the first start."""

from pathlib import Path
from typing import Any

import msgspec

from tokprep.inputs import Input
from tokprep.output.manifest import Earlier, Generation, TokenizerReport, load_versioned
from tokprep.storage import durable
from tokprep.units import Share

PLAN = f"{durable.WORK}/plan.json"


class PlannedSource(msgspec.Struct, kw_only=True, omit_defaults=True):
    name: str
    first: int  # its inputs are those from this one ...
    stop: int  # ... up to this one
    commit: str | None
    passed_over: list[str]
    other_splits: list[str] = []
    warnings: list[str] = []


class Partition(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Work with its own limits, journal and shards."""

    number: int
    part: int
    shares: list[Share]  # one for each source
    input: int | None = None  # with `per_file`
    validates: int | None = None  # with `val_per_source`: the source whose validation set it makes, and nothing else
    generation: int = 0  # how often files had been added with `grow`
    max_tokens: int | None = None
    max_docs: int | None = None
    max_rows: int | None = None
    val_tokens: int | None = None

    def limits(self, split: str) -> tuple[int | None, int | None]:
        """In tokens, and in rows."""
        return (self.max_tokens, self.max_rows) if split == "train" else (self.val_tokens, None)

    def work_folder(self, folder: Path) -> Path:
        return folder / durable.WORK / str(self.number)


class Plan(msgspec.Struct, kw_only=True, omit_defaults=True):
    format_version: int
    config: dict[str, Any]
    identity: dict[str, Any]
    tokenizer: TokenizerReport
    sources: list[PlannedSource]
    partitions: list[Partition]
    inputs: list[Input]
    after: list[Earlier] = []
    generations: list[Generation] = []  # but for the first

    @classmethod
    def load(cls, folder: Path) -> "Plan | None":
        return load_versioned(folder / PLAN, cls, "Start again with overwrite=true")

    def save(self, folder: Path) -> None:
        durable.write(folder, PLAN, msgspec.json.encode(self))
