"""The interface between a job and a source, and the cutting of inputs into units.

A `Source` lists its `Input`s. The job cuts those into `Unit`s, and workers have the source read each unit as `Records`.
The cuts depend on sizes and settings alone, and never on the number of workers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, Protocol

import msgspec
import numpy as np

from tokprep.hashing import scramble
from tokprep.sizes import Sizes
from tokprep.tables import Array, Status, count_up


class Input(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One file of a source, or anything else that it reads as a sequence of records. Construct it with keywords.

    Attributes:
        path: A name that no other input has. It need not be a file. Only this and `size` are required.
        size: The size in bytes, from which progress, estimates and units are computed.
        name: The relative path within the source, which `per_file` needs to name the output.
        stamp: A string that changes whenever the content may have changed. A job that resumes notices changes only
            by `size` and `stamp`. `cache_dir` needs a stamp on every input, or a `Listing.commit`.
        splittable: Whether it may be read in several units, in parallel.
        detail: A string for the source's own use.
        copy_of: Set by `reproduce=`. It is the original's path, if one of the two is remote and the other is not.

    Examples:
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
        """Whether the file gets the larger units of remote files. A copy follows its original."""
        return "://" in (self.copy_of or self.path)

    def cut_like(self, original: str) -> "Input":
        """Return this input, marked so that it is cut into the same units as the file of which it is a copy."""
        is_original_remote = "://" in original
        return msgspec.structs.replace(self, copy_of="" if is_original_remote == self.is_remote else original)


class Listing(msgspec.Struct, kw_only=True):
    """The inputs that a source has found. Construct it with keywords, of which only `inputs` is required.

    Attributes:
        inputs: At least one input, in an order that depends on the data and the settings alone.
        passed_over: The files that were found, but ignored as they are not data.
        other_splits: The files that were left out as they belong to another split.
        warnings: Messages for the summary and the manifest.
        commit: A version which promises that the inputs never change, so that they are not listed again. If the
            source has a setting named `revision`, `reproduce` sets that to the commit.
    """

    inputs: list[Input]
    passed_over: list[str] = []
    other_splits: list[str] = []
    warnings: list[str] = []
    commit: str | None = None


class Unit(NamedTuple):
    """The part of an input that a worker reads in one go.

    It consists of the records whose first byte is in `range(start, end)`. `end` may lie past the input's end. An input
    that is not `splittable` is one unit.

    Attributes:
        input: The input to read.
        start: The first byte of the range.
        end: The byte after the range.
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

    kind: str  # "field", "warning", or one of those below. An archive also has "passed_over" and "other_splits".
    text: str = ""

    @property
    def counted_as(self) -> str | None:
        """The key under which a job counts the records with this note. Of most notes, it keeps only the first."""
        if self.kind == LEFT_OUT:
            return f"{LEFT_OUT} {self.text}"
        return "replaced" if self == REPLACED else None


REPLACED = Note("replaced")
"""Says that invalid characters in the record were replaced."""

UNUSED = "unused"
"""The kind of note that names a field or a key of a conversation's record which has no part in the output."""

LEFT_OUT = "left_out"
"""The kind of note that names a part of a conversation which the chat template drops. These notes are counted."""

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
        from_unit_start: Whether `numbers` count from the unit's start, and not from the input's. Set it for a
            splittable input, unless you give numbers that count from the input's start.
        noun: What `numbers` count, such as "line", for messages.
        notes: The reader's notes, each with an index in `texts`.
        kept: For `source.keep`, a line of JSON for each text. A skipped record's line is empty.
        path: If the only text is a whole file, that file's path within the source.

    Examples:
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
    path: str = ""


class Source(Protocol):
    """What a job needs of a source. Any object with these two methods will do.

    Keys such as `source.where` and `source.on_error` belong to the built-in sources, and do not apply to yours.

    Examples:
        >>> class Greetings:
        ...     def listing(self):
        ...         return Listing(inputs=[Input(path="greetings", size=12)])
        ...
        ...     def read(self, unit):
        ...         yield Records([b"Hello", b"Bonjour"])
    """

    def listing(self) -> Listing:
        """List the inputs, in an order that depends on the data and the settings alone.

        A job that resumes calls this again.
        """

    def read(self, unit: Unit) -> Iterator[Records]:
        """Yield a unit's documents. This runs in a worker, and must give the same records each time it is called."""


