"""FORWARDING STUB."""

from tokprep.runtime.pool import Backlog  # noqa: F401
