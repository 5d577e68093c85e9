"""Packers lay documents out in rows of equal length."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from tokprep import tables
from tokprep.batch import Batch
from tokprep.errors import TokprepError
from tokprep.tables import PADDING, Array

__all__ = ["Batch", "BestFit", "Concat", "Packer", "Pad", "cut", "fill_rows"]

_BLOCK_TOKENS = 1 << 20


class Packer(Protocol):
    pads: ClassVar[bool]
    """If true, `pack` must give whole rows."""

    def pack(self, documents: Batch, row_tokens: int, pad_id: int) -> Iterator[Batch]:
        """Lay out one window of documents. This runs in a worker."""


@dataclass(kw_only=True)
class _BuiltIn:
    overflow: str = "auto"
    """For a document longer than a row: `split`, `truncate` or `drop`. `auto` splits text and drops conversations."""


@dataclass
class Concat(_BuiltIn):
    """Documents back to back. Rows end wherever the count says, and the last short row is dropped and counted."""

    pads: ClassVar[bool] = False

    def pack(self, documents: Batch, row_tokens: int, pad_id: int) -> Iterator[Batch]:
        yield documents


class ByLength(_BuiltIn):
    """A packer that looks at lengths alone. It can arrange a table, so that no id moves until its shard is written."""

    pads: ClassVar[bool] = True

    def choose_rows(self, lengths: Array, row_tokens: int) -> Array:
        """A row for each piece."""
        raise NotImplementedError

    def pack(self, documents: Batch, row_tokens: int, pad_id: int) -> Iterator[Batch]:
        pieces = cut(documents, row_tokens)
        return fill_rows(pieces, self.choose_rows(pieces.table["length"], row_tokens), row_tokens, pad_id)

    def arrange(self, table: Array, row_tokens: int) -> Array:
        """The table of what `pack` would give."""
        pieces = _cut(table, row_tokens)
        order, edges = _by_row(self.choose_rows(pieces["length"], row_tokens))
        return _padded(pieces.take(order), edges, row_tokens)


@dataclass
class Pad(ByLength):
    """Each document gets rows of its own.

    >>> next(Pad().pack(Batch.of([[1, 1, 1, 1], [2]]), row_tokens=3, pad_id=0)).ids.reshape(-1, 3).tolist()
    [[1, 1, 1], [1, 0, 0], [2, 0, 0]]
    """

    def choose_rows(self, lengths: Array, row_tokens: int) -> Array:
        return np.arange(len(lengths))


@dataclass
class BestFit(ByLength):
    """Best-fit decreasing (Ding et al. 2024). Only a document longer than a row is cut.

    >>> documents = Batch.of([[1, 1], [2, 2, 2], [3], [4]])
    >>> next(BestFit().pack(documents, row_tokens=4, pad_id=0)).ids.reshape(-1, 4).tolist()
    [[1, 1, 4, 0], [2, 2, 2, 3]]
    """

    def choose_rows(self, lengths: Array, row_tokens: int) -> Array:
        longest_first = np.argsort(-lengths, kind="stable")
        # A row is named after the piece that opened it, which puts rows in the documents' order and not by length.
        rows = np.empty(len(lengths), np.int64)
        waiting: dict[int, list[int]] = {}  # rows by the room that they have left
        rooms: list[int] = []
        for piece, length in zip(longest_first.tolist(), lengths[longest_first].tolist(), strict=True):
            row, room = piece, row_tokens
            if (tightest := bisect_left(rooms, length)) < len(rooms):
                room = rooms[tightest]
                row = waiting[room].pop()
                if not waiting[room]:
                    del rooms[tightest]
            rows[piece] = row
            if not waiting.setdefault(room - length, []):
                insort(rooms, room - length)
            waiting[room - length].append(row)
        return rows


@dataclass(frozen=True)
class Packing:
    """A job's packer with its settings, and what the other stages need to know of it."""

    packer: Packer
    row_tokens: int | None
    window: int  # in documents
    pad_id: int

    @property
    def pads(self) -> bool:
        return self.packer.pads

    @property
    def by_window(self) -> bool:
        """Whether the packer has anything to do."""
        return bool(self.row_tokens) and not self._packs_as(Concat)

    @property
    def needs_ids(self) -> bool:
        return self.by_window and not self._packs_as(ByLength)

    def _packs_as(self, built_in: type[Packer]) -> bool:
        return getattr(self.packer.pack, "__func__", None) is built_in.pack  # a subclass may have its own


def cut(documents: Batch, row_tokens: int) -> Batch:
    """Cut each document into pieces: full rows, and a remainder.

    >>> cut(Batch.of([[1, 2, 3], [4]]), row_tokens=2).tolist()
    [[1, 2], [3], [4]]
    """
    return Batch(documents.ids, _cut(documents.table, row_tokens), documents.columns)


def fill_rows(pieces: Batch, rows: Sequence[int] | Array, row_tokens: int, pad_id: int) -> Iterator[Batch]:
    """Put the pieces with the same number in `rows` side by side, and pad them. Rows come in the numbers' order.

    >>> next(fill_rows(Batch.of([[1], [2], [3]]), [9, 5, 9], row_tokens=3, pad_id=0)).ids.reshape(-1, 3).tolist()
    [[2, 0, 0], [1, 3, 0]]
    """
    if len(rows) != len(pieces):
        raise TokprepError(
            f"The packer gave fill_rows {len(pieces):,} pieces and {len(rows):,} rows. Give one for each."
        )
    order, edges = _by_row(np.asarray(rows))
    step = max(_BLOCK_TOKENS // row_tokens, 1)
    for first in range(0, len(edges) - 1, step):
        block = edges[first : first + step + 1]
        content = pieces.take(order[block[0] : block[-1]])
        table = _padded(content.table, block - block[0], row_tokens)
        is_content = np.repeat(table["input"] != PADDING, table["length"])
        columns = {name: _spread(values, is_content, 0) for name, values in content.columns.items()}
        yield Batch(_spread(content.ids, is_content, pad_id), table, columns)


def _cut(table: Array, row_tokens: int) -> Array:
    counts = -(-table["length"] // row_tokens)
    pieces = np.repeat(table, counts)
    skipped = tables.count_up(counts) * row_tokens
    pieces["position"] += skipped
    pieces["length"] = np.minimum(pieces["length"] - skipped, row_tokens)
    return pieces


def _by_row(rows: Array) -> tuple[Array, Array]:
    """The order that brings each row's pieces together, and the rows' edges in that order."""
    order = np.argsort(rows, kind="stable")
    return order, np.append(np.unique(rows[order], return_index=True)[1], len(order))


def _padded(table: Array, edges: Array, row_tokens: int) -> Array:
    padding = np.zeros(len(edges) - 1, table.dtype)
    padding["input"], padding["length"] = PADDING, row_tokens - np.diff(tables.offsets(table)[edges])
    if (excess := -padding["length"].min(initial=0)) > 0:
        raise TokprepError(
            f"The packer put {row_tokens + excess:,} tokens into a row of {row_tokens:,}. "
            "Have it call tokprep.packers.cut first, and open a new row when a piece does not fit."
        )
    short = padding["length"] > 0
    return np.insert(table, edges[1:][short], padding[short])


def _spread(values: Array, places: Array, filler: int) -> Array:
    spread = np.full(len(places), filler, values.dtype)
    spread[places] = values
    return spread
