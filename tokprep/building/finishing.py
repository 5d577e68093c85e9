"""Writing the manifest. It is a function of the plan and the journals, so every process writes the same."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from importlib.metadata import version

from msgspec import UNSET
from msgspec.structs import replace

from tokprep.building.extras import write_damage_list, write_extras
from tokprep.building.removals import write_removed_list
from tokprep.errors import TokprepError, few, visible
from tokprep.hashing import checksum
from tokprep.output.checkpoint import Checkpoint, Report
from tokprep.output.journal import Journal
from tokprep.output.lock import folder_lock
from tokprep.output.manifest import MANIFEST, File, InputFile, Manifest, Shard, SourceReport, Split
from tokprep.output.plan import Partition
from tokprep.pipeline.cleaner import CHANGED, REMOVED
from tokprep.pipeline.reader import RARE_SKIPS, SKIPS
from tokprep.release import VERSION
from tokprep.spec.resolved import ResolvedJob
from tokprep.spec.spec import overflow_of, reads_text
from tokprep.storage import durable

End = tuple[Checkpoint, Report]
"""Of a partition."""

_READ = ("records", "documents", "tokens", "text_bytes")


def finish(job: ResolvedJob, journals: list[Journal]) -> Manifest:
    manifest = _manifest(job, journals)
    with folder_lock(job.folder):
        others = write_extras(job)
        for name, content in job.spec.sink.index_files(manifest).items():
            durable.write(job.folder, name, content)
            others.append(job.folder / name)
        if manifest.skipped["damaged"]:
            others.append(write_damage_list(job.folder, journals))
        if any(count for source in manifest.sources for count in source.removed.values()):
            others.append(write_removed_list(job, journals))
        manifest.other_files = {
            str(path.relative_to(job.folder)): File(path.stat().st_size, checksum(path)) for path in others
        }
        content = manifest.encode()
        if not durable.has_content(job.folder / MANIFEST, content):
            durable.write(job.folder, MANIFEST, content)
    return manifest


def _manifest(job: ResolvedJob, journals: list[Journal]) -> Manifest:
    plan, spec = job.plan, job.spec
    ends = [
        (journal.checkpoint, journal.checkpoint.report)
        for journal in journals
        if journal.checkpoint and journal.checkpoint.report
    ]
    shards = sorted(_shards(job, journals), key=lambda shard: (shard.split, shard.set_name))
    splits = {
        split: _split(job, [s for s in shards if s.split == split]) for split in dict.fromkeys(s.split for s in shards)
    }
    sources = [_source(job, number, ends) for number in range(len(plan.sources))]
    names = dict.fromkeys(name for source in sources for name in source.skipped)
    skipped = {name: sum(source.skipped.get(name, 0) for source in sources) for name in names}
    totals = sum((Counter(one) for _, end in ends for one in end.counts), Counter[str]())
    dropped, added = _dropped([checkpoint for checkpoint, _ in ends], totals["tokens"])
    dropped |= +Counter(overflow=totals["overflow"])
    if "train" not in splits:
        raise _nothing_written(job, sources, skipped, dropped)
    counts = Counter(special_text=totals["special_text"])
    counts.update(+Counter(added_by_packer=added, replaced=totals["replaced"], truncated=totals["truncated"]))
    for shard in shards:
        counts.update(shard.counts)
    return Manifest(
        format_version=plan.format_version,
        format=spec.sink.format,
        dtype=job.layout.dtype.name,  # type: ignore[arg-type]
        tokens=splits["train"].tokens,
        documents=splits["train"].documents,
        seq_len=spec.seq_len,
        row_tokens=job.layout.row_tokens,
        splits=splits,
        skipped=skipped,
        dropped=dropped,
        counts=dict(counts),
        stopped_by=next((report.stopped_by for _, report in _training(ends) if report.stopped_by), None),
        warnings=_warnings(job, ends, {shard.set_name for shard in shards}) + _too_long(job, totals),
        tokenizer=plan.tokenizer,
        engine=job.encoder.engine_name if reads_text(spec) else "none",
        versions={"tokprep": VERSION, "numpy": version("numpy"), **job.encoder.resolved.facts.versions},
        sources=sources,
        config=plan.config,
        identity=plan.identity,
        shards=shards,
        other_files={},
        inputs=[InputFile(file.path, file.size, file.copy_of) for file in plan.inputs],
        after=plan.after or UNSET,
        generations=plan.generations or UNSET,
    )


def _shards(job: ResolvedJob, journals: list[Journal]) -> Iterator[Shard]:
    for partition, journal in zip(job.plan.partitions, journals, strict=True):
        source = job.partitioning.source_of(job.plan, partition) or UNSET
        yield from (replace(shard, source=source) for shard in journal.shards)


def _training(ends: list[End]) -> list[End]:
    return [end for end in ends if "train" in end[0].budgets]


def _dropped(ends: list[Checkpoint], tokens_read: int) -> tuple[dict[str, int], int]:
    """Tokens by reason, and those that a user's packer added."""
    dropped = Counter({"short_row": 0, "past_max_rows": 0})
    for state in (state for end in ends for state in end.shards.values()):
        dropped.update(state.dropped)
    dropped["past_budget"] = tokens_read - sum(sum(budget.taken) for end in ends for budget in end.budgets.values())
    return dict(dropped), sum(state.added for end in ends for state in end.shards.values())


