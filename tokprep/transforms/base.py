"""The base class of transforms, and what a job tells them.

A transform is a pure function of each document, so that no result depends on where chunks end. It may change a
document, fill in the columns that it declares, or mark a document as removed. It never deletes an entry of the table.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from tokprep.batch import Batch, Column
from tokprep.errors import TokprepError
from tokprep.inputs import Share
from tokprep.tokenization.resolved import Resolved
from tokprep.transforms.documents import Documents

RecordLocation = dict[str, Any]
"""Where a record is in the input, in the form that removed.log has."""


class ChosenLanguage(NamedTuple):
    """A language that the user has asked for."""

    code: str  # Such as "fr" or "fra_Latn".
    key: str  # The config key that names it.


class Context(NamedTuple):
    """What a job tells a transform when it prepares it."""

    name: str  # What the job's config calls the transform.
    tokenizer: Resolved
    saved_settings: Mapping[str, Any] | None = None  # The transform's config, as the output has stored it.
    lang: str | None = None  # The job's.
    languages: Sequence[ChosenLanguage] = ()  # Those in which the job wants the documents that this transform gets.


@dataclass(kw_only=True)
class Transform:
    """An option of the group `transform`. A subclass's fields are its config keys."""

    sources: Sequence[str] | None = None
    """The entries of a mix to which it applies. By default, all."""

    name: ClassVar[str]  # Its name, unless the config gives it another.
    given_name = ""  # What a job's config calls it. Messages use this to name its keys.
    changes_texts: ClassVar[bool] = False
    names_rules: ClassVar[bool] = False  # It says by which rule it removes each document, and those are counted.
    is_slow: ClassVar[bool] = False  # `action=plan` then gives it a smaller sample.

    def __post_init__(self) -> None:
        if self.sources is not None:
            names = self.sources if isinstance(self.sources, list | tuple) else [self.sources]
            self.sources = [str(name) for name in names]

    def check(self, lang: str | None) -> None:
        """Refuse a job in which the transform cannot work. This runs before anything is downloaded."""

    def prepared(self, context: Context) -> Self:
        """Return the transform, or a copy of it, ready for one job. This runs before the workers are forked."""
        return self

    @property
    def columns(self) -> Sequence[Column]:
        """The columns that it adds to each chunk's table, and fills in `apply`."""
        return ()

    @property
    def needed_fields(self) -> Sequence[str]:
        """The fields of a record without which it cannot work. They have to be in `source.keep`."""
        return ()

    @property
    def kept_languages(self) -> Sequence[ChosenLanguage]:
        """The only languages that it lets through, if its own settings name any."""
        return ()

    @property
    def threshold_score(self) -> float | None:
        """If it gives each document a score from 0 to 1: the lowest with which a document stays."""
        return None

    @property
    def is_self_contained(self) -> bool:
        """Whether it reads no file and runs no user's code, so that `verify` may run it on a manifest's word."""
        return False

    @property
    def warnings(self) -> list[str]:
        """What the user should know about the prepared transform. The job prints it when it starts."""
        return []

    def contents(self) -> str | None:
        """Return a hash of the files on which it depends, if any. That becomes part of the output's identity."""
        return None

    def cache_key(self) -> str | None:
        """Return a hash of anything beside its settings that decides the results of the prepared transform."""
        return self.contents()

    def apply(self, documents: Documents) -> None:
        """Remove or change some documents of a chunk."""
        raise NotImplementedError

    def explain(self, match: int, rule: str) -> tuple[str, RecordLocation | None]:
        """Return why a document was removed, and the record that it matched, if any.

        `match` and `rule` are what `apply` gave to `Documents.remove` for it.
        """
        raise NotImplementedError

    def advice(self, rule: str) -> str | None:
        """Say what to do if this rule removes most of a source. Return None if that may well be meant."""
        return None

    def key(self, setting: str) -> str:
        """Return the dotted key under which a user types one of its settings."""
        return f"transform.{self.given_name or self.name}.{setting}"

    def invalid(self, key: str, problem: str) -> TokprepError:
        """Make the error for a bad setting. `problem` continues a sentence that starts with its key and value."""
        return TokprepError(f"transform.{self.name}.{key}={getattr(self, key)} {problem}.")


@dataclass(frozen=True)
class ChunkOrigin:
    """The source, the share of it, and the epoch that a chunk belongs to."""

    source: int
    share: Share
    epoch: int


class IdTransform(Protocol):
    """A step on encoded documents that a job's other settings ask for.

    It runs after the cache, so it is no part of the cache's key. To remove an entry, it sets its `status`.
    """

    @property
    def columns(self) -> Sequence[Column]: ...

    def on_ids(self, batch: Batch, origin: ChunkOrigin) -> Batch: ...
