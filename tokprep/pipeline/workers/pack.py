"""Runs the packer on windows of documents. The result is a table of rows' segments, which refers to blocks again.

A built-in packer needs only the documents' lengths. A user's packer gets real ids, and its result is a new block.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, cast

from tokprep import tables
from tokprep.batch import Batch, Schema
from tokprep.errors import TokprepError
from tokprep.packers import ByLength, Packing
from tokprep.pipeline.workers.gather import Gatherer
from tokprep.pipeline.workers.kept import remember_kept_block
from tokprep.runtime.block_store import SLOT_BYTES, BlockStore
from tokprep.tables import Array


class Packed(NamedTuple):
    """Some windows after the packer."""

    table: Array
    new_blocks: list[int]
    gained_tokens: int = 0  # What a user's packer has added. It is negative if the packer has dropped tokens.


@dataclass
class WindowPacker:
    """Packs windows in a worker."""

    packing: Packing
    gatherer: Gatherer
    store: BlockStore
    schema: Schema

    def pack(self, windows: list[Array], is_durable: bool) -> Packed:
        """Pack each window by itself. `is_durable` says whether any new blocks have to outlive this process."""
        if not self.packing.needs_ids:
            packer = cast(ByLength, self.packing.packer)
            arranged = [packer.arrange(window, self.packing.row_tokens or 0) for window in windows]
            return Packed(tables.join(arranged), new_blocks=[])
        stored = [self._store(batch, is_durable) for batch in self._block_sized_batches(windows)]
        table = tables.join([table for table, _ in stored])
        blocks = [block for _, block in stored]
        self.store.sync(blocks)
        tokens_before = sum(map(tables.tokens, windows))
        return Packed(table, new_blocks=blocks, gained_tokens=tables.tokens(table) - tokens_before)

    def _block_sized_batches(self, windows: list[Array]) -> Iterator[Batch]:
        """Run a user's packer, and join its batches, which may be tiny, into ones that are worth a block."""
        batches = []
        size = 0
        for window in windows:
            for batch in self._run_checked(window):
                batches.append(batch)
                size += batch.ids.nbytes
                if size >= SLOT_BYTES // 2:
                    yield Batch.join(batches)
                    batches = []
                    size = 0
        yield Batch.join(batches)

    def _run_checked(self, window: Array) -> Iterator[Batch]:
        """Yield what a user's packer makes of a window, and refuse a result that cannot be right."""
        packer = self.packing.packer
        row_tokens = self.packing.row_tokens or 0
        name = f"The packer {type(packer).__name__}"
        total_ids = 0
        for batch in packer.pack(self.gatherer.gather(window), row_tokens, self.packing.pad_id):
            if batch.offsets[-1] != len(batch.ids):
                raise TokprepError(
                    f"{name} gave {len(batch.ids):,} ids with a table of {batch.offsets[-1]:,}. "
                    "Have it make its batches with the methods of Batch, or with tokprep.packers.fill_rows."
                )
            total_ids += len(batch.ids)
            yield batch.where(batch.table["length"] > 0)
        if packer.pads and total_ids % row_tokens:
            raise TokprepError(
                f"{name} says that it pads, but gave {total_ids:,} ids, which are no whole rows of {row_tokens:,}. "
                "Have it use tokprep.packers.fill_rows, or set pads = False in it."
            )

    def _store(self, batch: Batch, is_durable: bool) -> tuple[Array, int]:
        """Put a batch's tokens into a new block. Return its table, which now refers to the block, and its number."""
        tokens = tables.as_bytes(self.schema.tokens_of(batch))
        block = self.store.put([tokens.data], len(tokens), is_durable=is_durable)
        table = tables.convert(batch.table, self.schema.table_type).copy()
        remember_kept_block(table)
        table["block"] = block
        table["start"] = batch.offsets[:-1] - table["position"]
        return table, block
