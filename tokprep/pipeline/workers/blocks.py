"""Putting chunks into the store, where their ids stay until a shard needs them.

A block is the tokens of some chunks, then their table, then their `ChunkInfo`s, then any kept fields. A durable block
has a receipt, a small file named after the stretch that it holds of its read. So no task, and no later start, encodes
that again.
"""

import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from tokprep import tables
from tokprep.hashing import fingerprint
from tokprep.inputs import Input
from tokprep.pipeline.reads import BEGINNING, Position, Read
from tokprep.pipeline.workers.cache import Chunk
from tokprep.pipeline.workers.encode import ChunkEncoder
from tokprep.pipeline.workers.kept import lay_out
from tokprep.pipeline.workers.read import ChunkInfo, Remarks
from tokprep.runtime.store import SLOT_BYTES, Store
from tokprep.schema import Column, Schema
from tokprep.spec.resolved import ResolvedSource
from tokprep.tables import Array, as_bytes

REFERENCE = (Column("block", "<u8"), Column("start", "<i8"))
"""Where a document's ids are: its block, and its first token's place in that. Add `position` for a segment."""

SYNC_SECONDS = 60

# A block ends with the chunk that brings it to this size.
DURABLE_BLOCK_BYTES = 64 << 20
_TEMPORARY_BLOCK_BYTES = SLOT_BYTES // 3


class Block(msgspec.Struct):
    """All that a worker sends back of it."""

    number: int
    tokens: int
    entries: int
    size: int
    end: Position
    ends_in_error: bool = False
    damage_rules: str | None = None  # the settings that decide what is damage, if it has met any
    receipt: str | None = None
    unsynced_on: str | None = None  # it is sound only on this machine, and only until that is restarted
    is_last: bool = False  # of its call
    kept_bytes: int = 0  # at its end, which the job's own process does not read


