"""Read arrays in a bucket a slice at a time, as `arrays.py` does for local files."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tokprep.errors import TokprepError
from tokprep.storage.arrays import FileArray
from tokprep.storage.bucket import Bucket
from tokprep.tables import Array


@dataclass(frozen=True)
class ObjectArray(FileArray):
    """An array in an object, read by ranged requests. Its `path` is the object's name."""

    bucket: Bucket
    version: str  # The version that the object must still have.
    block_bytes: int  # The size of each request.

    def __getitem__(self, items: slice) -> Array:
        first_item, stop_item, _ = items.indices(self.count)
        start = self.offset + first_item * self.dtype.itemsize
        stop = self.offset + max(stop_item, first_item) * self.dtype.itemsize
        block_starts = range(start - start % self.block_bytes, stop, self.block_bytes)
        spans = (range(block_start, block_start + self.block_bytes) for block_start in block_starts)
        content = b"".join(_read_block(self.bucket, str(self.path), self.version, span) for span in spans)
        return np.frombuffer(content[start - block_starts.start : stop - block_starts.start], self.dtype)

    def map(self) -> Array:
        return self[:]


@lru_cache(8)
def _read_block(bucket: Bucket, name: str, version: str, span: range) -> bytes:
    stored = bucket.get_object(name, span)
    if stored is None or stored.version != version:
        raise TokprepError(f"{bucket}/{name} has changed while it was read. Wait until it is at rest, then try again.")
    return stored.content
