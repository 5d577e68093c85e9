import errno
import os
import random
import threading
from pathlib import Path

import pytest
import xxhash

from tests.support import build, contents, write
from tokprep import TokprepError
from tokprep.hashing import BLOCK_BYTES, checksums
from tokprep.output import durable


def test_an_error_that_only_the_early_sync_sees_stops_the_job(monkeypatch):
    path, fsync, errors = write("a.jsonl", ["x" * 99] * 50), os.fsync, [OSError(errno.EIO, "Input/output error")]

    def fails_once(descriptor):
        if errors and threading.current_thread() is not threading.main_thread():
            raise errors.pop()
        fsync(descriptor)

    monkeypatch.setattr(durable, "_SYNC_EVERY_BYTES", 1000)
    monkeypatch.setattr(os, "fsync", fails_once)
    with pytest.raises(TokprepError, match="Input/output error"):
        build(path)
    assert not list(Path("out").glob("train_*"))
    assert contents(build(path)) == contents(build(path, "expected"))


def test_checksums_from_several_places():
    content = random.Random(0).randbytes(2 * BLOCK_BYTES + 5)
    starts = {0, 128, BLOCK_BYTES, BLOCK_BYTES + 1, len(content)}
    expected = {start: xxhash.xxh3_64_hexdigest(content[start:]) for start in starts}
    assert checksums(Path(write("file", content)), starts) == expected
