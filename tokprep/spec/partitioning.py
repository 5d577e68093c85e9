"""How a job falls into partitions, each with its own limits, journal and shards, and what those shards are called."""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from tokprep.errors import TokprepError, few
from tokprep.inputs import Input
from tokprep.output.checkpoint import Extent
from tokprep.output.plan import Partition, Plan, PlannedSource
from tokprep.sinks import Layout
from tokprep.storage.names import split_name
from tokprep.units import Share, Units, apportion, divide, whole

Limits = Mapping[str, int | None]


@dataclass(frozen=True)
class ByPart:
    """A partition for each of `parts`, which is usually one. They divide the limits.

    With `val_per_source`, each source's validation set is a partition too. Files that were added to a finished output
    are a generation, which has all of these again, with what is left of the limits.
    """

    parts: int
    limits: Limits
    layout: Layout
    by_key: bool  # whether every part reads all units, and keeps a range of the shuffle's keys
    is_mix: bool
    trained_sources: int  # the others have the weight 0
    val_per_source: bool

    keeps_files_apart = False

    def partitions(self, plan: Plan) -> list[Partition]:
        later, found = plan.generations, list[Partition]()
        edges = [0, *(generation.first_input for generation in later), len(plan.inputs)]
        totals = [*(generation.limits for generation in later), self.limits]
        for number, used in enumerate([dict[str, int](), *(generation.used for generation in later)]):
            left = {key: max(total - used.get(key, 0), 0) for key, total in totals[number].items() if total}
            first, stop = edges[number : number + 2]
            sources = [replace(one, first=max(one.first, first), stop=min(one.stop, stop)) for one in plan.sources]
            # Validation comes first, so that training loses the near copies of its documents.
            for partition in (*self._validating(plan, sources, left), *self._training(plan, sources, left)):
                found.append(replace(partition, number=len(found), generation=number))
        return found

    def name(self, plan: Plan, partition: Partition) -> str:
        return f"part {partition.part}" if partition.validates is None else plan.sources[partition.validates].name

    def source_of(self, plan: Plan, partition: Partition) -> str | None:
        """The source of a mix whose validation set a partition makes."""
        return self.name(plan, partition) if self.is_mix and partition.validates is not None else None

    def stem(self, plan: Plan, partition: Partition, shard: Extent) -> str:
        """A shard's name, without its extension."""
        suffix = f"_{source}" if (source := self.source_of(plan, partition)) else ""
        if self.layout.stems:
            return self.layout.stems[shard.split] + suffix
        name, part = shard.split + suffix, f"_{partition.part:04d}" * (self.parts > 1 and partition.validates is None)
        before = plan.generations[partition.generation - 1].shards[shard.split] if partition.generation else 0
        return f"{f'{name}/' * self.layout.split_folders}{name}{part}_{before + shard.number:06d}"

    def _validating(self, plan: Plan, sources: list[PlannedSource], limits: Limits) -> Iterator[Partition]:
        for number, source in enumerate(sources if self.val_per_source else ()):
            shares = [_nothing_of(other) for other in sources]
            shares[number] = replace(whole(plan.inputs, source.first, source.stop), held_out_only=True)
            yield Partition(
                number=0, part=number % self.parts, shares=shares, validates=number, val_tokens=limits.get("val_tokens")
            )

    def _training(self, plan: Plan, sources: list[PlannedSource], limits: Mapping[str, int]) -> Iterator[Partition]:
        by_source = [self._shares(plan.inputs, source) for source in sources[: self.trained_sources]]
        weights = [1] * self.parts
        if len(by_source) == 1 and self.parts > 1 and not self.by_key:
            weights = [int(Units(plan.inputs, share).sizes.sum()) for share in by_source[0]]
        by_source += [[_nothing_of(source)] * self.parts for source in sources[self.trained_sources :]]
        # Limits in tokens go out in whole rows, so that only one part has a short row to drop.
        steps = dict.fromkeys(("max_tokens", "val_tokens"), self.layout.row_tokens or 1)
        keys = limits.keys() - ({"val_tokens"} if self.val_per_source else set())
        divided = {key: apportion(limits[key], weights, steps.get(key, 1)) for key in keys}
        for part, shares in enumerate(zip(*by_source, strict=True)):
            yield Partition(number=0, part=part, shares=list(shares), **{key: divided[key][part] for key in keys})

    def _shares(self, inputs: list[Input], source: PlannedSource) -> list[Share]:
        share = whole(inputs, source.first, source.stop, 1 if self.by_key else self.parts)
        if self.parts == 1:
            return [share]
        if self.by_key:
            return [Share(share.first, share.stop, share.stride, (part, self.parts)) for part in range(self.parts)]
        if self.is_mix and (units := len(Units(inputs, share))) < self.parts:
            raise TokprepError(
                f"source.sources.{source.name} has {units} unit(s), too few to keep its share in {self.parts} parts. "
                f"Set parts={units}, or parts=1 and resources.tasks={self.parts}, which takes any number of files."
            )
        return divide(inputs, share, self.parts)


@dataclass(frozen=True)
class ByFile:
    """`per_file`: a partition for each input, with the whole of the limits. Inputs may be added later."""

    parts: int
    limits: Limits
    layout: Layout
    has_validation: bool

    keeps_files_apart = True

    def partitions(self, plan: Plan) -> list[Partition]:
        """Those of the plan, and one for each input that has none, in the part that has the least to do."""
        if nameless := [file.path for file in plan.inputs if not file.name]:
            raise TokprepError(
                f"per_file=true names outputs after inputs. Give the Input of {few(nameless, 4)} a name."
            )
        stems = Counter(split_name(file.name)[0] for file in plan.inputs)
        if clashes := [file.name for file in plan.inputs if stems[split_name(file.name)[0]] > 1]:
            raise TokprepError(f"With per_file=true, {few(clashes, 4)} would get the same output name. Rename one.")
        sizes, added = Counter[int](), []
        for partition in plan.partitions:
            sizes[partition.part] += plan.inputs[partition.number].size
        loads = sorted((sizes[part], part) for part in range(self.parts))
        for number in sorted(range(len(plan.partitions), len(plan.inputs)), key=lambda one: -plan.inputs[one].size):
            load, part = loads[0]
            heapq.heapreplace(loads, (load + plan.inputs[number].size, part))
            shares = [whole(plan.inputs, number, number + 1)]
            added.append(Partition(number=number, part=part, input=number, shares=shares))
        added.sort(key=lambda partition: partition.number)
        return [replace(partition, **self.limits) for partition in plan.partitions + added]

    def name(self, plan: Plan, partition: Partition) -> str:
        return plan.inputs[partition.number].name

    def source_of(self, plan: Plan, partition: Partition) -> None:
        return None

    def stem(self, plan: Plan, partition: Partition, shard: Extent) -> str:
        name = split_name(self.name(plan, partition))[0] + self.layout.per_file_suffix
        return f"{shard.split}/{name}" if self.has_validation else name


def _nothing_of(source: PlannedSource) -> Share:
    return Share((source.first, 0), (source.first, 0), 1)
