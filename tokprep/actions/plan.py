"""`action=plan` estimates what a build would make, from a sample of each source. It writes no output."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from tokprep.building.after import write_keys
from tokprep.building.forecast import Forecast
from tokprep.building.planning import plan_job
from tokprep.building.sampling import Measurement, Sampler
from tokprep.building.scale import scale_warnings
from tokprep.building.tuning import Effect
from tokprep.chat.accounting import left_out_warning
from tokprep.chat.showing import Stretch
from tokprep.errors import TokprepError
from tokprep.inputs import LEFT_OUT, UNUSED
from tokprep.jobspec.resolve import ResolvedJob
from tokprep.jobspec.settings import Spec, reads_text
from tokprep.jobspec.sources import grouped
from tokprep.output.manifest import MANIFEST, Kind
from tokprep.output.sidecars import SEGMENTS, Per
from tokprep.pipeline.counts import REMOVED
from tokprep.pipeline.workers.block_layout import REFERENCE
from tokprep.storage.local_store import LocalStore
from tokprep.storage.store import PLAN, OutputStore


class SourceEstimate(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What a sample has shown of one source. A figure is None where the sample cannot tell it."""

    name: str
    files: int
    kinds: dict[str, Kind]
    passed_over: list[str]  # Files that were found, but are not data.
    other_splits: list[str]
    field: str | None  # The fields that hold the text.
    unused: list[str] = []  # The fields of conversations, and the keys of their messages, that are not used.
    warnings: list[str]
    share: float  # Of the mix.
    max_epochs: float
    totals: dict[str, float] | None  # The sample's tokens, documents and so on, scaled to all that would be read.
    left: float  # The fraction of it that no output in `after` has.
    tokens: int | None  # That one epoch has for training.
    removed: dict[str, float | None]  # The fraction of the documents that each transform removes.
    effects: list[Effect]  # Each transform's rules, examples and scores.
    too_long: float | None  # The fraction of the documents that do not fit in a row.
    example: str  # The start of a document that is kept. It is empty if the sample has none.
    stretches: list[Stretch] | None  # The example's trained and untrained parts, if it is a conversation.
    damage: str | None  # The first damaged record.
    needed: int | None = None  # The tokens that the job needs of it.
    met: bool | None = None  # Whether it has that many.


class Estimate(msgspec.Struct, kw_only=True):
    """What `Job.plan` returns. A figure is None if the sample cannot tell it.

    Attributes:
        folder: The output that the job would write.
        folder_state: "new", "unfinished" or "finished".
        files: The number of input files.
        input_bytes: Their total size.
        engine: The engine that would tokenize. `engine_reason` says why it was chosen.
        warning: A warning about the tokenizer, if there is one.
        tokens: The tokens in the training split.
        trained: The fraction of those tokens that the loss mask trains on, if there is a mask.
        shards: The number of shards.
        disk_bytes: The size of the finished output.
        peak_disk_bytes: The most disk space in use during the job, including temporary files.
        seconds: The time to build, without downloads and start-up.
        budget_met: Whether the sources have enough text for `max_tokens`.
        sources: What the sample has shown of each source, such as its files, an example and the removed fractions.
    """

    folder: str
    folder_state: str
    files: int
    input_bytes: int
    tokenizer: str
    engine: str
    engine_reason: str
    warning: str | None
    max_tokens: int | None
    workers: int
    tokens: int | None = None
    trained: float | None = None
    bytes_per_token: float | None = None
    shards: int | None = None
    disk_bytes: int | None = None
    peak_disk_bytes: int | None = None
    seconds: float | None = None
    budget_met: bool | None = None
    sources: list[SourceEstimate]


