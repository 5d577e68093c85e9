"""Where in a Parquet file the columns are that a unit needs."""

from typing import IO, Any

import pyarrow as pa

from tokprep.inputs import Damage, Unit
from tokprep.sources.fields import Fields
from tokprep.sources.readers.columns import _wanted_leaves
from tokprep.sources.readers.dispatch import ALONE
from tokprep.sources.readers.row_groups import Footer, open_parquet, start_of


class ColumnChunks:
    def __init__(self, unit: Unit, fields: Fields) -> None:
        self._unit, self._fields = unit, fields
        self._footer: Footer | None = None  # held, so that the unit's reader finds it parsed

    def __call__(self, file: IO[bytes]) -> list[range]:
        try:
            parquet, self._footer = open_parquet(file, self._unit.input)
            below = tuple(f"{leaf}." for leaf in _wanted_leaves(parquet, self._fields))
            columns = [n for n in range(len(parquet.schema)) if f"{parquet.schema.column(n).path}.".startswith(below)]
            found = self._footer.rows_of(self._unit, slice_groups=self._unit.input.detail == ALONE)
            groups = [parquet.metadata.row_group(group.number) for group, _ in found]
            return [_bytes_of(group.column(column)) for group in groups for column in columns]
        except (Damage, pa.ArrowException, OSError, IndexError):  # the reader reports it
            return []


def _bytes_of(chunk: Any) -> range:
    return range(start_of(chunk), start_of(chunk) + chunk.total_compressed_size)
