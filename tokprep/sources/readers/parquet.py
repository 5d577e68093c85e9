"""The reader for Parquet files.

A unit is a range of a file's bytes, and it takes the row groups that start in that range. Only the columns that are
needed are fetched and decoded. The decoded batches go to the Arrow reader, which takes the documents out of them.
"""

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
from tokprep.sources.readers.arrow import MAX_BATCH_ROWS, read_batch
from tokprep.sources.readers.arrow_sizes import dictionary_bytes
from tokprep.sources.readers.collector import damaged_records
from tokprep.storage.streams import BLOCK_BYTES

_MAX_SLICES_PER_GROUP = 4  # Each slice of a row group has to decode the rows before it again.
_MAX_CACHED_FOOTERS = 64
_MAX_CACHED_FOOTER_BYTES = 4 << 20
_ROWS_PER_CALL = 64  # With fewer, the calls to pyarrow cost more than decoding short rows does.
_SMALL_DICTIONARY_BYTES = 64 << 10
_MAX_BATCH_BYTES = 8 * BLOCK_BYTES
_LIST_LEVEL_NAMES = {"list", "element", "item", "array", "bag", "array_element"}  # Writers put these in a list's path.


def read(file: IO[bytes], unit: Unit, fields: Fields, *, slice_groups: bool) -> Iterator[Records]:
    """Yield the records of a unit. With `slice_groups`, several units share the rows of a large row group."""
    try:
        parquet, footer = _open(file, unit.input)
        columns = _columns_to_read(parquet, fields)
    except Damage:
        if unit.start:  # The file's first unit reports it.
            return
        raise
    column_notes = [(0, note) for note in fields.notes_on_columns(parquet.schema_arrow.names)]
    for group, rows in footer.rows_of(unit, slice_groups=slice_groups):
        for records in _read_rows(parquet, group, rows, columns, fields):
            records.notes += column_notes
            rows_read = records.numbers[-1] - group.first_row if records.numbers else 0
            records.position = group.start + group.size * rows_read // group.rows
            yield records


class ColumnChunkFinder:
    """Finds the byte ranges that `read` will need for a unit of a remote file, so that they can be prefetched."""

    def __init__(self, unit: Unit, fields: Fields, *, slice_groups: bool) -> None:
        self._unit = unit
        self._fields = fields
        self._slice_groups = slice_groups
        self._footer: Footer | None = None  # Holding it keeps it in the cache until the unit is read.

    def __call__(self, file: IO[bytes]) -> list[range]:
        try:
            parquet, self._footer = _open(file, self._unit.input)
            prefixes = tuple(f"{column}." for column in _columns_to_read(parquet, self._fields))
            leaves = [index for index, path in enumerate(_leaf_paths(parquet)) if f"{path}.".startswith(prefixes)]
            ranges = []
            for group, _ in self._footer.rows_of(self._unit, slice_groups=self._slice_groups):
                group_metadata = parquet.metadata.row_group(group.number)
                ranges += [_byte_range(group_metadata.column(leaf)) for leaf in leaves]
            return ranges
        except (Damage, pa.ArrowException, OSError, IndexError):  # `read` will meet it too, and report it.
            return []


# The footer


class RowGroup(NamedTuple):
    """Where a row group lies in its file, in bytes and in rows."""

    number: int
    start: int
    end: int  # The start of the next group, or the end of the file.
    first_row: int  # Counted from 0.
    rows: int

    @property
    def size(self) -> int:
        return self.end - self.start


