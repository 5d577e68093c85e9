"""`cache_dir`, which keeps chunks for later jobs as they come from the tokenizer."""

import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from tokprep.batch import Batch
from tokprep.errors import log
from tokprep.hashing import fingerprint
from tokprep.inputs import Input
from tokprep.pipeline.reads import Position, Read
from tokprep.pipeline.workers.read import ChunkInfo
from tokprep.schema import Schema
from tokprep.tables import as_bytes


class Chunk(NamedTuple):
    """What a worker makes of a few megabytes of input."""

    batch: Batch
    info: ChunkInfo


class _Header(msgspec.Struct):
    info: ChunkInfo  # counted from the chunk's first unit, so that it serves any read that has the same units
    units: str  # the fingerprint of all that it holds


class Cache:
    """An entry is a checksum, then its header, table and tokens. One that does not check out is a miss."""

    def __init__(self, folder: Path, keys: Sequence[str | None], inputs: Sequence[Input], schema: Schema) -> None:
        """`keys` has, for each source that may be cached, all that decides its chunks but the inputs."""
        self._folder, self._keys, self._inputs, self._schema = folder, keys, inputs, schema
        self._writable = True

    def get(self, read: Read, start: Position) -> Chunk | None:
        content = np.empty(0, np.uint8)
        with suppress(OSError):
            content = np.fromfile(self._path(read, start), np.uint8)
        if len(content) <= 24 or xxhash.xxh3_128_digest(content[16:].data) != content[:16].tobytes():
            return None
        table_at = 24 + int(content[16:24].view("<u8")[0])
        header = msgspec.msgpack.decode(content[24:table_at].data, type=_Header)
        info = self._moved(header.info, read, start[0], 1)
        if header.units != self._fingerprint(read, start, info.end):
            return None
        table, tokens = np.split(content[table_at:].copy(), [info.entries * self._schema.table_type.itemsize])
        return Chunk(
            self._schema.batch_of(tokens.view(self._schema.token_type), table.view(self._schema.table_type)), info
        )

    def put(self, read: Read, start: Position, chunk: Chunk) -> None:
        if not (self._writable and self._keys[read.source]):
            return
        info, units = self._moved(chunk.info, read, start[0], -1), self._fingerprint(read, start, chunk.info.end)
        header = msgspec.msgpack.encode(_Header(info, units))
        arrays = (as_bytes(array).data for array in (chunk.batch.table, self._schema.tokens_of(chunk.batch)))
        content = b"".join([len(header).to_bytes(8, "little"), header, *arrays])
        path = self._path(read, start)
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

    def _path(self, read: Read, start: Position) -> Path:
        name = self._fingerprint(read, start, (start[0], 1))
        return self._folder / name[:2] / f"{name}.chunk"

    def _fingerprint(self, read: Read, start: Position, end: Position) -> str:
        units = read.units[start[0] : end[0] + bool(end[1])]
        files = [msgspec.to_builtins(self._inputs[number]) for number, _ in units]
        return fingerprint(
            [self._keys[read.source], files, units, read.share.stride, read.share.held_out_only, start[1]]
        )

    def _moved(self, info: ChunkInfo, read: Read, units: int, sign: int) -> ChunkInfo:
        before = sum(read.share.unit(self._inputs, unit_id).size for unit_id in read.units[:units])
        end = info.end[0] + sign * units, info.end[1]
        return replace(info, reached_bytes=info.reached_bytes + sign * before, end=end)
