"""What a source has handed over, kept so that a later start can tell whether that has changed."""

from collections.abc import Iterable

import msgspec
import numpy as np

from tokprep.batch import Array
from tokprep.hashing import scramble
from tokprep.ordering.units import UnitId

Cursor = tuple[int, int, int]
"""A unit, and the ordinal of its first entry that was not consumed."""


class Ledger(msgspec.Struct, omit_defaults=True):
    front: Cursor | None = None
    ended: bool = False
    damage_count: int = 0
    # The two below hold only what is new since the last checkpoint.
    digests: list[tuple[int, int, int]] = []  # by unit; a later one replaces an earlier one
    damage: list[str] = []

    def drain(self) -> "Ledger":
        drained = msgspec.structs.replace(self)
        self.digests, self.damage = [], []
        return drained

    def note_digest(self, unit_id: UnitId, digest: int) -> None:
        if self.digests and self.digests[-1][:2] == unit_id:
            self.digests.pop()
        self.digests.append((*unit_id, digest))


def all_digests(ledgers: Iterable[Ledger]) -> dict[UnitId, int]:
    return {(number, piece): digest for ledger in ledgers for number, piece, digest in ledger.digests}


def unit_digests(table: Array) -> list[tuple[UnitId, int]]:
    """A digest for each unit's run of entries. The digests of consecutive runs add up, modulo 2**64."""
    inputs, pieces = table["input"], table["piece"]
    starts = np.flatnonzero(np.concatenate([[True], (inputs[1:] != inputs[:-1]) | (pieces[1:] != pieces[:-1])]))
    sums = np.add.reduceat(scramble(table["hash"] + table["ordinal"]), starts)
    return list(zip(zip(inputs[starts].tolist(), pieces[starts].tolist(), strict=True), sums.tolist(), strict=True))
