"""Text files, on disk or behind URLs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from tokprep.errors import TokprepError
from tokprep.inputs import Input, Listing, Records, Unit
from tokprep.settings import PATHS, TEXT
from tokprep.sources.options import FileSource, ReadOptions, TextSource
from tokprep.sources.readers import FindRanges, may_split, ranges_of, read_unit
from tokprep.sources.readers.detect import ALONE
from tokprep.storage.discovery import FileFilter, Paths, clean_paths, list_paths
from tokprep.storage.file_names import archive_type

_FEW_FILES = 8
_SAMPLE = Path(__file__).parents[1] / "data" / "sample"


@dataclass(kw_only=True)
class Files(FileSource):
    """A file, a folder, a glob, a URL, or a list of them."""

    path: Paths = field(metadata=PATHS)
    revision: str | None = field(default=None, metadata=TEXT)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.path = self._paths = clean_paths(self.path)

    def listing(self) -> Listing:
        paths = self._paths
        if self.revision:
            from tokprep.storage.remote.listing import pin

            paths = pin(paths, self.revision)
        listing = list_paths(paths, self._options.wanted)
        listing.inputs = _marked([replace(file, splittable=may_split(file, self._options)) for file in listing.inputs])
        return listing

    @staticmethod
    def cut_like(inputs: list[Input], originals: list[str]) -> list[Input]:
        return _marked(list(map(Input.cut_like, inputs, originals)))

    def read(self, unit: Unit) -> Iterator[Records]:
        return read_unit(unit, self._options)

    def _ranges_of(self, unit: Unit) -> FindRanges:
        return ranges_of(unit, self._options)


def _marked(inputs: list[Input]) -> list[Input]:
    detail = ALONE if len(inputs) < _FEW_FILES else ""
    return [
        file if archive_type(file.name) else replace(file, detail="" if file.is_cut_as_remote else detail)
        for file in inputs
    ]


@dataclass(kw_only=True)
class Sample(TextSource):
    """A few pages that come with tokprep, in English, French and Chinese."""

    lang: str | None = field(default=None, metadata=TEXT)

    def __post_init__(self) -> None:
        super().__post_init__()
        languages = sorted(file.stem for file in _SAMPLE.glob("*.jsonl"))
        if self.lang is not None and self.lang not in languages:
            raise TokprepError(
                f"The sample has no lang={self.lang}. Choose from {', '.join(languages)}, or a corpus: source=oscar."
            )

    def listing(self) -> Listing:
        return list_paths([str(_SAMPLE / f"{self.lang}.jsonl" if self.lang else _SAMPLE)], FileFilter([]))

    def read(self, unit: Unit) -> Iterator[Records]:
        return read_unit(unit, ReadOptions(self.fields))
