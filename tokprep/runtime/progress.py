"""Show a job's progress: as a bar on a terminal, and otherwise as a log line every few seconds."""

import logging
import math
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from tokprep.errors import duration, log, short

LINE_EVERY_SECONDS = 10.0
_BAR_AFTER_SECONDS = 0.3  # A job that is quicker than this shows no bar.
_BAR_EVERY_SECONDS = 0.1
_REPORT_EVERY_SECONDS = 1.0

_report: ContextVar[Callable[[int, float], None] | None] = ContextVar("report", default=None)


@contextmanager
def reporting_to(report: Callable[[int, float], None]) -> Iterator[None]:
    """Within this context, each `Progress` also passes its tokens and its fraction to `report`, once a second."""
    token = _report.set(report)
    try:
        yield
    finally:
        _report.reset(token)


class _Measurement(NamedTuple):
    time: float
    tokens: int
    fraction: float


class Progress:
    """A display of the tokens so far, their rate and the time left. Use it in a `with` block.

    Args:
        label: What each log line begins with.
        shares_terminal: Whether other jobs print to the same terminal, where their bars would overwrite each other.
    """

    def __init__(self, label: str, *, shares_terminal: bool) -> None:
        self._label = label
        self._draws_bar = sys.stderr.isatty() and not shares_terminal
        self._bar: Any = None
        self._first: _Measurement | None = None  # Rates count from here, since a resumed job does not start at 0.
        self._due_at = time.monotonic() + (_BAR_AFTER_SECONDS if self._draws_bar else LINE_EVERY_SECONDS)
        self._report = _report.get()
        self._report_due_at = time.monotonic() if self._report else math.inf

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    @property
    def is_due(self) -> bool:
        """Whether `update` would use its arguments now. If not, the caller need not compute them."""
        return self._first is None or time.monotonic() >= min(self._due_at, self._report_due_at)

    def update(self, tokens: int, fraction: float) -> None:
        """Report the tokens so far, and the fraction of the work that is done."""
        now = time.monotonic()
        if self._report and (now >= self._report_due_at or fraction >= 1):
            self._report_due_at = now + _REPORT_EVERY_SECONDS
            self._report(tokens, fraction)
        if self._first is None:
            self._first = _Measurement(now, tokens, fraction)
        elapsed = now - self._first.time
        if now < self._due_at or elapsed == 0 or not log.isEnabledFor(logging.INFO):
            return
        self._due_at = now + (_BAR_EVERY_SECONDS if self._draws_bar else LINE_EVERY_SECONDS)
        fraction = min(fraction, 0.99)  # It is an estimate, and 100% would look like a hang.
        gained = fraction - self._first.fraction
        time_left = duration(elapsed * (1 - fraction) / gained) if gained > 0 else "?"
        rate = (tokens - self._first.tokens) / elapsed
        text = f"{short(tokens)} tokens, {short(rate)} tokens/s, ETA {time_left}"
        if self._draws_bar:
            self._draw_bar(fraction, text)
        else:
            log.info(f"{self._label}: {fraction:.0%}, {text}")

    def _draw_bar(self, fraction: float, text: str) -> None:
        if self._bar is None:
            from tqdm import tqdm

            columns, rows = shutil.get_terminal_size()  # tqdm draws nothing on a terminal that reports no size.
            layout = "{percentage:3.0f}% |{bar:25}| {desc}"
            self._bar = tqdm(total=1, bar_format=layout, leave=False, ncols=columns, nrows=rows)
        self._bar.n = fraction
        self._bar.set_description_str(text)
