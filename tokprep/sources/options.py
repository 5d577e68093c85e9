"""The settings that sources of text share, and their checks.

`TextSource` has the settings about records, which apply to data in memory too. `FileSource` adds the settings about
file formats, and gives them to the readers as `ReadOptions`. The docstring of `Files` describes each setting.
"""

import codecs
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from tokprep.errors import TokprepError
from tokprep.inputs import Input, Records, Unit
from tokprep.settings import FREE, LITERAL, TEXT, TEXTS, check_choice, check_flags, count
from tokprep.sources.conversations import ConversationFields, clean_chat_fields
from tokprep.sources.field_survey import FieldSurvey
from tokprep.sources.fields import Fields
from tokprep.sources.keep import Keep, field_names
from tokprep.storage.file_choice import FileFilter
from tokprep.storage.file_names import FALLBACK_FORMATS, FORMATS, archive_type, fallback_format_of, format_of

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


@dataclass(kw_only=True)
class TextSource:
    """The base of the sources whose records hold text or conversations."""

    text_key: str | Sequence[str] = field(default="auto", metadata=TEXTS)
    join: str | None = field(default="\n", metadata=LITERAL)
    where: str | None = field(default=None, metadata=TEXT)
    keep: Sequence[str] = field(default=(), metadata=TEXTS)
    chat: bool = False
    chat_fields: Mapping[str, str] | None = None
    train_on: str = "assistant"
    close_last_reply: bool = False
    on_error: str = field(default="fail", metadata=FREE)
    max_document_bytes: int = field(default=64 << 20, metadata=FREE)

    def __post_init__(self) -> None:
        check_flags("source.", self)
        check_choice("source.train_on", self.train_on, ("assistant", "last", "all"))
        check_choice("source.on_error", self.on_error, ("fail", "skip", "replace"))
        self.text_key = _clean_text_key(self.text_key)
        self.max_document_bytes = count("source.max_document_bytes", self.max_document_bytes)
        if isinstance(self.where, list):
            self.where = " and ".join(f"({condition})" for condition in self.where)
        self.keep = field_names(self.keep)
        self.chat_fields = clean_chat_fields(self.chat_fields, self.text_key)
        chat_settings = {
            "train_on=last": self.train_on == "last",
            "chat_fields": self.chat_fields,
            "close_last_reply": self.close_last_reply,
        }
        for setting, is_set in chat_settings.items():
            if is_set and not self.chat:
                raise TokprepError(f"source.{setting} is for conversations. Set source.chat=true, or drop it.")
        if self.chat and isinstance(self.text_key, list) and len(self.text_key) > 2:
            raise TokprepError(
                "With source.chat, source.text_key names the messages, or a prompt and its completion. To name more "
                "fields, replace it as in 'source.chat_fields={prompt:instruction,input:context,completion:response}'."
            )
        self.fields = self._make_fields()

    def read(self, unit: Unit) -> Iterator[Records]:
        """Yield the records of a unit. This runs in a worker."""
        raise NotImplementedError

    def _make_fields(self) -> Fields:
        replaces = self.on_error == "replace"
        settings = (self.text_key, self.join, self.where, self.max_document_bytes, replaces)
        fields = Fields(*settings)
        if self.chat:
            fields = ConversationFields(
                *settings, train_on=self.train_on, chat_fields=self.chat_fields, closes_last_reply=self.close_last_reply
            )
        fields.keep = Keep(self.keep) if self.keep else None
        return fields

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


def _clean_text_key(text_key: object) -> str | list[str]:
    """Return the key or keys as strings. A column's number arrives as an int."""
    if not isinstance(text_key, list | tuple):
        return str(text_key)
    if not text_key:
        raise TokprepError("source.text_key is an empty list. Name fields, as in 'source.text_key=[title,text]'.")
    return [str(key) for key in text_key]


@dataclass(frozen=True)
class ReadOptions:
    """All that the readers need to know of a source. Most attributes are the settings of the same name."""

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
        """Return the format that the setting or else the file's name gives, or None if neither does."""
        if self.format != "auto":
            return self.format
        return format_of(file.name) or fallback_format_of(file.name)

    @property
    def file_filter(self) -> FileFilter:
        """The rule for which files of a folder or an archive are data.

        Files of the main formats always are data. With `source.format=auto`, Markdown, WET and archives are data if
        there is no file of a main format. Otherwise, Markdown or WET files are data if `source.format` names theirs.
        """
        if self.format == "auto":
            return FileFilter([format_of, _is_fallback_data], self.split, warns_of_odd_files=True)

        def has_named_format(name: str) -> bool:
            return fallback_format_of(name) == self.format

        return FileFilter([format_of], self.split, warns_of_odd_files=True, always_takes=has_named_format)


def _is_fallback_data(name: str) -> bool:
    return bool(fallback_format_of(name) or archive_type(name))


@dataclass(kw_only=True)
class FileSource(TextSource):
    """The base of the sources that parse files."""

    split: str | None = field(default="train", metadata=TEXT)  # None takes all splits.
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
        formats = dict.fromkeys([*FORMATS.values(), *FALLBACK_FORMATS.values()])
        check_choice("source.format", self.format, ["auto", *formats])
        check_choice("source.document_per", self.document_per, ("file", "line", "paragraph"))
        _check_encoding(self.encoding)
        self._check_table_settings()
        if self.separator is not None and (not str(self.separator) or self.document_per != "file"):
            raise TokprepError("source.separator must not be empty, and goes with no source.document_per. Drop one.")

        setting_names = ReadOptions.__dataclass_fields__.keys() - {"fields", "changed_keys"}
        settings = {name: getattr(self, name) for name in setting_names}
        changed_keys = tuple(key for key in _FORMAT_KEYS if getattr(self, key) != getattr(FileSource, key))
        self._options = ReadOptions(self.fields, changed_keys=changed_keys, **settings)

    def _check_table_settings(self) -> None:
        if self.delimiter != "auto":
            _check_table_character("source.delimiter", self.delimiter, in_use='"\r\n')
        if self.escape is not None:
            delimiter = "" if self.delimiter == "auto" else self.delimiter
            _check_table_character("source.escape", self.escape, in_use=f'"\r\n{delimiter}')
        if not self.header and not all(key == "auto" or _is_column_number(key) for key in self.fields.keys):
            raise TokprepError("With source.header=false, columns have numbers from 1, as in source.text_key=2.")

    def _with_fields(self, fields: Fields) -> Self:
        source = super()._with_fields(fields)
        source._options = replace(self._options, fields=fields)
        return source


def _check_encoding(encoding: object) -> None:
    try:
        codecs.lookup(str(encoding or "utf-8"))
    except LookupError:
        raise TokprepError(f"source.encoding={encoding} is unknown. Try cp1252, gb18030 or utf-16-le.") from None


def _check_table_character(key: str, value: object, in_use: str) -> None:
    if not isinstance(value, str) or len(value) != 1:
        raise TokprepError(f"{key}={value} is not one character. Write it like '{key}=|'.")
    if value in in_use:
        raise TokprepError(f"{key}={value!r} has another meaning in a table. Choose another, or none.")


def _is_column_number(key: str) -> bool:
    return key.isdecimal() and int(key) > 0
