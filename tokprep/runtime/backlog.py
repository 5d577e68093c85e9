"""Keeps a stage's items in order while the pool's workers finish them in any order."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from tokprep.runtime.pool import Call, Pool

Item = TypeVar("Item")


class Backlog(Generic[Item]):
    """A queue of items that wait for plain calls in a pool, and leave in the order in which they were added."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._queue: deque[tuple[Item, Sequence[Call]]] = deque()
        self._call_count = 0

    def add(self, item: Item, calls: Sequence[Call] = ()) -> None:
        """Append an item, which is finished when all of `calls` have ended."""
        self._queue.append((item, calls))
        self._call_count += len(calls)

    def finished(self, *, wait: bool = False) -> Iterator[tuple[Item, list[Any]]]:
        """Remove and yield the finished items at the front, each with the results of its calls.

        With `wait`, wait for all items. Without it, wait only while there are over two calls for each worker.
        """
        while self._queue:
            item, calls = self._queue[0]
            is_too_long = self._call_count > 2 * len(self._pool)
            if not (wait or is_too_long or all(call.ended for call in calls)):
                return
            # If this raises, the item stays at the front, so no later item is ever yielded before it.
            results = [self._pool.next(call) for call in calls]
            self._queue.popleft()
            self._call_count -= len(calls)
            yield item, results
