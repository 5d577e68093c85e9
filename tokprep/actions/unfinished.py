"""How far an unfinished output has come, from its plan and journals."""

from pathlib import Path
from typing import Any

from tokprep.ordering.units import Units
from tokprep.output.journal import Journal, journals, unfinished_parts
from tokprep.output.manifest import MANIFEST, Shard
from tokprep.output.plan import Partition, Plan


def unfinished_plan(folder: Path) -> Plan | None:
    return None if (folder / MANIFEST).exists() else Plan.load(folder)


def shards_so_far(folder: Path, plan: Plan) -> list[Shard]:
    shards = (shard for journal in journals(folder, plan) for shard in journal.shards)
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
        "damaged": sum(ledger.damage_count for one in found if one.checkpoint for ledger in one.checkpoint.ledgers),
        "parts": plan.config["parts"],
        "missing_parts": unfinished_parts(folder, plan),
    }


def _fraction(plan: Plan, partition: Partition, journal: Journal) -> float:
    """Of its budget, or of its units; for one compressed file, that says little."""
    if not (checkpoint := journal.checkpoint) or checkpoint.report:
        return float(bool(checkpoint))
    fractions = [sum(checkpoint.lanes["train"].taken) / partition.max_tokens if partition.max_tokens else 0]
    for share, ledger in zip(partition.shares, checkpoint.ledgers, strict=True):
        units = Units(plan.inputs, share, (plan.config["seed"], 0) if plan.config["shuffle"] == "window" else None)
        if ledger.front:
            fractions.append(
                int(units.sizes[: units.place_of(ledger.front[:2])].sum()) / max(int(units.sizes.sum()), 1)
            )
    return max(fractions)
