"""Reading a finished output's shards back, through the sink that wrote them."""

from collections.abc import Iterator

import numpy as np

from tokprep.output.folder import Folder
from tokprep.output.manifest import Shard
from tokprep.sinks.base import Sink, built_in
from tokprep.storage.durable import inside
from tokprep.tables import Array


def sink_of(folder: Folder) -> type[Sink]:
    """For a user's format this is `Sink` itself, which reads what `keep_ids` wrote."""
    return next((sink for sink in built_in() if sink.format == folder.manifest.format), Sink)


def has_ids(folder: Folder) -> bool:
    return sink_of(folder).encodes_ids or all(shard.offset is not None for shard in folder.manifest.shards)


def id_blocks(folder: Folder, shard: Shard) -> Iterator[Array]:
    if (ids := folder.ids(shard)) is not None:
        yield from ids.blocks()
        return
    with folder.files.on_disk([shard.file]) as copy:
        yield from sink_of(folder).decode_ids(inside(copy, shard.file))


def stored_texts(folder: Folder, shard: Shard) -> Iterator[str]:
    """A text for each row, if that is what the format holds."""
    if not has_ids(folder):
        with folder.files.on_disk([shard.file]) as copy:
            yield from sink_of(folder).stored_texts(inside(copy, shard.file)) or ()


def read_ids(folder: Folder, shard: Shard, start: int, stop: int) -> Array:
    if (ids := folder.ids(shard)) is not None:
        return ids[start:stop]
    found, reached = [], 0
    for block in id_blocks(folder, shard):
        if reached + len(block) > start:
            found.append(block[max(start - reached, 0) : stop - reached])
        if (reached := reached + len(block)) >= stop:
            break
    return np.concatenate(found)
