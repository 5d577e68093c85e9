"""Reading units, and collecting their records into chunks of text."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest

import msgspec
import numpy as np
import xxhash

from tokprep.inputs import REPLACED, Input, Note, Records
from tokprep.pipeline.reads import Position, Read
from tokprep.spec.resolved import ResolvedSource
from tokprep.tables import ENTRY, Array, Status, count_up
from tokprep.units import UnitId

CHUNK_BYTES = 4 << 20
CHUNK_ENTRIES = 25_000
_SMALL_FILE_BYTES = 256 << 10


class Remarks(msgspec.Struct):
    """What the readers say of a table's entries, by place. Each comes after the noun that the entry's number counts."""

    causes: dict[int, tuple[str, str]] = {}  # of damage
    notes: list[tuple[int, str, Note]] = []  # in order

    def moved(self, by: int) -> "Remarks":
        """Those that would come before the first entry are left out."""
        return Remarks(
            {place + by: cause for place, cause in self.causes.items() if place + by >= 0},
            [(place + by, noun, note) for place, noun, note in self.notes if place + by >= 0],
        )

    def __add__(self, later: "Remarks") -> "Remarks":
        return Remarks(self.causes | later.causes, self.notes + later.notes)

    @property
    def tell_of_damage(self) -> bool:
        return bool(self.causes) or any(note == REPLACED for _, _, note in self.notes)


EntryId = tuple[int, int, int]
"""An input, a piece of it, and an ordinal in that."""


class ChunkInfo(msgspec.Struct):
    entries: int
    remarks: Remarks
    reached_bytes: int  # of its read's input
    end: Position
    kept: dict[EntryId, bytes] = {}  # lines of JSON, until the chunk is stored


@dataclass
class Texts:
    """A chunk before the tokenizer."""

    texts: list[bytes]
    table: Array
    info: ChunkInfo


def read_texts(
    source: ResolvedSource, inputs: Sequence[Input], read: Read, start: Position, chunk_bytes: int
) -> Iterator[Texts]:
    """Only small files share a chunk. The last chunk, which may be empty, ends at the read's end."""
    units = [read.share.unit(inputs, unit_id) for unit_id in read.units]
    is_small = [unit.input.size <= min(read.share.stride, _SMALL_FILE_BYTES) for unit in units]
    chunk, done_bytes = _Chunk(), sum(unit.size for unit in units[: start[0]])
    for place, unit in enumerate(units[start[0] :], start[0]):
        ordinal = 0
        for records in source.read(unit):
            first = max(start[1] - ordinal, 0) if place == start[0] else 0
            while first < len(records.texts):
                first = chunk.add(records, read.units[place], unit.start, ordinal, first, chunk_bytes)
                # Damage that ends the job is handed on at once, as what follows it may take long to read.
                if chunk.is_full(chunk_bytes) or (chunk.remarks.causes and not source.skips_damage):
                    reached = done_bytes + min(max(records.position - unit.start, 0), unit.size)
                    yield chunk.finish(reached, (place, ordinal + first))
                    chunk = _Chunk()
            ordinal += len(records.texts)
        done_bytes += unit.size
        if place + 1 == len(units) or not (is_small[place] and is_small[place + 1]):
            yield chunk.finish(done_bytes, (place + 1, 0))
            chunk = _Chunk()


@dataclass
class _Chunk:
    """Records in plain lists, so that a small file costs no array operations of its own."""

    texts: list[bytes] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    statuses: dict[int, Status] = field(default_factory=dict)
    remarks: Remarks = field(default_factory=Remarks)
    noted: set[Note] = field(default_factory=set)
    runs: list[tuple[int, int, int, int, int]] = field(default_factory=list)
    carries_on: list[int] = field(default_factory=list)
    kept: dict[EntryId, bytes] = field(default_factory=dict)
    size: int = 0

    def is_full(self, chunk_bytes: int) -> bool:
        return self.size >= chunk_bytes or len(self.texts) >= CHUNK_ENTRIES

    def add(self, records: Records, unit_id: UnitId, unit_start: int, ordinal: int, first: int, limit: int) -> int:
        """Take texts from `first` on until the chunk is full, and give the place of the first that is left."""
        texts = records.texts[first : first + CHUNK_ENTRIES - len(self.texts)]
        lines = records.kept[first : first + len(texts)] if records.kept else []
        if (size := sum(map(len, texts)) + sum(map(len, lines))) > limit - self.size:
            sizes = list(accumulate(len(text) + len(line) for text, line in zip_longest(texts, lines, fillvalue=b"")))
            del texts[bisect_left(sizes, limit - self.size) + 1 :]
            size = sizes[len(texts) - 1]
        stop, shift = first + len(texts), len(self.texts) - first
        numbers = records.numbers or range(ordinal + 1, ordinal + 1 + len(records.texts))
        for place, (status, cause) in records.skips.items():
            if first <= place < stop:
                self.statuses[shift + place] = status
                if status == Status.DAMAGED:
                    self.remarks.causes[shift + place] = records.noun, cause
        for place, note in sorted(records.notes, key=lambda pair: pair[0]):
            if first <= place < stop and (
                note == REPLACED or note not in self.noted
            ):  # of the others, the first counts
                self.noted.add(note)
                self.remarks.notes.append((shift + place, records.noun, note))
        if first and numbers[first] == numbers[first - 1]:
            self.carries_on.append(len(self.texts))
        self.runs.append((*unit_id, unit_start * records.from_unit_start, ordinal + first, len(texts)))
        self.kept.update(((*unit_id, number), line) for number, line in enumerate(lines[: len(texts)], ordinal + first))
        self.texts += texts
        self.numbers += numbers[first:stop]
        self.size += size
        return stop

    def finish(self, reached_bytes: int, end: Position) -> Texts:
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
        table["status"] = np.where(table["text_bytes"], Status.KEPT, Status.EMPTY)
        table["status"][list(self.statuses)] = list(self.statuses.values())
        return Texts(self.texts, table, ChunkInfo(total, self.remarks, reached_bytes, end, self.kept))
