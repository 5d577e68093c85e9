"""What a worker finds of a text in one stretch of a shard."""

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash

from tokprep.actions.seams import CONTEXT_BYTES, Match, Piece, Seam
from tokprep.actions.spelled import Block, Spelled
from tokprep.errors import TokprepError
from tokprep.output.manifest import Shard
from tokprep.tables import PADDING, Array


class Stretch(NamedTuple):
    shard: Shard
    before: int  # the tokens of the split that precede the shard
    start: int
    stop: int


@dataclass
class Scanned:
    count: int = 0
    matches: list[Match] = field(default_factory=list)  # the first few
    pieces: list[Piece] = field(default_factory=list)
    documents: int = 0  # that begin in it


@dataclass
class Scanner:
    spelled: Spelled
    needle: bytes
    limit: int

    def scan(self, stretch: Stretch) -> Scanned:
        try:
            return self._scan(stretch)
        except (IndexError, ValueError, OverflowError, zipfile.BadZipFile):
            name = f"{self.spelled.folder.path}/{stretch.shard.file}"
            raise TokprepError(f"{name} or its index is damaged. Find the bad file with action=verify.") from None

    def _scan(self, stretch: Stretch) -> Scanned:
        found = Scanned()
        for block in self.spelled.blocks(stretch.shard, stretch.start, stretch.stop):
            stops, places = block.stops, find(block.text, self.needle)
            runs = stops.searchsorted(places, "right")
            is_within = (block.starts[runs] <= places) & (places + len(self.needle) <= stops[runs])
            found.count += int(is_within.sum())
            for hit in np.flatnonzero(is_within)[: self.limit - len(found.matches)]:
                found.matches.append(self._match(block, stretch.before, runs[hit], int(places[hit])))
            begins = (block.runs.firsts["position"] == 0) & (block.runs.firsts["input"] != PADDING)
            found.pieces += self._pieces(block, stretch.before, found.documents + np.cumsum(begins))
            found.documents += int(begins.sum())
        return found

    def _match(self, block: Block, before: int, run: int, place: int) -> Match:
        token, end = int(block.offsets.searchsorted(place, "right")) - 1, place + len(self.needle)
        return Match(
            before + block.start + int(block.runs.edges[run] - block.edges[run]) + token,
            place - int(block.offsets[token]),
            block.text[max(place - CONTEXT_BYTES, block.starts[run]) : place].tobytes(),
            block.text[end : min(end + CONTEXT_BYTES, block.offsets[block.edges[run + 1]])].tobytes(),
        )

    def _pieces(self, block: Block, before: int, documents: Array) -> Iterator[Piece]:
        runs, size, is_scattered = block.runs, len(self.needle), self.spelled.is_scattered
        opens, closes = runs.firsts["position"] > 0, block.is_open.copy()
        closes[:-1] &= is_scattered
        width = self.spelled.folder.manifest.row_tokens or 1
        is_sure = not is_scattered or block.start % width > 0 or int(runs.firsts["end"][0]) - block.start >= width
        for run in np.flatnonzero(opens | closes).tolist():
            start, stop = int(block.starts[run]), int(block.offsets[block.edges[run + 1]])
            tail = block.text[max(stop - size + 1, start) : stop].tobytes() if closes[run] else b""
            yield Piece(
                documents=int(documents[run]),
                opens=_seam(runs.firsts[run], 0) if opens[run] else None,
                closes=_seam(runs.lasts[run], int(runs.last_lengths[run])) if closes[run] else None,
                follows=bool(opens[run]) and run == 0 and is_sure,
                head=block.text[start : min(start + size + CONTEXT_BYTES, stop)].tobytes() if opens[run] else b"",
                tail_hash=xxhash.xxh3_64_intdigest(tail),
                begun=[(n, self._match(block, before, run, stop - n)) for n in overlaps(tail, self.needle)],
            )


def find(text: Array, needle: bytes) -> Array:
    """Where it starts, also within another match. Unlike `bytes.find`, this takes no Python step for each.

    >>> find(np.frombuffer(b"banana", np.uint8), b"ana").tolist()
    [1, 3]
    """
    count = max(len(text) - len(needle) + 1, 0)
    may_start = np.ones(count, bool)
    for offset in {0, len(needle) // 2, len(needle) - 1}:
        may_start &= text[offset : offset + count] == needle[offset]
    places = np.flatnonzero(may_start)
    for offset, byte in enumerate(needle):
        if not len(places := places[text[offset:][places] == byte]):
            break
    return places


def overlaps(tail: bytes, needle: bytes) -> Iterator[int]:
    """The lengths of those ends of `tail` with which `needle` begins.

    >>> list(overlaps(b"xaba", b"abacus"))
    [3, 1]
    """
    place = -1
    while (place := tail.find(needle[0], place + 1)) >= 0:
        if needle.startswith(tail[place:]):
            yield len(tail) - place


def _seam(segment: Array, tokens_on: int) -> Seam:
    _, record, after_byte, number, position = segment.item()
    return number, record, after_byte, position + tokens_on
