"""Packers lay documents out in rows of equal length.

A job takes one as `Job(packer=..., seq_len=...)`. `Concat`, `Pad` and `BestFit` are built in. To write your own,
implement `Packer`, usually with `cut` and `fill_rows`. A *piece* is a document, or a part of one that fits into a row.
"""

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

_BATCH_TOKENS = 1 << 20  # `fill_rows` yields about this many at a time.


class Packer(Protocol):
    """What a job needs of a packer. Any object with these two members will do.

    Examples:
        >>> class OneToARow:
        ...     pads = True
        ...
        ...     def pack(self, documents, row_tokens, pad_id):
        ...         pieces = cut(documents, row_tokens)
        ...         return fill_rows(pieces, range(len(pieces)), row_tokens, pad_id)
        >>> next(OneToARow().pack(Batch.of([[1], [2, 2]]), row_tokens=2, pad_id=0)).ids.tolist()
        [1, 0, 2, 2]
    """

    pads: ClassVar[bool]
    """If true, `pack` must yield whole rows, with their padding. If false, the job cuts its ids into rows."""

    def pack(self, documents: Batch, row_tokens: int, pad_id: int) -> Iterator[Batch]:
        """Arrange up to `shuffle_window` documents, and yield them in the order in which they are to be written.

        This runs in a worker. It must give the same result for the same documents, and keep nothing between calls.
        It is called only if the job has rows. The manifest counts any tokens that it leaves out or adds.

        Args:
            documents: The documents, each with its EOS.
            row_tokens: The length of a row.
            pad_id: The id with which to fill up a row.
        """


@dataclass(kw_only=True)
class _BuiltIn:
    """The setting that all built-in packers have. The job applies it before they get the documents."""

    overflow: str = "auto"


@dataclass
class Concat(_BuiltIn):
    """Put documents back to back, without padding. This is the default packer.

    With `seq_len`, a row ends after that many tokens, even inside a document. A last short row is dropped and counted.

    Args:
        overflow: What to do with a document that is longer than a row: "split", "truncate" or "drop". The default,
            "auto", splits text and drops conversations.

    Examples:
        >>> next(Concat().pack(Batch.of([[1, 1], [2, 2, 2, 2]]), row_tokens=3, pad_id=0)).ids.reshape(-1, 3).tolist()
        [[1, 1, 2], [2, 2, 2]]
    """

    pads: ClassVar[bool] = False

    def pack(self, documents: Batch, row_tokens: int, pad_id: int) -> Iterator[Batch]:
        yield documents


class ByLength(_BuiltIn):
    """The base of the packers that look at lengths alone.

    They can arrange a table without its ids, so that no id moves until its shard is written.
    """

    pads: ClassVar[bool] = True

    def choose_rows(self, lengths: Array, row_tokens: int) -> Array:
        """Return a row number for each piece. Pieces with the same number share a row."""
        raise NotImplementedError

    def pack(self, documents: Batch, row_tokens: int, pad_id: int) -> Iterator[Batch]:
        pieces = cut(documents, row_tokens)
        return fill_rows(pieces, self.choose_rows(pieces.table["length"], row_tokens), row_tokens, pad_id)

    def arrange(self, table: Array, row_tokens: int) -> Array:
        """Return the table of the batches that `pack` would yield for these documents."""
        pieces = _cut_table(table, row_tokens)
        order, row_starts = _group_by_row(self.choose_rows(pieces["length"], row_tokens))
        return _with_padding(pieces.take(order), row_starts, row_tokens)


@dataclass
class Pad(ByLength):
    """Give each document rows of its own, and pad the last of them. The job needs `seq_len`.

    Args:
        overflow: What to do with a document that is longer than a row: "split", "truncate" or "drop". The default,
            "auto", splits text and drops conversations.

    Examples:
        >>> next(Pad().pack(Batch.of([[1, 1, 1, 1], [2]]), row_tokens=3, pad_id=0)).ids.reshape(-1, 3).tolist()
        [[1, 1, 1], [1, 0, 0], [2, 0, 0]]
    """

    def choose_rows(self, lengths: Array, row_tokens: int) -> Array:
        return np.arange(len(lengths))


@dataclass
class BestFit(ByLength):
    """Fill rows with whole documents and little padding. The job needs `seq_len`.

    This is best-fit decreasing (Ding et al. 2024). It takes `shuffle_window` documents, the longest first, and puts
    each into the fullest row that has room for it. Only a document that is longer than a row is cut.

    Args:
        overflow: What to do with a document that is longer than a row: "split", "truncate" or "drop". The default,
            "auto", splits text and drops conversations.

    Examples:
        >>> documents = Batch.of([[1, 1], [2, 2, 2], [3], [4]])
        >>> next(BestFit().pack(documents, row_tokens=4, pad_id=0)).ids.reshape(-1, 4).tolist()
        [[1, 1, 4, 0], [2, 2, 2, 3]]
    """

    def choose_rows(self, lengths: Array, row_tokens: int) -> Array:
        longest_first = np.argsort(-lengths, kind="stable")
        rows = np.empty(len(lengths), np.int64)
        rows_by_room: dict[int, list[int]] = {}  # A row's room is the number of tokens that it can still take.
        rooms: list[int] = []  # The rooms that any row has, in ascending order.
        for piece, length in zip(longest_first.tolist(), lengths[longest_first].tolist(), strict=True):
            tightest = bisect_left(rooms, length)
            if tightest < len(rooms):
                room = rooms[tightest]
                row = rows_by_room[room].pop()
                if not rows_by_room[room]:
                    del rooms[tightest]
            else:
                # A new row gets its first piece's number, so rows follow the documents' order and not their lengths.
                room = row_tokens
                row = piece
            rows[piece] = row
            room -= length
            rows_with_room = rows_by_room.setdefault(room, [])
            if not rows_with_room:
                insort(rooms, room)
            rows_with_room.append(row)
        return rows


