"""Giving a raw shard the sink's format, and taking its checksums."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from tokprep.arrays import FileArray, npy_header
from tokprep.hashing import checksum, checksums
from tokprep.output import index, kept
from tokprep.output.checkpoint import Extent
from tokprep.output.journal import Formatted
from tokprep.output.manifest import HASHES, File, Shard
from tokprep.output.raw import RawShards, lost
from tokprep.pipeline import deferred
from tokprep.schema import HASH, MASK
from tokprep.sinks import RawShard, Sink
from tokprep.storage import durable
from tokprep.tables import PADDING


@dataclass
class Formatter:
    sink: Sink
    new_shard: Callable[..., RawShard]  # with the fields that are the same for all shards

    def format(self, raw: RawShards, extent: Extent, stem: str) -> Formatted:
        """It may be repeated after a crash at any point."""
        deferred.clear(raw, extent)
        extent = replace(extent, segments=_finish_index(raw.path(extent, "segments"), extent))
        if raw.keeps_fields:
            extent = replace(extent, kept_bytes=int(raw.arrays(extent)[kept.ENDS][-1:][0]))
        raw.cut_back(extent)
        arrays = raw.arrays(extent)
        ids, segments = arrays.pop("ids"), arrays.pop("segments")
        fields = kept.KeptFields(arrays.pop(kept.LINES), arrays.pop(kept.ENDS)) if raw.keeps_fields else None
        hashes = arrays.pop(HASH.name, None)
        shard = self.new_shard(ids=ids, segments=segments, columns=arrays, kept=fields, stem=stem)
        self.sink.write(shard)
        index_name = f"index/{stem}.segments"
        drafts = shard.drafts | {index_name: segments.path}
        if hashes is not None:
            drafts[f"index/{stem}.{HASHES}"] = hashes.path
        if (mask := arrays.get(MASK.name)) is not None:
            drafts[f"{stem}.{MASK.name}"] = mask.path
            shard.counts["trained"] = sum(int(np.count_nonzero(block)) for block in mask.blocks())
        if fields:
            drafts.update(zip(kept.file_names(index_name), (fields.lines.path, fields.ends.path), strict=True))
        padding = documents = 0
        for block, starts, ends in shard.spans():
            is_padding = block["input"] == PADDING
            padding += int((ends - starts)[is_padding].sum())
            documents += int(np.count_nonzero((block["position"] == 0) & ~is_padding))
        raw_sums = checksums(ids.path, {0, ids.offset})
        sums = {path: raw_sums[0] if path == ids.path else checksum(path) for path in drafts.values()}
        recorded = Shard(
            split=extent.split,
            file=next(iter(drafts)),
            index=index_name,
            offset=shard.offset,
            length=extent.length,
            padding=padding,
            segments=extent.segments,
            documents=documents,
            ids_xxh3=raw_sums[ids.offset],
            files={name: File(path.stat().st_size, sums[path]) for name, path in drafts.items()},
            counts=dict(shard.counts),
        )
        for path in drafts.values():
            durable.sync(path, evict=True)  # the next shard can use its pages, which costs less than new ones
        durable.sync(raw.folder)
        return Formatted(
            number=extent.number, shard=recorded, drafts={name: path.name for name, path in drafts.items()}
        )


def _finish_index(path: Path, extent: Extent) -> int:
    """Leave out the segments of a dropped last row, write the header, and give the count."""
    stored = min((path.stat().st_size - index.HEADER_BYTES) // index.SEGMENT.itemsize, extent.segments)
    segments = FileArray(path, index.SEGMENT, index.HEADER_BYTES, stored).map()
    if (count := index.first_ending_after(segments, extent.length - 1) + 1) > stored:
        raise lost(path)
    with path.open("r+b") as file:
        file.write(npy_header(index.SEGMENT, count))
        file.seek((count - 1) * index.SEGMENT.itemsize, os.SEEK_CUR)
        file.write(extent.length.to_bytes(8, "little"))
    return count
