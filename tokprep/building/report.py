"""What the manifest says: the totals of a finished output, what became of each source, and the warnings.

All of it follows from the plan and the journals. So every process that finishes an output writes the same manifest.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from tokprep.building.forecast import rates_at
from tokprep.chat.accounting import left_out_warning
from tokprep.errors import TokprepError, few, visible
from tokprep.inputs import LEFT_OUT, UNUSED, Note
from tokprep.jobspec.partitions import Goal, PartitionPlan
from tokprep.jobspec.resolve import ResolvedJob
from tokprep.jobspec.settings import overflow_of, reads_text
from tokprep.output.checkpoint import Checkpoint, Consumed, Counts, Report
from tokprep.output.journal import Journal
from tokprep.output.manifest import InputFile, Manifest, Scores, Shard, SourceReport, Split
from tokprep.pipeline.counts import (
    CHANGED,
    RARE_SKIPS,
    REMOVED,
    SCORE_BINS,
    SKIPS,
    counts_by_rule,
    explain_no_tokens,
    score_key,
)
from tokprep.settings import VERSION


class _End(NamedTuple):
    """How one partition has ended."""

    partition: PartitionPlan
    checkpoint: Checkpoint
    report: Report

    def taken(self, split: str) -> list[int]:
        """Return the tokens that a split has taken of each source."""
        return self.checkpoint.budgets[split].taken

    def trained(self, source: int) -> int:
        """Return the tokens that training has taken of one source."""
        return self.taken("train")[self.partition.position_of(source)]

    def counts(self, source: int) -> Counts:
        return self.report.counts[self.partition.position_of(source)]

    def consumed(self, source: int) -> Consumed:
        return self.checkpoint.consumed[self.partition.position_of(source)]


_EndsBySource = Sequence[Sequence[_End]]
"""The final states of the finished partitions, grouped by the number of each source that they cover."""


def make_manifest(job: ResolvedJob, journals: Sequence[Journal]) -> Manifest:
    """Return the manifest, still without `other_files`. Raise an error if the job has written no training tokens."""
    plan = job.plan
    ends = []
    shards = []
    for partition, journal in zip(job.partitions, journals, strict=True):
        assert journal.checkpoint and journal.checkpoint.report
        ends.append(_End(partition, journal.checkpoint, journal.checkpoint.report))
        shards += [replace(shard, source=partition.splits[shard.split].source or UNSET) for shard in journal.shards]
    shards.sort(key=lambda shard: (shard.split, shard.set_name))

    splits = {split: _total_of_split(job, shards, split) for split in dict.fromkeys(shard.split for shard in shards)}
    by_source = _by_source(ends, len(job.sources))
    all_tokens = sum(sum(end.taken("train")) for end in _training(ends))
    sources = [_source_report(job, its_ends, number, all_tokens) for number, its_ends in enumerate(by_source)]
    totals = sum((_counts_of(its_ends, number) for number, its_ends in enumerate(by_source)), Counter[str]())
    dropped = _dropped_tokens(ends, totals)
    if "train" not in splits:
        raise _nothing_written(job, totals, dropped)
    skip_reasons = dict.fromkeys(reason for source in sources for reason in source.skipped)
    return Manifest(
        format_version=plan.format_version,
        format=job.spec.sink.format,
        dtype=job.layout.dtype.name,  # type: ignore[arg-type]
        tokens=splits["train"].tokens,
        documents=splits["train"].documents,
        seq_len=job.spec.seq_len,
        row_tokens=job.layout.row_tokens,
        splits=splits,
        skipped={reason: totals[reason] for reason in skip_reasons},
        dropped=dropped,
        counts=_other_counts(ends, totals, shards),
        stopped_by=next((end.report.stopped_by for end in _training(ends) if end.report.stopped_by), None),
        warnings=list(_warnings(job, ends, by_source, shards, totals)),
        tokenizer=plan.tokenizer,
        engine=job.encoder.engine_name if reads_text(job.spec) else "none",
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


# Totals


def _by_source(ends: Sequence[_End], source_count: int) -> _EndsBySource:
    by_source: list[list[_End]] = [[] for _ in range(source_count)]
    for end in ends:
        for source in end.partition.sources:
            by_source[source].append(end)
    return by_source


def _training(ends: Sequence[_End]) -> list[_End]:
    """Leave out the partitions that make only a validation set."""
    return [end for end in ends if "train" in end.partition.splits]


def _counts_of(ends: Sequence[_End], source: int) -> Counter[str]:
    """Add up a source's counts over the partitions that cover it."""
    counts = Counter[str]()
    for end in ends:
        counts.update(end.counts(source))
    return counts


