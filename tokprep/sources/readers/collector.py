"""Gathering records one by one, where no faster way applies."""

from collections.abc import Callable, Sequence
from typing import Any

from tokprep.inputs import Note, Records
from tokprep.sources.fields import JOINED, Fields, NoField, Unreadable
from tokprep.tables import Status


class Collector:
    def __init__(self, fields: Fields, noun: str, explain: Callable[[Any], str | None] = lambda record: None) -> None:
        """`explain` may know a better cause for a record that lacks the field."""
        self.fields, self._noun, self._explain = fields, noun, explain
        self._knows_field, self.size = False, 0
        self._reset()

    def add(self, number: int, record: Any, hint: str = "") -> None:
        notes: list[Note] = []
        try:
            found = self.fields.documents(record, notes)
            if not (self._knows_field or isinstance(found, Status)):
                self._knows_field = True
                notes += self.fields.used(record)
            keep = self.fields.keep
            line = keep.line(record, notes) if keep and not isinstance(found, Status) else b""
        except Unreadable as error:
            cause = (self._explain(record) if isinstance(error, NoField) else None) or error
            return self.skip(number, Status.DAMAGED, f"{cause}{hint}")
        except RecursionError:
            return self.skip(number, Status.DAMAGED, f"the record is nested too deeply{hint}")
        if isinstance(found, Status):
            return self.skip(number, found)
        self._notes += [(len(self._texts), note) for note in notes if note is not JOINED or number == 1]
        self._texts += found
        self._numbers += [number] * len(found)
        self._kept += [line] * len(found)
        self.size += sum(map(len, found)) + len(line) + 1
        return None

    def warn(self, text: str) -> None:
        """About the last record."""
        self._notes.append((len(self._texts) - 1, Note("warning", text)))

    def skip(self, number: int, status: Status, cause: str = "") -> None:
        self._skips[len(self._texts)] = status, cause
        self._texts.append(b"")
        self._numbers.append(number)
        self._kept.append(b"")
        self.size += 100

    def take(self) -> Records:
        records = Records(self._texts, self._numbers, self._skips, noun=self._noun, notes=self._notes)
        records.kept = self._kept if self.fields.keep else None
        self._reset()
        return records

    def _reset(self) -> None:
        self._texts: list[bytes] = []
        self._numbers: list[int] = []
        self._kept: list[bytes] = []
        self._skips: dict[int, tuple[Status, str]] = {}
        self._notes: list[tuple[int, Note]] = []
        self._knows_field, self.size = False, 0


def finish_batch(records: Records, fields: Fields, parse: Callable[[tuple[str, ...]], Sequence[Any]]) -> Records:
    """Add the kept fields to texts that a reader has taken out of consecutive records in bulk."""
    if not fields.keep or not records.numbers:
        return records
    parsed = parse(fields.keep.top_keys)
    first_number = records.numbers[0]
    records.kept, notes = [], list[Note]()
    line, last = b"", None
    for place, number in enumerate(records.numbers):
        if number != last:
            line = b"" if place in records.skips else fields.keep.line(parsed[number - first_number], notes)
            last = number
        records.kept.append(line)
        if notes:
            records.notes += [(place, note) for note in notes]
            notes.clear()
    return records
