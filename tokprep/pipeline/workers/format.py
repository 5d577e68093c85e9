"""Gives a full raw shard the sink's format, and describes the result for the journal and the manifest."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from tokprep.hashing import checksum, checksums
from tokprep.output import index
from tokprep.output.checkpoint import Extent
from tokprep.output.journal import Formatted
from tokprep.output.logs import lost
from tokprep.output.manifest import File, Shard
from tokprep.output.raw import IDS, RawShards
from tokprep.output.sidecars import KEPT_ENDS, KEPT_LINES, SEGMENTS, KeptFields
from tokprep.pipeline import saved_slices
from tokprep.sinks import RawShard, Sink
from tokprep.storage import durable
from tokprep.storage.arrays import FileArray, npy_header
from tokprep.tables import PADDING


@dataclass
class Formatter:
    """Runs the sink on raw shards."""

    sink: Sink
    new_shard: Callable[..., RawShard]  # `RawShard`, with the arguments that are the same for all shards.

    def format(self, raw: RawShards, extent: Extent, stem: str) -> Formatted:
        """Make a shard's files in the work folder, and sync them. This may be repeated after a crash at any point."""
        saved_slices.clear(raw, extent)
        extent = _trim(raw, extent)
        arrays = raw.arrays(extent)
        shard = self.new_shard(
            ids=arrays[IDS],
            segments=arrays[SEGMENTS.name],
            columns={sidecar.name: arrays[sidecar.name] for sidecar in raw.sidecars},
            kept=KeptFields(arrays[KEPT_LINES.name], arrays[KEPT_ENDS.name]) if raw.keeps_fields else None,
            stem=stem,
        )
        self.sink.write(shard)

        drafts = dict(shard.drafts)
        for sidecar in raw.sidecars:
            values = arrays[sidecar.name]
            drafts[sidecar.file_name(stem)] = values.path
            if sidecar.counted_as:
                shard.counts[sidecar.counted_as] = sum(int(np.count_nonzero(block)) for block in values.blocks())
        described = _describe(shard, extent, drafts)
        for path in drafts.values():
            durable.sync(path, evict=True)  # The next shard can use its pages, which costs less than new ones.
        durable.sync(raw.folder)
        return Formatted(
            number=extent.number, shard=described, drafts={name: path.name for name, path in drafts.items()}
        )


def _trim(raw: RawShards, extent: Extent) -> Extent:
    """Cut a raw shard's files to its length in ids, and return its exact extent. A short last row may be dropped."""
    extent = replace(extent, segments=_finish_index(raw.path(extent, SEGMENTS.name), extent))
    if raw.keeps_fields:
        (last_end,) = raw.arrays(extent)[KEPT_ENDS.name][-1:]
        extent = replace(extent, kept_bytes=int(last_end))
    raw.cut_back(extent)
    return extent


def _finish_index(path: Path, extent: Extent) -> int:
    """End the index's last segment where the shard ends, write its header, and return the number of segments."""
    segments_in_file = (path.stat().st_size - index.HEADER_BYTES) // index.SEGMENT.itemsize
    stored = min(segments_in_file, extent.segments)
    segments = FileArray(path, index.SEGMENT, index.HEADER_BYTES, stored).map()
    count = index.first_ending_after(segments, extent.length - 1) + 1
    if count > stored:
        raise lost(path)
    with path.open("r+b") as file:
        file.write(npy_header(index.SEGMENT, count))
        file.seek((count - 1) * index.SEGMENT.itemsize, os.SEEK_CUR)
        file.write(extent.length.to_bytes(8, "little"))  # `end` is a segment's first field.
    return count


def _describe(shard: RawShard, extent: Extent, drafts: dict[str, Path]) -> Shard:
    """Count a formatted shard's padding and documents, and take the checksums of its files."""
    padding = 0
    documents = 0
    for segments, starts, ends in shard.spans():
        is_padding = segments["input"] == PADDING
        padding += int((ends - starts)[is_padding].sum())
        documents += int(np.count_nonzero((segments["position"] == 0) & ~is_padding))

    # The raw file of ids is often the data file too. One reading gives its checksum with and without the header.
    ids = shard.ids
    checksum_from = checksums(ids.path, {0, ids.offset})
    files = {
        name: File(path.stat().st_size, checksum_from[0] if path == ids.path else checksum(path))
        for name, path in drafts.items()
    }
    return Shard(
        split=extent.split,
        file=next(iter(drafts)),  # A sink makes its data file first.
        index=SEGMENTS.file_name(shard.stem),
        offset=shard.offset,
        length=extent.length,
        padding=padding,
        segments=extent.segments,
        documents=documents,
        ids_xxh3=checksum_from[ids.offset],
        files=files,
        counts=dict(shard.counts),
    )
