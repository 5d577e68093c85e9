"""Building a batch of `Records` from one parsed record at a time.

Every reader can use a `Collector`. The readers for JSON and Arrow first try to take all texts of a batch in bulk. If
that works, they need only `add_kept_fields`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tokprep.inputs import Note, Records
from tokprep.sources.fields import JOINED, Fields, NoField, Unreadable
from tokprep.tables import Status

_SKIPPED_RECORD_BYTES = 100  # What a skipped record adds to a batch's size, so that a run of them fills a batch too.


class Collector:
    """Gathers the documents of records, and an empty entry for each skipped record, until `take` is called.

    Args:
        fields: What to take out of each record.
        noun: What the records' numbers count, such as "line" or "row". Messages use it.
        explain: It is called for a record that lacks the text's field, and may return a more helpful error message.
    """

    def __init__(self, fields: Fields, noun: str, explain: Callable[[Any], str | None] | None = None) -> None:
        self._fields = fields
        self._noun = noun
        self._explain = explain
        self._start_batch()

    def _start_batch(self) -> None:
        self.size = 0  # Roughly the bytes gathered so far.
        self._texts: list[bytes] = []
        self._numbers: list[int] = []
        self._kept_lines: list[bytes] = []
        self._skips: dict[int, tuple[Status, str]] = {}
        self._notes: list[tuple[int, Note]] = []
        self._has_named_fields = False  # The first document of a batch notes where its text came from.

    def add(self, number: int, record: Any, hint: str = "") -> None:
        """Add a record's documents, or the reason why it has none. `hint` is appended to the cause of any damage."""
        notes: list[Note] = []
        try:
            documents = self._fields.documents(record, notes)
            if isinstance(documents, Status):
                self.skip(number, documents)
                return
            if not self._has_named_fields:
                self._has_named_fields = True
                notes += self._fields.used(record)
            kept_line = self._fields.keep.line(record, notes) if self._fields.keep else b""
        except Unreadable as error:
            better_cause = self._explain(record) if self._explain and isinstance(error, NoField) else None
            self.skip(number, Status.DAMAGED, f"{better_cause or error}{hint}")
            return
        except RecursionError:
            self.skip(number, Status.DAMAGED, f"the record is nested too deeply{hint}")
            return
        for note in notes:
            # `JOINED` leads to a warning only if the file has a single record, so later records need not keep it.
            if note is not JOINED or number == 1:
                self._notes.append((len(self._texts), note))
        self._texts += documents
        self._numbers += [number] * len(documents)
        self._kept_lines += [kept_line] * len(documents)
        self.size += sum(map(len, documents)) + len(kept_line) + 1

    def skip(self, number: int, status: Status, cause: str = "") -> None:
        """Add an empty entry for a record that gives no document."""
        self._skips[len(self._texts)] = status, cause
        self._texts.append(b"")
        self._numbers.append(number)
        self._kept_lines.append(b"")
        self.size += _SKIPPED_RECORD_BYTES

    def warn(self, text: str) -> None:
        """Attach a warning to the last entry."""
        self._notes.append((len(self._texts) - 1, Note("warning", text)))

    def take(self) -> Records:
        """Return what has been gathered, and start a new batch."""
        kept_lines = self._kept_lines if self._fields.keep else None
        records = Records(self._texts, self._numbers, self._skips, noun=self._noun, notes=self._notes, kept=kept_lines)
        self._start_batch()
        return records


def damaged_records(numbers: Sequence[int], cause: str, noun: str) -> Records:
    """Return a batch in which every record is damaged for the same cause."""
    skips = dict.fromkeys(range(len(numbers)), (Status.DAMAGED, cause))
    return Records([b""] * len(numbers), numbers, skips, noun=noun)


def add_kept_fields(records: Records, fields: Fields, parse: Callable[[tuple[str, ...]], Sequence[Any]]) -> None:
    """Add the fields of `source.keep` to texts that a reader has taken out of consecutive records in bulk.

    `parse` is called with the top-level keys that are needed. It returns each record as a dict, in which it may leave
    out all other keys.
    """
    if not fields.keep or not records.numbers:
        return
    parsed_records = parse(fields.keep.top_keys)
    first_number = records.numbers[0]
    records.kept = []
    notes: list[Note] = []
    line = b""
    previous_number = None
    for index, number in enumerate(records.numbers):
        if number != previous_number:  # The documents of one record share a line.
            line = b"" if index in records.skips else fields.keep.line(parsed_records[number - first_number], notes)
            previous_number = number
        records.kept.append(line)
        if notes:
            records.notes += [(index, note) for note in notes]
            notes.clear()


def with_warnings(batches: Iterator[Records], warnings: Sequence[str]) -> Iterator[Records]:
    """Yield the batches of a file, with warnings attached to its first entry."""
    for records in batches:
        if records.texts:
            records.notes += [(0, Note("warning", warning)) for warning in warnings]
            warnings = ()
        yield records
