"""Packers lay documents out in rows of equal length."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from tokprep.batch import ENTRY, PADDING, Array, Batch, count_up

__all__ = ["Batch", "BestFit", "Concat", "Packer", "Pad"]

_BLOCK_TOKENS = 1 << 20


class Packer(Protocol):
    pads: ClassVar[bool]
    """If true, `pack` gets one window of documents at a time and must give whole rows."""

    def pack(self, documents: Batch, row_tokens: int, pad_id: int) -> Iterator[Batch]: ...


@dataclass
class Concat:
    """Documents back to back. Rows end wherever the count says, and the last short row is dropped and counted."""

    pads: ClassVar[bool] = False

    def pack(self, documents: Batch, row_tokens: int, pad_id: int) -> Iterator[Batch]:
        yield documents


@dataclass
class Pad:
    """Each document gets rows of its own.

    >>> next(Pad().pack(Batch.of([[1, 1, 1, 1], [2]]), row_tokens=3, pad_id=0)).ids.reshape(-1, 3).tolist()
    [[1, 1, 1], [1, 0, 0], [2, 0, 0]]
    """

    pads: ClassVar[bool] = True

    def pack(self, documents: Batch, row_tokens: int, pad_id: int) -> Iterator[Batch]:
        pieces = _cut(documents, row_tokens)
        return _fill_rows(pieces, np.arange(len(pieces)), row_tokens, pad_id)


@dataclass
class BestFit:
    """Best-fit decreasing (Ding et al. 2024). Only a document longer than a row is cut.

    >>> documents = Batch.of([[1, 1], [2, 2, 2], [3], [4]])
    >>> next(BestFit().pack(documents, row_tokens=4, pad_id=0)).ids.reshape(-1, 4).tolist()
    [[1, 1, 4, 0], [2, 2, 2, 3]]
    """

    pads: ClassVar[bool] = True

    def pack(self, documents: Batch, row_tokens: int, pad_id: int) -> Iterator[Batch]:
        pieces = _cut(documents, row_tokens)
        lengths = pieces.table["length"]
        longest_first = np.argsort(-lengths, kind="stable")
        # A row is named after the piece that opened it, which puts rows in the documents' order and not by length.
        rows = np.empty(len(pieces), np.int64)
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
        return _fill_rows(pieces, rows, row_tokens, pad_id)


def _cut(documents: Batch, row_tokens: int) -> Batch:
    """Cut documents into full rows and a remainder."""
    counts = -(-documents.table["length"] // row_tokens)
    table = np.repeat(documents.table, counts)
    skipped = count_up(counts) * row_tokens
    table["position"] += skipped
    table["length"] = np.minimum(table["length"] - skipped, row_tokens)
    return Batch(documents.ids, table)


def _fill_rows(pieces: Batch, rows: Array, row_tokens: int, pad_id: int) -> Iterator[Batch]:
    """Put the pieces with the same entry in `rows` side by side, and pad them."""
    order = np.argsort(rows, kind="stable")
    edges = np.append(np.flatnonzero(np.diff(rows[order], prepend=-1)), len(order))
    step = max(_BLOCK_TOKENS // row_tokens, 1)
    for first in range(0, len(edges) - 1, step):
        block = edges[first : first + step + 1]
        content = pieces.take(order[block[0] : block[-1]])
        used = np.diff(content.offsets[block - block[0]])
        ids = np.full((len(used), row_tokens), pad_id, pieces.ids.dtype)
        ids[np.arange(row_tokens) < used[:, None]] = content.ids
        padding = np.zeros(len(used), ENTRY)
        padding["input"], padding["length"] = PADDING, row_tokens - used
        short = used < row_tokens
        yield Batch(ids.ravel(), np.insert(content.table, (block[1:] - block[0])[short], padding[short]))
