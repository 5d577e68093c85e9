import gc
import os
from pathlib import Path

import psutil

from tests.support import build, write
from tokprep.batch import Batch
from tokprep.runtime import spool
from tokprep.runtime.chunk import Chunk, Note


def chunk(*documents):
    return Chunk(Batch.of(documents), Note())


def test_chunks_wait_in_files_once_the_slots_are_full():
    with spool.Spool(Path("spool"), workers=1) as line:
        for _ in range(2):  # the slots are used again
            waiting = [line.put(chunk([number], [7, 8])) for number in range(spool.SLOTS_FOR_A_WORKER + 2)]
            assert len(os.listdir("spool")) == 2
            line.discard(waiting[0])
            taken = [line.take(spooled) for spooled in waiting[1:]]
            line.discard(line.put(chunk([9] * 50)))  # what was taken is a copy
            assert [one.batch.tolist() for one in taken] == [[[number], [7, 8]] for number in range(1, len(waiting))]
            assert os.listdir("spool") == []
    assert not Path("spool").exists()


def test_a_chunk_larger_than_a_slot(monkeypatch):
    monkeypatch.setattr(spool, "SLOT_BYTES", 100)
    with spool.Spool(Path("spool"), workers=1) as line:
        assert line.take(line.put(chunk(list(range(100))))).batch.tolist() == [list(range(100))]


def test_a_finished_job_keeps_no_shared_memory():
    def shared_bytes():
        return sum(area.size for area in psutil.Process().memory_maps(grouped=False) if area.perms.endswith("s"))

    gc.collect()
    gc.disable()
    try:
        before = shared_bytes()
        build(write("a.jsonl", ["a"]))
        assert shared_bytes() == before
    finally:
        gc.enable()
