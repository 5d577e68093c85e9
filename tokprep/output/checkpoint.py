"""A checkpoint says where each stage of a partition stands. From it, the stages go on as if they had never stopped."""

from functools import reduce
from typing import Any, NamedTuple

import msgspec

Counts = dict[str, int]

SPLITS = ("train", "val")


class Cursor(NamedTuple):
    """The position of a source's first entry that was not consumed. It is stored as an array of three numbers."""

    input: int
    piece: int  # The index of a unit among those of the input.
    ordinal: int  # The index of the entry in that unit.

    @property
    def unit_id(self) -> tuple[int, int]:
        return self.input, self.piece


class ReaderState(msgspec.Struct, omit_defaults=True):
    """Where the reader of one pass over a source stands."""

    cursor: Cursor | None = None
    digest: int = 0  # The digest of the cursor's unit, up to the cursor.
    record: int = 0  # The line number of the last entry.
    base: int = 0  # What was added to the worker's line number to get `record`.
    after_byte: int = 0  # The byte from which `record` counts.
    counts: Counts = {}


class StreamState(msgspec.Struct, omit_defaults=True):
    """Where a source's stream stands.

    The cleaner and the shuffle work on a window of documents at a time. To resume, each reads its window again from
    `reader`, and leaves out as many documents as it had already yielded.
    """

    reader: ReaderState = msgspec.field(default_factory=ReaderState)
    handed_on: int | None = None  # The documents that the shuffle has yielded of its window.
    cleaned: int | None = None  # The documents that the cleaner had yielded when the shuffle's window began.


class Consumed(msgspec.Struct, omit_defaults=True):
    """What a partition has consumed of a source, so that a later start can tell whether that has changed."""

    front: Cursor | None = None  # The furthest that the reader has come.
    ended: bool = False  # Whether the reader has reached the source's end.
    damaged: int = 0  # The records that were skipped as damaged.
    damage_bytes: int = 0  # The committed length of their list.
    removed: int = 0  # The documents that transforms have removed.
    removed_bytes: int = 0  # The committed length of their list.
    notes: dict[str, dict[str, str]] = {}  # The readers' notes by kind, each with where it was first met.
    # The two fields below hold only what is new since the checkpoint before.
    digests: list[tuple[int, int, int]] = []  # An input, a piece, and that unit's digest. A later one wins.
    damage: list[str] = []  # Format 1 lists the damaged records here.


class SourceState(msgspec.Struct, omit_defaults=True):
    """Where a source stands in the mix."""

    epoch: int = 0
    tokens: int = 0  # Consumed in all epochs, without those that are held out.
    size: int | None = None  # The tokens of one epoch, once that is known.
    ran_out: bool = False  # The mix goes on without it.
    earlier_epochs: Counts = {}
    stream: StreamState = msgspec.field(default_factory=StreamState)


class SavedSort(msgspec.Struct):
    """Where the latest snapshot of a global shuffle's pass over a source is. See `ordering/saved_sorts.py`."""

    source: int
    epoch: int
    folder: str
    snapshot: str  # The name of its file.


class BudgetState(msgspec.Struct):
    """How much a split has taken from the mix."""

    taken: list[int]  # Tokens, by source.
    closed: bool = False


class Extent(msgspec.Struct, frozen=True):
    """A raw shard, and how much of it is committed."""

    split: str
    number: int = 0
    length: int = 0  # In ids.
    segments: int = 0
    kept_bytes: int = 0


class ShardsState(msgspec.Struct):
    """How far the shards of a split are written."""

    open_shard: Extent
    written: int = 0  # Ids, with padding.
    dropped: Counts = {}  # Tokens, by reason.
    added: int = 0  # Tokens that a user's packer has made.


class Report(msgspec.Struct, kw_only=True):
    """How a partition's reading ended."""

    counts: list[Counts]  # By source.
    sizes: list[int | None]  # The training tokens in each source whose end was reached.
    stopped_by: str | None  # The limit that cut the sources short.


class Checkpoint(msgspec.Struct, tag="checkpoint", kw_only=True):
    """A line of the journal with the state of every stage of a partition, from which a job can resume.

    Each list by source has an item for each of the partition's `source_numbers`.
    """

    sources: list[SourceState]
    consumed: list[Consumed]  # By source.
    budgets: dict[str, BudgetState]  # By split.
    shards: dict[str, ShardsState] = {}  # By split.
    closed: list[Extent] = []  # The shards that became full since the checkpoint before.
    owners: dict[int, int] = {}  # The committed length of each log of dedup's keys, by its transform's number.
    sorts: list[SavedSort] = []
    report: Report | None = None  # Only the last checkpoint has one.

    @classmethod
    def first(cls, sources: int, splits: list[str]) -> "Checkpoint":
        """Return the state before anything is read."""
        return cls(
            sources=[SourceState() for _ in range(sources)],
            consumed=[Consumed() for _ in range(sources)],
            budgets={split: BudgetState([0] * sources) for split in splits},
            shards={split: ShardsState(Extent(split)) for split in splits},
        )

    @property
    def open_shards(self) -> list[Extent]:
        return [state.open_shard for state in self.shards.values()]


def over_epochs(earlier: Counts, current: Counts) -> Counts:
    """Combine the counts of a source's epochs. Tokens and text add up, and all else is counted in the first epoch."""
    totals = {key: earlier.get(key, 0) + current.get(key, 0) for key in ("tokens", "text_bytes", "overflow")}
    return (earlier or current) | totals


class Format1Checkpoint(msgspec.Struct, tag="Checkpoint"):
    """A checkpoint as format 1 stored it. It is converted as soon as it is read."""

    streams: list[tuple[list[Counts], tuple[int, int, int | None, bool, Any]]]
    lanes: dict[str, dict[str, Any]]
    closed: list[Extent]
    ledgers: list[dict[str, Any]]
    report: dict[str, Any] | None = None

    def convert(self) -> Checkpoint:
        sources = [
            SourceState(epoch, tokens, size, ran_out, reduce(over_epochs, epoch_counts, {}), _convert_stream(stream))
            for epoch_counts, (epoch, tokens, size, ran_out, stream) in self.streams
        ]
        return Checkpoint(
            sources=sources,
            consumed=[_convert_renaming(ledger, Consumed, "damage_count", "damaged") for ledger in self.ledgers],
            budgets=msgspec.convert(self.lanes, dict[str, BudgetState]),
            shards=msgspec.convert(self.lanes, dict[str, ShardsState]),
            closed=self.closed,
            report=_convert_renaming(self.report, Report, "tallies", "counts") if self.report else None,
        )


def _convert_stream(state: Any) -> StreamState:
    """Convert the state of a source's stream from format 1, in which its shape tells the kind of shuffle."""
    match state:
        case [start, handed_on, bool(has_window)]:  # A window shuffle.
            return StreamState(_convert_stream(start).reader, handed_on if has_window else None)
        case [_, _, handed_on]:  # A global shuffle. Its sorted runs are of no use now.
            return StreamState(handed_on=handed_on or None)
    return StreamState(_convert_renaming(state or {}, ReaderState, "tally", "counts"))


def _convert_renaming(fields: dict[str, Any], struct: Any, old_name: str, new_name: str) -> Any:
    """Build a struct from stored fields, one of which has had its name changed since."""
    return msgspec.convert({new_name if name == old_name else name: value for name, value in fields.items()}, struct)
