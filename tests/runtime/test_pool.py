"""The pool, when its work is interrupted or cancelled."""

import os
import sys
import threading
from itertools import count

from tests.support import slow
from tokprep.runtime.pool import Group, Pool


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
