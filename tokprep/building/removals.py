"""removed.log: a line of JSON for each document that a transform has removed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from tokprep.output import removed
from tokprep.output.journal import Journal
from tokprep.output.kept import NO_FIELDS
from tokprep.output.manifest import REMOVED
from tokprep.spec.resolved import ResolvedJob
from tokprep.storage import durable
from tokprep.transforms.duplicates import ByKeys


def write_removed_list(job: ResolvedJob, journals: list[Journal]) -> Path:
    """The caller holds the folder's lock."""
    encode = msgspec.json.Encoder().encode_lines
    with durable.writing(job.folder, REMOVED) as file:
        for journal in journals:
            for source, rows, fields in removed.listed(journal):
                file.write(encode(_lines(job, source, rows.tolist(), list(fields))))
    return job.folder / REMOVED


def _lines(job: ResolvedJob, source: int, rows: list[Any], fields: list[bytes]) -> Iterator[dict[str, Any]]:
    inputs, links = job.plan.inputs, job.transforms.chosen

    def place(number: int, record: int, after_byte: int) -> dict[str, Any]:
        return removed.place(inputs[number].path, record, after_byte)

    for (origin, number, match, owner), kept in zip(rows, fields, strict=True):
        _, name, transform, _ = links[number - 1]
        reason, matched = transform.explain(match)
        line = {"transform": name, "source": job.sources[source].name, **place(*origin), "reason": reason}
        if matched := place(*owner) if isinstance(transform, ByKeys) else matched:
            line["matched"] = matched
        if kept != NO_FIELDS:
            line["kept"] = msgspec.Raw(kept.strip())
        yield line
