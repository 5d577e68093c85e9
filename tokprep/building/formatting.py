"""What a worker does with a raw shard: give it the sink's format, and take its checksums."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tokprep.arrays import FileArray, npy_header
from tokprep.batch import PADDING
from tokprep.building.workshop import Workshop
from tokprep.hashing import checksum, checksums
from tokprep.output import durable, index
from tokprep.output.journal import Extent, Formatted
from tokprep.output.manifest import File, Shard
from tokprep.output.plan import Partition
from tokprep.output.writer import cut_back, raw_paths
from tokprep.sinks import RawShard


def format_shard(shop: Workshop, partition: Partition, folder: Path, extent: Extent) -> Iterator[Formatted]:
    """It may be repeated after a crash at any point."""
    setup = shop.setup
    ids_path, segments_path = raw_paths(folder, extent)
    segments = _finish_index(segments_path, extent)
    cut_back(folder, Extent(extent.split, extent.number, extent.length, len(segments)), setup.layout)
    raw = RawShard(
        ids=FileArray(ids_path, setup.layout.dtype, setup.layout.header_bytes, extent.length),
        segments=segments,
        layout=setup.layout,
        stem=setup.stem(partition, extent.split, extent.number),
        pads=setup.job.packer.pads,
        inputs=setup.plan.inputs,
        subsets=setup.subsets,
        encoder=setup.encoder,
        tokenizer_name=setup.plan.tokenizer.name,
        threads=setup.job.resources.worker_count,
        format_version=setup.plan.format_version,
    )
    setup.job.sink.write(raw)
    index_name = f"index/{raw.stem}.segments"
    drafts = raw.drafts | {index_name: segments_path}
    padding = documents = 0
    for block, starts, ends in raw.spans():
        is_padding = block["input"] == PADDING
        padding += int((ends - starts)[is_padding].sum())
        documents += int(np.count_nonzero((block["position"] == 0) & ~is_padding))
    raw_sums = checksums(ids_path, {0, raw.ids.offset})
    sums = {path: raw_sums[0] if path == ids_path else checksum(path) for path in drafts.values()}
    shard = Shard(
        split=extent.split,
        file=next(iter(drafts)),
        index=index_name,
        offset=raw.offset,
        length=extent.length,
        padding=padding,
        segments=len(segments),
        documents=documents,
        ids_xxh3=raw_sums[raw.ids.offset],
        files={name: File(path.stat().st_size, sums[path]) for name, path in drafts.items()},
        counts=dict(raw.counts),
    )
    for path in drafts.values():
        durable.sync(path, evict=True)  # the next shard can use its pages, which costs less than new ones
    durable.sync(folder)
    yield Formatted(number=extent.number, shard=shard, drafts={name: path.name for name, path in drafts.items()})


def _finish_index(path: Path, extent: Extent) -> FileArray:
    """Leave out the segments of a dropped last row, and write the header."""
    stored = min((path.stat().st_size - index.HEADER_BYTES) // index.SEGMENT.itemsize, extent.segments)
    segments = FileArray(path, index.SEGMENT, index.HEADER_BYTES, stored).map()
    count = index.first_ending_after(segments, extent.length - 1) + 1
    with path.open("r+b") as file:
        file.write(npy_header(index.SEGMENT, count))
        file.seek((count - 1) * index.SEGMENT.itemsize, os.SEEK_CUR)
        file.write(extent.length.to_bytes(8, "little"))
    return FileArray(path, index.SEGMENT, index.HEADER_BYTES, count)
