"""JSON that is not one record a line: an array of records, or records printed over several lines."""

import re
from collections.abc import Iterator

from tokprep.inputs import Damage, Records
from tokprep.sources.fields import Collector, Fields
from tokprep.sources.readers import json_lines
from tokprep.sources.readers.nesting import DEEPEST, room_to_recurse
from tokprep.sources.readers.streams import ByteStream
from tokprep.tables import Status

_STRING_BODY = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)
_UP_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)
_BETWEEN = re.compile(rb"[\s,]*+")
_BARE_WORD = re.compile(rb'[^\s,"\[\]{}]*+')


def spans_lines(head: bytes) -> bool:
    r"""
    >>> [spans_lines(head) for head in (b'[{"a": 1}]', b'{\n "a": 1}', b'{"a": 1}\n', b'[broken\n{"a": 1}\n')]
    [True, True, False, False]
    """
    first, _, rest = head.lstrip().partition(b"\n")
    first, rest = first.rstrip(), rest.lstrip()
    if first.startswith(b"["):
        return first.endswith((b"[", b",")) or not rest.startswith(b"{")
    return first == b"{" and rest.startswith(b'"')


def read(stream: ByteStream, fields: Fields) -> Iterator[Records]:
    splitter, done = _Splitter(fields.max_bytes), 0
    for block in stream:
        found = splitter.feed(block)
        numbers = range(done + 1, done + 1 + len(found))
        done += len(found)
        if (texts := json_lines.plain_texts([value or b"" for value, _ in found], fields)) is not None:
            yield Records(texts, numbers)
        else:
            collector = Collector(fields, "record")
            with room_to_recurse():
                for number, (value, line) in zip(numbers, found, strict=True):
                    if value is None:
                        collector.skip(number, Status.DAMAGED, f"{fields.too_long} (it starts on line {line})")
                    else:
                        json_lines.add(collector, number, value, f" (it starts on line {line})")
            yield collector.take()
        if splitter.depth > DEEPEST:
            raise Damage("the record is nested too deeply, so the rest is lost")
    if splitter.in_array or splitter.in_value:
        raise Damage("the JSON is cut off, or a quote or bracket is not closed, so the rest is lost")


class _Splitter:
    """Finds where values begin and end by following quotes and brackets. It keeps no more than one value."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.depth = 0
        self.in_array = self.in_value = self._in_string = self._in_word = False
        self._carry = b""  # a backslash at a block's end
        self._pieces: list[bytes] = []
        self._size = 0
        self._line = self._value_line = 1

    def feed(self, block: bytes) -> list[tuple[bytes | None, int]]:
        """The values that end in this block, with the lines on which they begin. None is one over the limit."""
        block, self._carry = self._carry + block, b""
        found: list[tuple[bytes | None, int]] = []
        position = counted = 0
        while position < len(block) and self.depth <= DEEPEST:
            if not self.in_value and (position := self._find_value(block, position)) == len(block):
                break
            start = position
            if not self.in_value:
                self._line += block.count(b"\n", counted, start)
                self._value_line, counted, self._size = self._line, start, 0
                self.in_value, self._in_word = True, block[start] not in b'"{[}]'
            position = self._follow(block, start)
            if self._size <= self._limit:
                self._pieces.append(block[start : position - len(self._carry)])
                self._size += len(self._pieces[-1])
                if self._size > self._limit or not self.in_value:
                    found.append((None if self._size > self._limit else b"".join(self._pieces), self._value_line))
                    self._pieces = []
        self._line += block.count(b"\n", counted)
        return found

    def _find_value(self, block: bytes, position: int) -> int:
        while (position := _end(_BETWEEN, block, position)) < len(block):
            if block[position] != ord("]" if self.in_array else "["):
                break
            self.in_array = not self.in_array
            position += 1
        return position

    def _follow(self, block: bytes, position: int) -> int:
        """Go to the value's end, or to the block's."""
        if self._in_word:
            position = _end(_BARE_WORD, block, position)
            self.in_value = position == len(block)
            return position
        while self.depth <= DEEPEST:
            if self._in_string:
                position = _end(_STRING_BODY, block, position)
            elif self.depth:
                position = _end(_UP_TO_BRACKET, block, position)
            if position == len(block):
                break
            char, position = block[position : position + 1], position + 1
            if char == b"\\":
                self._carry = char
                break
            if char == b'"':
                self._in_string = not self._in_string
            else:
                self.depth = max(self.depth + (1 if char in b"{[" else -1), 0)
            if not self.depth and not self._in_string:
                self.in_value = False
                break
        return position


def _end(pattern: re.Pattern[bytes], block: bytes, position: int) -> int:
    return pattern.match(block, position).end()  # type: ignore[union-attr]  # these patterns also match nothing
