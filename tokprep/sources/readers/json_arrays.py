"""JSON that is not one record a line: an array of records, or records printed over several lines."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from tokprep.errors import few
from tokprep.inputs import Damage, Records
from tokprep.sources.fields import Fields
from tokprep.sources.readers import jsonl
from tokprep.sources.readers.collector import Collector
from tokprep.sources.readers.jsonl import MAY_WRAP, explain_layout
from tokprep.storage.nesting import MAX_JSON_DEPTH, room_to_recurse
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
        if records := jsonl.plain_records([value or b"" for value, _ in found], numbers, fields, "record"):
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
                        jsonl.add(collector, number, value, f" (it starts on line {line})")
            yield collector.take()
        if splitter.depth > MAX_JSON_DEPTH:
            raise Damage("the record is nested too deeply, so the rest is lost")
        if splitter.keys_without_list is not None:
            break
    if (keys := splitter.keys_without_list) is not None:
        raise Damage(
            f"there is no list at source.records={records_at} (found: {few(keys) or 'no keys'}); check that key"
        )
    if not splitter.is_at_top:
        raise Damage("the JSON is cut off, or a quote or bracket is not closed, so the rest is lost")


_STRING_BODY = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)
_UP_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)
_BETWEEN = re.compile(rb"[\s,]*+")
_BETWEEN_MEMBERS = re.compile(rb"[\s,:]*+")
_BARE_WORD = re.compile(rb'[^\s,"\[\]{}]*+')
_LONGEST_KEY, _MOST_KEYS = 4096, 20


class Splitter:
    def __init__(self, limit: int, path: list[str]) -> None:
        """With a `path` of keys, the values are the items of the list there, and all else is passed over."""
        self._limit, self._path = limit, path
        self._level = 0  # how many objects of the path are open
        self._next = "wanted"  # or a key, or an unwanted value
        self._keys: list[str] = []
        self._found_list = False
        self.keys_without_list: list[str] | None = None  # once a value at the top has ended without the list
        self.depth = 0
        self.has_had_array = False
        self.in_array = self.in_value = self._in_string = self._in_word = False
        self._carry = b""  # a backslash at a block's end
        self._pieces: list[bytes] = []
        self._size = 0
        self._line = self._value_line = 1

    @property
    def is_at_top(self) -> bool:
        return not (self.in_array or self.in_value or self._level)

    def feed(self, block: bytes) -> list[tuple[bytes | None, int]]:
        """The values that end in this block, with the lines on which they begin. None is one over the limit."""
        block, self._carry = self._carry + block, b""
        found: list[tuple[bytes | None, int]] = []
        position = counted = 0
        while position < len(block) and self.depth <= MAX_JSON_DEPTH and self.keys_without_list is None:
            if not self.in_value and (position := self._find_value(block, position)) == len(block):
                break
            start = position
            if not self.in_value:
                self._line += block.count(b"\n", counted, start)
                self._value_line, counted, self._size = self._line, start, 0
                self.in_value, self._in_word = True, block[start] not in b'"{[}]'
            position = self._follow(block, start)
            if self._path and not self.in_array:
                self._pass_over(block[start : min(position - len(self._carry), start + _LONGEST_KEY)])
            elif self._size <= self._limit:
                self._pieces.append(block[start : position - len(self._carry)])
                self._size += len(self._pieces[-1])
                if self._size > self._limit or not self.in_value:
                    found.append((None if self._size > self._limit else b"".join(self._pieces), self._value_line))
                    self._pieces = []
        self._line += block.count(b"\n", counted)
        return found

    def _find_value(self, block: bytes, position: int) -> int:
        while (position := _end(_BETWEEN_MEMBERS if self._level else _BETWEEN, block, position)) < len(block):
            if not self._enter_or_leave(block[position : position + 1]):
                break
            position += 1
        return position

    def _enter_or_leave(self, char: bytes) -> bool:
        """Take a bracket that is on the way to the values, and no part of one."""
        if self.in_array:
            self.in_array = char != b"]"
            return not self.in_array
        if self._next == "wanted" and char == (b"[" if self._level == len(self._path) else b"{"):
            self.in_array = char == b"["
            self.has_had_array |= self.in_array
            self._found_list |= self.in_array
            self._level += not self.in_array
            self._next = "key" if self._path else "wanted"
            return True
        if self._next == "key" and char == b"}":
            self._level -= 1
            self._end_member()
            return True
        return False

    def _pass_over(self, piece: bytes) -> None:
        """A key, or a value that is not the list, has gone on or ended."""
        if self._next == "key" and self._size < _LONGEST_KEY:
            self._pieces.append(piece)
            self._size += len(piece)
        if self.in_value:
            return
        if self._next != "key":
            self._end_member()
            return
        key, pieces, self._pieces = "?", self._pieces, []
        with suppress(ValueError):
            key = str(json.loads(b"".join(pieces)))
        self._keys += [".".join([*self._path[: self._level - 1], key])][: _MOST_KEYS - len(self._keys)]
        self._next = "wanted" if key == self._path[self._level - 1] else "unwanted"

    def _end_member(self) -> None:
        self._next = "key" if self._level else "wanted"
        if not self._level:
            self.keys_without_list = None if self._found_list else self._keys
            self._keys, self._found_list = [], False

    def _follow(self, block: bytes, position: int) -> int:
        """Go to the value's end, or to the block's."""
        if self._in_word:
            position = _end(_BARE_WORD, block, position)
            self.in_value = position == len(block)
            return position
        while self.depth <= MAX_JSON_DEPTH:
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
