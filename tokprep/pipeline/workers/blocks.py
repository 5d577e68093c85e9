"""Putting chunks into the store, where their ids stay until a shard needs them.

A block is the tokens of its chunks, then their table, then their `ChunkInfo`s. A temporary block has one chunk. A
durable one has many, and a small file beside it says which stretch of which read it holds, so that no task, and no
later start, encodes that again.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from tokprep import tables
from tokprep.hashing import fingerprint
from tokprep.inputs import Input
from tokprep.pipeline.reads import BEGINNING, Position, Read
from tokprep.pipeline.workers.cache import Chunk
from tokprep.pipeline.workers.encode import ChunkEncoder
from tokprep.pipeline.workers.read import ChunkInfo
from tokprep.runtime.store import Store
from tokprep.schema import Column, Schema
from tokprep.spec.resolved import ResolvedSource
from tokprep.tables import Array, as_bytes

REFERENCE = (Column("block", "<u8"), Column("start", "<i8"))
"""Where a document's ids are: its block, and its first token's place in that. A piece is `position` further on."""

DURABLE_BLOCK_BYTES = 64 << 20


class Block(msgspec.Struct):
    """All that a worker sends back of it."""

    number: int
    tokens: int
    entries: int
    size: int
    end: Position
    ends_in_error: bool = False
    size_limit: int | None = None  # `max_document_bytes`, if that may have decided what is damaged
    is_last: bool = False  # of its call


@dataclass
class BlockWriter:
    encoder: ChunkEncoder
    sources: Sequence[ResolvedSource]
    inputs: Sequence[Input]
    store: Store
    schema: Schema
    is_durable: bool
    sorts_by_key: bool  # so that a slice of a global shuffle is one stretch of each block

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
        blocks = list(self.blocks(read, start, enough_tokens))
        return sum(block.tokens for block in blocks), not blocks[-1].ends_in_error

    def _found_or_made(self, read: Read, start: Position, enough_tokens: float) -> Iterator[Block]:
        position = BEGINNING
        while self.is_durable and ((block := self._find(read, position)) or position < start):
            position = block.end if block else start
            if block and position > start:
                enough_tokens -= block.tokens
                yield block
        position, stops_at_damage = max(position, start), not self.sources[read.source].skips_damage
        held: list[Chunk] = []
        room = most_bytes = DURABLE_BLOCK_BYTES * self.is_durable
        for chunk in self.encoder.chunks(read, position, enough_tokens):
            held.append(chunk)
            room -= len(chunk.batch.ids) * self.schema.token_type.itemsize + chunk.batch.table.nbytes
            enough_tokens -= len(chunk.batch.ids)
            is_error = stops_at_damage and bool(chunk.info.causes)
            if room <= 0 or enough_tokens <= 0 or chunk.info.end == read.end or is_error:
                block = self._write(held)
                block.ends_in_error = is_error
                if self.is_durable and not is_error:
                    self._record(read, position, block, has_damage=any(one.info.causes for one in held))
                position, held, room = block.end, [], most_bytes
                yield block

    def _write(self, chunks: list[Chunk]) -> Block:
        table = tables.convert(tables.join([chunk.batch.table for chunk in chunks]), self.schema.table_type)
        tokens = [as_bytes(self.schema.tokens_of(chunk.batch)).data for chunk in chunks]
        infos = msgspec.msgpack.encode(
            [ChunkInfo(len(batch), *msgspec.structs.astuple(info)[1:]) for batch, info in chunks]
        )
        size, starts = sum(map(len, tokens)) + table.nbytes + len(infos), tables.offsets(table)
        table["start"] = starts[:-1]
        runs = self._by_key(tokens, table) if self.sorts_by_key else tokens
        parts = (part for some in (runs, [as_bytes(table).data, memoryview(infos)]) for part in some)
        number = self.store.put(parts, size, is_durable=self.is_durable)
        return Block(number, int(starts[-1]), len(table), size, chunks[-1].info.end)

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

    def _record(self, read: Read, start: Position, block: Block, *, has_damage: bool) -> None:
        """The block is on disk by now. If this file is lost or torn, it is made again."""
        block.size_limit = self.sources[read.source].size_limit if has_damage else None
        with self.store.kept.named_in_errors():
            (path := self._record_path(read, start)).parent.mkdir(exist_ok=True)
            path.write_bytes(msgspec.msgpack.encode(block))

    def _find(self, read: Read, start: Position) -> Block | None:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            block = msgspec.msgpack.decode(self._record_path(read, start).read_bytes(), type=Block)
            if block.size_limit in (None, self.sources[read.source].size_limit) and self.store.has(
                block.number, block.size
            ):
                return block
        return None

    def _record_path(self, read: Read, start: Position) -> Path:
        files = [(file.size, file.stamp) for file in (self.inputs[number] for number, _ in read.units)]
        name = fingerprint([msgspec.to_builtins(read), files, start, self.schema.table_type.descr])
        return self.store.kept.folder / name[-2:] / f"{name}.read"


def tables_in(block: Block, store: Store, schema: Schema) -> Iterator[tuple[Array, ChunkInfo]]:
    """The job's own process reads this much of a block."""
    table_at, table_bytes = block.tokens * schema.token_type.itemsize, block.entries * schema.table_type.itemsize
    content = store.read(block.number, table_at, block.size)
    table, first = content[:table_bytes].copy().view(schema.table_type), 0
    table["block"] = block.number
    for info in msgspec.msgpack.decode(content[table_bytes:].data, type=list[ChunkInfo]):
        yield table[first : (first := first + info.entries)], info
