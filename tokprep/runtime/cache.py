"""The token cache, which keeps chunks for later jobs."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from tokprep.errors import log
from tokprep.runtime.chunk import Chunk, Note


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
                    return Chunk.from_bytes(content[start:].copy(), entries, id_type, note)
        return None

    def put(self, key: str, chunk: Chunk) -> None:
        if not self._writable:
            return
        header = msgspec.msgpack.encode((key, len(chunk.batch), chunk.batch.ids.dtype.str, chunk.note))
        content = b"".join([len(header).to_bytes(8, "little"), header, *(part.data for part in chunk.as_bytes())])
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
