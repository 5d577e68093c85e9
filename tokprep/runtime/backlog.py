"""Keeping things in order while workers are busy with them."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from tokprep.runtime.pool import Call, Pool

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
