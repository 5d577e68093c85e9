"""Removing documents that share a run of words with an item of a benchmark."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Self

import numpy as np

from tokprep.errors import TokprepError
from tokprep.settings import count
from tokprep.sources import Files
from tokprep.storage.listing import Paths
from tokprep.transforms.base import Context, Place, Transform
from tokprep.transforms.benchmarks import Items, Phrases, read_items
from tokprep.transforms.documents import Documents
from tokprep.transforms.duplicates import MOST_NGRAM
from tokprep.transforms.words import words_of


@dataclass(kw_only=True)
class Decontaminate(Transform):
    """Each record under `path` is an item. One shorter than `ngram` words is matched whole, down to 8."""

    path: Paths
    text_key: str | Sequence[str] = "auto"
    ngram: int = 13

    name = "decontaminate"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ngram = count("transform.decontaminate.ngram", self.ngram)
        if self.ngram > MOST_NGRAM:
            raise self.invalid("ngram", f"is too long. Choose up to {MOST_NGRAM} words")
        with _in_own_terms():
            self._files = Files(path=self.path, text_key=self.text_key, split=None)
        self.path, self.text_key = self._files.path, self._files.text_key
        self._items: Items | None = None
        self._phrases: Phrases  # once it is prepared

    def contents(self) -> str:
        return self._current_items().fingerprint

    def prepared(self, context: Context) -> Self:
        items, ready = self._current_items(), copy(self)
        ready._phrases = phrases = Phrases(items.words, self.ngram)
        if len(phrases.unprotected) == len(items):
            raise TokprepError(
                f"transform.{context.name} could match nothing: it has {len(items):,} item(s), and none of "
                f"{phrases.least} words or more. Check its path and text_key, or lower its ngram."
            )
        return ready

    @property
    def warnings(self) -> list[str]:
        assert self._items is not None
        if not len(short := self._phrases.unprotected):
            return self._items.warnings
        return [
            *self._items.warnings,
            f"{len(short):,} of {len(self._items):,} benchmark items have under {self._phrases.least} words, and are "
            f"unprotected. The first is {self._items.origin(int(short[0]))}.",
        ]

    def apply(self, documents: Documents) -> None:
        places, items, sizes = self._phrases.find(words_of(documents.texts))
        documents.remove(places, items.astype(np.int64) << 8 | sizes)

    def explain(self, match: int) -> tuple[str, Place]:
        assert self._items is not None
        item, size = divmod(match, 1 << 8)
        return f"shares {size} words in a row with a benchmark item", self._items.place(item)

    def _current_items(self) -> Items:
        """Local files are read again once they have changed, as they may between two runs in a notebook."""
        if self._items is None or not all(file.is_remote for file in self._items.inputs):
            with _in_own_terms():
                inputs = self._files.listing().inputs
                if self._items is None or inputs != self._items.inputs:
                    self._items = read_items(self._files, inputs)
        return self._items


@contextmanager
def _in_own_terms() -> Iterator[None]:
    """The readers' advice names a source's keys."""
    try:
        yield
    except TokprepError as error:
        message = re.sub(r"\bsource\.(?=path|text_key)", "transform.decontaminate.", str(error))
        raise TokprepError(f"Cannot read the benchmarks: {message}") from None
