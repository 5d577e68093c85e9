"""How workers hand chunks to the job's process: in shared memory, or in files once they are far ahead."""

import mmap
import os
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokprep.runtime.chunk import Chunk, Note

SLOT_BYTES = 8 << 20
SLOTS_FOR_A_WORKER = 3
_MOST_SLOTS = 1024  # their numbers fit into the smallest pipe
_NUMBER_BYTES = 2


@dataclass(frozen=True)
class Spooled:
    """A chunk on its way. Only this much is pickled."""

    place: int | Path  # a slot or a file
    size: int
    entries: int
    id_type: str
    note: Note


class Spool:
    """Enter it before the workers are forked."""

    def __init__(self, folder: Path, workers: int) -> None:
        self._folder, self._count = folder, min(SLOTS_FOR_A_WORKER * workers, _MOST_SLOTS)

    def __enter__(self) -> "Spool":
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True)
        self._slots = np.frombuffer(mmap.mmap(-1, self._count * SLOT_BYTES), np.uint8).reshape(-1, SLOT_BYTES)
        # The free slots wait in a pipe. That needs no lock, which a killed worker might be holding.
        self._free_out, self._free_in = os.pipe()
        os.set_blocking(self._free_out, False)
        for slot in range(self._count):
            self._release(slot)
        return self

    def __exit__(self, *_: object) -> None:
        del self._slots  # now, and not when the collector gets to it: a sweep runs many jobs in one process
        os.close(self._free_out)
        os.close(self._free_in)
        shutil.rmtree(self._folder, ignore_errors=True)

    def put(self, chunk: Chunk) -> Spooled:
        parts = chunk.as_bytes()
        size = sum(map(len, parts))
        place = self._claim(size)
        if isinstance(place, Path):
            with place.open("wb") as file:
                file.writelines(part.data for part in parts)
        else:
            np.concatenate(parts, out=self._slots[place, :size])
        return Spooled(place, size, len(chunk.batch), chunk.batch.ids.dtype.str, chunk.note)

    def take(self, spooled: Spooled) -> Chunk:
        place = spooled.place
        content = np.fromfile(place, np.uint8) if isinstance(place, Path) else self._slots[place, : spooled.size].copy()
        self._release(place)
        return Chunk.from_bytes(content, spooled.entries, spooled.id_type, spooled.note)

    def discard(self, spooled: Spooled) -> None:
        self._release(spooled.place)

    def _claim(self, size: int) -> int | Path:
        if size <= SLOT_BYTES:
            with suppress(BlockingIOError):
                return int.from_bytes(os.read(self._free_out, _NUMBER_BYTES))
        return self._folder / uuid.uuid4().hex

    def _release(self, place: int | Path) -> None:
        if isinstance(place, Path):
            place.unlink(missing_ok=True)
        else:
            os.write(self._free_in, place.to_bytes(_NUMBER_BYTES))
