"""The reader for Arrow files, and for the Arrow batches that Parquet files and `datasets` give.

A batch is cut into slices of about a megabyte, called blocks. Each is read in the fastest of three ways that applies:

1. A column of valid strings without nulls is taken as it is.
2. `read_by_column` follows nested fields, and applies conditions and joins, with operations on whole columns.
3. `read_by_row` gives each row to `Fields.documents` as a dict. It handles everything, including all damage.

All three give the same records.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokprep.errors import TokprepError, few, first_line
from tokprep.inputs import Damage, Note, Records
from tokprep.sources.fields import Fields, NoField
from tokprep.sources.readers.arrow_sizes import dictionary_bytes, in_blocks
from tokprep.sources.readers.collector import Collector, add_kept_fields
from tokprep.sources.where import Comparison, Incomparable
from tokprep.storage.streams import BLOCK_BYTES
from tokprep.tables import Array, Status

MAX_BATCH_ROWS = 4096

_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())


def read(file: IO[bytes], fields: Fields, *, is_stream: bool) -> Iterator[Records]:
    """Yield the records of a file in Arrow's stream format, or else in its file format (Feather)."""
    file.seek(0)
    try:
        if is_stream:
            reader = pa.ipc.open_stream(file)
            batches = reader
        else:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from read_batches(batches, reader.schema.names, fields)
    except (pa.ArrowException, OSError) as error:
        raise Damage(f"the Arrow data is damaged or cut off ({first_line(error)}), so the rest is lost") from None


def read_batches(batches: Iterable[Any], columns: list[str], fields: Fields, rows_before: int = 0) -> Iterator[Records]:
    """Yield the records of consecutive batches of any size, which have the given columns."""
    needed_columns = fields.needed_columns(columns)
    column_notes = [(0, note) for note in fields.notes_on_columns(columns)]
    for whole_batch in batches:
        batch = whole_batch.select(needed_columns)
        for start in range(0, batch.num_rows, MAX_BATCH_ROWS):
            for records in read_batch(batch.slice(start, MAX_BATCH_ROWS), rows_before + start, fields):
                records.notes += column_notes
                yield records
        rows_before += batch.num_rows


def read_batch(batch: Any, rows_before: int, fields: Fields) -> Iterator[Records]:
    """Yield the records of a batch that has only the columns of `fields.needed_columns`, in that order."""
    for block in in_blocks(batch):
        numbers = range(rows_before + 1, rows_before + 1 + block.num_rows)
        yield _read_block(block, numbers, fields)
        rows_before += block.num_rows


def _read_block(block: Any, numbers: range, fields: Fields) -> Records:
    records = _read_plain_column(block, numbers, fields)
    if records is None:
        passes_filters = _apply_filters(block, fields.filters)
        records = read_by_column(block, numbers, passes_filters, fields)
        if records is None:
            return read_by_row(block, numbers, passes_filters, fields)

    def parse_columns(names: tuple[str, ...]) -> list[dict[str, Any]]:
        columns = block.select([name for name in names if name in block.schema.names])
        return list(map(_json_parser(pa.struct(columns.schema)), _python_rows(columns)))

    add_kept_fields(records, fields, parse_columns)
    return records


def _apply_filters(batch: Any, filters: list[Any]) -> Array:
    """Return a mask of the rows that the filters in a data set's card keep."""
    if not filters:
        return np.ones(batch.num_rows, bool)
    from pyarrow.parquet import filters_to_expression

    index_column = "\0index"  # No real column has this name.
    table = pa.Table.from_batches([batch]).append_column(index_column, pa.array(range(batch.num_rows)))
    try:
        kept_indices = table.filter(filters_to_expression(filters))[index_column]
    except (pa.ArrowException, ValueError) as error:
        raise TokprepError(
            f"The filters of the data set's card cannot be applied: {first_line(error)}. "
            "Read its files with source.path=hf://datasets/... and source.where."
        ) from None
    return np.isin(np.arange(batch.num_rows), kept_indices)


# A column of plain strings


def _read_plain_column(batch: Any, numbers: range, fields: Fields) -> Records | None:
    """Return the strings of the first column as they are, or None if there is anything more to do or to report."""
    if not fields.plain_keys or fields.filters:
        return None
    is_top_level_field = fields.keys == ["auto"] or fields.keys[0] in batch.schema.names
    column = batch.column(0)
    is_string = pa.types.is_string(column.type)
    if not is_top_level_field or column.null_count or not (is_string or pa.types.is_large_string(column.type)):
        return None
    try:
        column.validate(full=True)  # This checks the UTF-8.
    except pa.ArrowInvalid:
        return None
    texts = column.view(pa.binary() if is_string else pa.large_binary()).to_pylist()
    if max(map(len, texts), default=0) > fields.max_bytes:
        return None
    return Records(texts, numbers, noun="row", notes=[(0, Note("field", batch.schema.names[0]))])


# Row by row


