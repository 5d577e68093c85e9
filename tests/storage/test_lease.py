"""Leases in a folder, on file systems whose `flock` works, is missing, or holds for one host alone."""

import errno
import fcntl
import itertools
import os
import threading
import time

import pytest

from tokprep.sizes import Sizes
from tokprep.storage.fencing import make_folder
from tokprep.storage.lease import Busy, evict, running
from tokprep.storage.local_store import LocalStore


@pytest.fixture(params=["no flock", "a flock for each host"])
def _weak_file_system(request, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks here")

    hosts = iter(range(10_000))
    monkeypatch.setattr(fcntl, "flock", unsupported if request.param == "no flock" else lambda *_: None)
    monkeypatch.setattr("socket.gethostname", lambda: f"node{next(hosts)}")


@pytest.fixture
def lease(tmp_path):
    def make(name, heartbeat_seconds=0.1, **sizes):
        return LocalStore(tmp_path, Sizes(heartbeat_seconds=heartbeat_seconds, **sizes)).lease(name)

    return make


@pytest.mark.usefixtures("_weak_file_system")
def test_a_living_holder_is_respected_and_a_released_lease_is_free(lease):
    with lease("part-0"), lease("part-1"), pytest.raises(Busy), lease("part-0"):
        pass
    with lease("part-0") as again:
        again.check()


@pytest.mark.usefixtures("_weak_file_system")
def test_a_silent_holder_is_waited_out_and_may_commit_nothing_more(lease):
    with lease("part-0", heartbeat_seconds=1000) as frozen:
        started = time.monotonic()
        with lease("part-0", lease_seconds=0.3):
            assert time.monotonic() - started >= 0.3
            with pytest.raises(Busy, match="taken over"):
                frozen.check()


@pytest.mark.usefixtures("_weak_file_system")
def test_evicting_takes_a_silent_holders_lease_but_not_a_living_ones(lease):
    with lease("part-0", heartbeat_seconds=1000) as frozen, lease("part-1") as living:
        with pytest.raises(Busy, match="is writing"):
            evict([lease("part-0", 0.3, lease_seconds=0.3), lease("part-1", 0.3)])
        frozen.check()
        evict([lease("part-0", lease_seconds=0.3)])
        living.check()
        with pytest.raises(Busy, match="taken over"):
            frozen.check()


@pytest.mark.usefixtures("_weak_file_system")
def test_running_parts_are_told_from_dead_ones_without_waiting_out_a_lease(lease, tmp_path):
    dead = tmp_path / ".tokprep/locks/part-0/1.lease"
    dead.parent.mkdir(parents=True)
    dead.write_text("elsewhere 1")
    leases = [lease(f"part-{part}", heartbeat_seconds=0.3) for part in range(3)]
    with lease("part-1"):
        assert running(leases) == [leases[1]]


def test_the_flock_of_a_dead_host_is_waited_out_like_its_lease(lease, tmp_path, caplog):
    caplog.set_level("INFO")
    folder = tmp_path / ".tokprep/locks/part-0"
    folder.mkdir(parents=True)
    (folder / "1.lease").write_text("elsewhere 1")
    with (folder / "flock").open("w") as kept_by_the_file_server:
        fcntl.flock(kept_by_the_file_server, fcntl.LOCK_EX)
        with lease("part-0", lease_seconds=0.6, grace_seconds=0.1) as successor:
            successor.check()
            assert running([lease("part-0", grace_seconds=0.1)])
    assert "no longer renews its lease" in caplog.text


def test_a_folder_that_this_host_cannot_see_yet_is_waited_for(tmp_path, monkeypatch):
    (tmp_path / "made elsewhere").mkdir()
    stat = os.stat
    looks = itertools.count()

    def with_cached_absence(path, **options):
        if str(path).endswith("elsewhere") and next(looks) < 4:
            raise FileNotFoundError(errno.ENOENT, "No such file")
        return stat(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", with_cached_absence)
        patch.setattr(os, "lstat", with_cached_absence)
        make_folder(tmp_path / "made elsewhere")
    assert next(looks) > 4
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError):
        make_folder(tmp_path / "file")


def test_workers_that_outlive_a_killed_task_for_a_moment_are_no_running_job(lease, tmp_path):
    with lease("write-0"):
        pass
    with (tmp_path / ".tokprep/locks/write-0/flock").open() as inherited:
        fcntl.flock(inherited, fcntl.LOCK_EX)
        assert running([lease("write-0", grace_seconds=0.1)])
        ending = threading.Timer(0.1, fcntl.flock, [inherited, fcntl.LOCK_UN])
        ending.start()
        assert not running([lease("write-0")])
        ending.join()


def test_tasks_that_look_at_a_lease_at_once_do_not_take_each_other_for_its_holder(lease, monkeypatch):
    with lease("part-0") as released:
        pass
    flock = fcntl.flock
    seen_by_another = []

    def with_another_looking(*arguments):
        flock(*arguments)
        monkeypatch.setattr(fcntl, "flock", flock)
        seen_by_another.append(released.record.look().is_free)

    monkeypatch.setattr(fcntl, "flock", with_another_looking)
    assert [released.record.look().is_free, *seen_by_another] == [True, True]
