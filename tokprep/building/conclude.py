"""Writing the manifest. It is a function of the plan and the journals, so every process writes the same."""

from collections import Counter

from tokprep import __version__
from tokprep.building.extras import write_damage_list, write_extras
from tokprep.building.identity import reads_text
from tokprep.building.reader import SKIPS
from tokprep.building.setup import Setup
from tokprep.errors import TokprepError, few
from tokprep.hashing import checksum
from tokprep.output import durable
from tokprep.output.journal import Checkpoint, Journal, Report
from tokprep.output.lock import folder_lock
from tokprep.output.manifest import MANIFEST, File, InputFile, Manifest, Shard, SourceReport, Split
from tokprep.versions import installed_version

_READ = ("records", "documents", "tokens", "text_bytes")


def conclude(setup: Setup, journals: list[Journal]) -> Manifest:
    manifest = _manifest(setup, journals)
    with folder_lock(setup.folder):
        others = write_extras(setup)
        if manifest.skipped["damaged"]:
            others.append(write_damage_list(setup.folder, journals))
        manifest.other_files = {
            str(path.relative_to(setup.folder)): File(path.stat().st_size, checksum(path)) for path in others
        }
        content = manifest.encode()
        if not durable.has_content(setup.folder / MANIFEST, content):
            durable.write(setup.folder, MANIFEST, content)
    return manifest


def _manifest(setup: Setup, journals: list[Journal]) -> Manifest:
    plan, job = setup.plan, setup.job
    ends = [
        (journal.checkpoint, journal.checkpoint.report)
        for journal in journals
        if journal.checkpoint and journal.checkpoint.report
    ]
    shards = sorted((shard for journal in journals for shard in journal.shards), key=lambda shard: shard.split)
    splits = {
        split: _split(setup, [s for s in shards if s.split == split])
        for split in dict.fromkeys(s.split for s in shards)
    }
    sources = [_source(setup, number, ends) for number in range(len(plan.sources))]
    skipped = {name: sum(source.skipped[name] for source in sources) for name in SKIPS.values()}
    lanes = [lane for checkpoint, _ in ends for lane in checkpoint.lanes.values()]
    dropped = {reason: sum(lane.dropped.get(reason, 0) for lane in lanes) for reason in ("short_row", "past_max_rows")}
    dropped["past_budget"] = sum(source.read["tokens"] for source in sources) - sum(sum(lane.taken) for lane in lanes)
    if "train" not in splits:
        raise _nothing_written(setup, sources, skipped, dropped)
    counts = Counter({"special_text": sum(tally.get("special_text", 0) for _, end in ends for tally in end.tallies)})
    for shard in shards:
        counts.update(shard.counts)
    return Manifest(
        format_version=plan.format_version,
        format=job.sink.format,
        dtype=setup.layout.dtype.name,  # type: ignore[arg-type]
        tokens=splits["train"].tokens,
        documents=splits["train"].documents,
        seq_len=job.seq_len,
        row_tokens=setup.layout.row_tokens,
        splits=splits,
        skipped=skipped,
        dropped=dropped,
        counts=dict(counts),
        stopped_by=next((report.stopped_by for _, report in ends if report.stopped_by), None),
        warnings=_warnings(setup, ends, splits),
        tokenizer=plan.tokenizer,
        engine=setup.encoder.engine_name if reads_text(job) else "none",
        versions={"tokprep": __version__, "numpy": installed_version("numpy"), **setup.encoder.resolved.facts.versions},
        sources=sources,
        config=plan.config,
        identity=plan.identity,
        shards=shards,
        other_files={},
        inputs=[InputFile(file.path, file.size) for file in plan.inputs],
    )


def _split(setup: Setup, shards: list[Shard]) -> Split:
    length, padding = sum(shard.length for shard in shards), sum(shard.padding for shard in shards)
    rows = length // setup.layout.row_tokens if setup.layout.row_tokens else None
    return Split(
        tokens=length - padding, documents=sum(shard.documents for shard in shards), padding=padding, rows=rows
    )


def _source(setup: Setup, number: int, ends: list[tuple[Checkpoint, Report]]) -> SourceReport:
    planned, tally = setup.plan.sources[number], Counter[str]()
    for _, report in ends:
        tally.update(report.tallies[number])
    tokens = sum(checkpoint.lanes["train"].taken[number] for checkpoint, _ in ends)
    total = sum(sum(checkpoint.lanes["train"].taken) for checkpoint, _ in ends)
    sizes = [report.sizes[number] for _, report in ends]
    return SourceReport(
        name=planned.name,
        commit=planned.commit,
        inputs=(planned.first, planned.stop),
        tokens=tokens,
        share=round(tokens / max(total, 1), 6),
        epochs=None if None in sizes else round(tokens / max(sum(filter(None, sizes)), 1), 4),
        read={key: tally[key] for key in _READ},
        skipped={name: tally[name] for name in SKIPS.values()},
        passed_over=planned.passed_over,
    )


def _warnings(setup: Setup, ends: list[tuple[Checkpoint, Report]], splits: dict[str, Split]) -> list[str]:
    warnings = []
    for split, key in (("train", "max_tokens"), ("val", "val_tokens")):
        if getattr(setup.job, key) is None:
            continue
        budgets = [getattr(partition, key) for partition in setup.plan.partitions]
        taken = [sum(checkpoint.lanes[split].taken) for checkpoint, _ in ends]
        short = [
            number
            for number, (_, report) in enumerate(ends)
            if taken[number] < budgets[number] and not (split == "train" and report.stopped_by == "max_rows")
        ]
        if short:
            names = (setup.plan.inputs[number].name if setup.job.per_file else f"part {number}" for number in short)
            where = f" Short of their share: {few(names)}." if len(budgets) > 1 else ""
            warnings.append(f"The source gave {sum(taken):,} tokens, short of {key}={sum(budgets):,}.{where}")
    if setup.job.val_fraction and "val" not in splits:
        warnings.append("Too little was held out for a validation shard. Raise val_fraction.")
    return warnings


def _nothing_written(
    setup: Setup, sources: list[SourceReport], skipped: dict[str, int], dropped: dict[str, int]
) -> TokprepError:
    if dropped["short_row"]:
        return TokprepError(
            f"No tokens were written: {dropped['short_row']:,} tokens fill no row of {setup.layout.row_tokens:,}. "
            "Lower seq_len, or set packer=pad."
        )
    records = sum(source.read["records"] for source in sources)
    fates = ", ".join(f"{count:,} {name}" for name, count in skipped.items() if count)
    return TokprepError(
        f"No tokens were written: {records:,} records were read{f' ({fates})' if fates else ''}. "
        "Check source.path, source.text_key, source.where and val_fraction."
    )
