"""What a job asks of a source: a list of inputs, and the records in a piece of one of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import msgspec

from tokprep.tables import Status


class Input(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One file of a source."""

    path: str
    size: int  # in bytes
    name: str = ""  # its place in the source's tree, which `per_file` mirrors
    stamp: str = ""  # changes whenever the content may have
    splittable: bool = False  # whether to try reading it in several units
    detail: str = ""  # for the source's own use
    copy_of: str = ""  # the path that it had in an output which is being reproduced; it is cut as it was there

    @property
    def is_remote(self) -> bool:
        return "://" in self.path

    @property
    def is_cut_as_remote(self) -> bool:
        return "://" in (self.copy_of or self.path)

    def cut_like(self, original: str) -> "Input":
        """Have a copy fall into the units of its original, of which local and remote ones differ."""
        return msgspec.structs.replace(self, copy_of=original * (("://" in original) != self.is_remote))


class Listing(msgspec.Struct, kw_only=True):
    inputs: list[Input]
    passed_over: list[str] = []  # files that were found but are not data
    other_splits: list[str] = []
    warnings: list[str] = []
    commit: str | None = None  # set if the inputs can never change, so that they need not be listed again


class Unit(NamedTuple):
    """The records of an input that start in the bytes from `start` up to `end`, which may lie past its end."""

    input: Input
    start: int
    end: int

    @property
    def size(self) -> int:
        return min(self.end, self.input.size) - self.start


class Note(NamedTuple):
    """Something that a reader has to tell. Like a count, it takes effect when its record is reached."""

    kind: str  # field, warning or replaced; of an archive, also passed_over or other_splits
    text: str = ""


REPLACED = Note("replaced")
NOT_TRAINED = 1 << 31
"""A bit of each id that a source of tokens gives."""


@dataclass
class Records:
    """Consecutive documents of a unit, about a megabyte of them, as valid UTF-8."""

    texts: list[bytes] = field(default_factory=list)
    numbers: Sequence[int] | None = None  # of each text's record, from 1; by default, counting on
    skips: dict[int, tuple[Status, str]] = field(default_factory=dict)  # by place in `texts`, with the cause
    position: int = 0  # how far into the input, in bytes, the reading has come
    from_unit_start: bool = False  # whether `numbers` count from the unit's start and not from the input's
    noun: str = "record"  # what `numbers` count, for messages
    notes: list[tuple[int, Note]] = field(default_factory=list)  # with a place in `texts`
    kept: list[bytes] | None = None  # for `source.keep`: a line of JSON for each text, or nothing for a skipped one


class Source(Protocol):
    def listing(self) -> Listing:
        """Name the inputs, in an order that depends on the data and the settings alone."""

    def read(self, unit: Unit) -> Iterator[Records]:
        """Read a unit. This runs in a worker."""


class Damage(Exception):
    """The rest of the unit cannot be read. The message is the cause."""
