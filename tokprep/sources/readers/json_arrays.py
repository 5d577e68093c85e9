"""The reader for JSON that does not have one record on each line.

That is an array of records, records that are printed over several lines, or a list of records within a larger value.
Such a file may be larger than memory. So `_Splitter` finds where each record begins and ends, by following only quotes
and brackets, and the records are then parsed like the lines of JSON Lines. `_whole_objects` is a faster way to find the
same records, which works for most of each block in a typical array.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import msgspec

from tokprep.errors import few
from tokprep.inputs import Damage, Records
from tokprep.sources.fields import Fields
from tokprep.sources.readers import jsonl
from tokprep.sources.readers.collector import Collector
from tokprep.sources.readers.json_bulk import read_in_bulk
from tokprep.sources.readers.raw import RawRecords
from tokprep.storage.nesting import MAX_JSON_DEPTH, any_json_too_deep, room_to_recurse
from tokprep.storage.streams import ByteStream
from tokprep.tables import Status

# Each of these patterns also matches the empty string, so `match` never returns None.
_STRING_BODY = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)
_UP_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)  # It skips whole strings.
_BETWEEN_ITEMS = re.compile(rb"[\s,]*+")
_BETWEEN_MEMBERS = re.compile(rb"[\s,:]*+")
_BARE_WORD = re.compile(rb'[^\s,"\[\]{}]*+')  # A number, true, false or null.

_OPENING = re.compile(rb'\{\s*+"[^"]*+"')  # An object up to the end of its first key.
_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode

_MAX_KEY_BYTES = 4096
_MAX_KEYS_NOTED = 20


def spans_lines(head: bytes) -> bool:
    r"""Tell from a JSON file's first bytes whether it needs this reader, and not the one for JSON Lines.

    JSON Lines with a broken first line should stay JSON Lines, so the start of the second line counts too.

    >>> [spans_lines(head) for head in (b'[{"a": 1}]', b'{\n "a": 1}', b'{"a": 1}\n', b'[broken\n{"a": 1}\n')]
    [True, True, False, False]
    """
    first_line, _, rest = head.lstrip().partition(b"\n")
    first_line = first_line.rstrip()
    rest = rest.lstrip()
    if first_line.startswith(b"["):
        return first_line.endswith((b"[", b",")) or not rest.startswith(b"{")
    if not first_line.startswith(b"{"):
        return False
    if first_line == b"{" or first_line.endswith(b","):
        return rest.startswith(b'"')
    return first_line.endswith((b"[", b"{")) and rest.startswith((b"{", b'"'))


@dataclass(kw_only=True)
class RawItems(RawRecords):
    """Records that `_Splitter` has found, and that have yet to be parsed. One that is over the limit is empty."""

    lines: list[int]  # The line on which each begins.
    may_be_wrapper: bool  # Whether messages should suggest that the real records lie inside.

    def _documents(self) -> Records:
        assert self.numbers
        records = read_in_bulk(self.texts, self.numbers, self.fields, self.noun)
        if records is not None:
            return records
        collector = Collector(self.fields, self.noun, jsonl.explain_layout if self.may_be_wrapper else None)
        advice = jsonl.RECORDS_ADVICE if self.may_be_wrapper else ""
        with room_to_recurse():
            for number, data, line in zip(self.numbers, self.texts, self.lines, strict=True):
                hint = f" (it starts on line {line})"
                if data:
                    jsonl.parse_and_add(collector, number, data, hint)
                else:
                    collector.skip(number, Status.DAMAGED, f"{self.fields.too_long}{advice}{hint}")
        return collector.take()


def read(stream: ByteStream, fields: Fields, records_at: str | None = None) -> Iterator[Records]:
    """Yield the records of a stream. `records_at` is the dotted path to their list, if that is not at the top.

    The first batch is parsed, as warnings about the whole file depend on it. So is one with a record over the limit,
    which should be reported at once. The others are `RawItems`.
    """
    splitter = _Splitter(fields.max_bytes, records_at.split(".") if records_at else [])
    records_read = 0
    for block in stream:
        texts, lines = splitter.feed(block)
        if texts:
            numbers = range(records_read + 1, records_read + 1 + len(texts))
            raw = RawItems(texts, numbers, fields=fields, lines=lines, may_be_wrapper=not splitter.has_seen_array)
            yield raw if records_read and all(texts) else raw.parse()
            records_read += len(texts)
        if splitter.is_too_deep:
            raise Damage("the record is nested too deeply, so the rest is lost")
        if splitter.keys_instead_of_list is not None:
            keys = few(splitter.keys_instead_of_list) or "no keys"
            raise Damage(f"there is no list at source.records={records_at} (found: {keys}); check that key")
    if not splitter.is_at_top:
        raise Damage("the JSON is cut off, or a quote or bracket is not closed, so the rest is lost")


def _whole_objects(block: bytes, start: int) -> list[bytes]:
    """Return the items of an array that begin at `start`, except the last, which the block may cut off.

    This guesses that the last item begins where the first one's opening appears for the last time. If the bytes up to
    there are not valid items, the guess is wrong or a record is damaged, and the list is empty.

    >>> _whole_objects(b'{"a": 1}, {"a": 2}, {"a": ', 0), _whole_objects(b'{"a": 1}, {"b": {"a": ', 0)
    ([b'{"a": 1}', b'{"a": 2}'], [])
    """
    opening = _OPENING.match(block, start)
    stop = block.rfind(opening[0], start + 1) if opening else -1
    if stop < 0:
        return []
    try:
        items = list(map(bytes, _split_array(b"[%b]" % block[start:stop].rstrip().removesuffix(b","))))
    except (ValueError, RecursionError):
        return []
    return [] if any_json_too_deep(items, texts=[b""] * len(items)) else items


class _ValueScanner:
    """Finds the end of one JSON value at a time, which may run over many blocks. It checks no syntax."""

    def __init__(self) -> None:
        self.is_within_value = False
        self.depth = 0  # The number of open brackets in the value.
        self._is_within_string = False
        self._is_bare_word = False

    def begin(self, first_byte: int) -> None:
        self.is_within_value = True
        self._is_bare_word = first_byte not in b'"{[}]'

    def advance(self, block: bytes, position: int) -> int:
        """Return the position after the value's last byte in this block."""
        if self._is_bare_word:
            position = _skip(_BARE_WORD, block, position)
            self.is_within_value = position == len(block)
            return position
        while self.depth <= MAX_JSON_DEPTH:
            if self._is_within_string:
                position = _skip(_STRING_BODY, block, position)
            elif self.depth:
                position = _skip(_UP_TO_BRACKET, block, position)
            if position == len(block):
                break
            char = block[position : position + 1]
            if char == b"\\":  # This is the block's last byte. What it escapes is in the next block.
                break
            position += 1
            if char == b'"':
                self._is_within_string = not self._is_within_string
            elif char in b"{[":
                self.depth += 1
            else:
                self.depth = max(self.depth - 1, 0)
            if not self.depth and not self._is_within_string:
                self.is_within_value = False
                break
        return position


