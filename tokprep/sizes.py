"""The sizes and intervals that tune a job.

None of them has any effect on the output's bytes. They are no settings of the user's. Tests pass small ones, so that a
few kilobytes of input cross every boundary.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """How much a job handles at a time, and how long it waits."""

    # Leases
    heartbeat_seconds: float = 2  # How often the holder renews a lease in a folder.
    bucket_heartbeat_seconds: float = 5  # The same in a bucket, where each renewal is a request.
    lease_seconds: float = 45  # A lease that was not renewed for this long may be taken over.
    grace_seconds: float = 3  # The workers of a killed job hold its file lock until they have ended too.

    # Buckets
    upload_part_bytes: int = 32 << 20  # The size of one part of a multipart upload.
    download_block_bytes: int = 4 << 20  # An array in a bucket is read in blocks of this size.

    # Remote inputs
    download_piece_bytes: int = 2 << 20  # The most that one request of a prefetcher asks for.

    # Searching an output
    search_task_tokens: int = 1 << 23  # How much of a shard one worker searches at a time.
    search_block_tokens: int = 1 << 18  # How much of that is decoded at once. It should fit the processor's cache.


DEFAULT_SIZES = Sizes()
