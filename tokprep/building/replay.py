"""Going back to an earlier checkpoint of a partition, from which the pipeline makes the same decisions again.

A *repair* goes back to just before a missing shard, and stops when it has made that one. A *rewind* goes back for good,
when a limit changes: to the last checkpoint on which the old limit has had no effect. For example, with shards of 100
tokens and `max_tokens` raised from 250 to 400:

    checkpoints   after 100    after 200    after 250 (cut short by the limit)
    shards        0 stays      1 stays      2 is removed

The journal then ends after 200 tokens, and an ordinary resume goes on from there as a fresh build would. A shard of the
other split may have been open at that checkpoint. If it is removed, its raw files are made from its published ones.
"""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from tokprep.errors import TokprepError, log
from tokprep.hashing import checksum
from tokprep.jobspec.partitions import PartitionPlan
from tokprep.jobspec.resolve import ResolvedJob
from tokprep.output.checkpoint import SPLITS, Checkpoint, Extent
from tokprep.output.journal import Formatted, Journal, ShardId, encode
from tokprep.output.manifest import Shard
from tokprep.output.plan import Plan
from tokprep.output.raw import IDS, RawShards
from tokprep.output.sidecars import sidecars_of
from tokprep.pipeline import flow
from tokprep.pipeline.publish import PartitionWork, publish_drafts
from tokprep.pipeline.stages import Stages
from tokprep.pipeline.steps import OpenPartition, Steps
from tokprep.settings import flatten
from tokprep.storage import durable
from tokprep.storage.arrays import FileArray
from tokprep.storage.store import OutputStore, inside
from tokprep.tables import Array, as_bytes


def checkpoints_while(journal: Journal, is_usable: Callable[[Checkpoint], bool]) -> list[Checkpoint]:
    """Return a journal's checkpoints up to the first that is not usable. A replay starts from the last of them."""
    return list(takewhile(is_usable, journal.checkpoints()))


# Repairing


class _Repair(NamedTuple):
    """One replay of a partition, and the shards that it has yet to make."""

    work: PartitionWork
    wanted: set[ShardId]


def missing_shards(store: OutputStore, journal: Journal) -> list[ShardId]:
    """Return the shards that a journal records, but of which the store lacks a file."""
    return [
        shard_id
        for shard_id, formatted in sorted(journal.formatted.items())
        if any(store.size(name) is None for name in formatted.shard.files)
    ]


def repair(job: ResolvedJob, stages: Stages, works: Iterable[PartitionWork], check_lease: Callable[[], None]) -> None:
    """Make the missing shards of some partitions again, and leave the others alone."""
    repairs: dict[OpenPartition, _Repair] = {}

    def replays() -> Iterator[OpenPartition]:
        for work in works:
            missing = missing_shards(job.store, work.journal)
            for number, wanted in enumerate(_group_into_replays(missing, work.plan)):
                folder = work.journal.folder / f"repair-{number}"
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                by_split = {split: sorted(shard.number for shard in wanted if shard.split == split) for split in SPLITS}
                opened = stages.replay(work.plan, _start_before(work, wanted), job.raw_shards(folder), by_split)
                repairs[opened] = _Repair(work, wanted)
                yield opened

    def publish(steps: Steps) -> None:
        machine = stages.machine
        for step in steps:
            if step is None:  # No step is ready yet.
                continue
            raw = step.partition.raw
            work, wanted = repairs[step.partition]
            for extent in step.checkpoint.closed:
                call = machine.pool.call(machine.formatter.format, raw, extent, work.plan.stem(extent))
                remade: Formatted = machine.pool.next(call)
                check_lease()
                _replace_shard(job, work, raw, remade)
                wanted.remove(remade.id)
            if step.selection.is_last:
                shutil.rmtree(raw.folder)
                if wanted:  # The replay has ended without making these.
                    raise _comes_out_differently(job, work.journal.formatted[min(wanted)].shard)

    flow.run(stages, replays(), publish)


