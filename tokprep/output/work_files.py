"""The files, beside the journal, without which a partition cannot go on from a checkpoint."""

from pathlib import Path

from tokprep.output import damage, removed
from tokprep.output.checkpoint import Checkpoint
from tokprep.output.raw import RawShards

OWNERS = "owners"


def work_files(raw: RawShards, checkpoint: Checkpoint) -> dict[Path, int]:
    """Its own, with how many bytes of each count. Later ones are only ever added."""
    shards = [state.open_shard for state in checkpoint.shards.values() if state.open_shard.length]
    sizes = {array.path: array.end for shard in shards for array in raw.arrays(shard).values()}
    sizes = {path: size for path, size in sizes.items() if path.exists()}  # not of a shard that growing has left alone
    for source, consumed in enumerate(checkpoint.consumed):
        sizes[damage.list_path(raw.folder, source)] = consumed.damage_bytes
        sizes[removed.list_path(raw.folder, source)] = consumed.removed_bytes
    return {path: size for path, size in sizes.items() if size}


def shared_work_files(raw: RawShards, checkpoint: Checkpoint) -> dict[Path, int]:
    """The same for those that all partitions add to, and that stay when they are finished."""
    return {owners_log(raw.folder.parent, transform): size for transform, size in checkpoint.owners.items()}


def owners_log(hidden_folder: Path, transform: int) -> Path:
    return hidden_folder / OWNERS / str(transform)
