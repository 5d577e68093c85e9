"""FORWARDING STUB."""

from tokprep.storage.discovery import FileFilter as Wanted  # noqa: F401
from tokprep.storage.discovery import NoSuchSplit  # noqa: F401
