"""Reading a task's units, and gathering their records into chunks of text."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import xxhash

from tokprep.batch import ENTRY, Array, Fate, count_up
from tokprep.building.setup import Setup
from tokprep.ordering.units import Share, UnitId
from tokprep.runtime.chunk import Note
from tokprep.sources import Records, Tokens, Unit

CHUNK_BYTES = 4 << 20
CHUNK_ENTRIES = 50_000

Start = tuple[int, int]
"""A place in a task: which of its units, and the ordinal in it."""


@dataclass(frozen=True)
class Task:
    """One piece of a large input, or a run of small inputs."""

    source: int
    share: Share
    units: list[UnitId]
    first_ordinal: int = 0
    epoch: int = 0


@dataclass
class Texts:
    """A chunk before the tokenizer."""

    texts: list[bytes]
    table: Array
    note: Note


def read_task(setup: Setup, task: Task, start: Start) -> Iterator[Texts]:
    """The last of these, which may be empty, has no `resume_at`."""
    gathered, done_bytes = _Gathered(), 0
    limit = CHUNK_BYTES // 8 if setup.encoder.why_slow and not setup.is_tokenized(task.source) else CHUNK_BYTES
    for place, unit_id in enumerate(task.units):
        unit = task.share.unit(setup.plan.inputs, unit_id)
        size, ordinal = min(unit.end, unit.input.size) - unit.start, 0
        for records in read_unit(setup, task.source, unit) if place >= start[0] else ():
            skip = max(start[1] - ordinal, 0) if place == start[0] else 0
            gathered.add(records, unit_id, unit.start, ordinal, skip)
            ordinal += len(records.texts)
            # Damage is handed on at once: it may end the job, and what follows it may take long to read.
            if gathered.size >= limit or len(gathered.texts) >= CHUNK_ENTRIES or gathered.causes:
                reached = done_bytes + min(max(records.position - unit.start, 0), size)
                yield gathered.finish(reached, (place, ordinal))
                gathered = _Gathered()
        done_bytes += size
    yield gathered.finish(done_bytes, None)


def read_unit(setup: Setup, source: int, unit: Unit) -> Iterator[Records]:
    stage = setup.sources[source].source
    if isinstance(stage, Tokens):
        return stage.read_ids(unit, setup.encoder.resolved.facts, file_by_file=setup.job.per_file)
    return stage.read(unit)


@dataclass
class _Gathered:
    """Records in plain lists, so that a small file costs no array operations of its own."""

    texts: list[bytes] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    fates: dict[int, Fate] = field(default_factory=dict)
    causes: dict[int, tuple[str, str]] = field(default_factory=dict)
    runs: list[tuple[int, int, int, int, int]] = field(default_factory=list)
    carries_on: list[int] = field(default_factory=list)
    size: int = 0

    def add(self, records: Records, unit_id: UnitId, unit_start: int, ordinal: int, skip: int) -> None:
        if (count := len(records.texts) - skip) <= 0:
            return
        numbers = records.numbers or range(ordinal + 1, ordinal + 1 + len(records.texts))
        shift = len(self.texts) - skip
        for place, (fate, cause) in records.skips.items():
            if place >= skip:
                self.fates[shift + place] = fate
                if fate == Fate.DAMAGED:
                    self.causes[shift + place] = records.noun, cause
        if skip and numbers[skip] == numbers[skip - 1]:
            self.carries_on.append(len(self.texts))
        self.runs.append((*unit_id, unit_start * records.from_unit_start, ordinal + skip, count))
        self.texts += records.texts[skip:]
        self.numbers += numbers[skip:]
        self.size += sum(map(len, records.texts[skip:]))

    def finish(self, consumed: int, resume_at: Start | None) -> Texts:
        total = len(self.texts)
        table = np.zeros(total, ENTRY)
        *columns, counts = np.array(self.runs, np.int64).reshape(-1, 5).T
        for name, column in zip(("input", "piece", "after_byte", "ordinal"), columns, strict=True):
            table[name] = np.repeat(column, counts)
        within = count_up(counts)
        table["ordinal"] += within.astype(np.uint64)
        table["record"] = numbers = np.array(self.numbers, np.int64)
        table["opens_record"] = (within == 0) | (np.diff(numbers, prepend=0) != 0)
        table["opens_record"][self.carries_on] = False
        table["hash"] = np.fromiter(map(xxhash.xxh3_64_intdigest, self.texts), np.uint64, total)
        table["text_bytes"] = np.fromiter(map(len, self.texts), np.int64, total)
        table["fate"] = np.where(table["text_bytes"], Fate.KEPT, Fate.EMPTY)
        table["fate"][list(self.fates)] = list(self.fates.values())
        return Texts(self.texts, table, Note(causes=self.causes, consumed=consumed, resume_at=resume_at))
