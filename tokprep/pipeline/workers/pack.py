"""Running the packer on windows of documents. It gives a table of rows, which refers to the store as its input does."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, cast

from tokprep import tables
from tokprep.batch import Batch
from tokprep.errors import TokprepError
from tokprep.packers import ByLength, Packing
from tokprep.pipeline.workers.gather import Gatherer
from tokprep.pipeline.workers.kept import stay_behind
from tokprep.runtime.store import SLOT_BYTES, Store
from tokprep.schema import Schema
from tokprep.tables import Array


class Packed(NamedTuple):
    table: Array
    new_blocks: list[int]
    gained_tokens: int = 0


@dataclass
class WindowPacker:
    packing: Packing
    gatherer: Gatherer
    store: Store
    schema: Schema

    def pack(self, windows: list[Array], is_durable: bool) -> Packed:
        if not self.packing.needs_ids:
            packer, row_tokens = cast(ByLength, self.packing.packer), self.packing.row_tokens or 0
            return Packed(tables.join([packer.arrange(window, row_tokens) for window in windows]), [])
        stored = [self._store(batch, is_durable) for batch in self._joined(windows)]
        table = tables.join([table for table, _ in stored])
        self.store.sync(block for _, block in stored)
        gained = tables.tokens(table) - sum(map(tables.tokens, windows))
        return Packed(table, [block for _, block in stored], gained)

    def _joined(self, windows: list[Array]) -> Iterator[Batch]:
        """A user's packer gets real ids, and may yield as little at a time as it likes."""
        held, size = [], 0
        for batch in (batch for window in windows for batch in self._run_packer(window)):
            held.append(batch)
            if (size := size + batch.ids.nbytes) >= SLOT_BYTES // 2:
                yield Batch.join(held)
                held, size = [], 0
        yield Batch.join(held)

    def _run_packer(self, window: Array) -> Iterator[Batch]:
        packer, row_tokens, ids = self.packing.packer, self.packing.row_tokens or 0, 0
        name = f"The packer {type(packer).__name__}"
        for batch in packer.pack(self.gatherer.gather(window), row_tokens, self.packing.pad_id):
            if batch.offsets[-1] != len(batch.ids):
                raise TokprepError(
                    f"{name} gave {len(batch.ids):,} ids with a table of {batch.offsets[-1]:,}. "
                    "Have it make its batches with the methods of Batch, or with tokprep.packers.fill_rows."
                )
            ids += len(batch.ids)
            yield batch.where(batch.table["length"] > 0)
        if packer.pads and ids % row_tokens:
            raise TokprepError(
                f"{name} says that it pads, but gave {ids:,} ids, which are no whole rows of {row_tokens:,}. "
                "Have it use tokprep.packers.fill_rows, or set pads = False in it."
            )

    def _store(self, batch: Batch, is_durable: bool) -> tuple[Array, int]:
        tokens = tables.as_bytes(self.schema.tokens_of(batch))
        block = self.store.put([tokens.data], len(tokens), is_durable=is_durable)
        table = tables.convert(batch.table, self.schema.table_type).copy()
        stay_behind(table)
        table["block"], table["start"] = block, batch.offsets[:-1] - table["position"]
        return table, block
