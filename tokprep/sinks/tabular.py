"""The base of `jsonl` and `parquet`, which have a record for each row, or for each document if there are no rows."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from tokprep.errors import TokprepError
from tokprep.output.compat import Compat
from tokprep.output.manifest import Manifest
from tokprep.sinks.base import Sink
from tokprep.sinks.raw import RawShard, Rows
from tokprep.sinks.recipes import shard_glob
from tokprep.tables import Array

_INPUT_IDS = "input_ids"  # The name that transformers and TRL expect.
_TRL = "trl.SFTTrainer(model, trl.SFTConfig(max_length=None), train_dataset=data['train'], processing_class=tokenizer)"


class ListColumn(NamedTuple):
    """A column that has a list of numbers in each record."""

    values: Array  # All lists, one after another.
    offsets: Array  # Where each list starts, and where the last one ends.


@dataclass(kw_only=True)
class Tabular(Sink):
    """Chooses the columns of a table. A subclass writes them."""

    boundaries: bool | str = "auto"
    """Whether to add `position_ids`, `labels` and `seq_lengths`. `auto` adds them where the packer pads."""

    ids_name: ClassVar[str] = _INPUT_IDS  # The column of ids, unless there is a loss mask.
    datasets_builder: ClassVar[str]  # What `datasets.load_dataset` calls the format.
    keeps_documents_whole = True
    encodes_ids = True
    takes_mask = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.boundaries != "auto" and not isinstance(self.boundaries, bool):
            raise TokprepError(f"sink.boundaries={self.boundaries} is not an option. Choose auto, true or false.")

    def _has_boundaries(self, pads: bool) -> bool:
        return pads if self.boundaries == "auto" else bool(self.boundaries)

    def _columns(self, shard: RawShard, rows: Rows) -> dict[str, ListColumn]:
        """Return the columns of some rows by name, in the order in which they are stored."""

        def int32_column(values: Array, offsets: Array = rows.offsets) -> ListColumn:
            return ListColumn(values.astype(np.int32), offsets)

        ids_name = self.ids_name if rows.mask is None else _INPUT_IDS
        columns = {ids_name: ListColumn(rows.ids, rows.offsets)}
        if self._has_boundaries(shard.pads):
            positions = rows.position_ids()
            columns["position_ids"] = int32_column(positions)
            if Compat.of(shard.format_version).has_seq_lengths:
                columns["labels"] = int32_column(rows.labels(positions))
                columns["seq_lengths"] = int32_column(*rows.seq_lengths())
            else:
                columns["labels"] = int32_column(rows.labels())
        elif rows.mask is not None:
            is_attended = np.repeat(~rows.boundaries.is_padding, rows.boundaries.lengths)
            columns["attention_mask"] = int32_column(is_attended)
            columns["labels"] = int32_column(rows.labels())
        return columns

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        files = {name: shard_glob(manifest, folder, name) for name in manifest.sets}
        load = f"datasets.load_dataset({self.datasets_builder!r}, data_files={files})"
        has_padding = any(shard.padding for shard in manifest.shards)
        has_packed_rows = manifest.row_tokens and self._has_boundaries(has_padding)
        if not has_packed_rows:
            return [f"data = {load}", _TRL] if manifest.has_mask else [load]
        if not Compat.of(manifest.format_version).has_seq_lengths:
            return [
                load,
                "# Set the labels to -100 where position_ids is 0, or build again with overwrite=true. This output is "
                "in format 1, which trains each document's first token and has no seq_lengths for TRL.",
            ]
        if self.ids_name != _INPUT_IDS and not manifest.has_mask:
            load += f".rename_column({self.ids_name!r}, {_INPUT_IDS!r})"
        return [
            f"data = {load}",
            "transformers.Trainer(model, args, train_dataset=data['train'], "
            "data_collator=transformers.default_data_collator, processing_class=tokenizer)",
            "# Keep use_cache=False, or the documents of a row attend to each other. "
            "With FlashAttention, also keep to one row in a batch.",
            _TRL,
        ]
