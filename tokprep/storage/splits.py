"""FORWARDING STUB."""

from tokprep.storage.file_names import splits_of  # noqa: F401
