"""The life of a forked worker: take a step of whichever generator the pool names, and send back what it gave."""

import ctypes
import gc
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from tokprep.errors import TokprepError
from tokprep.runtime import memory

_PR_SET_PDEATHSIG = 1


def work(pipe: Connection, context: object, parent: int) -> NoReturn:
    try:
        _detach(parent)
        running: dict[int, Iterator[Any]] = {}
        while True:
            number, call, abandoned = pipe.recv()
            for other in abandoned:
                running.pop(other, None)
            result = None
            error: Exception | None = None
            try:
                if call:
                    running[number] = call[0](context, *call[1])
                result = next(running[number], None)
            except (TokprepError, OSError) as failure:
                error = failure
            except BaseException as failure:  # a panic in Rust is no Exception, and cannot be pickled
                error = RuntimeError(f"{type(failure).__name__} in a worker: {failure}\n{traceback.format_exc()}")
            if result is None:
                running.pop(number, None)
            pipe.send((result, error))
    finally:
        os._exit(1)


def _detach(parent: int) -> None:
    """Die with the job, and leave every signal's meaning to it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit's handler would requeue the task once for each worker
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    # SLURM signals every process. A worker that died of it would make a task fail that is about to be requeued.
    signal.signal(signal.SIGTERM, signal.SIG_IGN if "SLURM_JOB_ID" in os.environ else signal.SIG_DFL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    memory.tune()
    gc.freeze()  # or the collector would copy every inherited page
