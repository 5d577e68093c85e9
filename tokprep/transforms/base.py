"""The two hooks around the tokenizer.

A transform is a pure function of each document, so that no result depends on where chunks end. It may change a
document, fill in the columns that it declares, or remove a document by setting its `status`. It never deletes an entry.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tokprep.batch import Batch
from tokprep.schema import Column, Schema
from tokprep.tables import Array, Status
from tokprep.units import Share


@dataclass(frozen=True)
class Origin:
    """Where a transform's documents come from."""

    source: int
    share: Share
    epoch: int


class TextTransform(Protocol):
    @property
    def columns(self) -> Sequence[Column]: ...

    def on_texts(self, texts: list[bytes], table: Array, source: int) -> list[bytes]:
        """Give a text for each entry. The table has the hashes of the texts as read. The result may be cached."""


class IdTransform(Protocol):
    @property
    def columns(self) -> Sequence[Column]: ...

    def on_ids(self, batch: Batch, origin: Origin) -> Batch: ...


@dataclass(frozen=True)
class Transforms:
    """All that a job has, in the order in which they run."""

    of_texts: Sequence[TextTransform]
    of_ids: Sequence[IdTransform]

    def text_schema(self, id_type: np.dtype[Any]) -> Schema:
        """Of a batch as it comes from the tokenizer."""
        return Schema(id_type).plus(column for transform in self.of_texts for column in transform.columns)

    def schema(self, id_type: np.dtype[Any]) -> Schema:
        return self.text_schema(id_type).plus(column for transform in self.of_ids for column in transform.columns)

    def on_texts(self, texts: list[bytes], table: Array, source: int) -> list[bytes]:
        for transform in self.of_texts:
            texts = transform.on_texts(texts, table, source)
            table["status"][(table["status"] == Status.KEPT) & ~np.fromiter(map(bool, texts), bool)] = Status.EMPTY
        return texts

    def on_ids(self, batch: Batch, origin: Origin) -> Batch:
        for transform in self.of_ids:
            batch = _without_removed_ids(transform.on_ids(batch, origin))
        # Each part of a global shuffle reads all units, and its own process should not have to. Its source is tokens,
        # which have no damaged entries whose places would move.
        return batch.where(batch.table["status"] != Status.OTHER_PART)


def _without_removed_ids(batch: Batch) -> Batch:
    removed = (batch.table["status"] != Status.KEPT) & (batch.table["length"] > 0)
    if not removed.any():
        return batch
    kept = batch.where(~removed)
    batch.table["length"][removed] = 0
    return Batch(kept.ids, batch.table, kept.columns)
