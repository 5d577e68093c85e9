"""FORWARDING STUB."""

from tokprep.arrays import FileArray
from tokprep.output.manifest import Shard
from tokprep.output.sidecars import HASHES
from tokprep.reading.output import Output

__all__ = ["Folder"]


class Folder(Output):
    """The two methods are for building/earlier.py alone."""

    def shards(self, split: str) -> list[Shard]:
        return [shard.entry for shard in self.split(split).shards]

    def hashes(self, shard: Shard) -> FileArray | None:
        return HASHES.open(self.store, shard)
