"""Ctrl-C can come at any moment, and the pool still closes."""

import sys
import threading
from itertools import count

from tokprep.runtime.pool import Group, Pool


def forever(_):
    yield from count(1)


def work_until_interrupted(moment, caught):
    """Python looks for signals as a function begins, and after a built-in one returns."""
    moments = count()

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        with Pool(1, None) as pool:
            task = pool.submit(Group(), forever)
            sys.setprofile(interrupt)
            while True:
                pool.next(task)
                pool.cancel(pool.submit(Group(), forever))
    except KeyboardInterrupt:
        caught.append(moment)


def test_an_interrupt_at_any_moment_ends_the_pool():
    for moment in range(60):
        caught = []
        thread = threading.Thread(target=work_until_interrupted, args=(moment, caught), daemon=True)
        thread.start()
        thread.join(20)
        assert caught == [moment]
