"""Limits on how deeply input may be nested.

The limits of JSON parsers vary with the version of Python, and with the depth of the call stack. These do not, so a
record has the same result in every run.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

MAX_JSON_DEPTH = 1000
"""The limit for a record of JSON. A deeper record counts as damaged."""

MAX_VALUE_DEPTH = 100
"""The limit for a value that is used whole, such as a kept field. Code that copies or prints it may then recurse."""

_BRACKETS_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As int8, these are 1 and -1.
_ALL_BUT_QUOTES_AND_BRACKETS = bytes(byte for byte in range(256) if byte not in b'"[]{}')


def nests_deeper_than(value: object, limit: int) -> bool:
    """Tell whether a parsed value has more than `limit` levels of lists and dicts. This does not recurse.

    >>> [nests_deeper_than({"a": [1]}, limit) for limit in (1, 2)]
    [True, False]
    """
    level = [value]
    for _ in range(limit + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return False
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return True


@contextmanager
def room_to_recurse() -> Iterator[None]:
    """Raise the recursion limit, so that code can follow a record to `MAX_JSON_DEPTH` however deep its caller is."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + MAX_JSON_DEPTH + 50)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def any_json_too_deep(records: list[bytes], texts: list[bytes]) -> bool:
    """Tell whether any JSON record is too deep, given that a parser has accepted each and taken its text out."""
    if sys.version_info < (3, 12) and sys.getrecursionlimit() <= MAX_JSON_DEPTH:
        return False  # Before Python 3.12, the recursion limit also binds parsers that are written in C.
    # Each level needs two brackets outside the text, so most records are too short to need a closer look.
    pairs = zip(records, texts, strict=True)
    return any(is_json_too_deep(record) for record, text in pairs if len(record) - len(text) > 2 * MAX_JSON_DEPTH)


def is_json_too_deep(data: bytes) -> bool:
    r"""Tell whether unparsed JSON has more than `MAX_JSON_DEPTH` levels. Brackets within strings do not count.

    >>> [is_json_too_deep(data) for data in (b"[" * 1000, b"[" * 1001, b"[]" * 1001, b'"\\"' + b"[" * 1001)]
    [False, True, False, False]
    """
    if len(data) <= MAX_JSON_DEPTH:
        return False
    # `replace` finds a rare byte several times as fast as `count`.
    opening_brackets = len(data) - len(data.replace(b"[", b"").replace(b"{", b""))
    if opening_brackets <= MAX_JSON_DEPTH:
        return False
    without_escapes = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Keep only quotes and brackets. An opening bracket becomes 1 and a closing one -1, so a running sum is the depth.
    steps = np.frombuffer(without_escapes.translate(_BRACKETS_AS_STEPS, _ALL_BUT_QUOTES_AND_BRACKETS), np.int8)
    is_quote = steps == ord('"')
    in_string = np.logical_xor.accumulate(is_quote) | is_quote
    depths = np.cumsum(np.where(in_string, np.int8(0), steps), dtype=np.int32)
    return bool(depths.max() > MAX_JSON_DEPTH)
