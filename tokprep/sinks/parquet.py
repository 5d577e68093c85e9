"""`sink=parquet`. pyarrow is imported only when a shard is written or read, so that other formats do without it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokprep.sinks.raw import Layout, RawShard
from tokprep.sinks.tabular import Tabular
from tokprep.tables import Array


@dataclass(kw_only=True)
class Parquet(Tabular):
    """Parquet with a column `input_ids`, for `datasets`. A record is a row, or a document if there are no rows.

    Args:
        shard_tokens: The most tokens in a shard, as in `"100M"`.
        dtype: `"int32"`, `"uint16"`, `"uint32"` or `"int64"`. `"auto"` takes the first that fits.
        boundaries: Whether to add `position_ids`, `labels` and `seq_lengths`. `"auto"` does if the packer pads.

    Examples:
        ```python
        Job(source="data/", sink=Parquet(), packer="best_fit", seq_len=2048, output_dir="outputs/web").run()
        ```
    """

    format = "parquet"
    suffixes = (".parquet",)
    id_types = ("int32", "uint16", "uint32", "int64")
    datasets_builder = "parquet"

    def write(self, shard: RawShard) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        writer = None
        for rows in shard.rows():
            columns = {
                name: pa.ListArray.from_arrays(column.offsets.astype(np.int32), column.values)
                for name, column in self._columns(shard, rows).items()
            }
            table = pa.table(columns)
            if writer is None:  # The schema is known only now.
                path = shard.create(".parquet")
                writer = pq.ParquetWriter(path, table.schema, compression="snappy", write_statistics=False)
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
        return 2  # Parquet stores a code for each id, and a dictionary of those that occur.
