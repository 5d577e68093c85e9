"""`RowReader` reads batches of rows for `TokenDataset` and `TokenMix`, which only decide where the rows start.

Plain ids are copied straight out of memory maps. Labels and positions come from the readers in `readers.py`.
"""

from bisect import bisect_right
from collections.abc import Iterator, MutableMapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from tokprep.output import index
from tokprep.output.sidecars import MASK
from tokprep.reading.readers import MappedFiles, SplitReader
from tokprep.reading.segments import Segments
from tokprep.reading.token_files import open_token_file
from tokprep.storage.arrays import FileArray
from tokprep.tables import Array

Item = MutableMapping[str, torch.Tensor]


class RowReader:
    """Files of ids as one sequence of tokens, from which rows can be read at any token."""

    def __init__(
        self,
        id_files: list[FileArray],
        readers: list["Reader"],
        maps: MappedFiles,
        *,
        seq_len: int,
        has_labels: bool,
        has_positions: bool,
    ) -> None:
        """Read rows from `id_files`. `readers` cover the same tokens, with one reader for all files of an output."""
        self.seq_len = seq_len
        self.has_labels = has_labels
        self.has_positions = has_positions
        self._id_files = id_files
        self._readers = readers
        self._maps = maps
        self._has_mask = any(isinstance(reader, SplitReader) and reader.manifest.has_mask for reader in readers)
        self._file_edges = [0, *accumulate(map(len, id_files))]
        self._reader_edges = [0, *accumulate(map(len, readers))]

    @classmethod
    def joined(cls, parts: Sequence["RowReader"], maps: MappedFiles) -> "RowReader":
        """Join readers end to end, under one limit on open files. If any gives labels or positions, all rows do."""
        return cls(
            [file for part in parts for file in part._id_files],
            [reader.sharing(maps) for part in parts for reader in part._readers],
            maps,
            seq_len=parts[0].seq_len,
            has_labels=any(part.has_labels for part in parts),
            has_positions=any(part.has_positions for part in parts),
        )

    @property
    def tokens(self) -> int:
        return self._file_edges[-1]

    def read(self, starts: list[int]) -> list[Item]:
        """Read the rows that start at these tokens."""
        ids = self._read_ids(starts)
        arrays = {"input_ids": ids}
        if self.has_labels or self.has_positions:
            boundaries = self._read_boundaries(starts)
            row_starts = np.zeros(1, np.int64)  # No run crosses a row, so the other rows' starts need not be listed.
            positions = boundaries.position_ids(row_starts) if self.has_positions else None
            if self.has_labels:
                mask = self._read_mask(starts) if self._has_mask else None
                arrays["labels"] = boundaries.labels(ids.ravel(), positions, mask).reshape(ids.shape)
            if positions is not None:
                arrays["position_ids"] = positions.reshape(ids.shape)
        batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return [_BatchRow(batch, number) for number in range(len(starts))]

    def _read_ids(self, starts: list[int]) -> Array:
        """Copy the rows into one array. For plain ids this loop is the whole cost, so it avoids function calls."""
        width = self.seq_len
        ids = np.empty((len(starts), width), np.int64)
        mapped = ids[0]  # The map of the file that the last row was in. The first row replaces it.
        file_start = file_stop = 0
        for number, start in enumerate(starts):
            if not file_start <= start < file_stop:
                file = bisect_right(self._file_edges, start) - 1
                mapped = self._maps.get(self._id_files[file])
                file_start, file_stop = self._file_edges[file], self._file_edges[file + 1]
            if start + width <= file_stop:
                ids[number] = mapped[start - file_start : start - file_start + width]
            else:
                ids[number] = self._read_across_files(start)
        return ids

    def _read_across_files(self, row_start: int) -> Array:
        ranges = _divide(self._file_edges, row_start, row_start + self.seq_len)
        return np.concatenate([self._maps.get(self._id_files[file])[start:stop] for file, start, stop in ranges])

    def _read_boundaries(self, starts: list[int]) -> index.Boundaries:
        """Find where documents and padding begin and end, in all rows laid end to end."""
        runs = [
            reader.segments(start, stop).runs()
            for row_start in starts
            for reader, start, stop in self.reader_ranges(row_start)
        ]
        lengths = np.concatenate([piece.lengths for piece in runs])
        return index.Boundaries(lengths, np.concatenate([piece.is_padding for piece in runs]))

    def _read_mask(self, starts: list[int]) -> Array:
        """Read the loss mask of all rows. Where a file has none, every token is trained."""
        masks = []
        for row_start in starts:
            for reader, start, stop in self.reader_ranges(row_start):
                mask = reader.columns(start, stop).get(MASK.name)
                masks.append(np.ones(stop - start, bool) if mask is None else mask)
        return np.concatenate(masks)

    def reader_ranges(self, row_start: int) -> Iterator[tuple["Reader", int, int]]:
        """Yield each reader that holds some of a row, and that part's start and stop among the reader's tokens."""
        for number, start, stop in _divide(self._reader_edges, row_start, row_start + self.seq_len):
            yield self._readers[number], start, stop


