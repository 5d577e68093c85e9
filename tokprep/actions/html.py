"""`report=FILE.html`: show the result of `inspect` as one page that needs no other file and runs no script.

Whatever comes from the corpus or the manifest goes through `_text`, so that it cannot become markup.
"""

import io
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

from tokprep.actions.inspect import field_lines, removed_heading, segment_heading
from tokprep.errors import TokprepError, short, visible

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin-top: 2rem } h3 { font-size: 1rem }
th { text-align: left; padding-right: 1.5rem; font-weight: 500; color: #567; vertical-align: top; white-space: nowrap }
td, small { overflow-wrap: anywhere } small { color: #567 } svg { max-width: 100%; height: auto }
.segment { border-left: 3px solid #3b6ea5; padding-left: .7rem; margin: .6rem 0 }
.segment:nth-of-type(even) { border-color: #c8862b }
pre { white-space: pre-wrap; overflow-wrap: anywhere; max-height: 14rem; overflow: auto; margin: 0; font-size: 13px }
"""


def write_page(path: Path, report: dict[str, Any], totals: Sequence[tuple[str, str]]) -> None:
    """Write the page. `report` is the result of `inspect` as plain data, and `totals` are the rows of its top table."""
    title = _text(Path(report["folder"]).name)
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>tokprep: {title}</title><style>{_STYLE}</style>",
        f"<h1>{title}</h1><table>",
        *(f"<tr><th>{_text(name)}</th><td>{_text(value)}</td></tr>" for name, value in totals),
        "</table>",
    ]
    if report["finished"]:
        lines += _charts(report)
        lines += _examples(report)
    lines.append("</html>\n")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines), encoding="utf-8")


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
    """Draw a chart as an `<svg>` element. The same data gives the same bytes."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise TokprepError("report= needs matplotlib. Install it with: pip install matplotlib") from None
    file = io.StringIO()
    # The salt makes the ids of the elements repeatable, and different for each chart of the page.
    with matplotlib.rc_context(
        {"svg.fonttype": "none", "text.parse_math": False, "font.size": 9, "svg.hashsalt": y_label}
    ):
        figure = Figure(figsize=(9, 2.6), layout="constrained")
        axes = figure.subplots()
        bars = axes.bar(range(len(labels)), heights, tick_label=labels, color="#3b6ea5", width=0.7)
        axes.bar_label(bars, [short(height) for height in heights])
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    svg = file.getvalue()
    return svg[svg.index("<svg") :]
