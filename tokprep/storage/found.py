"""FORWARDING STUB."""

from tokprep.storage.input_files import Found, changed, vanished  # noqa: F401
