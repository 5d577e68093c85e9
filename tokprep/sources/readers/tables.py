"""CSV and TSV."""

import csv
import re
import sys
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

from tokprep.inputs import Damage, Records
from tokprep.sources.fields import Fields, Unreadable
from tokprep.sources.options import ReadOptions
from tokprep.sources.readers.collector import Collector
from tokprep.sources.readers.headers import doubt_about, find_header, number_columns
from tokprep.storage.streams import BLOCK_BYTES, ByteStream, lines, peek
from tokprep.tables import Status

_HEADER_WITHIN_LINES = 30
_ESCAPES = "; if a backslash escapes quotes, set 'source.escape=\\'"
_SWALLOWED = (
    "A quoted cell runs over lines that look like rows of their own. If quotes are text, set source.quoted=false"
)


def read(stream: ByteStream, options: ReadOptions, *, tabs_first: bool) -> Iterator[Records]:
    csv.field_size_limit(sys.maxsize)  # `_Lines` keeps the limit, in bytes
    fields = options.fields
    source, collector = _Lines(stream, fields), Collector(fields, "line")
    if not any(line.strip() for line in source.opening):
        return
    delimiters = ("\t,;" if tabs_first else ",;\t") if options.delimiter == "auto" else options.delimiter
    found = (find_header if options.header else number_columns)(source.opening, fields, delimiters)
    header_line, delimiter, header = found
    for number in range(1, header_line + 1):
        if next(source).strip(f"{delimiter} \r\n") and number < header_line:
            collector.skip(number, Status.HEADER)
    doubt = doubt_about(found, has_title=bool(collector.size), fields=fields)
    # Where the header has a space after each delimiter, such a space is not part of the text.
    spaced = bool(header_line) and source.opening[header_line - 1].count(f"{delimiter} ") >= len(header) - 1 > 0
    quoting: Any = csv.QUOTE_MINIMAL if options.quoted else csv.QUOTE_NONE
    dialect = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": spaced, "escapechar": options.escape}
    reader = csv.reader(_escaped(source, options.escape, delimiter), strict=True, **dialect)
    try:
        while True:
            number = source.begin_record()
            try:
                if (cells := next(reader, None)) is None:
                    break
                _add(collector, number, cells, header, is_named=options.header)
                if doubt or (delimiter == "\t" and source.looks_like_rows(len(header))):
                    collector.warn(doubt or _SWALLOWED)
                    doubt = None
            except Unreadable as error:
                collector.skip(number, Status.DAMAGED, str(error))
            except csv.Error as error:
                advice = _ESCAPES * source.holds(b'\\"') + "; if quotes are text, set source.quoted=false"
                collector.skip(number, Status.DAMAGED, f"broken quoting ({error}){advice}")
                source.give_back()  # a quote that is never closed has swallowed sound records
            if collector.size >= BLOCK_BYTES or source.overflowed:
                yield collector.take()
    except Damage:
        yield collector.take()
        raise
    yield collector.take()


def _add(collector: Collector, number: int, cells: list[str], header: list[str], *, is_named: bool) -> None:
    if not cells or (len(cells) == 1 < len(header) and not cells[0].strip()):
        collector.skip(number, Status.BLANK)
    elif not any(cells):
        collector.skip(number, Status.EMPTY)
    elif len(cells) < len(header) or any(cells[len(header) :]):
        first = "header" if is_named else "first row"
        advice = "is a quote missing?" if is_named else "is a quote missing, or source.delimiter another?"
        raise Unreadable(f"it has {len(cells)} cells where the {first} has {len(header)}; {advice}")
    elif (
        is_named and len(header) > 1 and [cell.strip(" \ufeff") for cell in cells[: len(header)]] == header
    ):  # files were joined
        collector.skip(number, Status.HEADER)
    else:
        collector.add(number, dict(zip(header, cells, strict=False)))


def _escaped(source: "_Lines", escape: str | None, delimiter: str) -> Iterator[str]:
    """Python drops an escape character wherever it stands. Before an ordinary character it is text, as in a path."""
    if not escape:
        return source
    pattern = re.compile(f'({re.escape(escape)}[{re.escape(escape + delimiter)}"\r\n])|{re.escape(escape)}')
    return map(partial(pattern.sub, lambda match: match[1] or 2 * escape), source)


class _Lines:
    """Feeds `csv.reader`, numbers the lines, and bounds what one record may hold."""

    def __init__(self, stream: ByteStream, fields: Fields) -> None:
        self._fields = fields
        head, stream = peek(stream, BLOCK_BYTES)
        # The first line's end is that of all rows. Excel on a Mac ends them with CR, and puts LF into cells.
        self._end = b"\r" if re.match(rb"[^\r\n]*\r[^\n]", head) else b"\n"
        self._blocks = lines(stream, fields.max_bytes, self._end)
        self._waiting: deque[bytes | None] = deque()
        self._record: list[bytes] = []
        self._number = self._size = 0
        self._damage: Damage | None = None
        self.overflowed = False
        while len(self._waiting) < _HEADER_WITHIN_LINES and None not in self._waiting and self._fill():
            pass
        if self._damage and not self._waiting:
            raise self._damage
        self.opening = [
            self._decode(line or b"?") for line, _ in zip(self._waiting, range(_HEADER_WITHIN_LINES), strict=False)
        ]

    def begin_record(self) -> int:
        self._record, self._size, self.overflowed = [], 0, False
        return self._number + 1

    def holds(self, text: bytes) -> bool:
        return any(text in line for line in self._record)

    def looks_like_rows(self, cells: int) -> bool:
        """Whether each of the record's several lines has the tabs of a row."""
        return len(self._record) > 1 < cells and all(
            line.count(b"\t") == cells - 1 for line in self._record if line.strip()
        )

    def give_back(self) -> None:
        self._waiting.extendleft(reversed(self._record[1:]))
        self._number -= len(self._record[1:])

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        if not self._waiting and not self._fill():
            raise self._damage or StopIteration
        self._number += 1
        line = self._waiting.popleft()
        self._size += len(line or b"")
        if line is None or self._size > self._fields.max_bytes:
            self.overflowed = True
            raise Unreadable(self._fields.too_long)
        self._record.append(line)
        return self._decode(line)

    def _fill(self) -> bool:
        try:
            found = next(self._blocks, [])
        except Damage as damage:
            self._damage, found = damage, []
        self._waiting += [None] if found is None else (line.removesuffix(self._end) for line in found)
        return found != []

    def _decode(self, line: bytes) -> str:
        return (line + self._end).decode(errors="surrogateescape")
