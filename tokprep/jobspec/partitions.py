"""How a job is divided into partitions. A partition is work with its own limits, journal and shards.

Most jobs have one. Four settings make more, and each is one function here:

    parts            `_by_part`          a partition for each part, with a share of the inputs and of the limits
    per_file         `_by_file`          a partition for each input, with the whole of the limits
    val_per_source   `_validation_sets`  a further partition for each source, which takes only its held-out documents
    grow=true        `_by_generation`    all of these again, for each set of files that was added to a finished output

They make the `Partition`s that the plan stores. `Partitioning.resolve` turns each into a `PartitionPlan`, which says
all that the rest of the code needs. So no other module has to know which of the four settings is in use.
"""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from tokprep.errors import TokprepError, few
from tokprep.inputs import Input, Share, Units, apportion, divide_share, share_of_inputs
from tokprep.jobspec.settings import LIMITS, Spec, shuffle_of
from tokprep.jobspec.sources import ResolvedSource
from tokprep.ordering.shuffles import SHUFFLES, Shuffle
from tokprep.output.checkpoint import SPLITS, Checkpoint, Extent
from tokprep.output.manifest import Generation
from tokprep.output.plan import Partition, Plan, PlannedSource
from tokprep.sinks import Layout
from tokprep.sizes import Sizes
from tokprep.sources import Files, Mix
from tokprep.storage.file_names import split_name

_NO_SHUFFLE = Shuffle(0, 0)


class Goal(NamedTuple):
    """A number of tokens that the user has asked for. Several partitions may work towards the same one."""

    key: str  # The setting: max_tokens or val_tokens.
    total: int | None  # None if it is not set.
    giver: str  # What a warning calls the source that has to supply the tokens.


@dataclass(frozen=True, kw_only=True)
class SplitPlan:
    """One split of a partition: its limits, and the names of its shards."""

    max_tokens: int | None
    max_rows: int | None
    goal: Goal | None  # None if a later generation of inputs works towards the goal now.
    prefix: str  # The start of each shard's name.
    first_number: int | None  # The number in the first shard's name. None for a single shard without a number.
    source: str | None = None  # The source of a mix whose own validation set this is.

    def stem(self, number: int) -> str:
        """Return the name of a shard, without its extension.

        >>> SplitPlan(max_tokens=None, max_rows=None, goal=None, prefix="train", first_number=5).stem(2)
        'train_000007'
        """
        return self.prefix if self.first_number is None else f"{self.prefix}_{self.first_number + number:06d}"


@dataclass(frozen=True, kw_only=True)
class SourcePlan:
    """How a partition reads one source. A source with a weight of 0 is not read."""

    share: Share
    weight: float = 0
    fraction: float = 0  # Its weight, as a fraction of all weights.
    max_epochs: float = 1
    tokens_wanted: float = 0  # About the most that the limits let it take, in all epochs together. It may be infinite.
    extra_documents: int = 0  # How far its shuffle and its transforms may read beyond that.


@dataclass(frozen=True, kw_only=True)
class PartitionPlan:
    """A partition, resolved: what it reads, in which order, and what it writes."""

    stored: Partition
    name: str  # For messages, such as "part 3".
    inputs: Sequence[Input]  # All inputs of the job, even those that this partition does not read.
    sources: dict[int, SourcePlan]  # The sources that it covers, by their numbers in the job.
    shuffle: Shuffle
    splits: dict[str, SplitPlan]  # When the first one is full, the others end too, unless they have their own limit.
    is_alone_with_its_goal: bool  # Whether no other partition contributes to the same max_tokens or val_tokens.
    reads_files_in_order: bool  # Whether each file is read from its start to its end, by this partition alone.
    encoded_fraction: float = 1  # The fraction of the documents read that are encoded. The others are skipped.
    duplicate_scope: int | None = None  # With a number, its documents are compared only with those of the same number.

    @property
    def number(self) -> int:
        return self.stored.number

    @property
    def part(self) -> int:
        return self.stored.part

    @property
    def max_docs(self) -> int | None:
        return self.stored.max_docs

    @cached_property
    def read_sources(self) -> dict[int, SourcePlan]:
        """The sources that it reads, by their numbers."""
        return {number: source for number, source in self.sources.items() if source.weight}

    @property
    def input_numbers(self) -> list[int]:
        """The inputs of which it reads any part."""
        return [number for source in self.sources.values() for number in source.share.input_numbers]

    @cached_property
    def input_bytes(self) -> dict[int, int]:
        """The size of its share of each source that it reads."""
        return {source: int(self.units(source).starts[-1]) for source in self.read_sources}

    def position_of(self, source: int) -> int:
        """Return the index of a source in the lists of this partition's checkpoints and of its mixer."""
        return self.stored.source_numbers.index(source)

    def units(self, source: int, epoch: int = 0) -> Units:
        """Return the units that it reads of a source, in that epoch's order."""
        return Units(self.inputs, self.sources[source].share, self.shuffle.unit_order(epoch))

    def stem(self, shard: Extent) -> str:
        """Return the name of one of its shards, without the extension."""
        return self.splits[shard.split].stem(shard.number)

    def first_checkpoint(self) -> Checkpoint:
        """Return the checkpoint from which it starts when it has done nothing yet."""
        checkpoint = Checkpoint.first(len(self.sources), list(self.splits))
        for source, state in zip(self.sources.values(), checkpoint.sources, strict=True):
            state.ran_out = not source.weight
        return checkpoint


