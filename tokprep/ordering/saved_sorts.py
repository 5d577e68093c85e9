"""Let a global shuffle go on after a restart, without reading its source again from the beginning.

Such a shuffle has to read all tables before it emits a document, which may take longer than a task is allowed to run.
So its sorter keeps its bucket files beside the durable blocks to which they refer. About once a minute, a *snapshot*
records how long those files are and how far the source has been read. The checkpoint names that snapshot.

A snapshot only saves time. Without a valid one, the source is read again from its beginning, with the same result.
That happens in a repair, on a machine without the blocks, and after an input or a limit has changed.
"""

import io
import shutil
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from tokprep.ordering.sorting import Sorter
from tokprep.ordering.stream import Stream
from tokprep.output.checkpoint import SavedSort, SourceState, StreamState
from tokprep.output.logs import AppendLog
from tokprep.storage.arrays import npy_header
from tokprep.storage.fencing import make_folder
from tokprep.storage.labelled_folders import LabelledFolder
from tokprep.tables import Array, as_bytes


class Sorts:
    """Makes a sorter for each *pass*, which is one epoch of one source. Unlike `ResumableSorts`, it saves nothing."""

    def __init__(self, scratch: LabelledFolder, in_memory: int, bucket_bits: int) -> None:
        self._scratch = scratch
        self._in_memory = in_memory
        self._bucket_bits = bucket_bits

    def skip_sorted(self, source: int, epoch: int, state: StreamState) -> StreamState:
        """Move `state` past the documents that a snapshot already holds, if there is one. Call this before `sorter`."""
        return state

    def sorter(self, source: int, epoch: int, upstream: Stream) -> Sorter:
        """Return the sorter for a pass. The caller has to add every table to it that it takes from `upstream`."""
        return Sorter(self._new_scratch(), self._in_memory, self._bucket_bits)

    def take_snapshots(self) -> None:
        """Record how far each sorter has come. The caller syncs the durable blocks before the next checkpoint."""

    def state(self, sources: Sequence[SourceState]) -> list[SavedSort]:
        """Return the latest snapshots, for a checkpoint at which the sources have these states."""
        return []

    def take_unsynced(self) -> list[Path]:
        """Return the files and folders that have to be synced before the next checkpoint."""
        return []

    def _new_scratch(self) -> LabelledFolder:
        return self._scratch / f"sort-{uuid.uuid4().hex}"


class _Snapshot(msgspec.Struct):
    """The content of a snapshot's file."""

    identity: str  # A hash of the input and the settings from which the documents came.
    upstream: StreamState  # The buckets hold exactly the documents before this point.
    counts: list[int]  # The entries in each bucket.
    empty_table: bytes  # In the format of `numpy.save`. It tells the entries' type.

    @property
    def dtype(self) -> np.dtype[np.void]:
        dtype: np.dtype[np.void] = np.load(io.BytesIO(self.empty_table)).dtype
        return dtype


class _Pass(NamedTuple):
    """One epoch of a source, while it is sorted."""

    epoch: int
    sorter: "_DurableSorter"
    upstream: Stream


