"""The command line."""

import argparse
import gc
import logging
import os
import signal
import sys
from typing import NoReturn

from tokprep.cli.pipes import ignore_closed_pipes
from tokprep.config.location import CONF, IS_INSTALLED
from tokprep.errors import TokprepError, log
from tokprep.runtime.worker import tune_memory


class _Stopped(KeyboardInterrupt):
    pass


class _NotAgainSoon(logging.Filter):
    """A job gives some warnings as it starts and again as it ends. In a short one, once is enough."""

    def __init__(self) -> None:
        self._shown: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        if is_due := record.created > self._shown.get(record.getMessage(), 0) + 60:
            self._shown[record.getMessage()] = record.created
        return is_due


def main() -> NoReturn:
    # tokprep does no linear algebra, and OpenBLAS would start a thread for each core in each process.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if not IS_INSTALLED:  # a cluster's tasks have to find this checkout, installed or not
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(CONF.parent), os.environ.get("PYTHONPATH")]))
    tune_memory()
    ignore_closed_pipes()
    log.addFilter(_NotAgainSoon())
    signal.signal(signal.SIGTERM, _stop)
    try:
        _run_hydra()
    except KeyboardInterrupt as interrupt:
        print("\nStopped. Run the same command to go on.", file=sys.stderr)
        sys.exit(128 + (signal.SIGTERM if isinstance(interrupt, _Stopped) else signal.SIGINT))
    except TokprepError as error:
        sys.exit(f"error: {error}")
    gc.freeze()  # spares the interpreter a last collection
    sys.exit(0)


def _stop(*_: object) -> NoReturn:
    raise _Stopped


def _run_hydra() -> None:
    import hydra
    from hydra.errors import HydraException
    from omegaconf.errors import OmegaConfBaseException

    from tokprep.cli.flags import for_hydra
    from tokprep.cli.task import run_task
    from tokprep.config.mistakes import explain

    if sys.version_info >= (3, 14):  # argparse now checks help texts, and Hydra 1.3 has one that is no string
        argparse.ArgumentParser._check_help = lambda self, action: None
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors arrive here
    try:
        sys.argv[1:] = for_hydra(sys.argv[1:])
        hydra.main(str(CONF), "config", version_base="1.3")(run_task)()
    except (HydraException, OmegaConfBaseException, OSError) as error:
        raise explain(error) from error
