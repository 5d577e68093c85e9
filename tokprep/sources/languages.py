"""From the language code that a person types to the name that a corpus uses: ISO 639-3 and a script."""

from collections.abc import Collection
from difflib import get_close_matches

from tokprep.errors import TokprepError, few

# Where the corpora choose another language of a family than the Unicode CLDR does, which `langcodes` follows.
_FIRST_CHOICES = {"et": "est", "ff": "fuv", "no": "nob", "ps": "pbt", "qu": "quy", "tl": "tgl", "zh": "zho"}
_SAME_SCRIPT = {"Hans": "Hani", "Hant": "Hani", "Kore": "Hang"}


def config_for(lang: str, configs: Collection[str], corpus: str) -> str:
    """
    >>> config_for("zh-CN", ["fra_Latn", "cmn_Hani"], "a corpus"), config_for("fra", ["fra_Latn"], "a corpus")
    ('cmn_Hani', 'fra_Latn')
    """
    by_case = {config.lower(): config for config in configs}
    if config := by_case.get(lang.lower().replace("-", "_")) or by_case.get(lang.lower()):
        return config
    scripts = [config for config in configs if config.rpartition("_")[0] == lang.lower()]
    if len(scripts) == 1:
        return scripts[0]
    names = [] if scripts else _names_of(lang)  # between a corpus's own scripts, the choice is the user's
    for name in names:
        if config := by_case.get(name.lower()):
            return config
    near = scripts + [close for name in [*names, lang] for close in get_close_matches(name, configs, n=5, cutoff=0.3)]
    english = " For English, use source=fineweb." if "eng_Latn" in names else ""
    raise TokprepError(f"{corpus} has no lang={lang}. The nearest are: {few(dict.fromkeys(near or configs))}.{english}")


def _names_of(lang: str) -> list[str]:
    """The best first. A code that covers several languages stands for the standard written one."""
    import langcodes
    from langcodes.data_dicts import NORMALIZED_MACROLANGUAGES

    try:
        typed, usual = langcodes.get(lang, normalize=False), langcodes.get(lang)
        standard = [code for code, family in NORMALIZED_MACROLANGUAGES.items() if family == usual.language]
        codes = [_FIRST_CHOICES.get(str(typed.language)), *standard, usual.to_alpha3()]
    except (LookupError, ValueError):
        return []
    script = str(usual.maximize().script)
    scripts = filter(None, [script, _SAME_SCRIPT.get(script)])
    return list(dict.fromkeys(f"{code}_{script}" for script in scripts for code in codes if code))
