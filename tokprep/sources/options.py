"""The settings that say how to read files, on disk or on the Hub."""

import codecs
from dataclasses import dataclass, replace
from typing import Self

from tokprep.errors import TokprepError
from tokprep.inputs import Input
from tokprep.settings import check_choice
from tokprep.sources.fields import Fields
from tokprep.sources.text_source import TextSource
from tokprep.storage.choosing import Wanted
from tokprep.storage.names import FORMATS, LESSER_FORMATS, archive_type, format_of, lesser_format_of

# The keys that only some formats use.
_FORMAT_KEYS = (
    "text_key",
    "join",
    "encoding",
    "document_per",
    "separator",
    "records",
    "header",
    "delimiter",
    "quoted",
    "escape",
)


@dataclass(frozen=True)
class ReadOptions:
    fields: Fields
    format: str = "auto"
    encoding: str | None = None
    document_per: str = "file"
    separator: str | None = None
    records: str | None = None
    header: bool = True
    delimiter: str = "auto"
    quoted: bool = True
    escape: str | None = None
    split: str | None = "train"
    changed_keys: tuple[str, ...] = ()  # Those of `_FORMAT_KEYS` that differ from their defaults.

    def format_of(self, file: Input) -> str | None:
        return (format_of(file.name) or lesser_format_of(file.name)) if self.format == "auto" else self.format

    @property
    def wanted(self) -> Wanted:
        """Markdown, WET and archives are data where nothing better is. A named format takes any file then."""
        if self.format == "auto":
            return Wanted([format_of, lambda name: lesser_format_of(name) or archive_type(name)], self.split, True)
        return Wanted([format_of], self.split, True, also=lambda name: lesser_format_of(name) == self.format)


@dataclass(kw_only=True)
class FileSource(TextSource):
    split: str | None = "train"  # None for all
    format: str = "auto"
    encoding: str | None = None
    document_per: str = "file"
    separator: str | None = None
    records: str | None = None
    header: bool = True
    delimiter: str = "auto"
    quoted: bool = True
    escape: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("source.format", self.format, ["auto", *dict.fromkeys((FORMATS | LESSER_FORMATS).values())])
        check_choice("source.document_per", self.document_per, ("file", "line", "paragraph"))
        try:
            codecs.lookup(str(self.encoding or "utf-8"))
        except LookupError:
            raise TokprepError(
                f"source.encoding={self.encoding} is unknown. Try cp1252, gb18030 or utf-16-le."
            ) from None
        for key, unset in (("delimiter", "auto"), ("escape", None)):
            if (value := getattr(self, key)) != unset and not (isinstance(value, str) and len(value) == 1):
                raise TokprepError(f"source.{key}={value} is not one character. Write it like 'source.{key}=|'.")
            if value in ('"', "\r", "\n") or (key == "escape" and value == self.delimiter):
                raise TokprepError(f"source.{key}={value!r} has another meaning in a table. Choose another, or none.")
        if self.separator is not None and (not str(self.separator) or self.document_per != "file"):
            raise TokprepError("source.separator must not be empty, and goes with no source.document_per. Drop one.")
        if not self.header and not all(key == "auto" or (key.isdigit() and int(key)) for key in self.fields.keys):
            raise TokprepError("With source.header=false, columns have numbers from 1, as in source.text_key=2.")
        names = ReadOptions.__dataclass_fields__.keys() - {"fields", "changed_keys"}
        changed = tuple(key for key in _FORMAT_KEYS if getattr(self, key) != getattr(FileSource, key))
        self._options = ReadOptions(self.fields, changed_keys=changed, **{name: getattr(self, name) for name in names})

    def _with_fields(self, fields: Fields) -> Self:
        source = super()._with_fields(fields)
        source._options = replace(self._options, fields=fields)
        return source
