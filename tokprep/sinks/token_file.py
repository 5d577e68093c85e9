"""A file of ids as a sink finds it by its own header or index, without a manifest."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tokprep.arrays import FileArray
from tokprep.tables import Array


@dataclass(frozen=True)
class TokenFile:
    ids: FileArray
    ends: Array | None = None  # of the documents, if an index has them
    separator_first: bool = False
    dtype_is_given: bool = False  # by the user, and not by the file


def sized_array(path: Path, dtype: Any, offset: int, count: int) -> FileArray:
    ids = FileArray(path, np.dtype(dtype), offset, count)
    if (expected := offset + count * ids.dtype.itemsize) != (size := path.stat().st_size):
        raise ValueError(f"it has {size:,} bytes, and should have {expected:,}")
    return ids


def with_index(path: Path, ends: Array, tokens: int) -> TokenFile:
    """The size of an id follows from the file's size and its count of tokens."""
    width = path.stat().st_size // tokens if tokens else 2
    if width not in (1, 2, 4, 8) or (np.diff(ends) < 0).any():
        raise ValueError("the index does not fit the ids")
    return TokenFile(sized_array(path, f"<u{width}", 0, tokens), ends[np.diff(ends, prepend=0) > 0])
