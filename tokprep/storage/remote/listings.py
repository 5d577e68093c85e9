"""Listings of commits, which never change, kept on disk for later jobs."""

import os
import uuid
from collections.abc import Callable
from contextlib import suppress

import msgspec

from tokprep.hashing import fingerprint
from tokprep.inputs import Input
from tokprep.release import VERSION
from tokprep.settings import cache_root


def kept(key: list[object], make: Callable[[], list[Input]]) -> list[Input]:
    """A cache that is damaged or cannot be written only costs the time."""
    path = cache_root() / "listings" / f"{fingerprint([VERSION, *key])}.json"
    with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        checksum, _, content = path.read_text("utf-8").partition("\n")
        if checksum == fingerprint(content):
            return msgspec.json.decode(content, type=list[Input])
    inputs = make()
    content, draft = msgspec.json.encode(inputs).decode(), path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(f"{fingerprint(content)}\n{content}", "utf-8")
        os.replace(draft, path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
    return inputs
