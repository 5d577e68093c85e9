"""One pass over a source, as a stream of documents. Counts and errors take effect here, when they are reached."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from tokprep import tables, units
from tokprep.errors import TokprepError
from tokprep.inputs import REPLACED
from tokprep.output.checkpoint import Counts, ReaderState, StreamState
from tokprep.pipeline.consumed import ConsumedLog
from tokprep.pipeline.prefetch import Prefetcher
from tokprep.pipeline.workers.read import Remarks
from tokprep.spec.kinds import Kinds
from tokprep.tables import Array, Status

SKIPS = {one: one.name.lower() for one in (Status.NULL, Status.EMPTY, Status.FILTERED, Status.DAMAGED, Status.HEADER)}
RARE_SKIPS = {one: one.name.lower() for one in (Status.UNTRAINED, Status.TOO_LONG, Status.HELD_OUT, Status.EARLIER)}
"""A manifest has these only where they occur."""


class StoppedAtDamage(TokprepError):
    """Unlike other errors, it comes at the same entry in every run."""


Explain = Callable[[Array, str, str], StoppedAtDamage]
"""From a damaged entry, what its number counts and its cause, to the error that ends the job."""


class Reader:
    def __init__(
        self,
        chunks: Prefetcher,
        state: ReaderState,
        log: ConsumedLog,
        kinds: Kinds,
        *,
        max_docs: int | None,
        explain_damage: Explain | None,
        lines_run_on: Callable[[int], bool],
    ) -> None:
        """Without `explain_damage`, damage is skipped.

        `lines_run_on` says whether a file's lines can be counted on into a piece that is so many after the last one.
        """
        self._chunks, self.log, self._kinds, self._max_docs = chunks, log, kinds, max_docs
        self._explain_damage, self._lines_run_on = explain_damage, lines_run_on
        self._state, self._counts = replace(state), Counter(state.counts)
        self._tokens_before = self._counts["tokens"]
        self._load(tables.EMPTY, Remarks())

    def peek(self) -> Array | None:
        if self._given == len(self._documents):
            self._consumed = self._stop
            self._count()
            if self._stop < len(self._table):
                self._halt()
                return None
            if (chunk := self._chunks.next()) is None:
                self.log.end()
                return None
            self._load(*chunk)
        if self._given < len(self._documents):
            self._consumed = int(self._places[self._given])
        return self._documents[self._given :]

    def advance(self, count: int) -> None:
        if count:
            self._given += count
            self._consumed = int(self._places[self._given - 1]) + 1

    def state(self) -> StreamState:
        counts = self.counts()
        return StreamState(replace(self._state, counts=counts))

    def counts(self) -> Counts:
        self._count()
        return dict(self._counts)

    def take_back(self, documents: Array, counts: Counts) -> Counts:
        """Count some consumed documents as `counts` says, and no longer as documents. Gives all counts."""
        self._counts.update(counts)
        self._counts.subtract({key: count for key, count in _counts_of(documents).items() if key != "records"})
        return self.counts()

    def progress(self) -> tuple[int, float]:
        return self._tokens_before + self._chunks.tokens, self._chunks.fraction

    def spent_blocks(self) -> list[int]:
        spent = self._chunks.blocks[:-1]
        del self._chunks.blocks[:-1]
        return spent

    def close(self) -> list[int]:
        self._chunks.close()
        return self._chunks.blocks

    def _load(self, table: Array, remarks: Remarks) -> None:
        self._table, self._causes, self._notes = table, remarks.causes, remarks.notes
        self._count_lines_on()
        self._stop = self._limit = len(table)
        if self._max_docs is not None:
            opened = np.flatnonzero(_opens_record(table))
            if len(opened) > (left := self._max_docs - self._counts["records"]):
                self._stop = self._limit = int(opened[left])
        if self._explain_damage:
            self._stop = min([self._stop, *self._causes])
        self._places = np.flatnonzero(table["status"][: self._stop] == Status.KEPT)
        self._documents = table if len(self._places) == len(table) else table.take(self._places)
        self._counted = self._consumed = self._given = 0  # entries, entries and documents

    def _count_lines_on(self) -> None:
        """A worker counts lines from its piece's start. If the piece before was the last one read, go on from that."""
        state, table = self._state, self._table
        self._base = 0
        if not (len(table) and table["after_byte"][0] and state.cursor and state.cursor[0] == table["input"][0]):
            return
        pieces_on = int(table["piece"][0]) - state.cursor[1]
        if not pieces_on or self._lines_run_on(pieces_on):
            self._base = state.record if pieces_on else state.base
            table["record"] += np.uint64(self._base)
            table["after_byte"] = state.after_byte

    def _count(self) -> None:
        """Bring the counts, the state and the log up to what was consumed."""
        if self._consumed <= self._counted:
            return
        first, stop = self._counted, self._consumed
        table, state, self._counted = self._table[first:stop], self._state, stop
        self._counts.update(_counts_of(table) | self._kinds.count(table["input"][table["status"] == Status.KEPT]))
        for place, noun, note in self._notes[bisect_left(self._notes, (first,)) : bisect_left(self._notes, (stop,))]:
            self.log.add_note(self._table[place], noun, note)
            if note == REPLACED:
                self._counts["replaced"] += 1
        if self._causes:
            damaged = np.flatnonzero(table["status"] == Status.DAMAGED)
            causes = [self._causes[first + place] for place in damaged.tolist()]
            self.log.add_damage(table[damaged], causes, self._counts["damaged"])
        digests = dict(units.digests(table))
        if state.cursor and (unit_id := state.cursor[:2]) in digests:
            digests[unit_id] = (digests[unit_id] + state.digest) % 2**64
        last = table[-1]
        state.cursor = int(last["input"]), int(last["piece"]), int(last["ordinal"]) + 1
        state.digest, state.base = digests[state.cursor[:2]], self._base
        state.record, state.after_byte = int(last["record"]), int(last["after_byte"])
        self.log.add(state.cursor, digests)

    def _halt(self) -> None:
        if self._explain_damage and self._stop < self._limit:
            raise self._explain_damage(self._table[self._stop], *self._causes[self._stop])
        self._counts["hit_max_docs"] = 1


def _counts_of(table: Array) -> Counts:
    statuses = np.bincount(table["status"], minlength=len(Status)).tolist()
    lost = table["overflow"] if "overflow" in (table.dtype.names or ()) else np.zeros(0, np.int64)
    rare = {name: statuses[status] for status, name in RARE_SKIPS.items()} | {
        "overflow": int(lost.sum(dtype=np.int64)),
        "held_out_tokens": int(table["length"][table["held_out"]].sum()),
        "truncated": int(np.count_nonzero(lost[table["length"][: len(lost)] > 0])),
    }
    return {name: count for name, count in rare.items() if count} | {
        "records": int(np.count_nonzero(_opens_record(table))),
        "documents": statuses[Status.KEPT],
        "tokens": int(table["length"].sum()),
        "text_bytes": int(table["text_bytes"].sum(dtype=np.int64)),
        "special_text": int(np.count_nonzero(table["special_text"])),
        **{name: statuses[status] for status, name in SKIPS.items()},
    }


def _opens_record(table: Array) -> Array:
    return table["opens_record"] & (table["status"] != Status.BLANK) & (table["status"] != Status.HEADER)
