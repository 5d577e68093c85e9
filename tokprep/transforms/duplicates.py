"""Duplicates. A worker only gives each document its keys; the job's own process asks who had them first."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import xxhash

from tokprep.schema import Column
from tokprep.settings import count
from tokprep.tables import Array
from tokprep.transforms.base import Context, Transform
from tokprep.transforms.documents import Documents
from tokprep.transforms.minhash import band_keys
from tokprep.transforms.words import letters

KEYS = "keys of "
"""With a transform's name, this is the column of its keys."""

MOST_NGRAM = 100
_MOST_PERMUTATIONS = 1024


@dataclass(kw_only=True)
class ByKeys(Transform):
    """A document goes if an earlier one had one of its keys."""

    reason: ClassVar[str]
    column = ""  # that holds the keys, once it is prepared

    @property
    def shape(self) -> tuple[int, int]:
        """The keys of a document, and the 64-bit numbers of a key."""
        raise NotImplementedError

    def keys(self, texts: list[bytes]) -> Array:
        raise NotImplementedError

    def prepared(self, context: Context) -> Self:
        ready = copy(self)
        ready.column = KEYS + context.name
        return ready

    @property
    def columns(self) -> Sequence[Column]:
        return [Column(self.column, f"{self.shape}<u8")]

    def apply(self, documents: Documents) -> None:
        documents.fill(self.column, self.keys(documents.texts).reshape(-1, *self.shape))

    def explain(self, match: int) -> tuple[str, None]:
        return self.reason, None


@dataclass(kw_only=True)
class Dedup(ByKeys):
    """Exact copies, by 128 bits of their text."""

    name, reason = "dedup", "a copy of an earlier document"

    @property
    def shape(self) -> tuple[int, int]:
        return 1, 2

    def keys(self, texts: list[bytes]) -> Array:
        return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, texts)), "<u8")


@dataclass(kw_only=True)
class NearDedup(ByKeys):
    """MinHash over the n-grams of words, with a key for each band."""

    ngram: int = 5
    bands: int = 14
    rows: int = 8

    name, reason = "near_dedup", "shares a MinHash band with an earlier document"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ngram = count("transform.near_dedup.ngram", self.ngram)
        self.bands = count("transform.near_dedup.bands", self.bands)
        self.rows = count("transform.near_dedup.rows", self.rows, minimum=2)
        if self.ngram > MOST_NGRAM:
            raise self.invalid("ngram", f"is too long. Choose up to {MOST_NGRAM} words")
        if self.bands * self.rows > _MOST_PERMUTATIONS:
            raise self.invalid("bands", f"times rows={self.rows} is over {_MOST_PERMUTATIONS} hashes. Lower either")

    def prepared(self, context: Context) -> Self:
        letters()  # once, and not in each worker
        return super().prepared(context)

    @property
    def shape(self) -> tuple[int, int]:
        return self.bands, 1

    def keys(self, texts: list[bytes]) -> Array:
        return band_keys(texts, self.ngram, self.bands, self.rows)
