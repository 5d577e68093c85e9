"""What `Collector` makes of the rows of an Arrow batch, found a column at a time.

Whatever is out of the ordinary, damage above all, is left to `Collector` itself. No Python value is turned into an
Arrow one here, as that has pyarrow import pandas.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokprep.inputs import Records
from tokprep.sources.fields import Fields, NoField
from tokprep.sources.readers.collector import Collector
from tokprep.sources.readers.decoded_size import dictionary_bytes
from tokprep.sources.where import Comparison, Incomparable
from tokprep.storage.streams import BLOCK_BYTES
from tokprep.tables import Array, Status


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
        return _strings(column.flatten(), np.repeat(owners, _to_numpy(pc.list_value_length(column))), path, fields)
    if path or kind not in (pa.string(), pa.large_string(), pa.string_view()):
        raise _Unusual
    return column.cast(pa.large_binary()), owners


def _documents(pieces: Any, owners: Array, rows: int, fields: Fields) -> tuple[list[bytes], Array]:
    """The text of each entry, and how many entries each row has. A row without pieces has an empty one."""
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