def _split(job: ResolvedJob, shards: list[Shard]) -> Split:
    length, padding = sum(shard.length for shard in shards), sum(shard.padding for shard in shards)
    rows = length // job.layout.row_tokens if job.layout.row_tokens else None
    return Split(
        tokens=length - padding, documents=sum(shard.documents for shard in shards), padding=padding, rows=rows
    )


def _source(job: ResolvedJob, number: int, ends: list[End]) -> SourceReport:
    planned, counts = job.plan.sources[number], Counter[str]()
    for _, report in ends:
        counts.update(report.counts[number])
    tokens = sum(checkpoint.budgets["train"].taken[number] for checkpoint, _ in _training(ends))
    total = sum(sum(checkpoint.budgets["train"].taken) for checkpoint, _ in _training(ends))
    sizes = [_size(job, number, *end) for end in _training(ends)]
    source = SourceReport(
        name=planned.name,
        commit=planned.commit,
        inputs=(planned.first, planned.stop),
        tokens=tokens,
        share=round(tokens / max(total, 1), 6),
        epochs=None if None in sizes else round(tokens / max(sum(filter(None, sizes)), 1), 4),
        read={key: counts[key] for key in _READ} | {"tokens": counts["tokens"] + counts["overflow"]},
        skipped={name: counts[name] for name in [*SKIPS.values(), *filter(counts.get, RARE_SKIPS.values())]},
        passed_over=planned.passed_over,
    )
    names = [link.name for link in job.transforms.of_source(number)]
    source.removed = {name: counts[REMOVED + name] for name in names}
    source.changed = {name: count for name in names if (count := counts[CHANGED + name])}
    if job.plan.format_version > 1:
        notes = _notes(ends, number)
        source.kinds, source.fields = job.kinds.report(*source.inputs, counts), list(notes["field"])
        source.passed_over = [*planned.passed_over, *(f"{at}: {names}" for names, at in notes["passed_over"].items())]
        source.other_splits = [
            *planned.other_splits,
            *(f"{at}: {names}" for names, at in notes["other_splits"].items()),
        ]
    return source


def _size(job: ResolvedJob, source: int, checkpoint: Checkpoint, report: Report) -> int | None:
    """The training tokens of one epoch. A shuffle may have read to the end, and not have handed all of it on."""
    if not job.sources[source].weight:
        return 0
    if report.sizes[source] is None and checkpoint.consumed[source].ended:
        return report.counts[source]["tokens"] - report.counts[source].get("held_out_tokens", 0)
    return report.sizes[source]


def _notes(ends: list[End], source: int) -> dict[str, dict[str, str]]:
    """What a source's readers have told, by kind, and where each was first met."""
    merged = defaultdict[str, dict[str, str]](dict)
    for checkpoint, _ in ends:
        for kind, notes in checkpoint.consumed[source].notes.items():
            merged[kind] |= {text: place for text, place in notes.items() if text not in merged[kind]}
    return merged


