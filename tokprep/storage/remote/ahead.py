"""FORWARDING STUB."""

from tokprep.storage.remote.prefetch import Ahead, Downloads, current, open_unit  # noqa: F401
