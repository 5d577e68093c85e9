"""WET, in which Common Crawl gives the text of web pages."""

from collections.abc import Iterator

from warcio.archiveiterator import WARCIterator
from warcio.exceptions import ArchiveLoadFailed

from tokprep.errors import first_line
from tokprep.inputs import Damage, Records
from tokprep.sources.fields import Fields
from tokprep.sources.readers.collector import Collector
from tokprep.storage.streams import BLOCK_BYTES, ByteStream, as_file
from tokprep.tables import Status

_MOST_HEADER_BYTES = 4 * BLOCK_BYTES
_HEADERS = {"id": "Record-ID", "url": "Target-URI", "date": "Date", "language": "Identified-Content-Language"}


def read(stream: ByteStream, fields: Fields) -> Iterator[Records]:
    """A `conversion` record is a document. It has the fields text, id, url, date and language."""
    collector, received, allowed = Collector(fields, "record"), 0, _MOST_HEADER_BYTES

    def bounded() -> ByteStream:
        nonlocal received
        for block in stream:
            if received > allowed:  # warcio would hold a header of any length
                raise Damage("a WARC header has no end, so the rest is lost")
            received += len(block)
            yield block

    pages = WARCIterator(as_file(bounded()), no_record_parse=True)
    pages.INC_RECORD = ""  # it would print the file's bytes
    has_text = has_raw_pages = False
    try:
        for number, page in enumerate(pages, 1):
            has_text |= page.rec_type == "conversion"
            has_raw_pages |= page.rec_type == "response"
            allowed = received + (page.length or 0) + _MOST_HEADER_BYTES
            is_wanted = page.rec_type == "conversion" and (page.length or 0) <= fields.max_bytes
            text = page.raw_stream.read() if is_wanted and page.length else b""
            if page.length is not None:
                pages.read_to_end()
            if page.length is None or page.raw_stream.limit or pages.err_count:
                raise Damage("the record is cut off, or has the wrong Content-Length, so the rest is lost")
            if is_wanted:
                named = {name: page.rec_headers.get_header(f"WARC-{header}") for name, header in _HEADERS.items()}
                collector.add(number, named | {"text": text})
            elif page.rec_type == "conversion":
                collector.skip(number, Status.DAMAGED, fields.too_long)
            else:
                collector.skip(number, Status.BLANK if page.rec_type == "warcinfo" else Status.NULL)
            if collector.size >= BLOCK_BYTES or not is_wanted:
                yield collector.take()
    except (Damage, ArchiveLoadFailed) as error:
        yield collector.take()
        raise (error if isinstance(error, Damage) else Damage(f"this is no WET record ({first_line(error)})")) from None
    yield collector.take()
    if has_raw_pages and not has_text:
        raise Damage(IS_WARC)


IS_WARC = (
    "this is a WARC file, which holds raw pages with their HTTP headers and HTML; read the crawl's WET files "
    "(.warc.wet.gz) instead, or extract the text first"
)
