"""An output in a bucket, for any service that stores objects.

Only what is in the bucket counts: a build starts with an empty working folder, and restores its work files into it.
An object cannot be appended to, so a work file that grows is saved in *pieces*, named FILE@OFFSET.
"""

import errno
import os
import shutil
import socket
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from tokprep.errors import TokprepError, writing_to
from tokprep.hashing import fingerprint
from tokprep.settings import cache_root
from tokprep.sizes import DEFAULT_SIZES, Sizes
from tokprep.storage import fencing
from tokprep.storage.arrays import FileArray
from tokprep.storage.bucket import Bucket, Stat, in_parallel
from tokprep.storage.bucket_arrays import ObjectArray
from tokprep.storage.bucket_lease import LeaseObject
from tokprep.storage.file_names import is_hidden
from tokprep.storage.labelled_folders import label_as_scratch
from tokprep.storage.lease import Lease, LeaseRecord, taken_over
from tokprep.storage.local_store import LocalStore
from tokprep.storage.store import BLOCK_FOLDERS, LEASES, PLAN, WORK, Location, OutputStore, inside

_MAX_PIECE_BYTES = 32 << 20
_WORKERS_PER_UPLOADER = 8


class BucketStore(OutputStore, Bucket):
    """A store that keeps its files as objects. A subclass implements the methods of `Bucket`, one request each."""

    location: str

    def __init__(self, url: str, folder: Path | None = None, sizes: Sizes = DEFAULT_SIZES) -> None:
        """Open the output at `url`. A build passes its working `folder`, and a reader needs none.

        The parent of `folder` must belong to this job alone, because `working` writes there and deletes it afterwards.
        """
        self.location = url
        self.sizes = sizes
        self._working_folder = folder
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        self._owner = uuid.uuid4().hex  # Leases are signed with it.
        self._listing: _Listing | None = None
        self._held_leases: dict[str, float] = {}  # Maps a lease's object name to when it was last seen to be ours.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_listing": None, "_temporary": None}

    @property
    def folder(self) -> Path:  # type: ignore[override]
        if self._working_folder is None:
            self._temporary = tempfile.TemporaryDirectory(prefix="tokprep-")
            self._working_folder = Path(self._temporary.name)
        return self._working_folder

    # Listing and reading

    def is_at(self, location: Location) -> bool:
        return os.fspath(location).rstrip("/") == self.location

    def contains(self, location: Location) -> bool:
        return f"{os.fspath(location)}/".startswith(f"{self.location}/")

    def refresh(self) -> None:
        self._listing = None

    def exists(self) -> bool:
        return bool(self._listed().objects)

    def size(self, name: str) -> int | None:
        stat = self._listed().objects.get(name)
        return stat.size if stat else None

    def modified(self, name: str) -> float | None:
        stat = self._listed().objects.get(name)
        return stat.modified if stat else None

    def children(self, folder: str = "") -> list[str]:
        return sorted(self._listed().children(folder))

    def names(self, folder: str = "") -> list[str]:
        prefix = f"{folder}/" if folder else ""
        names = (name for name in self._listed().objects if name.startswith(prefix))
        return sorted(name for name in names if not any(map(is_hidden, name.removeprefix(prefix).split("/"))))

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        span = None
        if start or stop is not None:
            size = self._stat(name).size
            span = range(start, size if stop is None else min(stop, size))
            if not span:
                return b""
        if (stored := self.get_object(name, span)) is None:
            raise self._missing(name)
        return stored.content

    def array(self, name: str, dtype: np.dtype[Any], offset: int, count: int) -> FileArray:
        if not self._stat(name).version:  # This process wrote the object, and only a new listing gives its version.
            self.refresh()
        version = self._stat(name).version
        return ObjectArray(Path(name), dtype, offset, count, self, version, self.sizes.download_block_bytes)

    @contextmanager
    def on_disk(self, names: Iterable[str]) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="tokprep-") as folder, self._naming_bucket_in_errors(Path(folder)):
            self._download_all(self._listed().objects.keys() & names, Path(folder))
            yield Path(folder)

    def local_copy(self, folder: str) -> Path:
        stats = self.list_objects(f"{folder}/")
        cached = LocalStore(cache_root() / "from-buckets" / fingerprint(stats))
        with writing_to("tokprep's cache", cached.folder, "TOKPREP_CACHE"):
            self._download_all([name for name, stat in stats.items() if cached.size(name) != stat.size], cached.folder)
        return cached.folder / folder

    # Writing

    @contextmanager
    def working(self) -> Iterator[None]:
        home = self.folder.parent
        with (
            self._naming_bucket_in_errors(home),
            self._naming_bucket_in_errors(self.folder),
            label_as_scratch(home).named_in_errors(),
            LocalStore(home, self.sizes).lease("mirror") as lease,
        ):
            try:
                # The owner's id survives a kill in this file. A rerun on this machine then recognises the killed
                # job's leases as its own, and need not wait for them to run out.
                owner_file = home / "owner"
                if not owner_file.exists():
                    owner_file.write_text(self._owner)
                self._owner = owner_file.read_text()
                self._empty_working_folder()
                with self._through_own_link(lease, "mirror"):
                    yield
            finally:
                # Encoded blocks are never saved to the bucket, so the folder stays while it has any.
                if lease.record.is_ours() and not any(self.folder.glob(f"{BLOCK_FOLDERS}*")):
                    shutil.rmtree(home, ignore_errors=True)

    def publish(self, name: str, path: Path) -> None:
        self._upload_under_lease(name, path)
        path.unlink()

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        with self._draft(name) as file:
            yield file
        self._upload_under_lease(name, self.path(name))

    def delete(self, names: Iterable[str]) -> None:
        self._delete_all(self._listed().objects.keys() & names)

    def delete_folder(self, folder: str) -> None:
        self._delete_all(self.list_objects(f"{folder}/"))
        fencing.remove(self.path(folder))

    def upload_processes(self, workers: int) -> int:
        return max(workers // _WORKERS_PER_UPLOADER, 2)

    # Work files

    def save(self, name: str) -> None:
        self._upload_under_lease(name, self.path(name))
        self._delete_all(piece.object_name for piece in self._pieces(f"{name}@"))

    def save_range(self, name: str, start: int, stop: int) -> None:
        with self.path(name).open("rb") as file:
            for offset in range(start, stop, _MAX_PIECE_BYTES):
                self.save_bytes(name, os.pread(file.fileno(), min(_MAX_PIECE_BYTES, stop - offset), offset), offset)

    def save_bytes(self, name: str, content: bytes, start: int | None = None) -> None:
        object_name = name if start is None else f"{name}@{start}"
        self._check_held_leases()
        # The first write only creates. So if it is delayed until the lease is lost, it cannot replace what the next
        # holder has saved under that name. An existing object is replaced only after a fresh check of the lease.
        if not self.put_object_if(object_name, content, None):
            self._check_held_leases(trusted_seconds=0)
            self.put_object(object_name, content)
        self._add_to_listing(object_name, len(content))

    def discard(self, prefix: str, keep: Mapping[str, int] | None = None) -> None:
        keep = keep or {}
        pieces = self._pieces(prefix)
        unwanted = {piece.object_name for piece in pieces if piece.start >= keep.get(piece.file, 0)}
        self._delete_all(unwanted)
        for piece in pieces:
            if piece.is_whole and piece.object_name not in unwanted and piece.size > keep[piece.file]:
                # A whole file would hide the pieces that are saved next, so its kept part becomes pieces too.
                self.save_range(piece.file, 0, keep[piece.file])
                self.discard_file(piece.file)

    def discard_file(self, name: str) -> None:
        self._delete_all([name])

    def restore(self, prefixes: Iterable[str]) -> None:
        self._listed()  # One listing serves all prefixes.
        by_file = defaultdict[str, list[_Piece]](list)
        for prefix in prefixes:
            folder, _, name_start = prefix.rpartition("/")
            for outdated in self.path(folder).glob(f"{name_start}*"):
                fencing.remove(outdated)
            for piece in self._pieces(prefix):
                by_file[piece.file].append(piece)
        in_parallel(self._join_pieces, by_file.values())

    # Leases

    @contextmanager
    def holding(self, name: str, *, wait: bool = False) -> Iterator[Lease]:
        with self.lease(name, wait=wait) as lease:
            self._held_leases[f"{LEASES}/{name}"] = time.monotonic()
            try:
                yield lease
            finally:
                del self._held_leases[f"{LEASES}/{name}"]

    def lease_names(self) -> list[str]:
        return sorted(name.removeprefix(f"{LEASES}/") for name in self.list_objects(f"{LEASES}/"))

    def _lease_record(self, name: str) -> LeaseRecord:
        return LeaseObject(self, f"{LEASES}/{name}", self._signature, self.sizes)

    @property
    def _signature(self) -> bytes:
        """The start of each lease that this store writes. No other living process has the same."""
        return f"{self._owner} {socket.gethostname()} ".encode()

    def _check_held_leases(self, trusted_seconds: float | None = None) -> None:
        """Raise `Busy` if a lease that this store holds was lost.

        A lease that was seen to be ours within the last `trusted_seconds` cannot have run out, and is not read again.
        """
        if trusted_seconds is None:
            trusted_seconds = self.sizes.lease_seconds / 2
        for name, seen_at in self._held_leases.items():
            now = time.monotonic()
            if now - seen_at >= trusted_seconds:
                stored = self.get_object(name)
                if stored is None or not stored.content.startswith(self._signature):
                    raise taken_over(self)
                self._held_leases[name] = now

    # Helpers

    def _listed(self) -> "_Listing":
        if self._listing is None:
            self._listing = _Listing(self.list_objects(""))
        return self._listing

    def _stat(self, name: str) -> Stat:
        if (stat := self._listed().objects.get(name)) is None:
            raise self._missing(name)
        return stat

    def _missing(self, name: str) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), f"{self}/{name}")

    def _add_to_listing(self, name: str, size: int) -> None:
        if self._listing is not None:
            self._listing.add(name, Stat(size, ""))

    def _upload_under_lease(self, name: str, path: Path) -> None:
        self._check_held_leases()
        self.upload(name, path)
        self._add_to_listing(name, path.stat().st_size)

    def _download_all(self, names: Iterable[str], folder: Path) -> None:
        def download(name: str) -> None:
            path = inside(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            self.download(name, path)

        in_parallel(download, names)

    def _delete_all(self, names: Iterable[str]) -> None:
        def delete(name: str) -> None:
            self._check_held_leases()
            self.delete_object(name)

        names = list(names)
        in_parallel(delete, names)  # Not all services delete in batches.
        if self._listing is not None:
            self._listing.remove(names)

    def _pieces(self, prefix: str) -> list["_Piece"]:
        """Return the saved pieces of the work files whose names start with `prefix`, in order."""
        # A process that only uploads has no listing, and asks for these few names alone.
        stats = self.list_objects(prefix) if self._listing is None else self._listing.starting_with(prefix)
        return sorted(_Piece.of(name, stat.size) for name, stat in stats.items())

    def _join_pieces(self, pieces: list["_Piece"]) -> None:
        """Put one work file together in the working folder."""
        path = self.path(self.name_of(inside(self.folder, pieces[0].file)))
        fencing.make_folder(path.parent)
        whole_size = 0
        for piece in pieces:
            if piece.is_whole:
                self.download(piece.object_name, path)
                whole_size = piece.size
                continue
            with path.open("ab") as file:
                is_superseded = piece.start + piece.size <= whole_size
                follows_a_gap = piece.start > file.tell()  # A job was killed while it discarded the file.
                if not is_superseded and not follows_a_gap:
                    file.truncate(piece.start)
                    file.write(self.read(piece.object_name))

    def _empty_working_folder(self) -> None:
        """Remove what a killed job has left. Its encoded blocks stay if the bucket's plan is still the same."""
        self.refresh()
        stored_plan = self.get_object(PLAN)
        local_plan = self.folder / PLAN
        has_same_plan = stored_plan and local_plan.exists() and local_plan.read_bytes() == stored_plan.content
        for path in [*self.folder.glob("*"), *self.folder.glob(f"{WORK}/*")]:
            name = self.name_of(path)
            if name != WORK and not (has_same_plan and name.startswith(BLOCK_FOLDERS)):
                fencing.remove(path)
        fencing.make_folder(self.folder / WORK)
        if stored_plan:
            LocalStore(self.folder).write(PLAN, stored_plan.content)

    @contextmanager
    def _naming_bucket_in_errors(self, local_copy: Path) -> Iterator[None]:
        """Replace a local copy's path in error messages by the bucket's URL, which is the name that the user knows."""
        try:
            yield
        except TokprepError as error:
            error.args = (str(error).replace(str(local_copy), self.location),)
            raise


class _Listing:
    """The objects of an output, as they were listed and as this process has changed them since."""

    def __init__(self, objects: dict[str, Stat]) -> None:
        self.objects: dict[str, Stat] = {}
        self._children = defaultdict[str, set[str]](set)
        for name, stat in objects.items():
            self.add(name, stat)

    def children(self, folder: str) -> set[str]:
        return self._children.get(folder, set())

    def starting_with(self, prefix: str) -> dict[str, Stat]:
        """Return the objects in the prefix's own folder whose names start with it."""
        folder = prefix.rpartition("/")[0]
        names = (f"{folder}/{child}" for child in self.children(folder))
        return {name: self.objects[name] for name in names if name.startswith(prefix) and name in self.objects}

    def add(self, name: str, stat: Stat) -> None:
        self.objects[name] = stat
        while name:
            name, _, child = name.rpartition("/")
            self._children[name].add(child)

    def remove(self, names: Iterable[str]) -> None:
        """Forget some objects, and the folders that are empty without them."""
        for name in names:
            self.objects.pop(name, None)
            while name and not self.children(name):
                name, _, child = name.rpartition("/")
                self._children[name].discard(child)


class _Piece(NamedTuple):
    """An object that holds all or part of a work file. Pieces sort by file and offset, with a whole file first."""

    file: str
    start: int
    is_partial: bool
    size: int
    object_name: str

    @classmethod
    def of(cls, object_name: str, size: int) -> "_Piece":
        file, _, offset = object_name.partition("@")
        is_partial = offset.isdigit()
        start = int(offset) if is_partial else 0
        return cls(file, start, is_partial, size, object_name)

    @property
    def is_whole(self) -> bool:
        return not self.is_partial
