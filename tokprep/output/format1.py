"""The checkpoints that format 1 journals hold, read as today's."""

from functools import reduce
from typing import Any

import msgspec

from tokprep.output import checkpoint as today


class Checkpoint(msgspec.Struct, tag=True):
    streams: list[tuple[list[today.Counts], tuple[int, int, int | None, bool, Any]]]
    lanes: dict[str, dict[str, Any]]
    closed: list[today.Extent]
    ledgers: list[dict[str, Any]]
    report: dict[str, Any] | None = None

    def convert(self) -> today.Checkpoint:
        sources = [
            today.SourceState(epoch, tokens, size, ran_out, reduce(today.over_epochs, epochs, {}), _stream(stream))
            for epochs, (epoch, tokens, size, ran_out, stream) in self.streams
        ]
        return today.Checkpoint(
            sources=sources,
            consumed=[_renamed(one, today.Consumed, "damage_count", "damaged") for one in self.ledgers],
            budgets=msgspec.convert(self.lanes, dict[str, today.BudgetState]),
            shards=msgspec.convert(self.lanes, dict[str, today.ShardsState]),
            closed=self.closed,
            report=_renamed(self.report, today.Report, "tallies", "counts") if self.report else None,
        )


def _stream(state: Any) -> today.StreamState:
    match state:
        case [start, handed_on, bool(has_window)]:
            return today.StreamState(_stream(start).reader, handed_on if has_window else None)
        case [_, _, handed_on]:  # a global shuffle, whose runs are of no use now
            return today.StreamState(handed_on=handed_on or None)
    return today.StreamState(_renamed(state or {}, today.ReaderState, "tally", "counts"))


def _renamed(fields: dict[str, Any], kind: Any, old: str, new: str) -> Any:
    return msgspec.convert({new if name == old else name: value for name, value in fields.items()}, kind)
