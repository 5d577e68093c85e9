"""Formats with a record for each row, or for each document if the job has no rows."""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np

from tokprep.batch import Array
from tokprep.errors import TokprepError
from tokprep.output.index import IGNORED_LABEL
from tokprep.output.manifest import Manifest
from tokprep.sinks.base import Sink, shard_glob
from tokprep.sinks.raw import RawShard, Rows


@dataclass(kw_only=True)
class _Tabular(Sink):
    boundaries: bool | str = "auto"
    """Whether to add `position_ids` and `labels`. `auto` adds them where the packer pads."""

    keeps_documents_whole = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.boundaries != "auto" and not isinstance(self.boundaries, bool):
            raise TokprepError(f"sink.boundaries={self.boundaries} is not an option. Choose auto, true or false.")

    def _columns(self, shard: RawShard, rows: Rows, ids_name: str) -> dict[str, Array]:
        if not (shard.pads if self.boundaries == "auto" else self.boundaries):
            return {ids_name: rows.ids}
        return {
            ids_name: rows.ids,
            "position_ids": rows.position_ids().astype(np.int32),
            "labels": rows.labels().astype(np.int32),
        }

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        files = {split: shard_glob(manifest, folder, split) for split in manifest.splits}
        return [f"datasets.load_dataset({self.format.removesuffix('l')!r}, data_files={files})"]


@dataclass(kw_only=True)
class Jsonl(_Tabular):
    """Lines like `{"token_ids": [1, 2], "source": "wiki"}`."""

    format = "jsonl"

    def write(self, shard: RawShard) -> None:
        with shard.create(".jsonl").open("wb") as file:
            for rows in shard.rows():
                columns = {name: _spell(values) for name, values in self._columns(shard, rows, "token_ids").items()}
                for (start, stop), number in zip(pairwise(rows.offsets.tolist()), rows.inputs.tolist(), strict=True):
                    lists = (b'"%s": [%s], ' % (name.encode(), _join(columns[name][start:stop])) for name in columns)
                    file.write(b'{%s"source": %s}\n' % (b"".join(lists), msgspec.json.encode(shard.subsets[number])))


def _spell(values: Array) -> Array:
    """Looking numbers up is several times as fast as a JSON encoder, which needs a Python int for each.

    >>> _join(_spell(np.array([7, -100, 50256])))
    b'7, -100, 50256'
    """
    return _spellings(int(values.max()).bit_length()).take(values.astype(np.int64) - IGNORED_LABEL)


@cache
def _spellings(bits: int) -> Array:
    return np.array([b"%d, " % number for number in range(IGNORED_LABEL, 1 << bits)])


def _join(spelled: Array) -> bytes:
    return spelled.tobytes().translate(None, b"\0")[:-2]


@dataclass(kw_only=True)
class Parquet(_Tabular):
    format = "parquet"
    id_types = ("int32", "uint16", "uint32", "int64")

    def write(self, shard: RawShard) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        writer = None
        for rows in shard.rows():
            offsets = rows.offsets.astype(np.int32)
            columns = self._columns(shard, rows, "input_ids")
            table = pa.table({name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()})
            writer = writer or pq.ParquetWriter(
                shard.create(".parquet"), table.schema, compression="snappy", write_statistics=False
            )
            writer.write_table(table)
        if writer:
            writer.close()
