"""Opening a Parquet file, and finding the rows that belong to a unit."""

import threading
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import IO, Any, NamedTuple
from weakref import WeakValueDictionary

import pyarrow as pa
import pyarrow.parquet as pq

from tokprep.errors import first_line
from tokprep.inputs import Damage, Input, Unit
from tokprep.storage.streams import BLOCK_BYTES

_MOST_SLICES = 4  # each slice of a row group decodes the rows before it again
# Shuffles and mixes go back and forth between files, and a footer takes as long to parse as it has row groups.
_KEPT_FOOTERS, _KEPT_FOOTER_BYTES = 64, 4 << 20
_footers: dict[Input, "Footer"] = {}  # in the order of their last use
_alive: WeakValueDictionary[Input, "Footer"] = WeakValueDictionary()  # also those that a download holds
_lock = threading.Lock()  # downloads read footers in threads


class RowGroup(NamedTuple):
    number: int
    start: int  # in bytes
    end: int
    first_row: int
    rows: int


class Footer:
    """A file's metadata, with its row groups arranged so that a unit finds its own by bisection."""

    def __init__(self, metadata: Any, file_bytes: int) -> None:
        self.metadata = metadata
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        starts = [min(_start_of(group), file_bytes - 1) for group in groups]
        counts = [group.num_rows for group in groups]
        columns = range(len(groups)), starts, [*starts[1:], file_bytes], accumulate(counts, initial=0), counts
        self._groups = [group for group in map(RowGroup, *columns) if group.rows]
        # A footer may list its groups in any order, but these two always ascend.
        self._furthest_so_far = list(accumulate((max(group.start, group.end) for group in self._groups), max))
        self._earliest_to_come = list(accumulate((group.start for group in reversed(self._groups)), min))[::-1]

    def rows_of(self, unit: Unit, *, slice_groups: bool) -> Iterator[tuple[RowGroup, range]]:
        """The row groups that start in the unit; with `slice_groups`, a large group counts as several.

        Shuffled orders follow from this, so it may never change.
        """
        first, stop = bisect_left(self._furthest_so_far, unit.start), bisect_left(self._earliest_to_come, unit.end)
        for group in self._groups[first:stop]:
            size = group.end - group.start
            slices = min(max(size // (unit.end - unit.start), 1), _MOST_SLICES) if slice_groups else 1
            if mine := [part for part in range(slices) if unit.start <= group.start + size * part // slices < unit.end]:
                yield group, range(group.rows * mine[0] // slices, group.rows * (mine[-1] + 1) // slices)


def open_parquet(file: IO[bytes], source: Input) -> tuple[Any, Footer]:
    footer = _alive.get(source)
    try:
        parquet = pq.ParquetFile(
            file,
            metadata=footer.metadata if footer else None,
            pre_buffer=False,
            buffer_size=8 * BLOCK_BYTES if source.is_remote else BLOCK_BYTES,  # or else a whole column chunk is held
            page_checksum_verification=True,
        )
        footer = footer or Footer(parquet.metadata, source.size)
    except (pa.ArrowException, OSError) as error:
        raise Damage(f"the Parquet file is damaged, cut off or no Parquet at all ({first_line(error)})") from None
    with _lock:
        _footers.pop(source, None)
        while len(_footers) >= _KEPT_FOOTERS or _kept_bytes() > _KEPT_FOOTER_BYTES:
            del _footers[next(iter(_footers))]
        _footers[source] = footer = _alive.setdefault(source, footer)
    return parquet, footer


def start_of(column_chunk: Any) -> int:
    return column_chunk.dictionary_page_offset or column_chunk.data_page_offset


def _kept_bytes() -> int:
    return sum(footer.metadata.serialized_size for footer in _footers.values())


def _start_of(group: Any) -> int:
    return start_of(group.column(0)) if group.num_columns else 0
