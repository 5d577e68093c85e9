import os
import time

from tokprep.sources import Files


class Gated(Files):
    """Stalls a fifth of the way into a file until there is a file named `open`, so that a test can step in."""

    def read(self, unit):
        deadline = time.monotonic() + 200
        while (
            unit.start <= unit.input.size // 5 < unit.end and not os.path.exists("open") and time.monotonic() < deadline
        ):
            time.sleep(0.05)
        return super().read(unit)
