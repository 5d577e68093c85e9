"""What a job tells its sink, and how the sink then wants the ids cut."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a sink may need to know of its job."""

    seq_len: int | None
    vocabulary_size: int
    pads: bool
    add_bos: bool
    add_eos: bool
    per_file: bool
    label: str
    lang: str | None
    model_id: str
    has_mask: bool = False


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How the ids are to be cut."""

    dtype: np.dtype[Any]
    row_tokens: int | None
    shard_tokens: int | None  # None for no limit
    whole_documents: bool = False  # in each shard
    header_bytes: int = 0  # room to leave for `RawShard.keep_ids`
    separator_first: bool = False
    stems: Mapping[str, str] | None = None  # by split, for a format that has one file for each
    split_folders: bool = False  # whether each split's shards are in a folder of its name
    per_file_suffix: str = ""
