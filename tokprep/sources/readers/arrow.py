"""Parquet and Arrow. Only the columns that are needed are fetched and decoded."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa

from tokprep.errors import TokprepError, few, first_line
from tokprep.inputs import Damage, Note, Records
from tokprep.sources.fields import Fields, NoField
from tokprep.sources.readers.arrow_sizes import dictionary_bytes, in_blocks
from tokprep.sources.readers.collector import Collector, finish_batch
from tokprep.sources.where import Comparison, Incomparable
from tokprep.storage.streams import BLOCK_BYTES
from tokprep.tables import Array, Status


def read_arrow(file: IO[bytes], fields: Fields, *, is_stream: bool) -> Iterator[Records]:
    file.seek(0)
    try:
        reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        yield from read_batches(batches, reader.schema.names, fields)
    except (pa.ArrowException, OSError) as error:
        raise Damage(f"the Arrow data is damaged or cut off ({first_line(error)}), so the rest is lost") from None


def read_batches(batches: Iterable[Any], columns: list[str], fields: Fields, done: int = 0) -> Iterator[Records]:
    """`done` rows come before them."""
    names = fields.needed_columns(columns)
    for batch in (batch.select(names) for batch in batches):
        for start in range(0, batch.num_rows, MOST_ROWS):
            yield from _read_batch(batch.slice(start, MOST_ROWS), done + start, fields)
        done += batch.num_rows


def _read_batch(batch: Any, done: int, fields: Fields) -> Iterator[Records]:
    for block in in_blocks(batch):
        yield _to_records(block, done, fields)
        done += block.num_rows


def _to_records(batch: Any, done: int, fields: Fields) -> Records:
    numbers = range(done + 1, done + 1 + batch.num_rows)
    plain = fields.plain_keys and (fields.keys == ["auto"] or fields.keys[0] in batch.schema.names)
    if plain and not fields.filters and (texts := _plain_texts(batch.column(0), fields)) is not None:
        records = Records(texts, numbers, noun="row", notes=[(0, Note("field", batch.schema.names[0]))])
        return _finish(records, batch, fields)
    passing = _passing(batch, fields.filters)
    found = by_column(batch, numbers, passing, fields)
    return _finish(found, batch, fields) if found else _by_row(batch, numbers, passing, fields)


def _finish(records: Records, batch: Any, fields: Fields) -> Records:
    names = batch.schema.names
    return finish_batch(records, fields, lambda keys: _python_rows(batch.select([key for key in keys if key in names])))


def _by_row(batch: Any, numbers: range, passing: Array, fields: Fields) -> Records:
    collector = Collector(fields, "row")
    for number, passes, row in zip(numbers, passing, _python_rows(batch), strict=True):
        if passes:
            collector.add(number, fields.of_row(row))
        else:
            collector.skip(number, Status.FILTERED)
    return collector.take()


def _passing(batch: Any, filters: list[Any]) -> Array:
    """The rows that a data set card's filters keep."""
    if not filters:
        return np.ones(batch.num_rows, bool)
    from pyarrow.parquet import filters_to_expression

    numbered = pa.Table.from_batches([batch]).append_column("\0place", pa.array(range(batch.num_rows)))
    try:
        return np.isin(np.arange(batch.num_rows), numbered.filter(filters_to_expression(filters))["\0place"])
    except (pa.ArrowException, ValueError) as error:
        raise TokprepError(
            f"The filters of the data set's card cannot be applied: {first_line(error)}. "
            "Read its files with source.path=hf://datasets/... and source.where."
        ) from None


def _python_rows(batch: Any) -> list[dict[str, Any]]:
    """The strings of a row that has invalid UTF-8 come as bytes."""
    try:
        return batch.to_pylist()
    except UnicodeDecodeError:
        if batch.num_rows == 1:
            return [{name: batch[name].cast(_with_bytes(batch[name].type))[0].as_py() for name in batch.schema.names}]
        return [_python_rows(batch.slice(place, 1))[0] for place in range(batch.num_rows)]
    except OverflowError:
        raise TokprepError(
            f"One of the columns {few(batch.schema.names)} has a date outside the years 1 to 9999. "
            "Take it out of source.keep and source.where."
        ) from None


