"""`action=plan`: what a build would make, estimated without writing anything."""

import math
import tempfile
from pathlib import Path
from typing import Any

from tokprep.actions.estimate import Estimate, SourceEstimate
from tokprep.building.earlier import write_keys
from tokprep.building.planning import plan_job
from tokprep.building.remaining import share_left
from tokprep.building.sampling import Measurement, Sampler
from tokprep.errors import TokprepError
from tokprep.inputs import Input
from tokprep.output.files import Location, files_at
from tokprep.output.index import SEGMENT
from tokprep.output.manifest import MANIFEST, Kind
from tokprep.output.plan import PLAN
from tokprep.pipeline.cleaner import REMOVED
from tokprep.pipeline.workers.blocks import REFERENCE
from tokprep.spec.kinds import grouped
from tokprep.spec.resolved import ResolvedJob
from tokprep.spec.spec import Spec, reads_text
from tokprep.transforms.duplicates import ByKeys


def plan(job: Spec, location: Location) -> Estimate:
    with tempfile.TemporaryDirectory(prefix="tokprep-") as folder:  # for the keys of `after`
        resolved = plan_job(job, Path(folder))
        write_keys(resolved)
        with Sampler(resolved) as sampler:
            measured = [sampler.measure(number) for number in range(len(resolved.sources))]
        sources = [_source(resolved, number, found) for number, found in enumerate(measured)]
    encodes = reads_text(job)
    output = files_at(location)
    state = "finished" if output.size(MANIFEST) else "unfinished" if output.size(PLAN) else "new"
    return Estimate(
        folder=str(output.location),
        folder_state=state,
        files=len(resolved.plan.inputs),
        input_bytes=sum(file.size for file in resolved.plan.inputs),
        tokenizer=resolved.plan.tokenizer.name,
        engine=resolved.encoder.engine_name if encodes else "none",
        engine_reason=(resolved.encoder.why_slow or "its shape is a known one, and the probes match")
        if encodes
        else "the source is tokens already",
        warning=resolved.encoder.resolved.facts.warning if encodes else None,
        max_tokens=job.max_tokens,
        workers=_workers(job),
        **_estimates(resolved, sources),
        sources=sources,
    )


def _source(resolved: ResolvedJob, number: int, found: Measurement) -> SourceEstimate:
    planned, source = resolved.plan.sources[number], resolved.sources[number]
    if found.example is None:
        raise TokprepError(
            f"{found.damage}."
            if found.damage
            else "The sample holds no documents. Check source.text_key and source.where."
        )

    def told(kind: str) -> list[tuple[str, str]]:
        return [(note.text, place) for note, place in found.notes.items() if note.kind == kind]

    of_transforms = [warning for link in resolved.transforms.of_source(number) for warning in link.transform.warnings]
    of_transforms += resolved.warnings * (not number)
    inputs = resolved.plan.inputs[source.first : source.stop]
    size = sum(file.size for file in inputs)
    totals = found.rates and {key: rate * size for key, rate in found.rates.items()}
    if totals and resolved.spec.max_docs and not resolved.partitioning.keeps_files_apart:
        totals = {key: total * min(resolved.spec.max_docs / totals["records"], 1) for key, total in totals.items()}
    left = share_left(resolved, number)
    return SourceEstimate(
        name=planned.name,
        files=planned.stop - planned.first,
        kinds=_kinds(inputs, found),
        passed_over=[*planned.passed_over, *(f"{at}: {names}" for names, at in told("passed_over"))],
        other_splits=[*planned.other_splits, *(f"{at}: {names}" for names, at in told("other_splits"))],
        field=", ".join(sorted(name for name, _ in told("field"))) or None,
        warnings=[*planned.warnings, *(f"{at}: {text}." for text, at in told("warning")), *of_transforms],
        share=source.fraction,
        max_epochs=source.max_epochs,
        totals=totals,
        left=round(left, 4),
        tokens=round(totals["tokens"] * max(left - resolved.spec.val_fraction, 0)) if totals else None,
        removed=_removed(resolved, number, found),
        too_long=round(totals["too_long"] / totals["read"], 6) if totals and totals["read"] else None,
        example=found.example,
        stretches=found.stretches,
        damage=found.damage,
    )


def _removed(resolved: ResolvedJob, source: int, found: Measurement) -> dict[str, float | None]:
    """The share of the documents that each transform removes, where a sample can tell."""
    rates = found.rates if found.rates and found.rates["read"] else None
    return {
        name: None if isinstance(transform, ByKeys) or not rates else round(rates[REMOVED + name] / rates["read"], 6)
        for _, name, transform, _ in resolved.transforms.of_source(source)
    }


