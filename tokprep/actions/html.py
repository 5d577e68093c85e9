"""`report=FILE.html`: what `inspect` found, as one page that needs no other file and runs no script."""

import io
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from tokprep.actions.inspect import field_lines
from tokprep.errors import TokprepError, visible
from tokprep.figures import short

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin-top: 2rem } h3 { font-size: 1rem }
th { text-align: left; padding-right: 1.5rem; font-weight: 500; color: #567; vertical-align: top; white-space: nowrap }
td, small { overflow-wrap: anywhere } small { color: #567 } svg { max-width: 100%; height: auto }
.segment { border-left: 3px solid #3b6ea5; padding-left: .7rem; margin: .6rem 0 }
.segment:nth-of-type(even) { border-color: #c8862b }
pre { white-space: pre-wrap; overflow-wrap: anywhere; max-height: 14rem; overflow: auto; margin: 0; font-size: 13px }
"""


def write_page(path: Path, findings: dict[str, Any], lines: Sequence[tuple[str, str]]) -> None:
    body = [f"<h1>{_text(Path(findings['folder']).name)}</h1><table>"]
    body += [f"<tr><th>{_text(name)}</th><td>{_text(value)}</td></tr>" for name, value in lines]
    body.append("</table>")
    if findings["finished"]:
        buckets, sources = findings["histogram"], findings["sources"]
        body.append("<h2>Document lengths</h2>")
        labels = [f"≤{short(bucket['to'])}" for bucket in buckets]
        body.append(_bars(labels, [bucket["documents"] for bucket in buckets], "tokens", "documents"))
        if len(sources) > 1:
            body.append("<h2>Shares by source</h2>")
            names = [visible(source["name"]) for source in sources]
            body.append(_bars(names, [100 * source["share"] for source in sources], "source", "% of tokens"))
        body.append(f"<h2>Decoded {findings['row_noun']}s</h2>")
        body += ["<p>What is <mark>marked</mark> is trained.</p>"] * ("trained" in findings["counts"])
        body += [_row(row, findings["row_noun"]) for row in findings["rows"]]
        body += ["<h2>Removed documents</h2>", *map(_removed, findings["removed"])] * bool(findings["removed"])
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>tokprep: {_text(Path(findings['folder']).name)}</title><style>{_STYLE}</style>"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([head, *body, "</html>\n"]), encoding="utf-8")


def _row(row: dict[str, Any], noun: str) -> str:
    parts = [f"<section><h3>{noun.capitalize()} {row['row']:,} <small>in {_text(row['file'])}</small></h3>"]
    for segment in row["segments"]:
        carried_on = f", from its token {segment['position']:,}" if segment["position"] else ""
        parts.append(_document(f"{segment['tokens']:,} tokens: {segment['origin']}{carried_on}", segment))
    return "".join(parts) + _passage(row.get("text")) + "</section>"


def _removed(example: dict[str, Any]) -> str:
    matched = f", {example['matched']}" * bool(example["matched"])
    return _document(f"{example['transform']}: {example['origin']}: {example['reason']}{matched}", example)


def _document(heading: str, found: dict[str, Any]) -> str:
    about = "<br>".join(map(_text, [heading, *field_lines(found["kept"])]))
    return f'<div class="segment"><small>{about}</small>{_passage(found["text"], found.get("stretches"))}</div>'


def _passage(text: str | None, stretches: Sequence[dict[str, Any]] | None = None) -> str:
    if text is None:
        return ""
    parts = [
        ("<mark>{}</mark>" if one["trained"] else "{}").format("\n".join(map(_text, one["text"].split("\n"))))
        for one in stretches or [{"trained": False, "text": text}]
    ]
    return f'<pre dir="auto">\n{"".join(parts)}</pre>'


def _text(value: object) -> str:
    return escape(visible(str(value)))


def _bars(labels: list[str], heights: Sequence[float], across: str, up: str) -> str:
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise TokprepError("report= needs matplotlib. Install it with: pip install matplotlib") from None
    with matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9, "svg.hashsalt": up}):
        figure = Figure(figsize=(9, 2.6), layout="constrained")
        axes = figure.subplots()
        bars = axes.bar(range(len(labels)), heights, tick_label=labels, color="#3b6ea5", width=0.7)
        axes.bar_label(bars, [short(height) for height in heights])
        axes.set(xlabel=across, ylabel=up)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(
            svg := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return svg.getvalue()[svg.getvalue().index("<svg") :]
