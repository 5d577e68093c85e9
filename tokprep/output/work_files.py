"""The files, beside the journal, without which a partition cannot go on from a checkpoint."""

from pathlib import Path

from tokprep.output import damage
from tokprep.output.checkpoint import Checkpoint
from tokprep.output.raw import RawShards


def work_files(raw: RawShards, checkpoint: Checkpoint) -> dict[Path, int]:
    """With how many bytes of each count. Later ones are only ever added."""
    shards = [state.open_shard for state in checkpoint.shards.values() if state.open_shard.length]
    sizes = {array.path: array.end for shard in shards for array in raw.arrays(shard).values()}
    sizes |= {damage.list_path(raw.folder, source): one.damage_bytes for source, one in enumerate(checkpoint.consumed)}
    return {path: size for path, size in sizes.items() if size}
