"""FORWARDING STUB."""

from tokprep.sources.options import TextSource  # noqa: F401
