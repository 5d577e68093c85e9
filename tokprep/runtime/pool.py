"""A pool of forked workers that call functions, and run generators one result at a time.

A generator stays with the worker that started it, but between two results that worker may run a more urgent call. So
one huge compressed file delays neither another source of a mix nor the writing of a shard.

>>> with Pool(2) as pool:
...     total = pool.call(sum, [1, 2, 3])
...     letters = pool.iterate(Group(), iter, "ab")
...     pool.next(total), pool.next(letters), pool.next(letters), pool.next(letters)
(6, 'a', 'b', None)

A generator can share its work: for each `Handover` that it yields, any worker calls a function. The results reach the
consumer in the generator's order.

>>> with Pool(2) as pool:
...     lengths = pool.iterate(Group(), iter, [Handover(len, "abc"), 7, Handover(len, "de")])
...     pool.next(lengths), pool.next(lengths), pool.next(lengths)
(3, 7, 2)

One thread uses a pool. A second thread, the receiver, takes in the workers' replies and gives them their next calls.
"""

import math
import mmap
import os
import pickle
import selectors
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from multiprocessing.connection import Connection, Pipe
from typing import Any

from tokprep.errors import TokprepError
from tokprep.runtime.worker import (
    STOP_SIGNALS,
    Function,
    Handover,
    Invocation,
    Reply,
    Request,
    network_environment,
    portable,
    release_free_memory,
    serve,
)

_SPARE_HANDOVERS = 3
_ROOM_WHEN_AWAITED = 1.125  # A call whose turn has come may fill its group to this multiple of the limit.


@dataclass(eq=False)
class Group:
    """Generators whose results go to one consumer, and share a limit on how many bytes may wait for it.

    Attributes:
        max_waiting_bytes: Once this much is waiting, only the call whose turn has come may go a little further.
        size_of: Returns the size in bytes of a result, or of a handover's item.
        discard: Frees a result of a cancelled call, or the item of a handover that no worker has started.
        waiting_bytes: The size of the results that were not taken yet, and of the items of unfinished handovers.
    """

    max_waiting_bytes: float = math.inf
    size_of: Callable[[Any], int] = lambda result: 0
    discard: Callable[[Any], None] = lambda result: None
    waiting_bytes: int = 0


@dataclass(eq=False)
class Call:
    """A function or generator that was given to a pool. `Pool.next` gets its results."""

    number: int
    invocation: Invocation | None  # None once it has been sent to a worker.
    group: Group | None  # None for a plain function.
    early_bytes: int = 0  # See `Pool.iterate`.
    worker: "_Worker | None" = None
    results: deque[Any] = field(default_factory=deque)  # For a handover, this has the `Call` that makes the result.
    is_awaited: bool = False  # Whether its turn has come. This stays true once the consumer has asked for a result.
    ended: bool = False
    error: BaseException | None = None
    parent: "Call | None" = None  # For a handover, the generator that has yielded it.
    item_bytes: int = 0  # For a handover, what its item adds to the group's `waiting_bytes` until it ends.
    unsent_handovers: int = 0

    @property
    def is_ready(self) -> bool:
        """Whether its next result, or its end, has arrived."""
        has_ended = self.ended  # This is read first, as the receiver stores the last result before it sets this.
        if not self.results:
            return has_ended
        first = self.results[0]
        return not isinstance(first, Call) or first.ended

    @property
    def needs_early_start(self) -> bool:
        """Whether its next step is only to create the generator, so that its downloads start."""
        return self.early_bytes > 0 and self.invocation is not None

    def may_run(self, worker_count: int) -> bool:
        """Tell whether its next result is wanted now.

        A generator stays a few more handovers ahead than there are workers. Its own worker can then run one of them,
        and be back before the others have run out.
        """
        if self.parent or not self.group or self.needs_early_start:
            return True
        if self.unsent_handovers >= worker_count + _SPARE_HANDOVERS:
            return False
        if not self.is_awaited:
            return self.group.waiting_bytes < self.group.max_waiting_bytes
        # Later calls may have filled the group. This one needs some room of its own to keep all workers busy.
        return not self.results or self.group.waiting_bytes < self.group.max_waiting_bytes * _ROOM_WHEN_AWAITED

    def end(self) -> None:
        self.ended = True
        if self.group:
            self.group.waiting_bytes -= self.item_bytes

    @property
    def priority(self) -> tuple[bool, int, bool, int, int]:
        """A sort key that puts the most urgent call first.

        Early starts come first, then plain functions, then the group with the fewest bytes waiting. Among equals, a
        call that is awaited comes first, and then the oldest. A handover comes right after its generator.
        """
        waiting_bytes = self.group.waiting_bytes if self.group else -1
        origin = self.parent or self
        return not self.needs_early_start, waiting_bytes, not origin.is_awaited, origin.number, self.number