class Damage(Exception):
    """Raised by a reader when the rest of its unit cannot be read. The message is the cause."""


UnitId = tuple[int, int]
"""The number of an input, and the index of a unit among those of that input. Tables call that index `piece`."""

# Each part of a job should get about this many units of a source. Shuffled orders follow from it: never change it.
_UNITS_WANTED = 32
_MAX_UNITS_PER_GROUP = 512


class Share(msgspec.Struct, omit_defaults=True):
    """A consecutive range of one source's units, from `first` up to but not including `stop`.

    A job may divide its sources among partitions, which are built independently. Each reads a share of a source.
    """

    first: UnitId
    stop: UnitId
    stride: int  # The size of a unit, in bytes.
    key_range: tuple[int, int] | None = None  # With (i, n), keep the documents whose key is in the i-th of n ranges.
    held_out_only: bool = False  # Keep only the documents for validation.

    def unit(self, inputs: Sequence[Input], unit_id: UnitId) -> Unit:
        """Return the input and the range of bytes that a unit's id stands for."""
        input_number, piece = unit_id
        file = inputs[input_number]
        if not file.splittable:
            return Unit(file, 0, file.size)
        return Unit(file, piece * self.stride, (piece + 1) * self.stride)

    @property
    def input_numbers(self) -> range:
        """The numbers of the inputs that have at least one unit in this share."""
        first_input, _ = self.first
        stop_input, stop_piece = self.stop
        return range(first_input, stop_input + 1 if stop_piece else stop_input)

    def files(self, inputs: Sequence[Input]) -> Sequence[Input]:
        """Return the inputs that have at least one unit in this share."""
        return inputs[self.input_numbers.start : self.input_numbers.stop]