def plan(spec: Spec, output: OutputStore) -> Estimate:
    """Estimate what a job would write to `output`."""
    with tempfile.TemporaryDirectory(prefix="tokprep-") as folder:  # It takes the keys of `after`.
        job = plan_job(spec, LocalStore(Path(folder), spec.resources.sizes))
        write_keys(job)
        with Sampler(job) as sampler:
            measurements = [sampler.measure(number) for number in range(len(job.sources))]
    rates = {number: measurement.rates(spec.val_fraction) for number, measurement in enumerate(measurements)}
    forecasts = [Forecast(partition, rates) for partition in job.partitions]
    sources = [_source_estimate(job, forecasts, number, measurement) for number, measurement in enumerate(measurements)]
    sources[0].warnings += scale_warnings(job, rates)

    if reads_text(spec):
        engine = job.encoder.engine_name
        engine_reason = job.encoder.why_slow or "its shape is a known one, and the probes match"
    else:
        engine = "none"
        engine_reason = "the source is tokens already"
    estimate = Estimate(
        folder=str(output),
        folder_state=_state_of(output),
        files=len(job.plan.inputs),
        input_bytes=sum(file.size for file in job.plan.inputs),
        tokenizer=job.plan.tokenizer.name,
        engine=engine,
        engine_reason=engine_reason,
        warning=job.encoder.resolved.facts.warning if reads_text(spec) else None,
        max_tokens=spec.max_tokens,
        workers=_total_workers(spec),
        sources=sources,
    )
    if all(source.totals and source.totals["tokens"] for source in sources if source.share):
        _add_totals(estimate, job, forecasts)
    return estimate


def rule_heading(rule: dict[str, Any]) -> str:
    """Say how many of a source's documents a `RuleEffect` removes.

    >>> rule_heading({"rule": "min_words", "removed": 0.25})
    'Removes 25.0% by min_words'
    """
    share = f"{rule['removed']:.1%}" if rule["removed"] >= 0.001 else "under 0.1%"
    return f"Removes {share} by {rule['rule']}" if rule["rule"] else f"Removes {share}"


def _state_of(output: OutputStore) -> str:
    if output.size(MANIFEST):
        return "finished"
    return "unfinished" if output.size(PLAN) else "new"


def _total_workers(spec: Spec) -> int:
    resources = spec.resources
    cpus_of_a_task = getattr(resources, "cpus", None) if resources.workers == "auto" else None
    return (cpus_of_a_task or resources.worker_count) * max(spec.parts, resources.tasks)


def _source_estimate(
    job: ResolvedJob, forecasts: Sequence[Forecast], number: int, measurement: Measurement
) -> SourceEstimate:
    if measurement.example is None:
        no_documents = "The sample holds no documents. Check source.text_key and source.where"
        raise TokprepError(f"{measurement.damage or no_documents}.")
    planned = job.plan.sources[number]
    source = job.sources[number]
    inputs = job.plan.inputs[source.first : source.stop]

    def notes(kind: str) -> list[str]:
        return [f"{path}: {note.text}" for note, path in measurement.notes.items() if note.kind == kind]

    warnings = [*planned.warnings, *(f"{note}." for note in notes("warning"))]
    left_out = sorted(note.text for note in measurement.notes if note.kind == LEFT_OUT)
    warnings += [left_out_warning(part, "some conversations") for part in left_out]
    warnings += [warning for link in job.transforms.of_source(number) for warning in link.transform.warnings]
    for link, effect in zip(job.transforms.of_source(number), measurement.effects, strict=False):
        removed_by_rule = {rule.rule: rule.removed for rule in effect.rules}
        warnings += link.warnings_about_rules(removed_by_rule, effect.reached, source.title)
    if number == 0:
        warnings += job.warnings
    kinds = {}
    for kind, indexes in grouped(inputs).items():
        kind_bytes = sum(inputs[index].size for index in indexes)
        kinds[kind] = Kind(len(indexes), round(measurement.documents_per_byte.get(kind, 0) * kind_bytes))

    totals = None
    if measurement.per_byte:
        readers = (forecast for forecast in _training(forecasts) if number in forecast.partition.read_sources)
        all_bytes = sum(file.size for file in inputs)
        size = min(sum(forecast.epoch_bytes(number) for forecast in readers), all_bytes) or all_bytes
        totals = {key: rate * size for key, rate in measurement.per_byte.items()}

    def fraction_of_documents(key: str) -> float | None:
        return round(totals[key] / totals["read"], 6) if totals and totals["read"] else None

    training_fraction = max(measurement.fraction_left - job.spec.val_fraction, 0)
    return SourceEstimate(
        name=planned.name,
        files=len(inputs),
        kinds=kinds,
        passed_over=[*planned.passed_over, *notes("passed_over")],
        other_splits=[*planned.other_splits, *notes("other_splits")],
        field=", ".join(sorted(note.text for note in measurement.notes if note.kind == "field")) or None,
        unused=sorted(note.text for note in measurement.notes if note.kind == UNUSED),
        warnings=warnings,
        share=source.fraction,
        max_epochs=source.max_epochs,
        totals=totals,
        left=round(measurement.fraction_left, 4),
        tokens=round(totals["tokens"] * training_fraction) if totals else None,
        removed={  # A sample has too few pairs of documents to tell how many duplicates there are.
            link.name: None if link.finds_duplicates else fraction_of_documents(REMOVED + link.name)
            for link in job.transforms.of_source(number)
        },
        effects=measurement.effects,
        too_long=fraction_of_documents("too_long"),
        example=measurement.example,
        stretches=measurement.conversation.stretches if measurement.conversation else None,
        damage=measurement.damage,
    )


