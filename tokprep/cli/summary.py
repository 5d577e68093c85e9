"""Format the summary that is printed when a build ends.

The summary is a table of lines, each with a label and a text. `action=inspect` and `action=plan` share some of them.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokprep.building import Result
from tokprep.errors import few, log, visible
from tokprep.job import Job
from tokprep.output.manifest import REMOVED, SKIPPED, Kind, Manifest, SourceReport
from tokprep.reading.output import Output

Line = tuple[str, str]
"""A label and its text."""

# How the keys of the manifest's `skipped` and `dropped` are worded. Any other key is shown as it is.
_SKIP_REASONS = {
    "untrained": "with nothing to train on",
    "too_long": "longer than a row",
    "held_out": "reserved for validation",
    "earlier": "that an earlier output has",
}
_DROP_REASONS = {
    "short_row": "after the last full row of each set",
    "past_max_rows": "past max_rows",
    "past_budget": "read but not needed",
    "by_packer": "left out by the packer",
    "overflow": "of documents longer than a row",
}


def findings(result: Result) -> dict[str, Any]:
    """Return what `json=true` prints for a build."""
    keys = ("tokens", "documents", "missing_parts", "was_finished")
    return {"folder": str(result.folder)} | {key: getattr(result, key) for key in keys}


def summarize(job: Job, result: Result, seconds: float) -> str:
    """Return the summary of a build, and log the output's warnings."""
    if result.missing_parts:
        return f"Part {job.part} of {shown(result.folder)} is finished. Still missing: {few(result.missing_parts, 20)}."
    manifest = Output.open(result.folder).manifest
    for warning in manifest.warnings:
        log.warning(warning)
    lines = contents(manifest)
    if job.reproduce:
        lines.append(("reproduce", f"the ids match those of {job.reproduce}"))
    lines.append(("output", shown(result.folder)))
    for number, code in enumerate(job.sink.recipe_at(manifest, result.folder)):
        lines.append(("to read it" if number == 0 else "", code))
    headline = "Already finished." if result.was_finished else f"Finished in {seconds:.1f} s."
    return f"{headline}\n{aligned(lines)}"


def contents(manifest: Manifest, shares: Sequence[Line] | None = None) -> list[Line]:
    """Return the lines that give an output's totals, and all that was skipped, removed, dropped or padded.

    For a mix, they also give each source's share of the training tokens. Pass `shares` to show other lines there.
    """
    is_mix = len(manifest.sources) > 1
    lines = [("documents", f"{manifest.documents:,}")]
    for source in manifest.sources:
        if source.kinds:
            label = f"read for {source.name}" if is_mix else "read"
            lines.append((label, _read_text(source)))
    lines += _split_lines(manifest)
    lines.append(_tokenizer_line(manifest))
    if manifest.config["tokenizer"]["extra_tokens"]:
        lines.append(("embeddings", f"your model needs {manifest.tokenizer.size:,}, with the extra tokens"))
    if is_mix:
        lines += shares or map(_share_line, manifest.sources)
    lines.append(_skipped_line(manifest))
    for source in manifest.sources:
        lines += _transform_lines(source, label_suffix=f" from {source.name}" if is_mix else "")
    if replaced := manifest.counts.get("replaced"):
        lines.append(("replaced", f"invalid characters in {plural(replaced, 'record')}, by U+FFFD"))
    for source in manifest.sources:
        lines += left_out(source.passed_over, source.other_splits, source.unused)
    lines += _token_change_lines(manifest)
    if manifest.stopped_by:
        lines.append(("budget", f"{manifest.stopped_by} was reached before the end of the source"))
    return lines


def _read_text(source: SourceReport) -> str:
    """Describe what was read of a source, including the documents that were then skipped."""
    skipped = source.skipped_documents
    if len(source.kinds) == 1:
        kinds = {name: Kind(kind.files, kind.documents + skipped) for name, kind in source.kinds.items()}
        return what_is_read(kinds, source.fields)
    text = what_is_read(source.kinds, source.fields)  # The manifest does not tell which kind the skipped ones are of.
    return f"{text}; also {plural(skipped, 'skipped document')}" if skipped else text


def _split_lines(manifest: Manifest) -> Iterator[Line]:
    """Yield the size of each split, and then that of each source's own validation set."""
    for name, split in manifest.splits.items():
        shards = [shard for shard in manifest.shards if shard.split == name]
        text = f"{split.tokens:,} in {plural(len(shards), 'shard')} ({manifest.format}, {manifest.dtype})"
        if split.rows:
            text += f", {plural(split.rows, 'row')} of {manifest.row_tokens:,}"
        if split.padding:
            text += f", with {split.padding:,} of padding ({split.padding / (split.padding + split.tokens):.2%})"
        prefix = "" if name == "train" else "val "
        yield f"{prefix}tokens", text
        if manifest.has_mask:
            trained = sum(shard.counts["trained"] for shard in shards)
            yield f"{prefix}trained", f"{trained:,} of those tokens ({trained / split.tokens:.1%})"
    for name, shards in manifest.sets.items():
        if name not in manifest.splits:
            tokens = sum(shard.length - shard.padding for shard in shards)
            yield name, f"{tokens:,} of those, in {plural(len(shards), 'shard')}"