class Units:
    """The units of a share, in the order in which they are read. `shuffle` is a seed and an epoch.

    The arrays `inputs`, `pieces` and `sizes` have a value for each unit. `starts` has the number of bytes before each
    unit, and then the total.

    >>> inputs = [Input(path="a", size=25, splittable=True), Input(path="b", size=40)]
    >>> units = Units(inputs, Share(first=(0, 1), stop=(2, 0), stride=10))
    >>> units.ids(0, len(units)), units.sizes.tolist()
    ([(0, 1), (0, 2), (1, 0)], [10, 5, 40])
    """

    def __init__(self, inputs: Sequence[Input], share: Share, shuffle: tuple[int, int] | None = None) -> None:
        first_input, first_piece = share.first
        stop_input, stop_piece = share.stop
        files = share.files(inputs)
        file_sizes = np.array([file.size for file in files], np.int64)
        is_splittable = np.array([file.splittable for file in files], bool)
        strides_in_file = np.maximum(-(-file_sizes // share.stride), 1)  # This rounds up.
        unit_counts = np.where(is_splittable, strides_in_file, 1)

        # These have a value for each unit of the files, even for those before `first` and from `stop` on.
        file_indices = np.repeat(np.arange(len(files)), unit_counts)
        input_numbers = first_input + file_indices
        pieces = count_up(unit_counts)
        bytes_left = file_sizes[file_indices] - pieces * share.stride
        sizes = np.where(is_splittable[file_indices], np.minimum(bytes_left, share.stride), bytes_left)
        is_from_first = (input_numbers > first_input) | (pieces >= first_piece)
        is_before_stop = (input_numbers < stop_input) | (pieces < stop_piece)

        order = np.flatnonzero(is_from_first & is_before_stop)
        if shuffle:
            # Sort by a hash of each unit. If a repaired file gains a unit, the other units then keep their order.
            order = order[np.argsort(scramble(*shuffle, input_numbers[order], pieces[order]), kind="stable")]
        self.inputs = input_numbers[order]
        self.pieces = pieces[order]
        self.sizes = sizes[order]
        self.starts = np.concatenate([[0], np.cumsum(self.sizes)])

    def __len__(self) -> int:
        return len(self.inputs)

    def ids(self, start: int, stop: int) -> list[UnitId]:
        """Return the ids of the units from one index up to another."""
        return list(zip(self.inputs[start:stop].tolist(), self.pieces[start:stop].tolist(), strict=True))

    def index_of(self, unit_id: UnitId) -> int | None:
        """Return a unit's index in the order of reading, or None if the share lacks it."""
        input_number, piece = unit_id
        matches = np.flatnonzero((self.inputs == input_number) & (self.pieces == piece))
        return int(matches[0]) if len(matches) else None

    def groups(self, size: int) -> Array:
        """Group the units into runs of about `size` bytes. Return each group's first index, and then `len(self)`.

        A unit joins the group in whose range of bytes its middle lies. So a file that grows a little moves few cuts.
        """
        group_numbers = (self.starts[:-1] + self.sizes // 2) // size
        starts_group = np.diff(group_numbers, prepend=-1) != 0
        starts_group[::_MAX_UNITS_PER_GROUP] = True
        return np.append(np.flatnonzero(starts_group), len(self))


def share_of_inputs(inputs: Sequence[Input], first: int, stop: int, sizes: Sizes, parts: int = 1) -> Share:
    """Return the share that has all of `inputs[first:stop]`, in units small enough to keep workers and parts busy."""
    files = inputs[first:stop]
    least, most = sizes.remote_strides if any(file.is_cut_as_remote for file in files) else sizes.local_strides
    ideal = max(sum(file.size for file in files) // (_UNITS_WANTED * parts), 1)
    power_of_two = 1 << (ideal.bit_length() - 1)
    return Share((first, 0), (stop, 0), stride=min(max(power_of_two, least), most))


def divide_share(inputs: Sequence[Input], share: Share, parts: int) -> list[Share]:
    """Divide a share into consecutive ones of about equal size. None is empty, unless there are too few units."""
    units = Units(inputs, share)
    middles = (units.starts[:-1] + units.starts[1:]) / 2
    cuts = [0]
    for part in range(1, parts):
        cut = int(np.searchsorted(middles, units.starts[-1] * part / parts))
        cut = min(cut, len(units) - (parts - part))  # Leave a unit for each later part.
        cut = max(cut, cuts[-1] + 1)  # Give the previous part a unit.
        cuts.append(min(cut, len(units)))
    firsts = [units.ids(cut, cut + 1)[0] if cut < len(units) else share.stop for cut in cuts]
    return [Share(first, stop, share.stride) for first, stop in pairwise([*firsts, share.stop])]


def apportion(total: int, weights: Sequence[int], step: int = 1) -> list[int]:
    """Divide `total` by weights, in multiples of `step`. The last amount with a weight also gets the remainder.

    >>> apportion(103, [1, 2, 0], step=10)
    [30, 73, 0]
    """
    if not any(weights):
        weights = [1] * len(weights)
    running_weights = np.cumsum([0, *weights]).tolist()
    total_weight = running_weights[-1]
    steps = total // step
    # Each edge between two amounts is rounded down to a multiple of `step`. The last edge is `total` itself.
    edges = [total if weight == total_weight else steps * weight // total_weight * step for weight in running_weights]
    return [stop - start for start, stop in pairwise(edges)]


def unit_digests(table: Array) -> list[tuple[UnitId, int]]:
    """Hash the texts of each run of entries that come from one unit, to tell later whether the texts have changed.

    The digests of a unit's consecutive runs add up, modulo 2**64, to the digest of them all.
    """
    inputs = table["input"]
    pieces = table["piece"]
    differs_from_previous = (inputs[1:] != inputs[:-1]) | (pieces[1:] != pieces[:-1])
    run_starts = np.flatnonzero(np.concatenate([[True], differs_from_previous]))
    digests = np.add.reduceat(scramble(table["hash"] + table["ordinal"]), run_starts)
    unit_ids = zip(inputs[run_starts].tolist(), pieces[run_starts].tolist(), strict=True)
    return list(zip(unit_ids, digests.tolist(), strict=True))
