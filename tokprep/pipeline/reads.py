"""A read is what a worker is asked to encode: some consecutive units of one pass over a source."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import msgspec

from tokprep.output.checkpoint import Cursor
from tokprep.units import Share, UnitId, Units

Position = tuple[int, int]
"""A place in a read: which of its units, and the ordinal in that."""

BEGINNING = (0, 0)
_MOST_DURABLE_BYTES = 128 << 20
_DURABLE_READS_WANTED = 256


class Read(msgspec.Struct, frozen=True):
    source: int
    epoch: int
    share: Share
    units: list[UnitId]

    @property
    def end(self) -> Position:
        return len(self.units), 0


class Placed(NamedTuple):
    read: Read
    start: Position
    first_byte: int  # of the read, in the whole pass
    size: int


def reads_from(
    cursor: Cursor | None, units: Units, source: int, epoch: int, share: Share, *, is_durable: bool
) -> Iterator[Placed]:
    """The rest of a pass. Where reads end depends on the plan alone, so any machine finds the same ones.

    For a durable store they are larger, as each makes files that every shard of a global shuffle has to open.
    """
    size = min(int(units.starts[-1]) // _DURABLE_READS_WANTED, _MOST_DURABLE_BYTES) if is_durable else 0
    edges = units.groups(max(1 << size.bit_length() >> 1, share.stride))
    place, ordinal = (units.place_of(cursor[:2]) or 0, cursor[2]) if cursor else BEGINNING
    for first, stop in pairwise(map(int, edges[edges.searchsorted(place, "right") - 1 :])):
        read, first_byte = Read(source, epoch, share, units.ids(first, stop)), int(units.starts[first])
        start = (place - first, ordinal) if first <= place else BEGINNING
        yield Placed(read, start, first_byte, int(units.starts[stop]) - first_byte)
