"""The reader for CSV and TSV.

The first lines of a file show its delimiter and its header, which may stand below a title. Python's `csv` module then
parses the rows. It gets its lines from `_LineFeeder`, which limits the size of a row, and can go back after a broken
quote, so that one bad row does not take the following ones with it.

Most rows are *plain*: they are well formed and within the limit. A regular expression finds those many times as fast as
they can be parsed, so they are yielded as `RawRows`. Any other row, and the rest of its batch, is parsed at once.
"""

import csv
import re
import shlex
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, islice, takewhile
from typing import Any, NamedTuple

from tokprep.inputs import Damage, Records
from tokprep.sources.fields import Fields, Unreadable
from tokprep.sources.options import ReadOptions
from tokprep.sources.readers.collector import Collector
from tokprep.sources.readers.raw import RawRecords
from tokprep.storage import streams
from tokprep.storage.streams import BLOCK_BYTES, ByteStream
from tokprep.tables import Status

_FIRST_LINES = 30  # The header has to be among these.
_ROWS_TO_COMPARE = 10  # Without a header, the delimiter has to give this many rows the same width.
_DELIMITERS_TO_SUGGEST = "|:^~\x01,;\t"
_NO_HEADER = "If the table has no header, set source.header=false, and source.text_key to the column's number, from 1"
_QUOTE_SPANS_ROWS = (
    "A quoted cell runs over lines that look like rows of their own. If quotes are text, set source.quoted=false"
)


class _Header(NamedTuple):
    """A table's columns, and where they are named."""

    line: int  # Counted from 1. It is 0 if the table has no header, and the names are then "1", "2" and so on.
    delimiter: str
    names: list[str]


@dataclass(kw_only=True)
class RawRows(RawRecords):
    """Plain rows that have yet to be parsed. Each may have several lines."""

    header: _Header
    quoted: bool

    def _documents(self) -> Records:
        assert self.numbers
        _allow_long_cells()
        collector = Collector(self.fields, self.noun)
        rows = _csv_reader(map(_decode, self.texts), self.header, quoted=self.quoted)
        for number, row, cells in zip(self.numbers, self.texts, rows, strict=True):
            try:
                _add_row(collector, number, cells, self.header)
            except Unreadable as error:
                collector.skip(number, Status.DAMAGED, str(error))
                continue
            if self.header.delimiter == "\t" and _look_like_several_rows(row.split(b"\n")[:-1], self.header):
                collector.warn(_QUOTE_SPANS_ROWS)
        return collector.take()


def read(stream: ByteStream, options: ReadOptions, *, tabs_first: bool) -> Iterator[Records]:
    """Yield the rows of a table. With `tabs_first`, a tab is tried as the delimiter before a comma or semicolon."""
    _allow_long_cells()
    fields = options.fields
    lines = _LineFeeder(stream, fields)
    if not any(line.strip() for line in lines.first_lines):
        return
    delimiters = options.delimiter
    if delimiters == "auto":
        delimiters = "\t,;" if tabs_first else ",;\t"
    if options.header:
        if lines.next_is_too_long:
            raise Damage(fields.too_long)
        header = _find_header(lines.first_lines, fields, delimiters)
    else:
        header = _number_columns(lines.first_lines, fields, delimiters)

    collector = Collector(fields, "line")
    has_title = _skip_to_first_row(lines, header, collector)
    warning = _header_warning(header, fields, has_title=has_title)
    rows = _parse_rows(lines, header, options)
    plain_row = _plain_row_pattern(lines, header, options)
    try:
        while True:
            is_between_batches = not collector.size and not warning
            if plain_row and is_between_batches:
                plain_rows, numbers = lines.take_rows(plain_row)
                if plain_rows:
                    yield RawRows(plain_rows, numbers, noun="line", fields=fields, header=header, quoted=options.quoted)
                    continue
            number = lines.begin_row()
            try:
                cells = next(rows, None)
                if cells is None:
                    break
                _add_row(collector, number, cells, header)
                if not warning and header.delimiter == "\t" and _look_like_several_rows(lines.row_lines, header):
                    warning = _QUOTE_SPANS_ROWS
                if warning:
                    collector.warn(warning)
                    warning = None
            except Unreadable as error:
                collector.skip(number, Status.DAMAGED, str(error))
            except csv.Error as error:
                collector.skip(number, Status.DAMAGED, _describe_broken_quoting(error, lines))
                lines.rewind_to_second_line()  # A quote that is never closed has taken in the valid rows after it.
            if collector.size >= BLOCK_BYTES or lines.row_is_too_long:
                yield collector.take()
    except Damage:
        yield collector.take()
        raise
    yield collector.take()


