"""The tables of a source's chunks in order, with the workers as far ahead as is of use."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from tokprep.pipeline.reads import Placed, Position, Read
from tokprep.pipeline.workers.blocks import Block
from tokprep.pipeline.workers.read import ChunkInfo, Remarks
from tokprep.runtime.pool import Call, Group, Pool
from tokprep.runtime.store import Store
from tokprep.schema import Schema
from tokprep.tables import EMPTY, Array

_GUESS_TOKENS_PER_BYTE, _GUESS_TOKENS_PER_RECORD = 1, 100  # so as to read too little, until the first chunk tells
_MARGIN, _LEAST_TOKENS = 1.1, 10_000
_MOST_EARLY_BYTES = 256 << 20  # a longer read hardly feels its first wait, and is better left to whoever is free


@dataclass(frozen=True)
class Demand:
    """About the most that will be asked of a source. It only steers the reading ahead."""

    tokens: float = math.inf
    records: float = math.inf
    extra_records: int = 0  # beyond those tokens

    def in_tokens(self, per_record: float) -> float:
        return min(self.tokens + self.extra_records * per_record, self.records * per_record)


class Limits(NamedTuple):
    """Of the reading ahead."""

    calls: int
    bytes: float  # in blocks that wait for their turn
    downloads: bool = False  # then about twice the calls are begun, as a worker downloads for those that wait


class Prefetcher:
    def __init__(
        self,
        pool: Pool,
        encode: Callable[[Read, Position, float], Iterator[Block]],
        store: Store,
        schema: Schema,
        reads: Iterator[Placed],
        input_bytes: int,
        demand: Demand,
        limits: Limits,
        on_unsynced: Callable[[Block], None],
    ) -> None:
        self._pool, self._encode, self._store, self._schema = pool, encode, store, schema
        self._reads, self._input_bytes, self._demand, self._downloads = reads, input_bytes, demand, limits.downloads
        self._most_calls = 2 * limits.calls - 1 if limits.downloads else limits.calls
        self._on_unsynced = on_unsynced
        self._group = Group(limits.bytes, lambda block: block.size, lambda block: store.release(block.number))
        self._next_read = next(reads, None)
        self._first_byte = self._reached_byte = self._next_read.first_byte if self._next_read else 0
        self.tokens = self._records = 0
        self._calls: deque[tuple[Placed, Call | None]] = deque()  # None where a call stopped short of its read's end
        self._chunks: Iterator[tuple[Array, Remarks]] = iter(())
        self.blocks: list[int] = []  # that were handed on, and not yet claimed by whoever releases them
        self._read_ahead(most_calls=1)  # a source or a file that is not yet due gets no more

    @property
    def fraction(self) -> float:
        return self._reached_byte / max(self._input_bytes, 1)

    def next(self) -> tuple[Array, Remarks] | None:
        """The table is empty if the wait was broken off, as a later stage has something to see to."""
        while (chunk := next(self._chunks, None)) is None:
            self._read_ahead(self._most_calls)
            if not self._calls:
                return None
            placed, call = self._calls.popleft()
            if not self._pool.wait(call := call or self._call(placed)):
                self._calls.appendleft((placed, call))
                return EMPTY, Remarks()
            block: Block = self._pool.next(call)
            if block.end != placed.read.end:
                self._calls.appendleft((placed._replace(start=block.end), None if block.is_last else call))
            self._chunks = self._chunks_from(placed, list(_tables_in(block, self._store, self._schema)))
            if block.unsynced_on:
                self._on_unsynced(block)
            if block.tokens or block.kept_bytes:
                self.blocks.append(block.number)
            else:  # nothing will refer to it, and a strict filter may make many such before a step ends
                self._store.release(block.number)
        return chunk

    def close(self) -> None:
        for _, call in self._calls:
            if call:
                self._pool.cancel(call)
        self._calls.clear()

    def _chunks_from(self, placed: Placed, chunks: list[tuple[Array, ChunkInfo]]) -> Iterator[tuple[Array, Remarks]]:
        for table, info in chunks:
            if info.end > placed.start:
                table, remarks = _from(placed, table, info)
                self._reached_byte = placed.first_byte + info.reached_bytes
                self.tokens += int(table["length"].sum())
                self._records += len(table)
                yield table, remarks

    def _read_ahead(self, most_calls: int) -> None:
        while (placed := self._next_read) and len(self._calls) < most_calls:
            if self._calls and placed.first_byte - self._reached_byte >= self._tokens_left() / self._tokens_per_byte():
                return
            self._calls.append((placed, self._call(placed)))
            self._next_read = next(self._reads, None)

    def _call(self, placed: Placed) -> Call:
        """A worker stops when it has made enough. Should that be too little, each new call at least doubles it."""
        enough = max(self._tokens_left() * _MARGIN, self.tokens, _LEAST_TOKENS)
        early_bytes = placed.size if self._downloads and placed.size <= _MOST_EARLY_BYTES else 0
        return self._pool.iterate(self._group, self._encode, placed.read, placed.start, enough, early_bytes=early_bytes)

    def _tokens_left(self) -> float:
        per_record = (self.tokens + 1) / self._records if self._records else _GUESS_TOKENS_PER_RECORD
        return self._demand.in_tokens(per_record) - self.tokens

    def _tokens_per_byte(self) -> float:
        read = self._reached_byte - self._first_byte
        return (self.tokens + 1) / read if read else _GUESS_TOKENS_PER_BYTE


def _tables_in(block: Block, store: Store, schema: Schema) -> Iterator[tuple[Array, ChunkInfo]]:
    """All that this process reads of a block. A worker cannot know the block's number while it writes the table."""
    table_at, table_bytes = block.tokens * schema.token_type.itemsize, block.entries * schema.table_type.itemsize
    content = store.read(block.number, table_at, block.size - block.kept_bytes)
    table, first = content[:table_bytes].copy().view(schema.table_type), 0
    table["block"] = block.number
    for info in msgspec.msgpack.decode(content[table_bytes:].data, type=list[ChunkInfo]):
        yield table[first : (first := first + info.entries)], info


def _from(placed: Placed, table: Array, info: ChunkInfo) -> tuple[Array, Remarks]:
    """Leave out what precedes the start, which a block that was found in the store may hold."""
    if not placed.start[1]:
        return table, info.remarks
    number, piece = placed.read.units[placed.start[0]]
    before = np.flatnonzero(
        (table["input"] == number) & (table["piece"] == piece) & (table["ordinal"] < placed.start[1])
    )
    first = int(before[-1]) + 1 if len(before) else 0
    return table[first:], info.remarks.moved(-first)
