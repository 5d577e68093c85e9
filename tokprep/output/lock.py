"""One process at a time, also across machines whose shared file system has no working `flock`.

The holder keeps touching a numbered lease file. Another process takes over by creating the next number, once it
knows that the holder is gone: at once from `flock`, if both are on one host, or else when the touches have stopped.
No clocks are compared.
"""

import errno
import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tokprep.errors import TokprepError, log, visible
from tokprep.storage.durable import WORK

LOCKS = "locks"
HEARTBEAT_SECONDS = 2.0
LEASE_SECONDS = 45.0
_FOLDER = "folder"
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3.0  # the workers of a killed job hold its flock until they have ended too


class Busy(TokprepError):
    pass


class Lock:
    def __init__(self, folder: Path, name: str, *, wait: bool = False) -> None:
        self._output, self._wait = folder, wait
        self._folder = folder / WORK / LOCKS / name
        self._stop = threading.Event()

    def __enter__(self) -> "Lock":
        self._folder.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self._folder / "flock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._host = socket.gethostname() if self._flock() else "?"
            self._take_lease()
        except BaseException:
            os.close(self._descriptor)
            raise
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._heart.join()
        with suppress(OSError):
            self._lease(self._number).with_suffix(".free").touch()
        os.close(self._descriptor)

    def check(self) -> None:
        """Call before a commit: a process that was frozen for long may have been replaced."""
        if self._newest() != self._number:
            raise Busy(f"Another job has taken over {self._output}, as this one had stalled. Let that one finish.")

    def is_flocked(self) -> bool:
        try:
            with (self._folder / "flock").open("r+") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # shared, as others may be looking too
        except OSError as error:
            return error.errno == errno.EWOULDBLOCK
        return False

    def pulse(self) -> int | None:
        """When the lease was last touched, if it has a holder for which `is_flocked` cannot answer."""
        lease = self._lease(self._newest())
        with suppress(FileNotFoundError):
            host, touched = _read(lease)
            if host != socket.gethostname() and not lease.with_suffix(".free").exists():
                return touched
        return None

    def _flock(self) -> bool:
        deadline = time.monotonic() + _GRACE_SECONDS
        while True:
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except OSError as error:
                if error.errno not in (errno.EWOULDBLOCK, errno.EACCES):
                    return False
            if not self._wait and time.monotonic() > deadline:
                raise self._busy()
            time.sleep(_POLL_SECONDS)

    def _take_lease(self) -> None:
        while True:
            previous = self._newest()
            if previous:
                self._outwait(previous)
            self._number = previous + 1
            with suppress(FileExistsError):
                with self._lease(self._number).open("x") as lease:
                    lease.write(f"{self._host} {os.getpid()}")
                if self._newest() == self._number:
                    break
        for old in self._folder.glob("[0-9]*"):
            if int(old.stem) < self._number:
                old.unlink(missing_ok=True)

    def _outwait(self, number: int) -> None:
        lease, seen, since, told = self._lease(number), None, time.monotonic(), False
        with suppress(FileNotFoundError):  # another process was quicker, and has cleaned up
            while not lease.with_suffix(".free").exists() and time.monotonic() - since < LEASE_SECONDS:
                host, touched = _read(lease)
                never_signed = not host and time.monotonic() - since > 2 * HEARTBEAT_SECONDS
                if never_signed or host == self._host != "?":
                    return
                if seen not in (None, touched):
                    if not self._wait:
                        raise self._busy()
                    since = time.monotonic()
                if not told and time.monotonic() - since > 2 * HEARTBEAT_SECONDS:
                    log.info(f"An earlier job's lease on {self._output} runs out within {LEASE_SECONDS:.0f} s.")
                    told = True
                seen = touched
                time.sleep(_POLL_SECONDS)

    def _beat(self) -> None:
        while not self._stop.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._lease(self._number))

    def _lease(self, number: int) -> Path:
        return self._folder / f"{number}.lease"

    def _newest(self) -> int:
        return max((int(lease.stem) for lease in self._folder.glob("*.lease")), default=0)

    def _busy(self) -> Busy:
        holder = ""
        with suppress(OSError, ValueError):
            host, process = visible(self._lease(self._newest()).read_text()).split()
            holder = f" (process {process}{'' if host == '?' else f' on {host}'})"
        return Busy(f"Another job{holder} is writing {self._output}. Wait for it, or choose another output_dir.")


def _read(lease: Path) -> tuple[str, int]:
    with lease.open() as file:  # opening makes NFS look again
        return file.read().partition(" ")[0], os.fstat(file.fileno()).st_mtime_ns


def part_name(part: int) -> str:
    return f"part-{part}"


def part_of(name: str) -> int | None:
    return int(name.removeprefix("part-")) if name.startswith("part-") else None


def names(folder: Path, prefix: str = "") -> list[str]:
    """The locks that parts and tasks have taken at some time."""
    return [path.name for path in folder.glob(f"{WORK}/{LOCKS}/{prefix}*") if path.name != _FOLDER]


def running(folder: Path, wanted: Iterable[str]) -> set[str]:
    """The locks that a living process holds. This takes none, and waits out no lease."""
    locks = {name: Lock(folder, name) for name in wanted}
    held, deadline = set(locks), time.monotonic() + _GRACE_SECONDS
    while (held := {name for name in held if locks[name].is_flocked()}) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    pulses = {name: pulse for name in locks.keys() - held if (pulse := locks[name].pulse())}
    if pulses:
        time.sleep(2.5 * HEARTBEAT_SECONDS)
    return held | {name for name, pulse in pulses.items() if locks[name].pulse() not in (None, pulse)}


def check_none_runs(folder: Path, wanted: Iterable[str]) -> None:
    if running(folder, wanted):
        raise Busy(f"Another job is writing {folder}. Wait for it, or choose another output_dir.")


def folder_lock(folder: Path) -> Lock:
    """Held briefly, to write the files that all parts share."""
    return Lock(folder, _FOLDER, wait=True)
