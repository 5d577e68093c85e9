"""The interface between a job and a source.

A `Source` lists its `Input`s. The job cuts those into `Unit`s, and workers have the source read each unit as `Records`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import msgspec

from tokprep.tables import Status


class Input(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One file of a source, or anything else that it reads as a sequence of records.

    Args:
        path: A name that no other input has. It need not be a file.
        size: The size in bytes. Progress, estimates and units go by it.
        name: The relative path within the source, which `per_file` needs to name the output.
        stamp: A string that changes whenever the content may have.
        splittable: Whether it may be read in several units, side by side.
        detail: A string for the source's own use.
        copy_of: Set by `reproduce=`. It is the original's path, if one of the two is remote and the other is not.

    Example:
        >>> Input(path="s3://corpus/a.jsonl", size=1000).is_remote
        True
    """

    path: str
    size: int
    name: str = ""
    stamp: str = ""
    splittable: bool = False
    detail: str = ""
    copy_of: str = ""

    @property
    def is_remote(self) -> bool:
        return "://" in self.path

    @property
    def is_cut_as_remote(self) -> bool:
        """Whether it gets the larger units of remote files. A copy follows its original."""
        return "://" in (self.copy_of or self.path)

    def cut_like(self, original: str) -> "Input":
        """Return this input, marked so that it is cut into the same units as the file of which it is a copy."""
        is_original_remote = "://" in original
        return msgspec.structs.replace(self, copy_of="" if is_original_remote == self.is_remote else original)


class Listing(msgspec.Struct, kw_only=True):
    """The inputs that a source has found.

    Args:
        inputs: At least one input, in an order that depends on the data and the settings alone.
        passed_over: The files that were found, but ignored as they are not data.
        other_splits: The files that were left out as they belong to another split.
        warnings: Messages for the summary and the manifest.
        commit: A version which promises that the inputs never change, so that they are not listed again.
    """

    inputs: list[Input]
    passed_over: list[str] = []
    other_splits: list[str] = []
    warnings: list[str] = []
    commit: str | None = None


class Unit(NamedTuple):
    """The part of an input that a worker reads in one go.

    It consists of the records that start from byte `start` up to, but not at, byte `end`. That may lie past the
    input's end. An input that is not `splittable` is one unit.
    """

    input: Input
    start: int
    end: int

    @property
    def size(self) -> int:
        """The number of the input's bytes from `start` to `end`."""
        return min(self.end, self.input.size) - self.start


class Note(NamedTuple):
    """Something that a reader reports about a record. It takes effect only if the job gets as far as that record."""

    kind: str  # "field", "warning" or "replaced". An archive's reader also has "passed_over" and "other_splits".
    text: str = ""


REPLACED = Note("replaced")
"""Says that invalid characters in the record were replaced."""

NOT_TRAINED = 1 << 31
"""A source of tokens sets this bit in each id that its loss mask leaves out of training."""


@dataclass
class Records:
    """Consecutive documents of a unit, about a megabyte of them.

    Args:
        texts: The documents, as valid UTF-8. Empty ones are skipped and counted.
        numbers: Each text's record number, from 1. By default, the unit's texts are counted.
        skips: The status and the cause for each record that is skipped, by its index in `texts`.
        position: The byte of the input that reading has reached, for progress and estimates.
        from_unit_start: Whether `numbers` count from the unit's start, and not from the input's.
        noun: What `numbers` count, such as "line", for messages.
        notes: The reader's notes, each with an index in `texts`.
        kept: For `source.keep`, a line of JSON for each text. That of a skipped record is empty.

    Example:
        >>> records = Records([b"The first document.", "Le deuxième.".encode()])
    """

    texts: list[bytes] = field(default_factory=list)
    numbers: Sequence[int] | None = None
    skips: dict[int, tuple[Status, str]] = field(default_factory=dict)
    position: int = 0
    from_unit_start: bool = False
    noun: str = "record"
    notes: list[tuple[int, Note]] = field(default_factory=list)
    kept: list[bytes] | None = None


class Source(Protocol):
    """What a job needs of a source. Any object with these two methods will do.

    Example:
        >>> class Greetings:
        ...     def listing(self):
        ...         return Listing(inputs=[Input(path="greetings", size=12)])
        ...
        ...     def read(self, unit):
        ...         yield Records([b"Hello", b"Bonjour"])
    """

    def listing(self) -> Listing:
        """List the inputs, in an order that depends on the data and the settings alone."""

    def read(self, unit: Unit) -> Iterator[Records]:
        """Yield a unit's documents. This runs in a worker, perhaps more than once, and must always give the same."""


class Damage(Exception):
    """Raised by a reader when the rest of its unit cannot be read. The message is the cause."""
