"""Text files, on disk or behind URLs."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from tokprep.errors import TokprepError
from tokprep.inputs import Input, Listing, Records, Unit
from tokprep.settings import check_choice, check_flags
from tokprep.sources.fields import TextSource
from tokprep.sources.readers import ALONE, ReadOptions, may_split, read_unit
from tokprep.storage.listing import Paths, clean_paths, list_paths
from tokprep.storage.names import FORMATS, format_of

_FEW_FILES = 8
_SAMPLE = Path(__file__).parents[1] / "data" / "sample"


@dataclass(kw_only=True)
class Files(TextSource):
    """A file, a folder, a glob, a URL, or a list of them."""

    path: Paths
    revision: str | None = None
    split: str = "train"
    format: str = "auto"
    encoding: str | None = None
    document_per: str = "file"
    quoted: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.path = self._paths = clean_paths(self.path)
        check_flags("source.", self)
        check_choice("source.format", self.format, ["auto", *dict.fromkeys(FORMATS.values())])
        check_choice("source.document_per", self.document_per, ("file", "line", "paragraph"))
        try:
            codecs.lookup(str(self.encoding or "utf-8"))
        except LookupError:
            raise TokprepError(
                f"source.encoding={self.encoding} is unknown. Try cp1252, gb18030 or utf-16-le."
            ) from None
        self._options = ReadOptions(self.fields, self.format, self.encoding, self.document_per, self.quoted)

    def listing(self) -> Listing:
        paths = self._paths
        if self.revision:
            from tokprep.storage.remote.listing import pin

            paths = pin(paths, self.revision)
        listing = list_paths(paths, lambda name: bool(format_of(name)), self.split)
        listing.inputs = _marked([replace(file, splittable=may_split(file, self._options)) for file in listing.inputs])
        return listing

    @staticmethod
    def cut_like(inputs: list[Input], originals: list[str]) -> list[Input]:
        """Have copies fall into the units of their originals, of which local and remote ones differ."""
        pairs = zip(inputs, originals, strict=True)
        return _marked([replace(file, copy_of=path * (("://" in path) != file.is_remote)) for file, path in pairs])

    def read(self, unit: Unit) -> Iterator[Records]:
        return read_unit(unit, self._options)


def _marked(inputs: list[Input]) -> list[Input]:
    detail = ALONE if len(inputs) < _FEW_FILES else ""
    return [replace(file, detail="" if file.is_cut_as_remote else detail) for file in inputs]


@dataclass(kw_only=True)
class Sample(TextSource):
    """A few pages that come with tokprep, in English, French and Chinese."""

    lang: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        languages = sorted(file.stem for file in _SAMPLE.glob("*.jsonl"))
        if self.lang is not None and self.lang not in languages:
            raise TokprepError(
                f"The sample has no lang={self.lang}. Choose from {', '.join(languages)}, or a corpus: source=oscar."
            )

    def listing(self) -> Listing:
        return list_paths([str(_SAMPLE / f"{self.lang}.jsonl" if self.lang else _SAMPLE)], bool)

    def read(self, unit: Unit) -> Iterator[Records]:
        return read_unit(unit, ReadOptions(self.fields))
