"""Decoding a row group in bounded memory.

The footer gives encoded sizes only, and a dictionary, a shared prefix or a run of short rows can hide any amount of
text. So a few rows are decoded at a time, and fewer still once they have turned out long.
"""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from tokprep.sources.readers.decoded_size import dictionary_bytes
from tokprep.storage.streams import BLOCK_BYTES

MOST_ROWS = 4096

_FEW_ROWS = 64  # any fewer, and the calls cost more than short rows do
_SMALL_DICTIONARY_BYTES = 64 << 10
_MOST_HELD_BYTES = 8 * BLOCK_BYTES


def decode(parquet: Any, number: int, leaves: list[str]) -> Iterator[Any]:
    """Batches of a block's worth of encoded rows, or less where those are too large to hold.

    Damage loses the whole batch that it is found in, so the output of `on_error=skip` depends on where they end.
    """
    group = parquet.metadata.row_group(number)
    step = _rows_per_block(group.num_rows, group.total_byte_size)
    held: list[Any] = []
    held_bytes = done = 0
    for batch in parquet.iter_batches(1, [number], leaves, use_threads=False):
        size, most_rows = _measure(batch)
        if held_bytes + size > _MOST_HELD_BYTES:
            yield from _release(held)
        held_bytes = held_bytes + size if held else size
        held.append(batch)
        if (done := done + len(batch)) % step == 0:
            yield from _release(held)
        parquet.reader.set_batch_size(min(_rows_per_block(len(batch), size), most_rows, step - done % step))
    yield from _release(held)


def _measure(batch: Any) -> tuple[int, int]:
    """The bytes that its rows take, and how many rows to risk next."""
    size = batch.get_total_buffer_size()
    # A column of Arrow's dictionary type stays encoded, but each batch costs a copy of the whole dictionary.
    shared = sum(map(dictionary_bytes, batch.columns)) if size > _SMALL_DICTIONARY_BYTES else 0
    return size - shared, MOST_ROWS if shared > _SMALL_DICTIONARY_BYTES else _FEW_ROWS


def _release(held: list[Any]) -> Iterator[Any]:
    if held:
        joined = pa.concat_batches(held) if len(held) > 1 else held[0]
        held.clear()
        yield joined


def _rows_per_block(rows: int, size: int) -> int:
    return min(max(rows * BLOCK_BYTES // max(size, 1), 1), MOST_ROWS)