def _with_bytes(kind: Any) -> Any:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_bytes(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(_with_bytes(kind.value_type))
    if pa.types.is_dictionary(kind):
        return _with_bytes(kind.value_type)
    return pa.large_binary() if kind in (pa.string(), pa.large_string(), pa.string_view()) else kind


def _plain_texts(column: Any, fields: Fields) -> list[bytes] | None:
    """The texts, if the column is nothing but sound strings."""
    if column.null_count or not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return None
    try:
        column.validate(full=True)
    except pa.ArrowInvalid:
        return None
    texts = column.view(pa.binary() if pa.types.is_string(column.type) else pa.large_binary()).to_pylist()
    return texts if max(map(len, texts), default=0) <= fields.max_bytes else None


MOST_ROWS = 4096


class _Unusual(Exception):
    pass


def by_column(batch: Any, numbers: range, passing: Array, fields: Fields) -> Records | None:
    """None, if the batch has to be read row by row."""
    if type(fields).documents is not Fields.documents:  # it takes something else than text out of a record
        return None
    try:
        _check_strings(batch)
        rows = batch.to_struct_array()
        if fields.condition:
            passing = passing & fields.condition.of_many(lambda comparison: _compare(rows, comparison))
        pieces, owners = _pieces(rows, passing, fields)
        has_text = np.bincount(owners, minlength=len(rows)) > 0
        texts, entries = _documents(pieces, owners, len(rows), fields)
        first = int(has_text.argmax())
        first_row = batch.slice(first, 1).to_pylist()[0]
    except (_Unusual, NoField, Incomparable, OverflowError, pa.ArrowException):
        return None
    places = np.cumsum(entries) - entries
    records = Records(texts, np.repeat(np.arange(numbers.start, numbers.stop), entries).tolist(), noun="row")
    for status, mask in ((Status.FILTERED, ~passing), (Status.NULL, passing & ~has_text)):
        records.skips |= dict.fromkeys(places[mask].tolist(), (status, ""))
    if has_text.any():  # among sound rows, only the first has notes
        collector = Collector(fields, "row")
        collector.add(numbers[first], first_row)
        records.notes = [(int(places[first]), note) for _, note in collector.take().notes]
    return records


def _check_strings(batch: Any) -> None:
    """Arrow validates all that a slice shares with its neighbours, so a nested column is copied first."""
    for column in batch.columns:
        if dictionary_bytes(column) > BLOCK_BYTES:
            raise _Unusual
        (pa.concat_arrays([column]) if column.type.num_fields else column).validate(full=True)


def _compare(column: Any, comparison: Comparison) -> Array:
    """Each distinct value is compared once, and by Python's rules."""
    for key in comparison.path:
        if not pa.types.is_struct(column.type) or (place := column.type.get_field_index(key)) < 0:
            raise _Unusual
        column = column.flatten()[place]
    coded = _decoded(column).dictionary_encode(null_encoding="encode")
    return np.fromiter(map(comparison.holds_for, coded.dictionary.to_pylist()), bool)[_to_numpy(coded.indices)]


def _pieces(rows: Any, passing: Array, fields: Fields) -> tuple[Any, Array]:
    """The strings under the text keys, in order, and the row of each."""
    rows, owners = _where(rows, np.arange(len(rows)), passing)
    found = [_strings(rows, owners, path, fields) for path in fields.paths]
    if len(found) == 1:
        return found[0]
    owners = np.concatenate([some for _, some in found])
    order = np.argsort(owners, kind="stable")
    return pa.concat_arrays([strings for strings, _ in found]).take(_to_arrow(order)), owners[order]


def _strings(column: Any, owners: Array, path: list[str], fields: Fields) -> tuple[Any, Array]:
    if (column := _decoded(column)).null_count:
        column, owners = _where(column, owners, _to_numpy(column.is_valid().cast(pa.uint8())) > 0)
    kind = column.type
    if pa.types.is_struct(kind):
        keys, path = fields.next_keys(kind.names, path)
        if kind.names.count(keys[0]) > 1 or (len(keys) > 1 and _decoded(column.field(keys[0])).null_count):
            raise _Unusual
        return _strings(column.field(keys[0]), owners, path, fields)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return _strings(column.flatten(), np.repeat(owners, _to_numpy(column.value_lengths())), path, fields)
    if path or kind not in (pa.string(), pa.large_string(), pa.string_view()):
        raise _Unusual
    return column.cast(pa.large_binary()), owners


def _documents(pieces: Any, owners: Array, rows: int, fields: Fields) -> tuple[list[bytes], Array]:
    """The text of each entry, and how many entries each row has. A row without pieces has an empty one."""
    import pyarrow.compute as pc  # It is slow to import.

    sizes = _to_numpy(pc.binary_length(pieces))
    row_sizes = np.bincount(owners, sizes, rows)
    if row_sizes.max(initial=0) > fields.max_bytes:
        raise _Unusual
    if len(fields.keys) > 1:
        pieces, owners = _where(pieces, owners, sizes > 0)
    elif fields.join is not None:
        pieces, owners = _where(pieces, owners, row_sizes[owners] > 0)
    counts, entries = np.bincount(owners, minlength=rows), np.ones(rows, np.int64)
    if fields.join is None:
        entries = np.maximum(counts, 1)
        counts = np.repeat(np.minimum(counts, 1), entries)
    if (counts != 1).any():
        groups = pa.LargeListArray.from_arrays(_to_arrow(np.concatenate([[0], np.cumsum(counts)])), pieces)
        pieces = pc.binary_join(groups, _scalar(fields.join or b""))
    return pieces.to_pylist(), entries


def _where(column: Any, owners: Array, mask: Array) -> tuple[Any, Array]:
    return (column, owners) if mask.all() else (column.filter(_to_arrow(mask).cast(pa.bool_())), owners[mask])


def _decoded(column: Any) -> Any:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _to_numpy(numbers: Any) -> Array:
    return np.from_dlpack(numbers)


def _to_arrow(numbers: Array) -> Any:
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers.astype(np.int64))])


def _scalar(value: bytes) -> Any:
    buffers = [None, pa.py_buffer(np.array([0, len(value)], np.int64)), pa.py_buffer(value)]
    return pa.Array.from_buffers(pa.large_binary(), 1, buffers)[0]