def _tokenizer_line(manifest: Manifest) -> Line:
    text_sources = [source for source in manifest.sources if source.read["text_bytes"]]
    if not text_sources:  # Nothing was encoded.
        return "tokenizer", manifest.tokenizer.name
    text_bytes = sum(source.read["text_bytes"] for source in text_sources)
    tokens = max(sum(source.read["tokens"] for source in text_sources), 1)
    return "tokenizer", f"{manifest.tokenizer.name} on {manifest.engine}, {text_bytes / tokens:.2f} bytes per token"


def _share_line(source: SourceReport) -> Line:
    epochs = "less than one epoch" if source.epochs is None else f"{source.epochs:.2f} epochs"
    return f"from {source.name}", f"{source.tokens:,} tokens, {source.share:.1%}, {epochs}"


def _skipped_line(manifest: Manifest) -> Line:
    counts = [f"{count:,} {_SKIP_REASONS.get(key, key)}" for key, count in manifest.skipped.items() if count]
    text = ", ".join(counts) or "nothing"
    if manifest.skipped["damaged"]:
        text += f" (see {SKIPPED})"
    return "skipped", text


def _transform_lines(source: SourceReport, label_suffix: str) -> Iterator[Line]:
    """Yield how many of a source's documents each transform and rule has removed, and how many it has changed."""
    documents = max(source.documents_before_transforms, 1)

    def listed(counts: Mapping[str, int]) -> str:
        # A count of zero is worth showing for a filter, but not for a transform that changes documents.
        relevant = {name: count for name, count in counts.items() if count or name not in source.changed}
        return ", ".join(f"{count:,} by {name} ({count / documents:.1%})" for name, count in relevant.items())

    if removed := listed(source.removed):
        pointer = f" (see {REMOVED})" if any(source.removed.values()) else ""
        yield f"removed{label_suffix}", removed + pointer
    for name, by_rule in source.rules.items():
        counts = [f"{count:,} {rule} ({count / documents:.1%})" for rule, count in by_rule.items()]
        yield f"  by {name}", few(counts, 5)
    if changed := listed(source.changed):
        yield f"changed{label_suffix}", changed


def _token_change_lines(manifest: Manifest) -> Iterator[Line]:
    """Yield a line for each way in which the stored tokens differ from the documents' plain text."""
    dropped = [f"{count:,} tokens {_DROP_REASONS.get(key, key)}" for key, count in manifest.dropped.items() if count]
    if dropped:
        yield "dropped", ", ".join(dropped)
    if truncated := manifest.counts.get("truncated"):
        yield "truncated", plural(truncated, "document")
    if added := manifest.counts.get("added_by_packer"):
        yield "added", f"{added:,} tokens, by the packer"
    if special := manifest.counts.get("special_text"):
        result = "kept as text" if manifest.config["tokenizer"]["special_text"] == "text" else "made a control id"
        yield "special", f"{plural(special, 'document')} with the text of a special token, {result}"
    if cut := manifest.counts.get("rows_that_cut_a_character"):
        yield "cut", f"{plural(cut, 'row')} with a character cut in two at an edge"


def what_is_read(kinds: Mapping[str, Kind], fields: Sequence[str], number: Callable[[int], str] = "{:,}".format) -> str:
    """Describe a source's kinds of file and its text fields. `number` formats the counts of documents.

    >>> what_is_read({"jsonl": Kind(2, 1500), "txt": Kind(1, 1)}, ["text"])
    '2 jsonl files (1,500 documents), 1 txt file (1 document); field: text'
    """
    counts = [
        f"{plural(kind.files, f'{name} file')} ({number(kind.documents)} {_noun_for(kind.documents, 'document')})"
        for name, kind in kinds.items()
    ]
    text = few(counts, 6)
    if fields:
        text += f"; {_noun_for(len(fields), 'field')}: {few(fields)}"
    return text


def left_out(ignored: Sequence[str], other_splits: Sequence[str], unused_fields: Sequence[str]) -> list[Line]:
    """Return the lines that name the files which were found but not read, and the fields which were not used."""
    paths_by_label = {"other splits": other_splits, "ignored": ignored}
    lines = [(label, few(map(_base_name, paths), 6)) for label, paths in paths_by_label.items() if paths]
    if unused_fields:
        lines.append(("not used", few(unused_fields, 20)))
    return lines


def _base_name(entry: str) -> str:
    """Shorten a path to its last part. A folder keeps its slash, and an archive the list of members after it.

    >>> _base_name("/data/images/"), _base_name("/data/a.zip: docs/b.png")
    ('images/', 'a.zip: docs/b.png')
    """
    path, colon, members = entry.partition(": ")
    slash = "/" if path.endswith("/") else ""
    return Path(path).name + slash + colon + members


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 row" or "1,024 rows"."""
    return f"{count:,} {_noun_for(count, noun)}"


def _noun_for(count: int, noun: str) -> str:
    return noun if count == 1 else f"{noun}s"


def shown(path: object) -> str:
    """Return a path or URL for display. A path under the current folder becomes relative."""
    return str(path).removeprefix(f"{Path.cwd()}/")


def aligned(rows: Iterable[Sequence[object]]) -> str:
    """Format rows as indented columns, with control characters escaped."""
    cells = [[visible(str(cell)) for cell in row] for row in rows]
    widths = [0] * max(map(len, cells))
    for row in cells:
        for column, cell in enumerate(row[:-1]):  # A row's last cell may be long without widening its column.
            widths[column] = max(widths[column], len(cell))
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def print_json(findings: Any) -> None:
    """Print a result as JSON. It is all ASCII, so it is safe for a terminal too."""
    print(json.dumps(findings, indent=2), flush=True)
