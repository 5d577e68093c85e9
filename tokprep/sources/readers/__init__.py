"""The readers of file formats, and the three things that a source of files asks of them.

`may_split` says whether a file can be cut into units, `read_unit` reads one, and `ranges_of` says which bytes of a
remote file to prefetch for it. `detect.py` recognises a file's format, and each format has a module of its own.

A reader yields batches of `Records`. It marks a damaged record in its batch and goes on. If the rest of the unit cannot
be read, it raises `Damage`. It may leave a batch unparsed, as `raw.py` describes.
"""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from tokprep.inputs import Input, Records, Unit
from tokprep.sources.options import ReadOptions
from tokprep.sources.readers.detect import ALONE, read_file, read_small_json_lines
from tokprep.sources.readers.raw import ParsedBatches
from tokprep.storage.file_names import archive_type, is_compressed
from tokprep.storage.input_files import check_unchanged, vanished
from tokprep.storage.streams import HEAD_BYTES

FindRanges = Callable[[IO[bytes]], Iterable[range]]
"""Given the open file, return the byte ranges that its reader will ask for, in that order."""

_LAST_LINE_BYTES = 64 << 10  # How far a unit's last line is expected to run past the unit's end.
_SMALL_PARQUET_BYTES = 256 << 10  # Up to here, one request for all is faster than one for the footer and one for text.


def may_split(file: Input, options: ReadOptions) -> bool:
    """Tell from its name whether a file can be read in several units.

    If the content shows otherwise, the first unit reads the whole file, and the others read nothing.
    """
    if archive_type(file.name):
        return False
    file_format = options.format_of(file)
    if file_format == "parquet":
        return True
    if is_compressed(file.name) or options.encoding:
        return False
    if file_format == "text":
        return options.document_per == "line"
    return file_format in ("json", None) and not options.records


def read_unit(unit: Unit, options: ReadOptions) -> Iterator[Records]:
    """Return the batches of a unit. They raise an error if its file changes meanwhile."""
    return ParsedBatches(_cut_unit(unit, options))


def _cut_unit(unit: Unit, options: ReadOptions) -> Iterator[Records]:
    with _open(unit) as file:
        for records in _read(file, unit, options):
            _check_unchanged(unit.input, file)
            yield records
        _check_unchanged(unit.input, file)


def ranges_of(unit: Unit, options: ReadOptions) -> FindRanges:
    """Return the function that finds the bytes which `read_unit` will need from a remote file."""
    file = unit.input
    if archive_type(file.name):
        # A compressed tar is read through twice. In other archives the reader jumps, which cannot be foreseen.
        is_compressed_tar = archive_type(file.name) == "tar" and not file.name.lower().endswith(".tar")
        ranges = [range(file.size), range(file.size)] if is_compressed_tar else []
    elif options.format_of(file) == "parquet" and file.size > _SMALL_PARQUET_BYTES:
        from tokprep.sources.readers.parquet import ColumnChunkFinder

        return ColumnChunkFinder(unit, options.fields, slice_groups=file.detail == ALONE)
    elif unit.start:
        # The file's head shows its format. The byte before the unit shows whether a line begins at the unit's start.
        ranges = [range(HEAD_BYTES), range(unit.start - 1, unit.end + _LAST_LINE_BYTES)]
    else:
        ranges = [range(unit.end + _LAST_LINE_BYTES)]
    return lambda _: ranges


def _read(file: IO[bytes], unit: Unit, options: ReadOptions) -> Iterator[Records]:
    if records := read_small_json_lines(file, unit, options):
        yield records
    elif not archive_type(unit.input.name) or unit.input.size == 0:
        yield from read_file(file, unit, options)
    elif unit.start == 0:
        from tokprep.sources.readers import archives

        yield from archives.read(file, unit.input, options)


def _open(unit: Unit) -> IO[bytes]:
    if unit.input.is_remote:
        from tokprep.storage.remote.prefetch import open_unit  # Local jobs need no HTTP library.

        return open_unit(unit)  # type: ignore[return-value]
    try:
        return open(unit.input.path, "rb", buffering=HEAD_BYTES)
    except FileNotFoundError:
        raise vanished(unit.input) from None


def _check_unchanged(expected: Input, file: IO[bytes]) -> None:
    is_local = isinstance(file, io.BufferedReader)  # A remote file checks each response by itself.
    if is_local:
        check_unchanged(expected, os.fstat(file.fileno()))