class NewInputs(Enum):
    """When an output that was begun can take further input files."""

    ANY_TIME = auto()
    WHEN_GROWN = auto()  # With grow=true, once the earlier ones are read to their end.
    NEVER = auto()


@dataclass(frozen=True)
class Partitioning:
    """Divides one job's work, and resolves the partitions."""

    spec: Spec
    layout: Layout
    sources: Sequence[ResolvedSource]
    transformed_sources: Collection[int]  # The numbers of the sources that have transforms.

    @property
    def limits(self) -> dict[str, int | None]:
        return {key: getattr(self.spec, key) for key in LIMITS}

    @property
    def sizes(self) -> Sizes:
        return self.spec.resources.sizes

    @property
    def is_mix(self) -> bool:
        return isinstance(self.spec.source, Mix)

    @property
    def new_inputs(self) -> NewInputs:
        if self.spec.per_file:
            return NewInputs.ANY_TIME
        return NewInputs.NEVER if self.is_mix or self.layout.stems else NewInputs.WHEN_GROWN

    def cut(self, plan: Plan) -> list[Partition]:
        """Return the partitions for a plan's inputs and this job's limits."""
        return _by_file(self, plan) if self.spec.per_file else _by_generation(self, plan)

    def with_limits(self, plan: Plan) -> Plan:
        """Return the plan with this job's limits. The shares stay, although a corrected file may have another size."""
        pairs = zip(plan.partitions, self.cut(plan), strict=True)
        partitions = [replace(new, shares=old.shares, first_source=old.first_source) for old, new in pairs]
        return replace(plan, partitions=partitions)

    def with_inputs(self, plan: Plan, added: list[Input], ends: Sequence[Checkpoint]) -> Plan | None:
        """Return the plan with further inputs, or None if a limit leaves no room for them.

        `ends` has the last checkpoint of each partition. It is needed only for `NewInputs.WHEN_GROWN`.
        """
        generations = plan.generations
        if self.new_inputs is NewInputs.WHEN_GROWN:
            if (generation := _next_generation(self, plan, ends)) is None:
                return None
            generations = [*generations, generation]
            if isinstance(self.spec.source, Files):
                added = Files.cut_like(added, [file.path for file in added])
        inputs = [*plan.inputs, *added]
        sources = [replace(plan.sources[0], stop=len(inputs))]
        plan = replace(plan, inputs=inputs, sources=sources, generations=generations)
        new_partitions = self.cut(plan)[len(plan.partitions) :]
        return replace(plan, partitions=plan.partitions + new_partitions)

    def resolve(self, plan: Plan, partition: Partition) -> PartitionPlan:
        """Return all that follows from a stored partition and this job's settings."""
        if partition.validates is not None:
            return self._resolve_validation_set(plan, partition, partition.validates)
        spec = self.spec
        shuffle = shuffle_of(spec)
        has_validation = spec.val_fraction and not spec.val_per_source
        splits = SPLITS if has_validation else ("train",)
        is_for_a_file = partition.input is not None
        return PartitionPlan(
            stored=partition,
            name=plan.inputs[partition.number].name if is_for_a_file else f"part {partition.part}",
            inputs=plan.inputs,
            sources={number: self._training_source(partition, number, shuffle) for number in partition.source_numbers},
            shuffle=shuffle,
            splits={split: self._split(plan, partition, split) for split in splits},
            is_alone_with_its_goal=len(plan.partitions) == 1 if is_for_a_file else spec.parts == 1,
            reads_files_in_order=spec.parts == 1 and not shuffle.moves_units,
        )

    def _resolve_validation_set(self, plan: Plan, partition: Partition, number: int) -> PartitionPlan:
        """Resolve the partition that makes the validation set of the source with this number.

        That set is the source's first held-out documents, whatever the mix and the shuffle are.
        """
        source = self.sources[number]
        shares = dict(zip(partition.source_numbers, partition.shares, strict=True))
        sources = {covered: SourcePlan(share=share) for covered, share in shares.items()}
        sources[number] = SourcePlan(
            share=shares[number],
            weight=1,
            fraction=1,
            tokens_wanted=math.inf if partition.val_tokens is None else partition.val_tokens,
            extra_documents=self._extra_documents(number, _NO_SHUFFLE),
        )
        return PartitionPlan(
            stored=partition,
            name=source.name,
            inputs=plan.inputs,
            sources=sources,
            shuffle=_NO_SHUFFLE,
            splits={"val": self._split(plan, partition, "val")},
            is_alone_with_its_goal=True,
            reads_files_in_order=False,  # A training partition reads them too.
            encoded_fraction=self.spec.val_fraction,
            duplicate_scope=number,
        )

    def _training_source(self, partition: Partition, number: int, shuffle: Shuffle) -> SourcePlan:
        """Return how a training partition reads a source, with an estimate of the tokens that its limits need."""
        source = self.sources[number]
        if not source.weight:
            return SourcePlan(share=partition.shares[number])
        tokens_in_rows = None if partition.max_rows is None else partition.max_rows * (self.layout.row_tokens or 1)
        limits = [limit for limit in (partition.max_tokens, tokens_in_rows) if limit is not None]
        val_fraction = self.spec.val_fraction
        for_training = min(limits, default=math.inf) / (1 - val_fraction)
        for_validation = (partition.val_tokens or 0) / (val_fraction or 1)
        return SourcePlan(
            share=partition.shares[number],
            weight=source.weight,
            fraction=source.fraction,
            max_epochs=source.max_epochs,
            tokens_wanted=max(for_training, for_validation) * source.fraction,
            extra_documents=self._extra_documents(number, shuffle),
        )

    def _extra_documents(self, source: int, shuffle: Shuffle) -> int:
        """Return how many documents the windows of the shuffle and the transforms may read ahead of the mix."""
        window_documents = self.sizes.cleaning_window_documents
        cleaning_window = window_documents if source in self.transformed_sources else 0
        return shuffle.extra_documents + cleaning_window

    def _split(self, plan: Plan, partition: Partition, split: str) -> SplitPlan:
        validated = None if partition.validates is None else self.sources[partition.validates]
        source_name = validated.name if validated and self.is_mix else None
        key = "max_tokens" if split == "train" else "val_tokens"
        total = self.limits[key]
        if total and partition.input is not None:  # With `per_file`, each file has the whole limit.
            total *= len(plan.partitions)
        goal = Goal(key, total, giver=validated.title if validated else "The source")
        prefix, first_number = self._shard_names(plan, partition, split, source_name)
        return SplitPlan(
            max_tokens=getattr(partition, key),
            max_rows=partition.max_rows if split == "train" else None,
            goal=goal if partition.generation == len(plan.generations) else None,
            prefix=prefix,
            first_number=first_number,
            source=source_name,
        )

    def _shard_names(self, plan: Plan, partition: Partition, split: str, source: str | None) -> tuple[str, int | None]:
        """Return the `prefix` and the `first_number` of a split's shards."""
        if partition.input is not None:  # With `per_file`, the one shard is named after its input.
            name = split_name(plan.inputs[partition.input].name).stem + self.layout.per_file_suffix
            prefix = f"{split}/{name}" if self.spec.val_fraction else name
            return prefix, None
        suffix = f"_{source}" if source else ""
        if self.layout.stems:  # The sink writes one file of a fixed name for each split.
            return self.layout.stems[split] + suffix, None
        set_name = split + suffix
        prefix = f"{set_name}/{set_name}" if self.layout.split_folders else set_name
        if self.spec.parts > 1 and partition.validates is None:
            prefix += f"_{partition.part:04d}"
        first_number = plan.generations[partition.generation - 1].shards[split] if partition.generation else 0
        return prefix, first_number


