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
_BAR_EVERY_SECONDS = 0.1
_REPORT_EVERY_SECONDS = 1.0

_WARM_UP_SECONDS = 0.5  # The workers' first results come in a burst, which says nothing about their pace.
_SECONDS_FOR_A_RATE = 2.0
# The time left is estimated once this fraction of the work was seen being done, or else after this time.
_FRACTION_FOR_AN_ETA = 0.05
_SECONDS_FOR_AN_ETA = 60.0

_report: ContextVar[Callable[[int, float], None] | None] = ContextVar("report", default=None)


@contextmanager
def reporting_to(report: Callable[[int, float], None]) -> Iterator[None]:
    """Within this context, each `Progress` also passes its tokens and its fraction to `report`, once a second."""
    token = _report.set(report)
    try:
        yield
    finally:
        _report.reset(token)


class Phase(NamedTuple):
    """What a job is doing, with the count that shows how far it is."""

    name: str
    tokens: int = 0  # A count of 0 is not shown.
    unit: str = "tokens"  # The words after the count, such as "of 1M tokens".


class Pace:
    """Measures how fast a number grows.

    The clock starts when the number first changes, so the time to start workers or to load a model does not count.
    """

    def __init__(self) -> None:
        self._value: float | None = None
        self._warm_at = math.inf
        self._start_time = 0.0
        self._start_value = 0.0
        self._seconds = 0.0
        self._gain = 0.0

    def observe(self, value: float, now: float) -> None:
        """Record the number's value at a time in seconds."""
        if self._value not in (None, value):
            self._warm_at = min(self._warm_at, now + _WARM_UP_SECONDS)
        self._value = value
        if now < self._warm_at:
            self._start_time = now
            self._start_value = value
        self._seconds = now - self._start_time
        self._gain = value - self._start_value

    @property
    def per_second(self) -> float | None:
        """The growth in a second, or None if too little was seen to tell."""
        if self._seconds < _SECONDS_FOR_A_RATE or self._gain <= 0:
            return None
        return self._gain / self._seconds

    @property
    def seconds_left(self) -> float | None:
        """The time until the number, a fraction, reaches 1. It is None if too little was seen to tell."""
        has_seen_enough = self._gain >= _FRACTION_FOR_AN_ETA or self._seconds >= _SECONDS_FOR_AN_ETA
        if not has_seen_enough or self.per_second is None:
            return None
        return (1 - self._start_value - self._gain) / self.per_second


class Progress:
    """A display of the phase, the tokens so far, their rate and the time left. Use it in a `with` block.

    Args:
        label: What each log line begins with.
        shares_terminal: Whether other jobs print to the same terminal, where their bars would overwrite each other.
    """

    def __init__(self, label: str, *, shares_terminal: bool) -> None:
        self._label = label
        self._draws_bar = sys.stderr.isatty() and not shares_terminal
        self._bar: Any = None
        self._phase_name = ""
        self._token_pace = Pace()  # Each phase has its own.
        self._fraction_pace = Pace()
        self._update_due_at = 0.0
        self._line_due_at = time.monotonic() + LINE_EVERY_SECONDS
        self._report = _report.get()
        self._report_due_at = 0.0

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            log.removeFilter(self._clear_bar)
            self._bar.close()

    @property
    def is_due(self) -> bool:
        """Whether the display is due to be refreshed. Until it is, callers can skip working out their progress."""
        return time.monotonic() >= self._update_due_at

    def update(self, tokens: int, fraction: float, phase: Phase | None = None) -> None:
        """Report all tokens handled so far, and the fraction of the work that is done.

        The display shows `phase` in place of `tokens`. A task whose label names its one activity has no phase.
        """
        now = time.monotonic()
        self._update_due_at = now + (_BAR_EVERY_SECONDS if self._draws_bar else _REPORT_EVERY_SECONDS)
        if self._report and (now >= self._report_due_at or fraction >= 1):
            self._report_due_at = now + _REPORT_EVERY_SECONDS
            self._report(tokens, fraction)

        phase = phase or Phase("", tokens)
        if phase.name != self._phase_name:
            self._phase_name = phase.name
            self._token_pace = Pace()
        fraction = min(fraction, 0.99)  # It is an estimate, and 100% would look like a hang.
        self._token_pace.observe(phase.tokens, now)
        self._fraction_pace.observe(fraction, now)
        self._show(fraction, self._describe(phase))

    def announce(self, activity: str, fraction: float) -> None:
        """Show an activity of which there is nothing to count, such as the start of the workers."""
        self._show(fraction, activity)

    def _describe(self, phase: Phase) -> str:
        """Return a text such as "tokenizing: 3M tokens, 1M/s, ETA 0:00:07", without what is not known yet."""
        figures = [f"{short(phase.tokens)} {phase.unit}"] if phase.tokens else []
        if rate := self._token_pace.per_second:
            figures.append(f"{short(rate)}/s")
            if seconds_left := self._fraction_pace.seconds_left:
                figures.append(f"ETA {duration(math.ceil(seconds_left))}")
        return ": ".join(filter(None, [phase.name, ", ".join(figures)]))

    def _show(self, fraction: float, text: str) -> None:
        if not log.isEnabledFor(logging.INFO):
            return
        if self._draws_bar:
            self._draw_bar(fraction, text)
        elif text and time.monotonic() >= self._line_due_at:
            self._line_due_at = time.monotonic() + LINE_EVERY_SECONDS
            log.info(f"{self._label}: {fraction:.0%}, {text}")

    def _draw_bar(self, fraction: float, text: str) -> None:
        if self._bar is None:
            from tqdm import tqdm

            columns, rows = shutil.get_terminal_size()  # tqdm draws nothing on a terminal that reports no size.
            layout = "{percentage:3.0f}% |{bar:12}| {desc}"
            self._bar = tqdm(desc=text, total=1, bar_format=layout, leave=False, ncols=columns, nrows=rows)
            log.addFilter(self._clear_bar)
        self._bar.n = fraction
        self._bar.set_description_str(text)

    def _clear_bar(self, record: logging.LogRecord) -> bool:
        """Erase the bar, so that a log message starts on a clean line. The next update draws it again."""
        self._bar.clear()
        return True
