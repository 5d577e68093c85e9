"""Settings for a process that is tokprep's own, and so are not for a program that merely imports it."""

import ctypes
import gc
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune() -> None:
    gc.set_threshold(100_000)  # nearly all objects here are flat, or live to the end
    # glibc would hand each freed buffer of a few megabytes back to the kernel, and fault it in again for the next.
    if sys.platform == "linux":
        with suppress(AttributeError):  # another C library
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 16 << 20)
            ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 64 << 20)
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)  # or else each thread that downloads would keep as much
