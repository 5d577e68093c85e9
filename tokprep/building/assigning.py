"""Dealing a job's work out to tasks. Each gets a list of its own, so that it need not look at the others' work."""

import heapq
import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tokprep.building.earlier import write_keys
from tokprep.building.remaining import share_left
from tokprep.building.sampling import Sampler
from tokprep.output.checkpoint import Checkpoint, Extent
from tokprep.output.journal import Journal, journals
from tokprep.output.plan import Partition
from tokprep.pipeline.machine import store_folder
from tokprep.pipeline.reads import Position, Read, reads_from
from tokprep.spec.resolved import ResolvedJob
from tokprep.storage.durable import WORK

Item = TypeVar("Item")

_MARGIN = 1.05  # on an estimate that is usually within 2%
_MOST_EPOCHS = 100  # a source that repeats more often is small, and is left to the ordering
_GUESSED_RATES = {"tokens": 0.25, "records": 0.0005}  # for each byte of a source that cannot be sampled


class ToEncode(msgspec.Struct, array_like=True):
    part: int
    read: Read
    start: Position
    enough_tokens: float


class ToWrite(msgspec.Struct, array_like=True):
    part: int
    partition: int
    shard: Extent


def assign_encoding(job: ResolvedJob, tasks: int) -> int:
    """Share out what the job is estimated to need. Gives the number of tasks that have something to do."""
    starts = [
        (partition, journal.checkpoint or job.first_checkpoint(partition))
        for partition, journal in zip(job.plan.partitions, journals(job.folder, job.plan), strict=True)
        if not (journal.checkpoint and journal.checkpoint.report)
    ]
    for part in {partition.part for partition, _ in starts}:
        store_folder(job.folder, part).mkdir(exist_ok=True)
    if starts:
        write_keys(job)
    rates = _rates(job) if starts else []
    return _deal(job.folder, "encode", (one for start in starts for one in _reads(job, rates, *start)), tasks)


def assign_writing(job: ResolvedJob, tasks: int) -> None:
    shards = [
        (extent.length, ToWrite(partition.part, partition.number, extent))
        for partition in job.plan.partitions
        for extent in Journal(partition.work_folder(job.folder)).unformatted
    ]
    _deal(job.folder, "write", shards, tasks)


def assigned(folder: Path, phase: str, task: int, kind: type[Item]) -> list[Item]:
    path = _lists(folder, phase) / str(task)
    return msgspec.msgpack.decode(path.read_bytes(), type=list[kind]) if path.exists() else []  # type: ignore[valid-type]


def withdraw(folder: Path, phase: str) -> None:
    shutil.rmtree(_lists(folder, phase), ignore_errors=True)


def _lists(folder: Path, phase: str) -> Path:
    return folder / WORK / "tasks" / phase


def _deal(folder: Path, phase: str, work: Iterable[tuple[float, Any]], tasks: int) -> int:
    """Each item, which comes with its size, goes to the task that has the least so far."""
    loads, lists = [(0.0, task) for task in range(tasks)], dict[int, list[Any]]()
    for size, item in work:
        load, task = loads[0]
        heapq.heapreplace(loads, (load + size + 1, task))
        lists.setdefault(task, []).append(item)
    withdraw(folder, phase)
    _lists(folder, phase).mkdir(parents=True)
    for task, items in lists.items():
        (_lists(folder, phase) / str(task)).write_bytes(msgspec.msgpack.encode(items))
    return len(lists)


def _rates(job: ResolvedJob) -> list[dict[str, float]]:
    """Tokens and records for each byte of each source. A job that reads all of one source needs no sample."""
    guesses = [_GUESSED_RATES] * len(job.sources)
    if not job.stops_early:
        return guesses
    with Sampler(job) as sampler:
        measured = [sampler.measure(number).rates for number in range(len(job.sources))]
    for number, rates in enumerate(measured):
        if rates:
            rates["tokens"] *= share_left(job, number)
    return [rates if rates and rates["tokens"] else guess for rates, guess in zip(measured, guesses, strict=True)]


def _reads(
    job: ResolvedJob, rates: list[dict[str, float]], partition: Partition, start: Checkpoint
) -> Iterator[tuple[float, ToEncode]]:
    sources, max_docs = job.sources_of(partition), math.inf if partition.max_docs is None else partition.max_docs
    totals = {number: float(job.units(partition, number).starts[-1]) for number in sources}
    # In bytes of input: how far max_docs lets an epoch go, and how much of each source lasts until the mix ends.
    ends = {number: min(total, max_docs / rates[number]["records"] * _MARGIN) for number, total in totals.items()}
    mix_tokens = min(
        ends[number] * rates[number]["tokens"] * source.max_epochs / source.fraction
        for number, source in sources.items()
    )
    for number, source in sources.items():
        state, rate, tokens = start.sources[number], rates[number], job.tokens_wanted(partition, number)
        tokens /= job.spec.val_fraction if partition.validates is not None else 1
        tokens = min(tokens, mix_tokens * source.fraction)
        wanted = tokens / rate["tokens"] * _MARGIN + job.extra_documents(partition, number) / rate["records"]
        cursor, last_epoch = state.stream.reader.cursor, math.ceil(min(source.max_epochs, state.epoch + _MOST_EPOCHS))
        for epoch in range(state.epoch, last_epoch):
            if (left := wanted - epoch * ends[number]) <= 0 and epoch:
                break
            horizon = ends[number] if job.shuffle_of(partition).reads_everything else min(left, ends[number])
            units, share = job.units(partition, number, epoch), partition.shares[number]
            for placed in reads_from(cursor, units, number, epoch, share, is_durable=True):
                if (size := horizon - placed.first_byte) <= 0 and horizon < totals[number]:
                    break
                enough = math.inf if size >= placed.size else size * rate["tokens"]
                yield min(size, placed.size), ToEncode(partition.part, placed.read, placed.start, enough)
            cursor = None