def _total_of_split(job: ResolvedJob, all_shards: Sequence[Shard], split: str) -> Split:
    shards = [shard for shard in all_shards if shard.split == split]
    length = sum(shard.length for shard in shards)
    padding = sum(shard.padding for shard in shards)
    return Split(
        tokens=length - padding,
        documents=sum(shard.documents for shard in shards),
        padding=padding,
        rows=length // job.layout.row_tokens if job.layout.row_tokens else None,
    )


def _dropped_tokens(ends: Sequence[_End], totals: Counter[str]) -> dict[str, int]:
    """Count the tokens that were read but not written, by reason."""
    dropped = Counter({"short_row": 0, "past_max_rows": 0})
    taken = 0
    for end in ends:
        for split, state in end.checkpoint.shards.items():
            dropped.update(state.dropped)
            taken += sum(end.taken(split))
    dropped["past_budget"] = totals["tokens"] - taken
    if totals["overflow"]:
        dropped["overflow"] = totals["overflow"]
    return dict(dropped)


def _other_counts(ends: Sequence[_End], totals: Counter[str], shards: Sequence[Shard]) -> dict[str, int]:
    """Return the manifest's `counts`. The rare ones are listed only if they are not 0."""
    rare = {
        "added_by_packer": sum(state.added for end in ends for state in end.checkpoint.shards.values()),
        "replaced": totals["replaced"],
        "truncated": totals["truncated"],
    }
    counts = Counter(special_text=totals["special_text"])
    counts.update({key: count for key, count in rare.items() if count})
    for shard in shards:
        counts.update(shard.counts)
    return dict(counts)


def _source_report(job: ResolvedJob, ends: Sequence[_End], number: int, all_tokens: int) -> SourceReport:
    """Report on a source, from the partitions that cover it. `all_tokens` is what training took of all sources."""
    planned = job.plan.sources[number]
    counts = _counts_of(ends, number)
    tokens = sum(end.trained(number) for end in _training(ends))
    sizes = [_epoch_size(end, number) for end in _training(ends)]
    tokens_in_an_epoch = sum(size or 0 for size in sizes)
    skip_reasons = [*SKIPS.values(), *(reason for reason in RARE_SKIPS.values() if counts[reason])]
    transforms = [link.name for link in job.transforms.of_source(number)]
    report = SourceReport(
        name=planned.name,
        commit=planned.commit,
        inputs=(planned.first, planned.stop),
        tokens=tokens,
        share=round(tokens / max(all_tokens, 1), 6),
        epochs=None if None in sizes else round(tokens / max(tokens_in_an_epoch, 1), 4),
        read={
            "records": counts["records"],
            "documents": counts["documents"],
            "tokens": counts["tokens"] + counts["overflow"],
            "text_bytes": counts["text_bytes"],
        },
        skipped={reason: counts[reason] for reason in skip_reasons},
        passed_over=planned.passed_over,
        removed={name: counts[REMOVED + name] for name in transforms},
        changed={name: counts[CHANGED + name] for name in transforms if counts[CHANGED + name]},
        rules={name: by_rule for name in transforms if (by_rule := counts_by_rule(counts, name))},
        scores={
            link.name: Scores(threshold, [counts[score_key(link.name, number)] for number in range(SCORE_BINS)])
            for link in job.transforms.of_source(number)
            if (threshold := link.transform.threshold_score) is not None
        },
    )
    if job.plan.compat.reports_inputs:
        notes = _notes(ends, number)
        report.kinds = job.kinds.report(planned.first, planned.stop, counts)
        report.fields = list(notes["field"])
        report.unused = sorted(notes[UNUSED])
        report.passed_over = [*planned.passed_over, *_with_origins(notes["passed_over"])]
        report.other_splits = [*planned.other_splits, *_with_origins(notes["other_splits"])]
    return report


