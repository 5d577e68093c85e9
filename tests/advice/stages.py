"""Stages of a user's own, which commands name by their dotted paths."""

import os
import resource
import signal
from pathlib import Path

import psutil

from tokprep.packers import Concat


def shout(text):
    return text.upper()


def sign(text):
    """Add the text of a file, which is an input that tokprep does not know of."""
    return text + Path("signature.txt").read_text()


def crash(text):
    """End the worker as a fault in a C library would, but leave no core file."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def _has_other_workers():
    """Return whether the job has another worker, which is a fork with the same command line."""
    worker = psutil.Process()
    return sum(child.cmdline() == worker.cmdline() for child in worker.parent().children()) > 1


def get_killed(text):
    """End the worker as the kernel does when memory is short."""
    if _has_other_workers():
        os.kill(os.getpid(), signal.SIGKILL)
    return text


class Forgetful(Concat):
    """A packer that makes no rows."""

    def pack(self, documents, row_tokens, pad_id):
        return []


class Greedy(Concat):
    """A packer for which there is not enough memory beside another worker."""

    def pack(self, documents, row_tokens, pad_id):
        if _has_other_workers():
            raise MemoryError
        return super().pack(documents, row_tokens, pad_id)