def _group_into_replays(missing: list[ShardId], plan: PartitionPlan) -> list[set[ShardId]]:
    """Put neighbouring shards into one replay. If a replay reads the whole source first, put all into one."""
    groups: list[set[ShardId]] = []
    for split, number in missing:
        joins_last_group = groups and (plan.shuffle.reads_everything or ShardId(split, number - 1) in groups[-1])
        if not joins_last_group:
            groups.append(set())
        groups[-1].add(ShardId(split, number))
    return groups


def _start_before(work: PartitionWork, wanted: set[ShardId]) -> Checkpoint:
    """Return the last checkpoint at which none of the wanted shards had a token."""

    def is_before(checkpoint: Checkpoint) -> bool:
        # Each split's open shard must be an earlier one, or the wanted one at length 0.
        reached = {shard.split: (shard.number, shard.length) for shard in checkpoint.open_shards}
        return all(reached[split] <= (number, 0) for split, number in wanted)

    usable = checkpoints_while(work.journal, is_before)
    return usable[-1] if usable else work.plan.first_checkpoint()


def _replace_shard(job: ResolvedJob, work: PartitionWork, raw: RawShards, remade: Formatted) -> None:
    store = job.store
    """Publish a shard that was made again, after checking that it has the ids which the journal records."""
    recorded = work.journal.formatted[remade.id].shard
    if _ids_and_mask(remade.shard) != _ids_and_mask(recorded):
        raise _comes_out_differently(job, recorded)
    if remade.shard != recorded:  # Another version of a library encodes the same ids in other bytes.
        store.delete([recorded.file])
        work.journal.amend(Formatted(number=remade.number, shard=remade.shard, drafts={}))
        store.save(work.journal_name)
    publish_drafts(store, raw, remade)
    log.info(f"Made {remade.shard.file} again.")


def _ids_and_mask(shard: Shard) -> list[object]:
    """Return what shows whether two shards train the same, whichever version of a library has written them."""
    masks = [file.xxh3 for name, file in shard.files.items() if name.endswith(".mask")]
    return [shard.ids_xxh3, shard.counts.get("trained"), masks]


def _comes_out_differently(job: ResolvedJob, shard: Shard) -> TokprepError:
    if job.has_older_conversations:
        return TokprepError(
            f"{shard.file} does not come out as it did before. It was written by an earlier release, which read and "
            "masked some conversations differently; or else its input has changed. Start again with overwrite=true."
        )
    return TokprepError(
        f"{shard.file} does not come out as it did before, so its input must have changed. "
        "Restore the input, or start again with overwrite=true."
    )


# Rewinding


@dataclass(frozen=True)
class Rewind:
    """How far one partition has to go back."""

    partition: PartitionPlan  # With the new limits.
    journal: Journal
    checkpoints: list[Checkpoint]  # Those on which the old limits have had no effect.
    staying: dict[str, int]  # For each split, how many shards stay. They may lie beyond those checkpoints.

    def stays(self, formatted: Formatted) -> bool:
        return formatted.number < self.staying[formatted.shard.split]

    @property
    def removed_shards(self) -> list[Shard]:
        return [formatted.shard for formatted in self.journal.formatted.values() if not self.stays(formatted)]