# Rows


def _skip_to_first_row(lines: "_LineFeeder", header: _Header, collector: Collector) -> bool:
    """Consume the header and the lines above it. Return whether it has a title, whose lines count as skipped."""
    has_title = False
    for number in range(1, header.line + 1):
        lines.begin_row()
        has_text = next(lines).strip(f"{header.delimiter} \r\n")
        if has_text and number < header.line:
            collector.skip(number, Status.HEADER)
            has_title = True
    return has_title


def _allow_long_cells() -> None:
    """Lift the limit that Python's parser has in this process. `_LineFeeder` enforces ours, in bytes."""
    csv.field_size_limit(sys.maxsize)


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _parse_rows(lines: "_LineFeeder", header: _Header, options: ReadOptions) -> Iterator[list[str]]:
    return _csv_reader(
        _keep_literal_escapes(lines, options.escape, header.delimiter) if options.escape else lines,
        header,
        quoted=options.quoted,
        skipinitialspace=_has_spaces(lines, header),
        escapechar=options.escape,
    )


def _csv_reader(lines: Iterator[str], header: _Header, *, quoted: bool, **dialect: Any) -> Iterator[list[str]]:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=header.delimiter, quoting=quoting, strict=True, **dialect)


def _has_spaces(lines: "_LineFeeder", header: _Header) -> bool:
    """Tell whether the header has a space after each delimiter. Such a space is then no part of a row's text either."""
    delimiter_count = len(header.names) - 1
    header_text = lines.first_lines[header.line - 1] if header.line else ""
    return delimiter_count > 0 and header_text.count(f"{header.delimiter} ") >= delimiter_count


def _plain_row_pattern(lines: "_LineFeeder", header: _Header, options: ReadOptions) -> re.Pattern[bytes] | None:
    """Return a pattern that captures one well-formed row, or None for the rare dialects that it cannot describe.

    At a malformed row, the pattern matches all the remaining text and captures nothing. So `findall` stops there.
    """
    if options.escape or _has_spaces(lines, header) or lines.line_end != b"\n" or not header.delimiter.isascii():
        return None
    cells = r"[^\r\n]*+"
    if options.quoted:
        delimiter = re.escape(header.delimiter)
        quoted_cell = r'"[^"]*+(?:""[^"]*+)*+"'
        bare_cell = rf'[^"{delimiter}\r\n][^{delimiter}\r\n]*+'  # A quote is text, unless a cell begins with it.
        cell = f"(?:{quoted_cell}|{bare_cell}|)"
        cells = f"{cell}(?:{delimiter}{cell})*+"
    return re.compile(rf"({cells}\r?\n)|.+".encode(), re.DOTALL)


def _keep_literal_escapes(lines: Iterator[str], escape: str, delimiter: str) -> Iterator[str]:
    """Double each escape character that stands before an ordinary character, as in a Windows path.

    There, the escape character is part of the text, but Python's parser would drop it.

    >>> list(_keep_literal_escapes(iter(["a^b^,c"]), "^", ","))
    ['a^^b^,c']
    """
    special = f'[{re.escape(escape + delimiter)}"\r\n]'
    pattern = re.compile(f"(?P<real_escape>{re.escape(escape)}{special})|{re.escape(escape)}")

    def protect(line: str) -> str:
        return pattern.sub(lambda match: match["real_escape"] or 2 * escape, line)

    return map(protect, lines)  # Unlike a generator, this goes on after `lines` has raised an error.


def _add_row(collector: Collector, number: int, cells: list[str], header: _Header) -> None:
    width = len(header.names)
    is_blank_line = not cells or (len(cells) == 1 and width > 1 and not cells[0].strip())
    if is_blank_line:
        collector.skip(number, Status.BLANK)
    elif not any(cells):
        collector.skip(number, Status.EMPTY)
    elif len(cells) < width or any(cells[width:]):
        if header.line:
            raise Unreadable(f"it has {len(cells)} cells where the header has {width}; a quote may be missing")
        raise Unreadable(
            f"it has {len(cells)} cells where the first row has {width}; "
            "a quote may be missing, or source.delimiter may be another"
        )
    elif _repeats_header(cells, header):
        collector.skip(number, Status.HEADER)
    else:
        collector.add(number, dict(zip(header.names, cells, strict=False)))


def _repeats_header(cells: list[str], header: _Header) -> bool:
    """Tell whether a row is the header again, as where files were joined. With one column, that may be real text."""
    width = len(header.names)
    return header.line > 0 and width > 1 and [cell.strip(" \ufeff") for cell in cells[:width]] == header.names


