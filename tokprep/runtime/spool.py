"""Chunks in files: the spool, through which workers hand them over, and the cache, which keeps them for later jobs."""

import os
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from tokprep.batch import ENTRY, Batch
from tokprep.errors import log


class Note(msgspec.Struct, kw_only=True):
    """What a chunk has beside its batch."""

    causes: dict[int, tuple[str, str]] = {}  # by entry: what its number counts, and what is wrong with it
    consumed: int = 0  # input bytes of its task, up to its end
    resume_at: tuple[int, int] | None = None  # the unit of its task and the ordinal that follow; None at the end


@dataclass
class Chunk:
    batch: Batch
    note: Note


@dataclass(frozen=True)
class Spooled:
    """A chunk on its way. Only this much is pickled."""

    path: Path
    entries: int
    id_type: str
    note: Note

    @classmethod
    def put(cls, folder: Path, chunk: Chunk) -> "Spooled":
        path = folder / uuid.uuid4().hex
        with path.open("wb") as file:
            file.write(chunk.batch.table.view(np.uint8).data)
            file.write(chunk.batch.ids.data)
        return cls(path, len(chunk.batch), chunk.batch.ids.dtype.str, chunk.note)

    def take(self) -> Chunk:
        content = np.fromfile(self.path, np.uint8)
        self.path.unlink()
        return Chunk(_batch(content, self.entries, self.id_type), self.note)


class Cache:
    """An entry is a checksum, then its key, shape and note, then its batch. One that does not check out is a miss."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writable = True

    def get(self, key: str) -> Chunk | None:
        with suppress(OSError):
            content = np.fromfile(self._path(key), np.uint8)
            if len(content) > 24 and xxhash.xxh3_128_digest(content[16:].data) == content[:16].tobytes():
                start = 24 + int(content[16:24].view("<u8")[0])
                kind = tuple[str, int, str, Note]
                stored_key, entries, id_type, note = msgspec.msgpack.decode(content[24:start].data, type=kind)
                if stored_key == key:
                    return Chunk(_batch(content[start:].copy(), entries, id_type), note)
        return None

    def put(self, key: str, chunk: Chunk) -> None:
        if not self._writable:
            return
        header = msgspec.msgpack.encode((key, len(chunk.batch), chunk.batch.ids.dtype.str, chunk.note))
        content = b"".join(
            [len(header).to_bytes(8, "little"), header, chunk.batch.table.tobytes(), chunk.batch.ids.data]
        )
        path = self._path(key)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                file.writelines([xxhash.xxh3_128_digest(content), content])
            os.replace(draft, path)
        except OSError as error:
            self._writable = False
            log.warning(f"Cannot write to the cache in {self._folder} ({error.strerror}). The job goes on without.")
            with suppress(OSError):
                draft.unlink()

    def _path(self, key: str) -> Path:
        return self._folder / key[:2] / f"{key}.chunk"


def _batch(content: np.ndarray, entries: int, id_type: str) -> Batch:
    split = entries * ENTRY.itemsize
    return Batch(content[split:].view(id_type), content[:split].view(ENTRY))
