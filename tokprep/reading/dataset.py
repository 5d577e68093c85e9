"""`TokenDataset`, a map-style torch Dataset over outputs and bare token files.

Plain ids are copied straight out of memory maps. Labels, positions and origins come from the readers in `output.py`.
"""

import operator
import os
from bisect import bisect_right
from collections.abc import Iterator, MutableMapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from tokprep.errors import TokprepError, explained, few, log
from tokprep.output import index
from tokprep.output.sidecars import MASK
from tokprep.reading.output import MappedFiles, Output, Segments, SplitReader
from tokprep.reading.token_files import check_id_type, is_token_file, open_token_file, with_megatron_suffix
from tokprep.settings import count
from tokprep.storage.arrays import FileArray
from tokprep.storage.discovery import FileFilter, Paths, clean_paths, list_paths
from tokprep.storage.input_files import is_output
from tokprep.tables import Array

MOST_OPEN_FILES = 64

Item = MutableMapping[str, torch.Tensor]


class TokenDataset(Dataset[dict[str, torch.Tensor]]):
    """Rows of tokens for training, memory-mapped from an output folder or from bare token files.

    An item is a dict of int64 tensors of the length `seq_len`. It always has `input_ids`. Rows run across the edges of
    files, and only a last short row is left out.

    Args:
        path: An output folder, a token file, a folder or glob of token files, or a list of these.
        seq_len: The tokens in a row. It defaults to the output's own row length, and bare files need it.
        split: `"train"` or `"val"`.
        source: With `split="val"`, the source of a mix whose own validation set to read.
        dtype: The id type of bare files that have no header or index, such as `"uint16"`.
        labels: Add `labels`: the ids, with -100 for padding and for all of a conversation except its replies.
        position_ids: Add `position_ids`, which restart at each document. Each document's first label is then -100.

    Example::

        dataset = TokenDataset("outputs/web", seq_len=1024, labels=True)
        loader = DataLoader(dataset, batch_size=32, sampler=TokenSampler(dataset))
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
        self._wants_labels = labels
        self._wants_positions = position_ids
        self._maps = MappedFiles(MOST_OPEN_FILES)
        self._id_files: list[FileArray] = []
        self._readers: list[SplitReader | _BareFileReader] = []  # An output has one reader for all of its id files.
        self._has_mask = False

        row_lengths: set[int | None] = set()
        with explained():
            for entry in clean_paths(path):
                _check_is_local(entry)
                if is_output(entry) or os.path.exists(os.path.join(entry, "manifest.json")):
                    output = Output.open(entry)
                    self._add_output(output, split, source)
                    row_lengths.add(output.row_length())
                else:
                    self._add_bare_files(entry, source, dtype)
                    row_lengths.add(None)
        if seq_len is None:
            if None in row_lengths or len(row_lengths) > 1:
                raise TokprepError(
                    f"{path} has no one row length of its own. Give one, as in TokenDataset(path, seq_len=1024)."
                )
            (seq_len,) = row_lengths
        if self._has_mask and not labels:
            log.warning(f"{path} has conversations. To train on their replies alone, set labels=True.")
        self.seq_len = count("seq_len", seq_len)
        self._file_edges = [0, *accumulate(map(len, self._id_files))]
        self._reader_edges = [0, *accumulate(map(len, self._readers))]

    def __len__(self) -> int:
        return self._file_edges[-1] // self.seq_len

    def __getitem__(self, row: int) -> dict[str, torch.Tensor]:
        return dict(self.__getitems__([row])[0])

    def __getitems__(self, rows: Sequence[int]) -> list[Item]:
        """Read a whole batch of rows at once. A DataLoader calls this in place of `__getitem__`."""
        starts = self._row_starts(rows)
        ids = self._read_ids(starts)
        arrays = {"input_ids": ids}
        if self._wants_labels or self._wants_positions:
            boundaries = self._read_boundaries(starts)
            positions = boundaries.position_ids(np.zeros(1, np.int64)) if self._wants_positions else None
            if self._wants_labels:
                mask = self._read_mask(starts) if self._has_mask else None
                arrays["labels"] = boundaries.labels(ids.ravel(), positions, mask).reshape(ids.shape)
            if positions is not None:
                arrays["position_ids"] = positions.reshape(ids.shape)
        batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return [_BatchRow(batch, number) for number in range(len(rows))]

    def origins(self, row: int) -> list[dict[str, Any]]:
        """Tell where each document in a row came from: its `input`, its `record`, and the fields of `source.keep`.

        For example, `[{"input": "/data/a.jsonl", "record": 72, "id": "x"}]`. Padding has None for `input` and
        `record`, and a bare file has None for `record`.
        """
        (row_start,) = self._row_starts([row])
        described: list[dict[str, Any]] = []
        with explained():
            for reader, start, stop in self._reader_ranges(row_start):
                first_segments = reader.segments(start, stop).runs().first_segments
                if isinstance(reader, _BareFileReader):
                    described += [{"input": str(reader.path), "record": None} for _ in first_segments]
                    continue
                origins = reader.origins(start, stop)
                for number in first_segments:
                    origin = origins[number]
                    described.append(origin.flat() if origin else {"input": None, "record": None})
        return described

    def _add_output(self, output: Output, split: str, source: str | None) -> None:
        if source is not None:
            if split != "val" or source not in output.manifest.validated_sources:
                raise _no_such_source(str(output.path), output.manifest.validated_sources)
            split = f"val_{source}"
        reader = output.split(split, self._maps)
        for shard in reader.shards:
            if shard.ids is None:
                raise TokprepError(
                    f"{output.path} is {output.manifest.format}, which cannot be mapped. Open it with that format's "
                    "reader, such as `datasets` for parquet and jsonl, or build with sink=npy."
                )
            self._id_files.append(shard.ids)
        self._readers.append(reader)
        self._has_mask |= output.manifest.has_mask

    def _add_bare_files(self, path: str, source: str | None, dtype: str | None) -> None:
        if source is not None:
            raise _no_such_source(path, [])
        listing = list_paths([with_megatron_suffix(path)], FileFilter([is_token_file], split=None), into_outputs=True)
        for listed in listing.inputs:
            file = open_token_file(Path(listed.path), dtype, "dtype")
            check_id_type(file, None, "dtype")
            if self._wants_positions and file.ends is None:
                raise TokprepError(
                    f"{listed.path} has no index of documents, which position_ids needs. Open its output folder."
                )
            self._id_files.append(file.ids)
            self._readers.append(_BareFileReader(file.ids, self._maps, reads_index=self._wants_positions))

    def _row_starts(self, rows: Sequence[int]) -> list[int]:
        """Return the first token of each row. As in a list, negative numbers count from the end."""
        total = len(self)
        if not -total <= min(rows) <= max(rows) < total:
            raise IndexError(f"row {max(rows, key=abs)} is outside a data set of {total} rows")
        return [operator.index(row) % total * self.seq_len for row in rows]

    def _read_ids(self, starts: list[int]) -> Array:
        """Copy the rows into one array. This loop is all that a batch of plain ids costs, so it calls little."""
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
        """Read the runs of all rows, one row after another."""
        runs = [
            reader.segments(start, stop).runs()
            for row_start in starts
            for reader, start, stop in self._reader_ranges(row_start)
        ]
        lengths = np.concatenate([piece.lengths for piece in runs])
        return index.Boundaries(lengths, np.concatenate([piece.is_padding for piece in runs]))

    def _read_mask(self, starts: list[int]) -> Array:
        """Read the loss mask of all rows. Where a file has none, every token is trained."""
        masks = []
        for row_start in starts:
            for reader, start, stop in self._reader_ranges(row_start):
                mask = reader.columns(start, stop).get(MASK.name)
                masks.append(np.ones(stop - start, bool) if mask is None else mask)
        return np.concatenate(masks)

    def _reader_ranges(self, row_start: int) -> Iterator[tuple["SplitReader | _BareFileReader", int, int]]:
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


def _check_is_local(path: str) -> None:
    if "://" in path:
        raise TokprepError(
            f"TokenDataset maps local files, and {path} is a URL. Copy it to a disk first, as with `aws s3 sync`; "
            "or build with sink=mds or sink=litdata, whose readers stream from buckets."
        )


def _no_such_source(path: str, sources: list[str]) -> TokprepError:
    if not sources:
        return TokprepError(f"{path} has no validation set for each source. Build a mix with val_per_source=true.")
    return TokprepError(f"source goes with split='val', and {path} has those of: {few(sources, 20)}.")


class _BareFileReader:
    """Stands in for a `SplitReader` for one bare file. Its documents are its segments, and it has no columns."""

    def __init__(self, ids: FileArray, maps: MappedFiles, *, reads_index: bool) -> None:
        """Without `reads_index`, the whole file counts as one document."""
        self.path = ids.path
        self._ids = ids
        self._maps = maps
        self._reads_index = reads_index

    def __len__(self) -> int:
        return len(self._ids)

    def segments(self, start: int, stop: int) -> Segments:
        return Segments(*index.overlapping(self._maps.get(self), start, stop))

    def columns(self, start: int, stop: int) -> dict[str, Array]:
        return {}

    def map(self) -> Array:
        """Make the table of segments. `MappedFiles` calls this, so that only some files' tables are in memory."""
        ends = open_token_file(self.path, self._ids.dtype.name).ends if self._reads_index else None
        if ends is None:
            ends = np.array([len(self)])
        segments = np.zeros(len(ends), index.SEGMENT)
        segments["end"] = ends
        return segments


class _BatchRow(Item):
    """One item of a batch that was read in one piece. It makes no tensors of its own until somebody looks into it.

    If nobody has, `default_collate` returns the batch as it is, and need not stack the rows again.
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
    if len(untouched) == len(rows) and untouched == list(range(len(batch["input_ids"]))):
        return batch
    return collate([dict(row) for row in rows], collate_fn_map=collate_fn_map)


default_collate_fn_map[_BatchRow] = _collate_rows  # This is the extension point that `default_collate` documents.
