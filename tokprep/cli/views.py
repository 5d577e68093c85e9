"""Turn the results of plan, inspect, verify and search into text for a terminal.

File names, kept fields and decoded text may hold characters that a terminal would obey. All text therefore leaves this
module through `aligned` or `_safe_text`, which escape those.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import groupby
from typing import Any

from tokprep.actions.inspect import field_lines, removed_heading, segment_heading
from tokprep.actions.plan import rule_heading
from tokprep.building.task_status import PhaseCounts
from tokprep.chat.showing import Stretch, bracketed
from tokprep.cli.summary import Line, aligned, contents, left_out, plural, shown, what_is_read
from tokprep.errors import duration, few, short, visible
from tokprep.output.manifest import Kind
from tokprep.reading.output import Output

Findings = dict[str, Any]
"""An action's result, or a part of it, in the form that `json=true` prints."""

_BAR_WIDTH = 40
_SETTINGS_WIDTH = 110
_PREVIEW_SEGMENTS = 4
_PREVIEW_SPANS = 5
_PREVIEW_EXAMPLES = 2
_PREVIEW_CHARACTERS = 160


def _safe_text(lines: Iterable[str]) -> str:
    return "\n".join(map(visible, lines))


def _preview(text: str) -> str:
    return text if len(text) <= _PREVIEW_CHARACTERS else text[:_PREVIEW_CHARACTERS] + "…"


def _masked_preview(spans: list[Stretch]) -> str:
    """Show the start of a conversation, with what is trained in brackets."""
    text = bracketed(spans[:_PREVIEW_SPANS], _PREVIEW_CHARACTERS)
    return text if len(spans) <= _PREVIEW_SPANS else text + "…"


# action=plan


def _size(count: float) -> str:
    """Format a number of bytes. `short` writes a billion as B, where bytes take G."""
    return short(count).replace("B", "G") + "B"


def _column(key: str, show: Callable[[Any], str]) -> Callable[[Findings], str]:
    """Make a column for one of a plan's figures, which is None if the sample cannot tell it."""
    return lambda plan: "unknown" if plan[key] is None else show(plan[key])


def _budget(plan: Findings) -> str:
    if not plan["max_tokens"]:
        return "none"
    if plan["tokens"] is None:
        return "unknown"
    return f"{short(plan['max_tokens'])}: {'can be met' if plan['budget_met'] else 'cannot be met'}"


PLAN_COLUMNS: dict[str, Callable[[Findings], str]] = {
    "files": _column("files", "{:,}".format),
    "input": _column("input_bytes", _size),
    "engine": _column("engine", str),
    "bytes/token": _column("bytes_per_token", "{:.2f}".format),
    "tokens": _column("tokens", short),
    "shards": _column("shards", "{:,}".format),
    "disk": _column("disk_bytes", _size),
    "time": _column("seconds", duration),
    "budget": _budget,
}
"""The columns of the table that a sweep of plans prints, each with the function that fills its cell."""


def plan_text(plan: Findings) -> str:
    """Show a plan's figures, and then what each transform would do."""
    details: list[str] = []
    for source in plan["sources"]:
        for effect in source["effects"]:
            details += _effect_lines(effect, f" in {source['name']}" if len(plan["sources"]) > 1 else "")
    return "\n".join(filter(None, [aligned(plan_lines(plan)), _safe_text(details)]))


def _effect_lines(effect: Findings, in_source: str) -> Iterator[str]:
    """Show a transform's scores, each rule's share with some documents that it removes, and some changes."""
    if not (effect["rules"] or effect["changes"] or effect["scores"]):
        return
    yield ""
    yield f"{effect['transform']}{in_source}, which {effect['reached']:.1%} of the documents reach"
    if scores := effect["scores"]:
        yield f"  To keep the best of those, by the scores of {plural(scores['documents'], 'document')}:"
        for share, score in scores["to_keep"].items():
            yield f"  {share:>5}  transform.{effect['transform']}.min_score={score}"
    for rule in effect["rules"]:
        yield f"  {rule_heading(rule)}"
        for example in rule["examples"][:_PREVIEW_EXAMPLES]:
            yield f"    {'; '.join([example['reason'], *map(_preview, field_lines(example['kept']))])}"
            yield f"      {_preview(example['text'])}"
    if effect["changes"]:
        yield f"  Changes {effect['changed']:.1%}"
    for change in effect["changes"][:_PREVIEW_EXAMPLES]:
        yield f"    before  {_preview(change['before'])}"
        yield f"    after   {_preview(change['after'])}"


