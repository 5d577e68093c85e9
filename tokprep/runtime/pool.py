"""Forked workers that call functions, and run generators one result at a time.

A generator stays with the worker that began it, but between results that worker may turn to a more pressing call. So a
huge compressed file holds up neither another source of a mix nor the writing of a shard.
"""

import math
import os
import pickle
import selectors
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from multiprocessing.connection import Connection, Pipe
from typing import Any, Generic, TypeVar

from tokprep.errors import TokprepError
from tokprep.runtime.worker import STOP_SIGNALS, PackedError, settings_for_workers, work

Function = Callable[..., Any]


@dataclass(eq=False)
class Group:
    """Generators whose results one consumer takes in order. The group with the fewest bytes waiting goes first."""

    most_bytes: float = math.inf  # beyond this, only the call that the consumer waits for goes on
    size_of: Callable[[Any], int] = lambda result: 0
    discard: Callable[[Any], None] = lambda result: None  # for what a cancelled call has made, or still makes
    waiting_bytes: int = 0


@dataclass(eq=False)
class Call:
    number: int
    work: tuple[Function | int, tuple[Any, ...]] | None  # until a worker has it
    group: Group | None
    worker: "_Worker | None" = None
    results: deque[Any] = field(default_factory=deque)
    awaited: bool = False
    early_bytes: int = 0  # of its input, if it was begun early
    ended: bool = False
    error: BaseException | None = None

    @property
    def only_begins(self) -> bool:
        return bool(self.early_bytes and self.work)

    @property
    def may_run(self) -> bool:
        has_room = not self.group or self.group.waiting_bytes < self.group.most_bytes
        return has_room or self.only_begins or (self.awaited and not self.results)

    @property
    def rank(self) -> tuple[bool, int, bool, int]:
        return not self.only_begins, self.group.waiting_bytes if self.group else -1, not self.awaited, self.number


@dataclass(eq=False)
class _Worker:
    process: int
    pipe: Connection
    busy_with: Call | None = None
    abandoned: list[int] = field(default_factory=list)
    exit_code: int | None = None  # Negative for a signal. None until the process has been waited for.

    def kill(self) -> None:
        if self.exit_code is None:
            os.kill(self.process, signal.SIGKILL)

    def join(self) -> int:
        """Wait for the process to end, and return its exit code."""
        if self.exit_code is None:
            self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self.process, 0)[1])
        return self.exit_code


