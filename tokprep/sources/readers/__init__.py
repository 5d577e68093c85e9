"""Reading a unit of a file: recognise what the file holds, and hand it to the reader for that."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from tokprep.inputs import Input, Records, Unit
from tokprep.sources.options import ReadOptions
from tokprep.sources.readers.detect import ALONE, read_file
from tokprep.storage.file_names import archive_type, split_name
from tokprep.storage.input_files import check_unchanged, vanished
from tokprep.storage.streams import HEAD_BYTES


def may_split(file: Input, options: ReadOptions) -> bool:
    """Going by its name. If the content turns out otherwise, the first unit reads all of it and the others nothing."""
    kind = options.format_of(file)
    by_lines = (kind in ("json", None) and not options.records) or (kind == "text" and options.document_per == "line")
    is_plain = not (split_name(file.name)[2] or options.encoding)
    return not archive_type(file.name) and (kind == "parquet" or (by_lines and is_plain))


def read_unit(unit: Unit, options: ReadOptions) -> Iterator[Records]:
    with _open(unit) as file:
        for records in _read(file, unit, options):
            _check_unchanged(unit.input, file)
            yield records
        _check_unchanged(unit.input, file)


def _read(file: IO[bytes], unit: Unit, options: ReadOptions) -> Iterator[Records]:
    if archive_type(unit.input.name) and unit.input.size:
        from tokprep.sources.readers import archives

        return iter(()) if unit.start else archives.read(file, unit.input, options, read_file)
    return read_file(file, unit, options)


def _open(unit: Unit) -> IO[bytes]:
    if unit.input.is_remote:
        from tokprep.storage.remote.ahead import open_unit

        return open_unit(unit)  # type: ignore[return-value]
    try:
        return open(unit.input.path, "rb", HEAD_BYTES)
    except FileNotFoundError:
        raise vanished(unit.input) from None


def _check_unchanged(expected: Input, file: IO[bytes]) -> None:
    if isinstance(file, io.BufferedReader):
        check_unchanged(expected, os.fstat(file.fileno()))


FindRanges = Callable[[IO[bytes]], Iterable[range]]

_LINE_END_BYTES = 64 << 10
_SMALL_PARQUET_BYTES = 256 << 10  # one request for all of it beats one for the footer and one for the text


def ranges_of(unit: Unit, options: ReadOptions) -> FindRanges:
    file = unit.input
    if kind := archive_type(file.name):
        # A compressed tar is read through twice. The readers of other archives jump.
        ranges = [range(file.size)] * 2 if kind == "tar" and not file.name.lower().endswith(".tar") else []
    elif options.format_of(file) == "parquet" and file.size > _SMALL_PARQUET_BYTES:
        from tokprep.sources.readers.parquet import ColumnChunks

        return ColumnChunks(unit, options.fields, slice_groups=file.detail == ALONE)
    elif unit.start:
        ranges = [range(HEAD_BYTES), range(unit.start - 1, unit.end + _LINE_END_BYTES)]
    else:
        ranges = [range(unit.end + _LINE_END_BYTES)]
    return lambda _: ranges
