"""What the four rule sets share: their limits, FineWeb-2's files for other languages, and the choice of a splitter.

A *rule* is named after the key that holds its limit. A document is removed by the first rule that it breaks, and a
value that is exactly at a limit passes.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import ClassVar, Literal, NamedTuple, Self

import msgspec
import numpy as np

from tokprep.errors import TokprepError, few, first_line
from tokprep.settings import PATH, check_flags, count
from tokprep.sources.hub import likely_language_names
from tokprep.transforms import assets
from tokprep.transforms.base import ChosenLanguage, Context, Transform
from tokprep.transforms.characters import classes
from tokprep.transforms.documents import Documents
from tokprep.transforms.splitter import Jieba, Splitter, WordTable

Limit = float | Literal["auto"] | None
"""A number; "auto" for FineWeb's, or for that of the file `limits`; or None to turn the rule off."""

Measures = Iterable[tuple[str, float]]
"""A document's value for each rule, in order. A rule that it is known to pass may be left out."""

BLANK = "blank"
"""The rule for a text that has nothing to measure. It has no limit to set. Only a source of tokens has empty texts."""

_FILE_NAME = re.compile(r"(?P<language>[a-z]{3})_(?P<script>[A-Z][a-z]{3})\.ya?ml")
_MAX_FILE_BYTES = 1 << 20
_LANGUAGE_FILES = "https://github.com/huggingface/fineweb-2/tree/main/configs"
_CHINESE_SCRIPTS = ("Hani", "Hans", "Hant")
_OTHER_SCRIPTS_WITHOUT_SPACES = ("Jpan", "Thai", "Laoo", "Khmr", "Mymr", "Tibt")
# As in a-t-il, ce jour-là and peut-être.
_FRENCH_SUFFIXES = re.compile(r"-(?:ce|elle|en|ils?|je|là|moi|nous|on|t|vous|être|dessus|midi)(?![A-Za-zÀ-ÿ])")
_SPLITTERS = {  # Any other language is split as English is.
    "cat": Splitter(cuts_at_hyphens=False, apostrophe="ends a word"),
    "fra": Splitter(suffixes=_FRENCH_SUFFIXES, apostrophe="ends a word"),
    "ita": Splitter(apostrophe="ends a word"),
    **dict.fromkeys(
        ["dan", "deu", "ell", "fin", "hun", "nld", "nno", "nob", "por", "ron", "spa", "swe"],
        Splitter(cuts_at_hyphens=False, apostrophe="is inside"),
    ),
}


class Rule(NamedTuple):
    default: float  # FineWeb's limit for English.
    quantity: str  # What it measures, in words.
    is_share: bool = True  # Whether that is at most 1.


class LanguageFile(msgspec.Struct):
    """One of FineWeb-2's files `configs/LANGUAGE_SCRIPT.yml`."""

    dup_line_frac: float
    top_n_grams: list[tuple[int, float]]
    dup_n_grams: list[tuple[int, float]]
    line_punct_thr: float
    new_line_ratio: float
    min_avg_word_length: float
    max_avg_word_length: float
    max_non_alpha_words_ratio: float  # In spite of its name, it is the lowest share of words that have a letter.
    stopwords: list[str]


