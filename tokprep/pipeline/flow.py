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
    """Lines marked `workers` hand the work to them. The others run in this process, on tables that refer to the ids."""

    def documents(partition: OpenPartition, source: int, epoch: int, state: StreamState) -> Stream:
        chunks = stages.prefetch(partition, source, epoch, state)  # workers: read, transform, encode, store
        reader = stages.read(chunks, partition, source, epoch, state)
        return stages.shuffle(stages.clean(reader, partition, source, state), partition, state)

    def selector(partition: OpenPartition) -> Selector:
        sources = [stages.repeat(partial(documents, partition, source), partition, source) for source in stages.sources]
        return stages.budget(stages.mix(sources, partition), partition)

    machine = stages.machine
    # The next few partitions begin to read early, so that with `per_file` each worker has a file.
    opened = _ahead(((partition, selector(partition)) for partition in partitions), len(machine.pool))
    steps = (step for pair in opened for step in select(*pair, on_progress))
    packed = pack(steps, machine.pool, machine.packer)  # workers
    sliced = cut_into_shards(packed)
    written = gather(sliced, machine.pool, machine.gatherer, machine.store)  # workers
    publish(sync(written, machine.pool, machine.block_writer))  # workers: sync, format


def _ahead(items: Iterable[Item], count: int) -> Iterator[Item]:
    waiting: deque[Item] = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    yield from waiting
