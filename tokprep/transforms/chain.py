"""A job's transforms, in the order in which they run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tokprep.batch import Batch
from tokprep.describing import describe
from tokprep.errors import TokprepError, few
from tokprep.schema import MASK, Column, Schema
from tokprep.tables import Status
from tokprep.transforms.base import IdTransform, Origin, Transform
from tokprep.transforms.documents import Codec, Documents, with_mask
from tokprep.transforms.duplicates import ByKeys
from tokprep.transforms.exclusions import Exclusions
from tokprep.transforms.function import Function
from tokprep.transforms.infilling import Fim

Given = Transform | Callable[[str], str | bool | None]

VERDICT = (Column("removed_by", "u1"), Column("match", "<u8"), Column("changed_by", "<u4"))
"""The number of the first transform that removes a document, or 0; why; and a bit for each one that changed it."""

_MOST_TRANSFORMS = 32


class Link(NamedTuple):
    number: int  # from 1
    name: str
    transform: Transform
    sources: frozenset[int]


@dataclass(frozen=True)
class Transforms:
    chosen: Sequence[Link]
    seed: int
    of_ids: Sequence[IdTransform] = ()
    has_mask: bool = False
    exclusions: Exclusions | None = None

    @property
    def warnings(self) -> list[str]:
        return [warning for link in self.chosen for warning in link.transform.warnings]

    def cache_key(self, source: int) -> list[Any] | None:
        """All that decides what they make of a source. None if a user's code does, whose changes would not show."""
        links = self.of_source(source)
        if any(isinstance(link.transform, Function) for link in links):
            return None
        key = [[number, describe(transform), transform.cache_key()] for number, _, transform, _ in links]
        is_random = any(isinstance(link.transform, Fim) for link in links)
        return [key, self.seed if is_random else None, self.exclusions.cache_key if self.exclusions else None]

    def of_source(self, source: int) -> list[Link]:
        return [link for link in self.chosen if source in link.sources]

    def chunk_schema(self, id_type: np.dtype[Any]) -> Schema:
        """Of a batch as `apply` gives it, and as the cache holds it."""
        columns = [column for link in self.chosen for column in link.transform.columns]
        return Schema(id_type).plus([*VERDICT, *columns] if self.chosen else ()).plus([MASK] * self.has_mask)

    def schema(self, id_type: np.dtype[Any]) -> Schema:
        return self.chunk_schema(id_type).plus(column for transform in self.of_ids for column in transform.columns)

    def apply(self, documents: Documents, source: int, *, held_out_only: bool = False) -> Batch:
        documents.seed = self.exclusions.rule.seed if self.exclusions and held_out_only else self.seed
        if self.exclusions:
            self.exclusions.apply(documents, held_out_only=held_out_only)
        for link in self.of_source(source):
            if len(documents):
                documents.transform = link.number
                link.transform.apply(documents)
        return with_mask(documents.batch()) if self.has_mask else documents.batch()

    def on_texts(self, texts: list[bytes], codec: Codec, source: int, *, is_tokenized: bool = False) -> Batch:
        """Like `apply`, for a sample that has no table. Nothing is excluded."""
        table = np.zeros(len(texts), self.chunk_schema(codec.encoder.id_type).table_type)
        table["text_bytes"], table["hash"] = list(map(len, texts)), 1  # which is never audited
        return replace(self, exclusions=None).apply(Documents(texts, table, codec, is_tokenized=is_tokenized), source)

    def on_ids(self, batch: Batch, origin: Origin) -> Batch:
        for transform in self.of_ids:
            batch = _without_removed_ids(transform.on_ids(batch, origin))
        # Each part of a global shuffle reads all units, and its own process should not have to. Its source is tokens,
        # which have no damaged entries whose places would move.
        return batch.where(batch.table["status"] != Status.OTHER_PART)


def _without_removed_ids(batch: Batch) -> Batch:
    removed = (batch.table["status"] != Status.KEPT) & (batch.table["length"] > 0)
    if not removed.any():
        return batch
    kept = batch.where(~removed)
    batch.table["length"][removed] = 0
    return Batch(kept.ids, batch.table, kept.columns)


def by_name(given: Mapping[str, Given] | Iterable[Given] | Given | None) -> dict[str, Transform]:
    """
    >>> list(by_name([str.lower, Fim(), str.lower]))
    ['lower', 'fim', 'lower_2']
    """
    if isinstance(given, Mapping):
        chain = {str(name): _as_transform(one, f"transform.{name}") for name, one in given.items()}
        for name, transform in chain.items():
            transform.given_name = name
        return chain
    named: dict[str, Transform] = {}
    for one in given if isinstance(given, list | tuple) else [given] * (given is not None):
        transform = _as_transform(one, "transform")
        stem = transform.title if isinstance(transform, Function) else transform.name
        names = (stem, *(f"{stem}_{number}" for number in range(2, len(named) + 2)))
        named[next(name for name in names if name not in named)] = transform
    return named


def _as_transform(given: object, key: str) -> Transform:
    if isinstance(given, Transform):
        return given
    if callable(given) and not isinstance(given, type):
        return Function(given)
    raise TokprepError(
        f"{key} holds {few([repr(given)])}, which is no transform. Choose some as in 'transform=[length,dedup]', "
        "or in Python as in transform=[Dedup(), a_function]."
    )


def check_chain(chain: Mapping[str, Transform], mix: Sequence[str] | None, parts: int) -> None:
    """`mix` has the names of the sources, if the job is a mix."""
    if len(chain) > _MOST_TRANSFORMS:
        raise TokprepError(f"A job takes up to {_MOST_TRANSFORMS} transforms. Join some functions into one.")
    infilled: set[str] = set()
    for name, transform in chain.items():
        everywhere = mix or ["source"]
        sources = set(everywhere if transform.sources is None else transform.sources)
        if transform.sources is not None and not (mix and sources and sources <= set(mix)):
            remedy = f"Choose from: {few(mix, 20)}" if mix else "It is for source=mix: leave it out"
            raise TokprepError(f"transform.{name}.sources=[{few(transform.sources)}] does not name sources. {remedy}.")
        if isinstance(transform, ByKeys) and parts > 1:
            raise TokprepError(
                f"Parts know nothing of each other, so {name} would miss the copies between them. "
                f"Set parts=1, and resources.tasks={parts} to spread the work."
            )
        if isinstance(transform, Function | Fim) and sources & infilled:
            raise TokprepError(f"{name} comes after fim, and would undo it. Put it before, in transform=[...].")
        infilled |= sources if isinstance(transform, Fim) else set()
