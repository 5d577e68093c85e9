"""What tokprep tells a person when something is wrong."""

import errno
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

log = logging.getLogger("tokprep")

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FORBIDDEN = (errno.EACCES, errno.EPERM, errno.EROFS)
_NO_MEMORY = "Out of memory. Lower resources.workers or give the job more memory, then run the same command to go on."

MASK = "REDACTED"
# Folders are named after masked URLs, so a change to these words would rename some.
SECRET_WORDS = "x-amz-|x-goog-|token|sig|key|secret|credential|pass|pwd|auth|expires|policy"
_SECRET = re.compile(
    rf"(?i)((?:[?&]|&amp;)(?=[\w-]{{0,60}}?(?:{SECRET_WORDS}))[\w-]{{1,80}}=)(?!{MASK})[^&#\s'\"]+"  # A URL's query.
    rf"|(://)(?!{MASK})[^/?#\s]+(?=@)"  # A URL's user and password.
    r"|(\bBearer |\bSignature=(?=[0-9a-f]{64}))[\w.~+/=-]{8,}"  # A header's value.
    r"|\bhf_[a-z0-9]{20,}"  # A token for the Hub.
)
_SECRET_VARIABLES = ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SHORTEST_SECRET = 16  # A shorter value may be a placeholder such as "test", which is also an ordinary word.


class TokprepError(Exception):
    """A failure that the user can act on. The message gives the cause and the remedy."""

    def __str__(self) -> str:
        return _visible_lines(super().__str__())


def _make_record_visible(record: logging.LogRecord) -> bool:
    """Escape a log message, which may quote a file name or a corpus's text."""
    record.msg = _visible_lines(record.getMessage())
    record.args = None
    return True


log.addFilter(_make_record_visible)


@contextmanager
def explained() -> Iterator[None]:
    """Prepare the errors of an entry point for the user.

    Secrets are masked in every error. An `OSError` or a `MemoryError` becomes a `TokprepError` with a remedy.
    """
    try:
        yield
    except Exception as error:
        _redact_chain(error, set())
        if isinstance(error, OSError):
            raise TokprepError(redacted(str(from_os_error(error)))) from error
        if isinstance(error, MemoryError):
            raise TokprepError(_NO_MEMORY) from error
        raise


def redacted(text: str) -> str:
    """Mask the secrets in a text, such as those in the URLs and headers that libraries quote in their errors.

    >>> redacted("301 for url 'https://me:pw@s3.example/a?v=1&X-Amz-Signature=9f3c', as it moved")
    "301 for url 'https://REDACTED@s3.example/a?v=1&X-Amz-Signature=REDACTED', as it moved"
    """
    for name in _SECRET_VARIABLES:
        if len(secret := os.environ.get(name, "").strip()) >= _SHORTEST_SECRET:
            text = text.replace(secret, MASK)
    return _SECRET.sub(rf"\1\2\3{MASK}", text)


def _redact_chain(error: BaseException | None, seen: set[int]) -> None:
    """Mask the secrets in an error, and in the errors that led to it, as a traceback prints those too."""
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        error.args = tuple(redacted(argument) if isinstance(argument, str) else argument for argument in error.args)
        for inner in (error.__cause__, error.__context__, *error.args):
            _redact_chain(inner if isinstance(inner, BaseException) else None, seen)


@contextmanager
def writing_to(description: str, folder: str | os.PathLike[str], setting: str) -> Iterator[None]:
    """Label any OSError with the folder that was being written, so that `from_os_error` can name it in the remedy.

    `description` is such as "the cache", and `setting` is the key that moves the folder, such as "cache_dir".
    If these blocks are nested, the innermost label wins, unless the error names a file outside that block's folder.
    The error keeps its type, and its label survives pickling.
    """
    try:
        yield
    except OSError as error:
        if _may_concern(error, Path(os.path.realpath(folder))):
            vars(error).setdefault("label", (f"{description}, {os.fspath(folder)}", setting))
        raise


def _may_concern(error: OSError, folder: Path) -> bool:
    """Return False if an error names a file that is neither in the folder nor one of the folders above it."""
    if not isinstance(error.filename, str | Path) or not os.path.isabs(error.filename):
        return True
    named = Path(os.path.realpath(error.filename))
    return named.is_relative_to(folder) or folder.is_relative_to(named)


def from_os_error(error: OSError) -> TokprepError:
    """Add a remedy to an error of the operating system."""
    folder, setting = vars(error).get("label", (None, "output_dir"))
    if error.errno == errno.ENOMEM:
        return TokprepError(_NO_MEMORY)
    if error.errno in FULL and folder:
        remedy = (
            f"There is no room in {folder}. Free some space or move it ({setting}=...), then run the command again."
        )
    elif error.errno in FULL:
        remedy = "Free some space, then run the same command to go on."
    elif error.errno in _FORBIDDEN:
        remedy = f"Change its permissions or choose another folder ({setting}=...), then run the command again."
    else:
        remedy = "Fix the cause of that error, then run the same command to go on."
    file = f": {error.filename}" if error.filename else ""
    return TokprepError(f"{error.strerror or first_line(error)}{file}. {remedy}")


def visible(text: str) -> str:
    r"""Escape the characters that a terminal would obey instead of showing.

    >>> print(visible("é\x1b[2J\n"))
    é\x1b[2J\n
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def _visible_lines(text: str) -> str:
    return "\n".join(map(visible, text.split("\n")))


def few(items: Iterable[object], limit: int = 8) -> str:
    """List the first few items.

    >>> few("abcd", limit=2)
    'a, b and 2 more'
    """
    names = [visible(str(item)[:200]) for item in items]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def short(number: float) -> str:
    """Format a number with at most one decimal and a suffix.

    >>> short(49_321_461), short(950), short(1.5e12)
    ('49.3M', '950', '1.5T')
    """
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return f"{number / size:.1f}".removesuffix(".0") + suffix
    return f"{number:.1f}".removesuffix(".0")


def duration(seconds: float) -> str:
    """Format a time as hours, minutes and seconds, such as 1:02:03."""
    return str(timedelta(seconds=round(seconds)))


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and the errors that led to it, outermost first, even those hidden by `raise ... from None`."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, made short and safe enough to quote in one of ours."""
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    # Secrets are masked before the line is cut, as half a secret would not be recognised.
    return visible(redacted(line)[:300].rstrip("."))
