"""The reader for WET files, in which Common Crawl gives the text of web pages.

A WET file is a WARC file whose records have the type `conversion`. Each of those becomes a record with the fields text,
id, url, date and language. Records of other types are skipped and counted.
"""

import logging
from collections.abc import Iterator
from typing import Any

from warcio.archiveiterator import WARCIterator
from warcio.exceptions import ArchiveLoadFailed

from tokprep.errors import first_line
from tokprep.inputs import Damage, Records
from tokprep.sources.fields import Fields
from tokprep.sources.readers.collector import Collector
from tokprep.storage.streams import BLOCK_BYTES, ByteStream, as_file
from tokprep.tables import Status

IS_WARC = (
    "this is a WARC file, which holds raw pages with their HTTP headers and HTML; read the crawl's WET files "
    "(.warc.wet.gz) instead, or extract the text first"
)

logging.getLogger("warcio.recordloader").disabled = True  # It would print each URL that has a space, unescaped.

_MAX_HEADER_BYTES = 4 * BLOCK_BYTES
_HEADERS_BY_FIELD = {
    "id": "WARC-Record-ID",
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}


def read(stream: ByteStream, fields: Fields) -> Iterator[Records]:
    """Yield the pages of a stream."""
    collector = Collector(fields, "record")
    limited_stream = _LimitedStream(stream)
    pages = WARCIterator(as_file(iter(limited_stream)), no_record_parse=True)
    pages.INC_RECORD = ""  # This silences warcio's warning of a wrong length, which would print the file's bytes.
    has_text = False
    has_raw_pages = False
    try:
        for number, page in enumerate(pages, 1):
            is_text = page.rec_type == "conversion"
            has_text |= is_text
            has_raw_pages |= page.rec_type == "response"
            content_bytes = page.length or 0
            limited_stream.allow_content(content_bytes)
            is_taken = is_text and content_bytes <= fields.max_bytes
            text = page.raw_stream.read() if is_taken and content_bytes else b""
            _finish_page(pages, page)
            if is_taken:
                record = {field: page.rec_headers.get_header(header) for field, header in _HEADERS_BY_FIELD.items()}
                collector.add(number, record | {"text": text})
            elif is_text:
                collector.skip(number, Status.DAMAGED, fields.too_long)
            else:
                collector.skip(number, Status.BLANK if page.rec_type == "warcinfo" else Status.NULL)
            if collector.size >= BLOCK_BYTES or not is_taken:
                yield collector.take()
    except Damage:
        yield collector.take()
        raise
    except ArchiveLoadFailed as error:
        yield collector.take()
        raise Damage(f"this is no WET record ({first_line(error)})") from None
    yield collector.take()
    if has_raw_pages and not has_text:
        raise Damage(IS_WARC)


def _finish_page(pages: Any, page: Any) -> None:
    """Read to the end of a record, and raise `Damage` unless it has the length that it declares."""
    if page.length is not None:
        pages.read_to_end()
        missing_bytes = page.raw_stream.limit
        if not missing_bytes and not pages.err_count:
            return
    raise Damage("the record is cut off, or has the wrong Content-Length, so the rest is lost")


class _LimitedStream:
    """A stream that raises `Damage` within a header that is too long. warcio would hold one of any length in memory."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._bytes_left = _MAX_HEADER_BYTES

    def allow_content(self, content_bytes: int) -> None:
        """Allow the content of the current record, and the header of the next."""
        self._bytes_left = content_bytes + _MAX_HEADER_BYTES

    def __iter__(self) -> ByteStream:
        for block in self._stream:
            if self._bytes_left < 0:
                raise Damage("a WARC header has no end, so the rest is lost")
            self._bytes_left -= len(block)
            yield block
