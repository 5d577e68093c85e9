"""Parquet with a column named input_ids."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokprep.sinks.layout import Layout
from tokprep.sinks.raw import RawShard
from tokprep.sinks.tabular import Tabular
from tokprep.tables import Array


@dataclass(kw_only=True)
class Parquet(Tabular):
    format = "parquet"
    suffixes = (".parquet",)
    id_types = ("int32", "uint16", "uint32", "int64")

    def write(self, shard: RawShard) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        writer = None
        for rows in shard.rows():
            table = pa.table(
                {
                    name: pa.ListArray.from_arrays(offsets.astype(np.int32), values)
                    for name, (values, offsets) in self._columns(shard, rows).items()
                }
            )
            writer = writer or pq.ParquetWriter(
                shard.create(".parquet"), table.schema, compression="snappy", write_statistics=False
            )
            writer.write_table(table)
        if writer:
            writer.close()

    @classmethod
    def decode_ids(cls, path: Path) -> Iterator[Array]:
        import pyarrow.parquet as pq

        with pq.ParquetFile(path) as parquet:
            for group in range(parquet.num_row_groups):
                column = parquet.read_row_group(group, [cls.ids_name], use_threads=False).column(0)
                yield column.combine_chunks().flatten().to_numpy()

    def bytes_per_id(self, layout: Layout, vocabulary_size: int, text_bytes: float) -> float:
        return 2
