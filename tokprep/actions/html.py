"""`report=FILE.html`: show the result of `inspect` or `plan` as one page that needs no other file and runs no script.

Whatever comes from the corpus or the manifest goes through `_text`, so that it cannot become markup.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from tokprep.actions.inspect import field_lines, removed_heading, segment_heading
from tokprep.actions.plan import rule_heading
from tokprep.errors import TokprepError, short, visible

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin-top: 2rem } h3 { font-size: 1rem }
th { text-align: left; padding-right: 1.5rem; font-weight: 500; color: #567; vertical-align: top; white-space: nowrap }
td, small { overflow-wrap: anywhere } small { color: #567 } svg { max-width: 100%; height: auto }
.segment { border-left: 3px solid #3b6ea5; padding-left: .7rem; margin: .6rem 0 }
.segment:nth-of-type(even) { border-color: #c8862b }
pre { white-space: pre-wrap; overflow-wrap: anywhere; max-height: 14rem; overflow: auto; margin: 0; font-size: 13px }
.funnel { width: 100% } .funnel th { width: 42% }
.funnel td { white-space: nowrap; text-align: right; padding-right: 1rem }
.funnel td:nth-child(4) { width: 38%; padding: 0 } .funnel div { height: .9rem; background: #3b6ea5 }
.funnel .rule { font-size: 13px; color: #567 } .rule th { padding-left: 1.5rem; font-weight: 400; white-space: normal }
.funnel .rule div { height: .5rem; background: #c8862b }
"""


def write_page(path: Path, report: dict[str, Any], totals: Sequence[tuple[str, str]]) -> None:
    """Write the page of `inspect`. `report` is its result as plain data, and `totals` are the rows of the top table."""
    body = [*_built_sources(report), *_charts(report), *_examples(report)] if report["finished"] else []
    _write(path, Path(report["folder"]).name, totals, body)


def write_plan_page(path: Path, plan: dict[str, Any], totals: Sequence[tuple[str, str]]) -> None:
    """Write the page of `plan`, as `write_page` does that of `inspect`."""
    body = [line for source in plan["sources"] for line in _planned_source(plan, source)]
    _write(path, f"Plan for {Path(plan['folder']).name}", totals, body)


def _write(path: Path, heading: str, totals: Sequence[tuple[str, str]], body: Iterable[str]) -> None:
    title = _text(heading)
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>tokprep: {title}</title><style>{_STYLE}</style>",
        f"<h1>{title}</h1><table>",
        *(f"<tr><th>{_text(name)}</th><td>{_text(value)}</td></tr>" for name, value in totals),
        "</table>",
        *body,
        "</html>\n",
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines), encoding="utf-8")


def _built_sources(report: dict[str, Any]) -> Iterator[str]:
    for source in report["sources"]:
        of_source = f", for {source['name']}" if len(report["sources"]) > 1 else ""
        removed = source.get("removed", {})
        yield f"<h2>From records to tokens{_text(of_source)}</h2>"
        documents = source["read"]["documents"] + sum(removed.values())
        yield _funnel(source["read"]["records"], documents, removed, source.get("rules", {}), source["tokens"])
        for transform, scores in source.get("scores", {}).items():
            yield f"<h3>Scores by {_text(transform + of_source)}</h3>"
            yield _score_chart(scores, f"{transform}{of_source}")


def _planned_source(plan: dict[str, Any], source: dict[str, Any]) -> Iterator[str]:
    of_source = f", for {source['name']}" if len(plan["sources"]) > 1 else ""
    if totals := source["totals"]:
        documents = totals["read"]
        removed = {name: share and share * documents for name, share in source["removed"].items()}
        rules = {
            effect["transform"]: {rule["rule"]: rule["removed"] * documents for rule in effect["rules"] if rule["rule"]}
            for effect in source["effects"]
        }
        yield f"<h2>From records to tokens{_text(of_source)} <small>estimated for all of the input</small></h2>"
        yield _funnel(totals["records"], documents, removed, rules, source["tokens"])
    for effect in source["effects"]:
        if effect["rules"] or effect["changes"] or effect["scores"]:
            yield f"<h2>{_text(effect['transform'] + of_source)}</h2>"
            yield from _effect(effect, effect["transform"] + of_source)


def _funnel(
    records: float,
    documents: float,
    removed: Mapping[str, float | None],
    rules: Mapping[str, Mapping[str, float]],
    tokens: int,
) -> str:
    """Show how many documents are left after each step, and how many each rule takes. None is an unknown count."""
    most = max(records, documents, 1)

    def row(label: str, count: float, left_of_bar: float = 0, *, is_rule: bool = False) -> str:
        bar = f'<div style="width: {count / most:.2%}; margin-left: {left_of_bar / most:.2%}"></div>'
        sign = "−" if is_rule else ""
        cells = f"<td>{sign}{count:,.0f}</td><td>{count / most:.1%}</td><td>{bar}</td>"
        return f"""<tr{' class="rule"' if is_rule else ""}><th>{_text(label)}</th>{cells}</tr>"""

    rows = [row("records read", records), row("documents", documents)]
    for transform, count in removed.items():
        if count is None:
            rows.append(f"<tr><th>after {_text(transform)}</th><td>unknown</td></tr>")
            continue
        left = documents
        for rule, rule_count in rules.get(transform, {}).items():
            left -= rule_count
            rows.append(row(f"{transform}: {rule}", rule_count, max(left, 0), is_rule=True))
        documents = max(documents - count, 0)
        rows.append(row(f"after {transform}", documents))
    rows.append(f"<tr><th>tokens for training</th><td>{tokens:,}</td></tr>")
    return f'<table class="funnel">{"".join(rows)}</table>'


