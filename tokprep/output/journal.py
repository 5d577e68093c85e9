"""A partition's journal has a line for each step that has become durable. It holds positions, and never tokens.

A shard takes three steps. A `Checkpoint` says that its raw ids are on disk, and `Formatted` says that its files are.
Then those files are published. After a crash, the first step that is missing is done again.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import msgspec

from tokprep.errors import TokprepError
from tokprep.output.checkpoint import Checkpoint, Extent, Format1Checkpoint
from tokprep.output.logs import LIST_SUFFIXES
from tokprep.output.manifest import Shard
from tokprep.output.plan import Partition, Plan
from tokprep.storage import durable
from tokprep.storage.store import WORK, OutputStore

JOURNAL = "journal"


class ShardId(NamedTuple):
    """Identifies a shard within its partition."""

    split: str
    number: int  # Each split counts its shards from 0.


class Formatted(msgspec.Struct, tag="Formatted", kw_only=True):
    """The line for a shard whose files are ready to be published."""

    number: int
    shard: Shard
    drafts: dict[str, str]  # For each of the shard's files, its name in the work folder.

    @property
    def id(self) -> ShardId:
        return ShardId(self.shard.split, self.number)


class Finished(msgspec.Struct, tag="Finished"):
    """The last line: all of the partition's shards are published."""


Line = Checkpoint | Formatted | Finished
_decode = msgspec.json.Decoder(Line | Format1Checkpoint).decode


def encode(lines: Iterable[Line]) -> bytes:
    return msgspec.json.Encoder().encode_lines(lines)


_LAST_LINE = encode([Finished()])


class Journal:
    """A journal in the working folder, and what its lines add up to.

    Tasks that write shards side by side each have their own journal. `take_over_tasks` merges those into the main one.
    """

    def __init__(self, work_folder: Path, task: int | None = None) -> None:
        self.folder = work_folder
        self.path = work_folder / (JOURNAL if task is None else f"{JOURNAL}-{task}")
        self.size = 0  # The bytes of its intact lines.
        self.checkpoint: Checkpoint | None = None  # The latest.
        self.closed: dict[ShardId, Extent] = {}  # The raw shards that have become full.
        self.formatted: dict[ShardId, Formatted] = {}
        self.finished = False
        for line, size in _read(self.path):
            self._apply(line, size)

    @property
    def shards(self) -> list[Shard]:
        return [self.formatted[shard_id].shard for shard_id in sorted(self.formatted)]

    @property
    def unformatted(self) -> list[Extent]:
        """The shards that are full, but have yet to be formatted."""
        return [extent for shard_id, extent in self.closed.items() if shard_id not in self.formatted]

    @property
    def is_ordered(self) -> bool:
        """Whether the partition has read all that it takes, so that only shards may be left to write."""
        return bool(self.checkpoint and self.checkpoint.report)

    @property
    def has_progress(self) -> bool:
        """Whether the journal records work that is worth keeping. A partition that ended without a shard has none."""
        return bool(self.closed or (self.checkpoint and not self.is_ordered))

    def first_unformatted(self, split: str) -> int:
        """Return the number of a split's first shard that is not formatted. After growing, later ones may be."""
        return next(number for number in count() if (split, number) not in self.formatted)

    def checkpoints(self) -> Iterator[Checkpoint]:
        return (line for line, _ in _read(self.path) if isinstance(line, Checkpoint))

    def append(self, *lines: Line) -> None:
        """Write lines, and wait until they are on disk."""
        encoded = [encode([line]) for line in lines]
        with self.path.open("ab") as file:
            file.truncate(self.size)  # A crash may have left half a line.
            file.writelines(encoded)
            file.flush()
            os.fsync(file.fileno())
        if not self.size:  # The file is new, so its name and its folder's have to reach the disk too.
            durable.sync(self.folder)
            durable.sync(self.folder.parent)
        for line, content in zip(lines, encoded, strict=True):
            self._apply(line, len(content))

    def amend(self, formatted: Formatted) -> None:
        """Record other checksums for a shard. A finished journal still ends with `Finished`."""
        if self.finished:
            self.append(formatted, Finished())
        else:
            self.append(formatted)

    def take_over_tasks(self) -> None:
        """Move the lines of the tasks' journals into this one. The caller knows that no task is running."""
        for path in self.folder.glob(f"{JOURNAL}-*"):
            self.append(*(line for line, _ in _read(path)))
            path.unlink()

    def finish(self) -> None:
        """Clear away the raw shards, and write the last line."""
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path != self.path and path.suffix not in LIST_SUFFIXES:
                path.unlink()
        self.append(Finished())

    def _apply(self, line: Line, size: int) -> None:
        """Update the attributes for a line of `size` bytes that is in the file."""
        self.size += size
        if isinstance(line, Checkpoint):
            self.checkpoint = line
            self.closed |= {ShardId(extent.split, extent.number): extent for extent in line.closed}
        elif isinstance(line, Formatted):
            self.formatted[line.id] = line
        else:
            self.finished = True


def load_journals(store: OutputStore, partitions: Sequence[Partition]) -> list[Journal]:
    """Return the journals of some partitions, as the store has them."""
    store.restore(f"{partition.work_folder}/{JOURNAL}" for partition in partitions)
    return [Journal(store.path(partition.work_folder)) for partition in partitions]


def unfinished_parts(store: OutputStore, plan: Plan) -> list[int]:
    """Return the parts that have an unfinished partition. This reads only the last bytes of the journals."""
    parts: set[int] = set()
    for partition in reversed(plan.partitions):
        if partition.part not in parts and not _ends_finished(store, f"{partition.work_folder}/{JOURNAL}"):
            parts.add(partition.part)
    return sorted(parts)


def recorded_shards(store: OutputStore) -> list[Shard]:
    """Return the shards that any journal of an output names, even if the plan or some lines are damaged."""
    folders = [f"{WORK}/{name}" for name in store.children(WORK) if name.isdigit()]
    store.restore(f"{folder}/{JOURNAL}" for folder in folders)
    paths = [path for folder in folders for path in store.path(folder).glob(f"{JOURNAL}*")]
    shards_by_file = {shard.file: shard for path in paths for shard in shards_named_in(path)}
    return list(shards_by_file.values())


def published_shards(store: OutputStore) -> list[Shard]:
    """Return the shards that an unfinished output has so far."""
    return [shard for shard in recorded_shards(store) if store.size(shard.file) is not None]


def shards_named_in(path: Path) -> Iterator[Shard]:
    """Yield the shards that a file of journal lines names, skipping any damaged line."""
    with path.open("rb") as file:
        for content in file:
            with suppress(ValueError):
                if isinstance(line := _decode(content), Formatted):
                    yield line.shard


def damaged(path: Path) -> TokprepError:
    return TokprepError(f"{path} is damaged. Start again with overwrite=true.")


def _ends_finished(store: OutputStore, name: str) -> bool:
    size = store.size(name) or 0
    return size >= len(_LAST_LINE) and store.read(name, size - len(_LAST_LINE)) == _LAST_LINE


def _read(path: Path) -> Iterator[tuple[Line, int]]:
    """Yield each line with its size in bytes. A broken last line is from a crash, and is ignored."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for content in file:
            if not content.endswith(b"\n"):
                return
            try:
                line = _decode(content)
                line = line.convert() if isinstance(line, Format1Checkpoint) else line
            except ValueError:
                if file.readline():  # More lines follow, so no crash has broken this one.
                    raise damaged(path) from None
                return
            yield line, len(content)
