"""What `inspect` gives."""

from typing import Any, Literal

import msgspec

from tokprep.chat.showing import Stretch
from tokprep.output.manifest import SourceReport, Split, TokenizerReport


class Segment(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A run of one document in a row, or of padding."""

    tokens: int
    origin: str
    kept: dict[str, Any]
    position: int  # of its first token in its document
    text: str | None
    ids: list[int] | None
    stretches: list[Stretch] | None = None  # of its text, trained or not, if there is a loss mask


class Row(msgspec.Struct, kw_only=True, omit_defaults=True):
    row: int
    file: str
    segments: list[Segment]
    text: str | None = None  # if the format stores text, and no ids


class Removed(msgspec.Struct, kw_only=True):
    transform: str
    origin: str
    reason: str
    matched: str | None
    kept: dict[str, Any]
    text: str | None  # its start, if the input is at hand


class Contents(msgspec.Struct, kw_only=True):
    """Of a finished output. The fields up to `sources` are the manifest's; the rest are of one split."""

    folder: str
    finished: Literal[True] = True
    format: str
    dtype: str
    tokens: int
    documents: int
    seq_len: int | None
    splits: dict[str, Split]
    skipped: dict[str, int]
    dropped: dict[str, int]
    counts: dict[str, int]
    stopped_by: str | None
    warnings: list[str]
    tokenizer: TokenizerReport
    sources: list[SourceReport]
    split: str
    tokens_by_source: dict[str, int]
    histogram: list[dict[str, int]]  # how many `documents` have `from` so many tokens `to` so many
    row_noun: str
    rows: list[Row]
    removed: list[Removed]  # some examples


class Unfinished(msgspec.Struct, kw_only=True):
    folder: str
    finished: Literal[False] = False
    fraction: float
    shards: int
    tokens: int
    documents: int
    damaged: int
    parts: int
    missing_parts: list[int]
