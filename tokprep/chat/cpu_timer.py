"""A timer that interrupts busy code, for watching what users supply: chat templates and transforms."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def cpu_timer(callback: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `callback` each time that the process has used `seconds` more of CPU time. It may raise.

    The timer stands still while the process waits or is suspended, and it also interrupts a regular expression. Python
    gives signals only to the main thread, so in any other this does nothing. A worker always runs in its main thread.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    old_handler = signal.signal(signal.SIGVTALRM, lambda *_: callback())
    old_timer = signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *old_timer)
        signal.signal(signal.SIGVTALRM, old_handler)
