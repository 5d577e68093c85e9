"""The command line. Only this package knows of Hydra."""

import argparse
import gc
import os
import signal
import sys
from typing import NoReturn

from tokprep.cli.conf import CONF, IS_INSTALLED
from tokprep.errors import TokprepError
from tokprep.runtime import memory


class _Stopped(KeyboardInterrupt):
    pass


def main() -> NoReturn:
    # tokprep does no linear algebra, and OpenBLAS would start a thread for each core in each process.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if not IS_INSTALLED:  # a cluster's tasks have to find this checkout, installed or not
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(CONF.parent), os.environ.get("PYTHONPATH")]))
    memory.tune()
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

    from tokprep.cli.arguments import rewrite
    from tokprep.cli.mistakes import explain
    from tokprep.cli.task import run_task

    if sys.version_info >= (3, 14):  # argparse now checks help texts, and Hydra 1.3 has one that is no string
        argparse.ArgumentParser._check_help = lambda self, action: None
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors arrive here
    sys.argv[1:] = rewrite(sys.argv[1:])
    try:
        hydra.main(str(CONF), "config", version_base="1.3")(run_task)()
    except (HydraException, OmegaConfBaseException, OSError) as error:
        raise explain(error) from error
