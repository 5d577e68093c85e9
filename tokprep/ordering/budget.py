"""FORWARDING STUB."""

from tokprep.ordering.selector import Budget

__all__ = ["Budget"]
