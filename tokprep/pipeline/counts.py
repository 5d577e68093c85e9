"""The keys under which a source's records are counted, and what the counts tell a user whose source gave nothing."""

from collections.abc import Mapping

import numpy as np

from tokprep.output.checkpoint import Counts
from tokprep.tables import Array, Status

_USUAL = (Status.NULL, Status.EMPTY, Status.FILTERED, Status.DAMAGED, Status.HEADER)
_RARE = (Status.UNTRAINED, Status.TOO_LONG, Status.HELD_OUT, Status.EARLIER)

SKIPS = {status: status.name.lower() for status in _USUAL}
"""The reasons for skipping a record that every manifest lists."""

RARE_SKIPS = {status: status.name.lower() for status in _RARE}
"""The reasons that a manifest lists only if they occur."""

REMOVED = "removed by "
CHANGED = "changed by "
"""Followed by a transform's name, each of these two is a key too."""

SCORE_BINS = 50
"""A transform's scores from 0 to 1 are counted in this many equal bins."""

_RULE = "rule of "

_REMEDIES = {
    "null": "Check source.text_key.",
    "empty": "Check source.text_key.",
    "header": "Check source.path.",
    "filtered": "Check source.where.",
    "damaged": "To see what is wrong with them, set source.on_error=fail.",
    "untrained": "Check that the conversations have replies, or set source.train_on=all.",
    "too_long": "Raise seq_len, or set packer.overflow to truncate or split.",
    "held_out": "Lower val_fraction and add overwrite=true.",
    "earlier": "The outputs in after have used them up. Add input that those have not read, or leave one out of after.",
}


def count_entries(table: Array) -> Counts:
    """Count a table's records, documents and tokens, and its skipped entries by reason."""
    by_status = np.bincount(table["status"], minlength=len(Status)).tolist()
    rare = {name: by_status[status] for status, name in RARE_SKIPS.items()}
    if "overflow" in (table.dtype.names or ()):
        rare["overflow"] = int(table["overflow"].sum(dtype=np.int64))
        rare["truncated"] = int(np.count_nonzero(table["overflow"][table["length"] > 0]))
    rare["held_out_tokens"] = int(table["length"][table["held_out"]].sum())
    return {name: count for name, count in rare.items() if count} | {
        "records": int(np.count_nonzero(opens_record(table))),
        "documents": by_status[Status.KEPT],
        "tokens": int(table["length"].sum()),
        "text_bytes": int(table["text_bytes"].sum(dtype=np.int64)),
        "special_text": int(np.count_nonzero(table["special_text"])),
        **{name: by_status[status] for status, name in SKIPS.items()},
    }


def rule_key(transform: str, rule: str) -> str:
    """Return the key that counts the documents which a transform has removed by one rule."""
    return f"{_RULE}{transform}: {rule}"


def counts_by_rule(counts: Mapping[str, int], transform: str) -> dict[str, int]:
    """Return how many documents each rule of a transform has removed, the most first."""
    prefix = rule_key(transform, "")
    by_rule = [(key.removeprefix(prefix), count) for key, count in counts.items() if key.startswith(prefix)]
    return dict(sorted(by_rule, key=lambda item: (-item[1], item[0])))


def score_key(transform: str, number: int) -> str:
    """Return the key that counts a transform's scores in the bin with this number."""
    return f"scores of {transform}: {number}"


def score_histogram(scores: Array, weights: Array | None = None) -> Array:
    return np.bincount(np.minimum(scores * SCORE_BINS, SCORE_BINS - 1).astype(np.int64), weights, SCORE_BINS)


def opens_record(table: Array) -> Array:
    """Return which entries count as a record. A blank line and a header do not, nor does a record's second text."""
    return table["opens_record"] & (table["status"] != Status.BLANK) & (table["status"] != Status.HEADER)


def explain_no_tokens(counts: Mapping[str, int]) -> str:
    """Say what became of the records of a source that gave no training tokens, and what to do about the main cause.

    >>> explain_no_tokens({"records": 9, "empty": 1, "removed by length": 8})
    '9 records were read (1 empty, 8 removed by length). Loosen transform.length, or leave it out.'
    """
    losses = {key: counts[key] for key in (*SKIPS.values(), *RARE_SKIPS.values()) if counts.get(key)}
    losses |= {key: count for key, count in counts.items() if key.startswith(REMOVED) and count}
    summary = f"{counts.get('records', 0):,} records were read"
    if losses:
        summary += f" ({', '.join(f'{count:,} {key}' for key, count in losses.items())})"
    if counts.get("held_out_tokens"):
        return f"{summary}, and all documents were held out for validation. {_REMEDIES['held_out']}"
    if not losses:
        return f"{summary}. Check source.path."
    main_cause = max(losses, key=losses.__getitem__)
    if main_cause.startswith(REMOVED):
        transform = main_cause.removeprefix(REMOVED)
        main_rule = "".join(f", which removed most by {rule}" for rule in list(counts_by_rule(counts, transform))[:1])
        return f"{summary}. Loosen transform.{transform}{main_rule}, or leave it out."
    return f"{summary}. {_REMEDIES[main_cause]}"
