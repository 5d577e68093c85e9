"""FORWARDING STUB."""

from tokprep.runtime.worker import tune_memory as tune  # noqa: F401
