"""The steps on encoded documents that `shuffle`, `val_fraction`, the sink and `packer.overflow` ask for.

An output's order and its splits follow from these, so their results may never change.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from tokprep.batch import MASK, Batch, Column
from tokprep.hashing import scramble
from tokprep.output.manifest import Rule
from tokprep.tables import Array, Status, count_up
from tokprep.transforms.base import ChunkOrigin
from tokprep.transforms.documents import trained_tokens

_VALIDATION_SALT = 0x76616C  # It makes the split independent of every other use of the seed.


@dataclass(frozen=True)
class ShuffleKey:
    """Gives each document a random key, by which a shuffle sorts it.

    Where several parts read the same units, each keeps only the documents in its own range of the keys.
    """

    seed: int
    columns = (Column("key", "<u8"),)

    def on_ids(self, batch: Batch, origin: ChunkOrigin) -> Batch:
        batch.table["key"] = self._keys(batch.table, origin.epoch)
        if origin.share.key_range:
            batch.table["status"][~self.in_range(batch.table, *origin.share.key_range)] = Status.OTHER_PART
        return batch

    def in_range(self, table: Array, part: int, parts: int) -> Array:
        """Tell for each entry whether it belongs to a part. The first epoch's keys decide that for all epochs."""
        high_bits = self._keys(table, 0) >> np.uint64(32)
        return (high_bits * np.uint64(parts)) >> np.uint64(32) == part

    def _keys(self, table: Array, epoch: int) -> Array:
        unit = table["input"].astype(np.uint64) << np.uint64(32) | table["piece"]
        return scramble(self.seed, epoch, unit, table["ordinal"])


@dataclass(frozen=True)
class HoldOut:
    """Marks the documents of the validation split, by the hash of their text. Later epochs leave them out."""

    rule: Rule
    columns = (Column("held_out", "?"),)

    def on_ids(self, batch: Batch, origin: ChunkOrigin) -> Batch:
        if self.rule.fraction:
            table = batch.table
            table["held_out"] = holds_out(self.rule, table["hash"])
            if origin.epoch:
                table["status"][table["held_out"] & (table["status"] != Status.OTHER_PART)] = Status.BLANK
        return batch


def holds_out(rule: Rule, hashes: Array) -> Array:
    """Tell for each document's hash whether a rule puts it into the validation split."""
    return scramble(rule.seed, _VALIDATION_SALT, hashes) < np.uint64(int(rule.fraction * 2**64))


@dataclass(frozen=True)
class SeparatorFirst:
    """Moves each document's EOS to its front, for a sink whose trainer expects it there."""

    separator: int
    columns = ()

    def on_ids(self, batch: Batch, origin: ChunkOrigin) -> Batch:
        return batch.move_separator(self.separator, to_front=True)


@dataclass(frozen=True)
class Overflow:
    """Drops or truncates the documents that are longer than a row, as `packer.overflow` says."""

    choice: str  # "drop", "truncate", or "auto", which drops conversations and leaves other documents whole.
    row_tokens: int
    chat_sources: Collection[int]

    columns = (Column("overflow", "<u4"),)  # How many tokens a document has lost.

    def on_ids(self, batch: Batch, origin: ChunkOrigin) -> Batch:
        table = batch.table
        is_long = (table["length"] > self.row_tokens) & (table["status"] == Status.KEPT)
        if self.choice == "auto" and origin.source not in self.chat_sources:
            is_long &= trained_tokens(batch) < table["length"]  # It is a conversation that came as tokens.
        if not is_long.any():
            return batch
        if self.choice == "truncate":
            return self._truncate(batch, is_long)
        table["status"][is_long] = Status.TOO_LONG
        table["overflow"][is_long] = table["length"][is_long]
        return batch

    def _truncate(self, batch: Batch, is_long: Array) -> Batch:
        """Cut documents to a row. One that is left with nothing to train on is dropped."""
        table = batch.table
        fits = count_up(table["length"]) < self.row_tokens
        table["overflow"] = np.maximum(table["length"] - self.row_tokens, 0)
        table["length"] -= table["overflow"]
        batch = Batch(batch.ids[fits], table, {name: values[fits] for name, values in batch.columns.items()})
        if MASK.name in batch.columns:
            is_untrained = is_long & (trained_tokens(batch) == 0)
            table["status"][is_untrained] = Status.UNTRAINED
            table["overflow"][is_untrained] += self.row_tokens
        return batch