def _epoch_size(end: _End, source: int) -> int | None:
    """Return the training tokens in one epoch of a partition's share of a source, or None if that is not known."""
    if source not in end.partition.read_sources:
        return 0
    size = end.report.sizes[end.partition.position_of(source)]
    if size is None and end.consumed(source).ended:
        # A shuffle has read to the end, but has not yielded all of it.
        counts = end.counts(source)
        return counts["tokens"] - counts.get("held_out_tokens", 0)
    return size


def _notes(ends: Sequence[_End], source: int) -> dict[str, dict[str, str]]:
    """Merge the notes of a source's readers. For each kind, map a note's text to the record where it was first met."""
    merged = defaultdict[str, dict[str, str]](dict)
    for end in ends:
        for kind, notes in end.consumed(source).notes.items():
            for text, origin in notes.items():
                merged[kind].setdefault(text, origin)
    return merged


def _with_origins(notes: dict[str, str]) -> list[str]:
    return [f"{origin}: {text}" for text, origin in notes.items()]


def _nothing_written(job: ResolvedJob, totals: Counter[str], dropped: dict[str, int]) -> TokprepError:
    """Return the error for a job that has written no training tokens, with the likely cause."""
    if dropped["short_row"]:
        cause = f"{dropped['short_row']:,} tokens fill no row of {job.layout.row_tokens:,}. "
        cause += "Lower seq_len, or set packer=pad."
    elif dropped.get("by_packer"):
        cause = f"the packer left out {dropped['by_packer']:,}. Check it, or set packer=concat."
    elif totals["too_long"]:
        cause = f"{totals['too_long']:,} documents are longer than a row. "
        cause += "Raise seq_len, or set packer.overflow to truncate or split."
    else:
        cause = explain_no_tokens(totals)
    return TokprepError(f"No tokens were written: {cause}")


# Warnings


def _warnings(
    job: ResolvedJob, ends: Sequence[_End], by_source: _EndsBySource, shards: Sequence[Shard], totals: Counter[str]
) -> Iterator[str]:
    if job.plan.compat.reports_inputs:
        yield from map(visible, _warnings_about_inputs(job, by_source))
    yield from _warnings_about_rules(job, by_source)
    yield from _warnings_about_goals(ends, {shard.set_name for shard in shards})
    if job.spec.val_fraction and all(shard.split == "train" for shard in shards):
        yield "Too little was held out for a validation shard. Raise val_fraction."
    if totals["too_long"] and overflow_of(job.spec) == "auto":  # Whoever has chosen overflow=drop knows of it.
        yield (
            f"{totals['too_long']:,} of {totals['too_long'] + totals['documents']:,} documents are conversations "
            "longer than a row, and were dropped. To keep them, raise seq_len, or set packer.overflow to truncate or "
            "split."
        )
    if job.plan.compat.reports_unused_sources:
        yield from _warnings_about_the_mix(job, _training(ends))


def _warnings_about_inputs(job: ResolvedJob, by_source: _EndsBySource) -> Iterator[str]:
    if reads_text(job.spec) and job.encoder.resolved.facts.warning:
        yield job.encoder.resolved.facts.warning
    yield from job.transforms.warnings
    yield from job.warnings
    for number, source in enumerate(job.plan.sources):
        yield from source.warnings
        notes = _notes(by_source[number], number)
        yield from (f"{warning}." for warning in _with_origins(notes["warning"]))
        counts = _counts_of(by_source[number], number)
        for part, origin in notes[LEFT_OUT].items():
            affected = counts[Note(LEFT_OUT, part).counted_as or ""]
            yield f"{origin}: {left_out_warning(part, f'{affected:,} of the conversations read')}"


