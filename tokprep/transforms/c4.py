"""The transform `c4`, which cuts boilerplate lines out of a web page, and removes pages of code or of few sentences."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from unicodedata import ucd_3_2_0

import numpy as np

from tokprep.settings import optional_count
from tokprep.transforms.characters import SENTENCE_ENDS
from tokprep.transforms.documents import Documents
from tokprep.transforms.rule_set import LanguageFile, Limit, Measures, Rule, RuleSet

_CITATION = re.compile(r"\[(?:\d*|edit|citation needed)\]")
_PLAIN_SENTENCE_BREAK = re.compile(r"\. [A-Z](?<=[a-z]{4}\. [A-Z])")  # The literal comes first, for speed.
_POLICIES = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")
_HINTS_OF_PHRASES = (b"lorem ipsum", b"javascript", b"terms of use", b"privacy policy", b"coo", b"{")
"""The Kelvin sign becomes a k in lower case, but not in bytes. So the hint of "cookie" stops before that letter."""
_REASONS = {
    "drop_lorem_ipsum": 'a line has "lorem ipsum"',
    "drop_curly_brackets": "a line has a curly bracket",
    "no_lines": "none of its lines is left",
}


@dataclass(kw_only=True)
class C4(RuleSet):
    """Clean a web page line by line, by C4's rules as datatrove 0.10.1 has them and FineWeb sets them.

    The lines that stay are stripped, and joined by single breaks. Here, words are cut at white space alone.

    Args:
        max_word_chars: A line with a longer word is cut out. None allows any.
        cut_citations: Whether to cut out "[edit]", "[citation needed]" and marks such as "[12]".
        cut_unfinished_lines: Whether to cut out each line that does not end a sentence. C4 did, and FineWeb does not.
        min_line_words: A line with fewer words is cut out. None allows any.
        drop_lorem_ipsum: Whether "lorem ipsum" gets the document removed.
        cut_javascript_lines: Whether to cut out the lines that mention JavaScript.
        drop_curly_brackets: Whether "{" gets the document removed.
        cut_policy_lines: Whether to cut out the lines about cookies, terms of use or a privacy policy.
        min_sentences: The fewest sentences that have to be left. "auto" is 5, and None allows any.
        limits: FineWeb-2's file for another language. As FineWeb-2 does not use these rules, it turns them all off.
        sources: In a mix, the names of the sources to which this applies. By default, it applies to all.

    Examples:
        >>> as_in_c4_itself = C4(cut_unfinished_lines=True)
    """

    max_word_chars: int | None = 1000
    cut_citations: bool = True
    cut_unfinished_lines: bool = False
    min_line_words: int | None = 3
    drop_lorem_ipsum: bool = True
    cut_javascript_lines: bool = True
    drop_curly_brackets: bool = True
    cut_policy_lines: bool = True
    min_sentences: Limit = "auto"

    name = "c4"
    changes_texts = True
    rules = {"min_sentences": Rule(5, "sentences", is_share=False)}  # noqa: RUF012

    def __post_init__(self) -> None:
        super().__post_init__()
        self.max_word_chars = optional_count("transform.c4.max_word_chars", self.max_word_chars)
        self.min_line_words = optional_count("transform.c4.min_line_words", self.min_line_words, minimum=0)

    @property
    def is_self_contained(self) -> bool:
        return not self.limits

    @property
    def warnings(self) -> list[str]:
        if self.limits:
            return [
                f"FineWeb-2 does not use C4's rules, so with {self.key('limits')}, {self.given_name} does nothing. "
                "You need not act, and may leave it out."
            ]
        return super().warnings

    def limits_in(self, file: LanguageFile) -> Mapping[str, float | None]:
        return {}

    def apply(self, documents: Documents) -> None:
        if self.limits:
            return
        results = [self._clean(text) for text in documents.strings]
        dropped = [index for index, result in enumerate(results) if isinstance(result, str)]
        documents.remove(np.array(dropped, np.int64), rules=[str(results[index]) for index in dropped])
        lines_by_row = dict(zip(documents.rows.tolist(), (r for r in results if isinstance(r, list)), strict=True))
        self._remove_failing(documents, self._all_measures(list(lines_by_row.values())))

        texts = ["\n".join(lines_by_row[row]).strip().encode() for row in documents.rows.tolist()]
        documents.remove(np.flatnonzero([not text for text in texts]), rules="no_lines")
        documents.update_texts(list(filter(None, texts)))

    def explain(self, match: int, rule: str) -> tuple[str, None]:
        return (_REASONS[rule], None) if rule in _REASONS else super().explain(match, rule)

    def advice(self, rule: str) -> str:
        return super().advice("min_line_words" if rule == "no_lines" else rule)

    def _remedy_for_language(self, lang: str) -> str:
        return f"Leave {self.given_name} out, as FineWeb-2 does: add '~transform.{self.given_name}'."

    def _clean(self, text: str) -> list[str] | str:
        """Return the lines that stay, or the rule by which the whole document goes."""
        lines = [line.strip() for line in text.splitlines()]
        if fewest := self.min_line_words:  # The splitting of a line stops once it has given that many words.
            lines = [line for line in lines if len(line.split(None, fewest - 1)) == fewest]
        if longest := self.max_word_chars:
            lines = [line for line in lines if len(line) <= longest or not _has_longer_word(line, longest)]
        if self.cut_citations and "[" in text:
            lines = [_CITATION.sub("", line) if "[" in line else line for line in lines]
        if self.cut_unfinished_lines:
            lines = [line for line in lines if line.endswith(tuple(".?!\"'")) and not line.endswith("...")]
        # Most documents have none of the phrases, which is quick to see in the bytes of all lines together.
        lowered = "\n".join(lines).encode().lower()
        if not any(hint in lowered for hint in _HINTS_OF_PHRASES):
            return lines
        return self._without_phrases(lines)

    def _without_phrases(self, lines: list[str]) -> list[str] | str:
        kept = []
        for line in lines:
            lowered = line.lower()
            if self.drop_lorem_ipsum and "lorem ipsum" in lowered:
                return "drop_lorem_ipsum"
            if self.cut_javascript_lines and "javascript" in lowered:
                continue
            if self.drop_curly_brackets and "{" in line:
                return "drop_curly_brackets"
            if not (self.cut_policy_lines and any(policy in lowered for policy in _POLICIES)):
                kept.append(line)
        return kept

    def _all_measures(self, lines_of_each: list[list[str]]) -> Iterator[Measures]:
        """Count sentences. Only the documents that may have too few are split into words."""
        enough = self._limit_of["min_sentences"]
        surely_enough = [
            len(lines) >= enough or len(lines) + len(_PLAIN_SENTENCE_BREAK.findall("\n".join(lines))) >= enough
            for lines in lines_of_each
        ]
        other_lines = [
            line
            for lines, has_enough in zip(lines_of_each, surely_enough, strict=True)
            if not has_enough
            for line in lines
        ]
        tables = self.splitter.tables(other_lines)
        words_of_lines = (
            table.words_of(text_index) for table in tables for text_index in range(len(table.offsets) - 1)
        )
        for lines, has_enough in zip(lines_of_each, surely_enough, strict=True):
            if has_enough:
                yield ()
            else:
                breaks = sum(_count_sentence_breaks(next(words_of_lines)) for _ in lines)
                yield [("min_sentences", len(lines) + breaks)]


def _has_longer_word(line: str, longest: int) -> bool:
    """Tell whether a line has a word of more than `longest` characters.

    Such a word would fill a whole piece of half that length. So the line is split only if some piece has no space.

    >>> [_has_longer_word(line, 4) for line in ("a b c d", "a bcde f", "a bcdef g", "a\\tb\\tc")]
    [False, False, True, False]
    """
    half = max(longest // 2, 1)
    if all(" " in line[start : start + half] for start in range(0, len(line) - half + 1, half)):
        return False
    return any(len(word) > longest for word in line.split())


def _count_sentence_breaks(words: Iterator[str]) -> int:
    """Count where a sentence's end is followed by more than punctuation.

    >>> _count_sentence_breaks(iter(["Go", "!", '"', "Why", "?", "!"]))
    1
    """
    breaks = 0
    has_ended = False
    for word in words:
        if word in SENTENCE_ENDS:
            has_ended = True
        elif has_ended and any(ucd_3_2_0.category(character)[0] != "P" for character in word):
            breaks += 1
            has_ended = False
    return breaks
