import errno
import os
import random
from pathlib import Path

import pytest
import xxhash

from tests.support import build, contents, write
from tokprep import TokprepError
from tokprep.hashing import BLOCK_BYTES, checksums


def test_an_error_that_only_a_workers_sync_sees_stops_the_job(monkeypatch):
    path, fsync, job_process = write("a.jsonl", ["x" * 99] * 50), os.fsync, os.getpid()

    def fails_once(descriptor):
        if os.getpid() != job_process and not os.path.exists("failed"):
            write("failed", b"")
            raise OSError(errno.EIO, "Input/output error")
        fsync(descriptor)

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
