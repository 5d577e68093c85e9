"""What plan, inspect, verify and search found, as text for a terminal."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

from tokprep.actions.inspect import field_lines
from tokprep.chat.showing import Stretch, bracketed
from tokprep.cli.summary import Line, aligned, contents, left_out, plural, shown, what_is_read
from tokprep.errors import few, visible
from tokprep.figures import duration, short
from tokprep.output.manifest import Kind
from tokprep.reading.output import Output

Findings = dict[str, Any]

_BAR_WIDTH = 40
_PREVIEW_SEGMENTS, _PREVIEW_STRETCHES, _PREVIEW_CHARACTERS = 4, 5, 160


def _size(count: float) -> str:
    return f"{short(count).replace('B', 'G')}B"


def _known(key: str, show: Callable[[Any], str]) -> Callable[[Findings], str]:
    return lambda found: "unknown" if found[key] is None else show(found[key])


def _budget(found: Findings) -> str:
    if not found["max_tokens"] or found["tokens"] is None:
        return "unknown" if found["max_tokens"] else "none"
    return f"{short(found['max_tokens'])}: {'can be met' if found['budget_met'] else 'cannot be met'}"


PLAN_COLUMNS: dict[str, Callable[[Findings], str]] = {
    "files": lambda found: f"{found['files']:,}",
    "input": lambda found: _size(found["input_bytes"]),
    "engine": lambda found: found["engine"],
    "bytes/token": _known("bytes_per_token", "{:.2f}".format),
    "tokens": _known("tokens", short),
    "shards": _known("shards", "{:,}".format),
    "disk": _known("disk_bytes", _size),
    "time": _known("seconds", duration),
    "budget": _budget,
}


def plan_lines(found: Findings) -> list[Line]:
    cell = {name: show(found) for name, show in PLAN_COLUMNS.items()}
    sources = found["sources"]
    peak = (
        f", and {_size(found['peak_disk_bytes'])} at the peak"
        if found["peak_disk_bytes"] != found["disk_bytes"]
        else ""
    )
    lines = [
        ("input", f"{plural(found['files'], 'file')}, {cell['input']}"),
        *(
            ("to read" + f" for {source['name']}" * (len(sources) > 1), _kinds(source))
            for source in sources
            if source["kinds"]
        ),
        ("text field", ", ".join(dict.fromkeys(source["field"] or "none" for source in sources))),
        ("tokenizer", found["tokenizer"] + f", {cell['bytes/token']} bytes per token" * bool(found["bytes_per_token"])),
        ("engine", f"{found['engine']}: {found['engine_reason']}"),
        (
            "tokens",
            f"about {cell['tokens']}" + (f", {share:.0%} of them trained" if (share := found["trained"]) else ""),
        ),
        ("disk", f"about {cell['disk']} in {cell['shards']} shard(s){peak}"),
        ("time", f"about {cell['time']} on {plural(found['workers'], 'worker')}, downloads aside"),
        ("budget", cell["budget"]),
    ]
    for source in sources:
        if source["left"] < 1:
            tokens = f", about {short(source['tokens'])} tokens" if source["tokens"] is not None else ""
            lines.append(("left" + f" of {source['name']}" * (len(sources) > 1), f"{source['left']:.0%}{tokens}"))
        if len(sources) > 1 and "met" in source:
            supply = f"needs {short(source['needed'])} of about {short(source['tokens'])} tokens"
            verdict = "can be met" if source["met"] else f"cannot be met with max_epochs={source['max_epochs']}"
            lines.append((f"from {source['name']}", f"{source['share']:.0%} {supply}: {verdict}"))
        if shares := [_share_removed(*pair) for pair in source["removed"].items()]:
            lines.append(("to remove" + f" from {source['name']}" * (len(sources) > 1), "; ".join(shares)))
        if share := source["too_long"]:
            lines.append(
                ("too long" + f" in {source['name']}" * (len(sources) > 1), f"about {share:.1%} of the documents")
            )
        lines += left_out(source["passed_over"], source["other_splits"])
        if source["damage"]:
            lines.append(("damage", source["damage"]))
    output = f"{shown(found['folder'])} ({found['folder_state']})"
    examples = [("⟦trained⟧", _preview(source["stretches"])) for source in sources if source["stretches"]]
    return [*lines, *(examples or [("example", sources[0]["example"])]), ("output", output)]


def _preview(stretches: list[Stretch]) -> str:
    return bracketed(stretches[:_PREVIEW_STRETCHES], _PREVIEW_CHARACTERS) + "…" * (len(stretches) > _PREVIEW_STRETCHES)


def _share_removed(transform: str, share: float | None) -> str:
    return f"{transform}: " + ("unknown, and not in the estimates" if share is None else f"about {share:.1%}")


def _kinds(source: Findings) -> str:
    kinds = {name: Kind(**kind) for name, kind in source["kinds"].items()}
    return what_is_read(kinds, (), lambda documents: f"about {short(documents)}")


def inspect_lines(found: Findings) -> list[Line]:
    if found["finished"]:
        manifest = Output.open(found["folder"]).manifest
        split, total = found["split"], max(sum(found["tokens_by_source"].values()), 1)
        shares = [
            (f"{split} from {name}", f"{tokens:,} tokens, {tokens / total:.1%}")
            for name, tokens in found["tokens_by_source"].items()
            if split != "train"
        ]
        return contents(manifest, shares) + [("warning", warning) for warning in manifest.warnings]
    lines = [
        ("unfinished", f"about {found['fraction']:.0%} done; run the build command to go on"),
        (
            "so far",
            f"{found['tokens']:,} tokens of {found['documents']:,} documents in {plural(found['shards'], 'shard')}",
        ),
        ("skipped", f"{found['damaged']:,} damaged"),
    ]
    return lines + [("missing parts", few(found["missing_parts"], 20))] * (found["parts"] > 1)


def inspect_text(found: Findings, *, whole_rows: bool) -> str:
    return "\n".join(
        [aligned(inspect_lines(found)), *_histogram(found), *_rows(found, whole=whole_rows), *_removed(found)]
    )


def _histogram(found: Findings) -> list[str]:
    if not (buckets := found.get("histogram")):
        return []
    most = max(bucket["documents"] for bucket in buckets)
    rows = [
        (f"up to {bucket['to']:,}", f"{bucket['documents']:,}", "#" * round(_BAR_WIDTH * bucket["documents"] / most))
        for bucket in buckets
    ]
    return ["\nDocuments by length in tokens", aligned(rows)]


def _rows(found: Findings, *, whole: bool) -> list[str]:
    def passage(text: str | None) -> list[str]:
        if text is None:
            return []
        is_cut = not whole and len(text) > _PREVIEW_CHARACTERS
        return ["    " + visible(text[:_PREVIEW_CHARACTERS] + "…" if is_cut else text)]

    def masked(stretches: list[Stretch]) -> list[str]:
        if whole:
            return ["    " + visible(bracketed(stretches))]
        return ["    " + visible(_preview(stretches))]

    lines = ["\nWhat is in ⟦brackets⟧ is trained."] * ("trained" in found.get("counts", ()))
    for row in found.get("rows", ()):
        lines.append(f"\n{found['row_noun'].capitalize()} {row['row']:,}, in {row['file']}")
        segments = row["segments"] if whole else row["segments"][:_PREVIEW_SEGMENTS]
        for segment in segments:
            carried_on = f", from its token {segment['position']:,}" if segment["position"] else ""
            lines += [
                visible(f"  {plural(segment['tokens'], 'token')}: {segment['origin']}{carried_on}"),
                *(line for field in field_lines(segment["kept"]) for line in passage(f"· {field}")),
                *(masked(segment["stretches"]) if segment.get("stretches") else passage(segment["text"])),
            ]
        if hidden := len(row["segments"]) - len(segments):
            lines.append(f"  and {hidden} more; row={row['row']} shows all")
        lines += passage(row.get("text"))
    return lines


def search_text(found: Findings) -> str:
    lines = [f"{plural(found['count'], 'hit')} in {visible(shown(found['folder']))}"]
    for hit in found["hits"]:
        place = f"{hit['split']} {found['row_noun']} {hit['row']}, in {hit['file']}"
        lines += ["", visible(f"{place}: {hit['origin']}" if hit["origin"] else place)]
        lines += [f"    · {visible(field)}" for field in field_lines(hit["kept"])]
        lines.append(visible(f"    {hit['before']}«{found['text']}»{hit['after']}"))
    if hidden := found["count"] - len(found["hits"]):
        lines.append(f"\nand {hidden:,} more; hits={found['count']} shows all")
    return "\n".join(lines)


def _removed(found: Findings) -> list[str]:
    lines = []
    for name, examples in groupby(found.get("removed", ()), lambda example: example["transform"]):
        lines.append(f"\nRemoved by {visible(name)}")
        for one in examples:
            lines.append(visible(f"  {one['origin']}: {one['reason']}" + f", {one['matched']}" * bool(one["matched"])))
            lines += [f"    · {visible(field[:_PREVIEW_CHARACTERS])}" for field in field_lines(one["kept"])]
            lines += ["    " + visible(one["text"][:_PREVIEW_CHARACTERS])] if one["text"] else []
    return lines


def verdict(found: Findings) -> str:
    if found["problems"]:
        return aligned((problem["file"], problem["problem"]) for problem in found["problems"])
    lines = [
        ("files", f"{found['files']:,}: sizes, checksums, headers, indexes and ids are right"),
        ("sample", found["sample"]),
    ]
    return f"{visible(shown(found['folder']))} is sound.\n{aligned(lines)}"
