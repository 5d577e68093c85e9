"""FORWARDING STUB."""

from tokprep.ordering.dedup_index import DedupIndex as Owners

__all__ = ["Owners"]
