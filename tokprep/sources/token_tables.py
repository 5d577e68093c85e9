"""Ids that other tools left in Parquet or JSON Lines: a record for each document, with a list named input_ids."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from tokprep.errors import TokprepError, few, visible
from tokprep.inputs import Note, Records, Unit
from tokprep.output.index import exact_origin
from tokprep.sources.fields import Fields, Unreadable
from tokprep.sources.options import ReadOptions
from tokprep.sources.readers import read_unit
from tokprep.storage.file_names import format_of
from tokprep.tables import Status

_NAMES, _MASK = ("input_ids", "token_ids"), "attention_mask"
_LARGEST_RECORD_BYTES = 1 << 30


def is_table(name: str) -> bool:
    return format_of(name) in ("parquet", "arrow", "json")


def read_table(unit: Unit, vocabulary_size: int) -> Iterator[Records]:
    """Nothing here may be skipped as damaged: a token file that has lost a record was not copied whole."""
    for records in read_unit(unit, ReadOptions(_Ids(vocabulary_size))):
        for place, (status, cause) in records.skips.items():
            if status == Status.DAMAGED and records.numbers:
                where = exact_origin(
                    unit.input.path, records.numbers[place], unit.start * records.from_unit_start, records.noun
                )
                raise TokprepError(visible(f"{where}: {cause}."))
        records.notes = []
        yield records


class _Ids(Fields):
    """Gives a record's ids as little-endian uint32, without those that its attention mask calls padding."""

    plain_keys = ()

    def __init__(self, vocabulary_size: int) -> None:
        super().__init__(_NAMES[0], None, None, _LARGEST_RECORD_BYTES)
        self._size = vocabulary_size

    def text_columns(self, names: Collection[str]) -> list[str]:
        found = [name for name in _NAMES if name in names]
        return found[:1] + [_MASK] * bool(found and _MASK in names)

    def missing(self, names: Collection[str]) -> str:
        return f"no field named input_ids (found: {few(names)}); if this is text, set source=files"

    def documents(self, record: Any, notes: list[Note]) -> list[bytes] | Status:
        if not (columns := self.text_columns(names := record if isinstance(record, dict) else ())):
            raise Unreadable(self.missing(names))
        if record[columns[0]] is None:
            return Status.NULL
        try:
            ids = np.array(record[columns[0]])
            is_real = np.ones(ids.shape, bool) if record.get(_MASK) is None else np.array(record[_MASK], bool)
        except ValueError:
            ids = is_real = np.array(None)
        if ids.ndim != 1 or ids.shape != is_real.shape or (len(ids) and ids.dtype.kind not in "iu"):
            raise Unreadable(f"{columns[0]} is no list of whole numbers, or {_MASK} has another length; save it again")
        if len(ids := ids[is_real]) and not 0 <= ids.min() <= ids.max() < self._size:
            raise Unreadable(
                f"it has ids from {ids.min():,} to {ids.max():,}, and the tokenizer has only {self._size:,}; "
                "set tokenizer.name to the one that made the file"
            )
        return [ids.astype("<u4").tobytes()]

    def used(self, record: Any) -> Iterator[Note]:
        return iter(())
