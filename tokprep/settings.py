"""Checking the values that people type."""

import dataclasses
import os
import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from tokprep.errors import TokprepError

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SUFFIXES |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_COUNT = re.compile(r"(\d+(?:\.\d*)?(?:e\+?\d{1,2})?)\s*([kmgt]i?|b)?")

FREE = {"identity": False}
"""Field metadata for a setting that has no say in an output's bytes."""


def count(key: str, value: object, minimum: int = 1) -> int:
    """Read a whole number as people type it.

    >>> [count("max_tokens", typed) for typed in ("10B", "1.5M", 1e9, "1Gi", "10_000")]
    [10000000000, 1500000, 1000000000, 1073741824, 10000]
    """
    if match := _COUNT.fullmatch(str(value).strip().lower().replace("_", "")):
        number = Decimal(match[1]) * _SUFFIXES[match[2] or ""]
        if number == int(number) and minimum <= number < 2**63:
            return int(number)
    raise TokprepError(f"{key}={value} is not a whole number of {minimum} or more. Write it like 2048, 1.5M or 1Gi.")


def optional_count(key: str, value: object, minimum: int = 1) -> int | None:
    return None if value is None else count(key, value, minimum)


def check_choice(key: str, value: object, options: Collection[object]) -> None:
    if not isinstance(value, str | None) or value not in options:
        raise TokprepError(f"{key}={value} is not an option. Choose from: {', '.join(map(str, options))}.")


def check_flags(group: str, stage: Any) -> None:
    """Refuse `add_eos=no` and the like, which Python would take for true."""
    for field in dataclasses.fields(stage):
        if field.type is bool and not isinstance(value := getattr(stage, field.name), bool):
            raise TokprepError(f"{group}{field.name}={value} is not an option. Choose true or false.")


def absolute(path: str | os.PathLike[str], key: str = "This path") -> str:
    """A URL would make a local folder named after its scheme. `Path` leaves only one of its slashes."""
    if not isinstance(path, str | os.PathLike):
        raise TokprepError(f"{key} cannot be a {type(path).__name__}. Give a path.")
    if re.match(r"[a-z][a-z0-9+]*://|(s3|gs):/", text := os.fspath(path)):
        raise TokprepError(
            f"{key} has to be on a local disk, and {text} is a URL. Name a local one, and copy the files to or from "
            "there. Where a key does take a URL, as output_dir does, give it as a string."
        )
    return os.path.abspath(os.path.expanduser(path))


def cache_root() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("TOKPREP_CACHE") or Path(base, "tokprep")).expanduser().absolute()


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Name nested settings as on the command line.

    >>> flatten({"seed": 1, "sink": {"dtype": "uint32"}})
    {'seed': 1, 'sink.dtype': 'uint32'}
    """
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
