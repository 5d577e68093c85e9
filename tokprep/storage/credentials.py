"""Keeping the secret parts of a URL out of everything that is saved or printed.

A URL is masked as soon as it comes in. The secrets wait in the environment, which workers and cluster tasks inherit.
Whatever might be a secret is masked, so distinct URLs can look alike. Those of one job or command are then numbered
in their order, which tells nothing of the secrets and stays the same with fresh signatures.
"""

import json
import os
import re
from collections.abc import Iterable
from itertools import count

from tokprep.errors import MASK, SECRET_WORDS

_IN_USE, _TYPED = "TOKPREP_URL_SECRETS", "TOKPREP_TYPED_URL_SECRETS"
_LOGIN = re.compile(r"(?<=://)[^/?#\s]+(?=@)")
_PARAMETER = re.compile(rf"(?i)([?&][\w-]*(?:{SECRET_WORDS})[\w-]*=)[^&#]*")


class Masked(str):
    """A masked URL that knows its original, since another job's may look the same."""

    original: str


def mask(url: str, taken: dict[str, str] | None = None) -> str:
    """Replace a URL's login and signature. `taken` collects the masked URLs that must stay apart, with their originals.

    >>> mask("https://me:pw@example.org/a.jsonl?part=2&token=abc")
    'https://REDACTED@example.org/a.jsonl?part=2&token=REDACTED'
    >>> taken = {}
    >>> [mask(f"https://example.org/a?key={key}", taken).partition("?")[2] for key in "aba"]
    ['key=REDACTED', 'key=REDACTED-2', 'key=REDACTED']
    """
    taken = {} if taken is None else taken
    original = url.original if isinstance(url, Masked) else (_table(_IN_USE) | _table(_TYPED)).get(url, url)
    if "://" not in original or _redact(original, 1) == original:
        return url
    text, numbers = str(url) if url != original else _redact(original, 1), count(2)
    while taken.setdefault(text, original) != original:
        text = _redact(original, next(numbers))
    masked = Masked(text)
    masked.original = original
    return masked


def mask_typed(text: str) -> str:
    """Mask a value of the command line, which reaches its job as plain text."""
    typed = _table(_TYPED)
    if isinstance(masked := mask(text, typed), Masked):
        os.environ[_TYPED] = json.dumps(typed)
    return str(masked)


def use(paths: Iterable[object]) -> None:
    """From now on, `unmask` gives the originals of these."""
    if originals := {path: path.original for path in paths if isinstance(path, Masked)}:
        os.environ[_IN_USE] = json.dumps(_table(_IN_USE) | originals)


def unmask(url: str) -> str:
    return _table(_IN_USE).get(url, url)


def _redact(url: str, number: int) -> str:
    word = MASK if number == 1 else f"{MASK}-{number}"
    return _PARAMETER.sub(rf"\1{word}", _LOGIN.sub(word, url, count=1))


def _table(variable: str) -> dict[str, str]:
    return json.loads(os.environ.get(variable, "{}"))
