"""How a job falls into partitions, each with its own limits, journal and shards, and what those shards are called."""

import heapq
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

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
    """A partition for each of `parts`, which is usually one. They divide the limits."""

    parts: int
    limits: Limits
    layout: Layout
    by_key: bool  # whether every part reads all units, and keeps a range of the shuffle's keys
    is_mix: bool

    keeps_files_apart = False

    def partitions(self, plan: Plan) -> list[Partition]:
        by_source = [self._shares(plan.inputs, source) for source in plan.sources]
        weights = [1] * self.parts
        if len(by_source) == 1 and self.parts > 1 and not self.by_key:
            weights = [int(Units(plan.inputs, share).sizes.sum()) for share in by_source[0]]
        # Limits in tokens go out in whole rows, so that only one part has a short row to drop.
        steps = dict.fromkeys(("max_tokens", "val_tokens"), self.layout.row_tokens or 1)
        limits = {key: apportion(total, weights, steps.get(key, 1)) for key, total in self.limits.items() if total}
        return [
            Partition(number=part, part=part, shares=list(shares), **{key: limits[key][part] for key in limits})
            for part, shares in enumerate(zip(*by_source, strict=True))
        ]

    def name(self, plan: Plan, partition: Partition) -> str:
        return f"part {partition.part}"

    def stem(self, plan: Plan, partition: Partition, shard: Extent) -> str:
        """A shard's name, without its extension."""
        if self.layout.stems:
            return self.layout.stems[shard.split]
        folder = f"{shard.split}/" * self.layout.split_folders
        return f"{folder}{shard.split}{f'_{partition.part:04d}' * (self.parts > 1)}_{shard.number:06d}"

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
            added.append(Partition(number=number, part=part, input=number, shares=shares, **self.limits))
        return plan.partitions + sorted(added, key=lambda partition: partition.number)

    def name(self, plan: Plan, partition: Partition) -> str:
        return plan.inputs[partition.number].name

    def stem(self, plan: Plan, partition: Partition, shard: Extent) -> str:
        name = split_name(self.name(plan, partition))[0] + self.layout.per_file_suffix
        return f"{shard.split}/{name}" if self.has_validation else name