@dataclass(frozen=True)
class Packing:
    """A job's packer with its settings, and what the other stages need to know of it."""

    packer: Packer
    row_tokens: int | None
    window: int  # The number of documents that are packed together.
    pad_id: int

    @property
    def pads(self) -> bool:
        return self.packer.pads

    @property
    def by_window(self) -> bool:
        """Whether documents have to be collected into windows and packed. `Concat` leaves them as they are."""
        return bool(self.row_tokens) and not self._packs_as(Concat)

    @property
    def needs_ids(self) -> bool:
        """Whether the packer has to be given the ids, as a user's own does, and not only their table."""
        return self.by_window and not self._packs_as(ByLength)

    def _packs_as(self, built_in: type[Packer]) -> bool:
        """Return whether the packer has a built-in class's `pack`. A subclass may have overridden that."""
        return getattr(self.packer.pack, "__func__", None) is built_in.pack


def cut(documents: Batch, row_tokens: int) -> Batch:
    """Cut each document into pieces that fit into a row: some full rows, and a remainder.

    Args:
        documents: The documents to cut. The ids are not copied.
        row_tokens: The length of a row.

    Examples:
        >>> cut(Batch.of([[1, 2, 3], [4]]), row_tokens=2).tolist()
        [[1, 2], [3], [4]]
    """
    return Batch(documents.ids, _cut_table(documents.table, row_tokens), documents.columns)


def fill_rows(pieces: Batch, rows: Sequence[int] | Array, row_tokens: int, pad_id: int) -> Iterator[Batch]:
    """Put pieces into the rows that were chosen for them, and yield batches of padded rows.

    Args:
        pieces: Entries that are no longer than a row, as `cut` returns them.
        rows: A row number for each piece. Pieces with the same number share a row, and must fit into it. The rows
            come in the order of their numbers, which need not be consecutive.
        row_tokens: The length of a row.
        pad_id: The id with which to fill up a row.

    Examples:
        >>> next(fill_rows(Batch.of([[1], [2], [3]]), [9, 5, 9], row_tokens=3, pad_id=0)).ids.reshape(-1, 3).tolist()
        [[2, 0, 0], [1, 3, 0]]
    """
    if len(rows) != len(pieces):
        raise TokprepError(
            f"The packer gave fill_rows {len(pieces):,} pieces and {len(rows):,} rows. Give one for each."
        )
    order, all_row_starts = _group_by_row(np.asarray(rows))
    row_count = len(all_row_starts) - 1
    rows_per_batch = max(_BATCH_TOKENS // row_tokens, 1)
    for first_row in range(0, row_count, rows_per_batch):
        row_starts = all_row_starts[first_row : first_row + rows_per_batch + 1]
        content = pieces.take(order[row_starts[0] : row_starts[-1]])
        table = _with_padding(content.table, row_starts - row_starts[0], row_tokens)
        is_content = np.repeat(table["input"] != PADDING, table["length"])
        columns = {name: _scatter(values, is_content, 0) for name, values in content.columns.items()}
        yield Batch(_scatter(content.ids, is_content, pad_id), table, columns)


def _cut_table(table: Array, row_tokens: int) -> Array:
    """Do to a table what `cut` does to a batch."""
    piece_counts = -(-table["length"] // row_tokens)  # This rounds up.
    pieces = np.repeat(table, piece_counts)
    tokens_before = tables.count_up(piece_counts) * row_tokens
    pieces["position"] += tokens_before
    pieces["length"] = np.minimum(pieces["length"] - tokens_before, row_tokens)
    return pieces


def _group_by_row(rows: Array) -> tuple[Array, Array]:
    """Return the order that sorts pieces by row, and each row's first index in that order followed by its length.

    >>> [part.tolist() for part in _group_by_row(np.array([9, 5, 9]))]
    [[1, 0, 2], [0, 1, 3]]
    """
    order = np.argsort(rows, kind="stable")
    _, row_starts = np.unique(rows[order], return_index=True)
    return order, np.append(row_starts, len(order))


def _with_padding(table: Array, row_starts: Array, row_tokens: int) -> Array:
    """Insert an entry of padding after each row that is not full. `row_starts` is as `_group_by_row` returns it."""
    used_tokens = np.diff(tables.offsets(table)[row_starts])
    fullest = used_tokens.max(initial=0)
    if fullest > row_tokens:
        raise TokprepError(
            f"The packer put {fullest:,} tokens into a row of {row_tokens:,}. "
            "Have it call tokprep.packers.cut first, and open a new row when a piece does not fit."
        )
    padding = np.zeros(len(used_tokens), table.dtype)
    padding["input"] = PADDING
    padding["length"] = row_tokens - used_tokens
    is_short = padding["length"] > 0
    row_ends = row_starts[1:]
    return np.insert(table, row_ends[is_short], padding[is_short])


def _scatter(values: Array, mask: Array, filler: int) -> Array:
    """Return an array that has the values where `mask` is true, and `filler` elsewhere."""
    result = np.full(len(mask), filler, values.dtype)
    result[mask] = values
    return result
