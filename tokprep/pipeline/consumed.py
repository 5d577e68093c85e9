"""Keeping note of the input that a source has consumed, and of what was damaged, removed or in doubt."""

from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from tokprep.errors import visible
from tokprep.inputs import Input, Note
from tokprep.output import damage, removed
from tokprep.output.checkpoint import Consumed, Cursor
from tokprep.output.index import origin
from tokprep.tables import Array
from tokprep.units import UnitId

_MOST_NOTES_OF_A_KIND = 20


class ConsumedLog:
    """A window that is resumed reads some input again. That is listed once."""

    def __init__(self, state: Consumed, inputs: Sequence[Input], work_folder: Path | None, source: int = 0) -> None:
        """Without a folder, it lists nothing."""
        self._state, self._inputs = replace(state, digests=[], damage=[]), inputs
        self._digests: dict[UnitId, int] = {}
        self._damage_list = work_folder and damage.list_path(work_folder, source)
        self._removed_list = work_folder and removed.list_path(work_folder, source)
        self.lists = [path for path in (self._damage_list, self._removed_list) if path]
        for path, size in zip(self.lists, (state.damage_bytes, state.removed_bytes), strict=False):
            damage.cut_back(path, size)

    def add(self, front: Cursor, digests: dict[UnitId, int]) -> None:
        if not self._state.ended:
            self._state.front = front
            self._digests |= digests

    def add_damage(self, entries: Array, causes: Sequence[tuple[str, str]], total: int) -> None:
        """`total` counts the source's damaged records up to the last of these."""
        if (new := total - self._state.damaged) > 0 and self._damage_list:
            places = zip(entries[["input", "record", "after_byte"]].tolist()[-new:], causes[-new:], strict=True)
            lines = (
                visible(f"{origin(self._inputs[number].path, record, after_byte, noun)}: {cause}")
                for (number, record, after_byte), (noun, cause) in places
            )
            self._state.damaged, self._state.damage_bytes = total, damage.append(self._damage_list, lines)

    def add_removed(self, rows: Array, fields: Callable[[], Sequence[bytes]], total: int) -> None:
        """`total` counts the source's removed documents up to the last of these."""
        if (new := total - self._state.removed) > 0 and self._removed_list:
            size = removed.append(self._removed_list, rows[-new:], fields()[-new:])
            self._state.removed, self._state.removed_bytes = total, size

    def add_note(self, entry: Array, noun: str, note: Note) -> None:
        known = self._state.notes.get(note.kind, {})
        if self._damage_list and note.text not in known and len(known) < _MOST_NOTES_OF_A_KIND:
            path = self._inputs[int(entry["input"])].path
            place = origin(path, int(entry["record"]), int(entry["after_byte"]), noun)
            self._state.notes = self._state.notes | {note.kind: known | {note.text: place}}

    def end(self) -> None:
        self._state.ended = True

    def take_state(self) -> Consumed:
        """It has the digests that are new since the last call."""
        digests, self._digests = self._digests, {}
        return replace(self._state, digests=[(*unit_id, digest) for unit_id, digest in digests.items()])