def plan_lines(plan: Findings) -> list[Line]:
    """Describe one plan: what it would read, what it would make, what becomes of each source, and an example."""
    sources = plan["sources"]
    is_mix = len(sources) > 1
    lines = [("input", f"{plural(plan['files'], 'file')}, {_size(plan['input_bytes'])}")]
    for source in sources:
        if source["kinds"]:
            lines.append((f"to read for {source['name']}" if is_mix else "to read", _kinds(source)))
    lines.append(("text field", ", ".join(dict.fromkeys(source["field"] or "none" for source in sources))))
    lines += _estimate_lines(plan)
    for source in sources:
        lines += _source_lines(source, is_mix=is_mix)
    conversations = [source["stretches"] for source in sources if source["stretches"]]
    if conversations:
        lines += [("⟦trained⟧", _masked_preview(spans)) for spans in conversations]
    else:
        examples = [source["example"] for source in sources]
        lines.append(("example", next(filter(None, examples), "none, as no document of the sample is kept")))
    lines.append(("output", f"{shown(plan['folder'])} ({plan['folder_state']})"))
    return lines


def _kinds(source: Findings) -> str:
    kinds = {name: Kind(**kind) for name, kind in source["kinds"].items()}
    return what_is_read(kinds, (), lambda documents: f"about {short(documents)}")


def _estimate_lines(plan: Findings) -> list[Line]:
    cells = {name: show(plan) for name, show in PLAN_COLUMNS.items()}
    tokenizer = plan["tokenizer"]
    if plan["bytes_per_token"]:
        tokenizer += f", {cells['bytes/token']} bytes per token"
    lines = [("tokenizer", tokenizer), ("engine", f"{plan['engine']}: {plan['engine_reason']}")]
    if plan["tokens"] is None:
        return [*lines, ("tokens", f"unknown, as {_why_unknown(plan['sources'])}"), ("budget", cells["budget"])]

    tokens = f"about {cells['tokens']}"
    first_source, *other_sources = plan["sources"]
    if plan["budget_met"] and not other_sources and first_source["tokens"] > plan["tokens"]:
        tokens = f"{cells['tokens']} of about {short(first_source['tokens'])}"
    if plan["trained"]:
        tokens += f", {plan['trained']:.0%} of them trained"
    disk = f"about {cells['disk']} in {plural(plan['shards'], 'shard')}"
    if plan["peak_disk_bytes"] != plan["disk_bytes"]:
        disk += f", and {_size(plan['peak_disk_bytes'])} at the peak"
    return [
        *lines,
        ("tokens", tokens),
        ("disk", disk),
        ("time", f"about {cells['time']} on {plural(plan['workers'], 'worker')}, not counting downloads"),
        ("budget", cells["budget"]),
    ]


def _why_unknown(sources: list[Findings]) -> str:
    """Say why a plan has no estimate of the output's size."""
    mixed = [source for source in sources if source["share"]]
    source = next(source for source in mixed if not (source["totals"] and source["totals"]["tokens"]))
    sample = f"the sample of {source['name']}" if len(sources) > 1 else "the sample"
    if source["totals"]:
        return f"no document of {sample} is kept"
    return f"it is not known how much of the input {sample} covers"


