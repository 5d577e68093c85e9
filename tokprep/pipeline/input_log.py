"""Records what a partition has consumed of a source, and which of its records were damaged, removed or noted."""

from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from tokprep.errors import visible
from tokprep.inputs import Input, Note, UnitId
from tokprep.output import logs
from tokprep.output.checkpoint import Consumed, Cursor
from tokprep.output.index import origin
from tokprep.tables import Array

_MOST_NOTES_OF_A_KIND = 20


class InputLog:
    """Keeps a source's `Consumed` state up to date.

    This class is for input that is read a second time, so `add_damage`, `add_removed` and `add_note` do nothing here.
    `ListingInputLog` implements them.
    """

    def __init__(self, state: Consumed) -> None:
        self._state = replace(state, digests=[], damage=[])
        self._new_digests: dict[UnitId, int] = {}
        self.paths: list[Path] = []  # The work files that have to be synced before a checkpoint.

    def add(self, front: Cursor, digests: dict[UnitId, int]) -> None:
        """Record that the source is consumed up to `front`, with the digests of the units just read from."""
        if not self._state.ended:
            self._state.front = front
            self._new_digests |= digests

    def add_damage(self, entries: Array, causes: Sequence[tuple[str, str]], total: int) -> None:
        """List damaged records, each with its noun and cause. `total` is the source's count so far, with these."""

    def add_removed(
        self, rows: Array, fields: Callable[[], Sequence[bytes]], rules: Sequence[bytes], total: int
    ) -> None:
        """List removed documents, with their kept `fields` and any `rules`. `total` is the count so far, with these."""

    def add_note(self, entry: Array, noun: str, note: Note) -> None:
        """Keep a reader's note, with the record at which it was first met."""

    def end(self) -> None:
        self._state.ended = True

    def take_state(self) -> Consumed:
        """Return the state for a checkpoint. It has only the digests that are new since the last call."""
        digests = [(*unit_id, digest) for unit_id, digest in self._new_digests.items()]
        self._new_digests = {}
        return replace(self._state, digests=digests)


class ListingInputLog(InputLog):
    """An `InputLog` that also writes the lists behind skipped.log and removed.log.

    A job that resumes within a window reads some records again. The totals tell which of them are listed already.
    """

    def __init__(self, state: Consumed, inputs: Sequence[Input], work_folder: Path, source: int) -> None:
        super().__init__(state)
        self._inputs = inputs
        self._damage = logs.AppendLog(logs.damage_path(work_folder, source), state.damage_bytes)
        self._removals = logs.AppendLog(logs.removals_path(work_folder, source), state.removed_bytes)
        self.paths = [self._damage.path, self._removals.path]

    def add_damage(self, entries: Array, causes: Sequence[tuple[str, str]], total: int) -> None:
        new = total - self._state.damaged
        if new <= 0:
            return
        origins = entries[["input", "record", "after_byte"]].tolist()
        lines = (
            visible(f"{origin(self._inputs[number].path, record, after_byte, noun)}: {cause}")
            for (number, record, after_byte), (noun, cause) in zip(origins[-new:], causes[-new:], strict=True)
        )
        logs.append_damage(self._damage, lines)
        self._state.damaged = total
        self._state.damage_bytes = self._damage.size

    def add_removed(
        self, rows: Array, fields: Callable[[], Sequence[bytes]], rules: Sequence[bytes], total: int
    ) -> None:
        new = total - self._state.removed
        if new <= 0:
            return
        logs.append_removals(self._removals, logs.Removals(rows[-new:], fields()[-new:], rules[-new:]))
        self._state.removed = total
        self._state.removed_bytes = self._removals.size

    def add_note(self, entry: Array, noun: str, note: Note) -> None:
        known = self._state.notes.get(note.kind, {})
        if note.text not in known and len(known) < _MOST_NOTES_OF_A_KIND:
            path = self._inputs[int(entry["input"])].path
            where = origin(path, int(entry["record"]), int(entry["after_byte"]), noun)
            # Earlier checkpoints share these dicts, so they are replaced and not changed.
            self._state.notes = self._state.notes | {note.kind: known | {note.text: where}}
