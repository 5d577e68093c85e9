"""The transform `fineweb_lines`, which removes documents that look like lists or menus."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tokprep.settings import count
from tokprep.transforms.characters import SENTENCE_ENDS
from tokprep.transforms.documents import Documents
from tokprep.transforms.rule_set import BLANK, LanguageFile, Limit, Measures, Rule, RuleSet, count_copies


@dataclass(kw_only=True)
class FinewebLines(RuleSet):
    """Remove the documents that look like lists or menus, by FineWeb's own rules as datatrove 0.10.1 has them.

    Blank lines do not count. A limit of "auto" takes the value in the file `limits`, or else FineWeb's. None turns a
    rule off.

    Args:
        min_sentence_lines: The lowest share of lines whose last character ends a sentence.
        max_short_lines: The highest share of lines that have up to `short_line_chars` characters.
        short_line_chars: The length of a short line.
        max_duplicate_line_chars: The highest share of characters that are in copies of earlier lines.
        max_breaks_per_word: The highest ratio of line breaks to words.
        limits: The path or URL of FineWeb-2's file for a language other than English, such as fra_Latn.yml.
        sources: In a mix, the names of the sources to which this applies. By default, it applies to all.

    Examples:
        >>> as_in_the_paper = FinewebLines(max_duplicate_line_chars=0.1)
    """

    min_sentence_lines: Limit = "auto"
    max_short_lines: Limit = "auto"
    short_line_chars: int = 30
    max_duplicate_line_chars: Limit = "auto"
    max_breaks_per_word: Limit = "auto"

    name = "fineweb_lines"
    rules = {  # noqa: RUF012
        "min_sentence_lines": Rule(0.12, "share of lines that end a sentence"),
        "max_short_lines": Rule(0.67, "share of lines that are short"),
        "max_duplicate_line_chars": Rule(0.01, "share of characters in copied lines"),
        "max_breaks_per_word": Rule(0.3, "line breaks per word", is_share=False),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.short_line_chars = count("transform.fineweb_lines.short_line_chars", self.short_line_chars)

    def limits_in(self, file: LanguageFile) -> Mapping[str, float | None]:
        return {
            "min_sentence_lines": file.line_punct_thr,
            "max_short_lines": None,
            "max_duplicate_line_chars": 0.1,
            "max_breaks_per_word": file.new_line_ratio,
        }

    def apply(self, documents: Documents) -> None:
        documents.remove(np.flatnonzero([not text or text.isspace() for text in documents.strings]), rules=BLANK)
        self._remove_failing(documents, map(self._measures, documents.strings))

    def _measures(self, text: str) -> Measures:
        all_lines = text.split("\n")
        breaks = len(all_lines) - 1
        lines = [line for line in all_lines if line and not line.isspace()]
        yield "min_sentence_lines", sum([line[-1] in SENTENCE_ENDS for line in lines]) / len(lines)
        yield "max_short_lines", sum([len(line) <= self.short_line_chars for line in lines]) / len(lines)
        _, copied_characters = count_copies(lines)
        yield "max_duplicate_line_chars", copied_characters / (len(text) - breaks)

        # Splitting at white space never gives more words than the splitter. If that count passes, skip the splitter.
        limit = self._limit_of["max_breaks_per_word"]
        enough_words = min(breaks / limit + 1, len(text)) if limit > 0 else 0
        if breaks / len(text.split(maxsplit=int(enough_words))) > limit:
            yield "max_breaks_per_word", breaks / len(self.splitter.table([text]).starts)
