"""FORWARDING STUB."""

from tokprep.storage.remote.prefetch import DownloadPool as Downloads  # noqa: F401
from tokprep.storage.remote.prefetch import Prefetcher as Ahead  # noqa: F401
from tokprep.storage.remote.prefetch import current_prefetcher as current  # noqa: F401
from tokprep.storage.remote.prefetch import open_unit  # noqa: F401
