"""Counting files and documents by the kind of file, such as jsonl or txt."""

from collections.abc import Sequence

import numpy as np

from tokprep.inputs import Input
from tokprep.output.checkpoint import Counts
from tokprep.output.manifest import Kind
from tokprep.storage.names import kind_of
from tokprep.tables import Array

_PREFIX = "documents in "


class Kinds:
    def __init__(self, inputs: Sequence[Input]) -> None:
        self._inputs = inputs
        self._names, self._codes = np.unique([kind_of(file.name) for file in inputs], return_inverse=True)

    def count(self, inputs_of_documents: Array) -> Counts:
        counts = np.bincount(self._codes[inputs_of_documents]).tolist()
        return {f"{_PREFIX}{name}": count for name, count in zip(self._names, counts, strict=False) if count}

    def report(self, first: int, stop: int, counts: Counts) -> dict[str, Kind]:
        groups = grouped(self._inputs[first:stop])
        return {kind: Kind(len(files), counts.get(_PREFIX + kind, 0)) for kind, files in groups.items()}


def grouped(inputs: Sequence[Input]) -> dict[str, list[int]]:
    """The places of the files of each kind. The inputs of a user's source may be no files, and have no names."""
    groups: dict[str, list[int]] = {}
    for place, file in enumerate(inputs):
        if file.name:
            groups.setdefault(kind_of(file.name), []).append(place)
    return groups
