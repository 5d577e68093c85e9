"""FORWARDING STUB."""

from tokprep.actions.html import write_page  # noqa: F401
