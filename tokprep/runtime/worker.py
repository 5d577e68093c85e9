"""The life of a forked worker: get the next result of whichever call the pool names, and send it back."""

import ctypes
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from tokprep.errors import TokprepError
from tokprep.runtime import memory

_PR_SET_PDEATHSIG = 1

number = 0
"""Which worker of its pool this process is."""


def work(pipe: Connection, inherited: Sequence[Callable[..., Any]], parent: int, own_number: int) -> NoReturn:
    global number
    try:
        number = own_number
        _detach(parent)
        generators: dict[int, Iterator[Any]] = {}
        while True:
            pipe.send(_next_result(generators, inherited, *pipe.recv()))
    finally:
        os._exit(1)


def _next_result(
    generators: dict[int, Iterator[Any]],
    inherited: Sequence[Any],
    call: int,
    work: Any,
    only_begins: bool,
    abandoned: list[int],
) -> tuple[Any, bool, Exception | None]:
    """Gives a result, whether the call has ended, and its error."""
    for other in abandoned:
        generators.pop(other, None)
    try:
        if work:
            function, arguments = work
            returned = (inherited[function] if isinstance(function, int) else function)(*arguments)
            if not isinstance(returned, Iterator):
                return returned, True, None
            if only_begins:
                generators[call] = returned
                return None, False, None
        generator = returned if work else generators.pop(call)
        result = next(generator, None)
        if not (ended := result is None or getattr(result, "is_last", False)):
            generators[call] = generator
        return result, ended, None
    except (TokprepError, OSError, MemoryError) as error:
        return None, True, error
    except BaseException as error:  # a panic in Rust is no Exception, and cannot be pickled
        return None, True, RuntimeError(f"{type(error).__name__} in a worker: {error}\n{traceback.format_exc()}")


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
