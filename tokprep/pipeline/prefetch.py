"""Has the workers encode a source ahead of its turn, and yields the tables of its chunks in order.

How far ahead they go is a guess, which affects only the time and the space that a job takes.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokprep.pipeline.machine import Machine
from tokprep.pipeline.reads import PendingRead
from tokprep.pipeline.workers.block_layout import Block, tables_in
from tokprep.pipeline.workers.read import Annotations, ChunkInfo
from tokprep.runtime.pool import Call, Group
from tokprep.tables import EMPTY, Array

# These are assumed until the first chunk has come. They err towards reading too little.
_GUESSED_TOKENS_PER_BYTE = 1
_GUESSED_TOKENS_PER_RECORD = 100

_MARGIN = 1.1  # A call asks for this many times the tokens that seem to be needed.

# A read up to this size is assigned to a worker at once, so that its download can start early. For a larger one, the
# wait for the first bytes hardly matters, so it is better left to whichever worker is free first.
_MOST_EARLY_BYTES = 256 << 20


@dataclass(frozen=True)
class Demand:
    """An estimate of the most that later stages will ask of a source."""

    tokens: float = math.inf
    records: float = math.inf
    extra_records: int = 0  # Records that are needed on top of `tokens`.

    def in_tokens(self, tokens_per_record: float) -> float:
        return min(self.tokens + self.extra_records * tokens_per_record, self.records * tokens_per_record)


class ReadAheadLimits(NamedTuple):
    """How much of a source may be under way."""

    calls: int
    bytes: float  # In blocks that wait for their turn.


class ChunkPrefetcher:
    """Yields the chunks of one pass over a source.

    Args:
        machine: Has the workers and the blocks.
        reads: What is left of the pass.
        input_bytes: The size of the whole pass.
        demand: Reading ahead stops where this is probably met.
        limits: The limits on reading ahead.
        on_unsynced: Is called with each durable block that may not be on disk yet.
    """

    def __init__(
        self,
        machine: Machine,
        reads: Iterator[PendingRead],
        input_bytes: int,
        demand: Demand,
        limits: ReadAheadLimits,
        on_unsynced: Callable[[Block], None],
    ) -> None:
        self.tokens = 0  # In the chunks that were yielded.
        self.blocks: list[int] = []  # The blocks of those chunks. The caller takes them out, and releases them.
        self._machine = machine
        self._reads = reads
        self._input_bytes = input_bytes
        self._demand = demand
        self._on_unsynced = on_unsynced
        self._most_calls = limits.calls
        if machine.downloads:
            # A call's download starts while it is still queued for its worker. So, for the downloads to keep ahead of
            # the encoding, one more call is queued for each, except for the call whose result is awaited.
            self._most_calls += limits.calls - 1
        self._group = Group(
            max_waiting_bytes=limits.bytes,
            size_of=lambda block: block.size,
            discard=lambda block: machine.store.release(block.number),
        )
        self._records = 0
        self._next_read = next(reads, None)
        self._first_byte = self._next_read.first_byte if self._next_read else 0
        self._reached_byte = self._first_byte
        # The reads under way, in order. One has no call if its last call had enough tokens before the read's end.
        self._calls: deque[tuple[PendingRead, Call | None]] = deque()
        self._ready_chunks: Iterator[tuple[Array, Annotations]] = iter(())
        self._start_calls(most_calls=1)  # Further calls wait until the first chunk is asked for.

    @property
    def fraction(self) -> float:
        """How much of the pass's input has been yielded."""
        return self._reached_byte / max(self._input_bytes, 1)

    def next(self) -> tuple[Array, Annotations] | None:
        """Return the next chunk, or None at the end.

        The table is empty if the wait was broken off, because a later stage has a result to collect.
        """
        pool = self._machine.pool
        while (chunk := next(self._ready_chunks, None)) is None:
            self._start_calls(self._most_calls)
            if not self._calls:
                return None
            pending, call = self._calls.popleft()
            call = call or self._call(pending)
            if not pool.wait(call):
                self._calls.appendleft((pending, call))
                return EMPTY, Annotations()
            block: Block = pool.next(call)
            if block.end != pending.read.end:
                rest_of_read = pending._replace(start=block.end)
                self._calls.appendleft((rest_of_read, None if block.is_last else call))
            self._receive(pending, block)
        return chunk

    def close(self) -> None:
        """Cancel the calls that are under way."""
        for _, call in self._calls:
            if call:
                self._machine.pool.cancel(call)
        self._calls.clear()

    def _receive(self, pending: PendingRead, block: Block) -> None:
        """Read the tables of a block that a worker has made, and make its chunks the next to be returned."""
        store = self._machine.store
        schema = self._machine.schema
        content = store.read(block.number, *block.table_range(schema))
        chunks = tables_in(block, content, schema)
        self._ready_chunks = self._count_and_yield(pending, chunks)
        if block.unsynced_on:
            self._on_unsynced(block)
        if block.tokens or block.kept_bytes:
            self.blocks.append(block.number)
        else:  # Nothing will refer to this block. It is freed now, as a strict filter may make many such in one step.
            store.release(block.number)

    def _count_and_yield(
        self, pending: PendingRead, chunks: list[tuple[Array, ChunkInfo]]
    ) -> Iterator[tuple[Array, Annotations]]:
        """Yield a block's chunks from the read's start on. A block that was found in the store may begin earlier."""
        for table, info in chunks:
            if info.end <= pending.start:
                continue
            skipped = _entries_before_start(pending, table)
            self._reached_byte = pending.first_byte + info.reached_bytes
            self.tokens += int(table["length"][skipped:].sum())
            self._records += len(table) - skipped
            yield table[skipped:], info.annotations.shifted(-skipped) if skipped else info.annotations

    def _start_calls(self, most_calls: int) -> None:
        """Start calls for the next reads, until `most_calls` are under way or they will probably meet the demand."""
        while self._next_read and len(self._calls) < most_calls:
            bytes_ahead = self._next_read.first_byte - self._reached_byte
            bytes_needed = self._tokens_left() / self._tokens_per_byte()
            if self._calls and bytes_ahead >= bytes_needed:
                return
            self._calls.append((self._next_read, self._call(self._next_read)))
            self._next_read = next(self._reads, None)

    def _call(self, pending: PendingRead) -> Call:
        """Ask a worker to encode a read, until its end or until it has given the tokens that are probably needed.

        A call asks for at least as many tokens as have come so far. So if the guess was too low, the total doubles.
        """
        machine = self._machine
        enough_tokens = max(self._tokens_left() * _MARGIN, self.tokens, machine.sizes.least_tokens_per_call)
        # With `early_bytes`, the call goes to a worker that is still busy, which starts to download it meanwhile.
        early_bytes = pending.size if machine.downloads and pending.size <= _MOST_EARLY_BYTES else 0
        machine.prepare_to_encode(pending.read)
        encode = machine.block_writer.blocks
        return machine.pool.iterate(
            self._group, encode, pending.read, pending.start, enough_tokens, early_bytes=early_bytes
        )

    def _tokens_left(self) -> float:
        tokens_per_record = (self.tokens + 1) / self._records if self._records else _GUESSED_TOKENS_PER_RECORD
        return self._demand.in_tokens(tokens_per_record) - self.tokens

    def _tokens_per_byte(self) -> float:
        bytes_read = self._reached_byte - self._first_byte
        return (self.tokens + 1) / bytes_read if bytes_read else _GUESSED_TOKENS_PER_BYTE


def _entries_before_start(pending: PendingRead, table: Array) -> int:
    """Count the entries of a chunk that come before the start of a read."""
    unit_index, ordinal = pending.start
    if not ordinal:
        return 0
    number, piece = pending.read.units[unit_index]
    earlier = np.flatnonzero((table["input"] == number) & (table["piece"] == piece) & (table["ordinal"] < ordinal))
    return int(earlier[-1]) + 1 if len(earlier) else 0
