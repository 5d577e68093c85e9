"""`OutputStore` is where an output lives: a folder on a disk, or a folder in a bucket.

Everything else reads and writes an output through this interface, by names such as "index/train_000000.segments".

A build makes its files in a local *working folder*. It *publishes* each finished file, and it *saves* the work files
that another machine would need to resume. For an output on a disk, the working folder is the output itself, so
publishing is a rename and there is nothing to save.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from tokprep.errors import TokprepError, visible
from tokprep.sizes import Sizes
from tokprep.storage import durable, fencing
from tokprep.storage.arrays import FileArray
from tokprep.storage.fencing import WORK
from tokprep.storage.lease import Lease, LeaseRecord

PLAN = f"{WORK}/plan.json"

LOCKS = f"{WORK}/locks"
LEASES = f"{WORK}/leases"
"""An output on a disk keeps its leases in `LOCKS`, and one in a bucket in `LEASES`. A copy may have either."""

BLOCK_FOLDERS = f"{WORK}/store-"
"""The start of the name of each folder of encoded blocks. These stay in the working folder, and are never saved."""

Location = str | os.PathLike[str]
"""A path or a URL that names an output."""


class OutputStore(ABC):
    """The files of one output. A store can be pickled, and used in a forked process."""

    location: Path | str  # How the user names the output. A string is a URL.
    folder: Path  # The working folder.
    sizes: Sizes
    _work_folder_name = WORK  # While a lease is held, this is the name of its holder's link to the hidden folder.

    def __str__(self) -> str:
        return str(self.location)

    @property
    def name(self) -> str:
        """The last part of the output's path."""
        return str(self.location).rpartition("/")[2]

    def path(self, name: str) -> Path:
        """Return the path of a file in the working folder. Work files must be written by this path: see `fencing`."""
        top, _, rest = name.partition("/")
        return self.folder / self._work_folder_name / rest if top == WORK else self.folder / name

    def name_of(self, path: Path) -> str:
        """Return the name under which a file of the working folder is stored."""
        name = str(path.relative_to(self.folder))
        top, slash, rest = name.partition("/")
        return WORK + slash + rest if top == self._work_folder_name else name

    @abstractmethod
    def is_at(self, location: Location) -> bool:
        """Return whether a path or URL leads to the output, however it is written."""

    @abstractmethod
    def contains(self, location: Location) -> bool:
        """Return whether a path or URL leads to the output or into it, however it is written."""

    # Listing

    @abstractmethod
    def refresh(self) -> None:
        """Take note of what other processes have written. Until then, a store may answer from an earlier listing."""

    @abstractmethod
    def exists(self) -> bool:
        """Return whether there is anything at the output's location."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """Return a file's size in bytes, or None if it is missing."""

    @abstractmethod
    def modified(self, name: str) -> float | None:
        """Return when a file was written, in seconds since 1970, or None if it is missing or that is not known."""

    @abstractmethod
    def children(self, folder: str = "") -> list[str]:
        """Return the sorted base names of the files and folders that lie directly in a folder."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """Return the sorted, full names of the files at any depth in a folder, except for hidden ones."""

    def work_folders(self) -> list[str]:
        """Return the subfolders of `WORK` that are not empty, except for `LOCKS` and `LEASES`."""
        names = (f"{WORK}/{name}" for name in self.children(WORK))
        return [name for name in names if name not in (LOCKS, LEASES) and self.children(name)]

    # Reading

    @abstractmethod
    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        """Return a file's bytes, or a range of them. Raise `FileNotFoundError` if it is missing."""

    @abstractmethod
    def array(self, name: str, dtype: np.dtype[Any], offset: int, count: int) -> FileArray:
        """Return the `count` items that start at byte `offset` of a file. They are read when they are sliced."""

    @abstractmethod
    def on_disk(self, names: Iterable[str]) -> AbstractContextManager[Path]:
        """Provide a local folder that has these files until the context ends. Missing files are skipped."""

    @abstractmethod
    def local_copy(self, folder: str) -> Path:
        """Return a local copy of a small folder, such as the tokenizer. It stays after this process has ended."""

    # Writing. The caller holds a lease.

    @abstractmethod
    def working(self) -> AbstractContextManager[object]:
        """Set the working folder up for a build, and clear it away afterwards."""

    @abstractmethod
    def publish(self, name: str, path: Path) -> None:
        """Move a finished file from the working folder into the output. It appears whole or not at all."""

    @abstractmethod
    def writing(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Provide a file to write to. When the context ends, it replaces the stored one in a single step."""

    def write(self, name: str, content: bytes) -> None:
        """Replace a file in a single step."""
        with self.writing(name) as file:
            file.write(content)

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Delete files. Missing ones are skipped."""

    @abstractmethod
    def delete_folder(self, folder: str) -> None:
        """Delete a folder with all that is in it."""

    @abstractmethod
    def abort_uploads(self, names: Iterable[str]) -> None:
        """Remove what an interrupted `publish` of these files has left behind."""

    @abstractmethod
    def upload_processes(self, workers: int) -> int:
        """Return how many processes should publish shards for this many workers. 0 leaves it to the job's process."""

    # Work files. The caller has written them to the working folder, and synced them.

    @abstractmethod
    def save(self, name: str) -> None:
        """Save a whole work file. The file must not have shrunk since it was last saved."""

    @abstractmethod
    def save_range(self, name: str, start: int, stop: int) -> None:
        """Save the bytes by which a work file has grown. Those before `start` are saved already."""

    @abstractmethod
    def save_bytes(self, name: str, content: bytes, start: int | None = None) -> None:
        """Save `content` as the bytes of a work file from `start` on, or as all of it.

        This is for lines of the journal, which may be saved in another order than they were written in.
        """

    @abstractmethod
    def discard(self, prefix: str, keep: Mapping[str, int] | None = None) -> None:
        """Forget the saved work files whose names start with `prefix`, except for the first `keep[name]` bytes.

        The bytes to keep must be in the working folder, because they may have to be saved again.
        """

    @abstractmethod
    def discard_file(self, name: str) -> None:
        """Forget one work file that was saved whole."""

    @abstractmethod
    def restore(self, prefixes: Iterable[str]) -> None:
        """Bring the saved work files whose names start with one of the prefixes into the working folder."""

    # Leases

    def lease(self, name: str, *, wait: bool = False) -> Lease:
        """Return the lease of this name, to look at it or to wait for it. A writer uses `holding`."""
        return Lease(self._lease_record(name), self, self.sizes, wait=wait)

    @abstractmethod
    def holding(self, name: str, *, wait: bool = False) -> AbstractContextManager[Lease]:
        """Hold a lease. Once another process has taken it over, this one can no longer write through the store."""

    def take_files_over(self, paths: Iterable[Path]) -> None:
        """Make sure that no earlier holder, which may only have stalled, still has any of these work files open."""
        if self.path(fencing.STALLED).exists():
            fencing.replace_by_copies(paths)

    def shut_others_out(self) -> None:
        """Remove the links of all other holders, when the output has no work left for them."""
        for link in fencing.links(self.folder):
            if link.name != self._work_folder_name:
                fencing.remove(link)

    @abstractmethod
    def lease_names(self) -> list[str]:
        """Return the names of all leases that may be held now."""

    @abstractmethod
    def _lease_record(self, name: str) -> LeaseRecord: ...

    @contextmanager
    def _through_own_link(self, lease: Lease, lease_name: str) -> Iterator[None]:
        """Reach the work files through a new link, which the lease's next holder will remove."""
        name_before = self._work_folder_name
        link = fencing.make_link(self.folder, lease_name)
        self._work_folder_name = link
        try:
            lease.check()  # A successor that took over before the link was made has not removed it.
            yield
        except TokprepError as error:
            error.args = (str(error).replace(link, WORK),)
            raise
        finally:
            self._work_folder_name = name_before
            if link != WORK:
                fencing.remove(self.folder / link)

    @contextmanager
    def _draft(self, name: str) -> Iterator[IO[bytes]]:
        """Provide a new work file. When the context ends, it replaces the file `name` of the working folder."""
        draft = self.path(f"{WORK}/draft")
        fencing.make_folder(draft.parent)
        draft.unlink(missing_ok=True)  # An earlier holder may have it open.
        with draft.open("wb") as file:
            yield file
        durable.sync(draft)
        self._move_into_place(name, draft)

    def _move_into_place(self, name: str, path: Path) -> None:
        """Rename a work file to `name` in the working folder, and make that durable."""
        target = inside(self.folder, name)
        fencing.make_folder(target.parent)
        os.replace(path, target)
        for parent in PurePosixPath(name).parents:
            durable.sync(self.folder / parent)


def inside(folder: Path, name: str) -> Path:
    """Return the path of a file that a manifest or a journal names.

    A manifest may come from a stranger, so a name or a link that leads out of the folder is refused.
    """
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts or not relative.parts or "\0" in name:
        raise _leads_out(folder, name)
    path = folder
    for part in relative.parts:
        path /= part
        if path.is_symlink() and not any(map(path.resolve().is_relative_to, _allowed_targets(folder.resolve()))):
            raise _leads_out(folder, name)
    return path


def _allowed_targets(folder: Path) -> list[Path]:
    """Return the folders that links may lead to. A download from the Hub links to its repository's `blobs` folder."""
    return [folder, *(parent.parent / "blobs" for parent in folder.parents if parent.name == "snapshots")]


def _leads_out(folder: Path, name: str) -> TokprepError:
    return TokprepError(f"{folder} names a file outside itself, {visible(name)}. Get an intact copy of the folder.")
