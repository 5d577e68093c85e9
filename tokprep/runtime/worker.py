"""The code that runs in a forked worker: set the process up, then answer the pool's requests one at a time."""

import ctypes
import gc
import mmap
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from tokprep.errors import TokprepError

Function = Callable[..., Any]

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
"""The signals that stop a job: Ctrl-C, `kill`, and SLURM's warning that time is up. A worker resets their handlers."""

_MACOS_CERTIFICATES = "/etc/ssl/cert.pem"

# Options of the C functions prctl and mallopt.
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

number = 0
"""The index of this process among its pool's workers."""

_idle_flag: mmap.mmap | None = None  # A byte of shared memory, which the pool keeps up to date.


def has_idle_peer() -> bool:
    """Tell whether this process is a worker, and another worker of its pool has nothing to do."""
    return bool(_idle_flag and _idle_flag[0])


class Handover(NamedTuple):
    """Work that a generator leaves to any worker. The generator yields this, and its consumer gets `function(item)`."""

    function: Function | int  # The worker replaces an inherited function with its index.
    item: Any
    is_last: bool = False  # Whether the generator ends with this.


def portable(function: Function | int, inherited: Sequence[Function]) -> Function | int:
    """Return what to send in place of a function: its index if the workers have inherited it, and otherwise itself."""
    return inherited.index(function) if function in inherited else function


# Messages between the pool and a worker


class Invocation(NamedTuple):
    """A function and its arguments."""

    function: Function | int  # A number is an index into the functions that the worker inherited.
    arguments: tuple[Any, ...]


class Request(NamedTuple):
    """The pool's request for the next result of a call."""

    call_number: int
    invocation: Invocation | None  # Only a call's first request has one.
    start_only: bool  # Create the generator, but do not run it yet.
    cancelled: list[int]  # The numbers of other calls, whose generators the worker should drop.


class Reply(NamedTuple):
    """A worker's answer to one request."""

    result: Any
    ended: bool
    error: "PackedError | None" = None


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


# The worker's life


def serve(
    pipe: Connection, inherited: Sequence[Function], parent_pid: int, index: int, idle_flag: mmap.mmap
) -> NoReturn:
    """Answer requests until the pool kills this process. Call it right after the fork."""
    global number, _idle_flag
    try:
        number = index
        _idle_flag = idle_flag
        _set_up_process(parent_pid)
        generators: dict[int, Iterator[Any]] = {}
        while True:
            message = pipe.recv_bytes()
            try:
                pipe.send(_answer(pickle.loads(message), generators, inherited))
            except BaseException as error:  # It may also come from unpickling the request, or pickling the result.
                pipe.send(Reply(None, ended=True, error=PackedError(error)))
    finally:
        os._exit(1)  # Never return into the parent's code.


def _answer(request: Request, generators: dict[int, Iterator[Any]], inherited: Sequence[Function]) -> Reply:
    """Run a call up to its next result. `generators` holds the unfinished calls, by their numbers."""
    for call_number in request.cancelled:
        generators.pop(call_number, None)
    if request.invocation:
        function, arguments = request.invocation
        if isinstance(function, int):
            function = inherited[function]
        returned = function(*arguments)
        if not isinstance(returned, Iterator):
            return Reply(returned, ended=True)
        generators[request.call_number] = returned
        if request.start_only:
            return Reply(None, ended=False)
    generator = generators.pop(request.call_number)
    result = next(generator, None)
    ended = result is None or getattr(result, "is_last", False)
    if not ended:
        generators[request.call_number] = generator
    if isinstance(result, Handover):
        result = result._replace(function=portable(result.function, inherited))
    return Reply(result, ended)


def _set_up_process(parent_pid: int) -> None:
    """Make this process die with its parent, and leave it to the parent to act on signals."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # The parent died before `prctl` took effect.
        os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit's handler would requeue the task once for each worker.
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    # SLURM signals every process. If a worker died of that, a task that is about to be requeued would fail.
    signal.signal(signal.SIGTERM, signal.SIG_IGN if "SLURM_JOB_ID" in os.environ else signal.SIG_DFL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tune_memory()
    gc.freeze()  # Otherwise the garbage collector would write to every inherited page, and so copy it.


def tune_memory() -> None:
    """Make the garbage collector and malloc do less work.

    This affects the whole process. So it is for workers and the command line, and not for a program that imports us.
    """
    gc.set_threshold(100_000)  # Nearly all objects here hold no others, or live to the end.
    if sys.platform != "linux":
        return
    with suppress(AttributeError):  # Only glibc has mallopt.
        mallopt = ctypes.CDLL(None).mallopt
        # glibc would return each freed buffer of a few megabytes to the kernel, and fault it in again for the next.
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        mallopt(_M_ARENA_MAX, 1)  # Otherwise each download thread would keep that much free memory too.


def release_free_memory() -> None:
    """Return malloc's free memory to the system. Call it before the fork.

    Loading a tokenizer leaves tens of megabytes free. Each worker would copy those pages as it reuses them, while the
    parent kept the originals.
    """
    if sys.platform == "linux":
        with suppress(AttributeError):  # Only glibc has malloc_trim.
            ctypes.CDLL(None).malloc_trim(0)


def network_environment() -> dict[str, str]:
    """Return the environment variables that let a worker use the network on macOS. Call it before the fork.

    On macOS, HTTP clients ask the system's frameworks for proxies and certificates, which crashes a forked process.
    The clients do not ask if they find these variables.
    """
    if sys.platform != "darwin":
        return {}
    from urllib import request

    variables = {}
    if not request.getproxies_environment():
        variables = {f"{scheme}_proxy": url for scheme, url in request.getproxies().items()}
        variables["no_proxy"] = "localhost,127.0.0.1"  # With any such variable, Python does not ask the system.
    has_certificates = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")
    if not has_certificates and os.path.exists(_MACOS_CERTIFICATES):
        variables["SSL_CERT_FILE"] = _MACOS_CERTIFICATES
    return variables