def _effect(effect: dict[str, Any], name: str) -> Iterator[str]:
    """Show a transform's scores, and the examples of each rule and of its changes."""
    if scores := effect["scores"]:
        yield _score_chart(scores, name)
        yield "<table><tr><th>To keep the best</th><th>set min_score to</th></tr>"
        yield from (f"<tr><td>{share}</td><td>{score}</td></tr>" for share, score in scores["to_keep"].items())
        yield "</table>"
    for rule in effect["rules"]:
        yield f"<h3>{_text(rule_heading(rule))}</h3>"
        yield from (_document(example["reason"], example) for example in rule["examples"])
    if effect["changes"]:
        yield f"<h3>Changes {effect['changed']:.1%}</h3>"
    for change in effect["changes"]:
        passages = (_document(side, {"text": change[side], "kept": {}}) for side in ("before", "after"))
        yield f"<section>{''.join(passages)}</section>"


def _charts(report: dict[str, Any]) -> Iterator[str]:
    yield "<h2>Document lengths</h2>"
    labels = [f"≤{short(length_bin['to'])}" for length_bin in report["histogram"]]
    counts = [length_bin["documents"] for length_bin in report["histogram"]]
    yield _bar_chart(labels, counts, x_label="tokens", y_label="documents")
    if len(report["sources"]) > 1:
        yield "<h2>Shares by source</h2>"
        names = [visible(source["name"]) for source in report["sources"]]  # matplotlib escapes the markup in these.
        percentages = [100 * source["share"] for source in report["sources"]]
        yield _bar_chart(names, percentages, x_label="source", y_label="% of tokens")


def _examples(report: dict[str, Any]) -> Iterator[str]:
    yield f"<h2>Decoded {report['row_noun']}s</h2>"
    if "trained" in report["counts"]:
        yield "<p>What is <mark>marked</mark> is trained.</p>"
    for row in report["rows"]:
        yield _row(row, report["row_noun"])
    if report["removed"]:
        yield "<h2>Removed documents</h2>"
    for example in report["removed"]:
        yield _document(f"{example['transform']}: {removed_heading(example)}", example)


def _row(row: dict[str, Any], noun: str) -> str:
    heading = f"<h3>{noun.capitalize()} {row['row']:,} <small>in {_text(row['file'])}</small></h3>"
    segments = "".join(_document(segment_heading(segment), segment) for segment in row["segments"])
    return f"<section>{heading}{segments}{_passage(row)}</section>"


def _document(heading: str, document: dict[str, Any]) -> str:
    """Show a segment or a removed document: its heading, its kept fields and its text."""
    caption = "<br>".join(_text(line) for line in [heading, *field_lines(document["kept"])])
    return f'<div class="segment"><small>{caption}</small>{_passage(document)}</div>'


def _passage(document: dict[str, Any]) -> str:
    """Show the text of a document or a row, if it has any. With a loss mask, what is trained is marked."""
    if document.get("text") is None:
        return ""
    spans = document.get("stretches") or [{"trained": False, "text": document["text"]}]
    content = ""
    for span in spans:
        text = "\n".join(_text(line) for line in span["text"].split("\n"))
        content += f"<mark>{text}</mark>" if span["trained"] else text
    return f'<pre dir="auto">\n{content}</pre>'  # A browser drops the first line break, so the text's own is kept.


def _text(value: object) -> str:
    """Escape markup and control characters."""
    return escape(visible(str(value)))


def _bar_chart(labels: list[str], heights: Sequence[float], *, x_label: str, y_label: str) -> str:
    def draw(axes: Any) -> None:
        bars = axes.bar(range(len(labels)), heights, tick_label=labels, color="#3b6ea5", width=0.7)
        axes.bar_label(bars, [short(height) for height in heights])
        axes.set(xlabel=x_label, ylabel=y_label)

    return _chart(draw, y_label)


def _score_chart(scores: dict[str, Any], name: str) -> str:
    """Draw a histogram of scores, with a line at the threshold."""
    counts = scores["histogram"]
    percentages = [100 * count / (sum(counts) or 1) for count in counts]
    edges = [number / len(counts) for number in range(len(counts) + 1)]
    threshold = scores["threshold"]

    def draw(axes: Any) -> None:
        axes.stairs(percentages, edges, fill=True, color="#3b6ea5")
        axes.axvspan(0, threshold, color="#c8862b", alpha=0.15, label="removed")
        axes.axvline(threshold, color="#c8862b", label=f"min_score={threshold}")
        axes.set(xlabel="score", ylabel="% of documents", xlim=(0, 1))
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)

    return _chart(draw, f"scores {visible(name)}")


def _chart(draw: Callable[[Any], None], name: str) -> str:
    """Return what a function draws on matplotlib's axes as an `<svg>` element. The same data gives the same bytes."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise TokprepError("report= needs matplotlib. Install it with: pip install matplotlib") from None
    file = io.StringIO()
    # The salt makes the ids of the elements repeatable, and different for each chart of the page.
    with matplotlib.rc_context(
        {"svg.fonttype": "none", "text.parse_math": False, "font.size": 9, "svg.hashsalt": name}
    ):
        figure = Figure(figsize=(9, 2.6), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    svg = file.getvalue()
    return svg[svg.index("<svg") :]
