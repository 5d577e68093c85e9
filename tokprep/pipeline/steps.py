"""A step is some megabytes of ids on their way from the selector to a checkpoint. Several are under way at a time.

Each public function here is a stage that takes steps and yields them in the same order. None stands for "no step yet".
It is passed down the chain, so that later stages can collect the workers' results while an earlier stage waits.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokprep import tables
from tokprep.errors import TokprepError
from tokprep.inputs import UnitId
from tokprep.jobspec.partitions import PartitionPlan
from tokprep.ordering.dedup_index import DedupIndex
from tokprep.ordering.saved_sorts import Sorts
from tokprep.ordering.selector import Reached, Selection, Selector
from tokprep.ordering.shards import ShardCutter, Slice
from tokprep.output.checkpoint import Checkpoint
from tokprep.output.raw import RawShards
from tokprep.pipeline.input_log import InputLog
from tokprep.pipeline.machine import Machine, SliceWriter
from tokprep.pipeline.workers.block_layout import Block
from tokprep.pipeline.workers.pack import Packed
from tokprep.runtime.backlog import Backlog
from tokprep.runtime.pool import Call, Pool
from tokprep.storage import durable


@dataclass(eq=False)
class OpenPartition:
    """A partition while steps of it are under way."""

    plan: PartitionPlan
    start: Checkpoint  # The checkpoint at which this run has opened the partition.
    raw: RawShards
    logs: list[InputLog]  # By source.
    cutters: dict[str, ShardCutter]  # By split.
    dedup_indexes: Mapping[int, DedupIndex]  # By transform number. All partitions share them.
    sorts: Sorts
    unsynced_blocks: list[Block] = field(default_factory=list)  # Durable blocks that may not be on disk yet.


@dataclass
class Step:
    """The documents that the selector has yielded at one time, and what the later stages make of them."""

    partition: OpenPartition
    selection: Selection
    checkpoint: Checkpoint  # As it will be once the step is on disk.
    blocks_selector: bool  # With max_rows, the selector waits for this step's row count.
    slices: list[Slice] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)  # What the workers have returned in the stage before.


Steps = Iterator[Step | None]
OnProgress = Callable[[PartitionPlan, Callable[[], Reached]], None]


def select(partition: OpenPartition, selector: Selector, on_progress: OnProgress) -> Steps:
    """Make a step of each selection, with a checkpoint of all stages up to the selector."""
    for selection in selector.selections():
        on_progress(partition.plan, selector.reached)
        if selection is None:
            yield None
            continue
        # Only an overdue step syncs the blocks to which a snapshot refers. A snapshot may add to the logs.
        if selection.is_overdue:
            partition.sorts.take_snapshots()
        consumed = [log.take_state() for log in partition.logs]
        checkpoint = Checkpoint(sources=selection.sources, consumed=consumed, budgets=selection.budgets)
        checkpoint.sorts = partition.sorts.state(selection.sources)
        if selection.is_last:
            checkpoint.report = selector.report()
            selection.spent_blocks += selector.close()
        checkpoint.owners = {number: index.size for number, index in partition.dedup_indexes.items()}
        yield Step(partition, selection, checkpoint, selector.needs_each_step_cut)


def pack(steps: Steps, machine: Machine, slice_writer: SliceWriter) -> Steps:
    """Have workers lay each step's documents out in rows. `packer=concat` has nothing to do here."""

    def start(step: Step) -> list[Call]:
        if not machine.packer.packing.by_window:
            return []
        is_durable = slice_writer.needs_durable_blocks
        by_split = [windows for windows in step.selection.windows.values() if windows]
        return [machine.pool.call(machine.packer.pack, windows, is_durable) for windows in by_split]

    return _in_workers(steps, machine.pool, start, wait_for=lambda step: step.blocks_selector)


def cut_into_shards(steps: Steps) -> Steps:
    """Decide which of each step's tokens go into which shard, and complete its checkpoint."""
    for step in steps:
        if step:
            _cut(step)
        yield step


