"""FORWARDING STUB."""

from tokprep.storage.discovery import NoSuchSplit, Wanted  # noqa: F401