class _Expect(Enum):
    """What comes next, on the way to the list of records."""

    KEY = auto()
    VALUE_ON_PATH = auto()
    OTHER_VALUE = auto()


class _Splitter:
    r"""Cuts a stream of JSON into the bytes of its records.

    Without a path, the records are the items of each array at the top, and any other value at the top. With a path of
    keys, they are the items of the list at that path, and everything else is skipped.

    >>> splitter = _Splitter(limit=99, path=["data"])
    >>> splitter.feed(b'{"meta": [0], "data": [{"a": 1},\n{"a"')
    ([b'{"a": 1}'], [1])
    >>> splitter.feed(b': 2}]}')
    ([b'{"a": 2}'], [2])
    """

    def __init__(self, limit: int, path: list[str]) -> None:
        self.has_seen_array = False
        self.keys_instead_of_list: list[str] | None = None  # Set when a value at the top ends without the list.
        self._limit = limit
        self._path = path

        # Where we are, outside the current value.
        self._open_objects = 0  # How many objects along the path have been entered.
        self._is_within_array = False
        self._expected = _Expect.VALUE_ON_PATH
        self._keys_seen: list[str] = []  # The keys met so far in the current top-level value, for an error message.
        self._has_found_list = False  # Whether the current top-level value has the list of records.
        self._line = 1

        # The current value, which is a record, a key, or a value to skip.
        self._scanner = _ValueScanner()
        self._pieces: list[bytes] = []
        self._value_bytes = 0
        self._value_line = 1
        self._carried = b""  # A backslash at the end of the last block.

    @property
    def is_at_top(self) -> bool:
        """Whether everything that was opened has been closed."""
        return not (self._is_within_array or self._scanner.is_within_value or self._open_objects)

    @property
    def is_too_deep(self) -> bool:
        return self._scanner.depth > MAX_JSON_DEPTH

    def feed(self, block: bytes) -> tuple[list[bytes], list[int]]:
        """Return the records that end in this block, and the line on which each begins.

        A record is returned as empty bytes as soon as it passes the limit.
        """
        block = self._carried + block
        self._carried = b""
        scanner = self._scanner
        records: list[bytes] = []
        lines: list[int] = []
        has_tried_bulk = False
        position = 0
        lines_counted_to = 0
        while position < len(block) and not self.is_too_deep and self.keys_instead_of_list is None:
            if not scanner.is_within_value:
                position = self._find_next_value(block, position)
                if position == len(block):
                    break
                self._line += block.count(b"\n", lines_counted_to, position)
                lines_counted_to = position
                if self._is_within_array and not has_tried_bulk:
                    has_tried_bulk = True
                    position = lines_counted_to = self._take_in_bulk(block, position, records, lines)
                    continue
                self._value_line = self._line
                self._value_bytes = 0
                scanner.begin(block[position])

            start = position
            position = scanner.advance(block, start)
            is_record = self._is_within_array or not self._path
            if not is_record:
                self._take_piece_on_path(block[start : min(position, start + _MAX_KEY_BYTES)])
            elif (record := self._take_piece_of_record(block[start:position])) is not None:
                records.append(record)
                lines.append(self._value_line)
            if scanner.is_within_value and not self.is_too_deep:
                self._carried = block[position:]
                break
        self._line += block.count(b"\n", lines_counted_to)
        return records, lines

    def _take_in_bulk(self, block: bytes, position: int, records: list[bytes], lines: list[int]) -> int:
        """Append the `_whole_objects` at `position` to the lists. Return the position after them."""
        counted_to = position
        for item in _whole_objects(block, position):
            start = block.index(item[:1], position)  # Only white space and a comma come between two items.
            self._line += block.count(b"\n", counted_to, start)
            records.append(item if len(item) <= self._limit else b"")
            lines.append(self._line)
            counted_to = start
            position = start + len(item)
        self._line += block.count(b"\n", counted_to, position)
        return position

    def _take_piece_of_record(self, piece: bytes) -> bytes | None:
        """Add a piece to the current record. Return the record if it has now ended, or has just passed the limit."""
        if self._value_bytes > self._limit:  # It was already returned as too large.
            return None
        self._pieces.append(piece)
        self._value_bytes += len(piece)
        is_too_large = self._value_bytes > self._limit
        if self._scanner.is_within_value and not is_too_large:
            return None
        data = b"" if is_too_large else b"".join(self._pieces)
        self._pieces = []
        return data

    def _take_piece_on_path(self, piece: bytes) -> None:
        """Take a piece of a key, or of a value that is skipped, on the way to the list of records."""
        is_key = self._expected is _Expect.KEY
        if is_key and self._value_bytes < _MAX_KEY_BYTES:
            self._pieces.append(piece)
            self._value_bytes += len(piece)
        if self._scanner.is_within_value:
            return
        if is_key:
            self._end_key()
        else:
            self._end_member()

    def _end_key(self) -> None:
        try:
            key = str(json.loads(b"".join(self._pieces)))
        except ValueError:
            key = "?"
        self._pieces = []
        *parent_keys, wanted_key = self._path[: self._open_objects]
        if len(self._keys_seen) < _MAX_KEYS_NOTED:
            self._keys_seen.append(".".join([*parent_keys, key]))
        self._expected = _Expect.VALUE_ON_PATH if key == wanted_key else _Expect.OTHER_VALUE

    def _end_member(self) -> None:
        """Note the end of a member's value, or of a value at the top."""
        if self._open_objects:
            self._expected = _Expect.KEY
            return
        self._expected = _Expect.VALUE_ON_PATH
        if not self._has_found_list:
            self.keys_instead_of_list = self._keys_seen
        self._keys_seen = []
        self._has_found_list = False

    def _find_next_value(self, block: bytes, position: int) -> int:
        """Return where the next value or key begins, or the block's length if none does."""
        while True:
            position = _skip(_BETWEEN_MEMBERS if self._open_objects else _BETWEEN_ITEMS, block, position)
            if position == len(block) or not self._take_outer_bracket(block[position : position + 1]):
                return position
            position += 1

    def _take_outer_bracket(self, char: bytes) -> bool:
        """Enter or leave the array of records, or an object on the path to it. Return whether `char` did that."""
        if self._is_within_array:
            self._is_within_array = char != b"]"
            return char == b"]"
        if self._expected is _Expect.KEY and char == b"}":
            self._open_objects -= 1
            self._end_member()
            return True
        if self._expected is not _Expect.VALUE_ON_PATH:
            return False
        is_at_end_of_path = self._open_objects == len(self._path)
        if is_at_end_of_path and char == b"[":
            self._is_within_array = True
            self._has_found_list = True
            self.has_seen_array = True
        elif not is_at_end_of_path and char == b"{":
            self._open_objects += 1
        else:
            return False
        if self._path:
            self._expected = _Expect.KEY
        return True


def _skip(pattern: re.Pattern[bytes], block: bytes, position: int) -> int:
    """Return the position after what `pattern` matches at `position`."""
    return pattern.match(block, position).end()  # type: ignore[union-attr]
