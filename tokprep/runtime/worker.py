"""The life of a forked worker: get the next result of whichever call the pool names, and send it back."""

import ctypes
import gc
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from tokprep.errors import TokprepError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
"""The signals that stop a job: Ctrl-C, `kill`, and SLURM's warning that time is up. A worker resets their handlers."""

_PR_SET_PDEATHSIG = 1

number = 0
"""Which worker of its pool this process is."""


class PackedError:
    """A worker's exception, in a form that always reaches the job's process.

    Many exceptions do not survive pickling: `urllib.error.HTTPError` cannot be rebuilt, and a panic in Rust has no
    importable class. So each travels with a substitute of a plain class that says the same.
    """

    def __init__(self, error: BaseException) -> None:
        self._summary = _summary(error)
        self._pickled: bytes | None = None
        self._substitute: Exception
        if isinstance(error, TokprepError):
            self._substitute = TokprepError(str(error))
        elif isinstance(error, OSError):
            self._substitute = OSError(self._summary)
        elif isinstance(error, MemoryError):
            self._substitute = MemoryError()
        else:  # This is a bug in somebody's code, so its traceback matters more than its class.
            trace = "".join(traceback.format_exception(error))
            self._substitute = RuntimeError(f"In a worker: {self._summary}\n{trace}")
            return
        with suppress(Exception):
            self._pickled = pickle.dumps(error)

    def unpack(self) -> BaseException:
        """Return the original exception if it can be rebuilt with the same message, or else its substitute."""
        if self._pickled:
            with suppress(Exception):
                error = pickle.loads(self._pickled)
                if _summary(error) == self._summary:
                    return error
        return self._substitute


def _summary(error: BaseException) -> str:
    """Return an exception's class and message, even if its `__str__` fails."""
    return "".join(traceback.format_exception_only(error)).strip()


def work(pipe: Connection, inherited: Sequence[Callable[..., Any]], parent: int, own_number: int) -> NoReturn:
    global number
    try:
        number = own_number
        _detach(parent)
        generators: dict[int, Iterator[Any]] = {}
        while True:
            request = pipe.recv_bytes()
            try:
                pipe.send((*_next_result(generators, inherited, *pickle.loads(request)), None))
            except BaseException as error:  # It may also come from unpickling the request, or pickling the result.
                pipe.send((None, True, PackedError(error)))
    finally:
        os._exit(1)


def _next_result(
    generators: dict[int, Iterator[Any]],
    inherited: Sequence[Any],
    call: int,
    work: Any,
    only_begins: bool,
    abandoned: list[int],
) -> tuple[Any, bool]:
    """Gives a result, and whether the call has ended."""
    for other in abandoned:
        generators.pop(other, None)
    if work:
        function, arguments = work
        returned = (inherited[function] if isinstance(function, int) else function)(*arguments)
        if not isinstance(returned, Iterator):
            return returned, True
        if only_begins:
            generators[call] = returned
            return None, False
    generator = returned if work else generators.pop(call)
    result = next(generator, None)
    if not (ended := result is None or getattr(result, "is_last", False)):
        generators[call] = generator
    return result, ended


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
    tune_memory()
    gc.freeze()  # or the collector would copy every inherited page


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_memory() -> None:
    gc.set_threshold(100_000)  # nearly all objects here are flat, or live to the end
    # glibc would hand each freed buffer of a few megabytes back to the kernel, and fault it in again for the next.
    if sys.platform == "linux":
        with suppress(AttributeError):  # another C library
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 16 << 20)
            ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 64 << 20)
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)  # or else each thread that downloads would keep as much


_CERTIFICATES = "/etc/ssl/cert.pem"


def settings_for_workers() -> dict[str, str]:
    """Call it before the fork, and put the result into each worker's environment."""
    if sys.platform != "darwin":
        return {}
    from urllib import request

    settings = {}
    if not request.getproxies_environment():
        settings = {f"{scheme}_proxy": url for scheme, url in request.getproxies().items()}
        settings["no_proxy"] = "localhost,127.0.0.1"  # with any such variable, Python does not ask the system
    if os.path.exists(_CERTIFICATES) and not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")):
        settings["SSL_CERT_FILE"] = _CERTIFICATES
    return settings
