"""How a lease is written down in a bucket, which has conditional writes in place of locks."""

import threading
import time
from itertools import count

from tokprep.errors import visible
from tokprep.sizes import Sizes
from tokprep.storage.bucket import Bucket
from tokprep.storage.lease import LeaseRecord, Sighting


class LeaseObject(LeaseRecord):
    """A lease as a small object. Its holder keeps rewriting it, on the condition that nobody else has."""

    def __init__(self, bucket: Bucket, name: str, signature: bytes, sizes: Sizes) -> None:
        """Prepare to write leases that start with `signature`.

        A stored lease with the same signature was left by an earlier run of this job, so `look` reports it as free.
        """
        self.heartbeat_seconds = sizes.bucket_heartbeat_seconds
        self.poll_seconds = self.heartbeat_seconds / 5
        self._lease_seconds = sizes.lease_seconds
        self._bucket = bucket
        self._name = name
        self._signature = signature
        self._renewals = count(time.time_ns())  # Each write differs, as the same content would keep its version.
        self._version: str | None = None  # The version that this process wrote last, or None if the lease is lost.
        self._written_at = 0.0
        self._renewing = threading.Lock()

    def look(self) -> Sighting:
        stored = self._bucket.get_object(self._name)
        if stored is None:
            return Sighting(None, is_free=True)
        _owner, _, after_owner = stored.content.decode(errors="replace").partition(" ")
        host, _, _renewal = after_owner.partition(" ")
        return Sighting(
            stored.version, is_free=stored.content.startswith(self._signature), holder=f"on {visible(host)}"
        )

    def take(self, seen: Sighting) -> bool:
        return self._write(seen.version)

    def renew(self) -> None:
        with self._renewing:
            if self._version:
                self._write(self._version)

    def is_ours(self) -> bool:
        if time.monotonic() - self._written_at > self._lease_seconds / 2:
            self.renew()
        return self._version is not None

    def release(self) -> None:
        if self.is_ours():
            self._bucket.delete_object(self._name)

    def _write(self, version: str | None) -> bool:
        """Write the lease if the stored one still has this `version`. Return whether this process now holds it."""
        started_at = time.monotonic()
        content = self._signature + b"%d" % next(self._renewals)
        new_version = self._bucket.put_object_if(self._name, content, version)
        if not new_version:
            # A write whose reply was lost is tried again. It then fails, although the first try has taken effect.
            stored = self._bucket.get_object(self._name)
            new_version = stored.version if stored and stored.content.startswith(self._signature) else None
        self._version = new_version
        self._written_at = started_at
        return new_version is not None
