"""Which bytes of a remote file its reader will ask for. A wrong guess costs time, and nothing else."""

from collections.abc import Callable, Iterable
from typing import IO

from tokprep.inputs import Unit
from tokprep.sources.options import ReadOptions
from tokprep.storage.names import archive_type
from tokprep.storage.streams import HEAD_BYTES

FindRanges = Callable[[IO[bytes]], Iterable[range]]

_LINE_END_BYTES = 64 << 10
_SMALL_PARQUET_BYTES = 256 << 10  # one request for all of it beats one for the footer and one for the text


def ranges_of(unit: Unit, options: ReadOptions) -> FindRanges:
    file = unit.input
    if kind := archive_type(file.name):
        # A compressed tar is read through twice. The readers of other archives jump.
        ranges = [range(file.size)] * 2 if kind == "tar" and not file.name.lower().endswith(".tar") else []
    elif options.format_of(file) == "parquet" and file.size > _SMALL_PARQUET_BYTES:
        from tokprep.sources.readers.column_chunks import ColumnChunks

        return ColumnChunks(unit, options.fields)
    elif unit.start:
        ranges = [range(HEAD_BYTES), range(unit.start - 1, unit.end + _LINE_END_BYTES)]
    else:
        ranges = [range(unit.end + _LINE_END_BYTES)]
    return lambda _: ranges
