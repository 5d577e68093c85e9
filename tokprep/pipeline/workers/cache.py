"""`cache_dir` keeps chunks for later jobs, as they come from the tokenizer.

Each chunk is a durable block with a receipt. A receipt is named after the unit in which its chunk starts, and not
after the read. So it also serves a job that shuffles the units, or divides them otherwise. Nothing is synced: the
receipt has a checksum, and a block that does not match it is a miss.
"""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from tokprep import tables
from tokprep.batch import Schema
from tokprep.errors import log
from tokprep.hashing import fingerprint
from tokprep.inputs import Input
from tokprep.pipeline.reads import Position, Read
from tokprep.pipeline.workers.block_layout import REFERENCE, Block, Chunk, lay_out_block, tables_in
from tokprep.pipeline.workers.kept import KEPT_REFERENCE
from tokprep.pipeline.workers.read import ChunkInfo, EntryId
from tokprep.runtime.block_store import BlockFolder
from tokprep.storage.labelled_folders import LabelledFolder
from tokprep.tables import Array


class _Receipt(msgspec.Struct):
    block: Block  # Its positions count from the chunk's first unit.
    units: str  # The fingerprint of all units of which the chunk has entries.
    checksum: str


class Cache:
    """The cache of one job.

    Args:
        folder: The user's `cache_dir`.
        keys: For each source, a fingerprint of all that decides its chunks except for the inputs. None if its chunks
            cannot be cached.
        inputs: The job's inputs.
        schema: The columns that a chunk has when it comes from the tokenizer.
    """

    def __init__(self, folder: Path, keys: Sequence[str | None], inputs: Sequence[Input], schema: Schema) -> None:
        self._blocks = BlockFolder(LabelledFolder(folder, "the cache", "cache_dir"))
        self._keys = keys
        self._inputs = inputs
        self._chunk_schema = schema
        self._block_schema = schema.plus(REFERENCE).plus(KEPT_REFERENCE)
        self._is_writable = True

    def get(self, read: Read, start: Position) -> Chunk | None:
        """Return the chunk of a read that begins at `start`, if the cache has it."""
        try:
            receipt = msgspec.msgpack.decode(self._blocks.read_receipt(self._name(read, start)), type=_Receipt)
            block = receipt.block
            end = Position(start.unit + block.end.unit, block.end.ordinal)
            if receipt.units != self._fingerprint(read, start, end) or not self._blocks.has(block.number, block.size):
                return None
            content = self._blocks.read(block.number, 0, block.size)
        except (OSError, msgspec.DecodeError):
            return None
        if content is None or receipt.checksum != _checksum(block, [content.data]):
            return None

        table_start, table_stop = block.table_range(self._block_schema)
        ((table, info),) = tables_in(block, content[table_start:table_stop], self._block_schema)
        tokens = content[:table_start].view(self._chunk_schema.token_type)
        batch = self._chunk_schema.batch_of(tokens, tables.convert(table, self._chunk_schema.table_type))
        info = replace(self._shifted(info, read, start, sign=1), kept=_kept_lines(table, content))
        return Chunk(batch, info)

    def put(self, read: Read, start: Position, chunk: Chunk) -> None:
        """Keep the chunk of a read that begins at `start`. If that fails, warn once and keep no more."""
        if not (self._is_writable and self._keys[read.source]):
            return
        relative_chunk = Chunk(chunk.batch, self._shifted(chunk.info, read, start, sign=-1))
        block, part_iterator = lay_out_block([relative_chunk], self._block_schema)
        parts = list(part_iterator)
        try:
            block.number = self._blocks.put(parts)
            receipt = _Receipt(block, self._fingerprint(read, start, chunk.info.end), _checksum(block, parts))
            self._blocks.write_receipt(self._name(read, start), msgspec.msgpack.encode(receipt))
        except OSError as error:
            self._is_writable = False
            folder = self._blocks.root.folder
            log.warning(
                f"Cannot write to the cache in {folder} ({error.strerror}). The job goes on without it, and its output "
                "is not affected. To speed up later jobs, choose another cache_dir."
            )

    def _name(self, read: Read, start: Position) -> str:
        """Return the name of the receipt for the chunk at `start`. It depends on the chunk's first unit alone."""
        return self._fingerprint(read, start, end=Position(start.unit, 1))

    def _fingerprint(self, read: Read, start: Position, end: Position) -> str:
        """Hash all that decides the entries from `start` up to `end`."""
        stop_unit = end.unit + 1 if end.ordinal else end.unit
        units = read.units[start.unit : stop_unit]
        files = [msgspec.to_builtins(self._inputs[number]) for number, _ in units]
        return fingerprint(
            [self._keys[read.source], files, units, read.share.stride, read.share.held_out_only, start.ordinal]
        )

    def _shifted(self, info: ChunkInfo, read: Read, start: Position, sign: int) -> ChunkInfo:
        """Make a chunk's positions count from its read's start (`sign=1`), or from its own first unit (`sign=-1`)."""
        earlier_units = read.units[: start.unit]
        earlier_bytes = sum(read.share.unit(self._inputs, unit_id).size for unit_id in earlier_units)
        end = Position(info.end.unit + sign * len(earlier_units), info.end.ordinal)
        return replace(info, reached_bytes=info.reached_bytes + sign * earlier_bytes, end=end)


def _checksum(block: Block, parts: Sequence[memoryview]) -> str:
    """Hash a block's description and its bytes."""
    digest = xxhash.xxh3_128(msgspec.msgpack.encode(block))
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _kept_lines(table: Array, content: Array) -> dict[EntryId, bytes]:
    """Return the lines of kept fields in a block, by entry."""
    with_lines = table[np.flatnonzero(table["kept_bytes"])]
    entries = with_lines[["input", "piece", "ordinal"]].tolist()
    ranges = with_lines[["kept_at", "kept_bytes"]].tolist()
    return {
        entry: content[start : start + size].tobytes() for entry, (start, size) in zip(entries, ranges, strict=True)
    }
