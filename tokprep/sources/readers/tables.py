"""CSV and TSV."""

import csv
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tokprep.inputs import Damage, Records
from tokprep.sources.fields import Collector, Fields, Unreadable
from tokprep.sources.readers.streams import BLOCK_BYTES, ByteStream, line_end, lines, peek
from tokprep.tables import Status

_HEADER_WITHIN_LINES = 30


def read(stream: ByteStream, fields: Fields, *, tabs_first: bool, quoted: bool) -> Iterator[Records]:
    csv.field_size_limit(sys.maxsize)  # `_Lines` keeps the limit, in bytes
    source, collector = _Lines(stream, fields), Collector(fields, "line")
    if not any(line.strip() for line in source.opening):
        return
    header_line, delimiter, header = _find_header(source.opening, fields, "\t,;" if tabs_first else ",;\t")
    for number in range(1, header_line + 1):
        if next(source).strip(f"{delimiter} \r\n") and number < header_line:
            collector.skip(number, Status.HEADER)
    # Where the header has a space after each delimiter, such a space is not part of the text.
    spaced = source.opening[header_line - 1].count(f"{delimiter} ") >= len(header) - 1 > 0
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(source, delimiter=delimiter, strict=True, quoting=quoting, skipinitialspace=spaced)
    try:
        while True:
            number = source.begin_record()
            try:
                if (cells := next(reader, None)) is None:
                    break
                _add(collector, number, cells, header)
            except Unreadable as error:
                collector.skip(number, Status.DAMAGED, str(error))
            except csv.Error as error:
                collector.skip(
                    number, Status.DAMAGED, f"broken quoting ({error}); if quotes are text, set source.quoted=false"
                )
                source.give_back()  # a quote that is never closed has swallowed sound records
            if collector.size >= BLOCK_BYTES or source.overflowed:
                yield collector.take()
    except Damage:
        yield collector.take()
        raise
    yield collector.take()


def _add(collector: Collector, number: int, cells: list[str], header: list[str]) -> None:
    if not cells or (len(cells) == 1 < len(header) and not cells[0].strip()):
        collector.skip(number, Status.BLANK)
    elif not any(cells):
        collector.skip(number, Status.EMPTY)
    elif len(cells) < len(header) or any(cells[len(header) :]):
        raise Unreadable(f"it has {len(cells)} cells where the header has {len(header)}; is a quote missing?")
    elif len(header) > 1 and [cell.strip(" \ufeff") for cell in cells[: len(header)]] == header:  # files were joined
        collector.skip(number, Status.HEADER)
    else:
        collector.add(number, dict(zip(header, cells, strict=False)))


def _find_header(opening: list[str], fields: Fields, delimiters: str) -> tuple[int, str, list[str]]:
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
        raise Damage(fields.missing(widest))
    number, delimiter, cells, columns = candidates[0]
    if len(cells) == 1:  # it is a title if a fuller header follows at once, and its own delimiter shows in its row
        nearby = [found for found in candidates if found[0] <= number + 2 and len(found[2]) > 1]
        same_line = [found for found in candidates if found[0] == number and found[1] in opening[number - 1]]
        number, delimiter, cells, columns = (nearby or same_line or candidates)[0]
    if cells.count(columns[0]) > 1:
        raise Damage(f"two columns are named {columns[0]}; rename the one that is not the text")
    return number, delimiter, cells


class _Lines:
    """Feeds `csv.reader`, numbers the lines, and bounds what one record may hold."""

    def __init__(self, stream: ByteStream, fields: Fields) -> None:
        self._fields = fields
        head, stream = peek(stream, BLOCK_BYTES)
        self._end = line_end(head[: head.find(b"\r") + 2])  # by the first line, as cells may have line feeds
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
