"""A stretch of a shard as text, a block at a time, cut into runs that each lie within one document."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from tokprep.actions.sieve import Sieve
from tokprep.output import index
from tokprep.output.folder import Folder
from tokprep.output.manifest import Shard
from tokprep.sinks.stored import has_ids, id_blocks, stored_texts
from tokprep.tables import PADDING, Array
from tokprep.tokenization.spelling import Speller

BLOCK_TOKENS = 1 << 18  # so that a block's text stays in the processor's cache

_IN_ORDER = ("tokprep.packers.Concat", "tokprep.packers.Pad")


class Runs(NamedTuple):
    firsts: Array  # the first segment of each
    lasts: Array
    last_lengths: Array
    edges: Array  # in tokens from the block's start


class Block(NamedTuple):
    start: int  # in tokens from the shard's start
    text: Array  # as bytes, without padding, the EOS and BOS around documents, and documents that cannot match
    offsets: Array  # where each token that was spelled starts in `text`
    edges: Array  # of the runs, among those tokens
    runs: Runs
    starts: Array  # of each run in `text`
    is_open: Array  # for each run, whether its document may go on

    @property
    def stops(self) -> Array:
        return self.offsets[self.edges[1:]]


@dataclass
class Spelled:
    folder: Folder
    speller: Speller
    sieve: Sieve

    @property
    def is_scattered(self) -> bool:
        """Whether the packer may have put the pieces of a document apart."""
        return self.folder.manifest.config["packer"]["_target_"] not in _IN_ORDER

    def blocks(self, shard: Shard, start: int, stop: int) -> Iterator[Block]:
        """Only a shard whose ids are stored as they are can be read in part."""
        segments = self.folder.segments(shard).map()
        if shard.offset is None and not has_ids(self.folder):
            yield from self._of_texts(stored_texts(self.folder, shard), segments, shard.length)
            return
        if (stored := self.folder.ids(shard)) is None:
            found = _regrouped(id_blocks(self.folder, shard))
        else:
            found = (stored[first : min(first + BLOCK_TOKENS, stop)] for first in range(start, stop, BLOCK_TOKENS))
        for ids in found:
            yield self._of_ids(ids, start, self._runs(segments, start, start + len(ids)))
            start += len(ids)

    def _runs(self, segments: Array, start: int, stop: int, *, whole_rows: bool = False) -> Runs:
        found, lengths = index.overlapping(segments, start, stop)
        edges, width = np.append(0, np.cumsum(lengths)), self.folder.manifest.row_tokens or 1
        carries_on = index.continues(found[:-1], lengths[:-1], found[1:])
        if self.is_scattered:  # a remainder may happen to follow another document of its record
            carries_on &= lengths[1:] >= width
        if whole_rows:
            carries_on |= edges[1:-1] % width > 0
        opens = np.flatnonzero(np.concatenate([[True], ~carries_on, [True]]))
        return Runs(found[opens[:-1]], found[opens[1:] - 1], lengths[opens[1:] - 1], edges[opens])

    def _of_ids(self, ids: Array, start: int, runs: Runs) -> Block:
        tokenizer, silent = self.folder.manifest.tokenizer, self.speller.silent_id
        ids, is_padding = ids.astype(np.uint32), runs.firsts["input"] == PADDING
        if is_padding.any():
            ids[np.repeat(is_padding, np.diff(runs.edges))] = silent
        if has_front := tokenizer.add_bos or tokenizer.eos_first:
            fronts = runs.edges[:-1][runs.firsts["position"] == 0]
            ids[fronts[(ids[fronts] == tokenizer.bos_id) | (ids[fronts] == tokenizer.eos_id)]] = silent
        is_ended = (ids[runs.edges[1:] - 1] == tokenizer.eos_id) & (tokenizer.add_eos and not tokenizer.eos_first)
        ids[runs.edges[1:][is_ended] - 1] = silent
        is_open, lengths = ~(is_ended | is_padding), np.diff(runs.edges)
        is_cut = (runs.firsts["position"] > 0) | (is_open & self.is_scattered)
        is_cut[-1] |= is_open[-1]
        is_spelled = is_cut | self.sieve.may_match(ids, runs.edges[:-1])
        text, offsets = self.speller.spellings.join(ids if is_spelled.all() else ids[np.repeat(is_spelled, lengths)])
        edges = np.append(0, np.cumsum(lengths * is_spelled))
        starts = offsets[edges[:-1]]
        if self.speller.adds_space:
            opening = np.flatnonzero((runs.firsts["position"] <= has_front) & (starts < offsets[edges[1:]]))
            starts[opening] += text[starts[opening]] == ord(" ")
        return Block(start, text, offsets, edges, runs, starts, is_open)

    def _of_texts(self, texts: Iterator[str], segments: Array, length: int) -> Iterator[Block]:
        """All of a row's text counts as its first token's."""
        width = self.folder.manifest.row_tokens
        ends, first = np.arange(width, length + 1, width) if width else segments["end"].astype(np.int64), 0
        while first < len(ends):
            start = int(ends[first - 1]) if first else 0
            stop = min(int(ends.searchsorted(start + BLOCK_TOKENS)) + 1, len(ends))
            rows = [text.encode() for text in islice(texts, stop - first)]
            offsets = np.append(0, np.repeat(np.cumsum([*map(len, rows)]), np.diff(ends[first:stop], prepend=start)))
            runs = self._runs(segments, start, int(ends[stop - 1]), whole_rows=True)
            text = np.frombuffer(b"".join(rows), np.uint8)
            yield Block(
                start, text, offsets, runs.edges, runs, offsets[runs.edges[:-1]], runs.lasts["input"] != PADDING
            )
            first = stop


def _regrouped(arrays: Iterable[Array]) -> Iterator[Array]:
    held, size = [], 0
    for array in arrays:
        held.append(array)
        if (size := size + len(array)) >= BLOCK_TOKENS:
            yield from np.array_split(np.concatenate(held), size // BLOCK_TOKENS)
            held, size = [], 0
    if size:
        yield np.concatenate(held)