def resolve_roughly(plan: Plan, partition: Partition, tokens_so_far: Sequence[int]) -> PartitionPlan:
    """Resolve a partition without building the job's stages, which may be a stranger's code.

    The result is good only for a forecast. It has no splits, and the sources' weights are the tokens that they gave.
    """
    config = plan.config
    entries = config["source"].get("sources", {})
    limit = partition.max_tokens if partition.validates is None else partition.val_tokens
    all_tokens = sum(tokens_so_far)
    sources = {}
    for number, share, tokens in zip(partition.source_numbers, partition.shares, tokens_so_far, strict=True):
        weight = 0 if share.first == share.stop else tokens + 1
        fraction = weight / (all_tokens + 1)
        max_epochs = entries.get(plan.sources[number].name, {}).get("max_epochs", 1)
        wanted = math.inf if limit is None else limit * fraction
        sources[number] = SourcePlan(
            share=share, weight=weight, fraction=fraction, max_epochs=max_epochs, tokens_wanted=wanted
        )
    shuffle = SHUFFLES[config["shuffle"]](config["seed"], config["shuffle_window"])
    return PartitionPlan(
        stored=partition,
        name=f"part {partition.part}",
        inputs=plan.inputs,
        sources=sources,
        shuffle=shuffle if partition.validates is None else _NO_SHUFFLE,
        splits={},
        is_alone_with_its_goal=False,
        reads_files_in_order=False,
    )


