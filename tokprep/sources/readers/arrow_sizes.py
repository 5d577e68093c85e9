"""How large the rows of an Arrow batch are once each has its own copy of the values that they share."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from tokprep.storage.streams import BLOCK_BYTES
from tokprep.tables import Array

_VALUE_BYTES = 8  # what any value counts for, beside its content


def in_blocks(batch: Any) -> Iterator[Any]:
    """Cut a batch into slices of about a block each.

    >>> text = pa.DictionaryArray.from_arrays([0] * 6, ["x" * (BLOCK_BYTES // 2)])
    >>> [len(rows) for rows in in_blocks(pa.record_batch({"text": text}))]
    [2, 2, 2]
    """
    batch.validate()
    before = _bytes_before(batch.to_struct_array(), np.arange(len(batch) + 1))
    before -= before[0]
    total = max(int(before[-1]), 1)
    blocks = before[:-1] * round(total / BLOCK_BYTES) // total
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(blocks)) + 1).tolist(), len(batch)]):
        yield batch.slice(start, stop - start)


def dictionary_bytes(array: Any) -> int:
    if isinstance(array, pa.DictionaryArray):
        return array.dictionary.get_total_buffer_size()
    if isinstance(array, pa.StructArray):
        return sum(dictionary_bytes(array.field(place)) for place in range(array.type.num_fields))
    return dictionary_bytes(array.values) if hasattr(array, "values") else 0


def _bytes_before(array: Any, places: Array) -> Array:
    """A running total of the values' sizes, at the given places. Only its differences mean anything."""
    places = np.clip(places, 0, len(array))  # a null's index may be anything
    return _VALUE_BYTES * places + (_content_before(array, places) if len(array) else 0)


def _content_before(array: Any, places: Array) -> Any:
    match array:
        case pa.StringArray() | pa.BinaryArray():
            return _numbers(array, "i4", len(array) + 1)[places].astype(np.int64)
        case pa.LargeStringArray() | pa.LargeBinaryArray():
            return _numbers(array, "i8", len(array) + 1)[places]
        case pa.StringViewArray() | pa.BinaryViewArray():
            return _running(_numbers(array, "4u4", len(array))[:, 0])[places]
        case pa.FixedSizeBinaryArray():
            return array.type.byte_width * places
        case pa.StructArray():
            return sum(_bytes_before(array.field(place), places) for place in range(array.type.num_fields))
        case pa.ListArray() | pa.LargeListArray():
            offsets = _integers(array.offsets)
            return _bytes_before(array.values[offsets[0] : offsets[-1]], offsets[places] - offsets[0])
        case pa.FixedSizeListArray():
            size = array.type.list_size
            return _bytes_before(array.values.slice(array.offset * size, len(array) * size), places * size)
        case pa.ListViewArray() | pa.LargeListViewArray():
            return _shared(array.values, _integers(array.offsets), _integers(array.sizes))[places]
        case pa.DictionaryArray():
            return _shared(array.dictionary, _integers(array.indices))[places]
        case pa.RunEndEncodedArray():
            runs = np.searchsorted(_integers(array.run_ends), array.offset + np.arange(len(array)), "right")
            return _shared(array.values, runs)[places]
        case pa.ExtensionArray():
            return _content_before(array.storage, places)
    return 0


def _shared(values: Any, starts: Array, counts: Array | int = 1) -> Array:
    """The running total for rows that each point at some of `values`."""
    return _running(_bytes_before(values, starts + counts) - _bytes_before(values, starts))


def _running(sizes: Array) -> Array:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def _integers(array: Any) -> Array:
    return _numbers(array, str(array.type), len(array)).astype(np.int64)


def _numbers(array: Any, kind: str, count: int) -> Array:
    """An array's offsets, views or integers, as they lie in its buffer."""
    return np.frombuffer(array.buffers()[1], kind, array.offset + count)[array.offset :]
