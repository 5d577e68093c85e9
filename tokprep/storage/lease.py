"""A lease lets one process at a time write to an output, on any number of machines.

The holder renews the lease every few seconds. Another process may take it over once it has seen no renewal for
`Sizes.lease_seconds`. Each process measures that on its own clock, so the machines' clocks need not agree.
This module has the waiting and the heartbeat. Each store says in a `LeaseRecord` how the lease is written down.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from tokprep.errors import TokprepError, log
from tokprep.sizes import Sizes


class Busy(TokprepError):
    """Another job holds a lease that this one needs."""


def taken_over(output: object) -> Busy:
    """Return the error for a holder that has lost its lease."""
    return Busy(f"Another job has taken over {output}, as this one had stalled. Let that one finish.")


@dataclass(frozen=True)
class Sighting:
    """What a lease's record showed at one moment."""

    version: Any  # It changes with each renewal and with each new holder.
    is_free: bool = False  # Nobody holds it, or its holder is known to be dead.
    is_locked: bool = False  # The operating system says that a process on this host holds it.
    holder: str = ""  # For messages, such as "process 71 on node3".


class LeaseRecord(ABC):
    """The file or object in which a store writes down who holds one lease."""

    heartbeat_seconds: float
    poll_seconds: float

    @abstractmethod
    def look(self) -> Sighting:
        """Read the record, without changing anything."""

    @abstractmethod
    def take(self, seen: Sighting) -> bool:
        """Become the holder. Return False if another process has done so since `seen`."""

    @abstractmethod
    def renew(self) -> None:
        """Show that the holder is alive."""

    @abstractmethod
    def is_ours(self) -> bool:
        """Return whether this process is still the holder."""

    @abstractmethod
    def release(self) -> None:
        """Give the lease up, so that the next process need not wait."""


class Lease:
    """A context manager that holds a lease and keeps renewing it.

    If a living process holds the lease, entering raises `Busy`. With `wait`, it waits for its turn.
    """

    def __init__(self, record: LeaseRecord, output: object, sizes: Sizes, *, wait: bool = False) -> None:
        self.record = record
        self.sizes = sizes
        self._output = output  # Messages name it.
        self._wait = wait
        self._stop = threading.Event()

    def __enter__(self) -> Self:
        while not self.record.take(self._wait_for_turn()):
            time.sleep(self.record.poll_seconds)
        self._heartbeat = threading.Thread(target=self._keep_renewing, daemon=True)
        self._heartbeat.start()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._stop.set()
        self._heartbeat.join()
        was_lost = False
        with suppress(OSError, TokprepError):
            was_lost = isinstance(error, Exception) and not self.record.is_ours()
        with suppress(OSError, TokprepError):
            self.record.release()
        if was_lost:  # A holder that was replaced finds its files gone, so the lost lease is the error's real cause.
            raise taken_over(self._output) from error

    def check(self) -> None:
        """Raise `Busy` if another process has taken over. Call this before each commit."""
        if not self.record.is_ours():
            raise taken_over(self._output)

    def wait_until_free(self) -> None:
        """Return once nobody holds the lease. If it is free already, this writes nothing."""
        if not self.record.look().is_free:
            with self:
                pass

    def busy_error(self, seen: Sighting) -> Busy:
        holder = f" ({seen.holder})" if seen.holder else ""
        return Busy(f"Another job{holder} is writing {self._output}. Wait for it, or choose another output_dir.")

    def announce_wait(self) -> None:
        log.info(
            f"An earlier job no longer renews its lease on {self._output}. "
            f"This one waits until that runs out, within {self.sizes.lease_seconds:.0f} s."
        )

    def _wait_for_turn(self) -> Sighting:
        """Wait until the lease is free or has run out, and return the last sighting of it."""
        watch = _Watch(self)
        has_announced = False
        while not watch.seen.is_free and not watch.is_silent_for(self.sizes.lease_seconds):
            if watch.holder_is_alive and not self._wait:
                raise self.busy_error(watch.seen)
            if watch.has_missed_renewals and not has_announced:
                self.announce_wait()
                has_announced = True
            time.sleep(self.record.poll_seconds)
            watch.look_again()
        return watch.seen

    def _keep_renewing(self) -> None:
        while not self._stop.wait(self.record.heartbeat_seconds):
            with suppress(OSError, TokprepError):  # `check` tells the job if the lease is lost.
                self.record.renew()


class _Watch:
    """Observes a lease over time, to tell a living holder from a dead one."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.seen = lease.record.look()
        self._started_at = time.monotonic()
        self._changed_at = self._started_at

    def look_again(self) -> None:
        before = self.seen
        self.seen = self.lease.record.look()
        if self.seen.version != before.version:
            self._changed_at = time.monotonic()

    @property
    def holder_is_alive(self) -> bool:
        """Whether the holder has renewed the lease during this watch, or has kept its lock for the grace period."""
        if self.seen.is_locked:
            return time.monotonic() - self._started_at > self.lease.sizes.grace_seconds
        return not self.seen.is_free and self._changed_at > self._started_at

    @property
    def has_missed_renewals(self) -> bool:
        return self.is_silent_for(2.5 * self.lease.record.heartbeat_seconds)

    def is_silent_for(self, seconds: float) -> bool:
        """Return whether the lease is not locked, and this watch has seen no renewal for over `seconds`."""
        return not self.seen.is_locked and time.monotonic() - self._changed_at > seconds


def running(leases: Iterable[Lease]) -> list[Lease]:
    """Return the leases that a living process holds. This writes nothing, and waits for a few heartbeats at most."""
    return [watch.lease for watch in _watch_until_decided(leases) if watch.holder_is_alive]


def check_none_runs(leases: Iterable[Lease]) -> None:
    """Raise `Busy` if a living process holds any of the leases. This writes nothing."""
    _refuse_living(_watch_until_decided(leases))


def evict(leases: Iterable[Lease]) -> None:
    """Make sure that nobody holds any of the leases, or raise `Busy`.

    A holder that has stopped renewing may only have stalled. This waits until its lease has run out, and then takes
    the lease away, so that the holder can commit nothing more.
    """
    silent = _watch_until_decided(leases)
    _refuse_living(silent)
    if silent:
        silent[0].lease.announce_wait()
    for watch in silent:
        record = watch.lease.record
        while not (watch.seen.is_free or watch.is_silent_for(watch.lease.sizes.lease_seconds)):
            time.sleep(record.poll_seconds)
            watch.look_again()
            _refuse_living([watch])
        if record.take(watch.seen):
            record.release()
        else:  # Another process was quicker. It may only be evicting too.
            watch.lease.wait_until_free()


def _watch_until_decided(leases: Iterable[Lease]) -> list[_Watch]:
    """Watch until each lease is free, has a living holder or has missed renewals. Return those that are not free."""
    watches = [_Watch(lease) for lease in leases]
    undecided = watches
    while undecided := [watch for watch in undecided if not _is_decided(watch)]:
        time.sleep(undecided[0].lease.record.poll_seconds)
        for watch in undecided:
            watch.look_again()
    return [watch for watch in watches if not watch.seen.is_free]


def _is_decided(watch: _Watch) -> bool:
    return watch.seen.is_free or watch.holder_is_alive or watch.has_missed_renewals


def _refuse_living(watches: Iterable[_Watch]) -> None:
    if living := [watch for watch in watches if watch.holder_is_alive]:
        raise living[0].lease.busy_error(living[0].seen)
