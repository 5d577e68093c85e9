"""Plain text: a document for each file, line or paragraph."""

from collections.abc import Iterator

from tokprep.inputs import Damage, Records
from tokprep.sources.fields import Collector, Fields
from tokprep.sources.readers.streams import BOM, ByteStream, lines
from tokprep.tables import Status


def read_file(stream: ByteStream, fields: Fields) -> Iterator[Records]:
    text = bytearray()
    for block in stream:
        text += block
        if len(text) > fields.max_bytes:
            raise Damage(f"{fields.too_long}, or set source.document_per to line or paragraph")
    collector, line = Collector(fields, "line"), 1
    try:
        text.decode()
    except UnicodeDecodeError as error:
        line += text.count(b"\n", 0, error.start)
    collector.add(line, _record(bytes(text), fields))
    yield collector.take()


def read_lines(stream: ByteStream, fields: Fields, end: bytes) -> Iterator[Records]:
    collector, number = Collector(fields, "line"), 0
    for found in lines(stream, fields.max_bytes, end):
        if found is None:
            collector.skip(number := number + 1, Status.DAMAGED, fields.too_long)
        for line in found or ():
            text = line.removesuffix(end).removesuffix(b"\r").removeprefix(BOM)
            collector.add(number := number + 1, _record(text if text.strip() else b"", fields))
        yield collector.take()


def read_paragraphs(stream: ByteStream, fields: Fields, end: bytes) -> Iterator[Records]:
    """Blank lines part paragraphs. The line ends within a paragraph stay as they are."""
    collector, number = Collector(fields, "line"), 0
    paragraph: list[bytes] = []
    first = size = 0

    def close() -> None:
        if paragraph:
            collector.add(first, _record(end.join(paragraph).removesuffix(b"\r"), fields))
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


def _record(text: bytes, fields: Fields) -> dict[str, bytes]:
    """Plain text has no fields, so it is taken whatever key the files beside it need."""
    fields.key_found = "none (plain text)"
    return {"text" if fields.text_key == "auto" else fields.text_key: text}
