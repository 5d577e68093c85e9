"""Names and checks a job's transforms, and runs them in order on each chunk."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tokprep.batch import MASK, Batch, Column, Schema
from tokprep.errors import TokprepError, few
from tokprep.output.describing import describe
from tokprep.tables import Array, Status
from tokprep.transforms.base import ChosenLanguage, ChunkOrigin, IdTransform, Transform
from tokprep.transforms.documents import RULE, SCORE, Documents, with_mask
from tokprep.transforms.duplicates import ByKeys
from tokprep.transforms.exclusions import Exclusions
from tokprep.transforms.function import Function, Result
from tokprep.transforms.infilling import Fim

Given = Transform | Callable[..., Result]
"""What a user may give as a transform."""

_RESULT_COLUMNS = (
    Column("removed_by", "u1"),  # The number of the first transform that removed the document, or 0.
    Column("match", "<u8"),  # A number from which that transform can tell why.
    Column("changed_by", "<u4"),  # A bit for each transform that changed it.
)
_MAX_TRANSFORMS = 32


class NamedTransform(NamedTuple):
    """One transform in a job's chain."""

    number: int  # It counts from 1.
    name: str
    transform: Transform
    sources: frozenset[int]  # The numbers of the sources to which it applies.

    @property
    def score_column(self) -> str | None:
        """The name of the column that holds its scores, if it gives any."""
        return None if self.transform.threshold_score is None else f"{SCORE}{self.number}"

    @property
    def finds_duplicates(self) -> bool:
        """Whether this transform removes duplicates, so that its verdict depends on all earlier documents."""
        return isinstance(self.transform, ByKeys)

    def is_reached(self, removed_by: Array) -> Array:
        """Tell which documents come to this transform, as no earlier one has removed them."""
        return (removed_by == 0) | (removed_by >= self.number)

    def warnings_about_rules(self, removed: Mapping[str, float], reaching: float, source_title: str) -> list[str]:
        """Warn if one rule removes most of the documents that reach the transform, and that is probably not meant."""
        return [
            f"{source_title} loses {count / reaching:.0%} of the documents that reach {self.name} to one rule, {rule}. "
            + advice
            for rule, count in removed.items()
            if count > reaching / 2 and (advice := self.transform.advice(rule))
        ]


@dataclass(frozen=True)
class Transforms:
    """All that a job does to its documents between reading and ordering them.

    `apply` runs the exclusions and the user's transforms, and encodes what is left. Its result may be cached. `on_ids`
    then runs the rest.
    """

    chosen: Sequence[NamedTransform]  # Those of the key `transform`.
    seed: int
    of_ids: Sequence[IdTransform] = ()
    has_mask: bool = False
    exclusions: Exclusions | None = None
    counts_rules: bool = True

    @property
    def warnings(self) -> list[str]:
        return [warning for link in self.chosen for warning in link.transform.warnings]

    def cache_key(self, source: int) -> list[Any] | None:
        """Return all that decides what `apply` makes of a source.

        Return None if a user's function has a part in it, because a change to its code would go unnoticed.
        """
        links = self.of_source(source)
        if any(isinstance(link.transform, Function) for link in links):
            return None
        settings = [[link.number, describe(link.transform), link.transform.cache_key()] for link in links]
        is_random = any(isinstance(link.transform, Fim) for link in links)
        return [settings, self.seed if is_random else None, self.exclusions.cache_key if self.exclusions else None]

    def of_source(self, source: int) -> list[NamedTransform]:
        """Return the transforms that apply to one source."""
        return [link for link in self.chosen if source in link.sources]

    @property
    def key_shapes(self) -> dict[int, tuple[int, int]]:
        """The `ByKeys.shape` of each transform that finds duplicates, by the transform's number."""
        return {link.number: link.transform.shape for link in self.chosen if isinstance(link.transform, ByKeys)}

    def keys_per_document(self, source: int) -> int:
        """Return how many keys each document of a source adds to the indexes that find duplicates."""
        return sum(self.key_shapes[link.number][0] for link in self.of_source(source) if link.finds_duplicates)

    def chunk_schema(self, id_type: np.dtype[Any]) -> Schema:
        """Return the schema of a batch as `apply` returns it, and as the cache holds it."""
        columns = list(_RESULT_COLUMNS) if self.chosen else []
        columns += [column for link in self.chosen for column in link.transform.columns]
        columns += [Column(link.score_column, "<f4") for link in self.chosen if link.score_column]
        if self.counts_rules and any(link.transform.names_rules for link in self.chosen):
            columns.append(RULE)
        if self.has_mask:
            columns.append(MASK)
        return Schema(id_type).plus(columns)

    def schema(self, id_type: np.dtype[Any]) -> Schema:
        """Return the schema of a batch as `on_ids` returns it."""
        return self.chunk_schema(id_type).plus(column for transform in self.of_ids for column in transform.columns)

    def apply(self, documents: Documents, source: int, *, held_out_only: bool = False) -> Batch:
        """Filter, change and encode a chunk. With `held_out_only`, only its validation documents are kept."""
        documents.seed = self.exclusions.rule.seed if self.exclusions and held_out_only else self.seed
        if self.exclusions:
            self.exclusions.apply(documents, held_out_only=held_out_only)
        for link in self.of_source(source):
            if len(documents):
                documents.transform = link.number
                link.transform.apply(documents)
        return with_mask(documents.batch()) if self.has_mask else documents.batch()

    def sample_table(self, texts: list[bytes], id_type: np.dtype[Any]) -> Array:
        """Make a table for texts that come without one."""
        table = np.zeros(len(texts), self.chunk_schema(id_type).table_type)
        table["text_bytes"] = list(map(len, texts))
        table["hash"] = 1  # A hash of 0 would put every text into the audit's sample.
        return table

    def on_ids(self, batch: Batch, origin: ChunkOrigin) -> Batch:
        """Run the steps that other settings ask for on an encoded chunk."""
        for transform in self.of_ids:
            batch = _without_removed_ids(transform.on_ids(batch, origin))
        # Each part of a global shuffle reads every unit. Dropping the other parts' entries here spares its main process
        # the work. That is safe, as such a source is tokens, which have no damaged entries whose indexes would move.
        return batch.where(batch.table["status"] != Status.OTHER_PART)


