"""`Stored` is what an output holds when a command starts. `Conflict` is the error for a job that does not match it."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

from tokprep.errors import TokprepError, log
from tokprep.hashing import checksum_of_bytes
from tokprep.output.journal import Journal, load_journals
from tokprep.output.manifest import MANIFEST, Manifest, TooNew
from tokprep.output.plan import Plan
from tokprep.storage.store import BLOCK_FOLDERS, OutputStore

Content = TypeVar("Content")

_BLOCKS_WORTH_KEEPING_BYTES = 256 << 20
_LARGEST_CHECKED_BYTES = 64 << 20  # A larger file, such as a long removed.log, is checked by its size alone.


class Conflict(TokprepError):
    """The output holds something else than this job would make."""

    def __init__(self, difference: str, undo: str = "Undo that") -> None:
        """Describe a conflict between a job and its stored output.

        `difference` says what differs, and `undo` how to make the job fit the output. Neither has a full stop.
        """
        super().__init__(f"{difference}. {undo}, choose another output_dir, or start again with overwrite=true.")
        self.difference = difference
        self.undo = undo

    def __reduce__(self) -> tuple[type["Conflict"], tuple[str, str]]:
        return Conflict, (self.difference, self.undo)


class Stored:
    """An output as it is now. Each part of it is read when it is first asked for, and nothing is written."""

    def __init__(self, store: OutputStore) -> None:
        self.store = store
        store.refresh()

    @cached_property
    def plan(self) -> Plan | None:
        return Plan.read(self.store)

    @cached_property
    def is_finished(self) -> bool:
        return self.store.size(MANIFEST) is not None

    @cached_property
    def journals(self) -> list[Journal]:
        """The journal of each of the plan's partitions."""
        return load_journals(self.store, self.plan.partitions) if self.plan else []

    @property
    def has_made_something(self) -> bool:
        """Whether the output holds work that the user would miss. An attempt that failed early may just be replaced."""
        if self.is_finished or self.store.children("index"):
            return True
        if any(journal.has_progress for journal in self.journals):
            return True
        blocks = self.store.folder.glob(f"{BLOCK_FOLDERS}*/*/*")
        return sum(path.stat().st_size for path in blocks) > _BLOCKS_WORTH_KEEPING_BYTES


def read_if_intact(read: Callable[[OutputStore], Content | None], store: OutputStore) -> Content | None:
    """Call `Plan.read` or `Manifest.read`, and take a damaged file for a missing one."""
    try:
        return read(store)
    except TooNew:
        raise
    except TokprepError:
        return None


def lost_files(store: OutputStore, manifest: Manifest) -> list[str]:
    """Return the files of a finished output that have to be made again: those that are missing, and small damaged ones.

    A shard of the wrong size is an error. The user has to delete it, as tokprep does not replace it unasked.
    """
    sizes = {name: store.size(name) for name in manifest.files}
    for shard in manifest.shards:
        if wrong := [name for name, file in shard.files.items() if sizes[name] not in (None, file.size)]:
            raise TokprepError(
                f"{store}/{wrong[0]} has the wrong size. Delete it and run this command, which makes it again."
            )
    lost = [name for name, size in sizes.items() if size is None]
    for name, file in manifest.other_files.items():
        if sizes[name] is None:
            continue
        is_intact = sizes[name] == file.size
        if is_intact and file.size <= _LARGEST_CHECKED_BYTES:
            is_intact = checksum_of_bytes(store.read(name)) == file.xxh3
        if not is_intact:
            log.info(f"{store}/{name} is not as it was written.")
            lost.append(name)
    return lost
