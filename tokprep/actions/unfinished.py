"""How far an unfinished output has come, from its plan and journals."""

from pathlib import Path
from typing import Any

from tokprep.ordering.shuffles import SHUFFLES
from tokprep.output.journal import JOURNAL, Journal, journals, recorded_shards, unfinished_parts
from tokprep.output.manifest import MANIFEST, Shard
from tokprep.output.plan import Partition, Plan
from tokprep.units import Units


def unfinished_plan(folder: Path) -> Plan | None:
    return None if (folder / MANIFEST).exists() else Plan.load(folder)


def shards_so_far(folder: Path, plan: Plan) -> list[Shard]:
    paths = (path for partition in plan.partitions for path in partition.work_folder(folder).glob(f"{JOURNAL}*"))
    shards = {shard.file: shard for path in paths for shard in recorded_shards(path)}.values()  # tasks have their own
    return [shard for shard in shards if (folder / shard.file).exists()]


def progress(folder: Path, plan: Plan) -> dict[str, Any]:
    found = journals(folder, plan)
    shards = [shard for shard in shards_so_far(folder, plan) if shard.split == "train"]
    pairs = list(zip(plan.partitions, found, strict=True))
    return {
        "folder": str(folder),
        "finished": False,
        "fraction": round(sum(_fraction(plan, *pair) for pair in pairs) / len(pairs), 4),
        "shards": len(shards),
        "tokens": sum(shard.length - shard.padding for shard in shards),
        "documents": sum(shard.documents for shard in shards),
        "damaged": sum(consumed.damaged for one in found if one.checkpoint for consumed in one.checkpoint.consumed),
        "parts": plan.config["parts"],
        "missing_parts": unfinished_parts(folder, plan),
    }


def _fraction(plan: Plan, partition: Partition, journal: Journal) -> float:
    """Of its budget, or of its units; for one compressed file, that says little."""
    if not (checkpoint := journal.checkpoint) or checkpoint.report:
        return float(bool(checkpoint))
    fractions = [sum(checkpoint.budgets["train"].taken) / partition.max_tokens if partition.max_tokens else 0]
    shuffle = SHUFFLES[plan.config["shuffle"]](plan.config["seed"], plan.config["shuffle_window"])
    for share, consumed in zip(partition.shares, checkpoint.consumed, strict=True):
        units = Units(plan.inputs, share, shuffle.unit_order(0))
        if consumed.front:
            fractions.append(
                int(units.sizes[: units.place_of(consumed.front[:2])].sum()) / max(int(units.sizes.sum()), 1)
            )
    return max(fractions)
