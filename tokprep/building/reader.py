"""One pass over a source, as a stream of documents. Counts and errors take effect here, when they are reached."""

from collections import Counter
from typing import Any

import msgspec
import numpy as np

from tokprep.batch import Array, Batch, Fate
from tokprep.building.chunks import locate
from tokprep.building.feed import Feed, Need
from tokprep.building.gathering import Task
from tokprep.building.workshop import Workshop
from tokprep.errors import TokprepError, visible
from tokprep.ordering.ledger import Cursor, Ledger, unit_digests
from tokprep.output.index import origin
from tokprep.output.plan import Partition
from tokprep.runtime.chunk import Chunk

SKIPS = {fate: fate.name.lower() for fate in (Fate.NULL, Fate.EMPTY, Fate.FILTERED, Fate.DAMAGED, Fate.HEADER)}


class _State(msgspec.Struct, omit_defaults=True):
    cursor: Cursor | None = None
    digest: int = 0  # of the cursor's unit, up to the cursor
    # The last entry's record, what was added to the worker's number to get it, and from where it counts.
    record: int = 0
    base: int = 0
    after_byte: int = 0
    tally: dict[str, int] = {}


class Reader:
    def __init__(
        self, shop: Workshop, partition: Partition, source: int, epoch: int, state: Any, ledger: Ledger, tokens: float
    ) -> None:
        """`tokens` is about the most that will be asked for."""
        self._setup, self._ledger, self._max_docs = shop.setup, ledger, partition.max_docs
        self._skips_damage = getattr(shop.setup.sources[source].source, "on_error", "fail") == "skip"
        self._state = msgspec.convert(state or {}, _State)
        self.tally = Counter(self._state.tally)
        self._sees_every_entry = not partition.shares[source].key_range
        units, cursor = shop.setup.units(partition, source, epoch), self._state.cursor
        place = (units.place_of(cursor[:2]) or 0) if cursor else 0
        records = float("inf") if self._max_docs is None else self._max_docs - self.tally["records"]
        first = Task(source, partition.shares[source], [], cursor[2] if cursor else 0, epoch)
        self.feed = Feed(shop, first, units, place, Need(tokens - self.tally["tokens"], records))
        self._load(None)

    def peek(self) -> Batch | None:
        if self._given == len(self._documents):
            self._consume(self._stop)
            if self._stop < len(self._table):
                self._halt()
                return None
            if (chunk := self.feed.next()) is None:
                self._ledger.ended = True
                return None
            self._load(chunk)
        if self._given < len(self._documents):
            self._consume(int(self._places[self._given]))
        return self._documents[self._given :]

    def advance(self, count: int) -> None:
        if count:
            self._given += count
            self._consume(int(self._places[self._given - 1]) + 1)

    def state(self) -> Any:
        self._state.tally = dict(self.tally)
        return msgspec.to_builtins(self._state)

    def _load(self, chunk: Chunk | None) -> None:
        batch = chunk.batch if chunk else Batch.of([])
        self._table, self._causes = batch.table, chunk.note.causes if chunk else {}
        self._count_lines_on()
        self._stop = self._limit = len(batch)
        if self._max_docs is not None:
            opened = np.flatnonzero(_opens_record(self._table))
            if len(opened) > (left := self._max_docs - self.tally["records"]):
                self._stop = self._limit = int(opened[left])
        if not self._skips_damage:
            self._stop = min([self._stop, *self._causes])
        self._places = np.flatnonzero(self._table["fate"][: self._stop] == Fate.KEPT)
        documents = self._table if len(self._places) == len(batch) else self._table.take(self._places)
        self._documents = Batch(batch.ids[: batch.offsets[self._stop]], documents)
        self._consumed = self._given = 0

    def _count_lines_on(self) -> None:
        """A worker counts lines from its piece's start. If the piece before was the last one read, go on from that."""
        state, table = self._state, self._table
        self._base = 0
        if not (len(table) and table["after_byte"][0] and state.cursor and state.cursor[0] == table["input"][0]):
            return
        step = int(table["piece"][0]) - state.cursor[1]  # more than one, in order, where a line is longer than a piece
        if not step or (self._sees_every_entry and (step == 1 or self._setup.job.shuffle != "window")):
            self._base = state.record if step else state.base
            table["record"] += np.uint64(self._base)
            table["after_byte"] = state.after_byte

    def _consume(self, stop: int) -> None:
        if stop <= self._consumed:
            return
        table, state = self._table[self._consumed : stop], self._state
        for place in (np.flatnonzero(table["fate"] == Fate.DAMAGED) + self._consumed).tolist():
            self._list_damage(place)
        self._consumed = stop
        self.tally.update(tally_of(table))
        for unit_id, digest in unit_digests(table):
            if not state.cursor or state.cursor[:2] != unit_id:
                state.digest = 0
            state.cursor, state.digest = (*unit_id, 0), (state.digest + digest) % 2**64
            self._ledger.note_digest(unit_id, state.digest)
        last = table[-1]
        state.cursor = self._ledger.front = (int(last["input"]), int(last["piece"]), int(last["ordinal"]) + 1)
        state.record, state.base, state.after_byte = int(last["record"]), self._base, int(last["after_byte"])

    def _list_damage(self, place: int) -> None:
        self.tally["damaged"] += 1
        if self.tally["damaged"] > self._ledger.damage_count:  # or else a window is being read again
            self._ledger.damage_count += 1
            entry, (noun, cause) = self._table[place], self._causes[place]
            where = origin(self._setup.plan.inputs[entry["input"]].path, entry["record"], entry["after_byte"], noun)
            self._ledger.damage.append(visible(f"{where}: {cause}"))

    def _halt(self) -> None:
        if self._stop == self._limit:
            self.tally["hit_max_docs"] = 1
            return
        noun, cause = self._causes[self._stop]
        entry, job = self._table[self._stop], self._setup.job
        # Later pieces of the file may have been consumed, and a mend that moves them would change those.
        out_of_order = self._setup.plan.inputs[entry["input"]].splittable and (job.shuffle == "window" or job.parts > 1)
        mend = "Mend that, keeping its length in bytes (spaces will do)," if out_of_order else "Mend that,"
        raise TokprepError(
            visible(f"{locate(self._setup, entry, noun)}: {cause}.")
            + f"\n{mend} or set source.on_error=skip to go on without such records; finished shards are kept."
        )


def tally_of(table: Array) -> dict[str, int]:
    fates = np.bincount(table["fate"], minlength=len(Fate)).tolist()
    return {
        "records": int(np.count_nonzero(_opens_record(table))),
        "documents": fates[Fate.KEPT],
        "tokens": int(table["length"].sum()),
        "text_bytes": int(table["text_bytes"].sum(dtype=np.int64)),
        "special_text": int(np.count_nonzero(table["special_text"])),
        **{name: fates[fate] for fate, name in SKIPS.items() if fate != Fate.DAMAGED},
    }


def _opens_record(table: Array) -> Array:
    return table["opens_record"] & (table["fate"] != Fate.BLANK) & (table["fate"] != Fate.HEADER)
