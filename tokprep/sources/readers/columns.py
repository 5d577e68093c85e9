"""Parquet and Arrow. Only the columns that are needed are fetched and decoded."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa

from tokprep.errors import TokprepError, few, first_line
from tokprep.inputs import Damage, Note, Records, Unit
from tokprep.sources.fields import AUTO_KEYS, Fields
from tokprep.sources.readers.collector import Collector
from tokprep.sources.readers.decoded_size import in_blocks
from tokprep.sources.readers.parquet_batches import MOST_ROWS, decode
from tokprep.sources.readers.row_groups import RowGroup, open_parquet
from tokprep.tables import Array, Status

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
    names = _wanted_columns(columns, fields)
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
        return _with_kept(records, batch, done, fields)
    from tokprep.sources.readers.column_texts import by_column  # pyarrow.compute is slow to import

    passing = _passing(batch, fields.filters)
    found = by_column(batch, numbers, passing, fields)
    return _with_kept(found, batch, done, fields) if found else _by_row(batch, numbers, passing, fields)


def _with_kept(records: Records, batch: Any, done: int, fields: Fields) -> Records:
    if not fields.keep:
        return records
    return fields.keep.add_to(records, _python_rows(batch.select(_kept_columns(batch.schema.names, fields))), done + 1)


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


def _wanted_columns(names: list[str], fields: Fields) -> list[str]:
    """The best text column comes first."""
    if not (columns := fields.text_columns(names)):
        raise Damage(fields.missing(names))
    return list(dict.fromkeys(columns + _other_columns(names, fields)))


def _other_columns(names: list[str], fields: Fields) -> list[str]:
    """Those that are needed for something else than their text."""
    compared = [field.partition(".")[0] for field in fields.condition.fields] if fields.condition else []
    if absent := [name for name in compared if name not in names]:
        raise Damage(f"source.where needs a column named {absent[0]}, but there are only {', '.join(names)}")
    tests = [test for item in fields.filters for test in ([item] if isinstance(item[0], str) else item)]
    return compared + [name for name, *_ in tests if name in names] + _kept_columns(names, fields)


def _kept_columns(names: list[str], fields: Fields) -> list[str]:
    return [name for name in fields.keep.top_keys if name in names] if fields.keep else []


def _wanted_leaves(parquet: Any, fields: Fields) -> list[str]:
    """Within a nested column too, leave out what is not the text, unless it has another use."""
    names = parquet.schema_arrow.names
    paths = [parquet.schema.column(index).path for index in range(len(parquet.schema))]
    text_names = {*AUTO_KEYS, *(key.rpartition(".")[2].lower() for key in fields.keys)}
    leaves: list[str] = []
    for name in _wanted_columns(names, fields):
        below = [path for path in paths if path.startswith(name + ".")]
        texts = [
            path for path in below if [p for p in path.lower().split(".") if p not in _LIST_LEVELS][-1] in text_names
        ]
        is_whole = fields.takes_whole_columns or name in _other_columns(names, fields)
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