def _by_part(job: Partitioning, plan: Plan, sources: list[PlannedSource], limits: Mapping[str, int]) -> list[Partition]:
    """Make a training partition for each of `parts`. They divide the inputs, and the limits in proportion."""
    parts = job.spec.parts
    trained = [source for source, resolved in zip(sources, job.sources, strict=True) if resolved.weight]
    shares_by_source = [_divide_source(job, plan.inputs, source) for source in trained]
    weights = [1] * parts
    if len(trained) == 1 and parts > 1 and not shuffle_of(job.spec).reads_everything:
        weights = [int(Units(plan.inputs, share).sizes.sum()) for share in shares_by_source[0]]
    untrained = sources[len(trained) :]  # The sources of weight 0 come last.
    shares_by_source += [[_nothing_of(source)] * parts for source in untrained]

    # Limits in tokens are divided in whole rows, so that only one part has a short row to drop.
    steps = dict.fromkeys(("max_tokens", "val_tokens"), job.layout.row_tokens or 1)
    divided = {key: apportion(limit, weights, steps.get(key, 1)) for key, limit in limits.items()}
    return [
        # `_by_generation` numbers the partitions.
        Partition(number=0, part=part, shares=list(shares), **{key: divided[key][part] for key in divided})
        for part, shares in enumerate(zip(*shares_by_source, strict=True))
    ]


def _divide_source(job: Partitioning, inputs: list[Input], source: PlannedSource) -> list[Share]:
    """Return each part's share of a source."""
    parts = job.spec.parts
    if parts == 1:
        return [share_of_inputs(inputs, source.first, source.stop, job.sizes)]
    if shuffle_of(job.spec).reads_everything:  # Every part reads all units, and keeps a range of the shuffle's keys.
        share = share_of_inputs(inputs, source.first, source.stop, job.sizes)
        return [replace(share, key_range=(part, parts)) for part in range(parts)]
    share = share_of_inputs(inputs, source.first, source.stop, job.sizes, parts)
    units = len(Units(inputs, share))
    if job.is_mix and units < parts:
        raise TokprepError(
            f"source.sources.{source.name} has {units} unit(s), too few to keep its share in {parts} parts. "
            f"Set parts={units}, or parts=1 and resources.tasks={parts}, which takes any number of files."
        )
    return divide_share(inputs, share, parts)


