"""The settings that all sources of text share."""

import codecs
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from tokprep.errors import TokprepError
from tokprep.inputs import Input, Records, Unit
from tokprep.settings import FREE, LITERAL, TEXT, TEXTS, check_choice, check_flags, count
from tokprep.sources.conversations import ConversationFields
from tokprep.sources.field_survey import FieldSurvey
from tokprep.sources.fields import Fields
from tokprep.sources.keep import Keep, field_names
from tokprep.storage.discovery import FileFilter
from tokprep.storage.file_names import FALLBACK_FORMATS, FORMATS, archive_type, fallback_format_of, format_of


@dataclass(kw_only=True)
class TextSource:
    text_key: str | Sequence[str] = field(default="auto", metadata=TEXTS)
    join: str | None = field(default="\n", metadata=LITERAL)
    where: str | None = field(default=None, metadata=TEXT)
    keep: Sequence[str] = field(default=(), metadata=TEXTS)
    chat: bool = False
    train_on: str = "assistant"
    on_error: str = field(default="fail", metadata=FREE)
    max_document_bytes: int = field(default=64 << 20, metadata=FREE)

    def __post_init__(self) -> None:
        check_flags("source.", self)
        check_choice("source.train_on", self.train_on, ("assistant", "last", "all"))
        check_choice("source.on_error", self.on_error, ("fail", "skip", "replace"))
        is_list = isinstance(self.text_key, list | tuple)
        self.text_key = [str(key) for key in self.text_key] if is_list else str(self.text_key)
        if not self.text_key and is_list:
            raise TokprepError("source.text_key is an empty list. Name fields, as in 'source.text_key=[title,text]'.")
        self.max_document_bytes = count("source.max_document_bytes", self.max_document_bytes)
        if isinstance(self.where, list):
            self.where = " and ".join(f"({condition})" for condition in self.where)
        self.keep = field_names(self.keep)
        if self.train_on == "last" and not self.chat:
            raise TokprepError("source.train_on=last is for conversations. Set source.chat=true, or drop it.")
        if self.chat and is_list and len(self.text_key) > 2:
            raise TokprepError("With source.chat, source.text_key names the messages, or a prompt and its completion.")
        settings = self.text_key, self.join, self.where, self.max_document_bytes, self.on_error == "replace"
        self.fields: Fields = ConversationFields(*settings, train_on=self.train_on) if self.chat else Fields(*settings)
        self.fields.keep = Keep(self.keep) if self.keep else None

    def read(self, unit: Unit) -> Iterator[Records]:
        """Yield the records of a unit."""
        raise NotImplementedError

    def _check_where(self, inputs: Sequence[Input]) -> list[str]:
        """Look for the fields of `where` in a sample of the inputs, and return a warning for each that is missing.

        A new job calls this once, before it writes anything. A field that looks misspelt raises an error.
        """
        if not self.fields.condition:
            return []
        survey = FieldSurvey(self.fields, self.fields.condition)
        survey.sample(inputs, self._with_fields(survey).read)
        return survey.report()

    def _with_fields(self, fields: Fields) -> Self:
        """Return a copy of this source that passes its records to other `fields`."""
        source = copy.copy(self)
        source.fields = fields
        return source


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
        return (format_of(file.name) or fallback_format_of(file.name)) if self.format == "auto" else self.format

    @property
    def wanted(self) -> FileFilter:
        """Markdown, WET and archives are data where nothing better is. A named format takes any file then."""
        if self.format == "auto":
            return FileFilter(
                [format_of, lambda name: fallback_format_of(name) or archive_type(name)], self.split, True
            )
        return FileFilter(
            [format_of], self.split, True, always_takes=lambda name: fallback_format_of(name) == self.format
        )


@dataclass(kw_only=True)
class FileSource(TextSource):
    split: str | None = field(default="train", metadata=TEXT)  # None for all
    format: str = "auto"
    encoding: str | None = field(default=None, metadata=TEXT)
    document_per: str = "file"
    separator: str | None = field(default=None, metadata=LITERAL)
    records: str | None = field(default=None, metadata=TEXT)
    header: bool = True
    delimiter: str = field(default="auto", metadata=LITERAL)
    quoted: bool = True
    escape: str | None = field(default=None, metadata=LITERAL)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("source.format", self.format, ["auto", *dict.fromkeys((FORMATS | FALLBACK_FORMATS).values())])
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
