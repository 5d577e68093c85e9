"""A source that pauses, so that a test can act on a job while it runs."""

import os
import time

from tokprep.sources import Files

_LONGEST_PAUSE_SECONDS = 200


class Gated(Files):
    """Pauses a fifth of the way into each file, until the current folder has a file named `open`."""

    def read(self, unit):
        gate_byte = unit.input.size // 5
        if unit.start <= gate_byte < unit.end:
            deadline = time.monotonic() + _LONGEST_PAUSE_SECONDS
            while not os.path.exists("open") and time.monotonic() < deadline:
                time.sleep(0.05)
        return super().read(unit)