@dataclass
class BlockWriter:
    encoder: ChunkEncoder
    sources: Sequence[ResolvedSource]
    inputs: Sequence[Input]
    store: Store
    schema: Schema
    is_durable: bool
    sorts_by_key: bool  # so that a slice of a global shuffle is one stretch of each block
    _unsynced: list[Block] = field(default_factory=list)  # of this worker's making
    _sync_at: float = 0

    def blocks(self, read: Read, start: Position, enough_tokens: float) -> Iterator[Block]:
        """Encode a read from `start`, or from before it, until it ends or has given enough."""
        for block in self._found_or_made(read, start, enough_tokens):
            enough_tokens -= block.tokens
            block.is_last = enough_tokens <= 0 or block.end == read.end or block.ends_in_error
            yield block
            if block.is_last:
                return

    def fill(self, read: Read, start: Position, enough_tokens: float) -> tuple[int, bool]:
        """Only see to it that the blocks are there. Gives their tokens, and whether the job can get past them."""
        tokens = 0
        for block in self.blocks(read, start, enough_tokens):
            self.sync([block])
            tokens += block.tokens
        return tokens, not block.ends_in_error

    def sync(self, blocks: list[Block]) -> None:
        """Make blocks sound for other machines too, and for this one after a restart."""
        blocks = [block for block in blocks if block.unsynced_on]
        self.store.sync(block.number for block in blocks)
        for block in blocks:
            self._write_receipt(replace(block, unsynced_on=None))

    def _found_or_made(self, read: Read, start: Position, enough_tokens: float) -> Iterator[Block]:
        for block in self._found(read, start) if self.is_durable else ():
            start, enough_tokens = block.end, enough_tokens - block.tokens
            yield block
        yield from self._made(read, start, enough_tokens)

    def _found(self, read: Read, start: Position) -> Iterator[Block]:
        """Each block names the next. They begin at the read's beginning, or where an earlier start began."""
        position = BEGINNING
        while (block := self._find(read, position)) or position < start:
            position = block.end if block else start
            if block and position > start:
                yield block

    def _made(self, read: Read, position: Position, enough_tokens: float) -> Iterator[Block]:
        stops_at_damage = not self.sources[read.source].skips_damage
        held: list[Chunk] = []
        room = most_bytes = DURABLE_BLOCK_BYTES if self.is_durable else _TEMPORARY_BLOCK_BYTES
        for chunk in self.encoder.chunks(read, position, enough_tokens):
            held.append(chunk)
            room -= len(chunk.batch.ids) * self.schema.token_type.itemsize + chunk.batch.table.nbytes
            room -= sum(map(len, chunk.info.kept.values()))
            enough_tokens -= len(chunk.batch.ids)
            is_error = stops_at_damage and bool(chunk.info.remarks.causes)
            if room <= 0 or enough_tokens <= 0 or chunk.info.end == read.end or is_error:
                block = self._write(held)
                block.ends_in_error = is_error
                if any(one.info.remarks.tell_of_damage for one in held):
                    block.damage_rules = self.sources[read.source].damage_rules
                if self.is_durable:
                    block.receipt, block.unsynced_on = None if is_error else self._name(read, position), _this_boot()
                    self._write_receipt(block)
                    self._sync_in_time(block)
                position, held, room = block.end, [], most_bytes
                yield block

    def _sync_in_time(self, block: Block) -> None:
        """A short job never waits for the disk, and a machine that goes down costs a long one about a minute."""
        if not self._unsynced:
            self._sync_at = time.monotonic() + SYNC_SECONDS
        self._unsynced.append(block)
        if time.monotonic() >= self._sync_at:
            self.sync(self._unsynced)
            self._unsynced = []

    def _write(self, chunks: list[Chunk]) -> Block:
        table = tables.convert(tables.join([chunk.batch.table for chunk in chunks]), self.schema.table_type)
        tokens = [as_bytes(self.schema.tokens_of(chunk.batch)).data for chunk in chunks]
        infos = msgspec.msgpack.encode(_infos(chunks))
        size, starts = sum(map(len, tokens)) + table.nbytes + len(infos), tables.offsets(table)
        table["start"] = starts[:-1]
        runs = self._by_key(tokens, table) if self.sorts_by_key else tokens
        kept = self._kept(chunks, table, size)
        parts = (part for some in (runs, [as_bytes(table).data, memoryview(infos), memoryview(kept)]) for part in some)
        number = self.store.put(parts, size := size + len(kept), is_durable=self.is_durable)
        return Block(number, int(starts[-1]), len(table), size, chunks[-1].info.end, kept_bytes=len(kept))

    def _kept(self, chunks: list[Chunk], table: Array, at: int) -> bytes:
        if not (kept := {entry: line for chunk in chunks for entry, line in chunk.info.kept.items()}):
            return b""
        lines = [kept.get(entry, b"") for entry in table[["input", "piece", "ordinal"]].tolist()]
        order = np.argsort(table["key"], kind="stable") if self.sorts_by_key else np.arange(len(table))
        return lay_out(table, lines, at, order)

    def _by_key(self, tokens: list[memoryview], table: Array) -> Iterator[memoryview]:
        """Each document's tokens in the order of the keys. The table keeps its order, and gets the new starts."""
        order = np.argsort(table["key"], kind="stable")
        order = order[table["length"][order] > 0]
        lengths, width = table["length"][order], self.schema.token_type.itemsize
        chunk_starts, starts = np.cumsum([0, *map(len, tokens)]), table["start"][order] * width
        owners = chunk_starts.searchsorted(starts, "right") - 1
        starts -= chunk_starts[owners]
        table["start"][order] = np.cumsum(lengths) - lengths
        places = zip(owners.tolist(), starts.tolist(), (starts + lengths * width).tolist(), strict=True)
        return (tokens[owner][start:stop] for owner, start, stop in places)

    def _write_receipt(self, block: Block) -> None:
        """If this file is lost or torn, the block is made again."""
        if block.receipt:
            with self.store.durable_place.named_in_errors():
                (path := self._receipt_path(block.receipt)).parent.mkdir(exist_ok=True)
                path.write_bytes(msgspec.msgpack.encode(block))

    def _find(self, read: Read, start: Position) -> Block | None:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            block = msgspec.msgpack.decode(self._receipt_path(self._name(read, start)).read_bytes(), type=Block)
            is_sound = block.unsynced_on in (None, _this_boot()) and self.store.has(block.number, block.size)
            if is_sound and block.damage_rules in (None, self.sources[read.source].damage_rules):
                return block
        return None

    def _name(self, read: Read, start: Position) -> str:
        files = [(file.size, file.stamp) for file in (self.inputs[number] for number, _ in read.units)]
        return fingerprint([msgspec.to_builtins(read), files, start, self.schema.table_type.descr])

    def _receipt_path(self, name: str) -> Path:
        return self.store.durable_place.folder / name[-2:] / f"{name}.read"


@cache
def _this_boot() -> str:
    import psutil

    return f"{socket.gethostname()} {psutil.boot_time()}"


def _infos(chunks: list[Chunk]) -> list[ChunkInfo]:
    """Chunks of one unit count as one, as the job's own process spends as long on a small table as on a large one."""
    infos: list[ChunkInfo] = []
    for batch, info in chunks:
        before = infos.pop() if infos and infos[-1].end[1] else ChunkInfo(0, Remarks(), 0, BEGINNING)
        remarks = before.remarks + info.remarks.moved(before.entries)
        infos.append(replace(info, entries=before.entries + len(batch), remarks=remarks, kept={}))
    return infos
