"""One limit on the nesting of JSON. The parsers' own vary with the version of Python, and with who calls them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

DEEPEST = 1000
MAX_VALUE_DEPTH = 100
"""The limit for a value that is used whole, such as a kept field. Code that copies or prints it may then recurse."""

_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_OTHER_BYTES = bytes(byte for byte in range(256) if byte not in b'"[]{}')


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
    """Let a record be followed to the deepest level, however deep the caller is itself."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + DEEPEST + 50)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def any_too_deep(parsed: list[bytes], texts: list[bytes]) -> bool:
    """For records that a parser has taken. Each level needs two bytes beside the text, which clears most at once."""
    if sys.version_info < (3, 12) and sys.getrecursionlimit() <= DEEPEST:  # there, that limit binds parsers too
        return False
    pairs = zip(parsed, texts, strict=True)
    return any(is_too_deep(data) for data, text in pairs if len(data) - len(text) > 2 * DEEPEST)


def is_too_deep(data: bytes) -> bool:
    r"""
    >>> [is_too_deep(data) for data in (b"[" * 1000, b"[" * 1001, b"[]" * 1001, b'"\\"' + b"[" * 1001)]
    [False, True, False, False]
    """
    # `replace` finds a rare byte several times as fast as `count`.
    if len(data) <= DEEPEST or len(data) - len(data.replace(b"[", b"").replace(b"{", b"")) <= DEEPEST:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    steps = np.frombuffer(unescaped.translate(_AS_STEPS, _OTHER_BYTES), np.int8)
    is_quote = steps == ord('"')
    in_string = np.logical_xor.accumulate(is_quote) | is_quote
    return bool(np.cumsum(steps * ~in_string, dtype=np.int32).max() > DEEPEST)
