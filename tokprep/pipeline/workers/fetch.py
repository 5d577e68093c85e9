"""Encodes reads of remote inputs, while threads of the same worker download what comes next."""

import weakref
from collections.abc import Iterator
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import cached_property

from tokprep.pipeline.reads import BEGINNING, Position, Read
from tokprep.pipeline.workers.block_layout import Block
from tokprep.pipeline.workers.blocks import BlockWriter
from tokprep.runtime.worker import Handover
from tokprep.storage.remote.prefetch import DownloadPool, Prefetcher, current_prefetcher

_GUESSED_BYTES_PER_TOKEN = 1  # It is on the low side even for compressed text, so that little is fetched in vain.


@dataclass(kw_only=True)
class FetchingBlockWriter(BlockWriter):
    """A `BlockWriter` that starts to download a read's inputs before it is that read's turn."""

    connections: int  # For each worker.

    def blocks(self, read: Read, start: Position, enough_tokens: float) -> Iterator[Block | Handover]:
        """Start the downloads now. They end when the returned generator is dropped, even if it has never run."""
        prefetcher = self._plan_downloads(read, start, enough_tokens)
        blocks = super().blocks(read, start, enough_tokens)
        # If only the read's beginning was encoded before, the downloads start when the rest is opened.
        if not self._was_encoded(read, start):
            prefetcher.begin()
            if not self.sources[read.source].is_tokenized:
                blocks = self._after_loading_the_engine(blocks)
        context = copy_context()
        context.run(current_prefetcher.set, prefetcher)
        blocks = _in_context(context, blocks)
        weakref.finalize(blocks, prefetcher.close)
        return blocks

    def _after_loading_the_engine(self, blocks: Iterator[Block | Handover]) -> Iterator[Block | Handover]:
        """Load the tokenizer while the first bytes are on their way."""
        self.encoder.encoder.load()
        yield from blocks

    @cached_property
    def _download_pool(self) -> DownloadPool:
        return DownloadPool(self.connections, self.sizes.download_piece_bytes)

    def _plan_downloads(self, read: Read, start: Position, enough_tokens: float) -> Prefetcher:
        """Return a prefetcher that knows the read's remote units from `start` on, but has not begun to download."""
        prefetcher = Prefetcher(self._download_pool, read.source, enough_tokens * _GUESSED_BYTES_PER_TOKEN)
        ranges_of = getattr(self.sources[read.source].stage, "_ranges_of", None)  # A user's source has none.
        for unit_id in read.units[start.unit :]:
            unit = read.share.unit(self.inputs, unit_id)
            find_ranges = ranges_of(unit) if ranges_of and unit.input.is_remote else None
            if find_ranges:
                prefetcher.add(unit, find_ranges)
        return prefetcher

    def _was_encoded(self, read: Read, start: Position) -> bool:
        """Return whether the store or the cache has the read's first block."""
        is_stored = self.is_durable and any(self._find(read, position) for position in {start, BEGINNING})
        return is_stored or bool(self.encoder.cache and self.encoder.cache.get(read, start))


def _in_context(context: Context, blocks: Iterator[Block | Handover]) -> Iterator[Block | Handover]:
    """Run each step of a generator in a context, through which the readers find their prefetcher."""
    while block := context.run(next, blocks, None):
        yield block
