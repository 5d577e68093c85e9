"""`action=plan`: what a build would make, estimated without writing anything."""

import math
from typing import Any

from tokprep.actions.sampling import measure
from tokprep.building.identity import reads_text
from tokprep.building.prepare import fresh_setup
from tokprep.building.setup import Setup
from tokprep.errors import TokprepError
from tokprep.job import Job
from tokprep.output.index import SEGMENT
from tokprep.output.manifest import MANIFEST
from tokprep.output.plan import PLAN
from tokprep.runtime.pool import Pool


def plan(job: Job) -> dict[str, Any]:
    setup = fresh_setup(job)
    with Pool(job.resources.worker_count, setup) as pool:
        sources = [_source(setup, pool, number) for number in range(len(setup.sources))]
    encodes = reads_text(job)
    state = "finished" if (job.folder / MANIFEST).exists() else "unfinished" if (job.folder / PLAN).exists() else "new"
    return {
        "folder": str(job.folder),
        "folder_state": state,
        "files": len(setup.plan.inputs),
        "input_bytes": sum(file.size for file in setup.plan.inputs),
        "tokenizer": setup.plan.tokenizer.name,
        "engine": setup.encoder.engine_name if encodes else "none",
        "engine_reason": (setup.encoder.why_slow or "its shape is a known one, and the probes match")
        if encodes
        else "the source is tokens already",
        "warning": setup.encoder.resolved.facts.warning if encodes else None,
        "max_tokens": job.max_tokens,
        "workers": job.resources.worker_count * job.parts,
        **_estimates(setup, sources),
        "sources": sources,
    }


def _source(setup: Setup, pool: Pool, number: int) -> dict[str, Any]:
    planned, ingredient = setup.plan.sources[number], setup.sources[number]
    totals, samples = measure(setup, pool, number)
    damage = next((sample.damage for sample in samples if sample.damage), None)
    example = next((sample.example for sample in samples if sample.example is not None), None)
    if example is None:
        raise TokprepError(
            f"{damage}." if damage else "The sample holds no documents. Check source.text_key and source.where."
        )
    if totals and setup.job.max_docs and not setup.job.per_file:
        totals = {key: total * min(setup.job.max_docs / totals["records"], 1) for key, total in totals.items()}
    return {
        "name": planned.name,
        "files": planned.stop - planned.first,
        "passed_over": planned.passed_over,
        "field": ", ".join(sorted({sample.field for sample in samples if sample.field})) or None,
        "share": ingredient.weight / sum(other.weight for other in setup.sources),
        "max_epochs": ingredient.max_epochs,
        "totals": totals,
        "tokens": totals and round(totals["tokens"] * (1 - setup.job.val_fraction)),
        "example": example,
        "damage": damage,
    }


def _estimates(setup: Setup, sources: list[dict[str, Any]]) -> dict[str, Any]:
    job, layout = setup.job, setup.layout
    if not all(source["tokens"] for source in sources):
        return dict.fromkeys(("tokens", "bytes_per_token", "shards", "disk_bytes", "seconds", "budget_met"))

    def per_token(key: str) -> float:
        return sum(source["share"] * source["totals"][key] / source["totals"]["tokens"] for source in sources)

    available = min(source["tokens"] * source["max_epochs"] / source["share"] for source in sources)
    limit = min(job.max_tokens or math.inf, (job.max_rows or math.inf) * (layout.row_tokens or 1) / per_token("ids"))
    portions = [available]
    if job.per_file:
        sizes = [file.size for file in setup.plan.inputs]
        portions = [available * size / sum(sizes) for size in sizes if size]
        limit = min(limit, (job.max_docs or math.inf) / per_token("records"))
    tokens = sum(min(portion, limit) for portion in portions)
    for source in sources:
        source["needed"] = round((job.max_tokens if job.max_tokens and not job.per_file else tokens) * source["share"])
        source["met"] = source["needed"] <= math.ceil(source["tokens"] * source["max_epochs"])
    held_out = job.val_tokens or tokens * job.val_fraction / (1 - job.val_fraction)
    ids = [split * per_token("ids") for split in (tokens, held_out) if split]
    shards = sum(job.parts * math.ceil(split / job.parts / (layout.shard_tokens or split)) for split in ids)
    stored = {
        "jsonl": len(str(setup.plan.tokenizer.size // 10)) + 2,
        "parquet": 2,
        "text": per_token("text_bytes") or 4,
    }
    id_bytes = stored.get(job.sink.format, layout.dtype.itemsize)
    read = sum(source["totals"]["tokens"] for source in sources) if job.shuffle == "global" else tokens + held_out
    return {
        "tokens": round(tokens),
        "bytes_per_token": round(per_token("text_bytes"), 2) or None,
        "shards": len(portions) * len(ids) if job.per_file else shards,
        "disk_bytes": round(sum(ids) * id_bytes + (tokens + held_out) * per_token("documents") * SEGMENT.itemsize),
        "seconds": round(read * per_token("seconds") / (job.resources.worker_count * job.parts), 1),
        "budget_met": job.max_tokens and min(portions) >= job.max_tokens,
    }
