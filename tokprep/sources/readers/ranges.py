"""FORWARDING STUB."""

from tokprep.sources.readers import FindRanges, ranges_of  # noqa: F401
