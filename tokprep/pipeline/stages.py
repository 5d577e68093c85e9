"""Building the stages that order a partition's documents, from a job's settings."""

import math
import uuid
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path

from tokprep.errors import TokprepError, visible
from tokprep.ordering.budget import Budget
from tokprep.ordering.epochs import Epochs
from tokprep.ordering.mixer import Mixer
from tokprep.ordering.owners import Owners
from tokprep.ordering.selector import Selector
from tokprep.ordering.shards import SLICE_BYTES, ShardCutter, Wanted
from tokprep.ordering.sorting import Sorter
from tokprep.ordering.stream import Stream
from tokprep.output.checkpoint import Checkpoint, Consumed, StreamState
from tokprep.output.index import locate
from tokprep.output.journal import journals
from tokprep.output.plan import Partition
from tokprep.output.work_files import owners_log
from tokprep.pipeline import deferred
from tokprep.pipeline.cleaner import Cleaner
from tokprep.pipeline.consumed import ConsumedLog
from tokprep.pipeline.machine import Machine
from tokprep.pipeline.prefetch import Demand, Limits, Prefetcher
from tokprep.pipeline.reader import Reader, StoppedAtDamage
from tokprep.pipeline.reads import reads_from
from tokprep.pipeline.steps import OpenPartition
from tokprep.sources import Mix
from tokprep.spec.resolved import ResolvedJob
from tokprep.storage.durable import WORK
from tokprep.tables import Array
from tokprep.transforms.duplicates import ByKeys

STEP_BYTES = 12 << 20
SORT_IN_MEMORY = 500_000  # documents, which the sources of a mix share
READ_AHEAD_BYTES = 256 << 20
"""For each worker: how much may wait in temporary blocks for its turn."""


