"""Which columns a job's batches have, and so how they are laid out as bytes."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tokprep import tables
from tokprep.batch import Batch
from tokprep.tables import ENTRY, Array


@dataclass(frozen=True)
class Column:
    name: str
    dtype: str
    per_token: bool = False  # or else for each document


MASK = Column("mask", "u1", per_token=True)
"""1 for a token that is trained. Only a job with conversations has it."""


@dataclass(frozen=True)
class Schema:
    id_type: np.dtype[Any]
    columns: tuple[Column, ...] = ()

    def plus(self, columns: Iterable[Column]) -> "Schema":
        return Schema(self.id_type, (*self.columns, *columns))

    @cached_property
    def table_type(self) -> np.dtype[Any]:
        return np.dtype([*ENTRY.descr, *((one.name, one.dtype) for one in self.columns if not one.per_token)])

    @cached_property
    def token_type(self) -> np.dtype[Any]:
        """A stored token is its id and its columns side by side, so that whatever moves ids moves those too."""
        return np.dtype([("id", self.id_type), *self._token_columns.items()])

    def conform(self, batch: Batch) -> Batch:
        """Give a batch just these columns. Those that are new hold zeros."""
        columns = {name: batch.column(name, dtype) for name, dtype in self._token_columns.items()}
        return Batch(batch.ids, tables.convert(batch.table, self.table_type), columns)

    def tokens_of(self, batch: Batch) -> Array:
        if not self._token_columns:
            return np.ascontiguousarray(batch.ids, self.id_type).view(self.token_type)
        tokens = np.empty(len(batch.ids), self.token_type)
        for name, values in {"id": batch.ids, **self.conform(batch).columns}.items():
            tokens[name] = values
        return tokens

    def batch_of(self, tokens: Array, table: Array) -> Batch:
        columns = {name: np.ascontiguousarray(tokens[name]) for name in self._token_columns}
        return Batch(np.ascontiguousarray(tokens["id"]), table, columns)

    @cached_property
    def _token_columns(self) -> dict[str, np.dtype[Any]]:
        return {column.name: np.dtype(column.dtype) for column in self.columns if column.per_token}
