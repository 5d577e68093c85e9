"""What the formats share that have a record for each row, or for each document if the job has no rows."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from tokprep.errors import TokprepError
from tokprep.output.manifest import Manifest
from tokprep.sinks.base import Sink
from tokprep.sinks.raw import RawShard, Rows
from tokprep.sinks.recipes import shard_glob
from tokprep.tables import Array

Lists = tuple[Array, Array]  # the values, and the offsets that cut them into rows
_TRL = "trl.SFTTrainer(model, trl.SFTConfig(max_length=None), train_dataset=data['train'], processing_class=tokenizer)"


@dataclass(kw_only=True)
class Tabular(Sink):
    boundaries: bool | str = "auto"
    """Whether to add `position_ids`, `labels` and `seq_lengths`. `auto` adds them where the packer pads."""

    ids_name: ClassVar[str] = "input_ids"
    keeps_documents_whole = encodes_ids = True
    takes_mask = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.boundaries != "auto" and not isinstance(self.boundaries, bool):
            raise TokprepError(f"sink.boundaries={self.boundaries} is not an option. Choose auto, true or false.")

    def _has_boundaries(self, pads: bool) -> bool:
        return pads if self.boundaries == "auto" else bool(self.boundaries)

    def _columns(self, shard: RawShard, rows: Rows) -> dict[str, Lists]:
        columns = {self.ids_name if rows.mask is None else Tabular.ids_name: (rows.ids, rows.offsets)}
        added: dict[str, Lists] = {}
        if self._has_boundaries(shard.pads):
            added["position_ids"] = (positions := rows.position_ids()), rows.offsets
            if shard.format_version == 1:
                added["labels"] = rows.labels(), rows.offsets
            else:
                added |= {"labels": (rows.labels(positions), rows.offsets), "seq_lengths": rows.seq_lengths()}
        elif rows.mask is not None:
            attended = np.repeat(~rows.boundaries.is_padding, rows.boundaries.lengths)
            added = {"attention_mask": (attended, rows.offsets), "labels": (rows.labels(), rows.offsets)}
        return columns | {name: (values.astype(np.int32), offsets) for name, (values, offsets) in added.items()}

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        files = {split: shard_glob(manifest, folder, split) for split in manifest.sets}
        load = f"datasets.load_dataset({self.format.removesuffix('l')!r}, data_files={files})"
        if not (manifest.row_tokens and self._has_boundaries(any(shard.padding for shard in manifest.shards))):
            return [f"data = {load}", _TRL] if manifest.has_mask else [load]
        if manifest.format_version == 1:
            return [
                load,
                "# format 1 has no seq_lengths for TRL, and its labels train each document's first token on the one "
                "before: set them to -100 where position_ids is 0, or build again with overwrite=true",
            ]
        is_misnamed = self.ids_name != Tabular.ids_name and not manifest.has_mask
        return [
            f"data = {load}" + f".rename_column({self.ids_name!r}, 'input_ids')" * is_misnamed,
            "transformers.Trainer(model, args, train_dataset=data['train'], "
            "data_collator=transformers.default_data_collator, processing_class=tokenizer)",
            "# Trainer joins the documents with use_cache=True, or with FlashAttention and over one row to a batch",
            _TRL,
        ]
