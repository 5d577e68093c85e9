"""The pool, when its work fails, or is interrupted or cancelled."""

import errno
import io
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from itertools import count
from urllib.error import HTTPError

import pytest

from tests.support import build, slow, wait_for
from tokprep import TokprepError
from tokprep.inputs import Input, Listing
from tokprep.runtime.backlog import Backlog
from tokprep.runtime.pool import Group, Pool
from tokprep.runtime.worker import Handover


def forever():
    yield from count(1)


def work_until_interrupted(moment, caught):
    """Python looks for signals as a function begins, and after a built-in one returns."""
    moments = count()

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        with Pool(1) as pool:
            task = pool.iterate(Group(), forever)
            sys.setprofile(interrupt)
            while True:
                pool.next(task)
                pool.cancel(pool.iterate(Group(), forever))
    except KeyboardInterrupt:
        caught.append(moment)


@slow
def test_an_interrupt_at_any_moment_ends_the_pool():
    for moment in range(60):
        caught = []
        thread = threading.Thread(target=work_until_interrupted, args=(moment, caught), daemon=True)
        thread.start()
        thread.join(20)
        assert caught == [moment]


def when_told(pipe, result):
    os.read(pipe, 1)
    yield result


def test_a_result_that_comes_after_its_task_was_cancelled_is_discarded():
    (listen, tell), discarded = os.pipe(), []
    with Pool(1) as pool:
        group = Group(discard=discarded.append)
        pool.cancel(pool.iterate(group, when_told, listen, "late"))
        os.write(tell, b"..")
        assert pool.next(pool.iterate(group, when_told, listen, "next")) == "next"
    assert discarded == ["late"]


def test_a_pool_without_workers_calls_at_once_and_raises_in_turn():
    with Pool(0) as pool:
        backlog = Backlog(pool)
        backlog.add("first", [pool.call(os.getpid), pool.call(os.mkdir, "made")])
        backlog.add("second", [pool.call(os.mkdir, "made")])
        assert os.path.isdir("made")
        finished = backlog.finished()
        assert next(finished) == ("first", [os.getpid(), None])
        with pytest.raises(FileExistsError):
            next(finished)


class MissingPage:
    """A user's source whose download fails."""

    def listing(self):
        return Listing(inputs=[Input(path="page", size=1)])

    def read(self, unit):
        raise HTTPError("http://example.org/page", 404, "Not Found", {}, io.BytesIO())


def test_an_http_error_from_a_users_source_is_named():
    with pytest.raises(TokprepError, match="HTTPError: HTTP Error 404: Not Found"):
        build(MissingPage())


class HoldsALock(OSError):
    def __init__(self, message):
        super().__init__(message)
        self.lock = threading.Lock()


class TakesTwoArguments(TokprepError):
    def __init__(self, name, remedy):
        super().__init__(f"{name} is wrong. {remedy}")


class WrapsItsArgument(TokprepError):
    def __init__(self, name):
        super().__init__(f"{name} is wrong.")


class HasNoMessage(Exception):
    def __str__(self):
        raise AttributeError


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (HoldsALock("no route"), OSError, "HoldsALock: no route$"),
        (TakesTwoArguments("x", "Fix it."), TokprepError, r"^x is wrong\. Fix it\.$"),
        (WrapsItsArgument("x"), TokprepError, r"^x is wrong\.$"),
        (HasNoMessage(), RuntimeError, "(?s)HasNoMessage.*in fail"),
        (SystemExit(3), RuntimeError, "SystemExit: 3"),
        (FileNotFoundError(errno.ENOENT, "No such file", "a.txt"), FileNotFoundError, "No such file: 'a.txt'"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_exception_arrives_with_its_message_and_the_worker_lives_on(error, kind, message):
    def fail():
        raise error

    with Pool(1, fail) as pool:
        with pytest.raises(kind, match=message):
            pool.next(pool.call(fail))
        assert pool.next(pool.call(abs, -1)) == 1


class CannotBeRebuilt:
    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((threading.Lock,), "cannot pickle '_thread.lock'"),
        ((CannotBeRebuilt,), "no number"),
        ((id, threading.Lock()), "cannot pickle '_thread.lock'"),
        ((id, CannotBeRebuilt()), "no number"),
    ],
)
def test_a_result_or_argument_that_cannot_travel_is_no_dead_worker(call, message):
    listen, tell = os.pipe()
    with Pool(1) as pool:
        pool.call(os.read, listen, 1)  # The next call has to wait, so the receiving thread sends it.
        waiting = pool.call(*call)
        os.write(tell, b".")
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            pool.next(waiting)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((signal.raise_signal, signal.SIGKILL), "was killed, perhaps for want of memory"),
        ((signal.raise_signal, signal.SIGUSR1), f"was killed by signal {signal.SIGUSR1:d}"),
        ((os._exit, 7), "exited with status 7"),
    ],
)
def test_a_dead_workers_cause_is_named(call, message):
    with Pool(2) as pool, pytest.raises(TokprepError, match=message):
        pool.next(pool.call(*call))