class Stages:
    def __init__(self, job: ResolvedJob, machine: Machine) -> None:
        self._job, self.machine = job, machine
        self.sources = range(len(job.sources))

    def open(
        self,
        partition: Partition,
        folder: Path,
        start: Checkpoint | None,
        *,
        wanted: Mapping[str, Wanted],
        lists: bool = True,
        defers: bool = False,
    ) -> OpenPartition:
        """Bring the work files back to a checkpoint.

        `wanted` has the numbers of the shards to make, by split. Without `lists`, damage and removals are not listed.
        """
        job, raw = self._job, self._job.raw_shards(folder)
        start = start or job.first_checkpoint(partition)
        open_shards = [state.open_shard for state in start.shards.values()]
        deferred.cut_back(raw, open_shards)
        for shard in (shard for shard in open_shards if shard.number in wanted[shard.split]):
            if not (slices := deferred.waiting(raw, shard)):
                raw.check(shard)
            elif not defers:
                pool, gatherer = self.machine.pool, self.machine.gatherer
                for call in [pool.call(gatherer.write_deferred, raw, path) for path in slices]:
                    pool.next(call)
                deferred.clear(raw, shard)
        logs = [
            ConsumedLog(consumed, job.plan.inputs, folder if lists else None, source)
            for source, consumed in enumerate(start.consumed)
        ]
        cutters = {
            split: ShardCutter(job.layout, partition.limits(split)[1], state, wanted[split])
            for split, state in start.shards.items()
        }
        return OpenPartition(partition, start, raw, logs, cutters, self._owners, defers)

    def prefetch(self, partition: OpenPartition, source: int, epoch: int, state: StreamState) -> Prefetcher:
        job, planned, machine = self._job, partition.planned, self.machine
        units, is_durable = job.units(planned, source, epoch), machine.block_writer.is_durable
        reads = reads_from(state.reader.cursor, units, source, epoch, planned.shares[source], is_durable=is_durable)
        counts, everything = state.reader.counts, job.shuffle_of(planned).reads_everything
        demand = Demand(
            tokens=math.inf if everything else job.tokens_wanted(planned, source) - counts.get("tokens", 0),
            records=math.inf if planned.max_docs is None else planned.max_docs - counts.get("records", 0),
            extra_records=job.extra_documents(planned, source),
        )
        # The sources of a mix, and the partitions that are open at a time, share the workers and the space.
        workers, fraction = (
            len(machine.pool),
            1 if everything or planned.validates is not None else job.sources[source].fraction,
        )
        open_at_a_time = min(len(job.plan.partitions) // job.spec.parts or 1, workers + 1)
        most_bytes = math.inf if is_durable else READ_AHEAD_BYTES * workers * fraction / open_at_a_time
        limits = Limits(math.ceil(2 * workers * fraction) + 1, most_bytes, machine.downloads)
        return Prefetcher(
            machine.pool,
            machine.block_writer.blocks,
            machine.store,
            machine.schema,
            reads,
            int(units.starts[-1]),
            demand,
            limits,
            partition.unsynced_blocks.append,
        )

    def read(self, chunks: Prefetcher, partition: OpenPartition, source: int, epoch: int, state: StreamState) -> Reader:
        job, planned = self._job, partition.planned
        sees_every_entry = not planned.shares[source].key_range
        return Reader(
            chunks,
            state.reader,
            ConsumedLog(Consumed(), (), None) if epoch else partition.logs[source],  # a later epoch reads nothing new
            job.kinds,
            max_docs=planned.max_docs,
            explain_damage=None if job.sources[source].skips_damage else self._explain_damage,
            # In order, a piece is passed over only if it lies within one line.
            lines_run_on=lambda pieces_on: (
                sees_every_entry and (pieces_on == 1 or not job.shuffle_of(planned).moves_units)
            ),
        )

    def clean(self, reader: Reader, partition: OpenPartition, source: int, state: StreamState) -> Stream:
        if not (links := self._job.transforms.of_source(source)):
            return reader
        return Cleaner(reader, state, links, self._owners, self.machine.store, partition.planned.validates)

    def shuffle(self, stream: Stream, partition: OpenPartition, state: StreamState) -> Stream:
        scratch = self.machine.store.spill / f"sort-{uuid.uuid4().hex}"
        sorter = Sorter(scratch, max(SORT_IN_MEMORY // min(len(self.sources), 32), 1))
        return self._job.shuffle_of(partition.planned).apply(stream, state, sorter)

    def repeat(self, documents: Callable[[int, StreamState], Stream], partition: OpenPartition, source: int) -> Epochs:
        max_epochs = self._job.sources[source].max_epochs if partition.planned.validates is None else 1
        return Epochs(documents, max_epochs, partition.start.sources[source])

    def mix(self, sources: list[Epochs], partition: OpenPartition) -> Mixer:
        return Mixer(sources, {number: one.weight for number, one in self._job.sources_of(partition.planned).items()})

    def budget(self, mixer: Mixer, partition: OpenPartition) -> Selector:
        job, planned, stops = self._job, partition.planned, [source.stop for source in self._job.sources]
        budgets = [
            Budget(split, planned.limits(split)[0], cutter, job.packing, stops, partition.start.budgets[split])
            for split, cutter in partition.cutters.items()
        ]
        # Each slice of a global shuffle opens every block, and each deferred one is a file. So those are large.
        large = job.shuffle.reads_everything or partition.defers
        step_tokens = (SLICE_BYTES if large else STEP_BYTES) // job.layout.dtype.itemsize
        if job.packing.by_window:  # where a shard ends is not known beforehand
            step_tokens = min(step_tokens, job.layout.shard_tokens or step_tokens)
        return Selector(mixer, budgets, job.packing, step_tokens, partial(self._check_shortage, planned))

    @cached_property
    def _owners(self) -> dict[int, Owners]:
        """With `per_file`, the partitions are ordered one after another, so the longest logs are the latest."""
        job, spill = self._job, self.machine.store.spill
        keyed = {link.number: link.transform for link in job.transforms.chosen if isinstance(link.transform, ByKeys)}
        reached = [one.checkpoint.owners for one in journals(job.folder, job.plan) if one.checkpoint] if keyed else []
        return {
            number: Owners(
                owners_log(job.folder / WORK, number),
                max((sizes[number] for sizes in reached), default=0),
                transform.shape,
                spill / f"keys-{number}",
            )
            for number, transform in keyed.items()
        }

    def _explain_damage(self, entry: Array, noun: str, cause: str) -> StoppedAtDamage:
        job = self._job
        # Later pieces of the file may have been consumed, and a mend that moves them would change those.
        out_of_order = job.plan.inputs[entry["input"]].splittable and (job.shuffle.moves_units or job.spec.parts > 1)
        mend = "Mend that, keeping its length in bytes (spaces will do)," if out_of_order else "Mend that,"
        return StoppedAtDamage(
            visible(f"{locate(job.plan.inputs, entry, noun)}: {cause}.")
            + f"\n{mend} or set source.on_error=skip to go on without such records; finished shards are kept."
        )

    def _check_shortage(self, partition: Partition, number: int, size: int) -> None:
        source, spec = self._job.sources[number], self._job.spec
        if partition.max_tokens and isinstance(spec.source, Mix):
            needed, part = partition.max_tokens * source.fraction, f" in part {partition.part}" * (spec.parts > 1)
            repeats = f"allow repeats with max_epochs:{int(needed / size) + 1} in its entry, " if size else ""
            raise TokprepError(
                f"source.sources.{source.name} runs out{part}: it has {size:,} tokens, and its share of max_tokens is "
                f"{needed:,.0f}. To go on, {repeats}lower its weight, or lower max_tokens."
            )
