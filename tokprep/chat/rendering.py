"""FORWARDING STUB."""

from tokprep.chat.encode import Renderer  # noqa: F401
