"""How far an unfinished output has come, from its plan and journals."""

from typing import Literal

import msgspec

from tokprep.ordering.shuffles import SHUFFLES
from tokprep.output.files import OutputFiles
from tokprep.output.journal import JOURNAL, Journal, journals, recorded_shards, unfinished_parts
from tokprep.output.manifest import MANIFEST, Shard
from tokprep.output.plan import PLAN, Partition, Plan
from tokprep.units import Units


class Unfinished(msgspec.Struct, kw_only=True):
    """How far the build of an output has come. `inspect` returns this if there is no manifest yet."""

    folder: str
    finished: Literal[False] = False
    fraction: float
    shards: int
    tokens: int
    documents: int
    damaged: int
    parts: int
    missing_parts: list[int]


def unfinished_plan(files: OutputFiles) -> Plan | None:
    if files.size(MANIFEST) is not None:
        return None
    with files.on_disk([PLAN]) as copy:
        return Plan.load(copy)


def shards_so_far(files: OutputFiles, plan: Plan) -> list[Shard]:
    with files.journals_on_disk() as copy:
        paths = (path for partition in plan.partitions for path in partition.work_folder(copy).glob(f"{JOURNAL}*"))
        shards = {shard.file: shard for path in paths for shard in recorded_shards(path)}  # tasks have their own
    return [shard for name, shard in shards.items() if files.size(name) is not None]


def progress(files: OutputFiles, plan: Plan) -> Unfinished:
    with files.journals_on_disk() as copy:
        found, missing_parts = journals(copy, plan), unfinished_parts(copy, plan)
    shards = [shard for shard in shards_so_far(files, plan) if shard.split == "train"]
    pairs = list(zip(plan.partitions, found, strict=True))
    return Unfinished(
        folder=str(files.location),
        fraction=round(sum(_fraction(plan, *pair) for pair in pairs) / len(pairs), 4),
        shards=len(shards),
        tokens=sum(shard.length - shard.padding for shard in shards),
        documents=sum(shard.documents for shard in shards),
        damaged=sum(consumed.damaged for one in found if one.checkpoint for consumed in one.checkpoint.consumed),
        parts=plan.config["parts"],
        missing_parts=missing_parts,
    )


def _fraction(plan: Plan, partition: Partition, journal: Journal) -> float:
    """Of its budget, or of its units; for one compressed file, that says little."""
    if not (checkpoint := journal.checkpoint) or checkpoint.report:
        return float(bool(checkpoint))
    fractions = [sum(checkpoint.budgets["train"].taken) / partition.max_tokens if partition.max_tokens else 0]
    shuffle = SHUFFLES[plan.config["shuffle"]](plan.config["seed"], plan.config["shuffle_window"])
    for share, consumed in zip(partition.shares, checkpoint.consumed, strict=True):
        units = Units(plan.inputs, share, None if share.held_out_only else shuffle.unit_order(0))
        if consumed.front:
            fractions.append(
                int(units.sizes[: units.place_of(consumed.front[:2])].sum()) / max(int(units.sizes.sum()), 1)
            )
    return max(fractions)