def read_by_row(batch: Any, numbers: range, passes_filters: Array, fields: Fields) -> Records:
    """Turn each row into a dict, and take its documents and its kept fields."""
    collector = Collector(fields, "row")
    parse_json = _json_parser(pa.struct(batch.schema))
    for number, passes, row in zip(numbers, passes_filters, _python_rows(batch), strict=True):
        if passes:
            collector.add(number, parse_json(fields.of_row(row)))
        else:
            collector.skip(number, Status.FILTERED)
    return collector.take()


def _python_rows(batch: Any) -> list[dict[str, Any]]:
    """Return a batch's rows as dicts. In a row that has invalid UTF-8, all strings come as bytes."""
    try:
        return batch.to_pylist()
    except UnicodeDecodeError:
        if batch.num_rows > 1:
            return [_python_rows(batch.slice(index, 1))[0] for index in range(batch.num_rows)]
        row = {}
        for name in batch.schema.names:
            column = batch[name]
            row[name] = column.cast(_with_bytes_for_strings(column.type))[0].as_py()
        return [row]
    except OverflowError:
        raise TokprepError(
            f"One of the columns {few(batch.schema.names)} has a date outside the years 1 to 9999. "
            "Take it out of source.keep and source.where."
        ) from None


def _json_parser(data_type: Any) -> Callable[[Any], Any]:
    """Return a function that parses whatever has Arrow's JSON type within a value. pyarrow gives those as strings.

    `datasets` picks that type for values whose shape varies, such as a tool call's arguments.
    """
    if isinstance(data_type, pa.JsonType):
        return _parse_json
    if pa.types.is_struct(data_type):
        parsers = {field.name: _json_parser(field.type) for field in data_type}
        if any(parse is not _unchanged for parse in parsers.values()):
            return lambda value: value and {key: parsers[key](item) for key, item in value.items()}
    elif hasattr(data_type, "value_field") and not pa.types.is_map(data_type):  # It is some kind of list.
        parse_item = _json_parser(data_type.value_type)
        if parse_item is not _unchanged:
            return lambda value: value and list(map(parse_item, value))
    return _unchanged


def _parse_json(value: str | bytes | None) -> Any:
    """Parse a value of the JSON type. Arrow does not check those, so one that is no JSON stays the text that it is."""
    try:
        return value and json.loads(value)
    except (ValueError, RecursionError):
        return value


def _unchanged(value: Any) -> Any:
    return value


def _with_bytes_for_strings(data_type: Any) -> Any:
    """Return the Arrow type that has binary values wherever this one has strings."""
    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(_with_bytes_for_strings(field.type)) for field in data_type])
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        return pa.large_list(_with_bytes_for_strings(data_type.value_type))
    if pa.types.is_dictionary(data_type):
        return _with_bytes_for_strings(data_type.value_type)
    return pa.large_binary() if data_type in _STRING_TYPES or isinstance(data_type, pa.JsonType) else data_type


# Column by column


class _NeedsRows(Exception):
    """The batch has something that only `read_by_row` handles."""


class _Values(NamedTuple):
    """An Arrow array of values from within a batch, and the index of the row that each comes from."""

    array: Any
    rows: Array

    def where(self, mask: Array) -> "_Values":
        if mask.all():
            return self
        return _Values(self.array.filter(_to_arrow(mask).cast(pa.bool_())), self.rows[mask])


def read_by_column(batch: Any, numbers: range, passes_filters: Array, fields: Fields) -> Records | None:
    """Take the documents out of a batch with operations on whole columns. Return None if it has to be read by row.

    The texts of all rows are first gathered in one flat array, and then joined by row:

        rows        {"text": ["a", "b"]}, {"text": None}, {"text": ["c"]}
        texts       "a" of row 0, "b" of row 0, "c" of row 2
        entries     "a+b", "" (skipped as null), "c"
    """
    if type(fields).documents is not Fields.documents:  # A subclass takes something other than text out of a record.
        return None
    if _json_parser(pa.struct(batch.schema)) is not _unchanged:
        return None
    row_count = batch.num_rows
    passes = passes_filters
    try:
        _check_strings(batch)
        structs = batch.to_struct_array()
        if fields.condition:
            passes = passes & fields.condition.test_batch(lambda comparison: _compare(structs, comparison))
        texts = _texts_of_rows(_Values(structs, np.arange(row_count)).where(passes), fields)
        entries, entries_per_row = _join_by_row(texts, row_count, fields)
        has_text = np.bincount(texts.rows, minlength=row_count) > 0
        first_with_text = int(has_text.argmax())
        first_record = batch.slice(first_with_text, 1).to_pylist()[0]
    except (_NeedsRows, NoField, Incomparable, OverflowError, pa.ArrowException):
        return None

    entry_numbers = np.repeat(np.arange(numbers.start, numbers.stop), entries_per_row)
    records = Records(entries, entry_numbers.tolist(), noun="row")
    first_entries = np.cumsum(entries_per_row) - entries_per_row
    records.skips |= dict.fromkeys(first_entries[~passes].tolist(), (Status.FILTERED, ""))
    records.skips |= dict.fromkeys(first_entries[passes & ~has_text].tolist(), (Status.NULL, ""))
    # Reading by row would note which field holds the text, at the first row that has any. Get the same notes here.
    if has_text.any():
        collector = Collector(fields, "row")
        collector.add(numbers[first_with_text], first_record)
        records.notes = [(int(first_entries[first_with_text]), note) for _, note in collector.take().notes]
    return records


