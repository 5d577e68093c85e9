import errno
import fcntl
import threading
import time

import pytest

from tokprep.output import lock
from tokprep.output.lock import Busy, Lock


@pytest.fixture(params=["no flock", "a flock for each host"])
def _weak_file_system(request, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks here")

    hosts = iter(range(100))
    monkeypatch.setattr(fcntl, "flock", unsupported if request.param == "no flock" else lambda *_: None)
    monkeypatch.setattr("socket.gethostname", lambda: f"node{next(hosts)}")
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.02)


@pytest.mark.usefixtures("_weak_file_system")
def test_a_living_holder_is_respected_and_a_released_lease_is_free(tmp_path):
    with Lock(tmp_path, "part-0"), Lock(tmp_path, "part-1"), pytest.raises(Busy), Lock(tmp_path, "part-0"):
        pass
    with Lock(tmp_path, "part-0") as again:
        again.check()


@pytest.mark.usefixtures("_weak_file_system")
def test_a_silent_holder_is_waited_out_and_may_commit_nothing_more(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 1000)
    with Lock(tmp_path, "part-0") as frozen:
        started = time.monotonic()
        with Lock(tmp_path, "part-0"):
            assert time.monotonic() - started >= 0.3
            with pytest.raises(Busy, match="taken over"):
                frozen.check()


@pytest.mark.usefixtures("_weak_file_system")
def test_running_parts_are_told_from_dead_ones_without_waiting_out_a_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.2)
    dead = tmp_path / ".tokprep/locks/part-0/1.lease"
    dead.parent.mkdir(parents=True)
    dead.write_text("elsewhere 1")
    with Lock(tmp_path, "part-1"):
        assert lock.running(tmp_path, ["part-0", "part-1", "part-2"]) == {"part-1"}


def test_workers_that_outlive_a_killed_task_for_a_moment_are_no_running_job(tmp_path, monkeypatch):
    with Lock(tmp_path, "write-0"):
        pass
    with (tmp_path / ".tokprep/locks/write-0/flock").open() as inherited:
        fcntl.flock(inherited, fcntl.LOCK_EX)
        with monkeypatch.context() as patch:
            patch.setattr(lock, "_GRACE_SECONDS", 0.1)
            assert lock.running(tmp_path, ["write-0"]) == {"write-0"}
        ending = threading.Timer(0.1, fcntl.flock, [inherited, fcntl.LOCK_UN])
        ending.start()
        assert lock.running(tmp_path, ["write-0"]) == set()
        ending.join()


def test_tasks_that_look_at_a_lock_at_once_do_not_take_each_other_for_its_holder(tmp_path, monkeypatch):
    with Lock(tmp_path, "part-0") as released:
        pass
    flock, seen = fcntl.flock, []

    def with_another_looking(*arguments):
        flock(*arguments)
        monkeypatch.undo()
        seen.append(released.is_flocked())

    monkeypatch.setattr(fcntl, "flock", with_another_looking)
    assert [released.is_flocked(), *seen] == [False, False]
