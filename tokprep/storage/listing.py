"""FORWARDING STUB."""

from tokprep.storage.discovery import Paths, clean_paths, list_paths  # noqa: F401
