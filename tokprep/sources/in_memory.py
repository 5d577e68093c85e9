"""The source for documents that a Python program already has in memory.

The pipeline cuts inputs into units by bytes. So the data poses as one input with about its real size, and a range of
bytes stands for the same share of the rows.
"""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from tokprep.errors import TokprepError
from tokprep.inputs import Damage, Input, Listing, Records, Unit
from tokprep.output.describing import describe, target_of
from tokprep.settings import is_free
from tokprep.sources.options import TextSource
from tokprep.sources.readers.collector import Collector

_BATCH_BYTES = 1 << 20
_DATASET_BATCH_ROWS = 1024


@dataclass(kw_only=True)
class InMemory(TextSource):
    """Texts or records in a list, or in a `datasets.Dataset`.

    It also takes the arguments of `Files` that are about records, such as `text_key`, `where`, `keep` and `chat`.

    Args:
        data: A list of strings or of dicts, or a `datasets.Dataset`. Its hash is part of the output's identity.

    Examples:
        >>> from tokprep import Job
        >>> source = InMemory(data=[{"id": 1, "body": "Low tide is at noon."}], text_key="body", keep=["id"])
        >>> job = Job(source=source, output_dir="outputs/tides")
    """

    data: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        if is_dataset(self.data):
            if self.data.format["type"] == "custom":
                raise TokprepError("tokprep would not run this data set's set_transform. Apply it with map instead.")
            self._fingerprint = self.data._fingerprint
            table = self.data.data  # After `select`, it has more rows than the data set.
            self._size = table.nbytes * len(self.data) // max(table.num_rows, 1)
        elif isinstance(self.data, list | tuple):
            self.data = tuple(self.data)  # A later change to the caller's list must not change what was hashed.
            self._fingerprint, self._size = _hash_and_size(self.data)
        else:
            raise TokprepError(f"data is a {type(self.data).__name__}. Give a list, or a datasets.Dataset.")
        if not len(self.data):
            raise TokprepError("The source is empty. Give it at least one document.")

    def listing(self) -> Listing:
        """List the one input that stands for all the data."""
        return Listing(inputs=[Input(path="<memory>", name="data.memory", size=max(self._size, 1), splittable=True)])

    def read(self, unit: Unit) -> Iterator[Records]:
        """Yield the rows that a unit's bytes stand for. This runs in a worker."""
        row_count = len(self.data)
        input_bytes = unit.input.size
        start = min(row_count * unit.start // input_bytes, row_count)
        stop = min(row_count * unit.end // input_bytes, row_count)
        batches = self._read_dataset(start, stop) if is_dataset(self.data) else self._read_list(start, stop)
        for records in batches:
            rows_read = records.numbers[-1] if records.numbers else stop
            records.position = input_bytes * rows_read // row_count
            yield records

    def _read_list(self, start: int, stop: int) -> Iterator[Records]:
        collector = Collector(self.fields, "item")
        for number in range(start + 1, stop + 1):
            collector.add(number, self.data[number - 1])
            if collector.size >= _BATCH_BYTES or number == stop:
                yield collector.take()

    def _read_dataset(self, start: int, stop: int) -> Iterator[Records]:
        from tokprep.sources.readers.arrow import read_batches  # pyarrow is slow to import.

        dataset = self.data.with_format("arrow")
        for first_row in range(start, stop, _DATASET_BATCH_ROWS):
            stop_row = min(first_row + _DATASET_BATCH_ROWS, stop)
            table = dataset[first_row:stop_row].combine_chunks()
            try:
                yield from read_batches(table.to_batches(), table.schema.names, self.fields, first_row)
            except Damage as damage:
                raise TokprepError(f"The data set has {damage}, as in InMemory(data=..., text_key='body').") from None

    def _describe_(self, identity: bool) -> dict[str, Any]:
        """Describe this source for an output's config, with a hash in place of the data. `describe` calls this."""
        settings = {}
        for field in dataclasses.fields(TextSource):
            value = getattr(self, field.name)
            affects_output = not is_free(field) and value != field.default
            if affects_output or not identity:
                settings[field.name] = value
        return {"_target_": target_of(type(self)), **describe(settings), "data": f"<{self._fingerprint}>"}


def is_dataset(value: object) -> bool:
    """Tell whether a value is a `datasets.Dataset`, without importing that library, which takes seconds."""
    return any((cls.__module__, cls.__name__) == ("datasets.arrow_dataset", "Dataset") for cls in type(value).__mro__)


def _hash_and_size(items: Sequence[Any]) -> tuple[str, int]:
    """Return a hash of strings and records, and their size in bytes."""
    digest = xxhash.xxh3_128()
    size = 0
    for item in items:
        # UTF-8 never has the bytes FF and FE, so they can mark a record and the end of an item.
        if isinstance(item, str):
            content = item.encode(errors="surrogatepass")
        else:
            content = b"\xff" + json.dumps(item, default=repr).encode()
        digest.update(content + b"\xfe")
        size += len(content)
    return digest.hexdigest(), size
