"""The transform `gopher_repetition`, which removes documents that repeat paragraphs, lines or runs of words.

Counting every document's n-grams would be slow. So `NgramBounds` first gives an upper bound for each measure, and
only a document whose bound is over the limit is measured by the rule's own definition.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from tokprep.transforms.documents import Documents
from tokprep.transforms.ngram_bounds import DUPLICATE_SIZES, TOP_SIZES, NgramBounds
from tokprep.transforms.rule_set import BLANK, LanguageFile, Limit, Measures, Rule, RuleSet, count_copies
from tokprep.transforms.splitter import WordTable

_PARAGRAPH_BREAK = re.compile(r"\n\n+")
_TOP_RULES = {size: f"max_top_{size}_gram_chars" for size in TOP_SIZES}
_DUPLICATE_RULES = {size: f"max_duplicate_{size}_gram_chars" for size in DUPLICATE_SIZES}
_NGRAM_RULES = _TOP_RULES | _DUPLICATE_RULES
_TOP_DEFAULTS = (0.2, 0.18, 0.16)
_DUPLICATE_DEFAULTS = (0.15, 0.14, 0.13, 0.12, 0.11, 0.1)


@dataclass(kw_only=True)
class GopherRepetition(RuleSet):
    """Remove the documents that repeat themselves, by Gopher's rules as datatrove 0.10.1 has them.

    Each limit is the highest share that is allowed. A limit of "auto" takes the value in the file `limits`, or else
    FineWeb's. None or 0 turns a rule off.

    Args:
        max_duplicate_paragraphs: The share of paragraphs that equal an earlier one.
        max_duplicate_paragraph_chars: The share of characters in such paragraphs.
        max_duplicate_lines: The share of lines that equal an earlier one.
        max_duplicate_line_chars: The share of characters in such lines.
        max_top_2_gram_chars: The share of characters in the commonest run of 2 words. Runs of 3 and 4 words have
            arguments like this one.
        max_duplicate_5_gram_chars: The share of characters in repeated runs of 5 words. Runs of 6 to 10 words have
            arguments like this one.
        limits: The path or URL of FineWeb-2's file for a language other than English, such as fra_Latn.yml.
        sources: In a mix, the names of the sources to which this applies. By default, it applies to all.

    Examples:
        >>> lenient = GopherRepetition(max_duplicate_lines=0.5, max_top_2_gram_chars=None)
    """

    max_duplicate_paragraphs: Limit = "auto"
    max_duplicate_paragraph_chars: Limit = "auto"
    max_duplicate_lines: Limit = "auto"
    max_duplicate_line_chars: Limit = "auto"
    max_top_2_gram_chars: Limit = "auto"
    max_top_3_gram_chars: Limit = "auto"
    max_top_4_gram_chars: Limit = "auto"
    max_duplicate_5_gram_chars: Limit = "auto"
    max_duplicate_6_gram_chars: Limit = "auto"
    max_duplicate_7_gram_chars: Limit = "auto"
    max_duplicate_8_gram_chars: Limit = "auto"
    max_duplicate_9_gram_chars: Limit = "auto"
    max_duplicate_10_gram_chars: Limit = "auto"

    name = "gopher_repetition"
    zero_is_off = True
    rules = {  # noqa: RUF012
        "max_duplicate_paragraphs": Rule(0.3, "share of paragraphs that are copies"),
        "max_duplicate_paragraph_chars": Rule(0.2, "share of characters in copied paragraphs"),
        "max_duplicate_lines": Rule(0.3, "share of lines that are copies"),
        "max_duplicate_line_chars": Rule(0.2, "share of characters in copied lines"),
        **{
            key: Rule(default, f"share of characters in the commonest {size}-gram", is_share=False)  # They overlap.
            for (size, key), default in zip(_TOP_RULES.items(), _TOP_DEFAULTS, strict=True)
        },
        **{
            key: Rule(default, f"share of characters in repeated {size}-grams")
            for (size, key), default in zip(_DUPLICATE_RULES.items(), _DUPLICATE_DEFAULTS, strict=True)
        },
    }

    def limits_in(self, file: LanguageFile) -> Mapping[str, float | None]:
        return {
            "max_duplicate_paragraphs": None,
            "max_duplicate_paragraph_chars": None,
            "max_duplicate_lines": file.dup_line_frac,
            "max_duplicate_line_chars": None,
            **{key: dict(file.top_n_grams).get(size) for size, key in _TOP_RULES.items()},
            **{key: dict(file.dup_n_grams).get(size) for size, key in _DUPLICATE_RULES.items()},
        }

    def apply(self, documents: Documents) -> None:
        documents.remove(np.flatnonzero([not text for text in documents.strings]), rules=BLANK)
        self._remove_failing(documents, self._all_measures(documents))

    def _all_measures(self, documents: Documents) -> Iterator[Measures]:
        for table, texts in self._word_tables(documents):
            bounds = NgramBounds(table)
            for text_index, text in texts:
                yield chain(_copy_measures(text), self._ngram_measures(len(text), table, bounds, text_index))

    def _ngram_measures(self, length: int, table: WordTable, bounds: NgramBounds, text_index: int) -> Measures:
        """Yield one text's exact measures for the n-gram rules whose bound is over the limit."""
        for size, rule in _NGRAM_RULES.items():
            if bounds.max_characters[size][text_index] / length <= self._limit_of[rule]:
                continue
            if size in TOP_SIZES:
                yield rule, _top_ngram_characters(table.all_words_of(text_index), size) / length
            else:
                yield rule, _duplicate_ngram_characters(bounds.repeated(size, text_index), size) / length


def _copy_measures(text: str) -> Measures:
    """Yield the measures of copied paragraphs and of copied lines."""
    # Several breaks in a row count as one, but a break at either end gives an empty line.
    lines = list(filter(None, text.split("\n")))
    if text.startswith("\n"):
        lines.append("")
    if text.endswith("\n"):
        lines.append("")
    line_copies, line_characters = count_copies(lines)

    # A copied paragraph consists of copied lines, unless it is the stripping that makes it a copy.
    stripped = text.strip()
    if line_copies or len(stripped) < len(text):
        paragraphs = _PARAGRAPH_BREAK.split(stripped)
        copies, characters = count_copies(paragraphs)
        yield "max_duplicate_paragraphs", copies / len(paragraphs)
        yield "max_duplicate_paragraph_chars", characters / len(text)

    yield "max_duplicate_lines", line_copies / len(lines)
    yield "max_duplicate_line_chars", line_characters / len(text)


def _top_ngram_characters(words: list[str], size: int) -> int:
    """Return the count of the commonest n-gram times its length with spaces. Among equals, the earliest wins.

    >>> _top_ngram_characters(["to", "be", "or", "to", "be"], size=2)
    10
    """
    if len(words) < size:
        return 0
    ngrams = zip(*(words[start:] for start in range(size)), strict=False)
    ((ngram, count),) = Counter(ngrams).most_common(1)
    return count * len(" ".join(ngram))


def _duplicate_ngram_characters(ngrams: Iterable[tuple[int, str]], size: int) -> int:
    """Add up the n-grams that came before, going from the left. After each such n-gram, go on from its end.

    An n-gram is the index of its first word, and its text without spaces. Those that occur once may be missing.
    """
    seen = set()
    total = 0
    next_index = 0
    for index, ngram in ngrams:
        if index < next_index:
            continue
        if ngram in seen:
            total += len(ngram)
            next_index = index + size
        seen.add(ngram)
    return total
