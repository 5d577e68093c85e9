"""Reads units, and collects their records into *chunks*: the few megabytes that go to the tokenizer together."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, zip_longest
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from tokprep.inputs import REPLACED, Input, Note, Records, UnitId
from tokprep.jobspec.sources import ResolvedSource
from tokprep.pipeline.reads import BEGINNING, Position, Read
from tokprep.sizes import Sizes
from tokprep.tables import ENTRY, Array, Status, count_up
from tokprep.transforms.documents import RecordFields

EntryId = tuple[int, int, int]
"""An input, a piece of it, and an entry's ordinal in that unit."""


class Annotations(msgspec.Struct):
    """The damage and the notes that the readers report for a table's entries, by index.

    Each comes with a *noun*, such as "line" or "row", by which a message calls the record.
    """

    causes: dict[int, tuple[str, str]] = {}  # The noun and the cause of each damaged entry.
    notes: list[tuple[int, str, Note]] = []  # An index, a noun and a note, in order.

    def shifted(self, offset: int) -> "Annotations":
        """Add `offset` to each index, and leave out those that become negative."""
        return Annotations(
            {index + offset: cause for index, cause in self.causes.items() if index + offset >= 0},
            [(index + offset, noun, note) for index, noun, note in self.notes if index + offset >= 0],
        )

    def __add__(self, later: "Annotations") -> "Annotations":
        return Annotations(self.causes | later.causes, self.notes + later.notes)

    @property
    def depend_on_damage_rules(self) -> bool:
        """Whether other settings for damaged records would have given other entries."""
        return bool(self.causes) or any(note == REPLACED for _, _, note in self.notes)


class ChunkInfo(msgspec.Struct, rename={"annotations": "remarks"}):
    """What is known of a chunk beside its table. It is stored in the chunk's block."""

    entries: int
    annotations: Annotations
    reached_bytes: int  # How far into its read's input the chunk ends.
    end: Position
    kept: dict[EntryId, bytes] = {}  # The kept fields as lines of JSON, until the chunk is put into a block.


class Portion(NamedTuple):
    """Consecutive batches of one unit, as they come from `ResolvedSource.cut`."""

    start: Position
    batches: Iterable[Records]
    ends_unit: bool = True


@dataclass
class TextChunk:
    """A chunk before the tokenizer. It has a text and an entry for each record, even for one that is skipped."""

    texts: list[bytes]
    table: Array
    info: ChunkInfo
    fields: RecordFields
    unread: Portion | None = None  # The rest of the unit, if the reading has stopped here to leave that to others.


def read_texts(
    source: ResolvedSource,
    inputs: Sequence[Input],
    read: Read,
    start: Position,
    sizes: Sizes,
    should_share: Callable[[], bool] = lambda: False,
) -> Iterator[TextChunk]:
    """Yield the chunks of a read from `start` on. The last one ends at the read's end, and may be empty.

    Within a large unit, the reading stops as soon as `should_share` says so. The last chunk then has `unread`.
    Only small files share a chunk. So a large file's chunks can serve any read, which the cache relies on.
    """
    chunker = _Chunker(source, inputs, read, sizes)
    for index in range(start.unit, len(read.units)):
        whole_unit = Portion(Position(index, 0), source.cut(chunker.units[index]))
        resume_at = start.ordinal if index == start.unit else 0
        for chunk in chunker.add(whole_unit, resume_at, should_share):
            yield chunk
            if chunk.unread:
                return
        if not (chunker.is_small(index) and chunker.is_small(index + 1)):
            yield chunker.finish_unit(index)


def read_portion(
    source: ResolvedSource, inputs: Sequence[Input], read: Read, portion: Portion, sizes: Sizes
) -> Iterator[TextChunk]:
    """Yield the chunks of a portion that another worker has cut."""
    chunker = _Chunker(source, inputs, read, sizes)
    yield from chunker.add(portion, portion.start.ordinal, should_share=lambda: False)
    if portion.ends_unit:
        yield chunker.finish_unit(portion.start.unit)
    elif not chunker.is_empty:
        yield chunker.finish()