def _look_like_several_rows(row_lines: list[bytes], header: _Header) -> bool:
    """Tell whether a row has several lines, of which each has the tabs of a whole row."""
    width = len(header.names)
    if len(row_lines) <= 1 or width <= 1:
        return False
    return all(line.count(b"\t") == width - 1 for line in row_lines if line.strip())


def _describe_broken_quoting(error: csv.Error, lines: "_LineFeeder") -> str:
    cause = f"broken quoting ({error})"
    if lines.row_contains(b'\\"'):
        cause += "; if a backslash escapes quotes, set 'source.escape=\\'"
    return f"{cause}; if quotes are text, set source.quoted=false"


class _LineFeeder:
    """An iterator of lines for `csv.reader`, which numbers them and remembers those of the current row."""

    def __init__(self, stream: ByteStream, fields: Fields) -> None:
        self._fields = fields
        head, stream = streams.peek(stream, BLOCK_BYTES)
        # All rows end as the first line does. Excel on a Mac ends them with CR, and puts LF into cells.
        self.line_end = b"\r" if re.match(rb"[^\r\n]*\r[^\n]", head) else b"\n"
        self._batches = streams.lines(stream, fields.max_bytes, self.line_end)
        # These lines have their ends. None stands for a line over the limit, and can only come last.
        self._waiting: deque[bytes | None] = deque()
        self._damage: Damage | None = None  # It is raised once the lines before it are used up.
        self._line_number = 0
        self.row_lines: list[bytes] = []
        self._row_bytes = 0
        self.row_is_too_long = False
        self.first_lines = self._peek_at_first_lines()

    def __iter__(self) -> "_LineFeeder":
        return self

    def __next__(self) -> str:
        if not self._waiting and not self._read_more():
            raise self._damage or StopIteration
        self._line_number += 1
        line = self._waiting.popleft()
        self._row_bytes += len(line) - len(self.line_end) if line else 0
        if line is None or self._row_bytes > self._fields.max_bytes:
            self.row_is_too_long = True
            raise Unreadable(self._fields.too_long)
        self.row_lines.append(line)
        return _decode(line)

    @property
    def next_is_too_long(self) -> bool:
        return bool(self._waiting) and self._waiting[0] is None

    def begin_row(self) -> int:
        """Forget the previous row, and return the number of the line on which the next one begins."""
        self.row_lines = []
        self._row_bytes = 0
        self.row_is_too_long = False
        return self._line_number + 1

    def row_contains(self, text: bytes) -> bool:
        return any(text in line for line in self.row_lines)

    def take_rows(self, pattern: re.Pattern[bytes]) -> tuple[list[bytes], list[int]]:
        """Consume about a block of plain rows, and return them with the numbers of the lines on which they begin.

        `pattern` is from `_plain_row_pattern`. The lists are empty if the next row is not plain.
        """
        if None in self._waiting:
            return [], []
        if sum(map(len, filter(None, self._waiting))) < BLOCK_BYTES // 2:
            self._read_more()
        matches = pattern.findall(b"".join(filter(None, self._waiting)))
        rows = list(takewhile(lambda row: 0 < len(row) <= self._fields.max_bytes, matches))
        *numbers, next_number = accumulate((row.count(b"\n") for row in rows), initial=self._line_number + 1)
        line_count = next_number - 1 - self._line_number
        self._waiting = deque(islice(self._waiting, line_count, None))
        self._line_number += line_count
        return rows, numbers

    def rewind_to_second_line(self) -> None:
        """Put back all lines of the current row except its first, so that they are parsed again."""
        later_lines = self.row_lines[1:]
        self._waiting.extendleft(reversed(later_lines))
        self._line_number -= len(later_lines)

    def _peek_at_first_lines(self) -> list[str]:
        while len(self._waiting) < _FIRST_LINES and None not in self._waiting:  # A long line may have no end.
            if not self._read_more():
                break
        if self._damage and not self._waiting:
            raise self._damage
        # A line over the limit shows as "?", so that it does not count as blank.
        return [_decode(line or b"?" + self.line_end) for line in islice(self._waiting, _FIRST_LINES)]

    def _read_more(self) -> bool:
        """Add the stream's next lines to those that wait, and return whether there were any."""
        try:
            lines = next(self._batches, [])
        except Damage as damage:
            self._damage = damage
            return False
        if lines is None:
            self._waiting.append(None)
            return True
        self._waiting.extend(lines)
        return bool(lines)


# The header and the delimiter


