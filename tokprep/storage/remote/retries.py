"""FORWARDING STUB."""

from tokprep.storage.remote.http import FIRST_CONTACT_WAITS_SECONDS, WAITS_SECONDS, retrying  # noqa: F401
