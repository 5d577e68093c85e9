"""Spreading a job over processes that a launcher starts, such as SLURM's.

A job is one task for each of its parts. With `resources.tasks`, three phases come before those. They are the steps that
`flow.run` overlaps on one machine:

    encode (many tasks)  fill the store with the blocks that the job is forecast to need
    order  (one task)    run the flow on their tables, encode whatever is missing, and save each shard's slices
    write  (many tasks)  gather, format and publish the shards
    part                 an ordinary build, which then finds little more to do than the manifest

Every phase keeps what it has done, so one machine can take over at any point. Each task gets its own list of work.
"""

import heapq
import math
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple, TypeVar

import msgspec

from tokprep.building import after, leases
from tokprep.building.clearing import TASK_LISTS
from tokprep.building.forecast import Forecast, Rates
from tokprep.building.part import announce, order_part, parts_with_work
from tokprep.building.planning import resolve_for_task
from tokprep.building.sampling import Sampler
from tokprep.building.scale import may_be_large, scale_warnings
from tokprep.errors import TokprepError, log
from tokprep.jobspec.partitions import PartitionPlan
from tokprep.jobspec.resolve import ResolvedJob
from tokprep.jobspec.settings import Spec
from tokprep.output.checkpoint import Checkpoint, Extent
from tokprep.output.journal import JOURNAL, Journal, load_journals
from tokprep.pipeline.machine import Machine
from tokprep.pipeline.publish import PartitionWork, Publisher, recover
from tokprep.pipeline.reads import Position, Read, reads_from
from tokprep.pipeline.setup import block_folder, open_machine
from tokprep.runtime.pool import Call, Group, Pool
from tokprep.runtime.progress import Progress
from tokprep.storage import fencing
from tokprep.storage.lease import Lease, evict
from tokprep.storage.store import OutputStore

Item = TypeVar("Item")

PART_PHASE = "part"

_MOST_EPOCHS = 100  # A source that repeats more often is small, and is left to the ordering.


class TaskId(NamedTuple):
    """One task of a phase. In the phase `PART_PHASE`, its number is that of the part which it builds."""

    phase: str
    number: int

    @property
    def name(self) -> str:
        """The name of its lease."""
        return f"{self.phase}-{self.number}"


class _ToEncode(msgspec.Struct, array_like=True):
    part: int
    read: Read
    start: Position
    enough_tokens: float


class _ToWrite(msgspec.Struct, array_like=True):
    part: int
    partition: int
    shard: Extent


def phases_of(job: ResolvedJob, parts: Collection[int]) -> list[list[TaskId]]:
    """Return the tasks that finish some parts of a job. A phase may start when all of the one before has succeeded."""
    tasks = job.spec.resources.tasks
    announce(job)
    if may_be_large(job):
        for warning in scale_warnings(job, _sampled_rates(job)):
            log.warning(warning)
    task_counts = {"encode": _assign_encoding(job, tasks), "order": 1, "write": tasks} if tasks > 1 else {}
    phases = [[TaskId(phase, number) for number in range(count)] for phase, count in task_counts.items() if count]
    return [*phases, [TaskId(PART_PHASE, part) for part in parts]]


def run_task(spec: Spec, store: OutputStore, task: TaskId) -> None:
    """Run a task of the phase encode, order or write."""
    job = resolve_for_task(spec, store)
    with store.holding(task.name) as lease:
        if task.phase == "encode":
            _encode(job, task)
        elif task.phase == "order":
            _order(job)
        else:
            _write(job, task, lease)


# Encoding


def _assign_encoding(job: ResolvedJob, tasks: int) -> int:
    """Divide the reads that the job is forecast to need. Return the number of tasks that have something to do."""
    journals = load_journals(job.store, job.plan.partitions)
    pairs = zip(job.partitions, journals, strict=True)
    unordered = [(partition, journal) for partition, journal in pairs if not journal.is_ordered]
    work: list[tuple[float, _ToEncode]] = []
    if unordered:
        after.write_keys(job)
        rates = _sampled_rates(job) if job.may_stop_early else {}
        for partition, journal in unordered:
            block_folder(job, partition.part).mkdir(exist_ok=True)
            start = journal.checkpoint or partition.first_checkpoint()
            for source in partition.read_sources:
                work += _reads_to_encode(Forecast(partition, rates), start, source, job.store.sizes.forecast_margin)
    lists = _balanced_lists(work, tasks)
    _save_lists(job, "encode", lists)
    return len(lists)


