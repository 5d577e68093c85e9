"""FORWARDING STUB."""

from typing import Any


def has_ids(output: Any) -> bool:
    return output.has_ids