@dataclass(eq=False)
class _Worker:
    """The pool's view of one worker process."""

    pid: int
    pipe: Connection
    running: Call | None = None
    cancelled: list[int] = field(default_factory=list)  # The numbers of cancelled calls, to send with the next request.
    exit_code: int | None = None  # Negative for a signal. None until the process has been waited for.

    def kill(self) -> None:
        if self.exit_code is None:
            os.kill(self.pid, signal.SIGKILL)

    def join(self) -> int:
        """Wait for the process to end, and return its exit code."""
        if self.exit_code is None:
            _, status = os.waitpid(self.pid, 0)
            self.exit_code = os.waitstatus_to_exitcode(status)
        return self.exit_code


class Pool:
    """Worker processes, which are forked at the first call and killed when the `with` block ends.

    Args:
        size: The number of workers. With 0, `call` runs functions in this process, and `iterate` cannot be used.
        inherited: Functions that the workers get through the fork, so that they need not be picklable.
    """

    def __init__(self, size: int, *inherited: Function) -> None:
        self._size = size
        self._inherited = inherited
        self._workers: list[_Worker] = []
        self._idle: list[_Worker] = []
        self._idle_flag = mmap.mmap(-1, 1)  # Through this byte, the workers see whether any of them is idle.
        self._paused: list[Call] = []  # The calls that have not ended, and that no worker is running.
        self._call_numbers = count()
        # These two locks replace a `threading.Condition`. That class is written in Python, so Ctrl-C inside it can
        # leave its lock held.
        self._lock = threading.RLock()
        self._wake_up = threading.Lock()  # The caller sleeps by acquiring it, and the receiver releases it.
        self._receiver = threading.Thread(target=self._receive, daemon=True)
        self._a_function_ended = False
        # Either of these ends the receiver, and makes every later `next` raise.
        self._dead_worker: _Worker | None = None
        self._receiver_error: BaseException | None = None

    def __len__(self) -> int:
        return self._size

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.kill()
        # From Python 3.14 on, Ctrl-C can come between taking a lock and entering its `with` block. This thread may
        # therefore still hold the lock, which the receiver needs before it can end.
        with suppress(RuntimeError):
            self._lock.release()
        if self._receiver.ident:
            self._receiver.join()
        for worker in self._workers:
            worker.join()
            worker.pipe.close()
        self._idle_flag.close()

    @property
    def has_forked(self) -> bool:
        """Whether the workers exist. Until they do, they will inherit whatever this process loads."""
        return bool(self._workers)

    def call(self, function: Function, *arguments: Any) -> Call:
        """Have a worker call a plain function, ahead of the generators. An error is raised only by `next`."""
        if self._size > 0:
            return self.iterate(None, function, *arguments)
        call = Call(next(self._call_numbers), invocation=None, group=None, ended=True)
        try:
            call.results.append(function(*arguments))
        except Exception as error:
            call.error = error
        return call

    def iterate(self, group: Group | None, function: Function, *arguments: Any, early_bytes: int = 0) -> Call:
        """Have a worker run the generator that `function` returns.

        The generator must not yield None. A result whose attribute `is_last` is true ends it, which saves a request.

        `early_bytes` is the size of the remote input that the generator will read. If it is given, the call is
        assigned at once to the worker with the least such input. That worker calls `function` before anything else,
        so that the downloads can start.
        """
        if not self._workers:
            with _signals_deferred():
                self._start_workers()
        invocation = Invocation(portable(function, self._inherited), arguments)
        call = Call(next(self._call_numbers), invocation, group, early_bytes)
        with self._lock:
            if early_bytes:
                call.worker = self._least_loaded_worker()
            self._paused.append(call)
            self._dispatch()
        return call

    def next(self, call: Call) -> Any:
        """Wait for a function's result, or for a generator's next one. Return None if there are no more."""
        self._mark_awaited(call)
        while not self._is_ready(call):
            self._wake_up.acquire()
        with self._lock:
            if self._dead_worker:
                raise _explain_death(self._dead_worker)
            if self._receiver_error:
                raise self._receiver_error
            maker = call  # A handover's result or error is in a `Call` of its own, which stands in for it here.
            if call.results and isinstance(call.results[0], Call):
                maker = call.results.popleft()
            if maker.results:
                result = self._take_result(maker)
                self._dispatch()
                return result
        if maker.error:
            call.error = maker.error
            raise maker.error
        return None

    def wait(self, call: Call) -> bool:
        """Wait until `next(call)` would not block, and return True.

        Return False earlier if any plain function ends meanwhile, so that the caller can handle its result.
        """
        self._mark_awaited(call)
        while not self._is_ready(call):
            if self._a_function_ended:
                self._a_function_ended = False
                return False
            self._wake_up.acquire()
        return True

    def cancel(self, call: Call) -> None:
        """End a call, and discard its results, including one that a worker is still making."""
        with self._lock:
            if not call.ended:
                call.end()
                with suppress(ValueError):  # A running call is not in the list.
                    self._paused.remove(call)
                if call.worker:
                    call.worker.cancelled.append(call.number)
                if call.parent and call.group and call.invocation:
                    call.group.discard(*call.invocation.arguments)
            while call.results and call.group:
                if isinstance(call.results[0], Call):
                    self.cancel(call.results.popleft())
                else:
                    call.group.discard(self._take_result(call))

    @property
    def _is_broken(self) -> bool:
        return self._dead_worker is not None or self._receiver_error is not None

    def _is_ready(self, call: Call) -> bool:
        return call.is_ready or self._is_broken

    def _mark_awaited(self, call: Call) -> None:
        if not call.is_awaited:
            with self._lock:
                call.is_awaited = True
                self._dispatch()

    def _take_result(self, call: Call) -> Any:
        result = call.results.popleft()
        if call.group:
            call.group.waiting_bytes -= call.group.size_of(result)
        return result

    def _least_loaded_worker(self) -> _Worker:
        """Return the worker whose unfinished generators have the least input."""
        loads = dict.fromkeys(self._workers, 0)
        running = [worker.running for worker in self._workers if worker.running]
        for call in self._paused + running:
            if call.worker and call.group:
                loads[call.worker] += call.early_bytes or sys.maxsize  # An input of unknown size counts as huge.
        return min(self._workers, key=lambda worker: loads[worker])

    def _start_workers(self) -> None:
        parent_pid = os.getpid()
        environment = network_environment()
        release_free_memory()
        for index in range(self._size):
            our_end, workers_end = Pipe()
            pid = os.fork()
            if pid == 0:
                our_end.close()
                for earlier_worker in self._workers:
                    earlier_worker.pipe.close()
                os.environ.update(environment)
                serve(workers_end, self._inherited, parent_pid, index, self._idle_flag)
            self._workers.append(_Worker(pid, our_end))
            workers_end.close()
        self._idle = self._workers[::-1]  # Workers are taken from the end of this list.
        self._receiver.start()

    def _dispatch(self) -> None:
        """Give the most urgent paused calls to idle workers. The caller holds the lock."""
        if not self._idle:
            return
        can_start = (call for call in self._paused if not (call.worker and call.worker.running))
        runnable = [call for call in can_start if call.may_run(self._size)]
        for call in sorted(runnable, key=lambda call: call.priority):
            if not self._idle:
                return
            worker = call.worker or self._idle[-1]
            if not worker.running:
                self._send(call, worker)
        self._idle_flag[0] = bool(self._idle)

    def _send(self, call: Call, worker: _Worker) -> None:
        """Ask an idle worker for the next result of a paused call."""
        request = Request(call.number, call.invocation, call.needs_early_start, worker.cancelled)
        self._idle.remove(worker)
        self._idle_flag[0] = bool(self._idle)
        self._paused.remove(call)
        if call.parent:
            call.parent.unsent_handovers -= 1
        call.worker = worker
        call.invocation = None
        worker.running = call
        worker.cancelled = []
        with suppress(OSError):  # The worker has died, which the receiver will notice.
            worker.pipe.send(request)

    def _receive(self) -> None:
        """Take in replies until a worker dies. Closing the pool kills the workers, so it ends this loop too."""
        with selectors.DefaultSelector() as selector:
            for worker in self._workers:
                selector.register(worker.pipe, selectors.EVENT_READ, worker)
            while not self._is_broken:
                for key, _ in selector.select():
                    try:
                        self._receive_from(key.data)
                    except BaseException as error:  # For example, the reply cannot be unpickled.
                        self._receiver_error = error
                    if self._wake_up.locked():
                        self._wake_up.release()

    def _receive_from(self, worker: _Worker) -> None:
        try:
            message = worker.pipe.recv_bytes()
        except (EOFError, OSError):
            self._dead_worker = self._dead_worker or worker
            return
        reply: Reply = pickle.loads(message)
        with self._lock:
            call = worker.running
            assert call
            worker.running = None
            self._idle.append(worker)
            if not call.ended:
                self._store_reply(call, reply)
            elif call.group and reply.result is not None:  # The call was cancelled while it ran.
                call.group.discard(reply.result.item if isinstance(reply.result, Handover) else reply.result)
            self._dispatch()

    def _store_reply(self, call: Call, reply: Reply) -> None:
        if isinstance(reply.result, Handover):
            self._queue_handover(call, reply.result)
        elif reply.result is not None:
            call.results.append(reply.result)
            if call.group:
                call.group.waiting_bytes += call.group.size_of(reply.result)
        if reply.error:
            call.error = reply.error.unpack()
        if reply.ended:
            call.end()
        else:
            self._paused.append(call)
        if not call.group:
            self._a_function_ended = True

    def _queue_handover(self, generator: Call, handover: Handover) -> None:
        invocation = Invocation(handover.function, (handover.item,))
        call = Call(next(self._call_numbers), invocation, generator.group, parent=generator)
        if call.group:
            call.item_bytes = call.group.size_of(handover.item)
            call.group.waiting_bytes += call.item_bytes
        generator.unsent_handovers += 1
        generator.results.append(call)
        self._paused.append(call)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Hold back Ctrl-C and the other signals that stop a job, and handle them when the block ends.

    Python ignores an exception from the hooks that run around a fork, so a KeyboardInterrupt in one would be lost.
    A signal mask would not do: another thread would take the signal, and Python would still run its handler here.
    """
    if threading.current_thread() is not threading.main_thread():  # Handlers run only in the main thread.
        yield
        return
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    received: list[int] = []
    try:
        with ExitStack() as restore:
            for number, handler in handlers.items():
                if callable(handler):
                    restore.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, _: received.append(number))
            yield
    finally:
        for number in received:
            handlers[number](number, None)


def _explain_death(worker: _Worker) -> TokprepError:
    """Return the error for a worker whose pipe has closed."""
    worker.kill()  # A process that is already ending keeps its own exit code.
    exit_code = worker.join()
    name = f"A worker (process {worker.pid})"
    if exit_code == -signal.SIGKILL:
        return TokprepError(
            f"{name} was killed, perhaps for want of memory. "
            "Run the same command to go on; if it happens again, lower resources.workers."
        )
    if exit_code < 0:
        cause = f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    else:
        cause = f"exited with status {exit_code}"
    return TokprepError(
        f"{name} {cause}. Run the same command to go on; "
        "if it happens again, set PYTHONFAULTHANDLER=1 to see where it crashes."
    )