@dataclass(kw_only=True)
class RuleSet(Transform):
    """A transform that measures each document, and removes it if a value is past its limit."""

    limits: str | None = field(default=None, metadata=PATH)

    rules: ClassVar[Mapping[str, Rule]]  # By key. That starts with min_ or max_.
    zero_is_off: ClassVar[bool] = False
    names_rules = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(f"transform.{self.name}.", self)
        if self.limits is not None:
            self.limits = assets.clean_location(f"transform.{self.name}.limits", self.limits)
        for key, rule in self.rules.items():
            value = getattr(self, key)
            if isinstance(value, str) and value[:1].isdigit() and not rule.is_share:
                value = count(f"transform.{self.name}.{key}", value, minimum=0)
                setattr(self, key, value)
            is_valid = type(value) in (int, float) and 0 <= value <= (1 if rule.is_share else math.inf)
            if not is_valid and value not in ("auto", None):
                kind = "a share from 0 to 1" if rule.is_share else "a number"
                raise self.invalid(key, f"is not {kind}. Give one such as {rule.default}, or null to turn the rule off")
        # `prepared` sets these.
        self.splitter = Splitter()
        self._limit_of: dict[str, float] = {}  # A rule that is off has an infinite limit.
        self._file: LanguageFile | None = None
        self._warnings: list[str] = []

    def limits_in(self, file: LanguageFile) -> Mapping[str, float | None]:
        """Return the limits that FineWeb-2 uses for a language, where they are not FineWeb's."""
        raise NotImplementedError

    def contents(self) -> str | None:
        return assets.content_hash(assets.local_file(self.key("limits"), self.limits)) if self.limits else None

    def prepared(self, context: Context) -> Self:
        ready = copy(self)
        limits: dict[str, float | None] = {key: rule.default for key, rule in self.rules.items()}
        if self.limits:
            ready.splitter = ready._splitter_of_file(self.limits)
            ready._file = ready._read_file(self.limits)
            limits |= self.limits_in(ready._file)
        else:
            ready._warnings = ready._check_languages(context.languages)
        limits |= {key: getattr(self, key) for key in self.rules if getattr(self, key) != "auto"}
        ready._limit_of = {key: self._as_number(key, limit) for key, limit in limits.items()}
        classes()  # The table is then built once, and not in each worker.
        return ready

    def cache_key(self) -> str:
        return f"{self.contents()} {self.splitter}"

    @property
    def warnings(self) -> list[str]:
        return self._warnings

    def explain(self, match: int, rule: str) -> tuple[str, None]:
        if rule == BLANK:
            return "it has only white space", None
        value = float(np.uint64(match).view(np.float64))
        return f"{self.rules[rule].quantity}: {value:.6g}, against {rule}={self._limit_of[rule]:g}", None

    def advice(self, rule: str) -> str:
        if rule == BLANK:
            return "Check source.text_key."
        return (
            f"These rules are made for web prose in {'one language' if self.limits else 'English'}. If the text is of "
            f"another kind, set {self.key(rule)}={'null' if rule in self.rules else 'false'}, or leave "
            f"{self.given_name} out. In a mix, {self.key('sources')} limits it to some entries."
        )

    def _remove_failing(self, documents: Documents, all_measures: Iterable[Measures]) -> None:
        """Remove each document that breaks a rule. `all_measures` has an element for each document."""
        limit_of = self._limit_of
        minima = {key for key in limit_of if key.startswith("min_")}
        failures = []
        for index, measures in enumerate(all_measures):
            for rule, value in measures:
                limit = limit_of[rule]
                breaks_rule = value < limit if rule in minima else value > limit
                if breaks_rule:
                    failures.append((index, value, rule))
                    break
        if failures:
            indexes, values, rules = zip(*failures, strict=True)
            matches = np.array(values, np.float64).view(np.uint64)  # A match is an integer, so it gets a value's bits.
            documents.remove(np.array(indexes), matches, rules)

    def _word_tables(self, documents: Documents) -> Iterator[tuple[WordTable, list[tuple[int, str]]]]:
        """Yield tables of words. With each come its remaining documents, as their indexes in it and their texts.

        The next rule set gets the same tables, unless a text has changed. They may then hold removed documents too.
        """
        if self.splitter not in documents.derived:
            documents.derived[self.splitter] = documents.rows, list(self.splitter.tables(documents.strings))
        rows, tables = documents.derived[self.splitter]
        text_of_row = dict(zip(documents.rows.tolist(), documents.strings, strict=True))
        first = 0
        for table in tables:
            stop = first + len(table.offsets) - 1
            own_rows = enumerate(rows[first:stop].tolist())
            yield table, [(text_index, text_of_row[row]) for text_index, row in own_rows if row in text_of_row]
            first = stop

    def _as_number(self, key: str, limit: float | None) -> float:
        if limit is None or (limit == 0 and self.zero_is_off):
            return -math.inf if key.startswith("min_") else math.inf
        return limit

    def _read_file(self, location: str) -> LanguageFile:
        path = assets.local_file(self.key("limits"), location)
        try:
            with path.open("rb") as file:
                return msgspec.yaml.decode(file.read(_MAX_FILE_BYTES), type=LanguageFile)
        except (msgspec.DecodeError, RecursionError) as error:
            raise TokprepError(
                f"{self.key('limits')}={location} is not one of FineWeb-2's files: {first_line(error)}. "
                f"Download one from {_LANGUAGE_FILES}, as the raw file."
            ) from None

    def _splitter_of_file(self, location: str) -> Splitter:
        setting = f"{self.key('limits')}={location}"
        name = _FILE_NAME.fullmatch(PurePosixPath(location.partition("?")[0]).name)
        if not name:
            raise TokprepError(f"{setting} has to be named after its language and script, as fra_Latn.yml is.")
        self._refuse_if_without_spaces(name["script"], setting)
        if name["script"] in _CHINESE_SCRIPTS:
            assets.import_extra("rjieba", "Splitting Chinese into words").cut("")  # This loads its dictionary.
            return Jieba()
        return _SPLITTERS.get(name["language"], Splitter())

    def _check_languages(self, languages: Sequence[ChosenLanguage]) -> list[str]:
        """Warn if English limits are used on other languages. Refuse them where they would remove every document."""
        foreign = {language: script for language in languages if (script := _script_unless_english(language.code))}
        if not foreign:
            return []
        (code, key), script = next(iter(foreign.items()))
        if len(languages) > 1:
            return [
                f"{self.given_name} has rules for English, and will remove good text in "
                f"{few(language.code for language in foreign)}, which {key} asks for. Build each language in a job of "
                f"its own, or leave {self.given_name} out."
            ]
        self._refuse_if_without_spaces(script, f"{key}={code}")
        problem = f"{self.given_name} has rules for English, and {key} is {code}. {self._remedy_for_language(code)}"
        if script in _CHINESE_SCRIPTS:
            raise TokprepError(problem)
        return [problem]

    def _remedy_for_language(self, lang: str) -> str:
        names = ["cmn_Hani" if name == "zho_Hans" else name for name in likely_language_names(lang)]
        example = f"{[*names, 'fra_Latn'][0]}.yml from {_LANGUAGE_FILES}"
        return f"Set {self.key('limits')} to FineWeb-2's file for that language, such as {example}."

    def _refuse_if_without_spaces(self, script: str, setting: str) -> None:
        if script in _OTHER_SCRIPTS_WITHOUT_SPACES:
            raise TokprepError(
                f"{self.given_name} cannot find the words of {setting}, whose script has no spaces. Of such scripts, "
                f"it splits only Chinese. Leave {self.given_name} out, or filter with a function of your own."
            )


def _script_unless_english(code: str) -> str | None:
    """Return the script in which a language is written, or None if the code is unknown or stands for English.

    >>> [_script_unless_english(code) for code in ("fr", "cmn_Hani", "eng_Latn", "not a code")]
    ['Latn', 'Hani', None, None]
    """
    import langcodes

    try:
        language = langcodes.get(code).maximize()
    except (LookupError, ValueError):
        return None
    return None if language.language == "en" else str(language.script)


def count_copies(items: Sequence[str]) -> tuple[int, int]:
    """Count the items that equal an earlier one, and their characters.

    >>> count_copies(["ab", "c", "ab", "ab"])
    (2, 4)
    """
    distinct = set(items)
    copies = len(items) - len(distinct)
    if not copies:
        return 0, 0
    return copies, sum(map(len, items)) - sum(map(len, distinct))
