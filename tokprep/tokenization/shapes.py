"""Says which tokenizers gigatoken and fastokens are known to encode correctly.

A tokenizer's *shape* is all of its tokenizer.json except the vocabulary: the type of model, the steps that normalize
and split a text, and the flags of its added tokens. An engine may silently ignore a step or flag that it does not know.
So this lists the shapes that are allowed, and any other goes to the word cache or the reference engine.
"""

from collections.abc import Collection
from typing import Any

from tokprep.tokenization.patterns import as_one_pattern

Spec = dict[str, Any]
"""A parsed tokenizer.json, or a part of one."""

DOCUMENT_END = "\x1e\x00tokprep\x1f"
"""The text that separates documents which are encoded in one call.

No suffix of it is also a prefix of it, so no document beside it can shift a match.
"""

_SPACE_TO_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_LEGACY_LLAMA = [{"type": "Prepend", "prepend": "▁"}, _SPACE_TO_MARK]
_GEMMA_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}

# The `behavior` and `invert` of a Split step.
_KEEPS_ALL = ("Isolated", False)
_KEEPS_MATCHES = ("Removed", True)


def why_not_fast(engine: str, spec: Spec, split_special_tokens: bool) -> str | None:
    """Return why a fast engine may not be used for a tokenizer, or None if it knows the shape."""
    model = spec["model"]
    if model["type"] != "BPE":
        return f"it is a {model['type']} model, and {engine} takes only BPE"
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        return "its BPE marks the parts of words"

    normalizers = steps_of(spec["normalizer"])
    steps = steps_of(spec["pre_tokenizer"])
    byte_level = is_byte_level(spec["pre_tokenizer"])
    if byte_level:
        is_known = _is_known_byte_level(engine, normalizers, steps, model)
    else:
        is_known = engine == "gigatoken" and _is_known_llama_type(normalizers, steps, model)
    if not is_known:
        return explain_unknown_steps(normalizers + steps)

    # The reference matches some added tokens before normalizing, and some after. Byte-level gigatoken makes one pass.
    matches_only_once = engine == "gigatoken" and byte_level and bool(normalizers)
    return _problem_with_added_tokens(spec, split_special_tokens, matches_only_once=matches_only_once)


def is_byte_level(pre_tokenizer: Spec | None) -> bool:
    """Tell whether a tokenizer works on bytes as GPT-2's does, and not on characters as Llama 2's does."""
    return any(step["type"] == "ByteLevel" for step in steps_of(pre_tokenizer))


