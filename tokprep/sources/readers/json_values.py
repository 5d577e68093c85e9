"""JSON that is not one record a line: an array of records, or records printed over several lines."""

from collections.abc import Iterator

from tokprep.errors import few
from tokprep.inputs import Damage, Records
from tokprep.sources.fields import Fields
from tokprep.sources.readers import json_lines
from tokprep.sources.readers.collector import Collector
from tokprep.sources.readers.json_layouts import MAY_WRAP, explain_layout
from tokprep.sources.readers.json_splitter import Splitter
from tokprep.storage.nesting import DEEPEST, room_to_recurse
from tokprep.storage.streams import ByteStream
from tokprep.tables import Status


def spans_lines(head: bytes) -> bool:
    r"""
    >>> [spans_lines(head) for head in (b'[{"a": 1}]', b'{\n "a": 1}', b'{"a": 1}\n', b'[broken\n{"a": 1}\n')]
    [True, True, False, False]
    """
    first, _, rest = head.lstrip().partition(b"\n")
    first, rest = first.rstrip(), rest.lstrip()
    if first.startswith(b"["):
        return first.endswith((b"[", b",")) or not rest.startswith(b"{")
    if first == b"{" or first.endswith(b","):
        return first.startswith(b"{") and rest.startswith(b'"')
    return first.startswith(b"{") and first.endswith((b"[", b"{")) and rest.startswith((b"{", b'"'))


def read(stream: ByteStream, fields: Fields, records_at: str | None = None) -> Iterator[Records]:
    splitter, done = Splitter(fields.max_bytes, records_at.split(".") if records_at else []), 0
    for block in stream:
        found = splitter.feed(block)
        numbers = range(done + 1, done + 1 + len(found))
        done += len(found)
        if records := json_lines.plain_records([value or b"" for value, _ in found], numbers, fields, "record"):
            yield records
        else:
            is_bare = not splitter.has_had_array  # so that a value may be the wrapping of the records
            collector = Collector(fields, "record", explain_layout if is_bare else lambda record: None)
            with room_to_recurse():
                for number, (value, line) in zip(numbers, found, strict=True):
                    if value is None:
                        cause = f"{fields.too_long}{MAY_WRAP * is_bare} (it starts on line {line})"
                        collector.skip(number, Status.DAMAGED, cause)
                    else:
                        json_lines.add(collector, number, value, f" (it starts on line {line})")
            yield collector.take()
        if splitter.depth > DEEPEST:
            raise Damage("the record is nested too deeply, so the rest is lost")
        if splitter.keys_without_list is not None:
            break
    if (keys := splitter.keys_without_list) is not None:
        raise Damage(
            f"there is no list at source.records={records_at} (found: {few(keys) or 'no keys'}); check that key"
        )
    if not splitter.is_at_top:
        raise Damage("the JSON is cut off, or a quote or bracket is not closed, so the rest is lost")
