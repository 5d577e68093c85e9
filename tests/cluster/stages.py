"""The stages that tasks on the test cluster import. They let a test decide when a task goes on."""

import json
import os
import re
import socket
import sys
import time
from dataclasses import replace
from itertools import count
from pathlib import Path

from tokprep.packers import BestFit
from tokprep.runtime import Slurm

PAUSE_FILE = "pause.json"

_LONGEST_PAUSE_SECONDS = 400
_OPERATIONS = {"open", "os.rename", "http.client.send"}  # These are names of Python's audit events.


class Impatient(Slurm):
    """Takes a silent lease over sooner, and keeps few of dedup's keys in memory."""

    @property
    def sizes(self):
        sizes = replace(super().sizes, lease_seconds=12, bucket_heartbeat_seconds=2)
        return replace(sizes, dedup_table_bits=10, step_bytes=20_000, chunk_bytes=20_000)


class AsIfLarge(Impatient):
    """Treats a few thousand documents like billions: it warns of them, sorts them on disk, and checkpoints often."""

    @property
    def sizes(self):
        return replace(super().sizes, many_documents=1000, sort_in_memory=500, sort_bucket_bits=2, checkpoint_seconds=0)


class PausingBestFit(BestFit):
    """Pauses the ordering at its tenth window, if it runs under SLURM."""

    windows = 0

    def arrange(self, table, row_tokens):
        PausingBestFit.windows += 1
        if PausingBestFit.windows == 10 and "SLURM_JOB_ID" in os.environ:
            _pause()
        return super().arrange(table, row_tokens)


def _pause():
    """Write the host's name into the file `paused-0`, and wait for the file `go-0`.

    After a requeue, these files are `paused-1` and `go-1`.
    """
    attempt = os.environ.get("SLURM_RESTART_COUNT", "0")
    Path(f"paused-{attempt}").write_text(socket.gethostname())
    deadline = time.monotonic() + _LONGEST_PAUSE_SECONDS
    while not os.path.exists(f"go-{attempt}") and time.monotonic() < deadline:
        time.sleep(0.1)


def _pause_before(pattern, occurrence):
    """Pause just before an operation on a file or a request, and so after any check that the task has made."""
    matches = count(1)

    def on_audit_event(event, arguments):
        is_match = event in _OPERATIONS and re.search(pattern, f"{event} {arguments}")
        if is_match and next(matches) == occurrence:
            _pause()

    sys.addaudithook(on_audit_event)


if "SLURM_JOB_ID" in os.environ and os.path.exists(PAUSE_FILE):
    _pause_before(*json.loads(Path(PAUSE_FILE).read_text()))