def _doubts(job: ResolvedJob, ends: list[End]) -> Iterator[str]:
    if reads_text(job.spec) and (warning := job.encoder.resolved.facts.warning):
        yield warning
    yield from job.transforms.warnings
    yield from job.warnings
    for number, source in enumerate(job.plan.sources):
        yield from source.warnings
        yield from (f"{place}: {text}." for text, place in _notes(ends, number)["warning"].items())


def _warnings(job: ResolvedJob, ends: list[End], sets: set[str]) -> list[str]:
    warnings = list(map(visible, _doubts(job, ends))) if job.plan.format_version > 1 else []
    last = [
        pair for pair in zip(job.plan.partitions, ends, strict=True) if pair[0].generation == len(job.plan.generations)
    ]
    shared = [pair for pair in last if pair[0].validates is None]
    warnings += _short_of(job, "max_tokens", "train", shared, "The source")
    if not job.spec.val_per_source:
        warnings += _short_of(job, "val_tokens", "val", shared, "The source")
    for pair in (pair for pair in last if pair[0].validates is not None):
        name = job.partitioning.source_of(job.plan, pair[0])
        warnings += _short_of(job, "val_tokens", "val", [pair], f"source.sources.{name}" if name else "The source")
        if name and f"val_{name}" not in sets:
            warnings.append(f"Too little of {name} was held out for a validation shard. Raise val_fraction.")
    if job.spec.val_fraction and sets == {"train"}:
        warnings.append("Too little was held out for a validation shard. Raise val_fraction.")
    return warnings


def _short_of(job: ResolvedJob, key: str, split: str, ends: list[tuple[Partition, End]], giver: str) -> list[str]:
    if (limit := getattr(job.spec, key)) is None:
        return []
    lacking = {
        partition.number: tokens
        for partition, (checkpoint, report) in ends
        if (tokens := getattr(partition, key) - sum(checkpoint.budgets[split].taken)) > 0
        and not (split == "train" and report.stopped_by == "max_rows")
    }
    names = (job.partitioning.name(job.plan, job.plan.partitions[number]) for number in lacking)
    where = f" Short of their share: {few(names)}." if len(ends) > 1 else ""
    total = limit * len(ends) if job.partitioning.keeps_files_apart else limit
    return [f"{giver} gave {total - sum(lacking.values()):,} tokens, short of {key}={total:,}.{where}"] * bool(lacking)


def _too_long(job: ResolvedJob, totals: Counter[str]) -> list[str]:
    """Whoever has chosen `packer.overflow=drop` knows of it."""
    if not (count := totals["too_long"]) or overflow_of(job.spec) != "auto":
        return []
    return [
        f"{count:,} of {count + totals['documents']:,} documents are conversations longer than a row, and were "
        "dropped. To keep them, raise seq_len, or set packer.overflow to truncate or split."
    ]


def _nothing_written(
    job: ResolvedJob, sources: list[SourceReport], skipped: dict[str, int], dropped: dict[str, int]
) -> TokprepError:
    if dropped["short_row"]:
        return TokprepError(
            f"No tokens were written: {dropped['short_row']:,} tokens fill no row of {job.layout.row_tokens:,}. "
            "Lower seq_len, or set packer=pad."
        )
    if lost := dropped.get("by_packer"):
        return TokprepError(f"No tokens were written: the packer left out {lost:,}. Check it, or set packer=concat.")
    if count := skipped.get("too_long"):
        return TokprepError(
            f"No tokens were written: {count:,} documents are longer than a row. "
            "Raise seq_len, or set packer.overflow to truncate or split."
        )
    records = sum(source.read["records"] for source in sources)
    removed = sum((Counter(source.removed) for source in sources), Counter[str]())
    counts = skipped | {REMOVED + name: count for name, count in removed.items()}
    fates = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    return TokprepError(
        f"No tokens were written: {records:,} records were read{f' ({fates})' if fates else ''}. "
        f"Check {'the transforms, ' * bool(removed)}source.path, source.text_key, source.where and val_fraction."
    )