def _check_strings(batch: Any) -> None:
    """Raise an error if a batch has invalid UTF-8, or a dictionary that is too large to check for every block."""
    for column in batch.columns:
        if dictionary_bytes(column) > BLOCK_BYTES:
            raise _NeedsRows
        # Arrow validates all that a slice of a nested column shares with other slices. A copy shares nothing.
        is_nested = column.type.num_fields > 0
        own_values = pa.concat_arrays([column]) if is_nested else column
        own_values.validate(full=True)


def _compare(structs: Any, comparison: Comparison) -> Array:
    """Return a mask of the rows that pass a comparison. Each distinct value is compared once, by Python's rules."""
    column = structs
    for key in comparison.path:
        field_index = column.type.get_field_index(key) if pa.types.is_struct(column.type) else -1
        if field_index < 0:
            raise _NeedsRows
        column = column.flatten()[field_index]
    encoded = _without_dictionary(column).dictionary_encode(null_encoding="encode")
    result_by_value = np.fromiter(map(comparison.holds_for, encoded.dictionary.to_pylist()), bool)
    return result_by_value[_to_numpy(encoded.indices)]


def _texts_of_rows(structs: _Values, fields: Fields) -> _Values:
    """Return the strings under all text keys, ordered by row and then by key."""
    texts_by_key = [_texts_under(structs, path, fields) for path in fields.paths]
    if len(texts_by_key) == 1:
        return texts_by_key[0]
    strings = pa.concat_arrays([texts.array for texts in texts_by_key])
    rows = np.concatenate([texts.rows for texts in texts_by_key])
    order = np.argsort(rows, kind="stable")
    return _Values(strings.take(_to_arrow(order)), rows[order])


def _texts_under(values: _Values, path: list[str], fields: Fields) -> _Values:
    """Return the strings at the end of a path, as binary values. Nulls are left out, and lists are flattened."""
    values = _Values(_without_dictionary(values.array), values.rows)
    if values.array.null_count:
        is_valid = _to_numpy(values.array.is_valid().cast(pa.uint8())) > 0
        values = values.where(is_valid)
    array, rows = values
    data_type = array.type

    if pa.types.is_struct(data_type):
        keys, rest = fields.next_keys(data_type.names, path)
        if data_type.names.count(keys[0]) > 1:
            raise _NeedsRows
        child = array.field(keys[0])
        if len(keys) > 1 and _without_dictionary(child).null_count:  # Some rows have to try the next key.
            raise _NeedsRows
        return _texts_under(_Values(child, rows), rest, fields)
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type):
        item_rows = np.repeat(rows, _to_numpy(array.value_lengths()))
        return _texts_under(_Values(array.flatten(), item_rows), path, fields)
    if path or data_type not in _STRING_TYPES:
        raise _NeedsRows
    return _Values(array.cast(pa.large_binary()), rows)


def _join_by_row(texts: _Values, row_count: int, fields: Fields) -> tuple[list[bytes], Array]:
    """Return the text of each entry, and the number of entries of each row. A row without text has one empty entry."""
    import pyarrow.compute as pc  # It is slow to import.

    text_bytes = _to_numpy(pc.binary_length(texts.array))
    row_bytes = np.bincount(texts.rows, text_bytes, row_count)
    if row_bytes.max(initial=0) > fields.max_bytes:
        raise _NeedsRows
    # Empty texts are dropped where `Fields.documents` drops them.
    if len(fields.keys) > 1:
        texts = texts.where(text_bytes > 0)
    elif fields.join is not None:
        texts = texts.where(row_bytes[texts.rows] > 0)

    texts_per_row = np.bincount(texts.rows, minlength=row_count)
    if fields.join is None:
        entries_per_row = np.maximum(texts_per_row, 1)
        texts_per_entry = np.repeat(np.minimum(texts_per_row, 1), entries_per_row)
    else:
        entries_per_row = np.ones(row_count, np.int64)
        texts_per_entry = texts_per_row
    if (texts_per_entry == 1).all():
        return texts.array.to_pylist(), entries_per_row
    offsets = np.concatenate([[0], np.cumsum(texts_per_entry)])
    groups = pa.LargeListArray.from_arrays(_to_arrow(offsets), texts.array)
    return pc.binary_join(groups, _binary_scalar(fields.join or b"")).to_pylist(), entries_per_row


def _without_dictionary(array: Any) -> Any:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


# These three avoid `to_numpy`, `pa.array` and `pa.scalar`, which import pandas in every worker.


def _to_numpy(numbers: Any) -> Array:
    return np.from_dlpack(numbers)


def _to_arrow(numbers: Array) -> Any:
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers.astype(np.int64))])


def _binary_scalar(value: bytes) -> Any:
    buffers = [None, pa.py_buffer(np.array([0, len(value)], np.int64)), pa.py_buffer(value)]
    return pa.Array.from_buffers(pa.large_binary(), 1, buffers)[0]
