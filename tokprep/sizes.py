"""The sizes and intervals that tune a job.

A user does not set them. Tests pass small ones, so that a few kilobytes of input cross every boundary. Only the first
group has any effect on the output's bytes.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """How much a job handles at a time, and how long it waits."""

    # Part of the format: the order of documents, and which copy of one stays, follow from these. Never change them.
    local_strides: tuple[int, int] = (64 << 10, 8 << 20)  # The least and the most bytes in a unit of a local file.
    remote_strides: tuple[int, int] = (4 << 20, 32 << 20)
    cleaning_window_documents: int = 2048  # Transforms remove documents from one such window at a time.
    cleaning_window_tokens: int = 2_000_000

    # Forecasts
    sample_bytes: int = 3 << 20  # How much is read at each position at which a source is sampled.
    forecast_margin: float = 1.05  # Tasks encode this multiple of the forecast, which is usually within 2%.

    # Encoding
    chunk_bytes: int = 4 << 20  # The text that a worker gives to the tokenizer at a time.
    chunk_entries: int = 25_000  # The most records in such a chunk.
    small_file_bytes: int = 256 << 10  # Files up to this size share a chunk.
    least_tokens_per_call: int = 10_000  # A worker is asked for at least these, however few are still needed.
    temporary_block_bytes: int = (8 << 20) // 3  # A block ends with the chunk that brings it to this size.
    durable_block_bytes: int = 64 << 20
    durable_portion_bytes: int = 32 << 20  # The most input in a durable block of a unit that workers share.
    slots_per_worker: int = 12  # The temporary blocks that a worker can keep in memory.
    block_sync_seconds: float = 60  # How long a worker leaves its durable blocks unsynced.

    # Ordering
    step_bytes: int = 12 << 20  # The ids that move from the budget to the disk together.
    slice_bytes: int = 48 << 20  # The most that one worker gathers at a time.
    read_ahead_bytes: int = 256 << 20  # For each worker, how much may wait in temporary blocks for its turn.
    sort_in_memory: int = 500_000  # The documents that a shuffle sorts without the disk. A mix's sources share them.
    sort_bucket_bits: int = 8  # Beyond that, it divides them among files by this many bits of their keys: 2, 4 or 8.
    checkpoint_seconds: float = 60  # A checkpoint follows each shard. Within a long shard, one is taken this often.
    dedup_table_bits: int = 22  # Dedup's table of keys in memory has 2**dedup_table_bits slots.
    earlier_keys_in_memory: int = 4_000_000  # The keys of `after` that are sorted without the disk.

    # Writing a global shuffle in tasks
    batch_bytes: int = 16 << 30  # The slices for which each block is read once. They wait in the scratch folder.
    batch_ranges: int = 12_000_000  # A batch also ends with this many ranges of blocks. Each takes 24 bytes of memory.
    regroup_bytes: int = 128 << 20  # The part of a batch that a worker holds in memory.
    read_gap_bytes: int = 64 << 10  # Up to this much is read and ignored, rather than making two reads of one block.

    # The sizes of a job from which on the user is warned
    many_dedup_keys: int = 500_000_000  # Their files then take 8 GB, and no longer stay in a usual task's page cache.
    many_documents: int = 2_000_000_000  # Ordering them takes about an hour.
    many_reads: int = 100_000_000  # At 50,000 opens a second, they take half an hour.

    # Leases
    heartbeat_seconds: float = 2  # How often the holder renews a lease in a folder.
    bucket_heartbeat_seconds: float = 5  # The same in a bucket, where each renewal is a request.
    lease_seconds: float = 45  # A lease that was not renewed for this long may be taken over.
    grace_seconds: float = 3  # How long to wait for a file lock, which a killed job's workers hold until they end.

    # Buckets
    upload_part_bytes: int = 32 << 20  # The size of one part of a multipart upload.
    download_block_bytes: int = 4 << 20  # An array in a bucket is read in blocks of this size.

    # Remote inputs
    download_piece_bytes: int = 2 << 20  # The most that one request of a prefetcher asks for.

    # Searching an output
    search_task_tokens: int = 1 << 23  # How much of a shard one worker searches at a time.
    search_block_tokens: int = 1 << 18  # How much of that is decoded at once. It should fit the processor's cache.


DEFAULT_SIZES = Sizes()
