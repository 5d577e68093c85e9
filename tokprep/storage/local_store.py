"""An output in a folder on a disk, which several machines may share."""

import errno
import fcntl
import os
import shutil
import socket
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from tokprep.errors import visible
from tokprep.sizes import DEFAULT_SIZES, Sizes
from tokprep.storage import durable, fencing
from tokprep.storage.arrays import FileArray
from tokprep.storage.byte_ranges import read_range
from tokprep.storage.file_names import is_hidden
from tokprep.storage.labelled_folders import label_as_output
from tokprep.storage.lease import Lease, LeaseRecord, Sighting
from tokprep.storage.store import LOCKS, WORK, Location, OutputStore, inside

_UNKNOWN_HOST = "?"  # Signs a lease where `flock` fails, so that a missing lock is not taken for a dead holder.


class LocalStore(OutputStore):
    """A store whose working folder is the output itself."""

    def __init__(self, folder: Path, sizes: Sizes = DEFAULT_SIZES) -> None:
        self.location = folder
        self.folder = folder
        self.sizes = sizes
        self._is_inside: dict[str, bool] = {}  # The answers of `contains` for folders, which many inputs share.

    def is_at(self, location: Location) -> bool:
        with suppress(OSError):
            return self.folder.samefile(location)
        return os.path.realpath(location) == os.path.realpath(self.folder)

    def contains(self, location: Location) -> bool:
        path = os.fspath(location)
        if "://" in path:
            return False
        if not self.folder.exists():
            return False
        is_plain_file = not os.path.islink(path) and not os.path.isdir(path)
        folder = os.path.dirname(path) if is_plain_file else path
        if folder not in self._is_inside:
            real = Path(os.path.realpath(folder))
            # Unlike comparing paths, `samefile` also works with bind mounts and case-insensitive file systems.
            self._is_inside[folder] = any(
                above.exists() and above.samefile(self.folder) for above in (real, *real.parents)
            )
        return self._is_inside[folder]

    def refresh(self) -> None:
        pass

    def exists(self) -> bool:
        return self.folder.exists()

    def size(self, name: str) -> int | None:
        path = inside(self.folder, name)
        return path.stat().st_size if path.exists() else None

    def modified(self, name: str) -> float | None:
        path = inside(self.folder, name)
        return path.stat().st_mtime if path.exists() else None

    def children(self, folder: str = "") -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return sorted(os.listdir(self.folder / folder))
        return []

    def names(self, folder: str = "") -> list[str]:
        names = []
        for parent, subfolders, files in os.walk(self.folder / folder):
            subfolders[:] = [name for name in subfolders if not is_hidden(name)]
            names += [self.name_of(Path(parent, name)) for name in files if not is_hidden(name)]
        return sorted(names)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        path = inside(self.folder, name)
        if stop is None and not start:
            return path.read_bytes()
        size = path.stat().st_size
        return read_range(path, start, size if stop is None else min(stop, size)).tobytes()

    def array(self, name: str, dtype: np.dtype[Any], offset: int, count: int) -> FileArray:
        return FileArray(inside(self.folder, name), dtype, offset, count)

    def on_disk(self, names: Iterable[str]) -> AbstractContextManager[Path]:
        return nullcontext(self.folder)

    def local_copy(self, folder: str) -> Path:
        return inside(self.folder, folder)

    def working(self) -> AbstractContextManager[object]:
        return label_as_output(self.folder).named_in_errors()

    def publish(self, name: str, path: Path) -> None:
        self._move_into_place(name, path)

    def writing(self, name: str) -> AbstractContextManager[IO[bytes]]:
        return self._draft(name)

    def delete(self, names: Iterable[str]) -> None:
        paths = [inside(self.folder, name) for name in names]  # A name that leads out is refused before any deletion.
        deleted = self.path(f"{WORK}/deleted")
        for path in paths:
            if os.path.lexists(path):
                os.replace(path, deleted)  # This goes through the holder's link, so it fails if the lease was lost.
                deleted.unlink(missing_ok=True)
        folders = {self.folder / parent for path in paths for parent in path.relative_to(self.folder).parents}
        for folder in sorted(folders - {self.folder}, reverse=True):
            with suppress(OSError):  # A folder that is not empty stays.
                folder.rmdir()
        durable.sync_existing(folders)

    def delete_folder(self, folder: str) -> None:
        if inside(self.folder, folder).is_dir():
            shutil.rmtree(self.path(folder))

    def upload_processes(self, workers: int) -> int:
        return 0

    # The next methods have nothing to do on a disk. A rename leaves no partial upload, and the work files are in the
    # output already.

    def abort_uploads(self, names: Iterable[str]) -> None:
        pass

    def save(self, name: str) -> None:
        pass

    def save_range(self, name: str, start: int, stop: int) -> None:
        pass

    def save_bytes(self, name: str, content: bytes, start: int | None = None) -> None:
        pass

    def discard(self, prefix: str, keep: Mapping[str, int] | None = None) -> None:
        pass

    def discard_file(self, name: str) -> None:
        pass

    def restore(self, prefixes: Iterable[str]) -> None:
        pass

    @contextmanager
    def holding(self, name: str, *, wait: bool = False) -> Iterator[Lease]:
        with self.lease(name, wait=wait) as lease, self._through_own_link(lease, name):
            yield lease

    def lease_names(self) -> list[str]:
        return self.children(LOCKS)

    def _lease_record(self, name: str) -> LeaseRecord:
        return _LeaseFiles(self.folder, name, self.sizes)


