"""A map-style torch Dataset over token files."""

import operator
import os
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator, MutableMapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from tokprep.arrays import FileArray
from tokprep.errors import TokprepError, explained
from tokprep.output import index
from tokprep.output.folder import Folder
from tokprep.settings import count
from tokprep.sinks.bare import check_id_type, is_token_file, open_token_file
from tokprep.storage.choosing import Wanted
from tokprep.storage.listing import Paths, clean_paths, list_paths
from tokprep.storage.local import is_output
from tokprep.tables import PADDING, Array

MOST_OPEN_FILES = 64

Item = MutableMapping[str, torch.Tensor]


class TokenDataset(Dataset[dict[str, torch.Tensor]]):
    """Rows of `seq_len` tokens from an output folder, or from bare token files (a path, a glob or a list).

    Rows run across the edges of files; only a last short one is left out. An item has int64 `input_ids`. With
    `labels`, it also has them with -100 for padding; with `position_ids`, counts that restart at each document.
    With both, each document's first label is -100 too. `dtype` is the id type of bare files that have no header.
    """

    def __init__(
        self,
        path: Paths,
        seq_len: int | None = None,
        split: str = "train",
        *,
        dtype: str | None = None,
        labels: bool = False,
        position_ids: bool = False,
    ) -> None:
        self._labels, self._position_ids = labels, position_ids
        self._ids: list[FileArray] = []
        self._indexes: list[FileArray | None] = []  # None for a bare file
        self._open: OrderedDict[tuple[int, bool], Array] = OrderedDict()
        with explained():
            packed = [self._add(entry, split, dtype) for entry in clean_paths(path)]
        if seq_len is None and (None in packed or len(set(packed)) > 1):
            raise TokprepError(
                f"{path} has no one row length of its own. Give one, as in TokenDataset(path, seq_len=1024)."
            )
        self.seq_len = count("seq_len", packed[0] if seq_len is None else seq_len)
        self._starts = [0, *accumulate(map(len, self._ids))]

    def __len__(self) -> int:
        return self._starts[-1] // self.seq_len

    def __getitem__(self, row: int) -> dict[str, torch.Tensor]:
        return dict(self.__getitems__([row])[0])

    def __getitems__(self, rows: Sequence[int]) -> list[Item]:
        """A DataLoader calls this with a whole batch."""
        width, total = self.seq_len, len(self)
        if not -total <= min(rows) <= max(rows) < total:
            raise IndexError(f"row {max(rows, key=abs)} is outside a data set of {total} rows")
        ids = np.empty((len(rows), width), np.int64)
        starts = [operator.index(row) % total * width for row in rows]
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
                arrays["labels"] = boundaries.labels(ids.ravel(), positions).reshape(ids.shape)
            if positions is not None:
                arrays["position_ids"] = positions.reshape(ids.shape)
        batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return [_Row(batch, place) for place in range(len(rows))]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": OrderedDict()}

    def _add(self, path: str, split: str, dtype: str | None) -> int | None:
        """Take in a folder or some bare files, and give the row length that they were made for."""
        if "://" in path:
            raise TokprepError(
                f"TokenDataset maps local files, and {path} is a URL. Copy it to a disk first, as with `aws s3 sync`; "
                "or build with sink=mds or sink=litdata, whose readers stream from buckets."
            )
        if is_output(path) or os.path.exists(os.path.join(path, "manifest.json")):
            folder = Folder.open(path)
            for shard in folder.shards(split):
                if (ids := folder.ids(shard)) is None:
                    raise TokprepError(
                        f"{path} is {folder.manifest.format}, which cannot be mapped. Open it with `datasets`."
                    )
                self._ids.append(ids)
                self._indexes.append(folder.segments(shard))
            return folder.manifest.row_tokens or folder.manifest.seq_len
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
            self._indexes.append(None)
        return None

    def _map(self, file: int, of_index: bool = False) -> Array:
        if (mapped := self._open.get((file, of_index))) is None:
            if len(self._open) >= MOST_OPEN_FILES:
                self._open.popitem(last=False)
            mapped = self._open[file, of_index] = self._segments(file) if of_index else self._ids[file].map()
        return mapped

    def _segments(self, file: int) -> Array:
        if (stored := self._indexes[file]) is not None:
            return stored.map()
        ids = self._ids[file]
        ends = open_token_file(ids.path, ids.dtype.name).ends if self._position_ids else None
        segments = np.zeros(1 if ends is None else len(ends), index.SEGMENT)
        segments["end"] = len(ids) if ends is None else ends
        return segments

    def _spans(self, start: int) -> Iterator[tuple[int, int, int]]:
        """The files that a row lies in, and where."""
        stop = start + self.seq_len
        while start < stop:
            file = bisect_right(self._starts, start) - 1
            end = min(stop, self._starts[file + 1])
            yield file, start - self._starts[file], end - self._starts[file]
            start = end

    def _boundaries(self, start: int) -> index.Boundaries:
        found = [index.overlapping(self._map(file, True), first, stop) for file, first, stop in self._spans(start)]
        segments, lengths = found[0] if len(found) == 1 else map(np.concatenate, zip(*found, strict=True))
        # A shard's edge parts a document in the index, but not in the row.
        opens = np.flatnonzero(np.append(True, ~index.continues(segments[:-1], lengths[:-1], segments[1:])))
        return index.Boundaries(np.add.reduceat(lengths, opens), segments["input"][opens] == PADDING)


class _Row(Item):
    """A row of a batch that is already stacked. Until somebody looks into it, it makes no tensors of its own."""

    __slots__ = ("batch", "own", "place")

    def __init__(self, batch: dict[str, torch.Tensor], place: int) -> None:
        self.batch, self.place = batch, place
        self.own: dict[str, torch.Tensor] | None = None

    def _opened(self) -> dict[str, torch.Tensor]:
        if self.own is None:
            self.own = {name: tensor[self.place] for name, tensor in self.batch.items()}
        return self.own

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._opened()[name]

    def __setitem__(self, name: str, value: torch.Tensor) -> None:
        self._opened()[name] = value

    def __delitem__(self, name: str) -> None:
        del self._opened()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._opened())

    def __len__(self) -> int:
        return len(self._opened())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._opened(),)


def _collate_rows(rows: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    batch = rows[0].batch
    places = [row.place for row in rows if type(row) is _Row and row.own is None and row.batch is batch]
    if len(places) == len(rows) and places == list(range(len(batch["input_ids"]))):
        return batch
    return collate([dict(row) for row in rows], collate_fn_map=collate_fn_map)


default_collate_fn_map[_Row] = _collate_rows  # the extension point that `default_collate` documents
