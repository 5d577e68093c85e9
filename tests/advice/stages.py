"""Stages of a user's own, which commands name by their dotted paths."""

import os
import resource
from pathlib import Path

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


class Forgetful(Concat):
    """A packer that makes no rows."""

    def pack(self, documents, row_tokens, pad_id):
        return []
