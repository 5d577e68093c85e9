"""A *block* is some bytes that one worker writes and any process of the job can read. A 64-bit number names it.

A temporary block lies in shared memory, or in a file once that is full. A durable block is a file in the output
folder, which outlives a crash and which other machines can see.
"""

import mmap
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from tokprep.errors import TokprepError
from tokprep.runtime import worker
from tokprep.storage import durable, fencing
from tokprep.storage.byte_ranges import read_range
from tokprep.storage.labelled_folders import LabelledFolder
from tokprep.tables import Array

NO_BLOCK = 0
SLOT_BYTES = 8 << 20

# A block's number has one of these bits if it is a file. Otherwise it counts the slots of shared memory, from 1.
_TEMPORARY_FILE = 1 << 62
_DURABLE_FILE = 1 << 63


@dataclass(frozen=True)
class BlockFolder:
    """Blocks as files, and *receipts*: small files through which a later process finds a block by a name."""

    root: LabelledFolder
    number_bit: int = _DURABLE_FILE

    def new_number(self) -> int:
        random_bits = int.from_bytes(os.urandom(8)) >> 2  # The top two bits stay free for `number_bit`.
        return random_bits | self.number_bit

    def put(self, parts: Iterable[memoryview]) -> int:
        """Write a new block, and return its number."""
        block = self.new_number()
        path = self.path(block)
        with self.root.named_in_errors():
            fencing.make_folder(path.parent)
            with path.open("xb", buffering=1 << 18) as file:
                file.writelines(parts)
        return block

    def read(self, block: int, start: int, stop: int) -> Array | None:
        """Return a range of a block's bytes, or None if its file is missing or too short."""
        with suppress(FileNotFoundError):
            content = read_range(self.path(block), start, stop)
            if len(content) == stop - start:
                return content
        return None

    def has(self, block: int, size: int) -> bool:
        path = self.path(block)
        return path.exists() and path.stat().st_size == size

    def sync(self, blocks: Iterable[int]) -> None:
        """Make blocks outlive a crash of the machine."""
        paths = [self.path(block) for block in blocks]
        # A new name lasts only once its folder is synced. The two folders above a block may be new too.
        folders = {folder for path in paths for folder in path.parents[:3]}
        with self.root.named_in_errors():
            for path in [*paths, *folders]:
                durable.sync(path)

    def write_receipt(self, name: str, content: bytes) -> None:
        """Write a receipt. It is not synced, so a reader has to expect that it may be missing or torn."""
        path = self._receipt_path(name)
        with self.root.named_in_errors():
            fencing.make_folder(path.parent)
            path.write_bytes(content)

    def read_receipt(self, name: str) -> bytes:
        """Return a receipt's content, which is empty if there is none."""
        with suppress(FileNotFoundError):
            return self._receipt_path(name).read_bytes()
        return b""

    def path(self, block: int) -> Path:
        name = f"{block:016x}"
        return self.root.folder / name[-2:] / name

    def _receipt_path(self, name: str) -> Path:
        return self.root.folder / name[-2:] / f"{name}.read"


class BlockStore:
    """All blocks of a job on one machine. Enter it before the workers are forked."""

    def __init__(
        self, spill: LabelledFolder, durable_root: LabelledFolder, workers: int, slots_per_worker: int
    ) -> None:
        """`spill` is the folder for temporary files, both of blocks and of other stages. It is removed at the end.

        Each run uses a new subfolder of it, because an earlier run may only have stalled, and could still write.
        """
        self.spill = spill / uuid.uuid4().hex[:8]
        self.durable = BlockFolder(durable_root)
        self._temporary = BlockFolder(self.spill, _TEMPORARY_FILE)
        self._slots_per_worker = slots_per_worker
        self._slot_count = workers * slots_per_worker

    def __enter__(self) -> Self:
        for earlier_run in self.spill.folder.parent.glob("*"):
            fencing.remove(earlier_run)
        with self.spill.named_in_errors():
            fencing.make_folder(self.spill.folder)
        self._slots = _shared_memory(self._slot_count * SLOT_BYTES).reshape(-1, SLOT_BYTES)
        # Only a slot's worker sets its flag, and only the block's last reader clears it. So it needs no lock.
        self._in_use = _shared_memory(self._slot_count)
        return self

    def __exit__(self, *_: object) -> None:
        del self._slots, self._in_use  # A sweep runs many jobs, so the memory must not wait for the garbage collector.
        fencing.remove(self.spill.folder)
        with suppress(OSError):  # The folder stays if a later run is using it.
            self.spill.folder.parent.rmdir()

    def put(self, parts: Iterable[memoryview], size: int, *, is_durable: bool) -> int:
        """Write a block of `size` bytes, and return its number. This runs in a worker."""
        if is_durable:
            return self.durable.put(parts)
        slot = self._free_slot() if size <= SLOT_BYTES else None
        if slot is None:
            return self._temporary.put(parts)
        self._in_use[slot] = True
        memory = self._slots[slot].data
        start = 0
        for part in parts:
            memory[start : start + len(part)] = part
            start += len(part)
        return slot + 1

    def reserve(self) -> int:
        """Return the number of a new temporary block, which several workers may then fill with `write_piece`."""
        return self._temporary.new_number()

    def write_piece(self, block: int, offset: int, content: memoryview) -> None:
        """Write some bytes of a reserved block."""
        path = self._temporary.path(block)
        with self.spill.named_in_errors():
            fencing.make_folder(path.parent)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.seek(offset)
                file.write(content)

    def sync(self, blocks: Iterable[int]) -> None:
        """Flush durable blocks to disk, so that they outlive a crash of the machine. Other blocks are ignored."""
        self.durable.sync(block for block in blocks if block & _DURABLE_FILE)

    def read(self, block: int, start: int, stop: int) -> Array:
        """Return a range of a block's bytes. It may be a view, which is valid until the block is released."""
        if block < _TEMPORARY_FILE:
            return self._slots[block - 1, start:stop]
        folder = self.durable if block & _DURABLE_FILE else self._temporary
        content = folder.read(block, start, stop)
        if content is None:
            remedy = "Start again with overwrite=true" if folder is self.durable else "Run the same command to go on"
            raise TokprepError(f"The work file {folder.path(block)} was deleted or cut short. {remedy}.")
        return content

    def release(self, block: int) -> None:
        """Free a temporary block. Durable ones stay until their part is finished."""
        if block < _TEMPORARY_FILE:
            self._in_use[block - 1] = False
        elif not block & _DURABLE_FILE:
            self._temporary.path(block).unlink(missing_ok=True)

    def _free_slot(self) -> int | None:
        """Return this worker's lowest free slot, or None. Higher slots then take no memory until they are needed."""
        first = worker.number * self._slots_per_worker
        return next((slot for slot in range(first, first + self._slots_per_worker) if not self._in_use[slot]), None)


def _shared_memory(size: int) -> Array:
    return np.frombuffer(mmap.mmap(-1, max(size, 1)), np.uint8)[:size]
