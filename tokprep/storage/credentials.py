"""Keep the secret parts of a URL out of everything that is saved or printed.

A URL is masked as soon as it comes in, and the rest of tokprep handles only the masked text. `unmask` gives the
original back at the moment of a request.

Whatever might be a secret is masked, so distinct URLs can look alike. Within one job or command, such URLs are
numbered in their order. The numbers tell nothing about the secrets, and stay the same with fresh signatures.

The originals stay in memory, which forked workers inherit. The originals of URLs from the command line also go into
the environment, because the tasks of a sweep are new processes that get only the masked text.
"""

import hashlib
import os
import re
from collections.abc import Iterable

from tokprep.errors import MASK, SECRET_WORDS

_LOGIN = re.compile(r"(?<=://)[^/?#\s]+(?=@)")
_SECRET_PARAMETER = re.compile(rf"(?i)([?&][\w-]*(?:{SECRET_WORDS})[\w-]*=)[^&#]*")

# Both map a masked URL to its original.
_in_use: dict[str, str] = {}  # The URLs that `unmask` knows.
_typed: dict[str, str] = {}  # The URLs from the command line.


class Masked(str):
    """A masked URL that carries its original, since another job's URL may look the same when masked."""

    original: str


def mask(url: str, taken: dict[str, str] | None = None) -> str:
    """Return a URL with its login and signature replaced, or unchanged if it has none.

    `taken` maps earlier masked URLs to their originals. If the mask of `url` is there for another original, it gets a
    number. The result is added to `taken`.

    >>> mask("https://me:pw@example.org/a.jsonl?part=2&token=abc")
    'https://REDACTED@example.org/a.jsonl?part=2&token=REDACTED'
    >>> taken = {}
    >>> [mask(f"https://example.org/a?key={key}", taken).partition("?")[2] for key in "aba"]
    ['key=REDACTED', 'key=REDACTED-2', 'key=REDACTED']
    """
    if "://" not in url:
        return url
    original = _original_of(url)
    redacted = _redact(original, number=1)
    if redacted == original:
        return url
    if taken is None:
        taken = {}
    is_masked_already = url != original
    text = str(url) if is_masked_already else redacted
    number = 1
    while taken.get(text, original) != original:
        number += 1
        text = _redact(original, number)
    taken[text] = original
    masked = Masked(text)
    masked.original = original
    return masked


def mask_typed(text: str) -> str:
    """Mask a value from the command line, and leave its original in the environment for the job that gets it."""
    masked = mask(text, _typed)
    if isinstance(masked, Masked):
        os.environ[_variable_for(masked)] = masked.original
    return str(masked)


def use(paths: Iterable[object]) -> None:
    """Make `unmask` return the originals of these paths from now on."""
    _in_use.update({path: path.original for path in paths if isinstance(path, Masked)})


def unmask(url: str) -> str:
    """Return the URL to request: the original of a masked one, and any other unchanged."""
    return _in_use.get(url, url)


def _original_of(url: str) -> str:
    if isinstance(url, Masked):
        return url.original
    return os.environ.get(_variable_for(url)) or unmask(url)


def _variable_for(masked_url: str) -> str:
    """Name the environment variable that holds the original of a URL from the command line.

    Each URL has its own, because Linux starts no program if a single variable is over 128 KiB.
    """
    return "TOKPREP_URL_" + hashlib.sha256(os.fsencode(masked_url)).hexdigest()[:16]


def _redact(url: str, number: int) -> str:
    word = MASK if number == 1 else f"{MASK}-{number}"
    without_login = _LOGIN.sub(word, url, count=1)
    return _SECRET_PARAMETER.sub(rf"\1{word}", without_login)
