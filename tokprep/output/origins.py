"""FORWARDING STUB."""

from tokprep.reading.output import source_configs  # noqa: F401
