"""What a transform is.

It is a pure function of each document, so that no result depends on where chunks end. It may change a document, fill
in the columns that it declares, or mark a document as removed. It never deletes an entry.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from tokprep.batch import Batch
from tokprep.errors import TokprepError
from tokprep.schema import Column
from tokprep.tokenization.resolved import Resolved
from tokprep.transforms.documents import Documents
from tokprep.units import Share

Place = dict[str, Any]
"""Where a record is: see `output.removed.place`."""


class Context(NamedTuple):
    """What a job tells its transforms."""

    name: str  # the transform's own
    tokenizer: Resolved
    saved_settings: Mapping[str, Any] | None = None  # The transform's config, as the output has stored it.


@dataclass(kw_only=True)
class Transform:
    """An option of the group `transform`."""

    sources: Sequence[str] | None = None
    """The entries of a mix to which it applies; by default, all."""

    name: ClassVar[str]  # unless the config gives it another
    given_name = ""  # What a job's config calls it. Messages use this to name its keys.

    def __post_init__(self) -> None:
        if self.sources is not None:
            names = self.sources if isinstance(self.sources, list | tuple) else [self.sources]
            self.sources = [str(name) for name in names]

    def prepared(self, context: Context) -> Self:
        """Itself, or a copy that is ready for one job. This runs before the workers are forked."""
        return self

    @property
    def columns(self) -> Sequence[Column]:
        return ()

    @property
    def warnings(self) -> list[str]:
        return []

    def contents(self) -> str | None:
        """A fingerprint of the files on which it depends."""
        return None

    def cache_key(self) -> str | None:
        """Return a hash of whatever else than its settings decides the results of the prepared transform."""
        return self.contents()

    def apply(self, documents: Documents) -> None:
        raise NotImplementedError

    def explain(self, match: int) -> tuple[str, Place | None]:
        """Why it removed a document, and what that matched."""
        raise NotImplementedError

    def invalid(self, key: str, problem: str) -> TokprepError:
        return TokprepError(f"transform.{self.name}.{key}={getattr(self, key)} {problem}.")


@dataclass(frozen=True)
class Origin:
    """Where a chunk comes from."""

    source: int
    share: Share
    epoch: int


class IdTransform(Protocol):
    """One that a job's other settings ask for. It runs after the cache, and removes an entry by its `status`."""

    @property
    def columns(self) -> Sequence[Column]: ...

    def on_ids(self, batch: Batch, origin: Origin) -> Batch: ...
