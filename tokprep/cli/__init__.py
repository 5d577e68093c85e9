"""The command line.

`main` prepares the process, and `entry` starts Hydra with the arguments that `flags` has rewritten. Hydra calls `task`
for each job, by way of `sweep` if there are several. `launch`, `slurm` and `waiting` run a sweep as tasks in other
processes. `summary` and `views` format what is printed. `help` answers `--help` from keys.toml, without Hydra.
"""

import gc
import logging
import os
import signal
import sys
from typing import NoReturn

from tokprep.cli.pipes import ignore_closed_pipes
from tokprep.config.location import CONF, IS_INSTALLED
from tokprep.errors import TokprepError, log
from tokprep.settings import VERSION

_QUIET_SECONDS = 60


class _Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, so that a job cleans up as it does after Ctrl-C."""


class _RepeatedWarningFilter(logging.Filter):
    """Drops a warning that was shown within the last minute. A job gives some as it starts, and again as it ends."""

    def __init__(self) -> None:
        self._last_shown: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        message = record.getMessage()
        if record.created <= self._last_shown.get(message, 0) + _QUIET_SECONDS:
            return False
        self._last_shown[message] = record.created
        return True


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its status."""
    ignore_closed_pipes()
    if "--help" in sys.argv or "-h" in sys.argv:
        from tokprep.cli.help import help_text

        print(help_text())
    elif "--version" in sys.argv:
        print(f"tokprep {VERSION}")
    else:
        _run_jobs()
    gc.freeze()  # This spares the interpreter a last garbage collection.
    sys.exit(0)


def _run_jobs() -> None:
    """Prepare this process and run Hydra. If that fails or is interrupted, exit with a message."""
    from tokprep.runtime.worker import tune_memory

    # tokprep does no linear algebra, and OpenBLAS would start a thread for each core in each process.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if not IS_INSTALLED:  # A cluster's tasks have to find this checkout too.
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(CONF.parent), os.environ.get("PYTHONPATH")]))
    tune_memory()
    log.addFilter(_RepeatedWarningFilter())
    signal.signal(signal.SIGTERM, _raise_terminated)
    try:
        from tokprep.cli.entry import run_command  # This takes long enough for a Ctrl-C to come.

        run_command()
    except KeyboardInterrupt as interrupt:
        notes = getattr(interrupt, "__notes__", ["Stopped. Run the same command to go on."])
        print("", *notes, sep="\n", file=sys.stderr)
        signal_number = signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT
        sys.exit(128 + signal_number)  # A shell reports the same status for a process that the signal has killed.
    except TokprepError as error:
        sys.exit(f"error: {error}")


def _raise_terminated(*_: object) -> NoReturn:
    raise _Terminated
