"""A *read* is what a worker is asked to encode: some consecutive units of one pass over a source."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import msgspec

from tokprep.inputs import Share, UnitId, Units
from tokprep.output.checkpoint import Cursor

Position = tuple[int, int]
"""A position in a read: the index of one of its units, and the ordinal of an entry in that unit."""

BEGINNING = (0, 0)
_MOST_DURABLE_BYTES = 128 << 20
_DURABLE_READS_WANTED = 256


class Read(msgspec.Struct, frozen=True):
    """Some consecutive units. Receipts are named after its fields, so those may not change."""

    source: int
    epoch: int
    share: Share
    units: list[UnitId]

    @property
    def end(self) -> Position:
        return len(self.units), 0


class PendingRead(NamedTuple):
    """A read that has yet to be encoded from `start` on, and where it lies in its pass."""

    read: Read
    start: Position
    first_byte: int  # The bytes of input that the pass has before this read.
    size: int  # In bytes of input.


def reads_from(
    cursor: Cursor | None, units: Units, source: int, epoch: int, share: Share, *, is_durable: bool
) -> Iterator[PendingRead]:
    """Yield the reads of a pass from `cursor` on. Their edges depend on the plan alone, so all machines agree on them.

    Reads into durable blocks are larger, as each makes files that every shard of a global shuffle has to open.
    """
    read_bytes = share.stride
    if is_durable:
        ideal_bytes = min(int(units.starts[-1]) // _DURABLE_READS_WANTED, _MOST_DURABLE_BYTES)
        power_of_two = 1 << ideal_bytes.bit_length() >> 1
        read_bytes = max(read_bytes, power_of_two)
    edges = units.groups(read_bytes)
    cursor_unit, ordinal = (units.index_of(cursor[:2]) or 0, cursor[2]) if cursor else BEGINNING
    first_read = edges.searchsorted(cursor_unit, "right") - 1
    for first, stop in pairwise(map(int, edges[first_read:])):
        read = Read(source, epoch, share, units.ids(first, stop))
        start = (cursor_unit - first, ordinal) if first <= cursor_unit else BEGINNING
        first_byte = int(units.starts[first])
        yield PendingRead(read, start, first_byte, int(units.starts[stop]) - first_byte)