SIGNAL_DURING_FORK = """
import os, signal, sys, threading, time
from tokprep.runtime.pool import Pool

def interrupt():
    os.kill(os.getpid(), signal.{name})
    time.sleep(0.05)  # Whichever thread takes the signal, its handler is due within this hook.

signal.signal(signal.{name}, signal.default_int_handler)
threading.Thread(target=threading.Event().wait, daemon=True).start()
os.register_at_fork({hook}=interrupt)
try:
    with Pool(2) as pool:
        print(pool.next(pool.call(str, "went on")))
except KeyboardInterrupt:
    print("stopped")
assert signal.getsignal(signal.{name}) is signal.default_int_handler
"""


@pytest.mark.parametrize(
    ("name", "hook", "printed"),
    [
        ("SIGINT", "before", "stopped"),
        ("SIGTERM", "after_in_parent", "stopped"),
        ("SIGINT", "after_in_child", "went on"),  # Only the job's own process decides what a signal means.
    ],
)
def test_a_signal_is_not_lost_while_workers_are_forked(name, hook, printed):
    """It runs in a process of its own, since a fork hook cannot be removed."""
    program = SIGNAL_DURING_FORK.format(name=name, hook=hook)
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.stdout.strip(), done.stderr) == (printed, "")


def slow_square(number):
    time.sleep(0.02 * (number % 3))
    return number * number


def hand_over(items):
    for item in items:
        yield Handover(slow_square, item)


def test_the_results_of_handovers_come_in_order_even_if_no_bytes_may_wait():
    with Pool(3) as pool:
        call = pool.iterate(Group(max_waiting_bytes=0), hand_over, range(1, 20))
        assert list(iter(lambda: pool.next(call), None)) == [number * number for number in range(1, 20)]


def test_handovers_count_towards_the_bytes_that_may_wait():
    group = Group(max_waiting_bytes=40, size_of=lambda _: 10)
    with Pool(4) as pool:
        call = pool.iterate(group, hand_over, range(1, 30))
        while pool.next(call):
            time.sleep(0.01)
            assert len(call.results) <= 5
    assert group.waiting_bytes == 0


def test_an_error_in_a_handover_comes_at_its_turn():
    with Pool(2) as pool:
        call = pool.iterate(Group(), hand_over, [2, None, 3])
        assert pool.next(call) == 4
        with pytest.raises(RuntimeError, match="TypeError"):
            pool.next(call)


def test_cancelling_a_generator_discards_each_handover_or_its_result():
    discarded = []
    listen, tell = os.pipe()
    with Pool(2) as pool:
        items = [Handover(partial(os.read, listen), size) for size in range(1, 9)]
        call = pool.iterate(Group(discard=discarded.append), iter, items)
        wait_for(lambda: len(call.results) == 6)  # Each worker now waits in a handover, and four more are queued.
        pool.cancel(call)
        os.write(tell, b"...")
        wait_for(lambda: len(discarded) == 6)
    assert set(discarded) == {3, 4, 5, 6, b".", b".."}
