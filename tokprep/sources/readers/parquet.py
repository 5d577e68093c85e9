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
from tokprep.inputs import Damage, Input, Records, Unit
from tokprep.sources.fields import AUTO_KEYS, Fields
from tokprep.sources.readers.arrow import MOST_ROWS, _read_batch
from tokprep.sources.readers.arrow_sizes import dictionary_bytes
from tokprep.storage.streams import BLOCK_BYTES
from tokprep.tables import Status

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


_LIST_LEVELS = {"list", "element", "item", "array", "bag", "array_element"}


def read_parquet(file: IO[bytes], unit: Unit, fields: Fields, *, slice_groups: bool) -> Iterator[Records]:
    try:
        parquet, footer = open_parquet(file, unit.input)
        leaves = _wanted_leaves(parquet, fields)
    except Damage:
        if unit.start:  # the first unit reports it
            return
        raise
    for group, rows in footer.rows_of(unit, slice_groups=slice_groups):
        for records in _read_group(parquet, group, leaves, rows, fields):
            done = records.numbers[-1] - group.first_row if records.numbers else 0
            records.position = group.start + (group.end - group.start) * done // group.rows
            yield records


def _wanted_leaves(parquet: Any, fields: Fields) -> list[str]:
    """Within a nested column too, leave out what is not the text, unless it has another use."""
    names = parquet.schema_arrow.names
    paths = [parquet.schema.column(index).path for index in range(len(parquet.schema))]
    text_names = {*AUTO_KEYS, *(key.rpartition(".")[2].lower() for key in fields.keys)}
    leaves: list[str] = []
    for name in fields.needed_columns(names):
        below = [path for path in paths if path.startswith(name + ".")]
        texts = [
            path for path in below if [p for p in path.lower().split(".") if p not in _LIST_LEVELS][-1] in text_names
        ]
        is_whole = fields.takes_whole_columns or name in fields.other_columns(names)
        leaves += texts if texts and not is_whole else [name]
    return leaves


def _read_group(parquet: Any, group: RowGroup, leaves: list[str], rows: range, fields: Fields) -> Iterator[Records]:
    done = 0
    try:
        for batch in decode(parquet, group.number, leaves):
            start, stop = max(rows.start - done, 0), min(rows.stop - done, batch.num_rows)
            if start < stop:
                yield from _read_batch(batch.slice(start, stop - start), group.first_row + done + start, fields)
            if (done := done + batch.num_rows) >= rows.stop:
                return
        cause = "its row group ends too early"
    except (pa.ArrowException, OSError) as error:
        cause = f"its row group is damaged ({first_line(error)})"
    for start in range(max(done, rows.start), rows.stop, MOST_ROWS):
        lost = range(group.first_row + start + 1, group.first_row + min(start + MOST_ROWS, rows.stop) + 1)
        yield Records([b""] * len(lost), lost, dict.fromkeys(range(len(lost)), (Status.DAMAGED, cause)), noun="row")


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


class ColumnChunks:
    def __init__(self, unit: Unit, fields: Fields, *, slice_groups: bool) -> None:
        self._slice_groups = slice_groups
        self._unit, self._fields = unit, fields
        self._footer: Footer | None = None  # held, so that the unit's reader finds it parsed

    def __call__(self, file: IO[bytes]) -> list[range]:
        try:
            parquet, self._footer = open_parquet(file, self._unit.input)
            below = tuple(f"{leaf}." for leaf in _wanted_leaves(parquet, self._fields))
            columns = [n for n in range(len(parquet.schema)) if f"{parquet.schema.column(n).path}.".startswith(below)]
            found = self._footer.rows_of(self._unit, slice_groups=self._slice_groups)
            groups = [parquet.metadata.row_group(group.number) for group, _ in found]
            return [_bytes_of(group.column(column)) for group in groups for column in columns]
        except (Damage, pa.ArrowException, OSError, IndexError):  # the reader reports it
            return []


def _bytes_of(chunk: Any) -> range:
    return range(start_of(chunk), start_of(chunk) + chunk.total_compressed_size)
