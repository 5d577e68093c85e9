"""`packer.overflow`: what becomes of a document that is longer than a row. Splitting is left to the packer."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from tokprep.batch import Batch
from tokprep.schema import MASK, Column
from tokprep.tables import Status, count_up
from tokprep.transforms.base import Origin
from tokprep.transforms.documents import trained_tokens


@dataclass(frozen=True)
class Overflow:
    choice: str  # `auto` drops conversations alone
    row_tokens: int
    chat_sources: Collection[int]

    columns = (Column("overflow", "<u4"),)  # the tokens that a document has lost

    def on_ids(self, batch: Batch, origin: Origin) -> Batch:
        table = batch.table
        is_long = (table["length"] > self.row_tokens) & (table["status"] == Status.KEPT)
        if self.choice == "auto" and origin.source not in self.chat_sources:
            is_long &= trained_tokens(batch) < table["length"]  # a conversation that came as tokens
        if not is_long.any():
            return batch
        if self.choice != "truncate":
            table["status"][is_long], table["overflow"][is_long] = Status.TOO_LONG, table["length"][is_long]
            return batch
        fits = count_up(table["length"]) < self.row_tokens
        table["overflow"] = np.maximum(table["length"] - self.row_tokens, 0)
        table["length"] -= table["overflow"]
        batch = Batch(batch.ids[fits], table, {name: values[fits] for name, values in batch.columns.items()})
        if MASK.name in batch.columns:
            is_lost = is_long & (trained_tokens(batch) == 0)
            table["status"][is_lost] = Status.UNTRAINED
            table["overflow"][is_lost] += self.row_tokens
        return batch