def _find_header(first_lines: list[str], fields: Fields, delimiters: str) -> _Header:
    r"""Find the first line that names the text column, with any of the delimiters. The lines above it are a title.

    >>> _find_header(["Export of May\n", "id;text\n", "1;a\n"], Fields("auto", None, None, 99), ",;")
    _Header(line=2, delimiter=';', names=['id', 'text'])
    """
    candidates: list[_Header] = []
    names_to_report: list[str] = []  # For an error: the first line with several cells, or else the first with any.
    for number, line in enumerate(first_lines, 1):
        for delimiter in delimiters:
            names = _names_in(line, delimiter)
            if fields.text_columns(names):
                candidates.append(_Header(number, delimiter, names))
            if not names_to_report or (len(names_to_report) == 1 and len(names) > 1):
                names_to_report = names
        if any(len(candidate.names) > 1 for candidate in candidates):
            break
    if not candidates:
        raise Damage(_why_no_header(first_lines[0], names_to_report, fields))
    header = _best_header(candidates, first_lines)
    text_column = fields.text_columns(header.names)[0]
    if header.names.count(text_column) > 1:
        raise Damage(f"two columns are named {text_column}; rename the one that is not the text")
    return header


def _names_in(line: str, delimiter: str) -> list[str]:
    """Parse a line as a header. Empty cells at its end are dropped, and a line that cannot be parsed has no names."""
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _best_header(candidates: list[_Header], first_lines: list[str]) -> _Header:
    """Choose among the ways to read a line as the header, which come in the order of their lines."""
    first = candidates[0]
    if len(first.names) > 1:
        return first
    # A line with the single word "Text" is a title if a header with several columns follows closely.
    for candidate in candidates:
        if candidate.line <= first.line + 2 and len(candidate.names) > 1:
            return candidate
    # The line "text;;" has one name, and still shows its delimiter.
    for candidate in candidates:
        if candidate.line == first.line and candidate.delimiter in first_lines[first.line - 1]:
            return candidate
    return first


def _number_columns(first_lines: list[str], fields: Fields, delimiters: str) -> _Header:
    """Number the columns of a table without a header. Its delimiter is the one that gives its rows the same width."""
    # For each delimiter, this has the number of cells that it gives each row.
    widths = {delimiter: [len(row) for row in _rows(first_lines, delimiter)] or [0] for delimiter in delimiters}
    splitting = [delimiter for delimiter in delimiters if widths[delimiter][0] > 1]
    consistent = [delimiter for delimiter in splitting if len(set(widths[delimiter][:_ROWS_TO_COMPARE])) == 1]
    if len(consistent) > 1 and consistent[0] != "\t":
        raise Damage(f"its columns may be separated by {' or '.join(map(repr, consistent))}; set source.delimiter")
    delimiter = (consistent or splitting or delimiters)[0]
    width = widths[delimiter][0]
    if width == 1 and fields.keys == ["auto"]:
        return _Header(line=0, delimiter=delimiter, names=["text"])
    names = [str(number) for number in range(1, width + 1)]
    if not fields.text_columns(names):
        raise Damage(
            f"its first row has {width} cell(s) between {delimiter!r}; "
            "set source.text_key to the number of the one that holds the text, and check source.delimiter"
        )
    return _Header(line=0, delimiter=delimiter, names=names)


def _rows(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    """Parse lines into rows, and skip blank lines. Stop at the first row that cannot be parsed."""
    with suppress(csv.Error):
        yield from filter(None, csv.reader(lines, delimiter=delimiter))


def _header_warning(header: _Header, fields: Fields, *, has_title: bool) -> str | None:
    """Return a warning if the line that was taken for the header may really be a row."""
    if has_title:
        return f"Line {header.line} was taken as the header, and the lines above it as a title. {_NO_HEADER}"
    if header.line and any(key.isdigit() for key in fields.keys):
        return f"Line {header.line} was taken as the header, as it has a cell {fields.keys[0]}. {_NO_HEADER}"
    return None


def _why_no_header(first_line: str, names: list[str], fields: Fields) -> str:
    """Explain why no line names the text column, and suggest another delimiter if that would help."""
    delimiters = _DELIMITERS_TO_SUGGEST
    if len(names) == 1:
        delimiters += " "
    for delimiter in delimiters:
        cells = next(_rows([first_line], delimiter), [])
        if fields.text_columns(cells):
            setting = "source.delimiter=" + delimiter.replace("\t", "\\t")
            return f"its columns seem to be separated by {delimiter!r}; set {shlex.quote(setting)}"
    return f"{fields.missing(names)}. {_NO_HEADER}"