class _Chunker:
    """Parses the batches of a read's units, and divides their records into chunks."""

    def __init__(self, source: ResolvedSource, inputs: Sequence[Input], read: Read, sizes: Sizes) -> None:
        self.units = [read.share.unit(inputs, unit_id) for unit_id in read.units]
        self._source = source
        self._unit_ids = read.units
        self._sizes = sizes
        self._small_bytes = min(read.share.stride, sizes.small_file_bytes)
        self._bytes_before = [0, *accumulate(unit.size for unit in self.units)]
        self._builder = _ChunkBuilder(sizes)
        self._end = BEGINNING  # These two say how far the records in the builder reach.
        self._reached_bytes = 0

    @property
    def is_empty(self) -> bool:
        return self._builder.is_empty

    def is_small(self, index: int) -> bool:
        """Tell whether the read has a unit with this index, and that is a small file."""
        return index < len(self.units) and self.units[index].input.size <= self._small_bytes

    def add(self, portion: Portion, resume_at: int, should_share: Callable[[], bool]) -> Iterator[TextChunk]:
        """Take a portion's records from the ordinal `resume_at` on, and yield the chunks that they fill.

        If `should_share` says so, stop early, and give the batches that are still to come to the last chunk.
        """
        index, ordinal = portion.start  # `ordinal` is that of the current batch's first text.
        unit = self.units[index]
        batches = iter(portion.batches)
        for records in map(self._source.parse, batches):
            taken = max(resume_at - ordinal, 0)  # The index of the next text to take.
            while taken < len(records.texts):
                taken = self._builder.add(records, taken, self._unit_ids[index], unit.start, ordinal)
                self._end = Position(index, ordinal + taken)
                self._reached_bytes = self._bytes_before[index] + min(max(records.position - unit.start, 0), unit.size)
                if taken == len(records.texts) and self._is_long(index, records.position) and should_share():
                    yield replace(self.finish(), unread=Portion(self._end, batches))
                    return
                # Damage that ends the job is reported at once, as what follows it may take long to read.
                if self._builder.is_full or (self._builder.annotations.causes and not self._source.skips_damage):
                    yield self.finish()
            ordinal += len(records.texts)

    def finish(self) -> TextChunk:
        """Return a chunk of the records that were taken since the last one."""
        chunk = self._builder.finish(self._reached_bytes, self._end)
        self._builder = _ChunkBuilder(self._sizes)
        return chunk

    def finish_unit(self, index: int) -> TextChunk:
        """Return the chunk with which a unit ends. It may be empty."""
        self._end = Position(index + 1, 0)
        self._reached_bytes = self._bytes_before[index + 1]
        return self.finish()

    def _is_long(self, index: int, position: int) -> bool:
        """Tell whether a unit may be worth sharing, given the byte that its reader has reached.

        A file that is `splittable` by its name may still turn out to be one unit, such as a JSON array. Its reader then
        goes far past the unit's end.
        """
        unit = self.units[index]
        is_whole_file = not unit.input.splittable or position > unit.end + unit.size
        return is_whole_file and not self.is_small(index)


class _Run(NamedTuple):
    """Consecutive entries of one unit. All fields but `length` are columns of the table."""

    input: int
    piece: int
    after_byte: int
    ordinal: int  # Of the first entry.
    length: int


