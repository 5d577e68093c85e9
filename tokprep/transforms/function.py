"""Runs a user's own function as a transform."""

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
from tokprep.errors import TokprepError, few, first_line, log, visible
from tokprep.output.describing import describe, describe_callable
from tokprep.transforms.base import Context, Transform
from tokprep.transforms.documents import Documents


@dataclass(frozen=True)
class Drop:
    """What your function returns to remove a document for a reason. The documents are counted by their reasons.

    Args:
        reason: A short name for the rule that the document breaks. Up to 64 bytes of it are kept. After 50
            different reasons, the rest are counted together.

    Examples:
        >>> def long_enough(text):
        ...     return len(text) >= 500 or Drop("short")
    """

    reason: str


Result = str | bool | Drop | tuple[bool, str | None] | None
"""What a user's function may return."""


def takes_fields(function: Callable[..., Any]) -> bool:
    """Tell whether a user's function has a parameter `fields` to which no value is bound yet."""
    if isinstance(function, partial) and "fields" in function.keywords:
        return False
    try:
        parameter = inspect.signature(function).parameters.get("fields")
    except (ValueError, TypeError):  # It is written in C.
        return False
    return parameter is not None and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)


@dataclass
class Function(Transform):
    """Filter or change documents with a function of your own.

    A job wraps a plain function in this class for you, so you need the class only to set `sources`. To bind arguments,
    use `functools.partial`. On the command line, `_target_` may also name a class whose objects can be called. The
    other keys then go to its constructor.

    An exception, or a result of another type, stops the job and names the record. If the function takes over a minute
    for one document, a warning names that record. A function cannot come after `fim`, and is never cached.

    Args:
        function: It gets a document's text. It returns another text, or True to keep this one. To remove the
            document, it returns `Drop("reason")`, `(False, "reason")`, False, None or "". If it has a parameter
            `fields`, that gets a dict of the fields of `source.keep`, and the `path` of a file that is one document.
            The same document must always give the same result.
        sources: In a mix, the names of the sources to which this applies. By default, it applies to all.

    Examples:
        >>> no_placeholders = Function(lambda text: "lorem ipsum" not in text, sources=["web"])
    """

    function: Callable[..., Result]
    _key: str = field(default="", init=False, repr=False, compare=False)

    name = "function"
    changes_texts = True
    names_rules = True
    is_slow = True
    _stall_seconds = 60.0  # How long it may be on one document before a warning names that.

    @property
    def title(self) -> str:
        """The function's name, which serves as the transform's unless the config gives it one."""
        named = self.function.func if isinstance(self.function, partial) else self.function
        return re.sub(r"\W", "", getattr(named, "__name__", type(named).__name__))

    def _describe_(self, identity: bool) -> dict[str, Any]:
        """Describe the transform as a user types it, with the function as its `_target_`."""
        described = describe_callable(self.function, identity=identity)
        return described if self.sources is None else described | {"sources": describe(self.sources)}

    def prepared(self, context: Context) -> Self:
        ready = copy(self)
        ready._key = context.name
        return ready

    def apply(self, documents: Documents) -> None:
        reasons: dict[int, str] = {}
        changed: dict[int, bytes] = {}
        texts = documents.texts
        all_fields = documents.fields() if takes_fields(self.function) else None
        reporter = _StallReporter(self._key, documents, self._stall_seconds)
        with reporter.watching():
            for index, content in enumerate(texts):
                reporter.index = index
                try:
                    text = content.decode()
                    result = self.function(text, fields=all_fields[index]) if all_fields else self.function(text)
                    if (reason := _reason_to_remove(result)) is not None:
                        reasons[index] = reason
                    elif isinstance(result, str) and result != text:
                        changed[index] = result.encode()
                except Exception as error:
                    origin = documents.codec.locate(documents.entries(index))
                    raise self._failure(error, origin, all_fields[index] if all_fields else None) from None
        documents.set_texts(np.array(list(changed), np.int64), list(changed.values()))
        documents.remove(np.array(list(reasons), np.int64), rules=list(reasons.values()))

    def explain(self, match: int, rule: str) -> tuple[str, None]:
        return rule or f"{self.title} did not keep it", None

    def _failure(self, error: Exception, origin: str, fields: dict[str, Any] | None) -> TokprepError:
        frames = inspect.getinnerframes(error.__traceback__, 0) if error.__traceback__ else []
        # The first frame is `apply`, and the second is the user's function.
        line = f" ({frames[1].filename}, line {frames[1].lineno})" if len(frames) > 1 else ""
        remedy = "Fix the transform, then run the same command to go on."
        if fields is not None and isinstance(error, KeyError):
            remedy = f"Its `fields` has only what source.keep names, here: {few(fields) or 'nothing'}. {remedy}"
        return TokprepError(
            f"The transform {self._key} failed on {origin}: {type(error).__name__}: {first_line(error)}{line}. {remedy}"
        )


def _reason_to_remove(result: object) -> str | None:
    """Return None if a function's result keeps the document, or else its reason, which may be empty."""
    match result:
        case Drop(str(reason)):
            return reason
        case (bool() | np.bool() as keeps, str() | None as reason):
            return None if keeps else reason or ""
        case str() | bool() | np.bool() | None:
            return None if result else ""
    raise TypeError(f"it gave {few([repr(result)])}, and not a text, True, False, None or Drop('reason')")


class _StallReporter:
    """Warns when a user's function has been on one document for long. It may only be slow, so it is not stopped."""

    def __init__(self, name: str, documents: Documents, stall_seconds: float) -> None:
        self.index = 0  # The index of the document that the function is on.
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