def byte_alphabet() -> list[str]:
    """Return the character that stands for each byte in a byte-level vocabulary."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    substitutes = iter(range(256, 512))
    return [chr(byte if byte in printable else next(substitutes)) for byte in range(256)]


def steps_of(step: Spec | None) -> list[Spec]:
    """Flatten a normalizer or a pre-tokenizer into the list of its steps."""
    if not step:
        return []
    if step["type"] != "Sequence":
        return [step]
    children = step.get("normalizers") or step.get("pretokenizers", [])
    return [inner for child in children for inner in steps_of(child)]


def explain_unknown_steps(steps: list[Spec]) -> str:
    """Word the reason for refusing a tokenizer because of its steps."""
    names = " + ".join(step["type"] for step in steps) or "none"
    return f"its steps ({names}) are not a shape on which a fast engine is known to agree"


def _is_known_byte_level(engine: str, normalizers: list[Spec], steps: list[Spec], model: Spec) -> bool:
    if normalizers not in ([], [{"type": "NFC"}]):
        return False
    # A step after ByteLevel is imitated by dropping merges (see `stays_whole`), so the merges must not be ignored.
    if steps[-1]["type"] != "ByteLevel" and model["ignore_merges"]:
        return False
    return _KNOWS_BYTE_LEVEL_STEPS[engine](steps)


def _gigatoken_knows(steps: list[Spec]) -> bool:
    *splits, last = steps
    if last["type"] != "ByteLevel":
        return False
    if not splits:
        return last["use_regex"]
    if last["use_regex"] or last["add_prefix_space"]:
        return False
    # gigatoken itself refuses a pattern that it does not know. A lone pattern matches every character, so it makes no
    # difference whether the text between its matches is kept.
    behaviours = (_KEEPS_ALL, _KEEPS_MATCHES) if len(splits) == 1 else (_KEEPS_ALL,)
    return all(_is_split(step, behaviours) and "Regex" in step["pattern"] for step in splits)


def _fastokens_knows(steps: list[Spec]) -> bool:
    if as_one_pattern(steps):
        return True
    *splits, last = steps
    if last["type"] != "ByteLevel" or last["add_prefix_space"] or not (last["use_regex"] or splits):
        return False
    return all(step["type"] == "Digits" or _is_split(step, (_KEEPS_ALL, _KEEPS_MATCHES)) for step in splits)


_KNOWS_BYTE_LEVEL_STEPS = {"gigatoken": _gigatoken_knows, "fastokens": _fastokens_knows}


def _is_split(step: Spec, behaviours: Collection[tuple[str, bool]]) -> bool:
    return step["type"] == "Split" and (step["behavior"], step["invert"]) in behaviours


def _is_known_llama_type(normalizers: list[Spec], steps: list[Spec], model: Spec) -> bool:
    if model["ignore_merges"] or not model["byte_fallback"]:
        return False
    # An ASCII character may have a token of its own in place of its byte's, as the tab has in Gemma 2.
    vocabulary = model["vocab"]
    if not all(f"<0x{byte:02X}>" in vocabulary or (byte < 128 and chr(byte) in vocabulary) for byte in range(256)):
        return False
    if steps == [_GEMMA_SPLIT]:  # It does nothing, as the normalizer has left no space to split at.
        return normalizers == [_SPACE_TO_MARK]
    if not steps:
        return normalizers in (_LEGACY_LLAMA, [_SPACE_TO_MARK])
    return not normalizers and [(step["type"], step.get("replacement")) for step in steps] == [("Metaspace", "▁")]


def _problem_with_added_tokens(spec: Spec, split_special_tokens: bool, *, matches_only_once: bool) -> str | None:
    """Return why a fast engine might match other added tokens in a text than the reference does, or None."""
    matched = [token for token in spec["added_tokens"] if not (token["special"] and split_special_tokens)]
    left_as_text = [token["content"] for token in spec["added_tokens"] if token["special"] and split_special_tokens]
    if any(token["single_word"] for token in matched):
        return "it has an added token with single_word"
    before_normalizing = [token["content"] for token in matched if not token["normalized"]]
    after_normalizing = [token["content"] for token in matched if token["normalized"]]
    if matches_only_once and any(content.strip(" ") for content in after_normalizing):
        return "it has an added token that is matched after normalizing"
    all_matched = before_normalizing + after_normalizing
    if (
        _starts_inside(before_normalizing, after_normalizing)
        or _starts_inside(all_matched, left_as_text)
        or _starts_inside([DOCUMENT_END], all_matched)
    ):
        return "its added tokens can overlap"
    return None


def _starts_inside(inner: Collection[str], outer: Collection[str]) -> bool:
    """Tell whether a text exists in which one of `inner` starts within one of `outer`.

    >>> _starts_inside(["bc"], ["ab"]), _starts_inside(["b"], ["abc"]), _starts_inside(["ab"], ["bc"])
    (True, True, False)
    """
    inner_tokens = set(inner)
    inner_prefixes = {token[:stop] for token in inner_tokens for stop in range(1, len(token) + 1)}
    outer_suffixes = {token[start:] for token in outer for start in range(len(token))}
    reaches_the_end = not inner_prefixes.isdisjoint(outer_suffixes)
    lies_within = any(suffix[:stop] in inner_tokens for suffix in outer_suffixes for stop in range(1, len(suffix)))
    return reaches_the_end or lies_within