def gather(steps: Steps, machine: Machine, slice_writer: SliceWriter) -> Steps:
    """Have workers write each step's slices, then free the blocks that no later step needs."""

    def start(step: Step) -> list[Call]:
        return [machine.pool.call(slice_writer.write, step.partition.raw, slice_) for slice_ in step.slices]

    for step in _in_workers(steps, machine.pool, start):
        if step:
            for block in step.selection.spent_blocks:
                machine.store.release(block)
        yield step


def sync(steps: Steps, machine: Machine, slice_writer: SliceWriter) -> Steps:
    """Yield the steps that are worth a checkpoint, each once its files are on disk."""

    def start(step: Step) -> list[Call]:
        partition = step.partition
        shards = [*step.checkpoint.closed, *step.checkpoint.open_shards]
        paths = [array.path for shard in shards for array in partition.raw.arrays(shard).values()]
        paths += [path for log in partition.logs for path in log.paths]
        paths += [index.log for index in partition.dedup_indexes.values()]
        paths += partition.sorts.take_unsynced()
        calls = [machine.pool.call(durable.sync_existing, [*paths, partition.raw.folder])]
        # Unless slices depend on them, durable blocks only save work after a crash. Then they are synced once a minute.
        if partition.unsynced_blocks and (slice_writer.needs_durable_blocks or step.selection.is_overdue):
            calls.append(machine.pool.call(machine.block_writer.sync, list(partition.unsynced_blocks)))
            partition.unsynced_blocks.clear()
        return calls

    return _in_workers(_worth_a_checkpoint(steps), machine.pool, start)


def _cut(step: Step) -> None:
    """Cut a step's rows into slices of shards, and record the shards' new state in its checkpoint."""
    results = iter(step.results)  # `pack` gives one for each split that has documents, or none with `packer=concat`.
    for split, cutter in step.partition.cutters.items():
        if windows := step.selection.windows.pop(split):
            packed: Packed = next(results, None) or Packed(tables.join(windows), new_blocks=[])
            cutter.count_packer(packed.gained_tokens)
            step.slices += cutter.cut(packed.table)
            step.selection.spent_blocks += packed.new_blocks
        if step.selection.is_last:
            cutter.finish()
        step.checkpoint.shards[split] = cutter.state()
        step.checkpoint.closed += cutter.take_closed()


def _worth_a_checkpoint(steps: Steps) -> Steps:
    """Yield the steps that close a shard, are overdue or end a partition, and None for the others.

    A checkpoint has only the digests that are new, so those of a dropped step go with the next one that is kept.
    """
    digests = defaultdict[int, dict[UnitId, int]](dict)  # By source.
    for step in steps:
        if step is None:
            yield None
            continue
        for source, consumed in enumerate(step.checkpoint.consumed):
            digests[source].update(((number, piece), digest) for number, piece, digest in consumed.digests)
        if step.checkpoint.closed or step.selection.is_overdue or step.selection.is_last:
            for source, consumed in enumerate(step.checkpoint.consumed):
                consumed.digests = [(*unit_id, digest) for unit_id, digest in digests.pop(source).items()]
            yield step
        else:
            yield None


def _in_workers(
    steps: Steps,
    pool: Pool,
    start: Callable[[Step], list[Call]],
    wait_for: Callable[[Step], bool] = lambda step: False,
) -> Steps:
    """Start each step's calls, and yield the step when they have ended. Meanwhile, take in the next steps.

    After a step for which `wait_for` is true, no further step is taken in until that one is yielded.
    """
    backlog = Backlog[Step](pool)

    def finished(*, wait: bool) -> Steps:
        for step, results in backlog.finished(wait=wait):
            step.results = results
            yield step

    try:
        for step in steps:
            if step:
                backlog.add(step, start(step))
            yield from finished(wait=step is not None and wait_for(step))
            yield None
    except TokprepError:
        yield from finished(wait=True)  # The steps before a bad record are valid.
        raise
    yield from finished(wait=True)
