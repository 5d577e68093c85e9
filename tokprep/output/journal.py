"""A partition's journal: a line for each step that has become durable. It holds positions, and never tokens.

A shard takes three steps. A `Checkpoint` says that its raw ids are on disk; `Formatted` says that its files are;
then they are renamed into place. After a crash, the first step that is missing is done again.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec

from tokprep.errors import TokprepError
from tokprep.output import format1
from tokprep.output.checkpoint import Checkpoint, Extent
from tokprep.output.manifest import Shard
from tokprep.output.plan import Plan
from tokprep.storage import durable

JOURNAL = "journal"

ShardId = tuple[str, int]
"""A split, and a number within it."""


class Formatted(msgspec.Struct, tag="Formatted", kw_only=True):
    number: int
    shard: Shard
    drafts: dict[str, str]  # the work folder's name for each of the shard's files

    @property
    def id(self) -> ShardId:
        return self.shard.split, self.number


class Finished(msgspec.Struct, tag="Finished"):
    pass


Line = Checkpoint | Formatted | Finished
_decode = msgspec.json.Decoder(Line | format1.Checkpoint).decode
_LAST_LINE = msgspec.json.encode(Finished()) + b"\n"


class Journal:
    """Tasks that write shards side by side each have one with a name of its own, which the main one takes over."""

    def __init__(self, work_folder: Path, task: int | None = None) -> None:
        self.folder = work_folder
        self.path = work_folder / (JOURNAL if task is None else f"{JOURNAL}-{task}")
        self.checkpoint: Checkpoint | None = None
        self.closed: dict[ShardId, Extent] = {}
        self.formatted: dict[ShardId, Formatted] = {}
        self.finished = False
        self._sound_bytes = 0
        for line, size in _read(self.path):
            self._note(line, size)

    @property
    def shards(self) -> list[Shard]:
        return [self.formatted[key].shard for key in sorted(self.formatted)]

    @property
    def unformatted(self) -> list[Extent]:
        return [extent for key, extent in self.closed.items() if key not in self.formatted]

    def made(self, split: str) -> int:
        """How many of a split's shards, from the first on, are formatted. After growing, some may lie ahead."""
        return next(number for number in count() if (split, number) not in self.formatted)

    @property
    def has_progress(self) -> bool:
        return bool(self.closed or (self.checkpoint and not self.checkpoint.report))

    def checkpoints(self) -> Iterator[Checkpoint]:
        return (line for line, _ in _read(self.path) if isinstance(line, Checkpoint))

    def append(self, *lines: Line) -> None:
        encoded = list(map(encode, lines))
        with self.path.open("ab") as file:
            file.truncate(self._sound_bytes)  # a crash may have left half a line
            file.writelines(encoded)
            file.flush()
            os.fsync(file.fileno())
        if not self._sound_bytes:
            durable.sync(self.folder)
            durable.sync(self.folder.parent)
        for line, content in zip(lines, encoded, strict=True):
            self._note(line, len(content))

    def amend(self, formatted: Formatted) -> None:
        self.append(formatted, *[Finished()] * self.finished)

    def take_over_tasks(self) -> None:
        for path in self.folder.glob(f"{JOURNAL}-*"):
            self.append(*(line for line, _ in _read(path)))
            path.unlink()

    def finish(self) -> None:
        """Clear away the raw shards. The lists stay, so that skipped.log and removed.log can be made again."""
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path != self.path and path.suffix not in (".gz", ".list"):
                path.unlink()
        self.append(Finished())

    def _note(self, line: Line, size: int) -> None:
        self._sound_bytes += size
        if isinstance(line, Checkpoint):
            self.checkpoint = line
            self.closed |= {(extent.split, extent.number): extent for extent in line.closed}
        elif isinstance(line, Formatted):
            self.formatted[line.id] = line
        else:
            self.finished = True


def encode(line: Line) -> bytes:
    return msgspec.json.encode(line) + b"\n"


def journals(folder: Path, plan: Plan) -> list[Journal]:
    return [Journal(partition.work_folder(folder)) for partition in plan.partitions]


def unfinished_parts(folder: Path, plan: Plan) -> list[int]:
    """This looks at the last bytes of one journal for each unfinished part, so it costs little in any job."""
    parts: set[int] = set()
    for partition in reversed(plan.partitions):
        if partition.part not in parts and not ends_finished(partition.work_folder(folder) / JOURNAL):
            parts.add(partition.part)
    return sorted(parts)


def recorded_shards(path: Path) -> Iterator[Shard]:
    """Those that a journal names, also if some of its lines are damaged."""
    with path.open("rb") as file:
        for content in file:
            with suppress(ValueError):
                if isinstance(line := _decode(content), Formatted):
                    yield line.shard


def damaged(path: Path) -> TokprepError:
    return TokprepError(f"{path} is damaged. Start again with overwrite=true.")


def ends_finished(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        file.seek(-len(_LAST_LINE), os.SEEK_END)
        return file.read() == _LAST_LINE
    return False


def _read(path: Path) -> Iterator[tuple[Line, int]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for content in file:
            if not content.endswith(b"\n"):
                return
            try:
                line = _decode(content)
                line = line.convert() if isinstance(line, format1.Checkpoint) else line
            except ValueError:
                if file.readline():
                    raise damaged(path) from None
                return
            yield line, len(content)