def _sampled_rates(job: ResolvedJob) -> dict[int, Rates]:
    after.write_keys(job)
    with Sampler(job) as sampler:
        return {source: sampler.measure(source).rates(job.spec.val_fraction) for source in range(len(job.sources))}


def _reads_to_encode(
    forecast: Forecast, start: Checkpoint, source: int, margin: float
) -> Iterator[tuple[float, _ToEncode]]:
    """Yield the reads of a source from a checkpoint up to where the forecast ends, each after its size in bytes."""
    partition = forecast.partition
    plan = partition.sources[source]
    state = start.sources[partition.position_of(source)]
    epoch_bytes = min(forecast.epoch_bytes(source) * margin, partition.input_bytes[source])
    needed_bytes = forecast.bytes_read(source) * (1 if partition.shuffle.reads_everything else margin)
    cursor = state.stream.reader.cursor
    for epoch in range(state.epoch, math.ceil(min(plan.max_epochs, state.epoch + _MOST_EPOCHS))):
        needed_in_epoch = needed_bytes - epoch * epoch_bytes
        if epoch and needed_in_epoch < 1:
            return
        stop_byte = epoch_bytes if partition.shuffle.reads_everything else min(needed_in_epoch, epoch_bytes)
        if stop_byte >= partition.input_bytes[source]:
            stop_byte = math.inf  # Even empty files at the end are read.
        for pending in reads_from(cursor, partition.units(source, epoch), source, epoch, plan.share, is_durable=True):
            size = min(stop_byte - pending.first_byte, pending.size)
            if pending.first_byte >= stop_byte:
                break
            enough_tokens = math.inf if size == pending.size else size * forecast.rates_of(source).tokens
            yield size, _ToEncode(partition.part, pending.read, pending.start, enough_tokens)
        cursor = None


def _encode(job: ResolvedJob, task: TaskId) -> None:
    work = sorted(_assigned(job, task, _ToEncode), key=lambda item: item.part)
    with Progress(f"{job.store.name}, {task.name}", shares_terminal=True) as progress:
        for part, reads in groupby(work, lambda item: item.part):
            with open_machine(job, part, task.name) as machine:
                _fill_store(job, machine, list(reads), progress)


def _fill_store(job: ResolvedJob, machine: Machine, work: list[_ToEncode], progress: Progress) -> None:
    """Encode reads into durable blocks.

    Damage ends a source here, but fails no task, as it may lie past the budget. The ordering finds that out.
    """
    pool = machine.pool
    group = Group(discard=lambda block: machine.store.release(block.number))
    machine.prepare_to_encode(work[0].read)
    calls = [pool.iterate(group, machine.block_writer.fill, item.read, item.start, item.enough_tokens) for item in work]
    total_tokens = 0
    for index, (item, call) in enumerate(zip(work, calls, strict=True)):
        try:
            tokens, can_go_on = _wait_for_blocks(pool, call, item.enough_tokens)
        except TokprepError as error:
            if not job.may_stop_early or error is not call.error:
                raise
            log.info(f"Left to the ordering, which may not need it: {error}")
            tokens, can_go_on = 0, False
        if not can_go_on:
            for later, later_call in zip(work[index:], calls[index:], strict=True):
                if (later.read.source, later.read.share) == (item.read.source, item.read.share):
                    pool.cancel(later_call)
        total_tokens += tokens
        progress.update(total_tokens, (index + 1) / len(work))


def _wait_for_blocks(pool: Pool, call: Call, enough_tokens: float) -> tuple[int, bool]:
    """Wait until a read has ended or has given enough. Return its tokens, and False if damage stops the job."""
    tokens = 0
    has_damage = False
    while block := pool.next(call):  # A call that was cancelled has no blocks.
        tokens += block.tokens
        has_damage = block.ends_in_error
        if has_damage or tokens >= enough_tokens:
            break
    pool.cancel(call)
    return tokens, not has_damage


# Ordering and writing


