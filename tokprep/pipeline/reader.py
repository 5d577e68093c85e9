"""One pass over a source, as a stream of documents.

Workers encode far ahead, but nothing that they find takes effect until it is reached here. A record is counted, a note
is kept and damage stops the job only when the documents before it are consumed. So none of that depends on timing.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from tokprep import tables
from tokprep.errors import TokprepError
from tokprep.inputs import unit_digests
from tokprep.jobspec.sources import Kinds
from tokprep.output.checkpoint import Counts, Cursor, ReaderState, StreamState
from tokprep.pipeline.counts import count_entries, opens_record
from tokprep.pipeline.input_log import InputLog
from tokprep.pipeline.prefetch import ChunkPrefetcher
from tokprep.pipeline.workers.read import Annotations
from tokprep.tables import Array, Status


class StoppedAtDamage(TokprepError):
    """A damaged record has ended the job. Unlike other errors, this comes at the same entry in every run."""


class Reader:
    """A `Stream` of the documents in a source's chunks. A chunk's table has an entry for skipped records too.

    Args:
        chunks: The source's tables, in order.
        state: Where to go on from.
        log: Records what is consumed.
        kinds: Counts documents by their kind of file.
        max_docs: The number of records after which the stream ends.
        explain_damage: Makes the error from a damaged entry, its noun and its cause. Without it, damage is skipped.
        lines_run_on: Takes the distance, in pieces of a file, from the last entry to the next one. Returns whether no
            line can have been missed between the two, so that the line numbers can continue.
    """

    def __init__(
        self,
        chunks: ChunkPrefetcher,
        state: ReaderState,
        log: InputLog,
        kinds: Kinds,
        *,
        max_docs: int | None,
        explain_damage: Callable[[Array, str, str], StoppedAtDamage] | None,
        lines_run_on: Callable[[int], bool],
    ) -> None:
        self.log = log
        self._chunks = chunks
        self._kinds = kinds
        self._max_docs = max_docs
        self._explain_damage = explain_damage
        self._lines_run_on = lines_run_on
        self._state = replace(state)
        self._counts = Counter(state.counts)
        self._tokens_at_start = self._counts["tokens"]
        self._load(tables.EMPTY, Annotations())

    def peek(self) -> Array | None:
        if self._consumed_documents == len(self._documents):
            self._consumed_entries = self._stop
            self._account_for_consumed()
            if self._stop < len(self._table):
                self._end_early()
                return None
            chunk = self._chunks.next()
            if chunk is None:
                self.log.end()
                return None
            self._load(*chunk)
        if self._consumed_documents < len(self._documents):  # Consume the skipped records before the next document.
            self._consumed_entries = int(self._document_indexes[self._consumed_documents])
        return self._documents[self._consumed_documents :]

    def advance(self, count: int) -> None:
        if count:
            self._consumed_documents += count
            self._consumed_entries = int(self._document_indexes[self._consumed_documents - 1]) + 1

    def state(self) -> StreamState:
        counts = self.counts()
        return StreamState(replace(self._state, counts=counts))

    def counts(self) -> Counts:
        self._account_for_consumed()
        return dict(self._counts)

    def recount(self, removed_documents: Array, counts: Counts) -> Counts:
        """Take some consumed documents out of the counts, add `counts` in their place, and return the new totals."""
        as_documents = count_entries(removed_documents)
        del as_documents["records"]
        self._counts.update(counts)
        self._counts.subtract(as_documents)
        return self.counts()

    def progress(self) -> tuple[int, float]:
        return self._tokens_at_start + self._chunks.tokens, self._chunks.fraction

    def spent_blocks(self) -> list[int]:
        spent = self._chunks.blocks[:-1]  # The current chunk lies in the last one.
        del self._chunks.blocks[:-1]
        return spent

    def close(self) -> list[int]:
        self._chunks.close()
        return self._chunks.blocks

    def _load(self, table: Array, annotations: Annotations) -> None:
        """Make a chunk the current one, and find the entry at which `max_docs` or damage stops the stream."""
        self._table = table
        self._annotations = annotations
        self._line_offset = self._continue_line_numbers(table)
        self._stop_by_max_docs = len(table)
        if self._max_docs is not None:
            record_starts = np.flatnonzero(opens_record(table))
            records_left = self._max_docs - self._counts["records"]
            if len(record_starts) > records_left:
                self._stop_by_max_docs = int(record_starts[records_left])
        self._stop = self._stop_by_max_docs
        if self._explain_damage:
            self._stop = min([self._stop, *annotations.causes])

        self._document_indexes = np.flatnonzero(table["status"][: self._stop] == Status.KEPT)
        has_only_documents = len(self._document_indexes) == len(table)
        self._documents = table if has_only_documents else table.take(self._document_indexes)
        self._consumed_documents = 0
        self._consumed_entries = 0
        self._counted_entries = 0

    def _continue_line_numbers(self, table: Array) -> int:
        """Renumber a chunk's lines to continue from the chunk before, if possible. Return what was added to them.

        A worker that starts in the middle of a file can only count lines from the start of its piece. Say that piece 0
        has 40 lines, and piece 1 starts at byte 1000. Its worker reports "line 1 after byte 1000". If piece 0 was read
        just before, that becomes "line 41 after byte 0". Each later chunk of piece 1 has the same 40 added.
        """
        state = self._state
        starts_mid_file = len(table) and table["after_byte"][0]
        if not starts_mid_file or not state.cursor or state.cursor.input != table["input"][0]:
            return 0
        piece_distance = int(table["piece"][0]) - state.cursor.piece
        if piece_distance == 0:
            offset = state.base  # The same as was added to this piece's earlier chunks.
        elif self._lines_run_on(piece_distance):
            offset = state.record  # The number of the last line before this piece.
        else:
            return 0
        table["record"] += np.uint64(offset)
        table["after_byte"] = state.after_byte  # The lines now count from the same byte as those before them.
        return offset

    def _account_for_consumed(self) -> None:
        """Bring the counts, the log and the state up to the last entry that was consumed."""
        first = self._counted_entries
        stop = self._consumed_entries
        if stop <= first:
            return
        self._counted_entries = stop
        entries = self._table[first:stop]
        self._counts.update(count_entries(entries))
        self._counts.update(self._kinds.count(entries["input"][entries["status"] == Status.KEPT]))
        self._log_annotations(first, stop)
        self._move_state_past(entries)

    def _log_annotations(self, first: int, stop: int) -> None:
        """Log the notes and the damage of the current chunk's entries from `first` up to `stop`."""
        notes = self._annotations.notes  # They are sorted by their entry's index.
        for index, noun, note in notes[bisect_left(notes, (first,)) : bisect_left(notes, (stop,))]:
            self.log.add_note(self._table[index], noun, note)
            if note.counted_as:
                self._counts[note.counted_as] += 1
        if self._annotations.causes:
            damaged = first + np.flatnonzero(self._table["status"][first:stop] == Status.DAMAGED)
            causes = [self._annotations.causes[index] for index in damaged.tolist()]
            self.log.add_damage(self._table[damaged], causes, self._counts["damaged"])

    def _move_state_past(self, entries: Array) -> None:
        """Move the cursor past newly consumed entries, and log the digests of their units."""
        state = self._state
        digests = dict(unit_digests(entries))
        if state.cursor and state.cursor.unit_id in digests:
            # A unit's digest is a sum over its entries, so the part that was consumed earlier is added.
            digests[state.cursor.unit_id] = (digests[state.cursor.unit_id] + state.digest) % 2**64
        last = entries[-1]
        state.cursor = Cursor(int(last["input"]), int(last["piece"]), int(last["ordinal"]) + 1)
        state.digest = digests[state.cursor.unit_id]
        state.base = self._line_offset
        state.record = int(last["record"])
        state.after_byte = int(last["after_byte"])
        self.log.add(state.cursor, digests)

    def _end_early(self) -> None:
        """Raise the error for the damage that was reached, or else record that `max_docs` has ended the stream."""
        if self._explain_damage and self._stop < self._stop_by_max_docs:
            raise self._explain_damage(self._table[self._stop], *self._annotations.causes[self._stop])
        self._counts["hit_max_docs"] = 1