class Pool:
    """Workers inherit the functions in `inherited`, so those need not be picklable. It serves one calling thread."""

    def __init__(self, size: int, *inherited: Function) -> None:
        self._size, self._inherited = size, inherited
        self._workers: list[_Worker] = []
        self._idle: list[_Worker] = []
        self._paused: list[Call] = []  # calls that have not ended, and that no worker is busy with
        self._numbers = count()
        # Not a Condition: it is written in Python, so Ctrl-C can strike inside it and leave its lock held.
        self._lock = threading.RLock()
        self._news = threading.Lock()  # `next` sleeps on it, and the receiver lets it go
        self._receiver = threading.Thread(target=self._receive, daemon=True)
        self._has_returned = False
        self._lost: _Worker | BaseException | None = None

    def __len__(self) -> int:
        return self._size

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.kill()
        with suppress(RuntimeError):  # from Python 3.14, Ctrl-C can strike between taking a lock and its `with` block
            self._lock.release()
        if self._receiver.ident:
            self._receiver.join()
        for worker in self._workers:
            worker.join()
            worker.pipe.close()

    def call(self, function: Function, *arguments: Any) -> Call:
        """Have a worker call a plain function. That goes before any generator.

        A pool of size 0 calls it at once, in this process. Its error is still raised only by `next`.
        """
        if self._size == 0:
            call = Call(next(self._numbers), None, None, ended=True)
            try:
                call.results.append(function(*arguments))
            except Exception as error:
                call.error = error
            return call
        return self.iterate(None, function, *arguments)

    def iterate(self, group: Group | None, function: Function, *arguments: Any, early_bytes: int = 0) -> Call:
        """Have a worker run a generator, which must not yield None. A result whose `is_last` is true ends it.

        With `early_bytes`, the call goes at once to the worker with the fewest of those. There, the function that
        returns the generator comes before all else, so that it can start downloading them.
        """
        if not self._workers:
            with _signals_deferred():
                self._start()
        sent = self._inherited.index(function) if function in self._inherited else function
        call = Call(next(self._numbers), (sent, arguments), group, early_bytes=early_bytes)
        with self._lock:
            if early_bytes:
                call.worker = self._least_loaded()
            self._paused.append(call)
            self._assign()
        return call

    def next(self, call: Call) -> Any:
        """Wait for a function's result, or for a generator's next one. None means that there are no more."""
        self._await(call)
        while not (call.results or call.ended or self._lost):
            self._news.acquire()
        with self._lock:
            if isinstance(self._lost, _Worker):
                raise _death_of(self._lost)
            if self._lost:
                raise self._lost
            if call.results:
                result = self._take(call)
                self._assign()
                return result
        if call.error:
            raise call.error
        return None

    def wait(self, call: Call) -> bool:
        """Wait until `next` need not, and say so; or only until some plain call has ended, which may need seeing to."""
        self._await(call)
        while not (call.results or call.ended or self._lost):
            if self._has_returned:
                self._has_returned = False
                return False
            self._news.acquire()
        return True

    def cancel(self, call: Call) -> None:
        with self._lock:
            if not call.ended:
                call.ended = True
                with suppress(ValueError):
                    self._paused.remove(call)
                if call.worker:
                    call.worker.abandoned.append(call.number)
            while call.results and call.group:
                call.group.discard(self._take(call))

    def _await(self, call: Call) -> None:
        if not call.awaited:
            with self._lock:
                call.awaited = True
                self._assign()

    def _take(self, call: Call) -> Any:
        result = call.results.popleft()
        if call.group:
            call.group.waiting_bytes -= call.group.size_of(result)
        return result

    def _least_loaded(self) -> _Worker:
        loads = dict.fromkeys(self._workers, 0)
        for call in [*self._paused, *(worker.busy_with for worker in self._workers)]:
            if call and call.worker and call.group:
                loads[call.worker] += call.early_bytes or sys.maxsize  # it may go on for long
        return min(loads, key=loads.__getitem__)

    def _start(self) -> None:
        parent, settings = os.getpid(), settings_for_workers()
        for number in range(self._size):
            ours, theirs = Pipe()
            if not (process := os.fork()):
                for pipe in [ours, *(worker.pipe for worker in self._workers)]:
                    pipe.close()
                os.environ.update(settings)
                work(theirs, self._inherited, parent, number)
            self._workers.append(_Worker(process, ours))
            theirs.close()
        self._idle = self._workers[::-1]
        self._receiver.start()

    def _assign(self) -> None:
        if not self._idle:
            return
        possible = [call for call in self._paused if not (call.worker and call.worker.busy_with) and call.may_run]
        for call in sorted(possible, key=lambda call: call.rank):
            if self._idle and not (worker := call.worker or self._idle[-1]).busy_with:
                self._idle.remove(worker)
                self._paused.remove(call)
                message = call.number, call.work, call.only_begins, worker.abandoned
                call.worker, call.work, worker.busy_with, worker.abandoned = worker, None, call, []
                with suppress(OSError):  # it has died, which the receiver notices
                    worker.pipe.send(message)

    def _receive(self) -> None:
        with selectors.DefaultSelector() as selector:
            for worker in self._workers:
                selector.register(worker.pipe, selectors.EVENT_READ, worker)
            while not self._lost:
                for ready, _ in selector.select():
                    self._lost = self._lost or self._receive_from(ready.data)
                    if self._news.locked():
                        self._news.release()

    def _receive_from(self, worker: _Worker) -> _Worker | BaseException | None:
        """Take in one reply. Return the worker if it has died, or the error if its reply could not be handled."""
        try:
            reply = worker.pipe.recv_bytes()
        except (EOFError, OSError):
            return worker
        except MemoryError as error:
            return error
        try:
            self._deliver(worker, *pickle.loads(reply))
        except BaseException as error:
            return error
        return None

    def _deliver(self, worker: _Worker, result: Any, ended: bool, error: PackedError | None) -> None:
        with self._lock:
            call, worker.busy_with = worker.busy_with, None
            self._idle.append(worker)
            if call and not call.ended:
                if result is not None:
                    call.results.append(result)
                    if call.group:
                        call.group.waiting_bytes += call.group.size_of(result)
                call.error = error.unpack() if error else None
                call.ended = ended
                self._has_returned |= not call.group
                if not ended:
                    self._paused.append(call)
            elif call and call.group and result is not None:
                call.group.discard(result)
            self._assign()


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


def _death_of(worker: _Worker) -> TokprepError:
    """Explain why a worker's pipe has closed."""
    worker.kill()  # A process that is already ending keeps its own exit code.
    exit_code = worker.join()
    name = f"A worker (process {worker.process})"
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


Item = TypeVar("Item")


class Backlog(Generic[Item]):
    """Each item waits for its calls, and for the items before it."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._waiting: deque[tuple[Item, Sequence[Call]]] = deque()
        self._calls = 0

    def add(self, item: Item, calls: Sequence[Call] = ()) -> None:
        self._waiting.append((item, calls))
        self._calls += len(calls)

    def finished(self, *, wait: bool = False) -> Iterator[tuple[Item, list[Any]]]:
        """The items that are ready, with their calls' results. A backlog that is too long waits unasked."""
        while self._waiting:
            item, calls = self._waiting[0]
            if not (wait or self._calls > 2 * len(self._pool) or all(call.ended for call in calls)):
                return
            results = [self._pool.next(call) for call in calls]  # an error stays first in line, and holds up the rest
            self._waiting.popleft()
            self._calls -= len(calls)
            yield item, results
