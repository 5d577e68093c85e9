"""FORWARDING STUB."""

from tokprep.chat.template import ChatSettings  # noqa: F401
