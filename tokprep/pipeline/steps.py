"""A step is some megabytes of ids on their way from the selector to a checkpoint. Several are under way at a time.

Each function here is a stage that takes steps and gives them on, in order. None stands for "no step yet". It is passed
down the chain, so that the later stages see to what the workers have finished while an earlier one waits.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokprep import tables
from tokprep.errors import TokprepError
from tokprep.ordering.owners import Owners
from tokprep.ordering.selector import Reached, Selection, Selector
from tokprep.ordering.shards import ShardCutter, Slice
from tokprep.output.checkpoint import Checkpoint
from tokprep.output.plan import Partition
from tokprep.output.raw import RawShards
from tokprep.pipeline import deferred
from tokprep.pipeline.consumed import ConsumedLog
from tokprep.pipeline.workers.blocks import Block, BlockWriter
from tokprep.pipeline.workers.gather import Gatherer
from tokprep.pipeline.workers.pack import Packed, WindowPacker
from tokprep.runtime.backlog import Backlog
from tokprep.runtime.pool import Call, Pool
from tokprep.runtime.store import Store
from tokprep.storage import durable
from tokprep.units import UnitId


@dataclass(eq=False)
class OpenPartition:
    """A partition while steps of it are under way."""

    planned: Partition
    start: Checkpoint
    raw: RawShards
    logs: list[ConsumedLog]  # by source
    cutters: dict[str, ShardCutter]  # by split
    owners: Mapping[int, Owners]  # by the number of each transform that compares keys; all partitions share them
    defers: bool  # whether its slices are saved for other machines to gather
    unsynced_blocks: list[Block] = field(default_factory=list)


@dataclass
class Step:
    partition: OpenPartition
    selection: Selection
    checkpoint: Checkpoint  # as it will be once the step is on disk
    holds_up_selector: bool  # which has to know how many rows it makes, and so waits until it is cut
    slices: list[Slice] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)  # of the workers, in the stage before


Steps = Iterator[Step | None]
OnProgress = Callable[[Partition, Callable[[], Reached]], None]


def select(partition: OpenPartition, selector: Selector, on_progress: OnProgress) -> Steps:
    for selection in selector.selections():
        on_progress(partition.planned, selector.reached)
        if selection is None:
            yield None
            continue
        consumed = [log.take_state() for log in partition.logs]
        checkpoint = Checkpoint(sources=selection.sources, consumed=consumed, budgets=selection.budgets)
        if selection.is_last:
            checkpoint.report = selector.report()
            selection.spent_blocks += selector.close()
        checkpoint.owners = {number: owners.size for number, owners in partition.owners.items()}
        yield Step(partition, selection, checkpoint, selector.needs_each_step_cut)


def pack(steps: Steps, pool: Pool, packer: WindowPacker) -> Steps:
    def begin(step: Step) -> list[Call]:
        windows = step.selection.windows.values() if packer.packing.by_window else ()
        return [pool.call(packer.pack, some, step.partition.defers) for some in windows if some]

    return _in_workers(steps, pool, begin, wait_for=lambda step: step.holds_up_selector)


def cut_into_shards(steps: Steps) -> Steps:
    for step in steps:
        if step:
            _cut(step)
        yield step


def gather(steps: Steps, pool: Pool, gatherer: Gatherer, store: Store) -> Steps:
    def begin(step: Step) -> list[Call]:
        write = deferred.save if step.partition.defers else gatherer.write
        return [pool.call(write, step.partition.raw, slice_) for slice_ in step.slices]

    for step in _in_workers(steps, pool, begin):
        for block in step.selection.spent_blocks if step else ():
            store.release(block)
        yield step


def sync(steps: Steps, pool: Pool, writer: BlockWriter) -> Steps:
    """Gives on only the steps that are worth a checkpoint, once their files are on disk."""

    def begin(step: Step) -> list[Call]:
        raw, checkpoint = step.partition.raw, step.checkpoint
        shards = [*checkpoint.closed, *(state.open_shard for state in checkpoint.shards.values())]
        paths = [array.path for shard in shards for array in raw.arrays(shard).values()]
        lists = [path for log in step.partition.logs for path in log.lists]
        lists += [owners.log for owners in step.partition.owners.values()]
        calls = [pool.call(durable.sync_existing, [*paths, *lists, raw.folder])]
        # Saved slices depend on the blocks. Otherwise those only spare work, and can wait for the clock.
        if (blocks := step.partition.unsynced_blocks) and (step.partition.defers or step.selection.is_overdue):
            calls.append(pool.call(writer.sync, list(blocks)))
            blocks.clear()
        return calls

    return _in_workers(_checkpoints(steps), pool, begin)


def _cut(step: Step) -> None:
    results = iter(step.results)
    for split, cutter in step.partition.cutters.items():
        if windows := step.selection.windows.pop(split):
            packed: Packed = next(results, None) or Packed(tables.join(windows), [])
            cutter.count_packer(packed.gained_tokens)
            step.slices += cutter.cut(packed.table)
            step.selection.spent_blocks += packed.new_blocks
        if step.selection.is_last:
            cutter.finish()
        step.checkpoint.shards[split] = cutter.state()
        step.checkpoint.closed += cutter.take_closed()


def _checkpoints(steps: Steps) -> Steps:
    """The digests of the other steps go with the next one that is kept. A partition's last step always is."""
    digests: dict[int, dict[UnitId, int]] = {}
    for step in steps:
        for source, consumed in enumerate(step.checkpoint.consumed if step else ()):
            digests.setdefault(source, {}).update(((number, piece), value) for number, piece, value in consumed.digests)
        if step and (step.checkpoint.closed or step.selection.is_overdue or step.selection.is_last):
            for source, consumed in enumerate(step.checkpoint.consumed):
                consumed.digests = [(*unit_id, value) for unit_id, value in digests.pop(source).items()]
            yield step
        else:
            yield None


def _in_workers(
    steps: Steps,
    pool: Pool,
    begin: Callable[[Step], list[Call]],
    wait_for: Callable[[Step], bool] = lambda step: False,
) -> Steps:
    """Start each step's calls, and give it on when they have ended. Meanwhile, take in the next ones."""
    backlog = Backlog[Step](pool)

    def finished(wait: bool) -> Steps:
        for step, results in backlog.finished(wait=wait):
            step.results = results
            yield step

    try:
        for step in steps:
            if step:
                backlog.add(step, begin(step))
            yield from finished(wait=bool(step and wait_for(step)))
            yield None
    except TokprepError:
        yield from finished(wait=True)  # what came before a bad record is sound
        raise
    yield from finished(wait=True)
