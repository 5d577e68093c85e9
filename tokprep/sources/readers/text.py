"""The reader for plain text, which makes a document of each file, line, paragraph or text between separators."""

from collections.abc import Iterator

import msgspec

from tokprep.inputs import Damage, Records
from tokprep.sources.fields import Fields
from tokprep.sources.options import ReadOptions
from tokprep.sources.readers.collector import Collector
from tokprep.storage import streams
from tokprep.storage.streams import BOM, HEAD_BYTES, ByteStream
from tokprep.tables import Status

_ONE_DOCUMENT = "The whole file became one document. Check source.separator; where lines end in \\r\\n, type them so"
_IS_JSON = "A text file begins with a JSON object, and is taken as it is. For its records, set source.format=json"
_HAS_NUL = "A text file has NUL characters. If it is UTF-16, name that, as in source.encoding=utf-16-le"


def read(stream: ByteStream, options: ReadOptions, line_end: bytes) -> Iterator[Records]:
    """Yield the documents of a stream, cut as `source.separator` or `source.document_per` says."""
    if options.separator:
        return _read_separated(stream, options.fields, str(options.separator).encode())
    if options.document_per == "line":
        return _read_lines(stream, options.fields, line_end)
    if options.document_per == "paragraph":
        return _read_paragraphs(stream, options.fields, line_end)
    return _read_whole_file(stream, options.fields)


def warnings_about(head: bytes, options: ReadOptions) -> list[str]:
    """Return warnings if a file's first bytes suggest that it is not plain text in UTF-8."""
    warnings = []
    if b"\0" in head:
        warnings.append(_HAS_NUL)
    if options.format != "text" and _begins_as_json(head):
        warnings.append(_IS_JSON)
    return warnings


def _read_whole_file(stream: ByteStream, fields: Fields) -> Iterator[Records]:
    text = bytearray()
    for block in stream:
        text += block
        if len(text) > fields.max_bytes:
            raise Damage(f"{fields.too_long}, or set source.document_per to line or paragraph, or source.separator")
    line_number = 1
    try:
        text.decode()
    except UnicodeDecodeError as error:  # The message should point to the line with the invalid bytes.
        line_number += text.count(b"\n", 0, error.start)
    collector = Collector(fields, "line")
    collector.add(line_number, bytes(text))
    yield collector.take()


def _read_lines(stream: ByteStream, fields: Fields, line_end: bytes) -> Iterator[Records]:
    collector = Collector(fields, "line")
    number = 0
    for lines in streams.lines(stream, fields.max_bytes, line_end):
        if lines is None:
            number += 1
            collector.skip(number, Status.DAMAGED, fields.too_long)
        else:
            for line in lines:
                number += 1
                text = line.removesuffix(line_end).removesuffix(b"\r").removeprefix(BOM)
                collector.add(number, text if text.strip() else b"")
        yield collector.take()


def _read_separated(stream: ByteStream, fields: Fields, separator: bytes) -> Iterator[Records]:
    collector = Collector(fields, "document")
    number = 0
    for pieces in streams.lines(streams.with_whole_separators(stream, separator), fields.max_bytes, separator):
        if pieces is None:
            number += 1
            collector.skip(number, Status.DAMAGED, fields.too_long)
        else:
            for piece in pieces:
                number += 1
                text = piece.removesuffix(separator)
                collector.add(number, text if text.strip() else b"")
        if number > 1 or pieces is None:  # The first document is held back until it is known not to be the only one.
            yield collector.take()
    if number == 1 and collector.size:
        collector.warn(_ONE_DOCUMENT)
        yield collector.take()


def _read_paragraphs(stream: ByteStream, fields: Fields, line_end: bytes) -> Iterator[Records]:
    collector = Collector(fields, "line")
    paragraphs = _ParagraphBuilder(collector, fields, line_end)
    for lines in streams.lines(stream, fields.max_bytes, line_end):
        if lines is None:
            paragraphs.add_line(None)
        else:
            for line in lines:
                paragraphs.add_line(line.removesuffix(line_end))
        yield collector.take()
    paragraphs.end_paragraph()
    yield collector.take()


class _ParagraphBuilder:
    """Joins lines into paragraphs, which blank lines separate. The line ends within a paragraph stay as they are."""

    def __init__(self, collector: Collector, fields: Fields, line_end: bytes) -> None:
        self._collector = collector
        self._fields = fields
        self._line_end = line_end
        self._line_number = 0
        self._first_line_number = 0
        self._lines: list[bytes] = []
        self._size = 0
        self._is_too_long = False  # The current paragraph was reported as damaged, and its other lines are dropped.

    def add_line(self, line: bytes | None) -> None:
        """Take the next line, without its end. None stands for a line that is over the limit."""
        self._line_number += 1
        if line is not None and not line.strip():
            self.end_paragraph()
            return
        if self._is_too_long:
            return
        if self._lines:
            self._size += len(self._line_end)
        else:
            self._first_line_number = self._line_number
        if line is not None:
            self._lines.append(line)
            self._size += len(line)
        if line is None or self._size > self._fields.max_bytes:
            self._collector.skip(self._first_line_number, Status.DAMAGED, self._fields.too_long)
            self._lines = []
            self._is_too_long = True

    def end_paragraph(self) -> None:
        if self._lines:
            text = self._line_end.join(self._lines).removesuffix(b"\r")
            self._collector.add(self._first_line_number, text)
        self._lines = []
        self._size = 0
        self._is_too_long = False


def _begins_as_json(head: bytes) -> bool:
    first_line, _, _ = head.removeprefix(BOM).lstrip().partition(b"\n")
    try:
        return isinstance(msgspec.json.decode(first_line), dict)
    except (ValueError, RecursionError):  # A long record is cut off at the end of `head`.
        return first_line.startswith(b'{"') and len(first_line) > HEAD_BYTES // 2
