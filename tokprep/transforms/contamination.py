"""The transform `decontaminate`: its settings and its messages. `benchmarks.py` does the matching."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, fields
from typing import Self

from tokprep.errors import TokprepError
from tokprep.settings import FREE, LITERAL, PATHS, TEXT, TEXTS, count
from tokprep.sources import Files
from tokprep.storage.discovery import Paths
from tokprep.transforms.base import Context, RecordLocation, Transform
from tokprep.transforms.benchmarks import Items, Phrases, read_items
from tokprep.transforms.documents import Documents
from tokprep.transforms.words import MAX_NGRAM, words_of

_SIZE_BITS = 8  # A match holds the number of the item, and in its lowest bits the length of the phrase.
_ADVICE_FOR_SOURCES_ONLY = {"source.keep and ": "", "for ids, set source=tokens": "a benchmark has to be text"}


@dataclass(kw_only=True)
class Decontaminate(Transform):
    """Remove the documents that quote a benchmark.

    Each record under `path` is an item. A document is removed if it shares `ngram` words in a row with an item. A
    shorter field or list element is matched whole, down to 8 words. Case, punctuation and spacing do not count.

    Besides the arguments below, it takes those of `tokprep.sources.Files` that say how to read files. With
    `on_error="skip"`, a warning counts the damaged items. The files' content is part of the output's identity, so every
    task of a cluster must be able to read them.

    Args:
        path: The benchmarks: a file, folder, glob or URL, or a list of them.
        text_key: The field that holds an item's text, or a list of fields.
        ngram: How many words in a row make a match.
        join: None makes each field and each list element an item of its own.
        split: The split to take from a folder or an archive. By default, all are taken.
        sources: In a mix, the names of the sources to which this applies. By default, it applies to all.

    Examples:
        >>> mmlu = Decontaminate(path="mmlu/test", header=False, text_key=["1", "2", "3", "4", "5"])
    """

    path: Paths = field(metadata=PATHS)
    text_key: str | Sequence[str] = field(default="auto", metadata=TEXTS)
    ngram: int = 13
    join: str | None = field(default="\n", metadata=LITERAL)
    where: str | None = field(default=None, metadata=TEXT)
    chat: bool = False
    chat_fields: Mapping[str, str] | None = None
    on_error: str = field(default="fail", metadata=FREE)
    max_document_bytes: int = field(default=64 << 20, metadata=FREE)
    format: str = "auto"
    encoding: str | None = field(default=None, metadata=TEXT)
    records: str | None = field(default=None, metadata=TEXT)
    document_per: str = "file"
    separator: str | None = field(default=None, metadata=LITERAL)
    header: bool = True
    delimiter: str = field(default="auto", metadata=LITERAL)
    quoted: bool = True
    escape: str | None = field(default=None, metadata=LITERAL)
    split: str | None = field(default=None, metadata=TEXT)
    revision: str | None = field(default=None, metadata=TEXT)

    name = "decontaminate"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ngram = count("transform.decontaminate.ngram", self.ngram)
        if self.ngram > MAX_NGRAM:
            raise self.invalid("ngram", f"is too long. Choose up to {MAX_NGRAM} words")
        if self.join is not None and not re.fullmatch(r"\W+", str(self.join)):
            raise self.invalid("join", "would change the words of the items. Leave it out, or set it to null")
        with self._reading_benchmarks():
            self._files = Files(**{key: getattr(self, key) for key in _READING_KEYS})
        for key in _READING_KEYS:  # `Files` has put each value into its standard form.
            setattr(self, key, getattr(self._files, key))
        self._items: Items | None = None
        self._phrases: Phrases  # `prepared` sets this.
        self._keeps_old_rule = False

    def contents(self) -> str:
        return self._current_items().fingerprint

    def prepared(self, context: Context) -> Self:
        items = self._current_items()
        ready = copy(self)
        # Before this transform had the key `join`, it matched an item only as one joined text. An output that was begun
        # then has to keep that rule, or its resumed and repaired shards would not fit the others.
        was_begun_earlier = context.saved_settings is not None and "join" not in context.saved_settings
        ready._keeps_old_rule = was_begun_earlier and items.has_several_texts
        with self._reading_benchmarks():
            ready._phrases = Phrases(items.joined() if ready._keeps_old_rule else items, self.ngram)
        if len(ready._phrases.unprotected_items) == len(items):
            raise TokprepError(
                f"transform.{context.name} could match nothing: it has {len(items):,} item(s), and none of "
                f"{ready._phrases.min_words} words or more. Check its path and text_key, or lower its ngram."
            )
        return ready

    def cache_key(self) -> str:
        return self._phrases.fingerprint

    @property
    def warnings(self) -> list[str]:
        assert self._items is not None
        warnings = [self._with_own_keys(warning) for warning in self._items.warnings]
        if len(short_items := self._phrases.unprotected_items):
            warnings.append(
                f"{len(short_items):,} of {len(self._items):,} benchmark items have under {self._phrases.min_words} "
                f"words, and are unprotected. The first is {self._items.origin(int(short_items[0]))}. "
                f"To protect them, name more of their fields in {self.key('text_key')}."
            )
        if self._keeps_old_rule:
            warnings.append(
                f"This output was begun by a release in which {self.name} matched the fields of an item only as one "
                "joined text, so a document that quotes one short field stays. To remove those too, build it again "
                "with overwrite=true."
            )
        return warnings

    def apply(self, documents: Documents) -> None:
        matches = self._phrases.find(words_of(documents.texts))
        documents.remove(matches.documents, matches.items << _SIZE_BITS | matches.sizes)

    def explain(self, match: int, rule: str) -> tuple[str, RecordLocation]:
        assert self._items is not None
        item, size = divmod(match, 1 << _SIZE_BITS)
        return f"shares {size} words in a row with a benchmark item", self._items.location(item)

    def _current_items(self) -> Items:
        """Return the items. Local files are read again if they have changed, as they may in a notebook."""
        if self._items is None or not all(file.is_remote for file in self._items.inputs):
            with self._reading_benchmarks():
                inputs = self._files.listing().inputs
                if self._items is None or inputs != self._items.inputs:
                    self._items = read_items(self._files, inputs)
        return self._items

    @contextmanager
    def _reading_benchmarks(self) -> Iterator[None]:
        """Have an error say that it is about the benchmarks, and not about the corpus."""
        try:
            yield
        except TokprepError as error:
            raise TokprepError(f"Cannot read the benchmarks: {self._with_own_keys(str(error))}") from None

    def _with_own_keys(self, message: str) -> str:
        """Rewrite a reader's advice, such as `source.header=false`, to name the keys of this transform."""
        for advice, replacement in _ADVICE_FOR_SOURCES_ONLY.items():
            message = message.replace(advice, replacement)
        return _SOURCE_PREFIX.sub(lambda _: f"transform.{self.given_name or self.name}.", message)


_READING_KEYS = [setting.name for setting in fields(Decontaminate) if setting.name not in ("ngram", "sources")]
_SOURCE_PREFIX = re.compile(rf"(?<![\w/.-])source\.(?=(?:{'|'.join(_READING_KEYS)})\b)")
