"""The transform `gopher_quality`, which removes documents that do not look like prose."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from tokprep.settings import TEXTS
from tokprep.transforms.base import Context
from tokprep.transforms.characters import ALPHABETIC, NOT_PUNCTUATION
from tokprep.transforms.documents import Documents
from tokprep.transforms.rule_set import LanguageFile, Limit, Measures, Rule, RuleSet
from tokprep.transforms.splitter import WordTable

_ENGLISH_STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")
_BULLETS = ("•", "-")
_ELLIPSES = ("...", "…")


class _Counts(NamedTuple):
    """The words of one document. A *real* word has a character that is not punctuation."""

    words: int
    real_words: int
    real_word_characters: int
    words_with_letter: int


@dataclass(kw_only=True)
class GopherQuality(RuleSet):
    """Remove the documents that do not look like prose, by Gopher's rules as datatrove 0.10.1 has them.

    A limit of "auto" takes the value in the file `limits`, or else FineWeb's. None or 0 turns a rule off.

    Args:
        min_words: The fewest words that a document may have. Punctuation does not count.
        max_words: The most words, counted in the same way.
        min_mean_word_chars: The lowest mean length of those words.
        max_mean_word_chars: The highest mean length of those words.
        max_hashes_per_word: The highest ratio of "#" signs to words.
        max_ellipses_per_word: The highest ratio of "..." and "…" to words.
        max_bullet_lines: The highest share of lines that begin with "•" or "-".
        max_ellipsis_lines: The highest share of lines that end in an ellipsis.
        min_words_with_letter: The lowest share of words that contain a letter. Here, signs count as words.
        min_stop_words: How many different stop words a document needs.
        stop_words: The stop words, which are case-sensitive. By default, those in `limits`, or eight English ones.
        limits: The path or URL of FineWeb-2's file for a language other than English, such as fra_Latn.yml.
        sources: In a mix, the names of the sources to which this applies. By default, it applies to all.

    Examples:
        >>> for_technical_text = GopherQuality(min_words_with_letter=0.6)
    """

    min_words: Limit = "auto"
    max_words: Limit = "auto"
    min_mean_word_chars: Limit = "auto"
    max_mean_word_chars: Limit = "auto"
    max_hashes_per_word: Limit = "auto"
    max_ellipses_per_word: Limit = "auto"
    max_bullet_lines: Limit = "auto"
    max_ellipsis_lines: Limit = "auto"
    min_words_with_letter: Limit = "auto"
    min_stop_words: Limit = "auto"
    stop_words: Sequence[str] | None = field(default=None, metadata=TEXTS)

    name = "gopher_quality"
    zero_is_off = True
    rules = {  # noqa: RUF012
        "min_words": Rule(50, "words", is_share=False),
        "max_words": Rule(100_000, "words", is_share=False),
        "min_mean_word_chars": Rule(3, "mean length of a word", is_share=False),
        "max_mean_word_chars": Rule(10, "mean length of a word", is_share=False),
        "max_hashes_per_word": Rule(0.1, "hash signs per word", is_share=False),
        "max_ellipses_per_word": Rule(0.1, "ellipses per word", is_share=False),
        "max_bullet_lines": Rule(0.9, "share of lines that begin with a bullet"),
        "max_ellipsis_lines": Rule(0.3, "share of lines that end in an ellipsis"),
        "min_words_with_letter": Rule(0.8, "share of words that have a letter"),
        "min_stop_words": Rule(2, "different stop words", is_share=False),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stop_words is not None:
            if not isinstance(self.stop_words, list | tuple) or not self.stop_words:
                raise self.invalid("stop_words", "is not a list of words. Write it like [the,and,of]")
            self.stop_words = [str(word) for word in self.stop_words]
        self._stop_words = frozenset[str]()  # `prepared` sets this.

    def limits_in(self, file: LanguageFile) -> Mapping[str, float | None]:
        return {
            "min_mean_word_chars": file.min_avg_word_length,
            "max_mean_word_chars": file.max_avg_word_length,
            "min_words_with_letter": file.max_non_alpha_words_ratio,
        }

    def prepared(self, context: Context) -> Self:
        ready = super().prepared(context)
        ready._stop_words = frozenset(
            self.stop_words or (ready._file.stopwords if ready._file else _ENGLISH_STOP_WORDS)
        )
        return ready

    def apply(self, documents: Documents) -> None:
        self._remove_failing(documents, self._all_measures(documents))

    def _all_measures(self, documents: Documents) -> Iterator[Measures]:
        for table, texts in self._word_tables(documents):
            counts = _count_words(table)
            for text_index, text in texts:
                yield self._measures(text, counts[text_index], table.words_of(text_index))

    def _measures(self, text: str, counts: _Counts, words: Iterator[str]) -> Measures:
        yield "min_words", counts.real_words
        yield "max_words", counts.real_words
        if counts.real_words:
            yield "min_mean_word_chars", counts.real_word_characters / counts.real_words
            yield "max_mean_word_chars", counts.real_word_characters / counts.real_words

        word_count = max(counts.words, 1)
        if "#" in text:
            yield "max_hashes_per_word", text.count("#") / word_count
        ellipses = sum(map(text.count, _ELLIPSES))
        yield "max_ellipses_per_word", ellipses / word_count

        # Counting signs is quicker than looking at each line, and usually shows that there are too few.
        fewest_lines = max(text.count("\n"), 1)
        if sum(map(text.count, _BULLETS)) / fewest_lines > self._limit_of["max_bullet_lines"]:
            lines = text.splitlines()
            yield "max_bullet_lines", sum([line.lstrip().startswith(_BULLETS) for line in lines]) / len(lines)
        if ellipses / fewest_lines > self._limit_of["max_ellipsis_lines"]:
            lines = text.splitlines()
            yield "max_ellipsis_lines", sum([line.rstrip().endswith(_ELLIPSES) for line in lines]) / len(lines)
        yield "min_words_with_letter", counts.words_with_letter / word_count
        yield "min_stop_words", self._count_stop_words(words)

    def _count_stop_words(self, words: Iterator[str]) -> int:
        """Count the different stop words, until there are enough."""
        seen = set()
        for word in filter(self._stop_words.__contains__, words):
            seen.add(word)
            if len(seen) >= self._limit_of["min_stop_words"]:
                break
        return len(seen)


def _count_words(table: WordTable) -> list[_Counts]:
    is_real = (table.classes & NOT_PUNCTUATION) != 0
    has_letter = (table.classes & ALPHABETIC) != 0
    totals = map(table.totals, (is_real, table.lengths * is_real, has_letter))
    return list(map(_Counts, np.diff(table.offsets).tolist(), *totals))
