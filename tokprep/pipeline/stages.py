"""Builds the stages that order a partition's documents. `flow.run` connects them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec

from tokprep.errors import TokprepError, visible
from tokprep.hashing import fingerprint
from tokprep.jobspec.partitions import PartitionPlan
from tokprep.jobspec.sources import Kinds, ResolvedSource
from tokprep.ordering.dedup_index import DedupIndex
from tokprep.ordering.mixer import Epochs, Mixer
from tokprep.ordering.saved_sorts import ResumableSorts, Sorts
from tokprep.ordering.selector import Budget, Selector
from tokprep.ordering.shards import ShardCutter, ShardNumbers, all_from
from tokprep.ordering.stream import Stream
from tokprep.output.checkpoint import Checkpoint, Consumed, Extent, StreamState
from tokprep.output.index import locate
from tokprep.output.journal import Journal
from tokprep.output.raw import RawShards
from tokprep.packers import Packing
from tokprep.pipeline import saved_slices
from tokprep.pipeline.cleaner import Cleaner
from tokprep.pipeline.counts import explain_no_tokens
from tokprep.pipeline.input_log import InputLog, ListingInputLog
from tokprep.pipeline.machine import Machine, SliceWriter
from tokprep.pipeline.prefetch import ChunkPrefetcher, Demand, ReadAheadLimits
from tokprep.pipeline.reader import Reader, StoppedAtDamage
from tokprep.pipeline.reads import reads_from
from tokprep.pipeline.slice_batches import write_saved_slices
from tokprep.pipeline.steps import OpenPartition
from tokprep.sinks import Layout
from tokprep.storage import fencing
from tokprep.tables import Array
from tokprep.transforms.chain import Transforms

_MOST_SOURCES_SHARING_MEMORY = 32  # Beyond this, each source's share of the memory for sorting gets no smaller.


@dataclass(frozen=True, kw_only=True)
class Stages:
    """Makes each stage for a partition, from the objects that all partitions of a part share."""

    machine: Machine
    slice_writer: SliceWriter
    sources: Sequence[ResolvedSource]
    transforms: Transforms
    dedup_indexes: Mapping[int, DedupIndex]  # By transform number.
    kinds: Kinds
    packing: Packing
    layout: Layout
    is_mix: bool
    partition_count: int  # In this part.

    def resume(self, plan: PartitionPlan, journal: Journal, raw: RawShards) -> OpenPartition:
        """Open a partition at its journal's last checkpoint, and bring its work files back to that."""
        fencing.make_folder(raw.folder)
        start = journal.checkpoint or plan.first_checkpoint()
        wanted = {split: all_from(journal.first_unformatted(split)) for split in plan.splits}
        saved_slices.cut_back(raw, start.open_shards)
        for shard in start.open_shards:
            if shard.number in wanted[shard.split]:
                self._reopen(raw, shard)
        logs: list[InputLog] = [
            ListingInputLog(consumed, plan.inputs, raw.folder, source) for source, consumed in enumerate(start.consumed)
        ]
        cutters = self._cutters(plan, start, wanted)
        return OpenPartition(plan, start, raw, logs, cutters, self.dedup_indexes, self._resume_sorts(plan, start))

    def replay(
        self, plan: PartitionPlan, start: Checkpoint, raw: RawShards, wanted: Mapping[str, ShardNumbers]
    ) -> OpenPartition:
        """Open a partition at an earlier checkpoint, to make only the `wanted` shards of each split again."""
        logs = [InputLog(consumed) for consumed in start.consumed]
        sorts = Sorts(self.machine.store.spill, self._sort_in_memory, self.machine.sizes.sort_bucket_bits)
        return OpenPartition(plan, start, raw, logs, self._cutters(plan, start, wanted), self.dedup_indexes, sorts)

    def prefetch(self, partition: OpenPartition, source: int, epoch: int, state: StreamState) -> ChunkPrefetcher:
        """Make the stage that asks the workers to encode one pass over a source."""
        plan = partition.plan
        source_plan = plan.sources[source]
        machine = self.machine
        units = plan.units(source, epoch)
        is_durable = machine.block_writer.is_durable
        counts = state.reader.counts
        demand = Demand(
            tokens=math.inf if plan.shuffle.reads_everything else source_plan.tokens_wanted - counts.get("tokens", 0),
            records=math.inf if plan.max_docs is None else plan.max_docs - counts.get("records", 0),
            extra_records=source_plan.extra_documents,
        )
        # The sources of a mix, and the partitions that are open at a time, share the workers and the space.
        workers = len(machine.pool) * (1 if plan.shuffle.reads_everything else source_plan.fraction)
        open_partitions = min(self.partition_count, len(machine.pool) + 1)
        limits = ReadAheadLimits(
            calls=math.ceil(2 * workers) + 1,
            bytes=math.inf if is_durable else machine.sizes.read_ahead_bytes * workers / open_partitions,
        )
        reads = reads_from(state.reader.cursor, units, source, epoch, source_plan.share, is_durable=is_durable)
        return ChunkPrefetcher(machine, reads, int(units.starts[-1]), demand, limits, partition.unsynced_blocks.append)

    def read(
        self, chunks: ChunkPrefetcher, partition: OpenPartition, source: int, epoch: int, state: StreamState
    ) -> Reader:
        """Make the stage that counts the records, and stops at damage."""
        plan = partition.plan

        def lines_run_on(piece_distance: int) -> bool:
            # If units are read in order, the pieces in between were read too. They gave no entry as they lie within
            # one long line, so no line was missed.
            sees_every_entry = not plan.sources[source].share.key_range
            return sees_every_entry and (piece_distance == 1 or not plan.shuffle.moves_units)

        log = partition.logs[plan.position_of(source)]
        return Reader(
            chunks,
            state.reader,
            InputLog(Consumed()) if epoch else log,  # A later epoch reads nothing new.
            self.kinds,
            max_docs=plan.max_docs,
            explain_damage=None if self.sources[source].skips_damage else partial(_explain_damage, plan),
            lines_run_on=lines_run_on,
        )

    def clean(self, reader: Reader, partition: OpenPartition, source: int, state: StreamState) -> Stream:
        """Make the stage that takes out the documents which transforms have removed."""
        if not (links := self.transforms.of_source(source)):
            return reader
        machine = self.machine
        scope = partition.plan.duplicate_scope
        return Cleaner(reader, state, links, self.dedup_indexes, machine.store, scope, machine.sizes)

    def shuffle(self, stream: Stream, partition: OpenPartition, source: int, epoch: int, state: StreamState) -> Stream:
        """Make the stage that shuffles a source's documents, if the job shuffles."""
        return partition.plan.shuffle.apply(stream, state, partition.sorts.sorter(source, epoch, stream))

    def repeat(self, documents: Callable[[int, StreamState], Stream], partition: OpenPartition, source: int) -> Epochs:
        """Make the stage that reads a source once for each epoch. `documents` opens an epoch at a given state."""
        plan = partition.plan
        return Epochs(documents, plan.sources[source].max_epochs, partition.start.sources[plan.position_of(source)])

    def mix(self, sources: list[Epochs], partition: OpenPartition) -> Mixer:
        """Make the stage that interleaves the sources by their weights."""
        plan = partition.plan
        return Mixer(sources, {plan.position_of(number): source.weight for number, source in plan.read_sources.items()})

    def budget(self, mixer: Mixer, partition: OpenPartition) -> Selector:
        """Make the stage that assigns the mix's documents to the splits, up to their limits."""
        plan = partition.plan
        source_stops = [self.sources[number].stop for number in plan.sources]
        budgets = [
            Budget(
                split,
                plan.splits[split].max_tokens,
                cutter,
                self.packing,
                source_stops,
                partition.start.budgets[split],
                cuts_documents=self.layout.limits_cut_documents,
            )
            for split, cutter in partition.cutters.items()
        ]
        return Selector(
            mixer,
            budgets,
            self.packing,
            self._step_tokens(plan),
            on_shortage=partial(self._refuse_shortage, plan, mixer, budgets[0]),
            checkpoint_seconds=self.machine.sizes.checkpoint_seconds,
            waits_for_whole_sources=plan.shuffle.reads_everything,
        )

    @property
    def _sort_in_memory(self) -> int:
        """The entries that each source's sorter may hold."""
        return max(self.machine.sizes.sort_in_memory // min(len(self.sources), _MOST_SOURCES_SHARING_MEMORY), 1)

    def _resume_sorts(self, plan: PartitionPlan, start: Checkpoint) -> Sorts:
        store = self.machine.store
        bucket_bits = self.machine.sizes.sort_bucket_bits
        if not plan.shuffle.reads_everything:  # A window is quickly read again.
            return Sorts(store.spill, self._sort_in_memory, bucket_bits)

        def identity(source: int) -> str:
            share = plan.sources[source].share
            files = [(file.size, file.stamp) for file in share.files(plan.inputs)]
            rules = self.sources[source].damage_rules
            return fingerprint([msgspec.to_builtins(share), files, plan.max_docs, rules, bucket_bits])

        root = store.durable.root / f"sorts-{plan.number}"
        return ResumableSorts(store.spill, self._sort_in_memory, bucket_bits, root, start.sorts, identity)

    def _reopen(self, raw: RawShards, shard: Extent) -> None:
        """Check that an open shard has all that is committed. Write its saved slices, unless more are to be saved."""
        if not saved_slices.waiting(raw, shard):
            raw.check(shard)
        elif not self.slice_writer.saves_slices:
            for _ in write_saved_slices(self.machine, [(raw, shard)]):
                pass
            saved_slices.clear(raw, shard)

    def _cutters(
        self, plan: PartitionPlan, start: Checkpoint, wanted: Mapping[str, ShardNumbers]
    ) -> dict[str, ShardCutter]:
        slice_bytes = self.machine.sizes.slice_bytes
        return {
            split: ShardCutter(self.layout, plan.splits[split].max_rows, state, wanted[split], slice_bytes=slice_bytes)
            for split, state in start.shards.items()
        }

    def _step_tokens(self, plan: PartitionPlan) -> int:
        """Return how many tokens the selector should put into one step."""
        sizes = self.machine.sizes
        # Each slice of a global shuffle opens every block, and each saved slice is a file. So those are made large.
        is_large = plan.shuffle.reads_everything or self.slice_writer.saves_slices
        tokens = (sizes.slice_bytes if is_large else sizes.step_bytes) // self.layout.dtype.itemsize
        if self.packing.by_window and self.layout.shard_tokens:
            # Only packing tells where a shard ends, so a step cannot stop there. It is kept to a shard's size instead.
            return min(tokens, self.layout.shard_tokens)
        return tokens

    def _refuse_shortage(self, plan: PartitionPlan, mixer: Mixer, budget: Budget, position: int, size: int) -> None:
        """Raise the error for a source that has run out, unless the job is no mix or has no `max_tokens` to meet.

        The selector calls this with the source's `position` in the mixer, and with its `size` in tokens for one epoch.
        """
        max_tokens = plan.stored.max_tokens
        if not (max_tokens and self.is_mix):
            return
        number = plan.stored.source_numbers[position]
        title = self.sources[number].title
        where = "" if plan.is_alone_with_its_goal else f" in {plan.name}"
        if not size:
            raise TokprepError(
                f"{title} gives no tokens{where}: {explain_no_tokens(mixer.sources[position].counts())} "
                "To build without this source, set its weight to 0."
            )
        needed = max_tokens * plan.sources[number].fraction
        # Other partitions may have written more than their share of a lower limit. Only grow=true takes that back.
        lower_limit = (
            f"set max_tokens={budget.taken}" if plan.is_alone_with_its_goal else "lower max_tokens and set grow=true"
        )
        raise TokprepError(
            f"{title} runs out{where}: it has {size:,} tokens, and its share of max_tokens is {needed:,.0f}. "
            f"To go on, allow repeats with {title}.max_epochs={int(needed / size) + 1}, or {lower_limit}. "
            "To lower its weight, start again with overwrite=true."
        )


def _explain_damage(plan: PartitionPlan, entry: Array, noun: str, cause: str) -> StoppedAtDamage:
    """Return the error for a damaged record. `noun` is what its number counts, such as "line"."""
    fix = "Fix that record,"
    if plan.inputs[int(entry["input"])].splittable and not plan.reads_files_in_order:
        # Later pieces of the file may have been consumed, and a fix that moves them would change those.
        fix = "Fix that record, keeping its length in bytes (spaces will do),"
    return StoppedAtDamage(
        visible(f"{locate(plan.inputs, entry, noun)}: {cause}.")
        + f"\n{fix} or set source.on_error=skip to go on without such records. Then run the command again to resume."
    )
