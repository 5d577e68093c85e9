"""Where each stage of a partition stands. From a checkpoint, the stages go on as if they had never stopped."""

import msgspec

Cursor = tuple[int, int, int]
"""An input, a piece of it, and the ordinal of that unit's first entry that was not consumed."""

Counts = dict[str, int]
SPLITS = ("train", "val")


class ReaderState(msgspec.Struct, omit_defaults=True):
    cursor: Cursor | None = None
    digest: int = 0  # of the cursor's unit, up to the cursor
    # The last entry's record, what was added to the worker's number to get it, and from where it counts.
    record: int = 0
    base: int = 0
    after_byte: int = 0
    counts: Counts = {}


class StreamState(msgspec.Struct, omit_defaults=True):
    """A stage with windows reads again from `reader`, and leaves out as many documents as it had handed on."""

    reader: ReaderState = msgspec.field(default_factory=ReaderState)
    handed_on: int | None = None  # by the shuffle
    cleaned: int | None = None  # by the cleaner, when the shuffle's window began


class Consumed(msgspec.Struct, omit_defaults=True):
    """What a source has handed over, so that a later start can tell whether that has changed."""

    front: Cursor | None = None
    ended: bool = False
    damaged: int = 0  # records that were skipped
    damage_bytes: int = 0  # how much counts of the work file that lists them
    removed: int = 0  # documents, by transforms
    removed_bytes: int = 0  # likewise
    notes: dict[str, dict[str, str]] = {}  # what the readers have told, by kind, and where each was first met
    # The two below hold only what is new since the checkpoint before.
    digests: list[tuple[int, int, int]] = []  # by unit; a later one replaces an earlier one
    damage: list[str] = []  # format 1 lists them here


class SourceState(msgspec.Struct, omit_defaults=True):
    epoch: int = 0
    tokens: int = 0  # consumed in all epochs, the held-out ones aside
    size: int | None = None  # the tokens of one epoch, once known
    ran_out: bool = False  # the mix goes on without it
    earlier_epochs: Counts = {}
    stream: StreamState = msgspec.field(default_factory=StreamState)


class BudgetState(msgspec.Struct):
    taken: list[int]  # tokens, by source
    closed: bool = False


class Extent(msgspec.Struct, frozen=True):
    """How much of a raw shard counts."""

    split: str
    number: int = 0
    length: int = 0
    segments: int = 0
    kept_bytes: int = 0


class ShardsState(msgspec.Struct):
    open_shard: Extent
    written: int = 0  # ids, with padding
    dropped: Counts = {}
    added: int = 0  # tokens that a user's packer made


class Report(msgspec.Struct, kw_only=True):
    """How a partition's reading ended."""

    counts: list[Counts]  # by source
    sizes: list[int | None]  # the training tokens in each source whose end was reached
    stopped_by: str | None


class Checkpoint(msgspec.Struct, tag="checkpoint", kw_only=True):
    sources: list[SourceState]
    consumed: list[Consumed]  # by source
    budgets: dict[str, BudgetState]  # by split
    shards: dict[str, ShardsState] = {}
    closed: list[Extent] = []  # since the checkpoint before
    owners: dict[int, int] = {}  # how many bytes count of each log of owners, by its transform's number
    report: Report | None = None  # only in the last

    @classmethod
    def first(cls, sources: int, splits: list[str]) -> "Checkpoint":
        return cls(
            sources=[SourceState() for _ in range(sources)],
            consumed=[Consumed() for _ in range(sources)],
            budgets={split: BudgetState([0] * sources) for split in splits},
            shards={split: ShardsState(Extent(split)) for split in splits},
        )


def over_epochs(earlier: Counts, current: Counts) -> Counts:
    """Records are counted in the first epoch; tokens and text in all."""
    totals = {key: earlier.get(key, 0) + current.get(key, 0) for key in ("tokens", "text_bytes", "overflow")}
    return (earlier or current) | totals
