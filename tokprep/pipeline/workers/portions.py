"""Lets all workers share one long unit, such as a compressed file, a CSV file or an archive.

Only one process can unpack such a unit and find its records. When another worker is idle, that process cuts the rest of
the unit into *portions*, and puts each into a temporary block. Any worker then parses, transforms and encodes one.

A document's shuffle key and its audit depend on its ordinal in the unit, so a portion has to say where it starts. For
that, the cutter counts each batch's entries. It parses a batch itself only if it cannot count them otherwise.
"""

import pickle
from collections.abc import Iterator
from copy import copy
from dataclasses import fields, replace
from typing import NamedTuple

from tokprep.inputs import Records
from tokprep.jobspec.sources import ResolvedSource
from tokprep.pipeline.reads import Position, Read
from tokprep.pipeline.workers.read import Portion
from tokprep.runtime.block_store import BlockStore
from tokprep.sources.readers.raw import countable
from tokprep.tables import Status

_ENTRY_BYTES = 160  # What a record adds to a portion's size besides its text, so that empty ones fill a portion too.
_GROWTH = 16  # A portion has at most a sixteenth of what came before it, so that the last one holds nobody up for long.


def cut_into_portions(source: ResolvedSource, unread: Portion, least_bytes: int, most_bytes: int) -> Iterator[Portion]:
    """Divide the rest of a unit into portions, which grow from `least_bytes` to `most_bytes`.

    The last portion ends the unit, and may be empty.
    """
    start = unread.start
    batches: list[Records] = []
    size = 0
    bytes_before = 0
    for records in map(countable, unread.batches):
        batches.append(_copy_of(records))
        size += sum(map(len, records.texts)) + sum(map(len, records.kept or ())) + _ENTRY_BYTES * len(records.texts)
        wanted_bytes = min(max(bytes_before // _GROWTH, least_bytes), most_bytes)
        if size >= wanted_bytes or _stops_the_job(source, records):
            yield Portion(start, batches, ends_unit=False)
            start = Position(start.unit, start.ordinal + sum(len(batch.texts) for batch in batches))
            batches = []
            bytes_before += size
            size = 0
    yield Portion(start, batches, ends_unit=True)


def _copy_of(records: Records) -> Records:
    """Copy a batch's lists, but not their items. A user's source may fill the same lists again for its next batch."""
    return replace(records, **{field.name: copy(getattr(records, field.name)) for field in fields(Records)})


def _stops_the_job(source: ResolvedSource, records: Records) -> bool:
    """Tell whether a batch has damage that should be reported at once, as what follows it may take long to read."""
    return not source.skips_damage and any(status == Status.DAMAGED for status, _ in records.skips.values())


class StoredPortion(NamedTuple):
    """A portion that waits for a worker in a temporary block."""

    read: Read
    number: int  # Of the block.
    size: int

    @classmethod
    def put(cls, store: BlockStore, read: Read, portion: Portion) -> "StoredPortion":
        content = pickle.dumps(portion, pickle.HIGHEST_PROTOCOL)
        return cls(read, store.put([memoryview(content)], len(content), is_durable=False), len(content))

    def take(self, store: BlockStore) -> Portion:
        """Load the portion, and free its block."""
        portion: Portion = pickle.loads(store.read(self.number, 0, self.size).data)
        store.release(self.number)
        return portion
