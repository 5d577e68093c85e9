"""CSV and TSV."""

import csv
import re
import shlex
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from tokprep.inputs import Damage, Records
from tokprep.sources.fields import Fields, Unreadable
from tokprep.sources.options import ReadOptions
from tokprep.sources.readers.collector import Collector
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


_HEADLESS_ROWS = 10
_RARE_DELIMITERS = "|:^~\x01,;\t"
_NO_HEADER = "If the table has no header, set source.header=false, and source.text_key to the column's number, from 1"


class Header(NamedTuple):
    line: int  # 0 if there is none
    delimiter: str
    names: list[str]


def find_header(opening: list[str], fields: Fields, delimiters: str) -> Header:
    """The first line that names the text column. Whatever is above it is a title."""
    candidates, widest = [], list[str]()
    for number, line in enumerate(opening, 1):
        for delimiter in delimiters:
            with suppress(csv.Error):
                cells = [
                    cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                ]
                while cells and not cells[-1]:
                    cells.pop()
                if columns := fields.text_columns(cells):
                    candidates.append((number, delimiter, cells, columns))
                if not widest or (len(widest) == 1 and len(cells) > 1):
                    widest = cells
        if any(len(cells) > 1 for _, _, cells, _ in candidates):
            break
    if not candidates:
        raise Damage(_why_not_found(opening[0], widest, fields))
    number, delimiter, cells, columns = candidates[0]
    if len(cells) == 1:  # it is a title if a fuller header follows at once, and its own delimiter shows in its row
        nearby = [found for found in candidates if found[0] <= number + 2 and len(found[2]) > 1]
        same_line = [found for found in candidates if found[0] == number and found[1] in opening[number - 1]]
        number, delimiter, cells, columns = (nearby or same_line or candidates)[0]
    if cells.count(columns[0]) > 1:
        raise Damage(f"two columns are named {columns[0]}; rename the one that is not the text")
    return Header(number, delimiter, cells)


def number_columns(opening: list[str], fields: Fields, delimiters: str) -> Header:
    """The delimiter is the one that gives the first rows equally many cells."""
    widths = {one: [len(row) for row in _rows(opening, one)] or [0] for one in delimiters}
    parting = [one for one in delimiters if widths[one][0] > 1]
    steady = [one for one in parting if len(set(widths[one][:_HEADLESS_ROWS])) == 1]
    if len(steady) > 1 and steady[0] != "\t":
        raise Damage(f"its columns may be parted by {' or '.join(map(repr, steady))}; set source.delimiter")
    delimiter = (steady or parting or delimiters)[0]
    names = [str(number) for number in range(1, widths[delimiter][0] + 1)]
    if names == ["1"] and fields.keys == ["auto"]:
        names = ["text"]
    if not fields.text_columns(names):
        raise Damage(
            f"its first row has {len(names)} cell(s) between {delimiter!r}; "
            "set source.text_key to the number of the one that holds the text, and check source.delimiter"
        )
    return Header(0, delimiter, names)


def doubt_about(header: Header, *, has_title: bool, fields: Fields) -> str | None:
    """A warning, if the line that was taken for the header may be a row."""
    if has_title:
        return f"Line {header.line} was taken as the header, and the lines above it as a title. {_NO_HEADER}"
    if header.line and any(key.isdigit() for key in fields.keys):
        return f"Line {header.line} was taken as the header, as it has a cell {fields.keys[0]}. {_NO_HEADER}"
    return None


def _rows(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    with suppress(csv.Error):
        yield from filter(None, csv.reader(lines, delimiter=delimiter))


def _why_not_found(first_line: str, names: list[str], fields: Fields) -> str:
    for delimiter in _RARE_DELIMITERS + " " * (len(names) == 1):
        if fields.text_columns(next(_rows([first_line], delimiter), [])):
            setting = "source.delimiter=" + delimiter.replace("\t", "\\t")
            return f"its columns seem to be parted by {delimiter!r}; set {shlex.quote(setting)}"
    return f"{fields.missing(names)}. {_NO_HEADER}"
