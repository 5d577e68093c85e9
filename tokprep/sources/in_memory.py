"""Documents that a Python program already has."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import xxhash

from tokprep.describing import describe, target_of
from tokprep.errors import TokprepError
from tokprep.inputs import Damage, Input, Listing, Records, Unit
from tokprep.settings import is_free
from tokprep.sources.options import TextSource
from tokprep.sources.readers.collector import Collector

_RECORDS_BYTES = 1 << 20
_ROWS_AT_ONCE = 1024


@dataclass(kw_only=True)
class InMemory(TextSource):
    """A list of strings or of records, or a `datasets.Dataset`. It is one input, whose bytes stand for its rows."""

    data: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        if is_dataset(self.data):
            if self.data.format["type"] == "custom":
                raise TokprepError("tokprep would not run this data set's set_transform. Apply it with map instead.")
            self._fingerprint = self.data._fingerprint
            self._size = self.data.data.nbytes * len(self.data) // max(self.data.data.num_rows, 1)
        elif isinstance(self.data, list | tuple):
            self.data = tuple(self.data)  # so that it stays what was hashed
            self._fingerprint, self._size = _hash(self.data)
        else:
            raise TokprepError(f"data is a {type(self.data).__name__}. Give a list, or a datasets.Dataset.")
        if not len(self.data):
            raise TokprepError("The source is empty. Give it at least one document.")

    def listing(self) -> Listing:
        return Listing(inputs=[Input(path="<memory>", name="data.memory", size=max(self._size, 1), splittable=True)])

    def read(self, unit: Unit) -> Iterator[Records]:
        rows, size = len(self.data), unit.input.size
        start, stop = (min(rows * byte // size, rows) for byte in (unit.start, unit.end))
        for records in self._rows(start, stop) if is_dataset(self.data) else self._items(start, stop):
            records.position = size * (records.numbers or [stop])[-1] // rows
            yield records

    def _items(self, start: int, stop: int) -> Iterator[Records]:
        collector = Collector(self.fields, "item")
        for number in range(start + 1, stop + 1):
            collector.add(number, self.data[number - 1])
            if collector.size >= _RECORDS_BYTES or number == stop:
                yield collector.take()

    def _rows(self, start: int, stop: int) -> Iterator[Records]:
        from tokprep.sources.readers.arrow import read_batches

        in_arrow = self.data.with_format("arrow")
        for first in range(start, stop, _ROWS_AT_ONCE):
            table = in_arrow[first : min(first + _ROWS_AT_ONCE, stop)].combine_chunks()
            try:
                yield from read_batches(table.to_batches(), table.schema.names, self.fields, first)
            except Damage as damage:
                raise TokprepError(f"The data set has {damage}, as in InMemory(data=..., text_key='body').") from None

    def _describe_(self, identity: bool) -> dict[str, Any]:
        own = [field for field in fields(TextSource) if not (identity and is_free(field))]
        settings = {one.name: value for one in own if (value := getattr(self, one.name)) != one.default or not identity}
        return {"_target_": target_of(type(self)), **describe(settings), "data": f"<{self._fingerprint}>"}


def is_dataset(value: object) -> bool:
    """Without importing `datasets`, which takes seconds."""
    return any((cls.__module__, cls.__name__) == ("datasets.arrow_dataset", "Dataset") for cls in type(value).__mro__)


def _hash(items: Sequence[Any]) -> tuple[str, int]:
    """Also gives their size in bytes."""
    digest, size = xxhash.xxh3_128(), 0
    for item in items:
        content = item.encode(errors="surrogatepass") if isinstance(item, str) else b"\xff" + _as_json(item)
        digest.update(content + b"\xfe")
        size += len(content)
    return digest.hexdigest(), size


def _as_json(record: object) -> bytes:
    return json.dumps(record, default=repr).encode()
