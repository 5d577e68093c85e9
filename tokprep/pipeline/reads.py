"""A *read* is what a worker is asked to encode: some consecutive units of one pass over a source."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import msgspec

from tokprep.inputs import Share, UnitId, Units
from tokprep.output.checkpoint import Cursor


class Position(NamedTuple):
    """A position in a read. It is stored as an array of two numbers."""

    unit: int  # The index of a unit in `Read.units`.
    ordinal: int  # The index of an entry in that unit.


BEGINNING = Position(0, 0)
_MOST_DURABLE_BYTES = 128 << 20
_DURABLE_READS_WANTED = 256


class Read(msgspec.Struct, frozen=True):
    """Some consecutive units. Its fields may not change, as stored blocks are found by a hash of them."""

    source: int
    epoch: int
    share: Share
    units: list[UnitId]

    @property
    def end(self) -> Position:
        return Position(len(self.units), 0)


class PendingRead(NamedTuple):
    """A read that has yet to be encoded from `start` on, and where it lies in its pass."""

    read: Read
    start: Position
    first_byte: int  # The bytes of input that the pass has before this read.
    size: int  # In bytes of input.


def durable_read_bytes(input_bytes: int, stride: int) -> int:
    """Return the input of a read into durable blocks. It is large, as a global shuffle opens each block many times."""
    ideal_bytes = min(input_bytes // _DURABLE_READS_WANTED, _MOST_DURABLE_BYTES)
    power_of_two = 1 << ideal_bytes.bit_length() >> 1  # The largest that is at most `ideal_bytes`.
    return max(stride, power_of_two)


def reads_from(
    cursor: Cursor | None, units: Units, source: int, epoch: int, share: Share, *, is_durable: bool
) -> Iterator[PendingRead]:
    """Yield a pass's reads from `cursor` on. Their edges depend on the plan alone, so all machines agree on them."""
    read_bytes = durable_read_bytes(int(units.starts[-1]), share.stride) if is_durable else share.stride
    edges = units.groups(read_bytes)
    cursor_unit = (units.index_of(cursor.unit_id) or 0) if cursor else 0
    ordinal = cursor.ordinal if cursor else 0
    first_read = edges.searchsorted(cursor_unit, "right") - 1
    for first, stop in pairwise(map(int, edges[first_read:])):
        read = Read(source, epoch, share, units.ids(first, stop))
        start = Position(cursor_unit - first, ordinal) if first <= cursor_unit else BEGINNING
        first_byte = int(units.starts[first])
        yield PendingRead(read, start, first_byte, int(units.starts[stop]) - first_byte)