class _ChunkBuilder:
    """Collects records in plain lists, so that a small file costs no array operations of its own."""

    def __init__(self, sizes: Sizes) -> None:
        self.annotations = Annotations()
        self._sizes = sizes
        self._texts: list[bytes] = []
        self._bytes = 0
        self._record_numbers: list[int] = []
        self._statuses: dict[int, Status] = {}  # Of the skipped entries, by index.
        self._seen_notes: set[Note] = set()
        self._runs: list[_Run] = []
        self._runs_within_a_record: list[int] = []  # The first index of each run that continues the record before.
        self._kept: dict[EntryId, bytes] = {}
        self._kept_lines: list[bytes] = []
        self._paths: dict[int, str] = {}

    @property
    def is_empty(self) -> bool:
        return not self._texts

    @property
    def is_full(self) -> bool:
        return self._bytes >= self._sizes.chunk_bytes or len(self._texts) >= self._sizes.chunk_entries

    def add(self, records: Records, first: int, unit_id: UnitId, unit_start: int, ordinal: int) -> int:
        """Take texts from index `first` on until the chunk is full, and return the index of the first that is left.

        `ordinal` is that of `records.texts[0]` in its unit.
        """
        count, size = self._fitting(records, first)
        stop = first + count
        numbers = records.numbers or range(ordinal + 1, ordinal + 1 + len(records.texts))
        self._add_annotations(records, first, stop)
        if first and numbers[first] == numbers[first - 1]:
            self._runs_within_a_record.append(len(self._texts))
        after_byte = unit_start if records.from_unit_start else 0
        self._runs.append(_Run(*unit_id, after_byte, ordinal=ordinal + first, length=count))
        if records.kept:
            self._kept.update(((*unit_id, ordinal + index), records.kept[index]) for index in range(first, stop))
            self._kept_lines += [b""] * (len(self._texts) - len(self._kept_lines)) + records.kept[first:stop]
        if records.path:
            self._paths[len(self._texts)] = records.path
        self._texts += records.texts[first:stop]
        self._record_numbers += numbers[first:stop]
        self._bytes += size
        return stop

    def finish(self, reached_bytes: int, end: Position) -> TextChunk:
        """Build the chunk's table. The arguments say where the chunk ends, as the fields of `ChunkInfo` do."""
        count = len(self._texts)
        table = np.zeros(count, ENTRY)
        # Each field of the runs becomes an array, whose values are repeated for every entry of their run.
        *run_columns, run_lengths = np.array(self._runs, np.int64).reshape(-1, len(_Run._fields)).T
        for name, values in zip(_Run._fields, run_columns, strict=False):
            table[name] = np.repeat(values, run_lengths)
        index_in_run = count_up(run_lengths)
        table["ordinal"] += index_in_run.astype(np.uint64)

        numbers = np.array(self._record_numbers, np.int64)
        table["record"] = numbers
        table["opens_record"] = (index_in_run == 0) | (np.diff(numbers, prepend=0) != 0)
        table["opens_record"][self._runs_within_a_record] = False
        table["hash"] = np.fromiter(map(xxhash.xxh3_64_intdigest, self._texts), np.uint64, count)
        table["text_bytes"] = np.fromiter(map(len, self._texts), np.int64, count)
        table["status"] = np.where(table["text_bytes"], Status.KEPT, Status.EMPTY)
        table["status"][list(self._statuses)] = list(self._statuses.values())
        info = ChunkInfo(count, self.annotations, reached_bytes, end, self._kept)
        return TextChunk(self._texts, table, info, RecordFields(self._kept_lines, self._paths))

    def _fitting(self, records: Records, first: int) -> tuple[int, int]:
        """Return how many texts from `first` on fit, including the one that fills the chunk, and their size."""
        stop = first + self._sizes.chunk_entries - len(self._texts)
        texts = records.texts[first:stop]
        lines = records.kept[first:stop] if records.kept else []
        room = self._sizes.chunk_bytes - self._bytes
        size = sum(map(len, texts)) + sum(map(len, lines))
        if size <= room:
            return len(texts), size
        ends = list(accumulate(len(text) + len(line) for text, line in zip_longest(texts, lines, fillvalue=b"")))
        last = bisect_left(ends, room)
        return last + 1, ends[last]

    def _add_annotations(self, records: Records, first: int, stop: int) -> None:
        """Keep the skips and the notes of the records from `first` up to `stop`, under their indexes in the chunk."""
        offset = len(self._texts) - first
        for index, (status, cause) in records.skips.items():
            if first <= index < stop:
                self._statuses[offset + index] = status
                if status == Status.DAMAGED:
                    self.annotations.causes[offset + index] = records.noun, cause
        for index, note in sorted(records.notes, key=lambda pair: pair[0]):
            # A note that is counted is needed every time. Of any other, the first occurrence is enough.
            is_needed = note.counted_as or note not in self._seen_notes
            if first <= index < stop and is_needed:
                self._seen_notes.add(note)
                self.annotations.notes.append((offset + index, records.noun, note))
