"""FORWARDING STUB."""

from tokprep.ordering.dedup_index import ABSENT, TABLE_BITS, KeyMap

__all__ = ["ABSENT", "TABLE_BITS", "KeyMap"]
