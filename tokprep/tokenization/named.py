"""The names that `tokenizer.pattern` takes. A tiktoken file holds neither its pattern nor its special tokens."""

import re

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_OTHERS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_OTHERS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
_O200K = rf"{_CASED_WORDS}|\p{{N}}{{1,3}}|{_OTHERS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"
_R50K = rf"'(?:[sdmt]|ll|ve|re)| ?\p{{L}}+| ?\p{{N}}+|{_OTHERS}|{_SPACES}"

PATTERNS = {
    "r50k_base": _R50K,
    "p50k_base": _R50K,
    "cl100k_base": _LLAMA3.replace(r"\s*[\r\n]+", r"\s+$|\s*[\r\n]"),
    "o200k_base": _O200K,
    "llama3": _LLAMA3,
    "llama4": _O200K,
    "qwen2": _LLAMA3.replace("{1,3}", ""),
}

_END_OF_TEXT = {
    ("r50k_base", 50_256): 50_256,
    ("p50k_base", 50_280): 50_256,
    ("cl100k_base", 100_256): 100_257,
    ("o200k_base", 199_998): 199_999,
    ("qwen2", 151_643): 151_643,
}


def special_tokens_of(name: str, ranks: int) -> dict[str, int]:
    """Known only for the vocabulary that a pattern is named after, which its number of ranks tells."""
    return {"<|endoftext|>": _END_OF_TEXT[name, ranks]} if (name, ranks) in _END_OF_TEXT else {}


def for_tokenizer_json(pattern: str) -> str:
    r"""`tokenizers` reads `$` as the end of any line, and `{1,3}+` as one or more groups of up to three.

    >>> print(for_tokenizer_json(r"\p{N}{1,3}+|\s++$|[$]"))
    \p{N}{1,3}|\s++\z|[$]
    """
    return re.sub(r"(?<!\\)\$(?=\||$)", r"\\z", re.sub(r"(?<=\d\})\+(?=\||$)", "", pattern))
