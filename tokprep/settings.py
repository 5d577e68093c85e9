"""Declare settings, and check the values that people type for them.

A setting is a dataclass field of a stage or of the job. Its `metadata` may hold the markers of this module, which
combine with `|`:

    scratch: str | None = field(default=None, metadata=PATH | FREE)
"""

import dataclasses
import os
import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from tokprep.errors import TokprepError

VERSION = "0.1.0"
"""The release of tokprep. Manifests record it."""

_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_MULTIPLIERS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_COUNT = re.compile(r"(?P<digits>\d+(?:\.\d*)?(?:e\+?\d{1,2})?)\s*(?P<suffix>[kmgt]i?|b)?")
_URL_START = re.compile(r"[a-z][a-z0-9+]*://|(s3|gs):/")  # `Path` leaves only one of a URL's two slashes.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Syntax:
    """How the command line reads a setting's value. The default leaves that to Hydra, which guesses the type."""

    is_text: bool = False  # `nan`, `2024_10` and `[SEP]` stay strings.
    is_path: bool = False  # A comma is part of the value, except in a sweep.
    is_literal: bool = False  # A comma is always part of the value, and \n, \r and \t are escapes.
    takes_list: bool = False  # Although it is text, `[a,b]` is a list.


FREE = {"is_free": True}
"""Marks a setting that has no effect on an output's bytes, and so is no part of its identity."""

# A setting may have one of these. `config.arguments` applies them.
TEXT = {"syntax": Syntax(is_text=True)}
TEXTS = {"syntax": Syntax(is_text=True, takes_list=True)}
PATH = {"syntax": Syntax(is_text=True, is_path=True)}
PATHS = {"syntax": Syntax(is_text=True, is_path=True, takes_list=True)}
LITERAL = {"syntax": Syntax(is_text=True, is_literal=True)}


def is_free(field: "dataclasses.Field[Any]") -> bool:
    """Return whether a setting is marked `FREE`."""
    return FREE.items() <= field.metadata.items()


def count(key: str, value: object, minimum: int = 1) -> int:
    """Parse a whole number as people type it. `key` names the setting in the error for any other value.

    >>> [count("max_tokens", typed) for typed in ("10B", "1.5M", 1e9, "1Gi", "10_000")]
    [10000000000, 1500000, 1000000000, 1073741824, 10000]
    """
    text = str(value).strip().lower().replace("_", "")
    if match := _COUNT.fullmatch(text):
        number = Decimal(match["digits"]) * _MULTIPLIERS[match["suffix"] or ""]
        if number == int(number) and minimum <= number < 2**63:
            return int(number)
    raise TokprepError(f"{key}={value} is not a whole number of {minimum} or more. Write it like 2048, 1.5M or 1Gi.")


def optional_count(key: str, value: object, minimum: int = 1) -> int | None:
    """Parse a whole number as `count` does, but let None through."""
    return None if value is None else count(key, value, minimum)


def check_choice(key: str, value: object, options: Collection[object]) -> None:
    """Refuse a value that is not one of the options."""
    if not isinstance(value, str | None) or value not in options:
        raise TokprepError(f"{key}={value} is not an option. Choose from: {', '.join(map(str, options))}.")


def check_flags(prefix: str, stage: Any) -> None:
    """Refuse a value such as `no` in a stage's bool field, which Python would take for true.

    `prefix` comes before the field's name in the message, as in `tokenizer.`.
    """
    for field in dataclasses.fields(stage):
        if field.type is not bool:
            continue
        value = getattr(stage, field.name)
        if not isinstance(value, bool):
            raise TokprepError(f"{prefix}{field.name}={value} is not an option. Choose true or false.")


def absolute(path: str | os.PathLike[str], key: str = "This path") -> str:
    """Make a local path absolute, and expand `~`. Refuse a URL, which would become a folder named after its scheme."""
    if not isinstance(path, str | os.PathLike):
        raise TokprepError(f"{key} cannot be a {type(path).__name__}. Give a path.")
    text = os.fspath(path)
    if _URL_START.match(text):
        raise TokprepError(
            f"{key} has to be on a local disk, and {text} is a URL. Name a local one, and copy the files to or from "
            "there. Where a key does take a URL, as output_dir does, give it as a string."
        )
    return os.path.abspath(os.path.expanduser(path))


def cache_root() -> Path:
    """Return the folder of tokprep's own cache: `TOKPREP_CACHE`, or else `tokprep` in the user's cache folder."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("TOKPREP_CACHE") or Path(user_cache, "tokprep")).expanduser().absolute()


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested settings into one mapping, with dotted keys as on the command line.

    >>> flatten({"seed": 1, "sink": {"dtype": "uint32"}})
    {'seed': 1, 'sink.dtype': 'uint32'}
    """
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
