"""The store: blocks of bytes that one worker puts down and any process of the job can read, by a 64-bit number.

A temporary block lies in shared memory, or in a file once that is full. A durable block is a file in the output
folder, which outlives a crash and which other machines can see.
"""

import mmap
import os
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import numpy as np

from tokprep.errors import TokprepError
from tokprep.runtime import worker
from tokprep.storage import durable
from tokprep.storage.places import Place
from tokprep.tables import Array

NO_BLOCK = 0
SLOT_BYTES = 8 << 20
SLOTS_FOR_A_WORKER = 12
_FILE, _DURABLE = 1 << 62, 1 << 63  # bits of a block's number; without either, it counts the slots from 1


class Store:
    """Enter it before the workers are forked."""

    def __init__(self, spill: Place, durable_place: Place, workers: int) -> None:
        self.spill, self.durable_place, self._slot_count = spill, durable_place, workers * SLOTS_FOR_A_WORKER

    def __enter__(self) -> "Store":
        shutil.rmtree(self.spill.folder, ignore_errors=True)
        with self.spill.named_in_errors():
            self.spill.folder.mkdir(parents=True)
        self._slots = _shared(self._slot_count * SLOT_BYTES).reshape(-1, SLOT_BYTES)
        # Only a slot's worker sets its flag, and only the job's own process clears it. So it needs no lock.
        self._in_use = _shared(self._slot_count)
        return self

    def __exit__(self, *_: object) -> None:
        del self._slots, self._in_use  # now, and not when the collector gets to it: a sweep runs many jobs
        shutil.rmtree(self.spill.folder, ignore_errors=True)

    def put(self, parts: Iterable[memoryview], size: int, *, is_durable: bool) -> int:
        """Write a block of `size` bytes. This runs in a worker."""
        if not is_durable and size <= SLOT_BYTES and (slot := self._free_slot()) is not None:
            self._in_use[slot], memory, reached = True, self._slots[slot].data, 0
            for part in parts:
                memory[reached : (reached := reached + len(part))] = part
            return slot + 1
        block = int.from_bytes(os.urandom(8)) >> 2 | (_DURABLE if is_durable else _FILE)
        path = self._path(block)
        with self._naming(block):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb", buffering=1 << 18) as file:
                file.writelines(parts)
        return block

    def sync(self, blocks: Iterable[int]) -> None:
        """Only now would durable blocks outlive a crash of the machine."""
        paths = [self._path(block) for block in blocks if block & _DURABLE]
        with self.durable_place.named_in_errors():
            for written in [*paths, *{parent for path in paths for parent in path.parents[:3]}]:
                durable.sync(written)

    def read(self, block: int, start: int, stop: int) -> Array:
        """Some bytes of a block. They may be a view of it."""
        if block < _FILE:
            return self._slots[block - 1, start:stop]
        content = np.empty(stop - start, np.uint8)
        with suppress(FileNotFoundError), self._path(block).open("rb") as file:
            file.seek(start)
            if file.readinto(content.data) == len(content):
                return content
        remedy = "Start again with overwrite=true" if block & _DURABLE else "Run the same command to go on"
        raise TokprepError(f"The work file {self._path(block)} was deleted or cut short. {remedy}.")

    def has(self, block: int, size: int) -> bool:
        return (path := self._path(block)).exists() and path.stat().st_size == size

    def release(self, block: int) -> None:
        """Free a temporary block. Durable ones stay until their part is finished."""
        if block < _FILE:
            self._in_use[block - 1] = False
        elif not block & _DURABLE:
            self._path(block).unlink(missing_ok=True)

    def _free_slot(self) -> int | None:
        """The lowest, so that the others' pages are never touched."""
        first = worker.number * SLOTS_FOR_A_WORKER
        return next((slot for slot in range(first, first + SLOTS_FOR_A_WORKER) if not self._in_use[slot]), None)

    def _path(self, block: int) -> Path:
        name = f"{block:016x}"
        return self.durable_place.folder / name[-2:] / name if block & _DURABLE else self.spill.folder / name

    def _naming(self, block: int) -> AbstractContextManager[None]:
        return (self.durable_place if block & _DURABLE else self.spill).named_in_errors()


def _shared(size: int) -> Array:
    return np.frombuffer(mmap.mmap(-1, max(size, 1)), np.uint8)[:size]
