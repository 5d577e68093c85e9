"""The way of a document, from its source to a shard."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from tokprep.ordering.selector import Selector
from tokprep.ordering.stream import Stream
from tokprep.output.checkpoint import StreamState
from tokprep.pipeline.stages import Stages
from tokprep.pipeline.steps import OnProgress, OpenPartition, Steps, cut_into_shards, gather, pack, select, sync

Item = TypeVar("Item")


def run(
    stages: Stages,
    partitions: Iterable[OpenPartition],
    publish: Callable[[Steps], None],
    on_progress: OnProgress = lambda partition, reached: None,
) -> None:
    """Make the shards of some partitions.

    The stages marked `workers` run in the worker processes. The others run in this one, on tables that refer to ids.
    """

    def documents(partition: OpenPartition, source: int, epoch: int, state: StreamState) -> Stream:
        state = partition.sorts.skip_sorted(source, epoch, state)
        chunks = stages.prefetch(partition, source, epoch, state)  # workers: read, transform, encode, store
        reader = stages.read(chunks, partition, source, epoch, state)
        return stages.shuffle(stages.clean(reader, partition, source, state), partition, source, epoch, state)

    def selector(partition: OpenPartition) -> Selector:
        numbers = partition.plan.sources.keys()
        sources = [stages.repeat(partial(documents, partition, source), partition, source) for source in numbers]
        return stages.budget(stages.mix(sources, partition), partition)

    machine = stages.machine
    # The next few partitions begin to read early, so that every worker is busy even if each partition is one file.
    opened = _opened_early(((partition, selector(partition)) for partition in partitions), len(machine.pool))
    steps = (step for partition, its_selector in opened for step in select(partition, its_selector, on_progress))
    packed = pack(steps, machine, stages.slice_writer)  # workers
    sliced = cut_into_shards(packed)
    written = gather(sliced, machine, stages.slice_writer)  # workers
    publish(sync(written, machine, stages.slice_writer))  # workers: sync, format


def _opened_early(items: Iterable[Item], count: int) -> Iterator[Item]:
    """Yield the same items, while staying `count` items ahead in taking them from `items`."""
    waiting: deque[Item] = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    yield from waiting
