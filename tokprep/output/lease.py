"""One writer at a time in a bucket.

A lease is a small object, which its holder keeps rewriting on the condition that nobody else has. Nothing makes it
expire: another takes it over, on the same condition, once it has long stayed unchanged. No clocks are compared.
"""

import socket
import threading
import time
from contextlib import suppress
from itertools import count

from tokprep.errors import TokprepError, log, visible
from tokprep.output import lock
from tokprep.storage.bucket import Bucket
from tokprep.storage.durable import WORK

LEASES = f"{WORK}/leases/"
HEARTBEAT_SECONDS = 5.0


class Lease:
    def __init__(self, bucket: Bucket, name: str, owner: str, *, wait: bool = False) -> None:
        """The caller knows that no living process has the same `owner`, so that one's lease is not waited for."""
        self._bucket, self._name, self._wait = bucket, LEASES + name, wait
        self._owner = f"{owner} {socket.gethostname()} ".encode()
        self._beats = count(time.time_ns())  # the same content would keep its ETag
        self._version: str | None = None
        self._stop, self._renewing = threading.Event(), threading.Lock()

    def __enter__(self) -> "Lease":
        while not self._write(self._outwait()):
            pass
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._heart.join()
        with suppress(TokprepError):
            self.check()
            self._bucket.delete([self._name])

    def check(self) -> None:
        """Call before a commit: a process that was frozen for long may have been replaced."""
        if time.monotonic() - self._written_at > lock.LEASE_SECONDS / 2:
            self._renew()
        if not self._version:
            raise lock.Busy(f"Another job has taken over {self._bucket}, as this one had stalled. Let that one finish.")

    def _outwait(self) -> str | None:
        """Gives the version to replace."""
        seen, since, told = None, time.monotonic(), False
        while (found := self._bucket.read_version(self._name)) and not found[0].startswith(self._owner):
            content, version = found
            if seen not in (None, version):
                if not self._wait:
                    host = visible(content.decode(errors="replace").partition(" ")[2].partition(" ")[0])
                    raise lock.Busy(
                        f"Another job (on {host}) is writing {self._bucket}. Wait for it, or choose another output_dir."
                    )
                since = time.monotonic()
            if (waited := time.monotonic() - since) > lock.LEASE_SECONDS:
                break
            if not told and waited > 2 * HEARTBEAT_SECONDS:
                log.info(f"An earlier job's lease on {self._bucket} runs out within {lock.LEASE_SECONDS:.0f} s.")
                told = True
            seen = version
            time.sleep(HEARTBEAT_SECONDS / 5)
        return found[1] if found else None

    def _write(self, version: str | None) -> bool:
        began, content = time.monotonic(), self._owner + b"%d" % next(self._beats)
        written = self._bucket.replace_version(self._name, content, version)
        # A write whose reply was lost fails when it is tried again, though it has taken effect.
        if not written and (found := self._bucket.read_version(self._name)) and found[0].startswith(self._owner):
            written = found[1]
        self._version, self._written_at = written, began
        return bool(written)

    def _renew(self) -> None:
        with self._renewing:
            if self._version:
                self._write(self._version)

    def _beat(self) -> None:
        while not self._stop.wait(HEARTBEAT_SECONDS):
            with suppress(TokprepError):
                self._renew()