def _training(forecasts: Sequence[Forecast]) -> list[Forecast]:
    return [forecast for forecast in forecasts if "train" in forecast.partition.splits]


def _add_totals(estimate: Estimate, job: ResolvedJob, forecasts: Sequence[Forecast]) -> None:
    """Fill in the figures for the whole output, as the sum of what each partition is forecast to read and write."""
    mixed = [source for source in estimate.sources if source.share]

    def per_token(key: str) -> float:
        return sum(source.share * source.totals[key] / source.totals["tokens"] for source in mixed if source.totals)

    layout = job.layout
    ids_per_token = per_token("ids")
    training_tokens = 0.0
    all_tokens = 0.0
    tokens_encoded = 0.0
    estimate.shards = 0
    for forecast in forecasts:
        partition = forecast.partition
        written = forecast.tokens_written(tokens_per_row=(layout.row_tokens or 1) / ids_per_token)
        training_tokens += written.get("train", 0)
        all_tokens += sum(written.values())
        tokens_encoded += sum(map(forecast.tokens_read, partition.read_sources)) * partition.encoded_fraction
        for split, tokens in written.items():
            has_one_shard = partition.splits[split].first_number is None or not layout.shard_tokens
            ids = round(tokens * ids_per_token)
            estimate.shards += min(ids, 1) if has_one_shard else math.ceil(ids / (layout.shard_tokens or 1))

    goal = _training(forecasts)[-1].partition.splits["train"].goal
    wanted_tokens = goal.total if goal else None
    for source in mixed:
        source.needed = round((wanted_tokens or training_tokens) * source.share)
        source.met = source.needed < (source.tokens or 0) * source.max_epochs + 1

    id_bytes = job.spec.sink.bytes_per_id(layout, job.plan.tokenizer.size, per_token("text_bytes"))
    id_bytes += sum(sidecar.dtype.itemsize for sidecar in job.sidecars if sidecar.per is Per.TOKEN)
    index_bytes = per_token("documents") * SEGMENTS.dtype.itemsize + per_token("kept_bytes")
    disk_bytes = all_tokens * (ids_per_token * id_bytes + index_bytes)
    estimate.tokens = round(training_tokens)
    estimate.trained = round(per_token("trained"), 4) if job.has_mask else None
    estimate.bytes_per_token = round(per_token("text_bytes"), 2) or None
    estimate.disk_bytes = round(disk_bytes)
    estimate.peak_disk_bytes = round(disk_bytes + tokens_encoded * _work_bytes_per_token(job, per_token("documents")))
    estimate.seconds = round(tokens_encoded * per_token("seconds") / estimate.workers, 1)
    if wanted_tokens:
        estimate.budget_met = all(map(_meets_its_limit, _training(forecasts)))


def _meets_its_limit(forecast: Forecast) -> bool:
    available = forecast.tokens_written(tokens_per_row=math.inf)["train"]
    return available >= (forecast.partition.stored.max_tokens or 0)


def _work_bytes_per_token(job: ResolvedJob, documents_per_token: float) -> float:
    """Return the size of the work files that stay in the output folder until the job ends, for each encoded token."""
    has_tasks = job.spec.resources.tasks > 1
    sorts = job.shuffle.reads_everything
    if not (has_tasks or sorts):
        return 0
    schema = job.transforms.schema(job.encoder.id_type).plus(REFERENCE)
    copies_of_ids = 2 if has_tasks and job.packing.needs_ids else 1
    copies_of_table = 1 + has_tasks + sorts  # In the blocks, in the saved slices, and in the sort.
    return (
        schema.token_type.itemsize * copies_of_ids + documents_per_token * schema.table_type.itemsize * copies_of_table
    )
