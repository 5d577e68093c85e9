"""Says which tokenizers encode each word by itself, so that the word cache may take them.

Like `shapes.py`, this lists the steps that are allowed, and refuses any other.
"""

import json
import string

from tokprep.tokenization.shapes import Spec, explain_unknown_steps, steps_of

SPACE_MARK = "▁"
"""The character that stands for a space in the tokens of SentencePiece and its relatives."""

_SPLITS_THAT_DROP_WHITE_SPACE = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
# Each of these normalizers changes a character, or a character with its combining marks, whatever stands around it.
_LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled", "StripAccents"}
_PATTERNS_OF_WHITE_SPACE = {" {2,}", r"\s+", r"\s{2,}|[\n\r\t]", r"[\n\r\t]", r"\n"}


def why_not_word_by_word(spec: Spec, split_special_tokens: bool) -> str | None:
    """Return why a word's ids might depend on the words around it, or None.

    Once the first step has split a text, later steps and the model see one piece at a time. So they can be of any kind.
    """
    normalizers = steps_of(spec["normalizer"])
    steps = steps_of(spec["pre_tokenizer"])
    splits_words = drops_white_space(spec["pre_tokenizer"]) or (bool(steps) and _splits_before_spaces(steps[0]))
    # This scheme treats the start of a text specially, and the word cache may encode a word at any position.
    needs_positions = any(step.get("prepend_scheme") == "first" for step in steps)
    if not splits_words or needs_positions or not all(_keeps_words_apart(step, steps[0]) for step in normalizers):
        return explain_unknown_steps(normalizers + steps)

    added_tokens = spec["added_tokens"]
    if any(token["rstrip"] and not (token["special"] and split_special_tokens) for token in added_tokens):
        return "it has an added token with rstrip"
    if any(map(_has_white_space, _added_contents(spec))):
        return "it has an added token with white space"
    return None


def drops_white_space(pre_tokenizer: Spec | None) -> bool:
    """Tell whether a tokenizer's first step splits a text at all white space and drops that, as BERT's and T5's do."""
    return any(step["type"] in _SPLITS_THAT_DROP_WHITE_SPACE for step in steps_of(pre_tokenizer)[:1])


def punctuation_that_starts_words(spec: Spec) -> str:
    """Return the ASCII signs before which a tokenizer always splits a text, as BERT's does. For most, there are none.

    A sign that occurs in an added token is left out, as such a token is matched before the text is split.
    """
    is_like_bert = (
        [step["type"] for step in steps_of(spec["pre_tokenizer"])] == ["BertPreTokenizer"]
        and all(step["type"] == "BertNormalizer" for step in steps_of(spec["normalizer"]))
        and not any(token["single_word"] for token in spec["added_tokens"])  # Such a token looks at the next sign.
    )
    if not is_like_bert:
        return ""
    in_added_tokens = set("".join(_added_contents(spec)))
    return "".join(sign for sign in string.punctuation if sign not in in_added_tokens)


def characters_of_plain_words(spec: Spec) -> str:
    """Return ASCII characters such that a word made of them reaches the model whole and unchanged, after `SPACE_MARK`.

    It is for a tokenizer that the word cache takes. For most of those that are not like T5's, it returns none.
    """
    steps = steps_of(spec["pre_tokenizer"])
    is_like_t5 = (
        spec["model"]["type"] == "Unigram"
        and all(step["type"] == "WhitespaceSplit" for step in steps[:-1])
        and (steps[-1].get("replacement"), steps[-1].get("prepend_scheme")) == (SPACE_MARK, "always")
    )
    may_change_words = any("String" in step.get("pattern", ()) for step in steps_of(spec["normalizer"]))
    if not is_like_t5 or may_change_words or any(token["normalized"] for token in spec["added_tokens"]):
        return ""
    start_added_tokens = {token["content"][:1] for token in spec["added_tokens"]}  # Those never reach the model.
    characters = [char for char in map(chr, range(ord("!"), ord("~") + 1)) if char not in start_added_tokens]
    normalized = _normalize(characters, spec["normalizer"])
    return "".join(char for char, result in zip(characters, normalized, strict=True) if result == char)


def _added_contents(spec: Spec) -> list[str]:
    """Return the texts of the added tokens, and also the normalized texts of those that are matched in that form."""
    tokens = spec["added_tokens"]
    normalized = _normalize([token["content"] for token in tokens if token["normalized"]], spec["normalizer"])
    return [token["content"] for token in tokens] + normalized


def _splits_before_spaces(step: Spec) -> bool:
    return (step["type"] == "Metaspace" and step["split"]) or (step["type"] == "ByteLevel" and step["use_regex"])


def _keeps_words_apart(normalizer: Spec, first_step: Spec) -> bool:
    """Tell whether a normalizer neither joins two words nor changes one because of another."""
    if normalizer["type"] == "Strip":
        # It strips each word's leading space, so that must make no difference.
        restores_space = first_step.get("prepend_scheme") == "always"
        return not normalizer["strip_left"] or restores_space or drops_white_space(first_step)
    if normalizer["type"] != "Replace":
        return normalizer["type"] in _LOCAL_NORMALIZERS
    pattern = normalizer["pattern"]
    if "String" in pattern:
        return bool(pattern["String"]) and not _has_white_space(pattern["String"])
    gives_space = normalizer["content"] in (" ", first_step.get("replacement"))
    return pattern["Regex"] in _PATTERNS_OF_WHITE_SPACE and gives_space


def _has_white_space(text: str) -> bool:
    """Tell whether a text has white space, or has the mark that stands for a space after its first character."""
    return any(map(str.isspace, text)) or SPACE_MARK in text[1:]


def _normalize(texts: list[str], normalizer: Spec | None) -> list[str]:
    import tokenizers

    spec = {"normalizer": normalizer, "model": {"type": "BPE", "vocab": {}, "merges": []}}
    loaded = tokenizers.Tokenizer.from_str(json.dumps(spec)).normalizer
    return [loaded.normalize_str(text) for text in texts] if loaded else texts