def _source_lines(source: Findings, *, is_mix: bool) -> list[Line]:
    """Say how much of a source is left to read, whether that is enough, and what of it would not be used."""

    def label(words: str, preposition: str) -> str:
        return f"{words} {preposition} {source['name']}" if is_mix else words

    lines = []
    if source["left"] < 1:
        left = f"{source['left']:.0%}"
        if source["tokens"] is not None:
            left += f", about {short(source['tokens'])} tokens"
        lines.append((label("left", "of"), left))
    if is_mix and "met" in source:
        need = f"needs {short(source['needed'])} of about {short(source['tokens'])} tokens"
        outcome = "can be met" if source["met"] else f"cannot be met with max_epochs={source['max_epochs']}"
        lines.append((f"from {source['name']}", f"{source['share']:.0%} {need}: {outcome}"))
    if source["removed"]:
        shares = [_share_removed(transform, share) for transform, share in source["removed"].items()]
        lines.append((label("to remove", "from"), "; ".join(shares)))
    if source["too_long"]:
        lines.append((label("too long", "in"), f"about {source['too_long']:.1%} of the documents"))
    lines += left_out(source["passed_over"], source["other_splits"], source.get("unused", []))
    if source["damage"]:
        lines.append(("damage", source["damage"]))
    return lines


def _share_removed(transform: str, share: float | None) -> str:
    if share is None:
        return f"{transform}: unknown, and not in the estimates"
    return f"{transform}: about {share:.1%}"


# action=inspect


def inspect_text(report: Findings, *, whole_rows: bool) -> str:
    """Show an output's totals, histogram, rows and removed documents. Rows are shortened, unless `whole_rows`."""
    sections = [aligned(inspect_lines(report))]
    if report["finished"]:
        if report["histogram"]:
            sections += ["\nDocuments by length in tokens", _histogram(report["histogram"])]
        details = []
        if "trained" in report["counts"]:
            details += ["", "What is in ⟦brackets⟧ is trained."]
        for row in report["rows"]:
            details += ["", *_row_lines(row, report["row_noun"], whole=whole_rows)]
        details += _removed_lines(report["removed"])
        if details:
            sections.append(_safe_text(details))
    return "\n".join(sections)


def inspect_lines(report: Findings) -> list[Line]:
    """Return an output's totals, which both the terminal and the HTML page show as a table."""
    if not report["finished"]:
        return _progress_lines(report)
    manifest = Output.open(report["folder"]).manifest
    shares = []
    if report["split"] != "train":  # For training, `contents` takes the sources' shares from the manifest.
        total = max(sum(report["tokens_by_source"].values()), 1)
        for name, tokens in report["tokens_by_source"].items():
            shares.append((f"{report['split']} from {name}", f"{tokens:,} tokens, {tokens / total:.1%}"))
    return contents(manifest, shares) + [("warning", warning) for warning in manifest.warnings]


def _progress_lines(report: Findings) -> list[Line]:
    shards = plural(report["shards"], "finished shard")
    advice = "it is being built" if report["running"] else "run the build command to continue"
    lines = [
        ("unfinished", f"about {report['fraction']:.0%} done; {advice}"),
        ("so far", f"{report['tokens']:,} tokens of {report['documents']:,} documents in {shards}"),
        ("skipped", f"{report['damaged']:,} damaged"),
    ]
    if report["parts"] > 1:
        lines.append(("missing parts", few(report["missing_parts"], 20)))
    if tasks := report["tasks"]:
        lines.append(("tasks", f"{tasks['phase']}, {PhaseCounts(**tasks)}"))
    if report["slurm_jobs"]:
        lines.append(("to cancel them", f"scancel {' '.join(report['slurm_jobs'])}"))
    return lines


def _histogram(bins: list[Findings]) -> str:
    most = max(length_bin["documents"] for length_bin in bins)
    rows = []
    for length_bin in bins:
        bar = "#" * round(_BAR_WIDTH * length_bin["documents"] / most)
        rows.append((f"up to {length_bin['to']:,}", f"{length_bin['documents']:,}", bar))
    return aligned(rows)


