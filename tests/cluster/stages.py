"""The stages that tasks on the test cluster import. They let a test decide when a task goes on."""

import os
import socket
import time
from dataclasses import replace
from pathlib import Path

from tokprep.packers import BestFit
from tokprep.runtime import Slurm

_LONGEST_PAUSE_SECONDS = 240


class Impatient(Slurm):
    """Takes a silent lease over sooner, and keeps few of dedup's keys in memory."""

    @property
    def sizes(self):
        return replace(super().sizes, lease_seconds=12, dedup_table_bits=10, step_bytes=20_000, chunk_bytes=20_000)


class PausingBestFit(BestFit):
    """Pauses the ordering at its tenth window, if it runs under SLURM.

    The first attempt of a task then writes its host's name into the file `paused-0`, and waits for the file `go-0`.
    After a requeue, these are `paused-1` and `go-1`.
    """

    windows = 0

    def arrange(self, table, row_tokens):
        PausingBestFit.windows += 1
        if PausingBestFit.windows == 10 and "SLURM_JOB_ID" in os.environ:
            attempt = os.environ.get("SLURM_RESTART_COUNT", "0")
            Path(f"paused-{attempt}").write_text(socket.gethostname())
            deadline = time.monotonic() + _LONGEST_PAUSE_SECONDS
            while not os.path.exists(f"go-{attempt}") and time.monotonic() < deadline:
                time.sleep(0.1)
        return super().arrange(table, row_tokens)
