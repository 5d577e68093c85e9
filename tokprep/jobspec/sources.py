"""A job's sources once they are listed: how each is read, and which kinds of file they have."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tokprep.inputs import Input, Records, Source, Unit
from tokprep.output.checkpoint import Counts
from tokprep.output.manifest import Kind
from tokprep.sources import Tokens
from tokprep.sources.readers.raw import parsed, unparsed
from tokprep.storage.file_names import kind_of
from tokprep.tables import Array

_DOCUMENTS_IN = "documents in "
"""Followed by a kind of file, as in "documents in jsonl", this is a key of a source's counts."""


@dataclass(frozen=True, kw_only=True)
class ResolvedSource:
    """One source of a job, with its range of the plan's inputs and its share of the mix."""

    name: str
    title: str  # What a sentence calls it: "The source", or "source.sources.NAME" in a mix.
    stage: Source | Tokens
    read_unit: Callable[[Unit], Iterator[Records]]  # The stage's own reading. Tokens come out of it as bytes.
    render: Callable[[Records], None] | None  # For a source of conversations, gives each its text.
    first: int  # Its inputs are `plan.inputs[first:stop]`.
    stop: int
    commit: str | None
    weight: float
    fraction: float  # Its weight, as a fraction of all weights.
    max_epochs: float

    def read(self, unit: Unit) -> Iterator[Records]:
        """Yield a unit's documents, ready for the transforms."""
        return map(self.parse, self.cut(unit))

    def cut(self, unit: Unit) -> Iterator[Records]:
        """Yield a unit's batches, and leave as much as possible to `parse`, which any process may do."""
        return unparsed(self.read_unit(unit))

    def parse(self, records: Records) -> Records:
        """Do the rest of the reading for a batch from `cut`. It may have been parsed, but not rendered, before."""
        records = parsed(records)
        if self.render:
            self.render(records)
        return records

    @property
    def is_tokenized(self) -> bool:
        return isinstance(self.stage, Tokens)

    @property
    def skips_damage(self) -> bool:
        return getattr(self.stage, "on_error", "fail") == "skip"

    @property
    def replaces(self) -> bool:
        """Whether bytes that are no valid text are replaced, and so are no damage."""
        return getattr(self.stage, "on_error", "fail") == "replace"

    @property
    def damage_rules(self) -> str:
        """The settings that decide what is damage, which may change from one start to the next."""
        return f"{getattr(self.stage, 'max_document_bytes', None)} {self.replaces}"


class Kinds:
    """Counts files and documents by the kind of file, such as jsonl or txt."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._inputs = inputs
        self._names, self._kind_of_input = np.unique([kind_of(file.name) for file in inputs], return_inverse=True)

    def count(self, inputs_of_documents: Array) -> Counts:
        """Count documents, each given as the number of its input."""
        counts = np.bincount(self._kind_of_input[inputs_of_documents]).tolist()
        return {_DOCUMENTS_IN + name: count for name, count in zip(self._names.tolist(), counts, strict=False) if count}

    def report(self, first: int, stop: int, counts: Counts) -> dict[str, Kind]:
        """Return the manifest's entry for a range of the inputs, from the sum of what `count` gave."""
        groups = grouped(self._inputs[first:stop])
        return {kind: Kind(len(files), counts.get(_DOCUMENTS_IN + kind, 0)) for kind, files in groups.items()}


def grouped(inputs: Sequence[Input]) -> dict[str, list[int]]:
    """Return the indexes of the files of each kind. An input without a name, from a user's source, has no kind."""
    groups: dict[str, list[int]] = {}
    for index, file in enumerate(inputs):
        if file.name:
            groups.setdefault(kind_of(file.name), []).append(index)
    return groups
