"""How encoded chunks lie in a block. The block store and `cache_dir` both hold such blocks.

    | the tokens | the table of entries | a `ChunkInfo` for each chunk | the kept fields |

The job's own process reads only the two parts in the middle. The table tells it where each document's tokens and kept
fields are, and it passes that on to the workers that write the shards.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from tokprep import tables
from tokprep.batch import Batch, Column, Schema
from tokprep.pipeline.reads import Position
from tokprep.pipeline.workers.kept import lay_out
from tokprep.pipeline.workers.read import ChunkInfo, Portion
from tokprep.tables import Array, as_bytes

REFERENCE = (Column("block", "<u8"), Column("start", "<i8"))
"""Where a document's ids are: its block, and the index of its first token there. For a segment, add its `position`."""


class Chunk(NamedTuple):
    """What a worker makes of a few megabytes of input."""

    batch: Batch
    info: ChunkInfo
    unread: Portion | None = None  # As in `TextChunk`.


class Block(msgspec.Struct):
    """The description of a block, which a worker sends back in place of its bytes.

    A durable block's description is also stored, as its *receipt*, by which other runs find the block.
    """

    number: int
    tokens: int
    entries: int
    size: int  # In bytes.
    end: Position  # Where in its read the block ends.
    ends_in_error: bool = False  # Whether its last chunk has a damaged record that stops the job.
    damage_rules: str | None = None  # The settings that decide what is damage, if it has met any.
    receipt: str | None = None  # The name under which it can be found.
    unsynced_on: str | None = None  # Until it is synced: the machine and the boot on which alone it is valid.
    is_last: bool = False  # Whether the worker's call ends with this block.
    kept_bytes: int = 0

    def table_range(self, schema: Schema) -> tuple[int, int]:
        """Return the bytes at which its table starts and its `ChunkInfo`s end."""
        return self.tokens * schema.token_type.itemsize, self.size - self.kept_bytes


def lay_out_block(
    chunks: Sequence[Chunk], schema: Schema, *, by_key: bool = False
) -> tuple[Block, Iterator[memoryview]]:
    """Return the description of a block of chunks, which has no number yet, and its bytes in parts.

    With `by_key`, the documents lie in the order of their shuffle keys. A slice of a global shuffle is then one range
    of each block. The table always keeps its order.
    """
    table = tables.convert(tables.join([chunk.batch.table for chunk in chunks]), schema.table_type)
    tokens = [as_bytes(schema.tokens_of(chunk.batch)).data for chunk in chunks]
    infos = msgspec.msgpack.encode(_merged_infos(chunks))
    offsets = tables.offsets(table)
    table["start"] = offsets[:-1]
    order = np.argsort(table["key"], kind="stable") if by_key else np.arange(len(table))
    token_parts = _reordered(tokens, table, order, schema.token_type.itemsize) if by_key else tokens

    size_without_kept = sum(map(len, tokens)) + table.nbytes + len(infos)
    kept = b""
    if lines_by_entry := {entry: line for chunk in chunks for entry, line in chunk.info.kept.items()}:
        lines = [lines_by_entry.get(entry, b"") for entry in table[["input", "piece", "ordinal"]].tolist()]
        kept = lay_out(table, lines, size_without_kept, order)
    block = Block(
        number=0,
        tokens=int(offsets[-1]),
        entries=len(table),
        size=size_without_kept + len(kept),
        end=chunks[-1].info.end,
        kept_bytes=len(kept),
    )
    return block, chain(token_parts, [as_bytes(table).data, memoryview(infos), memoryview(kept)])


def tables_in(block: Block, content: Array, schema: Schema) -> list[tuple[Array, ChunkInfo]]:
    """Return the table and the info of each chunk, from the bytes in a block's `table_range`."""
    table_bytes = block.entries * schema.table_type.itemsize
    table = content[:table_bytes].copy().view(schema.table_type)
    table["block"] = block.number  # The worker did not know the number yet when it wrote the table.
    chunks = []
    for info in msgspec.msgpack.decode(content[table_bytes:].data, type=list[ChunkInfo]):
        chunks.append((table[: info.entries], info))
        table = table[info.entries :]
    return chunks


def _merged_infos(chunks: Sequence[Chunk]) -> list[ChunkInfo]:
    """Return the infos to store in a block, with those of consecutive chunks of one unit merged.

    They are merged because the job's own process spends as long on a small table as on a large one.
    """
    infos: list[ChunkInfo] = []
    for chunk in chunks:
        info = replace(chunk.info, entries=len(chunk.batch), kept={})  # Kept fields have their own part of the block.
        continues_a_unit = infos and infos[-1].end.ordinal > 0
        if continues_a_unit:
            before = infos.pop()
            annotations = before.annotations + info.annotations.shifted(before.entries)
            info = replace(info, entries=before.entries + info.entries, annotations=annotations)
        infos.append(info)
    return infos


def _reordered(tokens: list[memoryview], table: Array, order: Array, token_bytes: int) -> Iterator[memoryview]:
    """Return each document's tokens in another order, and write their new starts into the table.

    `tokens` has the bytes of each chunk.
    """
    order = order[table["length"][order] > 0]
    lengths = table["length"][order]
    old_starts = table["start"][order] * token_bytes
    table["start"][order] = np.cumsum(lengths) - lengths

    chunk_starts = np.cumsum([0, *map(len, tokens)])
    chunk_indexes = chunk_starts.searchsorted(old_starts, "right") - 1
    starts = old_starts - chunk_starts[chunk_indexes]
    stops = starts + lengths * token_bytes
    ranges = zip(chunk_indexes.tolist(), starts.tolist(), stops.tolist(), strict=True)
    return (tokens[chunk][start:stop] for chunk, start, stop in ranges)