def _warnings_about_rules(job: ResolvedJob, by_source: _EndsBySource) -> Iterator[str]:
    for number, source in enumerate(job.sources):
        counts = _counts_of(by_source[number], number)
        links = job.transforms.of_source(number)
        # Documents that are too long for a row are left out here. To count them would change the stored warnings.
        reaching = counts["documents"] + sum(counts[REMOVED + link.name] for link in links)
        for link in links:
            yield from link.warnings_about_rules(counts_by_rule(counts, link.name), reaching, source.title)
            reaching -= counts[REMOVED + link.name]


def _warnings_about_goals(ends: Sequence[_End], written_sets: set[str]) -> Iterator[str]:
    """Warn of each number of tokens that was asked for and not reached, and of each source's missing validation set."""
    working_towards = defaultdict[tuple[str, Goal], list[_End]](list)
    for split in ("train", "val"):
        for end in ends:
            split_plan = end.partition.splits.get(split)
            if split_plan and split_plan.goal:
                working_towards[split, split_plan.goal].append(end)
    for (split, goal), its_ends in working_towards.items():
        yield from _shortfall(split, goal, its_ends)
        source = its_ends[0].partition.splits[split].source  # Only a source's own validation set has one.
        if source and f"val_{source}" not in written_sets:
            yield f"Too little of {source} was held out for a validation shard. Raise val_fraction."


def _shortfall(split: str, goal: Goal, ends: Sequence[_End]) -> Iterator[str]:
    """Yield a warning if the partitions that work towards a goal have fallen short of it."""
    if goal.total is None:
        return
    missing_tokens = 0
    names = []
    for end in ends:
        missing = (end.partition.splits[split].max_tokens or 0) - sum(end.taken(split))
        has_all_rows = split == "train" and end.report.stopped_by == "max_rows"
        if missing > 0 and not has_all_rows:
            missing_tokens += missing
            names.append(end.partition.name)
    if names:
        where = f" Short of their share: {few(names)}." if len(ends) > 1 else ""
        tokens = f"{goal.total - missing_tokens:,} tokens"
        remedy = "give the job more input"
        if split == "val":
            tokens += " in the documents that val_fraction holds out"
            remedy = "raise val_fraction and add overwrite=true"
        yield (
            f"{goal.giver} gave {tokens}, short of {goal.key}={goal.total:,}.{where} "
            f"The output is usable. If you need the full amount, {remedy}."
        )


def _warnings_about_the_mix(job: ResolvedJob, ends: Sequence[_End]) -> Iterator[str]:
    """Warn if one source has ended the mix while it had no tokens at all, or while most of another was unused.

    `ends` has only the training partitions.
    """
    ended_by_a_source = [end for end in ends if end.report.stopped_by is None]
    if not job.partitioning.is_mix or not ended_by_a_source:
        return
    numbers = ended_by_a_source[0].partition.read_sources
    exhausted = [number for number in numbers if any(_has_run_out(end, number) for end in ended_by_a_source)]
    for number in exhausted:
        if not any(end.trained(number) for end in ends):
            yield (
                f"{job.sources[number].title} gave no tokens, which ended the mix at once: "
                f"{explain_no_tokens(_counts_of(ends, number))} To build without it, set its weight to 0."
            )
            return
    mostly_unused = [job.sources[number].name for number in numbers if _used_fraction(ends, number) < 0.5]
    if exhausted and mostly_unused:
        yield (
            f"The mix ended when {job.sources[exhausted[0]].title} ran out, with most of {few(mostly_unused)} unused. "
            "To use more, lower that source's weight or raise its max_epochs."
        )


def _has_run_out(end: _End, source: int) -> bool:
    """Return whether a partition has taken all that a source's `max_epochs` allow."""
    size = _epoch_size(end, source)
    return size is not None and end.trained(source) >= int(size * end.partition.sources[source].max_epochs)


def _used_fraction(ends: Sequence[_End], source: int) -> float:
    """Estimate the epochs that the mix has taken of a source, even if its end was not reached."""
    size = 0.0
    for end in ends:
        known_size = _epoch_size(end, source)
        if known_size is None:
            size += rates_at(end.partition, end.checkpoint, source).tokens * end.partition.input_bytes[source]
        else:
            size += known_size
    return sum(end.trained(source) for end in ends) / size if size else 1
