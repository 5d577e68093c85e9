"""What a person reads when a build ends."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokprep.building import Result
from tokprep.errors import few, log, visible
from tokprep.job import Job
from tokprep.output.manifest import REMOVED, SKIPPED, Kind, Manifest, SourceReport
from tokprep.reading.output import Output

Line = tuple[str, str]

_SKIPS = {
    "untrained": "with nothing to train on",
    "too_long": "longer than a row",
    "held_out": "held out for validation",
    "earlier": "that an earlier output has",
}
_DROPS = {
    "short_row": "in a last short row",
    "past_max_rows": "past max_rows",
    "past_budget": "read but not needed",
    "by_packer": "left out by the packer",
    "overflow": "of documents longer than a row",
}


def findings(result: Result) -> dict[str, Any]:
    keys = ("tokens", "documents", "missing_parts", "was_finished")
    return {"folder": str(result.folder)} | {key: getattr(result, key) for key in keys}


def summarize(job: Job, result: Result, seconds: float) -> str:
    if result.missing_parts:
        return f"Part {job.part} of {shown(result.folder)} is finished. Still missing: {few(result.missing_parts, 20)}."
    manifest = Output.open(result.folder).manifest
    for warning in manifest.warnings:
        log.warning(warning)
    lines = contents(manifest)
    if job.reproduce:
        lines.append(("reproduce", f"the ids match those of {job.reproduce}"))
    lines.append(("output", shown(result.folder)))
    lines += [
        ("" if place else "to read it", line) for place, line in enumerate(job.sink.recipe_at(manifest, result.folder))
    ]
    return ("Already finished." if result.was_finished else f"Finished in {seconds:.1f} s.") + "\n" + aligned(lines)


def contents(manifest: Manifest, shares: Sequence[Line] | None = None) -> list[Line]:
    """The totals, and everything that was skipped, removed, dropped or padded. `shares` replace those of training."""
    lines = [("documents", f"{manifest.documents:,}")]
    for source in (source for source in manifest.sources if source.kinds):
        lines.append(
            ("read" + f" for {source.name}" * (len(manifest.sources) > 1), what_is_read(source.kinds, source.fields))
        )
    for name, split in manifest.splits.items():
        shards = sum(shard.split == name for shard in manifest.shards)
        rows = f", {plural(split.rows, 'row')} of {manifest.row_tokens:,}" if split.rows else ""
        padding = f", with {split.padding:,} of padding ({split.padding / (split.padding + split.tokens):.2%})"
        text = f"{split.tokens:,} in {plural(shards, 'shard')} ({manifest.format}, {manifest.dtype}){rows}"
        prefix = "" if name == "train" else "val "
        lines.append((f"{prefix}tokens", text + padding * bool(split.padding)))
        if manifest.has_mask:
            trained = sum(shard.counts["trained"] for shard in manifest.shards if shard.split == name)
            lines.append((f"{prefix}trained", f"{trained:,} of those tokens ({trained / split.tokens:.1%})"))
    for name, own in (item for item in manifest.sets.items() if item[0] not in manifest.splits):
        tokens = sum(shard.length - shard.padding for shard in own)
        lines.append((name, f"{tokens:,} of those, in {plural(len(own), 'shard')}"))
    encoded = [source.read for source in manifest.sources if source.read["text_bytes"]]
    tokenizer = manifest.tokenizer.name
    if encoded:
        ratio = sum(read["text_bytes"] for read in encoded) / max(sum(read["tokens"] for read in encoded), 1)
        tokenizer += f" on {manifest.engine}, {ratio:.2f} bytes per token"
    lines.append(("tokenizer", tokenizer))
    if len(manifest.sources) > 1:
        lines += shares or map(_share, manifest.sources)
    skips = (f"{count:,} {_SKIPS.get(name, name)}" for name, count in manifest.skipped.items() if count)
    skipped = ", ".join(skips) or "nothing"
    lines.append(("skipped", skipped + f" (see {SKIPPED})" * bool(manifest.skipped["damaged"])))
    for source in manifest.sources:
        lines += _transformed(source, f" from {source.name}" * (len(manifest.sources) > 1))
    if replaced := manifest.counts.get("replaced"):
        lines.append(("replaced", f"invalid characters in {plural(replaced, 'record')}, by U+FFFD"))
    for source in manifest.sources:
        lines += left_out(source.passed_over, source.other_splits)
    if dropped := [f"{count:,} tokens {_DROPS.get(key, key)}" for key, count in manifest.dropped.items() if count]:
        lines.append(("dropped", ", ".join(dropped)))
    if truncated := manifest.counts.get("truncated"):
        lines.append(("truncated", plural(truncated, "document")))
    if added := manifest.counts.get("added_by_packer"):
        lines.append(("added", f"{added:,} tokens, by the packer"))
    if special := manifest.counts.get("special_text"):
        fate = "kept as text" if manifest.config["tokenizer"]["special_text"] == "text" else "made a control id"
        lines.append(("special", f"{plural(special, 'document')} with the text of a special token, {fate}"))
    if cut := manifest.counts.get("rows_that_cut_a_character"):
        lines.append(("cut", f"{plural(cut, 'row')} with a character cut in two at an edge"))
    if manifest.stopped_by:
        lines.append(("budget", f"{manifest.stopped_by} cut the source short"))
    return lines


def _share(source: SourceReport) -> Line:
    epochs = "less than one epoch" if source.epochs is None else f"{source.epochs:.2f} epochs"
    return f"from {source.name}", f"{source.tokens:,} tokens, {source.share:.1%}, {epochs}"


def _transformed(source: SourceReport, which: str) -> list[Line]:
    total, lines = max(source.read["documents"] + sum(source.removed.values()), 1), []
    for name, counts in (("removed", source.removed), ("changed", source.changed)):
        told = [
            f"{count:,} by {transform} ({count / total:.1%})"
            for transform, count in counts.items()
            if count or transform not in source.changed
        ]
        see = f" (see {REMOVED})" * (name == "removed" and any(counts.values()))
        lines += [(name + which, ", ".join(told) + see)] * bool(told)
    return lines


def what_is_read(kinds: Mapping[str, Kind], fields: Sequence[str], number: Callable[[int], str] = "{:,}".format) -> str:
    """
    >>> what_is_read({"jsonl": Kind(2, 1500), "txt": Kind(1, 1)}, ["text"])
    '2 jsonl files (1,500 documents), 1 txt file (1 document); field: text'
    """
    counts = [
        f"{plural(kind.files, f'{name} file')} ({number(kind.documents)} document{'s' * (kind.documents != 1)})"
        for name, kind in kinds.items()
    ]
    return few(counts, 6) + f"; field{'s' * (len(fields) > 1)}: {few(fields)}" * bool(fields)


def left_out(passed_over: Sequence[str], other_splits: Sequence[str]) -> list[Line]:
    lists = {"other splits": other_splits, "passed over": passed_over}
    return [(name, few(map(_last_part, paths), 6)) for name, paths in lists.items() if paths]


def _last_part(path: str) -> str:
    """An archive's path is followed by some of its members."""
    path, colon, members = path.partition(": ")
    return Path(path).name + "/" * path.endswith("/") + colon + members


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shown(path: object) -> str:
    return str(path).removeprefix(f"{Path.cwd()}/")


def aligned(rows: Iterable[Sequence[object]]) -> str:
    """Columns, with whatever a terminal would obey spelled out."""
    cells = [[visible(str(cell)) for cell in row] for row in rows]
    # A row's last cell may run on as far as it likes.
    widths = [max((len(row[n]) for row in cells if n < len(row) - 1), default=0) for n in range(max(map(len, cells)))]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def print_json(findings: Any) -> None:
    print(json.dumps(findings, indent=2), flush=True)  # in ASCII, so it is safe for a terminal too
