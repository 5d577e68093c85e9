"""Read token files that come without a manifest, usually from other tools.

A sink may recognise such a file by its header, or by an index beside it. Otherwise it holds nothing but ids, and the
user has to give their type. If there is no index, documents are told apart by the EOS.
"""

import gzip
import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokprep.batch import Batch
from tokprep.errors import TokprepError, first_line
from tokprep.reading.readers import batch_bounds, batch_of
from tokprep.settings import check_choice
from tokprep.sinks.base import TokenFile, built_in
from tokprep.storage.arrays import FileArray
from tokprep.tables import Array

ID_TYPES = ("uint8", "uint16", "uint32", "int32", "int64", "uint64")

SCAN_TOKENS = 1 << 22
"""A file without an index is scanned in blocks of this many ids. A block without any EOS ends a document too."""

_SAMPLE_IDS = 4096
_LARGEST_LIKELY_VOCABULARY = 1 << 21


def is_token_file(name: str) -> bool:
    return name.lower().endswith((".npy", ".bin", ".ds"))


def with_megatron_suffix(path: str) -> str:
    """Add `.bin` to a path that is only the prefix of a file's name, which is how trainers name Megatron's files."""
    is_prefix = not os.path.exists(path) and os.path.exists(f"{path}.bin")
    return f"{path}.bin" if is_prefix else path


def open_token_file(path: Path, dtype: str | None, key: str = "source.dtype") -> TokenFile:
    """Open a token file. `dtype` is used only if no header or index gives the type, and messages call it `key`."""
    check_choice(key, dtype, (None, *ID_TYPES))
    try:
        for sink in built_in():
            if file := sink.open_file(path):
                return file
    except (ValueError, KeyError, IndexError, EOFError, gzip.BadGzipFile) as error:
        raise TokprepError(f"{path} or its index is damaged ({first_line(error)}). Get it again.") from None
    if path.suffix in (".pt", ".parquet", ".jsonl", ".json", ".idx", ".gz"):
        raise TokprepError(f"{path} is not a bare token file. Name its output folder, or a .npy, .bin or .ds file.")
    if dtype is None:
        raise TokprepError(f"{path} has no header to tell its id type. Set {key} to uint16 or uint32.")
    id_type = np.dtype(dtype).newbyteorder("<")
    size = path.stat().st_size
    if size % id_type.itemsize:
        raise TokprepError(f"{path} has {size:,} bytes, which is no whole number of {dtype}. Check {key}.")
    return TokenFile(FileArray(path, id_type, 0, size // id_type.itemsize), dtype_is_given=True)


def check_id_type(file: TokenFile, vocabulary_size: int | None, key: str = "source.dtype") -> None:
    """Refuse an id type that the user gave, if a sample of the ids shows it to be wrong.

    Read too narrow, every second id is the upper half of a real one, and so near zero. Read too wide, two ids make one
    that is far too large.
    """
    if not file.dtype_is_given:
        return
    path = file.ids.path
    dtype = file.ids.dtype
    sample = _sample_pairs(file.ids)
    if dtype.itemsize < 8 and len(sample) >= 16:
        largest_upper_half = 3 if dtype.itemsize == 2 else 0
        if sample[1::2].max() <= largest_upper_half < sample[::2].max():
            wider = {1: "uint16", 2: "uint32", 4: "int64"}[dtype.itemsize]
            raise TokprepError(f"Read as {dtype.name}, every second id of {path} is near zero. Set {key}={wider}.")
    if dtype.itemsize > 2 and len(sample):
        is_impossible = (sample < 0) | (sample >= (vocabulary_size or _LARGEST_LIKELY_VOCABULARY))
        if is_impossible.mean() > 0.5:
            narrower = f"uint{4 * dtype.itemsize}"
            raise TokprepError(f"Read as {dtype.name}, most ids of {path} are far too large. Set {key}={narrower}.")


def _sample_pairs(ids: FileArray) -> Array:
    """Read four blocks from the first half of a file. Each starts at an even index and has an even length."""
    starts = sorted({len(ids) * eighth // 16 * 2 for eighth in range(4)})
    blocks = [ids[start : start + _SAMPLE_IDS] for start in starts]
    return np.concatenate([block[: len(block) // 2 * 2] for block in blocks])


class FileDocuments(NamedTuple):
    """Consecutive documents of a token file."""

    batch: Batch  # An EOS is at its document's end, even if the file has it in front.
    first_number: int  # Counted from 0: in the file if that has an index, and else in the range that was read.
    end: int  # The token at which the last document ends.
    without_eos: list[int]  # The entries of `batch` that end only because a whole block had no EOS.


def read_documents(
    file: TokenFile, start: int, stop: int, *, eos_id: int | None, bos_id: int | None
) -> Iterator[FileDocuments]:
    """Yield the documents that begin from token `start` up to `stop`, each up to its end."""
    if file.ends is None:
        separators = [eos_id, bos_id] if file.separator_first else [eos_id]
        all_edges, forced_edges = _scan_for_edges(
            file, [token for token in separators if token is not None], start, stop
        )
    else:
        all_edges = np.append(0, file.ends)
        forced_edges = []
    first_edge, last_edge = np.searchsorted(all_edges, [start, stop]).tolist()
    edges = all_edges[first_edge : last_edge + 1]
    documents_before = 0 if file.ends is None else first_edge

    bounds = batch_bounds(edges)
    for first, end in pairwise(bounds):
        batch = batch_of(file.ids[int(edges[first]) : int(edges[end])], edges[first : end + 1], {})
        if file.separator_first and eos_id is not None:
            batch = batch.move_separator(eos_id, to_front=False)
        without_eos = np.flatnonzero(np.isin(edges[first + 1 : end + 1], forced_edges)).tolist()
        yield FileDocuments(batch, documents_before + first, int(edges[end]), without_eos)


def _scan_for_edges(file: TokenFile, separators: list[int], start: int, stop: int) -> tuple[Array, list[int]]:
    """Find at least the edges of the documents that begin from `start` up to `stop`, by their separators.

    Also return those edges that are there only because a block had no separator. Blocks are counted from the start of
    the file, so the edges do not depend on the range.
    """
    edges = [np.array([0, len(file.ids)])]
    forced_edges = []
    first_block = max(start - 1, 0) // SCAN_TOKENS * SCAN_TOKENS
    for block_start in range(first_block, len(file.ids), SCAN_TOKENS):
        ids = file.ids[block_start : block_start + SCAN_TOKENS]
        marks = block_start + np.flatnonzero(np.isin(ids, separators))
        if len(marks):
            edges.append(marks if file.separator_first else marks + 1)
        else:
            edges.append(np.array([block_start + len(ids)]))
            is_short_tail = block_start > 0 and len(ids) < SCAN_TOKENS  # It may just be the rest of one document.
            if not is_short_tail:
                forced_edges.append(block_start + len(ids))
        if edges[-1][-1] >= stop:
            break
    return np.unique(np.concatenate(edges)), forced_edges
