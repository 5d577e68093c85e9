"""Making missing shards again, by replaying the journal from shortly before each of them."""

import shutil
from itertools import groupby
from pathlib import Path

from tokprep.building.formatting import format_shard
from tokprep.building.pipeline import Pipeline
from tokprep.building.publisher import put_in_place
from tokprep.building.workshop import Workshop
from tokprep.errors import TokprepError, log
from tokprep.output.durable import inside
from tokprep.output.journal import Checkpoint, Formatted, Journal
from tokprep.output.plan import Partition
from tokprep.runtime.pool import Group


def missing_shards(output: Path, journal: Journal) -> list[tuple[str, int]]:
    return [
        key
        for key, formatted in sorted(journal.formatted.items())
        if not all(
            inside(output, name).exists() or (draft and inside(journal.folder, draft).exists())
            for name, draft in ((name, formatted.drafts.get(name)) for name in formatted.shard.files)
        )
    ]


def repair(shop: Workshop, partition: Partition, journal: Journal) -> None:
    missing = missing_shards(shop.setup.folder, journal)
    # A global shuffle has to read everything first, so it does all shards in one go; otherwise each run is done alone.
    at_once = shop.setup.job.shuffle == "global"
    for _, run in groupby(enumerate(missing), lambda pair: at_once or (pair[1][0], pair[1][1] - pair[0])):
        _rebuild(shop, partition, journal, {key for _, key in run})


def _rebuild(shop: Workshop, partition: Partition, journal: Journal, wanted: set[tuple[str, int]]) -> None:
    start = None
    for checkpoint in journal.checkpoints():
        if all(_is_before(checkpoint, *key) for key in wanted):
            start = checkpoint
    folder = journal.folder / "repair"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    only = {split: {number for other, number in wanted if other == split} for split, _ in wanted}
    pipeline = Pipeline(shop, partition, folder, start, only)
    try:
        for checkpoint in pipeline.checkpoints(lambda: None):
            for extent in checkpoint.closed:
                task = shop.pool.submit(Group(urgent=True), format_shard, partition, folder, extent)
                _restore(shop, journal, shop.pool.next(task))
                wanted.discard((extent.split, extent.number))
            if not wanted:
                break
    finally:
        pipeline.close()
    shutil.rmtree(folder)
    if wanted:
        raise _differs(journal.formatted[min(wanted)])


def _is_before(checkpoint: Checkpoint, split: str, number: int) -> bool:
    shard = checkpoint.lanes[split].open_shard
    return (shard.number, shard.length) <= (number, 0)


def _restore(shop: Workshop, journal: Journal, made: Formatted) -> None:
    recorded = journal.formatted[made.shard.split, made.number]
    if made.shard.ids_xxh3 != recorded.shard.ids_xxh3:
        raise _differs(recorded)
    for name in recorded.shard.files:  # any that are left of it
        inside(shop.setup.folder, name).unlink(missing_ok=True)
    if made.shard != recorded.shard:  # another version of a library encodes the same ids in other bytes
        journal.append(Formatted(number=made.number, shard=made.shard, drafts={}))
    put_in_place(shop.setup.folder, journal.folder / "repair", made)
    log.info(f"Made {made.shard.file} again.")


def _differs(recorded: Formatted) -> TokprepError:
    return TokprepError(
        f"{recorded.shard.file} does not come out as it did before, so its input must have changed. "
        "Restore the input, or start again with overwrite=true."
    )