def _kinds(inputs: list[Input], found: Measurement) -> dict[str, Kind]:
    kinds = {}
    for kind, files in grouped(inputs).items():
        rate = found.documents_per_byte.get(kind, 0)
        kinds[kind] = Kind(len(files), round(rate * sum(inputs[place].size for place in files)))
    return kinds


def _estimates(resolved: ResolvedJob, all_sources: list[SourceEstimate]) -> dict[str, Any]:
    sources = [source for source in all_sources if source.share]
    job, layout, by_file = resolved.spec, resolved.layout, resolved.partitioning.keeps_files_apart
    known = [(source, source.totals) for source in sources if source.totals and source.totals["tokens"]]
    if len(known) < len(sources):
        return {}

    def per_token(key: str) -> float:
        return sum(source.share * totals[key] / totals["tokens"] for source, totals in known)

    available = min((source.tokens or 0) * source.max_epochs / source.share for source in sources)
    limit = min(job.max_tokens or math.inf, (job.max_rows or math.inf) * (layout.row_tokens or 1) / per_token("ids"))
    portions = [available]
    if by_file:
        sizes = [file.size for file in resolved.plan.inputs]
        portions = [available * size / sum(sizes) for size in sizes if size]
        limit = min(limit, (job.max_docs or math.inf) / per_token("records"))
    tokens = sum(min(portion, limit) for portion in portions)
    for source in sources:
        source.needed = round((job.max_tokens if job.max_tokens and not by_file else tokens) * source.share)
        source.met = source.needed < (source.tokens or 0) * source.max_epochs + 1
    sets = [job.val_tokens or tokens * job.val_fraction / (1 - job.val_fraction)]
    if job.val_per_source:
        sizes_of_sources = (source.totals["tokens"] for source in all_sources if source.totals)
        sets = [min(size * job.val_fraction, job.val_tokens or math.inf) for size in sizes_of_sources]
    held_out, ids = sum(sets), [split * per_token("ids") for split in (tokens, *sets) if split]
    shards = sum(job.parts * math.ceil(split / job.parts / (layout.shard_tokens or split)) for split in ids)
    id_bytes = job.sink.bytes_per_id(layout, resolved.plan.tokenizer.size, per_token("text_bytes"))
    index_bytes = per_token("documents") * SEGMENT.itemsize + per_token("kept_bytes")
    disk_bytes = sum(ids) * (id_bytes + resolved.has_mask) + (tokens + held_out) * index_bytes
    used = [(tokens + held_out) * source.share for source in sources]
    if resolved.shuffle.reads_everything:  # and again for each epoch that it begins
        sizes_of_epochs = [totals["tokens"] for _, totals in known]
        used = [math.ceil(0.999 * some / size) * size for some, size in zip(used, sizes_of_epochs, strict=True)]
    read = sum(used)
    return {
        "tokens": round(tokens),
        "trained": round(per_token("trained"), 4) if resolved.has_mask else None,
        "bytes_per_token": round(per_token("text_bytes"), 2) or None,
        "shards": len(portions) * len(ids) if by_file else shards,
        "disk_bytes": round(disk_bytes),
        "peak_disk_bytes": round(disk_bytes + _store_bytes(resolved, read, read * per_token("documents"))),
        "seconds": round(read * per_token("seconds") / (_workers(job)), 1),
        "budget_met": job.max_tokens and min(portions) >= job.max_tokens,
    }


def _workers(spec: Spec) -> int:
    per_task = getattr(spec.resources, "cpus", None) if spec.resources.workers == "auto" else None
    return (per_task or spec.resources.worker_count) * max(spec.parts, spec.resources.tasks)


def _store_bytes(resolved: ResolvedJob, tokens: float, documents: float) -> float:
    """What stays in the output folder until the job ends, beside the shards."""
    is_spread, is_sorted = resolved.spec.resources.tasks > 1, resolved.shuffle.reads_everything
    if not (is_spread or is_sorted):
        return 0
    schema = resolved.transforms.schema(resolved.encoder.id_type).plus(REFERENCE)
    copies_of_ids = 1 + (is_spread and resolved.packing.needs_ids)
    copies_of_table = 1 + is_spread + is_sorted  # in the blocks, in the slices, and in the sort
    return (
        tokens * schema.token_type.itemsize * copies_of_ids + documents * schema.table_type.itemsize * copies_of_table
    )