@dataclass(frozen=True)
class _LimitChange:
    """One partition's limits, before and after."""

    old: PartitionPlan
    new: PartitionPlan
    sources_with_more_epochs: list[int]
    row_tokens: int

    @property
    def only_lengthens(self) -> bool:
        """Whether each split's documents begin as they did, and only more of them follow."""
        is_lower = _least(self.old.stored.max_tokens, self.new.stored.max_tokens) != self.old.stored.max_tokens
        return not (is_lower or self.sources_with_more_epochs or self.old.max_docs != self.new.max_docs)

    def affected_splits(self, checkpoint: Checkpoint, last: Checkpoint) -> set[str]:
        """Return the splits that the old limits may have affected up to `checkpoint`. `last` is the journal's last."""
        if self._has_ended_a_source(checkpoint, last):
            return set(checkpoint.shards)
        affected = set()
        for split, state in checkpoint.shards.items():
            old = self.old.splits[split]
            new = self.new.splits[split]
            tokens = sum(checkpoint.budgets[split].taken)
            rows = state.written // self.row_tokens
            if _has_reached(tokens, old.max_tokens, new.max_tokens) or _has_reached(rows, old.max_rows, new.max_rows):
                affected.add(split)
        if "train" in affected and self.new.stored.val_tokens is None:  # Validation then ends where training does.
            return set(checkpoint.shards)
        return affected

    def _has_ended_a_source(self, checkpoint: Checkpoint, last: Checkpoint) -> bool:
        """Return whether the old `max_epochs` or `max_docs` may have ended a source by the time of a checkpoint."""
        position_of = self.new.position_of
        if any(checkpoint.sources[position_of(source)].ran_out for source in self.sources_with_more_epochs):
            return True
        if self.old.max_docs == self.new.max_docs:
            return False
        for position in map(position_of, self.new.read_sources):
            may_be_cut = last.report is None or last.report.counts[position].get("hit_max_docs")
            if may_be_cut and checkpoint.consumed[position].front == last.consumed[position].front:
                return True
        return False


def plan_rewinds(job: ResolvedJob, old_plan: Plan, journals: Sequence[Journal]) -> list[Rewind]:
    """Return the rewinds that take an output from its old plan to the job's. This writes nothing."""
    old_settings = flatten(old_plan.config)
    old_epochs = [old_settings.get(f"{source.title}.max_epochs", 1) for source in job.sources]
    shares_keys = any(link.finds_duplicates for link in job.transforms.chosen)
    rewinds: list[Rewind] = []
    for stored, new, journal in zip(old_plan.partitions, job.partitions, journals, strict=False):
        if journal.checkpoint is None:
            continue
        if rewinds and shares_keys:  # An earlier partition may now be the first to have some of this one's documents.
            rewinds.append(Rewind(new, journal, [], dict.fromkeys(SPLITS, 0)))
            continue
        more_epochs = [number for number, source in new.read_sources.items() if source.max_epochs > old_epochs[number]]
        change = _LimitChange(job.partitioning.resolve(old_plan, stored), new, more_epochs, job.layout.row_tokens or 1)
        if planned := _plan_rewind(job, journal, change):
            rewinds.append(planned)
    return rewinds


def _plan_rewind(job: ResolvedJob, journal: Journal, change: _LimitChange) -> Rewind | None:
    """Work out how far one partition has to go back. Return None if the new limits change nothing that it has done."""
    last = journal.checkpoint
    assert last
    if not change.affected_splits(last, last):
        return None
    # Without windows or whole documents, a full shard holds the same tokens however many more follow it.
    full_shards_stay = change.only_lengthens and not (job.packing.by_window or job.layout.whole_documents)
    staying = {}
    for split in last.shards:
        staying[split] = _shards_before_effect(journal, change, split)
        if full_shards_stay:
            staying[split] = max(staying[split], _count_full_shards(journal, split, job.layout.shard_tokens))
    unaffected = checkpoints_while(journal, lambda checkpoint: not change.affected_splits(checkpoint, last))
    return Rewind(change.new, journal, unaffected, staying)


def _shards_before_effect(journal: Journal, change: _LimitChange, split: str) -> int:
    """Count the shards that a split had closed at the last checkpoint on which the old limits had no effect for it."""
    last = journal.checkpoint
    assert last
    unaffected = checkpoints_while(journal, lambda checkpoint: split not in change.affected_splits(checkpoint, last))
    return unaffected[-1].shards[split].open_shard.number if unaffected else 0