def _divide(edges: list[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Divide a range among consecutive sequences. Yield the index of each, with the range counted from its start.

    >>> list(_divide([0, 10, 20], 8, 13))
    [(0, 8, 10), (1, 0, 3)]
    """
    while start < stop:
        number = bisect_right(edges, start) - 1
        end = min(stop, edges[number + 1])
        yield number, start - edges[number], end - edges[number]
        start = end


class BareFileReader:
    """Reads a token file that has no manifest, as `SplitReader` reads an output. Each document is one segment."""

    def __init__(self, ids: FileArray, maps: MappedFiles, *, reads_index: bool) -> None:
        """Open a bare file. Without `reads_index`, all of it counts as one document."""
        self.path = ids.path
        self._ids = ids
        self._maps = maps
        self._reads_index = reads_index

    def __len__(self) -> int:
        return len(self._ids)

    def sharing(self, maps: MappedFiles) -> "BareFileReader":
        """Return a reader of the same file that keeps its table in another cache."""
        return BareFileReader(self._ids, maps, reads_index=self._reads_index)

    def segments(self, start: int, stop: int) -> Segments:
        return Segments(*index.overlapping(self._maps.get(self), start, stop))

    def columns(self, start: int, stop: int) -> dict[str, Array]:
        return {}

    def map(self) -> Array:
        """Build the file's table of segments. `MappedFiles` calls this, and limits how many tables stay in memory."""
        ends = open_token_file(self.path, self._ids.dtype.name).ends if self._reads_index else None
        if ends is None:
            ends = np.array([len(self)])
        segments = np.zeros(len(ends), index.SEGMENT)
        segments["end"] = ends
        return segments


Reader = SplitReader | BareFileReader


class _BatchRow(Item):
    """A row that behaves like a dict of tensors, but only refers to its batch until it is first read or changed.

    If all rows of a batch are still untouched, `default_collate` returns that batch, and need not stack them again.
    """

    __slots__ = ("batch", "number", "own_tensors")

    def __init__(self, batch: dict[str, torch.Tensor], number: int) -> None:
        self.batch = batch
        self.number = number
        self.own_tensors: dict[str, torch.Tensor] | None = None

    def _tensors(self) -> dict[str, torch.Tensor]:
        if self.own_tensors is None:
            self.own_tensors = {name: tensor[self.number] for name, tensor in self.batch.items()}
        return self.own_tensors

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._tensors()[name]

    def __setitem__(self, name: str, value: torch.Tensor) -> None:
        self._tensors()[name] = value

    def __delitem__(self, name: str) -> None:
        del self._tensors()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors())

    def __len__(self) -> int:
        return len(self._tensors())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._tensors(),)


def _collate_rows(rows: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    """Return the rows' own batch if they are all of it, in order and untouched. Otherwise, stack them as usual."""
    batch = rows[0].batch
    untouched = [
        row.number for row in rows if type(row) is _BatchRow and row.own_tensors is None and row.batch is batch
    ]
    whole_batch = list(range(len(batch["input_ids"])))
    if len(untouched) == len(rows) and untouched == whole_batch:
        return batch
    return collate([dict(row) for row in rows], collate_fn_map=collate_fn_map)


default_collate_fn_map[_BatchRow] = _collate_rows  # This is the extension point that `default_collate` documents.
