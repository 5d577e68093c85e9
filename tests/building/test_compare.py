"""`compare` on a table of stored outputs and jobs. No worker runs: each output's plan and journal are written here."""

from pathlib import Path

import msgspec
import pytest

from tests.support import job, write
from tokprep.building.compare import Kind, compare
from tokprep.building.planning import plan_job
from tokprep.building.stored import Conflict, Stored
from tokprep.job import store_of
from tokprep.output.checkpoint import Extent, Report
from tokprep.output.journal import Finished, encode

TAKEN_TOKENS = 500


def store_output(state, **settings):
    """Write what a build would have left: only a plan, or also a journal with a shard, or also a manifest."""
    begun = job("data", **settings)
    resolved = plan_job(begun, store_of(begun))
    write("out/.tokprep/plan.json", msgspec.json.encode(resolved.plan))
    if state == "planned":
        return
    checkpoint = resolved.partitions[0].first_checkpoint()
    checkpoint.budgets["train"].taken = [TAKEN_TOKENS]
    checkpoint.closed = [Extent("train", 0, TAKEN_TOKENS)]
    lines = [checkpoint]
    if state == "finished":
        stopped_by = "max_tokens" if settings.get("max_tokens") == TAKEN_TOKENS else None
        checkpoint.report = Report(counts=[{}], sizes=[None], stopped_by=stopped_by)
        lines.append(Finished())
        write("out/manifest.json", b"{}")
    write("out/.tokprep/0/journal", encode(lines))


LIMITED = {"max_tokens": 1000}
AT_LIMIT = {"max_tokens": TAKEN_TOKENS}
GROW = {"grow": True}
CASES = [
    # The stored state and settings; the job's settings; whether there is a new file; the change or the conflict.
    (None, {}, {}, False, Kind.NEW),
    ("planned", {}, {"seed": 1}, False, Kind.NEW),
    ("begun", {}, {}, False, Kind.RESUME),
    ("finished", {}, GROW, False, Kind.RESUME),
    ("finished", {}, {"seed": 1, "overwrite": True}, False, Kind.OVERWRITE),
    ("begun", {}, {"seed": 1}, False, "seed was 42 and is now 1. Undo that"),
    ("begun", {}, {"seed": 1} | GROW, False, "grow=true takes only higher limits and new files"),
    ("finished", AT_LIMIT, LIMITED, False, "Add to it with grow=true"),
    ("finished", AT_LIMIT, LIMITED | GROW, False, Kind.CHANGE_LIMITS),
    ("finished", AT_LIMIT, GROW, False, Kind.CHANGE_LIMITS),
    ("finished", LIMITED, {"max_tokens": 700} | GROW, False, "takes only higher limits"),
    ("begun", LIMITED, {"max_tokens": 700}, False, Kind.CHANGE_LIMITS),
    ("begun", LIMITED, {"max_tokens": 300}, False, "already written more .* Remove the surplus with grow=true"),
    ("begun", LIMITED, {"max_tokens": 300} | GROW, False, Kind.CHANGE_LIMITS),
    ("finished", {}, {}, True, r"b\.jsonl\. Add them with grow=true\. Otherwise, move them away"),
    ("finished", {}, GROW, True, Kind.ADD_INPUTS),
    ("finished", AT_LIMIT, AT_LIMIT, True, "Add them with grow=true and a higher limit"),
    ("finished", AT_LIMIT, AT_LIMIT | GROW, True, Kind.RESUME),
    ("begun", {}, GROW, True, Kind.RESUME),
    ("begun", {"per_file": True}, {"per_file": True}, True, Kind.ADD_INPUTS),
]


@pytest.mark.parametrize(("state", "then", "now", "has_new_file", "expected"), CASES, ids=str)
def test_compare_gives_the_change_and_writes_nothing(state, then, now, has_new_file, expected):
    write("data/a.jsonl", ["a"])
    if state:
        store_output(state, **then)
    if has_new_file:
        write("data/b.jsonl", ["b"])
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    wanted = job("data", **now)
    if isinstance(expected, Kind):
        assert compare(Stored(store_of(wanted)), wanted).kind is expected
    else:
        with pytest.raises(Conflict, match=expected):
            compare(Stored(store_of(wanted)), wanted)
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before
