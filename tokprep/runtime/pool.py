"""Forked workers that run generators one step at a time.

A task stays with the worker that began it, but between steps that worker may turn to a more pressing one. So a huge
compressed file holds up neither another source of a mix nor the formatting of a shard.
"""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from tokprep.errors import TokprepError
from tokprep.runtime.worker import work


@dataclass(eq=False)
class Group:
    """Tasks whose results one consumer takes in order. The group with the fewest results waiting goes first."""

    waiting: int = 0
    urgent: bool = False
    discard: Callable[[Any], None] = lambda result: None  # for what a cancelled task has made, or still makes


@dataclass(eq=False)
class Task:
    number: int
    call: tuple[Callable[..., Iterator[Any]], tuple[Any, ...]]
    group: Group
    worker: "_Worker | None" = None
    results: deque[Any] = field(default_factory=deque)
    ended: bool = False
    error: BaseException | None = None


@dataclass(eq=False)
class _Worker:
    process: int
    pipe: Connection
    busy_with: Task | None = None
    abandoned: list[int] = field(default_factory=list)


class Pool:
    """Every task's function gets `context` as its first argument. Workers inherit it, so it is never pickled.

    It serves one calling thread.
    """

    def __init__(self, size: int, context: object) -> None:
        self._size, self._context = size, context
        self._workers: list[_Worker] = []
        self._tasks: list[Task] = []
        self._numbers = count()
        # Not a Condition: it is written in Python, so Ctrl-C can strike inside it and leave its lock held.
        self._lock = threading.RLock()
        self._news = threading.Lock()  # `next` sleeps on it, and the receiver lets it go
        self._receiver = threading.Thread(target=self._receive, daemon=True)
        self._lost: _Worker | None = None

    def __len__(self) -> int:
        return self._size

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            os.kill(worker.process, signal.SIGKILL)
        if self._receiver.ident:
            self._receiver.join()
        for worker in self._workers:
            os.waitpid(worker.process, 0)
            worker.pipe.close()

    def submit(self, group: Group, function: Callable[..., Iterator[Any]], *arguments: Any) -> Task:
        if not self._workers:
            self._start()
        task = Task(next(self._numbers), (function, arguments), group)
        with self._lock:
            self._tasks.append(task)
            self._assign()
        return task

    def next(self, task: Task) -> Any:
        """Wait for a task's next result. None means that it has ended."""
        while not (task.results or task.ended or self._lost):
            self._news.acquire()
        with self._lock:
            if self._lost:
                raise _killed(self._lost)
            if task.results:
                task.group.waiting -= 1
                return task.results.popleft()
        if task.error:
            raise task.error
        return None

    def cancel(self, task: Task) -> None:
        with self._lock:
            if not task.ended:
                task.ended = True
                self._tasks.remove(task)
                if task.worker:
                    task.worker.abandoned.append(task.number)
            while task.results:
                task.group.waiting -= 1
                task.group.discard(task.results.popleft())

    def _start(self) -> None:
        parent = os.getpid()
        for _ in range(self._size):
            ours, theirs = Pipe()
            if not (process := os.fork()):
                for pipe in [ours, *(worker.pipe for worker in self._workers)]:
                    pipe.close()
                work(theirs, self._context, parent)
            self._workers.append(_Worker(process, ours))
            theirs.close()
        self._receiver.start()

    def _assign(self) -> None:
        for worker in self._workers:
            if not worker.busy_with and (possible := [task for task in self._tasks if task.worker in (None, worker)]):
                task = min(possible, key=lambda task: (not task.group.urgent, task.group.waiting, task.number))
                with suppress(OSError):  # it has died, which the receiver notices
                    worker.pipe.send((task.number, None if task.worker else task.call, worker.abandoned))
                task.worker, worker.busy_with, worker.abandoned = worker, task, []

    def _receive(self) -> None:
        while not self._lost:
            ready = wait([worker.pipe for worker in self._workers])
            for worker in (worker for worker in self._workers if worker.pipe in ready):
                try:
                    self._deliver(worker, *worker.pipe.recv())
                except Exception:
                    self._lost = worker
                if self._news.locked():
                    self._news.release()

    def _deliver(self, worker: _Worker, result: Any, error: BaseException | None) -> None:
        with self._lock:
            task, worker.busy_with = worker.busy_with, None
            if task and not task.ended:
                if result is None:
                    task.ended, task.error = True, error
                    self._tasks.remove(task)
                else:
                    task.results.append(result)
                    task.group.waiting += 1
            elif task and result is not None:
                task.group.discard(result)
            self._assign()


def _killed(worker: _Worker) -> TokprepError:
    return TokprepError(
        f"A worker (process {worker.process}) was killed, perhaps for want of memory. "
        "Run the same command to go on; if it happens again, lower resources.workers."
    )