def _count_full_shards(journal: Journal, split: str, shard_tokens: int | None) -> int:
    """Count a split's formatted shards, from its first up to the first that is not exactly `shard_tokens` long."""
    numbers = range(journal.first_unformatted(split))
    lengths = [journal.formatted[ShardId(split, number)].shard.length for number in numbers]
    return len(list(takewhile(lambda length: length == shard_tokens, lengths)))


def _has_reached(count: int, old_limit: int | None, new_limit: int | None) -> bool:
    """Return whether a limit has changed, and `count` has reached the lower of its two values."""
    return old_limit != new_limit and count >= (_least(old_limit, new_limit) or 0)


def _least(*limits: int | None) -> int | None:
    """Return the lowest limit. None stands for no limit."""
    return min((limit for limit in limits if limit is not None), default=None)


def rewind(job: ResolvedJob, planned: Rewind) -> None:
    """Take a partition back to an earlier checkpoint, and delete the shards that do not stay.

    The journal is replaced last. So if this is interrupted, the output has only lost shards, which can be repaired.
    """
    store = job.store
    journal = planned.journal
    raw = job.raw_shards(journal.folder)
    checkpoints = list(planned.checkpoints)
    # Go back further until a checkpoint is found whose open shards can all be restored.
    while checkpoints and not all(_reopen(job, raw, planned, shard) for shard in checkpoints[-1].open_shards):
        checkpoints.pop()
    store.delete(name for shard in planned.removed_shards for name in shard.files)

    staying = [formatted for formatted in journal.formatted.values() if planned.stays(formatted)]
    journal_name = store.name_of(journal.path)
    store.save(journal_name)  # If it was saved in pieces, those could not be replaced in a single step.
    store.write(journal_name, encode([*checkpoints, *staying]))


def _reopen(job: ResolvedJob, raw: RawShards, planned: Rewind, extent: Extent) -> bool:
    """Restore the raw files of a shard that was open at a checkpoint, if need be. Return whether it can go on."""
    journal = planned.journal
    stays = extent.number < min(planned.staying[extent.split], journal.first_unformatted(extent.split))
    if stays or not extent.length:
        return True
    if (formatted := journal.formatted.get(ShardId(extent.split, extent.number))) is None:
        return not journal.is_ordered  # Its raw files are still there, unless its tokens were a short last row.
    shard = formatted.shard
    published = sidecars_of(shard)
    has_ids = shard.offset is not None or job.spec.sink.encodes_ids
    if not has_ids or shard.length < extent.length or not all(sidecar in published for sidecar in raw.sidecars):
        return False

    arrays = raw.arrays(extent)
    with job.store.on_disk(shard.files) as folder:
        paths = {name: inside(folder, name) for name in shard.files}
        if not all(path.exists() and checksum(path) == shard.files[name].xxh3 for name, path in paths.items()):
            return False
        if shard.offset is None:
            _fill(arrays[IDS], job.spec.sink.decode_ids(paths[shard.file]))
        else:
            _copy(paths[shard.file], shard.offset, arrays[IDS])
        for sidecar in raw.sidecars:
            _copy(paths[published[sidecar]], sidecar.header_bytes, arrays[sidecar.name])
    durable.sync(raw.folder)
    for array in arrays.values():
        job.store.save_range(job.store.name_of(array.path), 0, array.end)
    return True


def _copy(path: Path, offset: int, array: FileArray) -> None:
    """Fill a raw file with the values that start at `offset` in a published file."""
    _fill(array, FileArray(path, array.dtype, offset, array.count).blocks())


def _fill(array: FileArray, blocks: Iterator[Array]) -> None:
    """Write a raw file anew, and cut it to its length."""
    array.path.unlink(missing_ok=True)
    with array.path.open("wb") as file:
        file.seek(array.offset)
        file.writelines(as_bytes(block.astype(array.dtype, copy=False)).data for block in blocks)
        file.truncate(array.end)
    durable.sync(array.path)
