"""The plan of an output: its settings, its inputs and its partitions.

It is written when the output is begun, and `building/apply.py` is the only module that changes it.
"""

from typing import Any

import msgspec

from tokprep.inputs import Input, Share
from tokprep.output.compat import Compat
from tokprep.output.manifest import MANIFEST, Earlier, Generation, TokenizerReport, read_versioned
from tokprep.storage.store import PLAN, WORK, OutputStore


class PlannedSource(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What the listing of one source gave."""

    name: str
    first: int  # Its inputs are `plan.inputs[first:stop]`.
    stop: int
    commit: str | None
    passed_over: list[str]  # Files that were found, but are not data.
    other_splits: list[str] = []
    warnings: list[str] = []


class Partition(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A portion of a job that has its own limits, journal and shards. See `jobspec/partitions.py`."""

    number: int
    part: int
    shares: list[Share]  # One for each of `source_numbers`.
    first_source: int = 0
    input: int | None = None  # The one input that it reads, with `per_file`.
    validates: int | None = None  # The source whose validation set it makes, with `val_per_source`.
    generation: int = 0  # How often `grow=true` had added files before it.
    max_tokens: int | None = None
    max_docs: int | None = None
    max_rows: int | None = None
    val_tokens: int | None = None

    @property
    def source_numbers(self) -> range:
        """The sources that it covers: all of the job's, or just the one whose validation set it makes.

        In a plan of format 2, a validation set covers all sources too, with empty shares of the others.
        """
        return range(self.first_source, self.first_source + len(self.shares))

    @property
    def work_folder(self) -> str:
        """The name of the folder that has its journal and its raw shards."""
        return f"{WORK}/{self.number}"


class Plan(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The content of .tokprep/plan.json."""

    format_version: int
    config: dict[str, Any]
    identity: dict[str, Any]
    tokenizer: TokenizerReport
    sources: list[PlannedSource]
    partitions: list[Partition]
    inputs: list[Input]
    after: list[Earlier] = []
    generations: list[Generation] = []  # The first generation has no entry.
    tables_have_mask: bool = False  # Whether a source's tables of ids had a loss mask when the output was begun.

    @classmethod
    def read(cls, store: OutputStore) -> "Plan | None":
        """Return an output's plan, or None if it has none."""
        return read_versioned(store, PLAN, cls, "Start again with overwrite=true")

    @classmethod
    def read_if_unfinished(cls, store: OutputStore) -> "Plan | None":
        """Return the plan of an output that was begun and has no manifest yet, or else None."""
        return cls.read(store) if store.size(MANIFEST) is None else None

    @property
    def compat(self) -> Compat:
        return Compat.of(self.format_version)
