"""FORWARDING STUB."""

from tokprep.tokenization.token_bytes import Speller  # noqa: F401
