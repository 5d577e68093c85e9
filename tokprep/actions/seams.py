"""Finding a text where a row, a shard or a worker's share cuts a document, from the ends of its pieces."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

CONTEXT_BYTES = 120

Seam = tuple[int, int, int, int]
"""A document's input, record and after_byte, and the position of the token after the cut."""


class Match(NamedTuple):
    token: int  # in which it begins, counted from the start of the split
    byte: int  # within that token
    before: bytes
    after: bytes


class Piece(msgspec.Struct):
    """A stretch of a document that may go on elsewhere, at either end."""

    documents: int  # that begin before it
    opens: Seam | None
    closes: Seam | None
    follows: bool  # it is sure to carry on the piece before it
    head: bytes  # enough for the rest of a match and its context
    tail_hash: int
    begun: list[tuple[int, Match]]  # the matches that its end cuts off, each with how many bytes it has so far
    next: "Piece | None" = None


class Seams:
    """Takes the pieces of a split in order. Those of one document lie at most `window` documents apart."""

    def __init__(self, needle: bytes, window: int) -> None:
        self._needle, self._window = needle, window
        self._held = deque[Piece]()
        self._documents = 0
        self.doubtful = 0  # cuts that a match may cross, but whose sides cannot be paired

    def add(self, pieces: Iterable[Piece], documents: int) -> Iterator[Match]:
        """The pieces count documents from the end of those that were added before."""
        for piece in pieces:
            piece.documents += self._documents
            if piece.follows and self._held and self._held[-1].closes == piece.opens:
                self._held[-1].next, piece.opens = piece, None
            self._held.append(piece)
        self._documents += documents
        if self._held and self._held[0].documents < self._documents - 3 * self._window:
            yield from self._settle(self._documents)

    def finish(self) -> Iterator[Match]:
        return self._settle(self._documents + 3 * self._window)

    def _settle(self, now: int) -> Iterator[Match]:
        self._pair(now - self._window)
        while self._held and self._held[0].documents < now - 2 * self._window:
            piece = self._held.popleft()
            following = self._text_after(piece) if piece.begun else b""
            for length, match in piece.begun:
                if following.startswith(rest := self._needle[length:]):
                    yield match._replace(after=following[len(rest) : len(rest) + CONTEXT_BYTES])

    def _pair(self, before: int) -> None:
        """The index tells records apart, but not the documents of one. Copies, as of a later epoch, may be swapped."""
        ends, starts = defaultdict[Seam, list[Piece]](list), defaultdict[Seam, list[Piece]](list)
        for piece in self._held:
            if piece.closes and not piece.next:
                ends[piece.closes].append(piece)
            if piece.opens and piece.documents < before:
                starts[piece.opens].append(piece)
                piece.opens = None
        for seam, later in starts.items():
            if len({piece.tail_hash for piece in ends[seam]}) == 1:
                for first, second in zip(ends[seam], later, strict=False):
                    first.next = second
            else:
                rests = tuple({self._needle[length:] for piece in ends[seam] for length, _ in piece.begun})
                self.doubtful += sum(piece.head.startswith(rests) for piece in later)

    def _text_after(self, piece: Piece) -> bytes:
        text, following = b"", piece.next
        while following and len(text) < len(self._needle) + CONTEXT_BYTES:
            text, following = text + following.head, following.next
        return text
