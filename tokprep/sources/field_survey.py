"""Catching a misspelt field in `source.where` before a job reads the whole source for nothing.

A record that lacks a field simply fails the comparison, so the readers cannot tell a misspelt field from a rare one.
A new job therefore reads a small sample first, and looks at which fields its records have.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, Self

from tokprep.errors import TokprepError, few, log, visible
from tokprep.inputs import Input, Note, Records, Unit
from tokprep.sources.fields import Fields
from tokprep.sources.where import Condition, Incomparable
from tokprep.storage.file_names import archive_type
from tokprep.tables import Status

_MAX_FILES = 8
_RECORDS_PER_FILE = 1000
_MAX_TAR_BYTES = 64 << 20  # A tar is read to its end before it gives its first record.
_MAX_FIELD_NAMES = 1000
_MAX_PATH_DEPTH = 4


class FieldSurvey(Fields):
    """Stands in for a source's `Fields`, and notes the names of each record's fields instead of taking its text."""

    plain_keys = ()  # This turns the readers' bulk paths off, so that they call `documents` for each record.

    def __init__(self, original: Fields, condition: Condition) -> None:
        super().__init__(original.keys, join=None, where=None, max_bytes=original.max_bytes)
        self.condition = condition
        self._original = original
        self._condition = condition
        # The fields that the condition needs, and that no record has had so far.
        self._missing_fields = [
            name for name in dict.fromkeys(condition.fields) if name not in condition.optional_fields
        ]
        self._seen_fields: dict[str, None] = {}  # Dotted paths, in the order in which they were met.
        self._record_count = 0
        self._any_passes = False

    def with_filters(self, filters: list[Any]) -> Self:
        """Return this survey itself. A copy would keep its findings to itself, and `sample` would never have enough."""
        self.filters = filters
        return self

    def text_columns(self, names: Collection[str]) -> list[str]:
        return self._original.text_columns(names)

    def missing(self, names: Collection[str]) -> str:
        return self._original.missing(names)

    def documents(self, record: Any, notes: list[Note]) -> Status:
        """Note the record's fields, and skip it."""
        if self._missing_fields:
            self._record_count += 1
            self._missing_fields = [name for name in self._missing_fields if not _has_field(record, name)]
            if len(self._seen_fields) < _MAX_FIELD_NAMES:
                self._seen_fields |= dict.fromkeys(_dotted_paths(record, _MAX_PATH_DEPTH))
            with suppress(Incomparable):
                self._any_passes |= self._condition(record)
        return Status.FILTERED

    def sample(self, inputs: Sequence[Input], read: Callable[[Unit], Iterator[Records]]) -> None:
        """Read the first records of a few files, spread over the source, until each field has been seen.

        `read` has to pass its records to this survey. Damage ends a file's sample, and is left for the job to report.
        """
        files = [file for file in inputs if archive_type(file.name) != "tar" or file.size <= _MAX_TAR_BYTES]
        step = len(files) // _MAX_FILES + 1
        for file in files[::step]:
            if not self._missing_fields:
                return
            enough = self._record_count + _RECORDS_PER_FILE
            for records in read(Unit(file, 0, file.size)):
                is_damaged = any(status == Status.DAMAGED for status, _ in records.skips.values())
                if is_damaged or self._record_count >= enough or not self._missing_fields:
                    break

    def report(self) -> list[str]:
        """Return a warning for each field that no sampled record has.

        If no record passes either, and the records have a field with a similar name, raise an error instead.
        """
        if not self._record_count:
            return []
        warnings = []
        for name in self._missing_fields:
            problem = (
                f"source.where names the field {name}, which is in none of the {self._record_count:,} records sampled "
                f"(found: {few(self._seen_fields, 12) or 'no fields'})."
            )
            if_rare = f"If only a few records have {name}, put `{name}!=null and` before its comparison."
            similar = self._similar_field(name)
            if similar and not self._any_passes:
                raise TokprepError(f"{problem} Did you mean {visible(similar)}? {if_rare}")
            warnings.append(f"{problem} Check its spelling. {if_rare}")
        if warnings and not self._any_passes:
            log.warning(warnings[0])  # The job may end in an error, which lists no warnings.
        return warnings

    def _similar_field(self, name: str) -> str | None:
        """Return the field that was probably meant, judging by the last key of its path and ignoring letter case."""
        by_last_key = {
            _last_key(path): path for path in reversed(self._seen_fields) if path not in self._condition.fields
        }
        matches = get_close_matches(_last_key(name), by_last_key, n=1)
        return by_last_key[matches[0]] if matches else None


def _has_field(record: Any, dotted_path: str) -> bool:
    value = record
    for key in dotted_path.split("."):
        if not isinstance(value, dict) or key not in value:
            return False
        value = value[key]
    return True


def _dotted_paths(value: Any, depth: int) -> Iterator[str]:
    """Yield the path of each field of a record, down to `depth` levels.

    >>> list(_dotted_paths({"text": "a", "meta": {"lang": "fr"}}, depth=2))
    ['text', 'meta', 'meta.lang']
    """
    if depth and isinstance(value, dict):
        for key, item in value.items():
            name = str(key)[:100]
            yield name
            yield from (f"{name}.{rest}" for rest in _dotted_paths(item, depth - 1))


def _last_key(dotted_path: str) -> str:
    return dotted_path.rpartition(".")[2].lower()
