"""Encodes reads into blocks, where the ids stay until a shard needs them.

A durable block has a receipt, which is named after its read and the position in it at which the block starts. The
receipt says where the block ends, and so leads to the next one. No task, and no later start, encodes those again.
"""

import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

import msgspec
from msgspec.structs import replace

from tokprep.batch import Schema
from tokprep.hashing import fingerprint
from tokprep.inputs import Input
from tokprep.jobspec.sources import ResolvedSource
from tokprep.pipeline.reads import BEGINNING, Position, Read
from tokprep.pipeline.workers.block_layout import Block, Chunk, lay_out_block
from tokprep.pipeline.workers.encode import ChunkEncoder
from tokprep.pipeline.workers.portions import StoredPortion, cut_into_portions
from tokprep.pipeline.workers.read import Portion
from tokprep.runtime.block_store import BlockStore
from tokprep.runtime.worker import Handover
from tokprep.sizes import Sizes


@dataclass(kw_only=True)
class BlockWriter:
    """Makes the blocks of a read, or finds them in the store. Each worker has its own copy."""

    encoder: ChunkEncoder
    sources: Sequence[ResolvedSource]
    inputs: Sequence[Input]
    store: BlockStore
    schema: Schema
    sizes: Sizes
    is_durable: bool
    sorts_by_key: bool  # For a global shuffle.
    _unsynced: list[Block] = field(default_factory=list)  # The blocks that this worker has made since it last synced.
    _sync_at: float = 0

    def blocks(self, read: Read, start: Position, enough_tokens: float) -> Iterator[Block | Handover]:
        """Yield a read's blocks until it ends or has given enough tokens. The first may begin before `start`.

        This worker does not learn the tokens of what it hands over. So the consumer has to cancel the call once it has
        enough.
        """
        for block in self._find_or_make(read, start, enough_tokens):
            if isinstance(block, Block):
                enough_tokens -= block.tokens
                block.is_last = enough_tokens <= 0 or block.end == read.end or block.ends_in_error
            yield block
            if block.is_last:
                return

    def encode_portion(self, stored: StoredPortion) -> Block:
        """Make the block for a portion that a worker has handed over."""
        portion = stored.take(self.store)
        chunks = []
        for chunk in self.encoder.chunks_of_portion(stored.read, portion):
            chunks.append(chunk)
            if self._ends_job(stored.read, chunk):
                break
        return self._store_block(stored.read, portion.start, chunks)

    def fill(self, read: Read, start: Position, enough_tokens: float) -> Iterator[Block | Handover]:
        """Yield the same as `blocks`, but put each block on disk first, for other machines."""
        for block in self.blocks(read, start, enough_tokens):
            if isinstance(block, Block):
                self.sync([block])
                yield block
            else:
                yield block._replace(function=self.fill_portion)

    def fill_portion(self, stored: StoredPortion) -> Block:
        block = self.encode_portion(stored)
        self.sync([block])
        return block

    def sync(self, blocks: list[Block]) -> None:
        """Make blocks valid for other machines too, and for this one after a restart."""
        unsynced = [block for block in blocks if block.unsynced_on]
        self.store.sync(block.number for block in unsynced)
        for block in unsynced:
            self._write_receipt(replace(block, unsynced_on=None))

    def _find_or_make(self, read: Read, start: Position, enough_tokens: float) -> Iterator[Block | Handover]:
        if self.is_durable:
            for block in self._stored_blocks(read, start):
                start = block.end
                enough_tokens -= block.tokens
                yield block
        yield from self._new_blocks(read, start, enough_tokens)

    def _stored_blocks(self, read: Read, start: Position) -> Iterator[Block]:
        """Yield the stored blocks that reach past `start`, as long as each begins where the one before has ended.

        Such a chain begins at the read's beginning. If that one breaks off before `start`, another may begin at `start`
        itself, where an earlier run of the job may have resumed too.
        """
        position = BEGINNING
        while True:
            if block := self._find(read, position):
                position = block.end
                if position > start:
                    yield block
            elif position < start:
                position = start
            else:
                return

    def _new_blocks(self, read: Read, start: Position, enough_tokens: float) -> Iterator[Block | Handover]:
        block_bytes = self.sizes.durable_block_bytes if self.is_durable else self.sizes.temporary_block_bytes
        chunks: list[Chunk] = []
        size = 0
        # A chunk with `unread` is the last that `encoder.chunks` yields. The outer loop restarts that at the next unit.
        while start < read.end:
            for chunk in self.encoder.chunks(read, start, enough_tokens):
                chunks.append(chunk)
                size += len(chunk.batch.ids) * self.schema.token_type.itemsize + chunk.batch.table.nbytes
                size += sum(map(len, chunk.info.kept.values()))
                enough_tokens -= len(chunk.batch.ids)
                is_last_chunk = chunk.unread or chunk.info.end == read.end or self._ends_job(read, chunk)
                if size >= block_bytes or enough_tokens <= 0 or is_last_chunk:
                    block = self._store_block(read, start, chunks)
                    start = block.end
                    chunks = []
                    size = 0
                    yield block
                if chunk.unread:
                    yield from self._hand_over(read, chunk.unread)
                    start = Position(start.unit + 1, 0)

    def _hand_over(self, read: Read, unread: Portion) -> Iterator[Handover]:
        """Cut the rest of a unit into portions, each of which any worker will make into a block."""
        least_bytes = self.encoder.chunk_bytes(read)
        most_bytes = self.sizes.durable_portion_bytes if self.is_durable else least_bytes
        is_last_unit = unread.start.unit == len(read.units) - 1
        for portion in cut_into_portions(self.sources[read.source], unread, least_bytes, most_bytes):
            stored = StoredPortion.put(self.store, read, portion)
            yield Handover(self.encode_portion, stored, is_last=portion.ends_unit and is_last_unit)

    def _ends_job(self, read: Read, chunk: Chunk) -> bool:
        """Return whether a chunk has a damaged record that its source does not skip."""
        return bool(chunk.info.annotations.causes) and not self.sources[read.source].skips_damage

    def _store_block(self, read: Read, start: Position, chunks: list[Chunk]) -> Block:
        block, parts = lay_out_block(chunks, self.schema, by_key=self.sorts_by_key)
        block.number = self.store.put(parts, block.size, is_durable=self.is_durable)
        block.ends_in_error = self._ends_job(read, chunks[-1])
        if any(chunk.info.annotations.depend_on_damage_rules for chunk in chunks):
            block.damage_rules = self.sources[read.source].damage_rules
        if self.is_durable:
            block.receipt = None if block.ends_in_error else self._receipt_name(read, start)
            block.unsynced_on = _this_boot()
            self._write_receipt(block)
            self._sync_now_and_then(block)
        return block

    def _sync_now_and_then(self, block: Block) -> None:
        """Sync about once a minute. So a short job never waits for the disk, and a power cut costs little."""
        if not self._unsynced:
            self._sync_at = time.monotonic() + self.sizes.block_sync_seconds
        self._unsynced.append(block)
        if time.monotonic() >= self._sync_at:
            self.sync(self._unsynced)
            self._unsynced = []

    def _write_receipt(self, block: Block) -> None:
        if block.receipt:
            self.store.durable.write_receipt(block.receipt, msgspec.msgpack.encode(block))

    def _find(self, read: Read, start: Position) -> Block | None:
        """Return the stored block that starts at a position, if there is one that this job can use."""
        try:
            block = msgspec.msgpack.decode(self.store.durable.read_receipt(self._receipt_name(read, start)), type=Block)
        except msgspec.DecodeError:  # The receipt is missing or torn.
            return None
        is_on_disk = block.unsynced_on in (None, _this_boot()) and self.store.durable.has(block.number, block.size)
        has_our_rules = block.damage_rules in (None, self.sources[read.source].damage_rules)
        return block if is_on_disk and has_our_rules else None

    def _receipt_name(self, read: Read, start: Position) -> str:
        files = [(self.inputs[number].size, self.inputs[number].stamp) for number, _ in read.units]
        return fingerprint([msgspec.to_builtins(read), files, start, self.schema.table_type.descr])


@cache
def _this_boot() -> str:
    """Return a name for this machine that changes when it is restarted."""
    import psutil

    return f"{socket.gethostname()} {psutil.boot_time()}"
