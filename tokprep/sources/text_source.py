"""The settings that all sources of text share."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

from tokprep.errors import TokprepError
from tokprep.inputs import Input, Records, Unit
from tokprep.settings import FREE, check_choice, check_flags, count
from tokprep.sources.conversations import ConversationFields
from tokprep.sources.field_survey import FieldSurvey
from tokprep.sources.fields import Fields
from tokprep.sources.keep import Keep, field_names


@dataclass(kw_only=True)
class TextSource:
    text_key: str | Sequence[str] = "auto"
    join: str | None = "\n"
    where: str | None = None
    keep: Sequence[str] = ()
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
