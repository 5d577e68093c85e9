"""Measuring how large the rows of an Arrow batch become in Python.

In Arrow, many rows can share one value, through a dictionary, a view or a run. In Python each row gets its own copy, so
a batch of a megabyte can grow to gigabytes. The Arrow and Parquet readers use these sizes to keep their memory flat.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from tokprep.storage.streams import BLOCK_BYTES
from tokprep.tables import Array

_BYTES_PER_VALUE = 8  # Every value counts for this much in addition to its content.


def in_blocks(batch: Any) -> Iterator[Any]:
    """Cut a batch into slices that each take about `BLOCK_BYTES` in Python.

    Here six rows share one string of half a block:

    >>> text = pa.DictionaryArray.from_arrays([0] * 6, ["x" * (BLOCK_BYTES // 2)])
    >>> [len(rows) for rows in in_blocks(pa.record_batch({"text": text}))]
    [2, 2, 2]
    """
    batch.validate()
    bytes_before_row = _bytes_before(batch.to_struct_array(), np.arange(len(batch) + 1))
    bytes_before_row -= bytes_before_row[0]
    total_bytes = max(int(bytes_before_row[-1]), 1)
    block_count = round(total_bytes / BLOCK_BYTES)
    block_of_row = bytes_before_row[:-1] * block_count // total_bytes
    cuts = np.flatnonzero(np.diff(block_of_row)) + 1
    for start, stop in pairwise([0, *cuts.tolist(), len(batch)]):
        yield batch.slice(start, stop - start)


def dictionary_bytes(array: Any) -> int:
    """Return the size of all dictionaries in an array, including those of nested values."""
    if isinstance(array, pa.DictionaryArray):
        return array.dictionary.get_total_buffer_size()
    if isinstance(array, pa.StructArray):
        return sum(map(dictionary_bytes, _children(array)))
    is_list = hasattr(array, "values")
    return dictionary_bytes(array.values) if is_list else 0


def _bytes_before(array: Any, indices: Array) -> Array:
    """Return the running total of an array's value sizes at each index.

    The total need not start at 0, so only differences have a meaning.

    >>> np.diff(_bytes_before(pa.array(["ab", "", "cde"]), np.array([0, 1, 3]))).tolist()
    [10, 19]
    """
    indices = np.clip(indices, 0, len(array))  # The dictionary index of a null may be any number.
    content_bytes = _content_bytes_before(array, indices) if len(array) else 0
    return _BYTES_PER_VALUE * indices + content_bytes


def _content_bytes_before(array: Any, indices: Array) -> Any:
    """Return the same running total without `_BYTES_PER_VALUE`. Numbers and dates count as 0."""
    match array:
        case pa.StringArray() | pa.BinaryArray():
            offsets = _raw_buffer(array, "i4", len(array) + 1)
            return offsets[indices].astype(np.int64)
        case pa.LargeStringArray() | pa.LargeBinaryArray():
            offsets = _raw_buffer(array, "i8", len(array) + 1)
            return offsets[indices]
        case pa.StringViewArray() | pa.BinaryViewArray():
            views = _raw_buffer(array, "4u4", len(array))  # Each is four numbers, of which the first is the length.
            return _running_total(views[:, 0])[indices]
        case pa.FixedSizeBinaryArray():
            return array.type.byte_width * indices
        case pa.StructArray():
            return sum(_bytes_before(child, indices) for child in _children(array))
        case pa.ListArray() | pa.LargeListArray():
            offsets = _integers(array.offsets)
            items = array.values[offsets[0] : offsets[-1]]
            return _bytes_before(items, offsets[indices] - offsets[0])
        case pa.FixedSizeListArray():
            list_size = array.type.list_size
            items = array.values.slice(array.offset * list_size, len(array) * list_size)
            return _bytes_before(items, indices * list_size)
        case pa.ListViewArray() | pa.LargeListViewArray():
            return _running_total_of_shared(array.values, _integers(array.offsets), _integers(array.sizes))[indices]
        case pa.DictionaryArray():
            return _running_total_of_shared(array.dictionary, _integers(array.indices))[indices]
        case pa.RunEndEncodedArray():
            run_of_row = np.searchsorted(_integers(array.run_ends), array.offset + np.arange(len(array)), "right")
            return _running_total_of_shared(array.values, run_of_row)[indices]
        case pa.ExtensionArray():
            return _content_bytes_before(array.storage, indices)
    return 0


def _running_total_of_shared(values: Any, starts: Array, counts: Array | int = 1) -> Array:
    """Return the running total of the sizes of rows, where row i refers to `counts[i]` values from `starts[i]` on."""
    return _running_total(_bytes_before(values, starts + counts) - _bytes_before(values, starts))


def _running_total(sizes: Array) -> Array:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def _children(structs: Any) -> list[Any]:
    return [structs.field(index) for index in range(structs.type.num_fields)]


def _integers(array: Any) -> Array:
    """Return an Arrow array of integers as int64. A null gives whatever number its slot holds."""
    return _raw_buffer(array, str(array.type), len(array)).astype(np.int64)


def _raw_buffer(array: Any, dtype: str, count: int) -> Array:
    """Return `count` items of the buffer that holds an array's offsets, views or integers, without copying."""
    return np.frombuffer(array.buffers()[1], dtype, array.offset + count)[array.offset :]
