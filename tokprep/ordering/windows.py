"""FORWARDING STUB."""

from tokprep.ordering.stream import Windowed

__all__ = ["Windowed"]
