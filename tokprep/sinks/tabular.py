"""Formats with a record for each row, or for each document if the job has no rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import ClassVar

import msgspec
import numpy as np

from tokprep.batch import Array
from tokprep.errors import TokprepError
from tokprep.output.index import IGNORED_LABEL
from tokprep.output.manifest import Manifest
from tokprep.sinks.base import Sink, shard_glob
from tokprep.sinks.raw import RawShard, Rows

Column = tuple[Array, Array]  # the values, and the offsets that cut them into rows


@dataclass(kw_only=True)
class _Tabular(Sink):
    boundaries: bool | str = "auto"
    """Whether to add `position_ids`, `labels` and `seq_lengths`. `auto` adds them where the packer pads."""

    ids_name: ClassVar[str] = "input_ids"
    keeps_documents_whole = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.boundaries != "auto" and not isinstance(self.boundaries, bool):
            raise TokprepError(f"sink.boundaries={self.boundaries} is not an option. Choose auto, true or false.")

    def _has_boundaries(self, pads: bool) -> bool:
        return pads if self.boundaries == "auto" else bool(self.boundaries)

    def _columns(self, shard: RawShard, rows: Rows) -> dict[str, Column]:
        columns = {self.ids_name: (rows.ids, rows.offsets)}
        if not self._has_boundaries(shard.pads):
            return columns
        positions = rows.position_ids()
        added = {"position_ids": (positions, rows.offsets)}
        if shard.format_version == 1:
            added |= {"labels": (rows.labels(), rows.offsets)}
        else:
            added |= {"labels": (rows.labels(positions), rows.offsets), "seq_lengths": rows.seq_lengths()}
        return columns | {name: (values.astype(np.int32), offsets) for name, (values, offsets) in added.items()}

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        files = {split: shard_glob(manifest, folder, split) for split in manifest.splits}
        load = f"datasets.load_dataset({self.format.removesuffix('l')!r}, data_files={files})"
        if not (manifest.row_tokens and self._has_boundaries(any(shard.padding for shard in manifest.shards))):
            return [load]
        if manifest.format_version == 1:
            return [
                load,
                "# format 1 has no seq_lengths for TRL, and its labels train each document's first token on the one "
                "before: set them to -100 where position_ids is 0, or build again with overwrite=true",
            ]
        return [
            f"data = {load}" + f".rename_column({self.ids_name!r}, 'input_ids')" * (self.ids_name != "input_ids"),
            "transformers.Trainer(model, args, train_dataset=data['train'], "
            "data_collator=transformers.default_data_collator, processing_class=tokenizer)",
            "# Trainer joins the documents with use_cache=True, or with FlashAttention and over one row to a batch",
            "trl.SFTTrainer(model, trl.SFTConfig(max_length=None), train_dataset=data['train'], "
            "processing_class=tokenizer)",
        ]


@dataclass(kw_only=True)
class Jsonl(_Tabular):
    """Lines like `{"token_ids": [1, 2], "source": "wiki"}`."""

    format = "jsonl"
    ids_name = "token_ids"

    def write(self, shard: RawShard) -> None:
        with shard.create(".jsonl").open("wb") as file:
            for rows in shard.rows():
                columns = (_fields(name, *column) for name, column in self._columns(shard, rows).items())
                for number, *fields in zip(rows.inputs.tolist(), *columns, strict=True):
                    file.write(b'{%s"source": %s}\n' % (b"".join(fields), msgspec.json.encode(shard.subsets[number])))


def _fields(name: str, values: Array, offsets: Array) -> Iterator[bytes]:
    key, spelled = name.encode(), _spell(values)
    return (b'"%s": [%s], ' % (key, _join(spelled[start:stop])) for start, stop in pairwise(offsets.tolist()))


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