class Footer:
    """A file's metadata, with its row groups arranged so that a unit finds its own by bisection."""

    def __init__(self, metadata: Any, file_bytes: int) -> None:
        self.metadata = metadata
        self._groups = _nonempty_row_groups(metadata, file_bytes)
        # Bisection needs sorted lists, and a footer may list its groups in any order. So this keeps a running maximum
        # of the groups' ends, and a running minimum of their starts that is taken from the back. Both ascend.
        last_bytes = [max(group.start, group.end) for group in self._groups]
        self._max_end_so_far = list(accumulate(last_bytes, max))
        starts_backwards = [group.start for group in reversed(self._groups)]
        self._min_start_from_here = list(accumulate(starts_backwards, min))[::-1]

    def rows_of(self, unit: Unit, *, slice_groups: bool) -> Iterator[tuple[RowGroup, range]]:
        """Yield each row group of which a unit reads any rows, with the range of those rows within the group.

        A unit takes the groups that start in it. With `slice_groups`, a group that is several units long is first cut
        into equal slices, and a unit takes the slices that start in it.

        The order of a shuffled output follows from this rule, so it must never change.
        """
        first = bisect_left(self._max_end_so_far, unit.start)
        stop = bisect_left(self._min_start_from_here, unit.end)
        for group in self._groups[first:stop]:
            slice_count = 1
            if slice_groups:
                units_in_group = group.size // (unit.end - unit.start)
                slice_count = min(max(units_in_group, 1), _MAX_SLICES_PER_GROUP)
            slice_starts = [group.start + group.size * index // slice_count for index in range(slice_count)]
            own_slices = [index for index, start in enumerate(slice_starts) if unit.start <= start < unit.end]
            if own_slices:
                start_row = group.rows * own_slices[0] // slice_count
                stop_row = group.rows * (own_slices[-1] + 1) // slice_count
                yield group, range(start_row, stop_row)


def _nonempty_row_groups(metadata: Any, file_bytes: int) -> list[RowGroup]:
    listed = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    starts = [min(_group_start(group), file_bytes - 1) for group in listed]
    ends = [*starts[1:], file_bytes]
    groups = []
    first_row = 0
    for number, group in enumerate(listed):
        if group.num_rows:
            groups.append(RowGroup(number, starts[number], ends[number], first_row, group.num_rows))
        first_row += group.num_rows
    return groups


def _group_start(group: Any) -> int:
    return _byte_range(group.column(0)).start if group.num_columns else 0


def _byte_range(column_chunk: Any) -> range:
    start = column_chunk.dictionary_page_offset or column_chunk.data_page_offset
    return range(start, start + column_chunk.total_compressed_size)


class _FooterCache:
    """The footers that were used last, and any other that is still in use. Download threads share the cache.

    Shuffles and mixes go back and forth between files, and a footer with many row groups is slow to parse.
    """

    def __init__(self) -> None:
        self._recent: dict[Input, Footer] = {}  # The least recently used comes first.
        self._in_use: WeakValueDictionary[Input, Footer] = WeakValueDictionary()
        self._lock = threading.Lock()

    def get(self, file: Input) -> Footer | None:
        return self._in_use.get(file)

    def put(self, file: Input, footer: Footer) -> Footer:
        """Mark a footer as just used. Return it, or the equal one that another thread has put there meanwhile."""
        with self._lock:
            self._recent.pop(file, None)
            while self._is_full():
                oldest = next(iter(self._recent))
                del self._recent[oldest]
            footer = self._in_use.setdefault(file, footer)
            self._recent[file] = footer
        return footer

    def _is_full(self) -> bool:
        cached_bytes = sum(footer.metadata.serialized_size for footer in self._recent.values())
        return len(self._recent) >= _MAX_CACHED_FOOTERS or cached_bytes > _MAX_CACHED_FOOTER_BYTES


_footers = _FooterCache()


def _open(file: IO[bytes], source: Input) -> tuple[Any, Footer]:
    """Return a `ParquetFile` and its footer, which is parsed only if it is not in the cache."""
    footer = _footers.get(source)
    try:
        parquet = pq.ParquetFile(
            file,
            metadata=footer.metadata if footer else None,
            pre_buffer=False,
            # Without a buffer size, pyarrow holds a whole column chunk in memory.
            buffer_size=8 * BLOCK_BYTES if source.is_remote else BLOCK_BYTES,
            page_checksum_verification=True,
        )
        footer = footer or Footer(parquet.metadata, source.size)
    except (pa.ArrowException, OSError) as error:
        raise Damage(f"the Parquet file is damaged, cut off or no Parquet at all ({first_line(error)})") from None
    return parquet, _footers.put(source, footer)


# Choosing and decoding columns


def _columns_to_read(parquet: Any, fields: Fields) -> list[str]:
    """Return the dotted paths of the columns to decode.

    If a nested column is needed only for its text, just the leaves that may hold the text are decoded. For a list of
    messages, that is `messages.list.element.content` and not `messages.list.element.role`.
    """
    names = parquet.schema_arrow.names
    leaf_paths = _leaf_paths(parquet)
    text_names = {*AUTO_KEYS, *(key.rpartition(".")[2].lower() for key in fields.keys)}
    columns: list[str] = []
    for name in fields.needed_columns(names):
        leaves = [path for path in leaf_paths if path.startswith(f"{name}.")]
        text_leaves = [path for path in leaves if _innermost_field(path) in text_names]
        is_needed_whole = fields.takes_whole_columns or name in fields.other_columns(names)
        if text_leaves and not is_needed_whole:
            columns += text_leaves
        else:
            columns.append(name)
    return columns


def _leaf_paths(parquet: Any) -> list[str]:
    return [parquet.schema.column(index).path for index in range(len(parquet.schema))]


def _innermost_field(leaf_path: str) -> str:
    """Return the last field name in a leaf's path, in lower case. The names that writers add for lists are ignored.

    >>> _innermost_field("page.Text.list.element"), _innermost_field("item.list.element")
    ('text', '')
    """
    field_names = [name for name in leaf_path.lower().split(".") if name not in _LIST_LEVEL_NAMES]
    return field_names[-1] if field_names else ""


def _read_rows(parquet: Any, group: RowGroup, rows: range, columns: list[str], fields: Fields) -> Iterator[Records]:
    """Yield the records of some rows of a group. After damage, each remaining row gets a damaged entry."""
    rows_decoded = 0
    try:
        for batch in _decode_group(parquet, group.number, columns):
            start = max(rows.start - rows_decoded, 0)
            stop = min(rows.stop - rows_decoded, batch.num_rows)
            if start < stop:
                rows_before = group.first_row + rows_decoded + start
                yield from read_batch(batch.slice(start, stop - start), rows_before, fields)
            rows_decoded += batch.num_rows
            if rows_decoded >= rows.stop:
                return
        cause = "its row group ends too early"
    except (pa.ArrowException, OSError) as error:
        cause = f"its row group is damaged ({first_line(error)})"
    first_lost = max(rows_decoded, rows.start)
    lost_numbers = range(group.first_row + first_lost + 1, group.first_row + rows.stop + 1)
    for start in range(0, len(lost_numbers), MAX_BATCH_ROWS):
        yield damaged_records(lost_numbers[start : start + MAX_BATCH_ROWS], cause, "row")


def _decode_group(parquet: Any, group_number: int, columns: list[str]) -> Iterator[Any]:
    """Decode a row group, and yield it as Arrow batches.

    A batch ends at every multiple of `rows_per_batch`, which is the number of rows that take about `BLOCK_BYTES` by
    the footer's figures. It also ends early if its decoded rows would take over `_MAX_BATCH_BYTES`.

    A row's decoded size is not known in advance, so a batch is decoded in small *pieces*, each from one call to
    pyarrow. The first piece has one row, and each piece's size decides how many rows the next one has.

    Damage loses the whole batch in which it is found, so the output of `on_error=skip` depends on where batches end.
    """
    group = parquet.metadata.row_group(group_number)
    rows_per_batch = _rows_per_block(group.num_rows, group.total_byte_size)
    pieces: list[Any] = []
    pieces_bytes = 0
    rows_decoded = 0
    for piece in parquet.iter_batches(batch_size=1, row_groups=[group_number], columns=columns, use_threads=False):
        piece_bytes, max_next_rows = _measure(piece)
        if pieces and pieces_bytes + piece_bytes > _MAX_BATCH_BYTES:
            yield _join_and_clear(pieces)
            pieces_bytes = 0
        pieces.append(piece)
        pieces_bytes += piece_bytes
        rows_decoded += len(piece)
        if rows_decoded % rows_per_batch == 0:
            yield _join_and_clear(pieces)
            pieces_bytes = 0
        rows_left_in_batch = rows_per_batch - rows_decoded % rows_per_batch
        next_rows = min(_rows_per_block(len(piece), piece_bytes), max_next_rows, rows_left_in_batch)
        parquet.reader.set_batch_size(next_rows)
    if pieces:
        yield _join_and_clear(pieces)


def _measure(piece: Any) -> tuple[int, int]:
    """Return the bytes of some decoded rows without their dictionaries, and the most rows to decode next."""
    total_bytes = piece.get_total_buffer_size()
    shared_bytes = sum(map(dictionary_bytes, piece.columns)) if total_bytes > _SMALL_DICTIONARY_BYTES else 0
    # A column of Arrow's dictionary type stays encoded, and each call copies its whole dictionary. So make few calls.
    max_next_rows = MAX_BATCH_ROWS if shared_bytes > _SMALL_DICTIONARY_BYTES else _ROWS_PER_CALL
    return total_bytes - shared_bytes, max_next_rows


def _join_and_clear(pieces: list[Any]) -> Any:
    """Join pieces into one batch, and empty the list so that their memory is freed while the batch is read."""
    batch = pa.concat_batches(pieces) if len(pieces) > 1 else pieces[0]
    pieces.clear()
    return batch


def _rows_per_block(rows: int, total_bytes: int) -> int:
    """Return how many rows take about `BLOCK_BYTES`, if `rows` of them take `total_bytes`."""
    return min(max(rows * BLOCK_BYTES // max(total_bytes, 1), 1), MAX_BATCH_ROWS)
