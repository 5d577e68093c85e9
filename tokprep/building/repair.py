"""Making missing shards again, by replaying the journal from shortly before each of them."""

import shutil
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from tokprep.building.destination import Destination
from tokprep.errors import TokprepError, log
from tokprep.output.checkpoint import SPLITS, Checkpoint
from tokprep.output.journal import Formatted, Journal, ShardId
from tokprep.pipeline import flow
from tokprep.pipeline.publish import Target, put_in_place
from tokprep.pipeline.stages import Stages
from tokprep.pipeline.steps import OpenPartition, Steps
from tokprep.pipeline.upload import Uploader
from tokprep.spec.resolved import ResolvedJob
from tokprep.storage.durable import inside


def missing_shards(destination: Destination, journal: Journal) -> list[ShardId]:
    return [
        key
        for key, formatted in sorted(journal.formatted.items())
        if not all(
            destination.size(name) is not None or (draft and inside(journal.folder, draft).exists())
            for name, draft in ((name, formatted.drafts.get(name)) for name in formatted.shard.files)
        )
    ]


def repair(
    job: ResolvedJob, stages: Stages, targets: Iterable[Target], destination: Destination, uploader: Uploader | None
) -> None:
    replays: dict[OpenPartition, tuple[Journal, set[ShardId]]] = {}

    def partitions() -> Iterator[OpenPartition]:
        for partition, journal, _ in targets:
            for number, wanted in enumerate(_runs(missing_shards(destination, journal), job.shuffle.reads_everything)):
                shutil.rmtree(folder := journal.folder / f"repair-{number}", ignore_errors=True)
                folder.mkdir()
                numbers = {split: sorted(one for other, one in wanted if other == split) for split in SPLITS}
                opened = stages.open(partition, folder, _last_before(journal, wanted), wanted=numbers, lists=False)
                replays[opened] = journal, wanted
                yield opened

    def restore(steps: Steps) -> None:
        pool, formatter = stages.machine.pool, stages.machine.formatter
        for step in filter(None, steps):
            partition, (journal, wanted) = step.partition, replays[step.partition]
            for extent in step.checkpoint.closed:
                made = pool.next(
                    pool.call(formatter.format, partition.raw, extent, job.stem(partition.planned, extent))
                )
                _replace_record(job.folder, journal, made)
                put_in_place(job.folder, partition.raw, made)
                if uploader:
                    uploader.replace(journal, made)
                log.info(f"Made {made.shard.file} again.")
                wanted.remove(made.id)
            if step.selection.is_last:
                shutil.rmtree(partition.raw.folder)
                if wanted:
                    raise _differs(journal.formatted[min(wanted)])

    flow.run(stages, partitions(), restore)


def _runs(missing: list[ShardId], at_once: bool) -> Iterator[set[ShardId]]:
    """Neighbours are made in one replay; and all are, where each replay would have to read everything first."""
    for _, run in groupby(enumerate(missing), lambda pair: at_once or (pair[1][0], pair[1][1] - pair[0])):
        yield {key for _, key in run}


def _last_before(journal: Journal, wanted: set[ShardId]) -> Checkpoint | None:
    found = None
    for checkpoint in journal.checkpoints():
        reached = {
            split: (state.open_shard.number, state.open_shard.length) for split, state in checkpoint.shards.items()
        }
        if all(reached[split] <= (number, 0) for split, number in wanted):
            found = checkpoint
    return found


def _replace_record(output: Path, journal: Journal, made: Formatted) -> None:
    recorded = journal.formatted[made.id]
    if made.shard.ids_xxh3 != recorded.shard.ids_xxh3:
        raise _differs(recorded)
    for name in recorded.shard.files:  # any that are left of it
        inside(output, name).unlink(missing_ok=True)
    if made.shard != recorded.shard:  # another version of a library encodes the same ids in other bytes
        journal.amend(Formatted(number=made.number, shard=made.shard, drafts={}))


def _differs(recorded: Formatted) -> TokprepError:
    return TokprepError(
        f"{recorded.shard.file} does not come out as it did before, so its input must have changed. "
        "Restore the input, or start again with overwrite=true."
    )
