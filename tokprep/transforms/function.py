"""A user's own transform."""

import inspect
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np

from tokprep.chat.cpu_timer import cpu_timer
from tokprep.describing import describe, describe_callable
from tokprep.errors import TokprepError, few, first_line, log, visible
from tokprep.transforms.base import Context, Transform
from tokprep.transforms.documents import Documents


@dataclass
class Function(Transform):
    """`function` gets a text. It gives another text; True to keep this one; or False, None or "" to remove it."""

    function: Callable[[str], str | bool | None]
    _key: str = field(default="", init=False, repr=False, compare=False)

    name = "function"
    _stall_seconds = 60.0  # How long it may be on one document before a warning names that.

    @property
    def title(self) -> str:
        named = self.function.func if isinstance(self.function, partial) else self.function
        return re.sub(r"\W", "", getattr(named, "__name__", type(named).__name__))

    def _describe_(self, identity: bool) -> dict[str, Any]:
        """As it is typed: the function is the `_target_`."""
        return describe_callable(self.function, identity=identity) | (
            {} if self.sources is None else {"sources": describe(self.sources)}
        )

    def prepared(self, context: Context) -> Self:
        ready = copy(self)
        ready._key = context.name
        return ready

    def apply(self, documents: Documents) -> None:
        removed, changed = [], {}
        texts = documents.texts
        reporter = _StallReporter(self._key, documents, self._stall_seconds)
        with reporter.watching():
            for index, content in enumerate(texts):
                reporter.index = index
                try:
                    text = content.decode()
                    result = self.function(text)
                    if not isinstance(result, str | bool | np.bool | None):
                        raise TypeError(f"it gave {few([repr(result)])}, and not a text, True, False or None")
                    if not result:
                        removed.append(index)
                    elif isinstance(result, str) and result != text:
                        changed[index] = result.encode()
                except Exception as error:
                    raise self._failure(error, documents.codec.locate(documents.entries(index))) from None
        documents.set_texts(np.array([*changed], np.int64), [*changed.values()])
        documents.remove(np.array(removed, np.int64))

    def explain(self, match: int) -> tuple[str, None]:
        return f"{self.title} did not keep it", None

    def _failure(self, error: Exception, origin: str) -> TokprepError:
        frames = inspect.getinnerframes(error.__traceback__, 0)[1:2] if error.__traceback__ else []
        line = "".join(f" ({frame.filename}, line {frame.lineno})" for frame in frames)
        return TokprepError(
            f"The transform {self._key} failed on {origin}: {type(error).__name__}: {first_line(error)}{line}. "
            "Mend it, then run the same command to go on."
        )


class _StallReporter:
    """Warns when a user's function has been on one document for long. It may only be slow, so it is not stopped."""

    def __init__(self, name: str, documents: Documents, stall_seconds: float) -> None:
        self.index = 0  # Of the document that the function is on.
        self._name = name
        self._documents = documents
        self._stall_seconds = stall_seconds
        self._watched_index = 0
        self._watched_since = time.monotonic()
        self._reported_index: int | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Check on the function while this block runs.

        That takes two means. A thread cannot run while a regular expression holds the interpreter's lock, and a signal
        is not handled while native code waits.
        """
        interval = self._stall_seconds / 60
        is_done = threading.Event()

        def check_until_done() -> None:
            while not is_done.wait(interval):
                self._check()

        thread = threading.Thread(target=check_until_done, daemon=True)
        thread.start()
        try:
            with cpu_timer(self._check, interval):
                yield
        finally:
            is_done.set()
            thread.join()

    def _check(self) -> None:
        index = self.index
        if index != self._watched_index:
            self._watched_since = time.monotonic()
            self._watched_index = index
        seconds = time.monotonic() - self._watched_since
        if seconds >= self._stall_seconds and index != self._reported_index:
            self._reported_index = index
            origin = self._documents.codec.locate(self._documents.entries(index))
            log.warning(
                f"The transform {self._name} has been on {visible(origin)} for {seconds:.0f} seconds. If it hangs, "
                "stop the job, fix the transform, and run the same command to go on."
            )