def _without_removed_ids(batch: Batch) -> Batch:
    """Drop the ids of the documents that have just been removed. Their entries stay, with a length of 0."""
    is_removed = (batch.table["status"] != Status.KEPT) & (batch.table["length"] > 0)
    if not is_removed.any():
        return batch
    kept = batch.where(~is_removed)
    batch.table["length"][is_removed] = 0
    return Batch(kept.ids, batch.table, kept.columns)


def by_name(given: Mapping[str, Given] | Iterable[Given] | Given | None) -> dict[str, Transform]:
    """Turn what a user has given as `transform` into transforms that each have a name of their own.

    >>> list(by_name([str.lower, Fim(), str.lower]))
    ['lower', 'fim', 'lower_2']
    """
    if given is None:
        return {}
    if isinstance(given, Mapping):
        chain = {str(name): _as_transform(value, f"transform.{name}") for name, value in given.items()}
        for name, transform in chain.items():
            transform.given_name = name
        return chain

    chain = {}
    for value in given if isinstance(given, list | tuple) else [given]:
        transform = _as_transform(value, "transform")
        stem = transform.title if isinstance(transform, Function) else transform.name
        candidates = [stem, *(f"{stem}_{number}" for number in range(2, len(chain) + 2))]
        transform.given_name = next(name for name in candidates if name not in chain)
        chain[transform.given_name] = transform
    return chain


def _as_transform(given: object, key: str) -> Transform:
    if isinstance(given, Transform):
        return given
    if callable(given) and not isinstance(given, type):
        return Function(given)
    raise TokprepError(
        f"{key} holds {few([repr(given)])}, which is no transform. Choose some as in 'transform=[length,dedup]', "
        "or in Python as in transform=[Dedup(), a_function]."
    )


def languages_of(sources: Iterable[str], chain: Collection[Transform], lang: str | None) -> list[ChosenLanguage]:
    """Return the languages that a job wants of some sources: those that a transform keeps, or else the job's `lang`."""
    job_languages = [ChosenLanguage(lang, "lang")] if lang else []
    languages = []
    for source in sources:
        its_transforms = [transform for transform in chain if transform.sources is None or source in transform.sources]
        kept = [language for transform in its_transforms for language in transform.kept_languages]
        languages += kept or job_languages
    return list(dict.fromkeys(languages))


def check_chain(chain: Mapping[str, Transform], mix: Sequence[str] | None, parts: int, chats: Sequence[str]) -> None:
    """Refuse transforms that cannot work in this job.

    `mix` has the names of the sources, if the job is a mix. `chats` has the names of those that hold conversations.
    """
    if len(chain) > _MAX_TRANSFORMS:
        raise TokprepError(f"A job takes up to {_MAX_TRANSFORMS} transforms. Join some functions into one.")
    all_sources = mix or ["source"]
    infilled_sources: set[str] = set()
    for name, transform in chain.items():
        sources = set(all_sources if transform.sources is None else transform.sources)
        are_in_mix = mix and sources and sources <= set(mix)
        if transform.sources is not None and not are_in_mix:
            remedy = f"Choose from: {few(mix, 20)}" if mix else "It is for source=mix: leave it out"
            raise TokprepError(f"transform.{name}.sources=[{few(transform.sources)}] does not name sources. {remedy}.")
        if isinstance(transform, ByKeys) and parts > 1:
            raise TokprepError(
                f"Parts know nothing of each other, so {name} would miss the copies between them. "
                f"Set parts=1, and resources.tasks={parts} to spread the work."
            )
        if transform.changes_texts and sources & infilled_sources:
            raise TokprepError(f"{name} comes after fim, and would undo it. Put it before, in transform=[...].")
        if isinstance(transform, Fim) and not sources.isdisjoint(chats):
            texts = [source for source in all_sources if source in sources and source not in chats]
            remedy = f"Set 'transform.{name}.sources=[{','.join(texts)}]'" if texts else "Leave it out"
            raise TokprepError(f"{name} would cut up conversations, which would lose their roles and masks. {remedy}.")
        if isinstance(transform, Fim):
            infilled_sources |= sources