class _LeaseFiles(LeaseRecord):
    """A lease as numbered files in a folder, which works on a shared file system without `flock`.

    The holder is whoever created the highest number, as in `7.lease`. It renews the lease by touching that file, and
    releases it by creating `7.free`. It also holds a `flock`, where that works. A process on the same host then knows
    at once whether the holder is alive. Another host's `flock` proves nothing, as it can outlive that host.
    """

    poll_seconds = 0.05

    def __init__(self, output_folder: Path, name: str, sizes: Sizes) -> None:
        self.heartbeat_seconds = sizes.heartbeat_seconds
        self._output_folder = output_folder
        self._name = name
        self._folder = output_folder / LOCKS / name
        self._number = 0  # The number of this process's lease file, once it has taken the lease.

    def look(self) -> Sighting:
        number = self._newest_number()
        is_locked = self._is_flocked()
        try:
            with self._file(number).open() as file:  # Opening the file makes NFS look at it again.
                host, _, process = visible(file.read()).partition(" ")
                touched_at = os.fstat(file.fileno()).st_mtime_ns
        except FileNotFoundError:
            return Sighting((number, 0), is_free=not is_locked, is_locked=is_locked)
        is_on_this_host = host == socket.gethostname()
        is_locked = is_locked and is_on_this_host
        # A living holder on this host has the `flock`. So without that lock, it has ended even if it never released.
        has_ended = is_on_this_host or self._file(number).with_suffix(".free").exists()
        holder = f"process {process}" if host == _UNKNOWN_HOST else f"process {process} on {host}"
        return Sighting(
            (number, touched_at),
            is_free=has_ended and not is_locked,
            is_locked=is_locked,
            holder=holder if process else "",
        )

    def take(self, seen: Sighting) -> bool:
        fencing.make_folder(self._folder)
        if not seen.is_free:
            fencing.make_folder(self._output_folder / fencing.STALLED)
            (self._folder / "flock").unlink(missing_ok=True)  # The silent holder may keep this one locked for good.
        self._descriptor = os.open(self._folder / "flock", os.O_RDWR | os.O_CREAT, 0o666)
        seen_number, _touched_at = seen.version
        is_taken = False
        try:
            host = self._flock()
            is_taken = host is not None and self._create(seen_number + 1, host)
        finally:
            if not is_taken:
                os.close(self._descriptor)
        if is_taken:
            for link in fencing.links(self._output_folder, self._name):
                fencing.remove(link)
        return is_taken

    def renew(self) -> None:
        os.utime(self._file(self._number))

    def is_ours(self) -> bool:
        return self._newest_number() <= self._number  # It is lower if the holder has removed its own working folder.

    def release(self) -> None:
        try:
            self._file(self._number).with_suffix(".free").touch()
        finally:
            os.close(self._descriptor)

    def _flock(self) -> str | None:
        """Take the `flock`. Return the host name to sign the lease with, or None if another process has it."""
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return None if error.errno in (errno.EWOULDBLOCK, errno.EACCES) else _UNKNOWN_HOST
        return socket.gethostname()

    def _is_flocked(self) -> bool:
        try:
            with (self._folder / "flock").open("r+") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # It is shared, as others may be looking too.
        except OSError as error:
            return error.errno == errno.EWOULDBLOCK
        return False

    def _create(self, number: int, host: str) -> bool:
        """Create a lease file, and remove the older ones. Return False if another process was quicker."""
        self._number = number
        try:
            with self._file(number).open("x") as file:
                file.write(f"{host} {os.getpid()}")
        except FileExistsError:
            return False
        if not self.is_ours():
            return False
        for older in self._folder.glob("[0-9]*"):
            if int(older.stem) < number:
                older.unlink(missing_ok=True)
        return True

    def _file(self, number: int) -> Path:
        return self._folder / f"{number}.lease"

    def _newest_number(self) -> int:
        return max((int(file.stem) for file in self._folder.glob("*.lease")), default=0)
