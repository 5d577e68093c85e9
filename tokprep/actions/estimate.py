"""What `Job.plan` gives. A figure is None where the sample cannot tell it."""

import msgspec

from tokprep.chat.showing import Stretch
from tokprep.output.manifest import Kind


class SourceEstimate(msgspec.Struct, kw_only=True, omit_defaults=True):
    name: str
    files: int
    kinds: dict[str, Kind]
    passed_over: list[str]
    other_splits: list[str]
    field: str | None
    warnings: list[str]
    share: float
    max_epochs: float
    totals: dict[str, float] | None  # of the whole source
    left: float  # the share of it that no output in `after` has
    tokens: int | None  # that one epoch has for training
    removed: dict[str, float | None]  # the share of the documents, by transform
    too_long: float | None
    example: str
    stretches: list[Stretch] | None
    damage: str | None
    needed: int | None = None  # tokens
    met: bool | None = None


class Estimate(msgspec.Struct, kw_only=True):
    folder: str
    folder_state: str  # new, unfinished or finished
    files: int
    input_bytes: int
    tokenizer: str
    engine: str
    engine_reason: str
    warning: str | None  # about the tokenizer
    max_tokens: int | None
    workers: int
    tokens: int | None = None
    trained: float | None = None  # their share, if there is a loss mask
    bytes_per_token: float | None = None
    shards: int | None = None
    disk_bytes: int | None = None
    peak_disk_bytes: int | None = None
    seconds: float | None = None
    budget_met: bool | None = None
    sources: list[SourceEstimate]
