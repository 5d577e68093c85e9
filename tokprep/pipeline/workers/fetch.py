"""Encoding reads of remote inputs, while threads of the same worker download what comes next."""

import weakref
from collections.abc import Iterator
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import cached_property

from tokprep.pipeline.reads import BEGINNING, Position, Read
from tokprep.pipeline.workers.blocks import Block, BlockWriter
from tokprep.storage.remote.ahead import Ahead, Downloads, current

_GUESS_BYTES_PER_TOKEN = 1  # on the low side even for compressed text, so that little is fetched in vain


@dataclass(kw_only=True)
class FetchingBlockWriter(BlockWriter):
    connections: int  # of each worker

    def blocks(self, read: Read, start: Position, enough_tokens: float) -> Iterator[Block]:
        """The downloads begin with this call, and end when its generator is let go, whether or not that has run."""
        ahead, context = self._ahead(read, start, enough_tokens), copy_context()
        if downloads := not self._was_encoded(read, start):
            ahead.begin()
        context.run(current.set, ahead)
        encodes = downloads and not self.sources[read.source].is_tokenized
        blocks = self._within(context, super().blocks(read, start, enough_tokens), encodes=encodes)
        weakref.finalize(blocks, ahead.close)
        return blocks

    def _within(self, context: Context, blocks: Iterator[Block], *, encodes: bool) -> Iterator[Block]:
        if encodes:
            self.encoder.encoder.load()  # while the first bytes are on their way
        while block := context.run(next, blocks, None):
            yield block

    @cached_property
    def _downloads(self) -> Downloads:
        return Downloads(self.connections)

    def _ahead(self, read: Read, start: Position, enough_tokens: float) -> Ahead:
        ahead = Ahead(self._downloads, enough_tokens * _GUESS_BYTES_PER_TOKEN)
        if ranges_of := getattr(self.sources[read.source].stage, "_ranges_of", None):
            for unit in (read.share.unit(self.inputs, unit_id) for unit_id in read.units[start[0] :]):
                if unit.input.is_remote and (find_ranges := ranges_of(unit)):
                    ahead.add(unit, find_ranges)
        return ahead

    def _was_encoded(self, read: Read, start: Position) -> bool:
        """If only its beginning was, the downloads start when the rest is opened."""
        is_stored = self.is_durable and any(self._find(read, position) for position in {start, BEGINNING})
        return is_stored or bool(self.encoder.cache and self.encoder.cache.get(read, start))