def _by_file(job: Partitioning, plan: Plan) -> list[Partition]:
    """Keep the plan's partitions, and add one for each input that has none, in the part that has the least to do."""
    _check_output_names(plan.inputs)
    part_bytes = Counter[int]()
    for partition in plan.partitions:
        part_bytes[partition.part] += plan.inputs[partition.number].size
    loads = sorted((part_bytes[part], part) for part in range(job.spec.parts))  # A heap, with the lightest part first.

    new_numbers = range(len(plan.partitions), len(plan.inputs))
    part_of = {}
    largest_first = sorted(new_numbers, key=lambda number: -plan.inputs[number].size)
    for number in largest_first:
        load, part = loads[0]
        part_of[number] = part
        heapq.heapreplace(loads, (load + plan.inputs[number].size, part))
    added = [
        Partition(
            number=number,
            part=part_of[number],
            input=number,
            shares=[share_of_inputs(plan.inputs, number, number + 1, job.sizes)],
        )
        for number in new_numbers
    ]
    limits = job.limits
    return [replace(partition, **limits) for partition in plan.partitions + added]


def _check_output_names(inputs: Sequence[Input]) -> None:
    if nameless := [file.path for file in inputs if not file.name]:
        raise TokprepError(f"per_file=true names outputs after inputs. Give the Input of {few(nameless, 4)} a name.")
    stems = Counter(split_name(file.name).stem for file in inputs)
    if clashes := [file.name for file in inputs if stems[split_name(file.name).stem] > 1]:
        raise TokprepError(f"With per_file=true, {few(clashes, 4)} would get the same output name. Rename one.")


def _validation_sets(
    job: Partitioning, plan: Plan, sources: list[PlannedSource], val_tokens: int | None
) -> list[Partition]:
    """Make a partition for each source's own validation set."""
    partitions = []
    for number, source in enumerate(sources):
        share = replace(share_of_inputs(plan.inputs, source.first, source.stop, job.sizes), held_out_only=True)
        part = number % job.spec.parts
        partitions.append(
            Partition(number=0, part=part, shares=[share], first_source=number, validates=number, val_tokens=val_tokens)
        )
    return partitions


def _by_generation(job: Partitioning, plan: Plan) -> list[Partition]:
    """Make the partitions of each generation of inputs: the first files, and each set that `grow=true` has added.

    A generation gets what the earlier ones have left of the limits.
    """
    edges = [0, *(generation.first_input for generation in plan.generations), len(plan.inputs)]
    limits = [*(generation.limits for generation in plan.generations), job.limits]
    used = [dict[str, int](), *(generation.used for generation in plan.generations)]
    partitions: list[Partition] = []
    for generation in range(len(limits)):
        first, stop = edges[generation : generation + 2]
        sources = [
            replace(source, first=max(source.first, first), stop=min(source.stop, stop)) for source in plan.sources
        ]
        left = {key: max(limit - used[generation].get(key, 0), 0) for key, limit in limits[generation].items() if limit}
        made = []
        if job.spec.val_per_source:  # These come first, so that dedup removes the training copy of a shared document.
            made += _validation_sets(job, plan, sources, left.pop("val_tokens", None))
        made += _by_part(job, plan, sources, left)
        for partition in made:
            partitions.append(replace(partition, number=len(partitions), generation=generation))
    return partitions


def _next_generation(job: Partitioning, plan: Plan, ends: Sequence[Checkpoint]) -> Generation | None:
    """Start a generation for new inputs, with how much of each limit and how many shards the finished output has used.

    Return None if a limit has cut the old inputs short, or is used up.
    """
    used = dict.fromkeys(LIMITS, 0)
    next_shards = dict.fromkeys(SPLITS, 0)
    for partition, end in zip(plan.partitions, ends, strict=True):
        assert end.report
        first_shards = plan.generations[partition.generation - 1].shards if partition.generation else {}
        for split, budget in end.budgets.items():
            used["max_tokens" if split == "train" else "val_tokens"] += sum(budget.taken)
            next_shard = first_shards.get(split, 0) + end.shards[split].open_shard.number
            next_shards[split] = max(next_shards[split], next_shard)
        if "train" in end.budgets:
            if end.report.stopped_by:
                return None
            used["max_rows"] += end.shards["train"].written // (job.layout.row_tokens or 1)
            used["max_docs"] += end.report.counts[0].get("records", 0)
    if any(limit and used[key] >= limit for key, limit in job.limits.items() if key != "val_tokens"):
        return None
    old_limits = {key: plan.config[key] for key in LIMITS}
    return Generation(first_input=len(plan.inputs), limits=old_limits, used=used, shards=next_shards)


def _nothing_of(source: PlannedSource) -> Share:
    """Return an empty share of a source."""
    return Share(first=(source.first, 0), stop=(source.first, 0), stride=1)
