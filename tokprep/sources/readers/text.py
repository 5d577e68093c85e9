"""Plain text: a document for each file, line or paragraph."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from tokprep.inputs import Damage, Note, Records
from tokprep.sources.fields import Fields
from tokprep.sources.readers.collector import Collector
from tokprep.storage.streams import BOM, HEAD_BYTES, ByteStream, lines, with_whole_separators
from tokprep.tables import Status

_ONE_DOCUMENT = "The whole file became one document. Check source.separator; where lines end in \\r\\n, type them so"


def read_file(stream: ByteStream, fields: Fields) -> Iterator[Records]:
    text = bytearray()
    for block in stream:
        text += block
        if len(text) > fields.max_bytes:
            raise Damage(f"{fields.too_long}, or set source.document_per to line or paragraph, or source.separator")
    collector, line = Collector(fields, "line"), 1
    try:
        text.decode()
    except UnicodeDecodeError as error:
        line += text.count(b"\n", 0, error.start)
    collector.add(line, bytes(text))
    yield collector.take()


def read_lines(stream: ByteStream, fields: Fields, end: bytes) -> Iterator[Records]:
    collector, number = Collector(fields, "line"), 0
    for found in lines(stream, fields.max_bytes, end):
        if found is None:
            collector.skip(number := number + 1, Status.DAMAGED, fields.too_long)
        for line in found or ():
            text = line.removesuffix(end).removesuffix(b"\r").removeprefix(BOM)
            collector.add(number := number + 1, text if text.strip() else b"")
        yield collector.take()


def read_paragraphs(stream: ByteStream, fields: Fields, end: bytes) -> Iterator[Records]:
    """Blank lines part paragraphs. The line ends within a paragraph stay as they are."""
    collector, number = Collector(fields, "line"), 0
    paragraph: list[bytes] = []
    first = size = 0

    def close() -> None:
        if paragraph:
            collector.add(first, end.join(paragraph).removesuffix(b"\r"))
            paragraph.clear()

    for found in lines(stream, fields.max_bytes, end):
        for line in [None] if found is None else (line.removesuffix(end) for line in found):
            number += 1
            if line is not None and not line.strip():
                close()
                size = 0
            elif size <= fields.max_bytes:
                first = first if size else number
                size += fields.max_bytes + 1 if line is None else len(line) + bool(size)
                paragraph.append(line or b"")
                if size > fields.max_bytes:
                    paragraph.clear()
                    collector.skip(first, Status.DAMAGED, fields.too_long)
        yield collector.take()
    close()
    yield collector.take()


def read_separated(stream: ByteStream, fields: Fields, separator: bytes) -> Iterator[Records]:
    collector, number = Collector(fields, "document"), 0
    for found in lines(with_whole_separators(stream, separator), fields.max_bytes, separator):
        if found is None:
            collector.skip(number := number + 1, Status.DAMAGED, fields.too_long)
        for text in (piece.removesuffix(separator) for piece in found or ()):
            collector.add(number := number + 1, text if text.strip() else b"")
        if number > 1 or found is None:
            yield collector.take()
    if number == 1 and collector.size:
        collector.warn(_ONE_DOCUMENT)
        yield collector.take()


_IS_JSON = "A text file begins with a JSON object, and is taken as it is. For its records, set source.format=json"


_HAS_NUL = "A text file has NUL characters. If it is UTF-16, name that, as in source.encoding=utf-16-le"


def of_plain_text(found: Iterator[Records], head: bytes, *, is_named: bool) -> Iterator[Records]:
    """`is_named` says that the user has asked for plain text."""
    warnings = [_HAS_NUL] * (b"\0" in head) + [_IS_JSON] * (not is_named and _begins_as_json(head))
    for records in found:
        if records.texts:
            records.notes += [(0, Note("warning", warning)) for warning in warnings]
            warnings = []
        yield records


def _begins_as_json(head: bytes) -> bool:
    line = head.removeprefix(BOM).lstrip().partition(b"\n")[0]
    with suppress(ValueError, RecursionError):
        return isinstance(msgspec.json.decode(line), dict)
    return line.startswith(b'{"') and len(line) > HEAD_BYTES // 2
