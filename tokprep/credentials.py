"""Keeping the secret parts of a URL out of everything that is saved or printed.

A URL is masked as soon as it comes in. The secrets wait in the environment, which workers and cluster tasks inherit.
"""

import json
import os
import re

_VARIABLE = "TOKPREP_URL_SECRETS"
_MASK = "REDACTED"
_LOGIN = re.compile(r"(?<=://)[^/?#\s]+(?=@)")
_SECRET_WORDS = "x-amz-|x-goog-|token|sig|key|secret|credential|pass|pwd|auth|expires|policy"
_PARAMETER = re.compile(rf"(?i)([?&][\w-]*(?:{_SECRET_WORDS})[\w-]*=)[^&#]*")


def mask(url: str) -> str:
    """Replace a URL's login and signature, and remember them for `unmask`.

    >>> mask("https://me:pw@example.org/a.jsonl?part=2&token=abc")
    'https://REDACTED@example.org/a.jsonl?part=2&token=REDACTED'
    """
    if "://" not in url:
        return url
    masked = _PARAMETER.sub(rf"\1{_MASK}", _LOGIN.sub(_MASK, url, count=1))
    if masked != url:
        os.environ[_VARIABLE] = json.dumps(_known() | {masked: url})
    return masked


def unmask(url: str) -> str:
    return _known().get(url, url)


def _known() -> dict[str, str]:
    return json.loads(os.environ.get(_VARIABLE, "{}"))
