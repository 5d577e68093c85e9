"""A partition's journal: a line for each step that has become durable. It holds positions, and never tokens.

A shard takes three steps. A `Checkpoint` says that its raw ids are on disk; `Formatted` says that its files are;
then they are renamed into place. After a crash, the first step that is missing is done again.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from tokprep.errors import TokprepError
from tokprep.ordering.ledger import Ledger
from tokprep.output import durable
from tokprep.output.manifest import Shard
from tokprep.output.plan import Plan


class Extent(msgspec.Struct):
    """How much of a raw shard counts."""

    split: str
    number: int = 0
    length: int = 0
    segments: int = 0


class LaneState(msgspec.Struct, kw_only=True):
    open_shard: Extent
    taken: list[int]  # tokens, by source
    written: int = 0  # ids, with padding
    closed: bool = False
    dropped: dict[str, int] = {}


class Report(msgspec.Struct, kw_only=True):
    """How a partition's reading ended."""

    tallies: list[dict[str, int]]  # by source
    sizes: list[int | None]  # the training tokens in each source whose end was reached
    stopped_by: str | None


class Checkpoint(msgspec.Struct, tag=True, kw_only=True):
    streams: list[Any]
    lanes: dict[str, LaneState]
    closed: list[Extent]  # since the checkpoint before
    ledgers: list[Ledger]  # likewise
    report: Report | None = None  # only in the last


class Formatted(msgspec.Struct, tag=True, kw_only=True):
    number: int
    shard: Shard
    drafts: dict[str, str]  # the work folder's name for each of the shard's files


class Finished(msgspec.Struct, tag=True):
    pass


Entry = Checkpoint | Formatted | Finished
_decode = msgspec.json.Decoder(Entry).decode


class Journal:
    def __init__(self, work_folder: Path) -> None:
        self.folder = work_folder
        self.path = work_folder / "journal"
        self.checkpoint: Checkpoint | None = None
        self.closed: dict[tuple[str, int], Extent] = {}
        self.formatted: dict[tuple[str, int], Formatted] = {}
        self.finished = False
        self._sound_bytes = 0
        for entry, size in self._read():
            self._note(entry, size)

    @property
    def shards(self) -> list[Shard]:
        return [self.formatted[key].shard for key in sorted(self.formatted)]

    @property
    def has_progress(self) -> bool:
        return bool(self.closed or (self.checkpoint and not self.checkpoint.report))

    def checkpoints(self) -> Iterator[Checkpoint]:
        return (entry for entry, _ in self._read() if isinstance(entry, Checkpoint))

    def append(self, entry: Entry) -> None:
        line = msgspec.json.encode(entry) + b"\n"
        with self.path.open("ab") as file:
            file.truncate(self._sound_bytes)  # a crash may have left half a line
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        if not self._sound_bytes:
            durable.sync(self.folder)
            durable.sync(self.folder.parent)
        self._note(entry, len(line))

    def clear_work_files(self) -> None:
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path != self.path:
                path.unlink()

    def _note(self, entry: Entry, size: int) -> None:
        self._sound_bytes += size
        if isinstance(entry, Checkpoint):
            self.checkpoint = entry
            self.closed |= {(extent.split, extent.number): extent for extent in entry.closed}
        elif isinstance(entry, Formatted):
            self.formatted[entry.shard.split, entry.number] = entry
        else:
            self.finished = True

    def _read(self) -> Iterator[tuple[Entry, int]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n"):
                    return
                try:
                    entry = _decode(line)
                except ValueError:
                    if file.readline():
                        raise TokprepError(f"{self.path} is damaged. Start again with overwrite=true.") from None
                    return
                yield entry, len(line)


def journals(folder: Path, plan: Plan) -> list[Journal]:
    return [Journal(partition.work_folder(folder)) for partition in plan.partitions]


def unfinished_parts(folder: Path, plan: Plan) -> list[int]:
    pairs = zip(plan.partitions, journals(folder, plan), strict=True)
    return sorted({partition.part for partition, journal in pairs if not journal.finished})