def _order(job: ResolvedJob) -> None:
    """Order every part that has work, and divide the shards among the tasks that write."""
    job.store.delete_folder(f"{TASK_LISTS}/write")
    for part in parts_with_work(job):
        order_part(job, part)
    journals = load_journals(job.store, job.plan.partitions)
    work = [
        _ToWrite(partition.part, partition.number, extent)
        for partition, journal in zip(job.partitions, journals, strict=True)
        for extent in journal.unformatted
    ]
    _save_lists(job, "write", _contiguous_lists(work, job.spec.resources.tasks))


def _write(job: ResolvedJob, task: TaskId, lease: Lease) -> None:
    store = job.store
    evict(leases.of_kind(store, leases.PART))
    leases.check_plan_is_current(job)
    work = sorted(_assigned(job, task, _ToWrite), key=lambda item: item.part)
    for part, items in groupby(work, lambda item: item.part):
        with open_machine(job, part, task.name) as machine, Pool(0) as uploaders:
            unwritten = []
            for number, its_items in groupby(items, lambda item: item.partition):
                shards = [item.shard for item in its_items]
                taken = _take_shards_over(job, job.partitions[number], task, shards)
                formatted = taken.journal.formatted
                unwritten += [(taken, shard) for shard in shards if (shard.split, shard.number) not in formatted]
            publisher = Publisher(store, machine, uploaders, lease.check)
            _publish_shards(publisher, unwritten, f"{store.name}, {task.name}")


def _publish_shards(publisher: Publisher, shards: Sequence[tuple[PartitionWork, Extent]], label: str) -> None:
    total_ids = sum(extent.length for _, extent in shards)
    written_ids = 0
    with Progress(label, shares_terminal=True) as progress:

        def show(extent: Extent) -> None:
            nonlocal written_ids
            written_ids += extent.length
            progress.update(written_ids, written_ids / total_ids)

        publisher.add_recorded(shards, on_queued=show)
        publisher.advance(wait=True)


def _take_shards_over(job: ResolvedJob, partition: PartitionPlan, task: TaskId, shards: list[Extent]) -> PartitionWork:
    """Open a task's own journal of a partition, and take over whatever an earlier run of the task has left."""
    raw = job.raw_shards(job.store.path(partition.stored.work_folder))
    stems = {raw.path(shard, "ids").stem for shard in shards}
    shard_files = (path for path in raw.folder.glob("*.*") if path.name.partition(".")[0] in stems)
    job.store.take_files_over(chain([raw.folder / f"{JOURNAL}-{task.number}"], shard_files))
    work = PartitionWork(partition, Journal(raw.folder, task.number), raw)
    recover(job.store, work)
    return work


# The tasks' lists


def _balanced_lists(work: Iterable[tuple[float, Item]], tasks: int) -> dict[int, list[Item]]:
    """Give each item, which comes after its size, to the task that has the least so far."""
    loads = [(0.0, task) for task in range(tasks)]
    lists: dict[int, list[Item]] = {}
    for size, item in work:
        load, task = loads[0]
        heapq.heapreplace(loads, (load + size + 1, task))
        lists.setdefault(task, []).append(item)
    return lists


def _contiguous_lists(work: Sequence[_ToWrite], tasks: int) -> dict[int, list[_ToWrite]]:
    """Give each task an equal range of the ids, and the shards whose middle lies in that range.

    Neighbouring shards of a global shuffle need neighbouring bytes of each block, which one read then fetches.
    """
    total_ids = sum(item.shard.length for item in work)
    ids_before = 0
    lists: dict[int, list[_ToWrite]] = {}
    for item in work:
        middle = ids_before + item.shard.length // 2
        lists.setdefault(middle * tasks // total_ids, []).append(item)
        ids_before += item.shard.length
    return lists


def _save_lists(job: ResolvedJob, phase: str, lists: Mapping[int, Sequence[Any]]) -> None:
    folder = job.store.path(TASK_LISTS) / phase
    shutil.rmtree(folder, ignore_errors=True)
    fencing.make_folder(folder)
    for task, items in lists.items():
        (folder / str(task)).write_bytes(msgspec.msgpack.encode(items))


def _assigned(job: ResolvedJob, task: TaskId, item_type: type[Item]) -> list[Item]:
    """Return a task's list. It is empty if another process has taken the work over."""
    path = job.store.path(TASK_LISTS) / task.phase / str(task.number)
    if not path.exists():
        return []
    return msgspec.msgpack.decode(path.read_bytes(), type=list[item_type])  # type: ignore[valid-type]
