"""A map-style torch Dataset over token files."""

import operator
import os
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from tokprep.arrays import FileArray
from tokprep.errors import TokprepError, explained, few, log
from tokprep.output import index
from tokprep.output.folder import Folder
from tokprep.output.manifest import Shard
from tokprep.output.origins import origins_of
from tokprep.reading.rows import Item, Row
from tokprep.settings import count
from tokprep.sinks.bare import check_id_type, is_token_file, open_token_file
from tokprep.storage.choosing import Wanted
from tokprep.storage.listing import Paths, clean_paths, list_paths
from tokprep.storage.local import is_output
from tokprep.tables import PADDING, Array

MOST_OPEN_FILES = 64


class TokenDataset(Dataset[dict[str, torch.Tensor]]):
    """Rows of `seq_len` tokens from an output folder, or from bare token files (a path, a glob or a list).

    Rows run across the edges of files; only a last short one is left out. An item has int64 `input_ids`. With
    `labels`, it also has them with -100 for padding, and for all but the replies of conversations; with
    `position_ids`, counts that restart at each document. With both, each document's first label is -100 too. `dtype`
    is the id type of bare files that have no header. `source` picks one validation set of `val_per_source=true`.
    """

    def __init__(
        self,
        path: Paths,
        seq_len: int | None = None,
        split: str = "train",
        *,
        source: str | None = None,
        dtype: str | None = None,
        labels: bool = False,
        position_ids: bool = False,
    ) -> None:
        self._labels, self._position_ids = labels, position_ids
        self._ids: list[FileArray] = []
        self._shards: list[tuple[Folder, Shard] | None] = []  # None for a bare file
        self._open: OrderedDict[tuple[int, bool], Array] = OrderedDict()
        with explained():
            packed = [self._add(entry, split, source, dtype) for entry in clean_paths(path)]
        if seq_len is None and (None in packed or len(set(packed)) > 1):
            raise TokprepError(
                f"{path} has no one row length of its own. Give one, as in TokenDataset(path, seq_len=1024)."
            )
        self._has_mask = any(stored[1].mask for stored in self._shards if stored)
        if self._has_mask and not labels:
            log.warning(f"{path} has conversations. To train on their replies alone, set labels=True.")
        self.seq_len = count("seq_len", packed[0] if seq_len is None else seq_len)
        self._starts = [0, *accumulate(map(len, self._ids))]

    def __len__(self) -> int:
        return self._starts[-1] // self.seq_len

    def __getitem__(self, row: int) -> dict[str, torch.Tensor]:
        return dict(self.__getitems__([row])[0])

    def __getitems__(self, rows: Sequence[int]) -> list[Item]:
        """A DataLoader calls this with a whole batch."""
        width, starts = self.seq_len, self._first_tokens(rows)
        ids = np.empty((len(rows), width), np.int64)
        mapped, begin, end = ids[0], 0, 0
        for place, start in enumerate(starts):
            if not begin <= start < end:
                file = bisect_right(self._starts, start) - 1
                mapped, begin, end = self._map(file), self._starts[file], self._starts[file + 1]
            if start + width <= end:
                ids[place] = mapped[start - begin : start - begin + width]
            else:
                ids[place] = np.concatenate([self._map(file)[first:stop] for file, first, stop in self._spans(start)])
        arrays = {"input_ids": ids}
        if self._labels or self._position_ids:
            found = (self._boundaries(start) for start in starts)
            boundaries = index.Boundaries(*map(np.concatenate, zip(*found, strict=True)))
            positions = boundaries.position_ids(np.zeros(1, np.int64)) if self._position_ids else None
            if self._labels:
                arrays["labels"] = boundaries.labels(ids.ravel(), positions, self._mask(starts)).reshape(ids.shape)
            if positions is not None:
                arrays["position_ids"] = positions.reshape(ids.shape)
        batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return [Row(batch, place) for place in range(len(rows))]

    def origins(self, row: int) -> list[dict[str, Any]]:
        """For each segment of a row: its `input`, its `record`, and the fields of `source.keep`.

        Padding has None for both, and a bare file for `record`.
        """
        (start,) = self._first_tokens([row])
        with explained():
            found = [origin for span in self._spans(start) for origin in self._origins(*span)]
        return [found[place] for place in self._segments_at(start)[2]]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": OrderedDict()}

    def _first_tokens(self, rows: Sequence[int]) -> list[int]:
        total = len(self)
        if not -total <= min(rows) <= max(rows) < total:
            raise IndexError(f"row {max(rows, key=abs)} is outside a data set of {total} rows")
        return [operator.index(row) % total * self.seq_len for row in rows]

    def _add(self, path: str, split: str, source: str | None, dtype: str | None) -> int | None:
        """Take in a folder or some bare files, and give the row length that they were made for."""
        if "://" in path:
            raise TokprepError(
                f"TokenDataset maps local files, and {path} is a URL. Copy it to a disk first, as with `aws s3 sync`; "
                "or build with sink=mds or sink=litdata, whose readers stream from buckets."
            )
        if is_output(path) or os.path.exists(os.path.join(path, "manifest.json")):
            folder = Folder.open(path)
            if source is not None and (split != "val" or source not in folder.manifest.validated_sources):
                raise _no_such_source(path, folder.manifest.validated_sources)
            for shard in folder.shards(split if source is None else f"val_{source}"):
                if (ids := folder.ids(shard)) is None:
                    raise TokprepError(
                        f"{path} is {folder.manifest.format}, which cannot be mapped. Open it with that format's "
                        "reader, such as `datasets` for parquet and jsonl, or build with sink=npy."
                    )
                self._ids.append(ids)
                self._shards.append((folder, shard))
            return folder.manifest.row_tokens or folder.manifest.seq_len
        if source is not None:
            raise _no_such_source(path, [])
        prefix = [f"{path}.bin"] if os.path.isfile(f"{path}.bin") and not os.path.exists(path) else None
        for name in prefix or [
            file.path for file in list_paths([path], Wanted([is_token_file], split=None), into_outputs=True).inputs
        ]:
            file = open_token_file(Path(name), dtype, "dtype")
            check_id_type(file, None, "dtype")
            if self._position_ids and file.ends is None:
                raise TokprepError(
                    f"{name} has no index of documents, which position_ids needs. Open its output folder."
                )
            self._ids.append(file.ids)
            self._shards.append(None)
        return None

    def _map(self, file: int, of_index: bool = False) -> Array:
        if (mapped := self._open.get((file, of_index))) is None:
            if len(self._open) >= MOST_OPEN_FILES:
                self._open.popitem(last=False)
            mapped = self._open[file, of_index] = self._segments(file) if of_index else self._ids[file].map()
        return mapped

    def _segments(self, file: int) -> Array:
        if stored := self._shards[file]:
            return Folder.segments(*stored).map()
        ids = self._ids[file]
        ends = open_token_file(ids.path, ids.dtype.name).ends if self._position_ids else None
        segments = np.zeros(1 if ends is None else len(ends), index.SEGMENT)
        segments["end"] = len(ids) if ends is None else ends
        return segments

    def _mask(self, starts: list[int]) -> Array | None:
        def of(file: int, first: int, stop: int) -> Array:
            mask = Folder.mask(*stored) if (stored := self._shards[file]) else None
            return np.ones(stop - first, bool) if mask is None else mask[first:stop]

        return (
            np.concatenate([of(*span) for start in starts for span in self._spans(start)]) if self._has_mask else None
        )

    def _spans(self, start: int) -> Iterator[tuple[int, int, int]]:
        """The files that a row lies in, and where."""
        stop = start + self.seq_len
        while start < stop:
            file = bisect_right(self._starts, start) - 1
            end = min(stop, self._starts[file + 1])
            yield file, start - self._starts[file], end - self._starts[file]
            start = end

    def _origins(self, file: int, start: int, stop: int) -> list[dict[str, Any]]:
        first, last = (index.first_ending_after(self._map(file, True), token) for token in (start, stop - 1))
        if not (stored := self._shards[file]):
            return [{"input": str(self._ids[file].path), "record": None} for _ in range(first, last + 1)]
        origins = origins_of(*stored, first, last + 1)
        return [origin.flat() if origin else {"input": None, "record": None} for origin in origins]

    def _segments_at(self, start: int) -> tuple[Array, Array, Array]:
        """A row's segments in the index, their lengths, and those of them that open a segment of the row."""
        found = [index.overlapping(self._map(file, True), first, stop) for file, first, stop in self._spans(start)]
        segments, lengths = found[0] if len(found) == 1 else map(np.concatenate, zip(*found, strict=True))
        # A shard's edge parts a document in the index, but not in the row.
        opens = np.flatnonzero(np.append(True, ~index.continues(segments[:-1], lengths[:-1], segments[1:])))
        return segments, lengths, opens

    def _boundaries(self, start: int) -> index.Boundaries:
        segments, lengths, opens = self._segments_at(start)
        return index.Boundaries(np.add.reduceat(lengths, opens), segments["input"][opens] == PADDING)


def _no_such_source(path: str, sources: list[str]) -> TokprepError:
    if not sources:
        return TokprepError(f"{path} has no validation set for each source. Build a mix with val_per_source=true.")
    return TokprepError(f"source goes with split='val', and {path} has those of: {few(sources, 20)}.")
