"""A progress bar on a terminal, and a plain line now and then in a log."""

import logging
import shutil
import sys
import time
from typing import Any

from tokprep.errors import log
from tokprep.figures import duration, short

LINE_EVERY_SECONDS = 10.0
_BAR_AFTER_SECONDS = 0.3


class Progress:
    def __init__(self, label: str, *, shares_terminal: bool) -> None:
        self._label = label
        self._on_terminal = sys.stderr.isatty() and not shares_terminal
        self._bar: Any = None
        self._start: tuple[float, int, float] | None = None
        self._due = time.monotonic() + (_BAR_AFTER_SECONDS if self._on_terminal else LINE_EVERY_SECONDS)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    @property
    def is_due(self) -> bool:
        return self._start is None or time.monotonic() >= self._due

    def update(self, tokens: int, fraction: float) -> None:
        now = time.monotonic()
        self._start = began, first_tokens, first_fraction = self._start or (now, tokens, fraction)
        if now < self._due or now == began or not log.isEnabledFor(logging.INFO):
            return
        self._due = now + (0.1 if self._on_terminal else LINE_EVERY_SECONDS)
        fraction = min(fraction, 0.99)
        gained = fraction - first_fraction
        left = duration((now - began) * (1 - fraction) / gained) if gained > 0 else "?"
        text = f"{short(tokens)} tokens, {short((tokens - first_tokens) / (now - began))} tokens/s, ETA {left}"
        if not self._on_terminal:
            log.info(f"{self._label}: {fraction:.0%}, {text}")
            return
        if self._bar is None:
            from tqdm import tqdm

            columns, rows = shutil.get_terminal_size()  # tqdm draws nothing on a terminal that tells no size
            layout = "{percentage:3.0f}% |{bar:25}| {desc}"
            self._bar = tqdm(total=1, bar_format=layout, leave=False, ncols=columns, nrows=rows)
        self._bar.n = fraction
        self._bar.set_description_str(text)
