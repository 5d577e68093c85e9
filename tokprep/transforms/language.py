"""The transform `language`, which keeps the documents that a fastText model finds to be in some languages."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tokprep.errors import TokprepError
from tokprep.settings import PATH, TEXTS
from tokprep.sources.hub import likely_language_names
from tokprep.transforms.base import ChosenLanguage, Context
from tokprep.transforms.scoring import Scoring, bare

_GLOTLID = "hf://cis-lmu/glotlid/model_v3.bin"
_OTHER_NAMES = {"zho_Hani": "cmn_Hani"}  # GlotLID has no label for Chinese as a whole.
_OTHER_CODES = {"nb": "no", "fil": "tl"}  # As lid.176 has them.


@dataclass(kw_only=True)
class Language(Scoring):
    """Keep the documents that are in the chosen languages, and remove the others.

    Args:
        model: A fastText model that identifies languages: a path, hf://OWNER/NAME/FILE or a URL. By default, GlotLID.
        keep: The languages, each as a label of the model or as a code such as "fr". By default, the job's `lang`.
        min_score: The probability that at least one of those languages has to reach.
        sources: In a mix, the names of the sources to which this applies. By default, it applies to all.

    Examples:
        >>> french_or_occitan = Language(keep=["fr", "oci_Latn"], min_score=0.8)
    """

    model: str = field(default=_GLOTLID, metadata=PATH)
    keep: Sequence[str] | None = field(default=None, metadata=TEXTS)
    min_score: float = 0.65

    name = "language"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep is not None:
            self.keep = [str(code) for code in (self.keep if isinstance(self.keep, list | tuple) else [self.keep])]

    def check(self, lang: str | None) -> None:
        if not (self.keep or lang):
            raise TokprepError(
                f"{self.given_name} needs a language to keep. Set lang=fr, or '{self.key('keep')}=[fr,de]'."
            )

    @property
    def kept_languages(self) -> Sequence[ChosenLanguage]:
        return [ChosenLanguage(bare(code), self.key("keep")) for code in self.keep or ()]

    def choose_labels(self, labels: Sequence[str], context: Context) -> list[str]:
        chosen = []
        for code in self.keep or [str(context.lang)]:
            spellings = _spellings(bare(code))
            matches = _matching_labels(spellings, labels)
            if not matches:
                setting = f"{code}, in {self.key('keep')}," if self.keep else f"lang={code}"
                raise self.no_such_label(setting, spellings, labels)
            chosen += matches
        return list(dict.fromkeys(chosen))


def _spellings(code: str) -> list[str]:
    """Return the labels that a model may have for a language, best first.

    >>> _spellings("fr"), _spellings("fra_Latn")
    (['fr', 'fra_Latn', 'fra'], ['fra_Latn', 'fr', 'fra'])
    """
    import langcodes

    with_script = likely_language_names(code)
    with_script += [_OTHER_NAMES[name] for name in with_script if name in _OTHER_NAMES]
    if not with_script:
        return [code]
    shortest = str(langcodes.get(code).prefer_macrolanguage().language)
    without_script = [name.partition("_")[0] for name in with_script]
    return list(dict.fromkeys([code, *with_script, shortest, _OTHER_CODES.get(shortest, shortest), *without_script]))


def _matching_labels(spellings: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Return the label of the best spelling, or all scripts that the model has for a code that was given without."""
    by_lower_case = {label.lower(): label for label in labels}
    as_typed = spellings[0].lower()
    if as_typed in by_lower_case:
        return [by_lower_case[as_typed]]
    in_any_script = [label for label in labels if label.lower().startswith(f"{as_typed}_")]
    return in_any_script or [by_lower_case[name.lower()] for name in spellings if name.lower() in by_lower_case][:1]
