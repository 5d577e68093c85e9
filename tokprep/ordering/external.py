"""`shuffle=global`: all documents in the order of their keys, by a radix sort on disk.

Documents are appended in runs, each sorted by key. A bucket is one stretch of every run. One that is too large for
memory is sorted in the same way, by the next bits of the key. The order depends on none of the sizes here.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tokprep.arrays import FileArray
from tokprep.batch import ENTRY, Batch
from tokprep.ordering.stream import Stream, Window, by_key
from tokprep.output import durable

RUN_TOKENS = 16_000_000
RUN_DOCUMENTS = 250_000
_BITS = 6
_BUCKETS = 1 << _BITS
_EDGES = np.dtype(("<i8", (2, _BUCKETS + 1)))  # for a run: where each bucket starts, in documents and in tokens


class GlobalShuffle:
    def __init__(
        self, open_upstream: Callable[[Any], Stream], folder: Path, id_type: np.dtype[Any], state: Any
    ) -> None:
        upstream, runs, consumed = state if state else (None, 0, 0)
        self._consumed: int = consumed
        self._runs = _Runs(folder, id_type, depth=0)
        if not self._runs.keep(runs):  # they were cleared away, so read everything again
            upstream = None
        self._upstream = open_upstream(upstream)
        self._sorted: Iterator[Batch] | None = None
        self._batch = Batch.of([])

    def peek(self) -> Batch | None:
        if self._sorted is None:
            if len(run := Window(RUN_DOCUMENTS, RUN_TOKENS).fill(self._upstream)):
                self._runs.append(run)
                return self._batch
            self._sorted = self._runs.in_order(skip=self._consumed)
        if not len(self._batch):
            if (batch := next(self._sorted, None)) is None:
                return None
            self._batch = batch
        return self._batch

    def advance(self, count: int) -> None:
        self._batch = self._batch[count:]
        self._consumed += count

    def state(self) -> Any:
        self._runs.sync()
        return self._upstream.state(), self._runs.count, self._consumed


class _Runs:
    def __init__(self, folder: Path, id_type: np.dtype[Any], depth: int) -> None:
        self._folder, self._id_type, self._depth = folder, id_type, depth
        self._paths = [folder / name for name in ("edges", "table", "ids")]
        self.count = self._documents = self._tokens = 0

    def keep(self, count: int) -> bool:
        """Cut the files back to `count` runs. If they do not have that many, empty them and say so."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for path in self._paths:
            path.touch()
        self.count = count if self._paths[0].stat().st_size >= count * _EDGES.itemsize else 0
        self._documents, self._tokens = self._edges()[-1, :, -1].tolist() if self.count else (0, 0)
        sizes = [self.count * _EDGES.itemsize, self._documents * ENTRY.itemsize, self._tokens * self._id_type.itemsize]
        if any(path.stat().st_size < size for path, size in zip(self._paths, sizes, strict=True)):
            self.keep(0)
            return False
        for path, size in zip(self._paths, sizes, strict=True):
            os.truncate(path, size)
        return self.count == count

    def append(self, batch: Batch) -> None:
        batch = by_key(batch)
        buckets = batch.table["key"] << np.uint64(_BITS * self._depth) >> np.uint64(64 - _BITS)
        starts = np.searchsorted(buckets, np.arange(_BUCKETS + 1, dtype=np.uint64))
        edges = np.array([self._documents + starts, self._tokens + batch.offsets[starts]], "<i8")
        for path, content in zip(self._paths, (edges, batch.table.view(np.uint8), batch.ids), strict=True):
            with path.open("ab") as file:
                file.write(content.data)
        self.count += 1
        self._documents, self._tokens = edges[:, -1].tolist()

    def sync(self) -> None:
        for path in [*self._paths, self._folder]:
            durable.sync(path)

    def in_order(self, skip: int) -> Iterator[Batch]:
        edges = self._edges()
        for bucket in range(_BUCKETS):
            stretches = edges[:, :, bucket : bucket + 2]
            documents, tokens = np.diff(stretches).sum(axis=(0, 2)).tolist()
            if skip < documents:
                divisible = documents > 1 and (self._depth + 2) * _BITS <= 64
                if divisible and (documents > RUN_DOCUMENTS or tokens > RUN_TOKENS):
                    yield from self._sort_on_disk(self._read(stretches), skip)
                else:
                    yield by_key(Batch.join(list(self._read(stretches))))[skip:]
            skip = max(skip - documents, 0)

    def _sort_on_disk(self, batches: Iterator[Batch], skip: int) -> Iterator[Batch]:
        runs = _Runs(self._folder / "bucket", self._id_type, self._depth + 1)
        runs.keep(0)
        window, gathered = Window(RUN_DOCUMENTS, RUN_TOKENS), []
        for batch in batches:
            gathered.append(batch)
            window.add(batch)
            if window.is_full:
                runs.append(Batch.join(gathered))
                window, gathered = Window(RUN_DOCUMENTS, RUN_TOKENS), []
        runs.append(Batch.join(gathered))
        yield from runs.in_order(skip)
        shutil.rmtree(runs._folder)

    def _read(self, stretches: np.ndarray) -> Iterator[Batch]:
        table = FileArray(self._paths[1], ENTRY, 0, self._documents)
        ids = FileArray(self._paths[2], self._id_type, 0, self._tokens)
        for (first, stop), (first_token, stop_token) in stretches.tolist():
            if first < stop:
                yield Batch(ids[first_token:stop_token], table[first:stop])

    def _edges(self) -> np.ndarray:
        return (
            FileArray(self._paths[0], _EDGES.base, 0, self.count * 2 * (_BUCKETS + 1)).map().reshape(-1, *_EDGES.shape)
        )