def _row_lines(row: Findings, noun: str, *, whole: bool) -> Iterator[str]:
    show = str if whole else _preview
    show_masked = bracketed if whole else _masked_preview
    segments = row["segments"] if whole else row["segments"][:_PREVIEW_SEGMENTS]

    yield f"{noun.capitalize()} {row['row']:,}, in {row['file']}"
    for segment in segments:
        yield f"  {segment_heading(segment)}"
        for field in field_lines(segment["kept"]):
            yield f"    · {show(field)}"
        if segment.get("stretches"):
            yield f"    {show_masked(segment['stretches'])}"
        elif segment["text"] is not None:
            yield f"    {show(segment['text'])}"
    if hidden := len(row["segments"]) - len(segments):
        yield f"  and {hidden} more; row={row['row']} shows all"
    if row.get("text") is not None:
        yield f"    {show(row['text'])}"


def _removed_lines(examples: list[Findings]) -> Iterator[str]:
    for transform, group in groupby(examples, lambda example: example["transform"]):
        yield ""
        yield f"Removed by {transform}"
        for example in group:
            yield f"  {removed_heading(example)}"
            for field in field_lines(example["kept"]):
                yield f"    · {_preview(field)}"
            if example["text"]:
                yield f"    {_preview(example['text'])}"


def overview_text(overview: Findings) -> str:
    """Show a table of a folder's outputs. Under each are its values of the settings that differ."""
    outputs = overview["outputs"]
    header, *rows = aligned([("output", "state", "date", "tokens", "size"), *map(_overview_cells, outputs)]).split("\n")
    lines = [f"{plural(len(outputs), 'output')} in {shown(overview['folder'])}", header]
    for row, output in zip(rows, outputs, strict=True):
        details = _setting_lines(output["settings"])
        if output["problem"]:
            details.append(output["problem"])
        lines += [row, *(f"      {detail}" for detail in details)]
    if len(outputs) > 1 and not any(output["settings"] or output["problem"] for output in outputs):
        lines.append("They have the same settings.")
    return _safe_text(lines)


def _overview_cells(output: Findings) -> list[str]:
    date, tokens, size = output["date"], output["tokens"], output["size"]
    return [
        output["name"],
        output["state"],
        f"{datetime.fromisoformat(date).astimezone():%Y-%m-%d %H:%M}" if date else "",
        "" if tokens is None else f"{tokens:,}",
        "" if size is None else _size(size),
    ]


def _setting_lines(settings: Findings) -> list[str]:
    """Write the settings that are not null as KEY=VALUE, with as many to a line as fit."""
    lines: list[str] = []
    for key, value in settings.items():
        if value is None:
            continue
        setting = f"{key}={_setting_value(value)}"
        if lines and len(lines[-1]) + len(setting) < _SETTINGS_WIDTH:
            lines[-1] += f" {setting}"
        else:
            lines.append(setting)
    return lines


def _setting_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_setting_value, value))}]"
    if isinstance(value, str):
        value = shown(value)  # It may be a path.
    is_one_word = isinstance(value, str) and value.split() == [value]
    return value if is_one_word else json.dumps(value, ensure_ascii=False)


# action=search and action=verify


def search_text(result: Findings) -> str:
    """Show the number of hits, and each of the first ones in its context."""
    lines = [f"{plural(result['count'], 'hit')} in {shown(result['folder'])}"]
    for hit in result["hits"]:
        heading = f"{hit['split']} {result['row_noun']} {hit['row']}, in {hit['file']}"
        if hit["origin"]:
            heading += f": {hit['origin']}"
        lines += ["", heading]
        lines += [f"    · {field}" for field in field_lines(hit["kept"])]
        lines.append(f"    {hit['before']}«{result['text']}»{hit['after']}")
    if hidden := result["count"] - len(result["hits"]):
        lines += ["", f"and {hidden:,} more; hits={result['count']} shows all"]
    return _safe_text(lines)


def verify_text(verdict: Findings) -> str:
    """List the bad files, or say what was checked if there are none."""
    if verdict["problems"]:
        return aligned((problem["file"], problem["problem"]) for problem in verdict["problems"])
    heading = _safe_text([f"{shown(verdict['folder'])} is intact."])
    checks = [
        ("files", f"{verdict['files']:,}: sizes, checksums, headers, indexes and ids are right"),
        ("sample", verdict["sample"]),
    ]
    return f"{heading}\n{aligned(checks)}"