class ResumableSorts(Sorts):
    """Makes sorters that go on from the snapshots of an earlier process.

    Args:
        scratch: The folder for the temporary files that sorting a single bucket needs.
        in_memory: How many entries a sorter may hold in memory. A source with fewer is simply read again.
        bucket_bits: A sorter has two to this power of buckets.
        root: The folder for the buckets and the snapshots. It has to be removed together with the durable blocks.
        saved: The snapshots that the last checkpoint names.
        identity: Returns, for a source's number, a hash of whatever may change its documents between two starts.
    """

    def __init__(
        self,
        scratch: LabelledFolder,
        in_memory: int,
        bucket_bits: int,
        root: LabelledFolder,
        saved: Sequence[SavedSort],
        identity: Callable[[int], str],
    ) -> None:
        super().__init__(scratch, in_memory, bucket_bits)
        self._root = root
        self._identity = identity
        self._saved = {(sort.source, sort.epoch): sort for sort in saved}
        self._snapshots: dict[int, _Snapshot | None] = {}  # The latest of each source's current pass.
        self._passes: dict[int, _Pass] = {}  # Each source's current pass.
        self._unsynced: list[Path] = []

    def skip_sorted(self, source: int, epoch: int, state: StreamState) -> StreamState:
        snapshot = self._load(source, epoch)
        self._snapshots[source] = snapshot
        if snapshot:
            return replace(snapshot.upstream, handed_on=state.handed_on)
        self._saved.pop((source, epoch), None)
        shutil.rmtree(self._root_of(source, epoch).folder, ignore_errors=True)
        return state

    def sorter(self, source: int, epoch: int, upstream: Stream) -> Sorter:
        # A sort that begins anew gets a new folder, so that no earlier checkpoint can take its files for the old ones.
        saved = self._saved.get((source, epoch))
        root = self._root_of(source, epoch) / (saved.folder if saved else uuid.uuid4().hex)
        sorter = _DurableSorter(self._new_scratch(), self._in_memory, self._bucket_bits, root, self._snapshots[source])
        self._passes[source] = _Pass(epoch, sorter, upstream)
        return sorter

    def take_snapshots(self) -> None:
        for source, (epoch, sorter, upstream) in self._passes.items():
            latest = self._snapshots[source]
            state = upstream.state()
            is_up_to_date = latest is not None and latest.upstream == state
            if is_up_to_date or not sorter.has_spilled:
                continue
            identity = latest.identity if latest else self._identity(source)
            snapshot = sorter.snapshot(identity, state)
            path = sorter.root.folder / f"{uuid.uuid4().hex}.snapshot"
            with sorter.root.named_in_errors():
                path.write_bytes(msgspec.msgpack.encode(snapshot))
            folders = path.parents[:4]  # Those of the sorter and the pass, `root`, and the one that holds `root`.
            self._unsynced += [*sorter.take_unsynced(), path, *folders]
            self._snapshots[source] = snapshot
            self._saved[source, epoch] = SavedSort(source, epoch, path.parent.name, path.name)

    def state(self, sources: Sequence[SourceState]) -> list[SavedSort]:
        return [sort for sort in self._saved.values() if sort.epoch >= sources[sort.source].epoch]

    def take_unsynced(self) -> list[Path]:
        unsynced, self._unsynced = self._unsynced, []
        return unsynced

    def _root_of(self, source: int, epoch: int) -> LabelledFolder:
        return self._root / f"{source}-{epoch}"

    def _load(self, source: int, epoch: int) -> _Snapshot | None:
        """Return the snapshot of a pass, if it has one that is complete and still valid."""
        saved = self._saved.get((source, epoch))
        if saved is None:
            return None
        folder = self._root_of(source, epoch).folder / saved.folder
        try:
            snapshot = msgspec.msgpack.decode((folder / saved.snapshot).read_bytes(), type=_Snapshot)
            sizes = np.array([(folder / str(bucket)).stat().st_size for bucket in range(len(snapshot.counts))])
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        is_complete = (sizes // snapshot.dtype.itemsize >= snapshot.counts).all()
        return snapshot if is_complete and snapshot.identity == self._identity(source) else None


class _DurableSorter(Sorter):
    """A sorter that keeps its buckets as logs in `root`, and never removes them. It can go on from a snapshot."""

    def __init__(
        self,
        scratch: LabelledFolder,
        in_memory: int,
        bucket_bits: int,
        root: LabelledFolder,
        snapshot: _Snapshot | None,
    ) -> None:
        super().__init__(scratch, in_memory, bucket_bits)
        self.root = root
        self._logs: list[AppendLog] = []
        self._unsynced: set[Path] = set()
        if snapshot:
            self._dtype = snapshot.dtype
            self._spilled_counts += snapshot.counts
            self._open_logs()

    @property
    def has_spilled(self) -> bool:
        return bool(self._logs)

    def snapshot(self, identity: str, upstream: StreamState) -> _Snapshot:
        """Write out the entries that are in memory, and describe the buckets."""
        self._spill()
        return _Snapshot(identity, upstream, self._spilled_counts.tolist(), npy_header(self._dtype, 0))

    def take_unsynced(self) -> set[Path]:
        """Return the buckets that have grown since the last call."""
        unsynced, self._unsynced = self._unsynced, set()
        return unsynced

    def clear(self) -> None:
        shutil.rmtree(self._scratch.folder, ignore_errors=True)

    def _bucket_path(self, bucket: int) -> Path:
        return self.root.folder / str(bucket)

    def _append_to_buckets(self, by_bucket: dict[int, Array]) -> None:
        with self.root.named_in_errors():
            if not self._logs:
                make_folder(self.root.folder)
                # An `AppendLog` syncs a file that it has to create, which would be slow for so many.
                for bucket in range(self._bucket_count):
                    self._bucket_path(bucket).touch()
                self._open_logs()
            for bucket, entries in by_bucket.items():
                self._logs[bucket].append(as_bytes(entries).data)
                self._unsynced.add(self._logs[bucket].path)

    def _open_logs(self) -> None:
        sizes = (self._spilled_counts * self._dtype.itemsize).tolist()
        self._logs = [AppendLog(self._bucket_path(bucket), size) for bucket, size in enumerate(sizes)]
