"""What tokprep tells a person when something is wrong."""

import errno
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

log = logging.getLogger("tokprep")


class TokprepError(Exception):
    """A failure that the user can act on. The message gives the cause and the remedy."""


@contextmanager
def explained() -> Iterator[None]:
    """Turn the operating system's errors into messages with a remedy."""
    try:
        yield
    except OSError as error:
        raise from_os_error(error) from error


def from_os_error(error: OSError) -> TokprepError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "Free some space, then run the same command to go on."
    elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        remedy = "Change its permissions or choose another folder (output_dir=...), then run the command again."
    else:
        remedy = "Mend that, then run the same command to go on."
    place = f": {error.filename}" if error.filename else ""
    return TokprepError(f"{error.strerror or first_line(error)}{place}. {remedy}")


def visible(text: str) -> str:
    r"""Spell out the characters that a terminal would obey instead of showing.

    >>> print(visible("é\x1b[2J\n"))
    é\x1b[2J\n
    """
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def few(items: Iterable[object], limit: int = 8) -> str:
    """List the first few items.

    >>> few("abcd", limit=2)
    'a, b and 2 more'
    """
    names = [visible(str(item)[:200]) for item in items]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    return visible(next(iter(str(error).strip().splitlines()), type(error).__name__)[:300].rstrip("."))
