"""What a worker makes of a few megabytes of input."""

from dataclasses import dataclass

import msgspec

from tokprep.batch import ENTRY, Array, Batch


class Note(msgspec.Struct, kw_only=True):
    """What a chunk has beside its batch."""

    causes: dict[int, tuple[str, str]] = {}  # by entry: what its number counts, and what is wrong with it
    consumed: int = 0  # input bytes of its task, up to its end
    resume_at: tuple[int, int] | None = None  # the unit of its task and the ordinal that follow; None at the end


@dataclass
class Chunk:
    batch: Batch
    note: Note

    @classmethod
    def from_bytes(cls, content: Array, entries: int, id_type: str, note: Note) -> "Chunk":
        """`content` is what `as_bytes` gave, joined. It is not copied."""
        split = entries * ENTRY.itemsize
        return cls(Batch(content[split:].view(id_type), content[:split].view(ENTRY)), note)

    def as_bytes(self) -> list[Array]:
        return [self.batch.table.view("u1"), self.batch.ids.view("u1")]
