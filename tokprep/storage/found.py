"""FORWARDING STUB."""

from tokprep.storage.input_files import changed, vanished  # noqa: F401
