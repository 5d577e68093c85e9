"""The shapes of tokenizer.json that each fast engine is known to encode rightly.

An engine may ignore a step or flag that it does not know, so these are lists of what is allowed, not of what is not.
"""

from collections.abc import Collection
from typing import Any

from tokprep.tokenization.patterns import as_one_pattern

Spec = dict[str, Any]

DOCUMENT_END = "\x1e\x00tokprep\x1f"
"""Joins documents. No end of it is also a beginning of it, so no text beside it can move a match."""

_SPACE_TO_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_LEGACY_LLAMA = [{"type": "Prepend", "prepend": "▁"}, _SPACE_TO_MARK]
_GEMMA_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}


def why_not_fast(engine: str, spec: Spec, split_special_tokens: bool) -> str | None:
    model = spec["model"]
    if model["type"] != "BPE":
        return f"it is a {model['type']} model, and the fast engines take only BPE"
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        return "its BPE marks the parts of words"
    normalizers, steps = steps_of(spec["normalizer"]), steps_of(spec["pre_tokenizer"])
    if byte_level := is_byte_level(spec["pre_tokenizer"]):
        known = normalizers in ([], [{"type": "NFC"}]) and _KNOWS_BYTE_LEVEL[engine](steps)
        known &= steps[-1]["type"] == "ByteLevel" or not model["ignore_merges"]  # see `stays_whole`
    else:
        known = engine == "gigatoken" and _known_llama(normalizers, steps, model)
    if not known:
        names = " + ".join(step["type"] for step in normalizers + steps) or "none"
        return f"its steps ({names}) are not a shape on which a fast engine is known to agree"
    # The reference finds raw tokens first, then normalizes, then finds the others. Byte-level gigatoken makes one pass.
    misses_late = engine == "gigatoken" and byte_level and bool(normalizers)
    return _why_not_added_tokens(spec, split_special_tokens, misses_late=misses_late)


def is_byte_level(pre_tokenizer: Spec | None) -> bool:
    return any(step["type"] == "ByteLevel" for step in steps_of(pre_tokenizer))


def byte_alphabet() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = iter(range(256, 512))
    return [chr(byte if byte in printable else next(others)) for byte in range(256)]


def steps_of(step: Spec | None) -> list[Spec]:
    """A normalizer or a pre-tokenizer, as a flat list."""
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    return [inner for child in step.get("normalizers") or step.get("pretokenizers", []) for inner in steps_of(child)]


def _gigatoken_knows(steps: list[Spec]) -> bool:
    if steps[-1]["type"] != "ByteLevel":
        return False
    *splits, last = steps
    if not splits:
        return last["use_regex"]
    # gigatoken itself refuses a pattern that it does not know. A lone pattern matches every character.
    behaviours = [("Isolated", False)] + [("Removed", True)] * (len(splits) == 1)
    return not (last["use_regex"] or last["add_prefix_space"]) and all(
        split["type"] == "Split" and "Regex" in split["pattern"] and (split["behavior"], split["invert"]) in behaviours
        for split in splits
    )


def _fastokens_knows(steps: list[Spec]) -> bool:
    if as_one_pattern(steps):
        return True
    *cuts, last = steps
    return (
        last["type"] == "ByteLevel"
        and (last["use_regex"] or bool(cuts))
        and not last["add_prefix_space"]
        and all(
            cut["type"] == "Digits"
            or (cut["type"] == "Split" and (cut["behavior"], cut["invert"]) in (("Isolated", False), ("Removed", True)))
            for cut in cuts
        )
    )


_KNOWS_BYTE_LEVEL = {"gigatoken": _gigatoken_knows, "fastokens": _fastokens_knows}


def _known_llama(normalizers: list[Spec], steps: list[Spec], model: Spec) -> bool:
    if model["ignore_merges"] or not model["byte_fallback"]:
        return False
    # Gemma 2 has the tab itself, so it needs no token for that byte.
    spelled = (
        f"<0x{byte:02X}>" in model["vocab"] or (byte < 128 and chr(byte) in model["vocab"]) for byte in range(256)
    )
    if not all(spelled):
        return False
    if steps == [_GEMMA_SPLIT]:  # which finds no space left
        return normalizers == [_SPACE_TO_MARK]
    if not steps:
        return normalizers in (_LEGACY_LLAMA, [_SPACE_TO_MARK])
    return not normalizers and [(step["type"], step.get("replacement")) for step in steps] == [("Metaspace", "▁")]


def _why_not_added_tokens(spec: Spec, split_special_tokens: bool, *, misses_late: bool) -> str | None:
    ignored = [token for token in spec["added_tokens"] if token["special"] and split_special_tokens]
    matched = [token for token in spec["added_tokens"] if not (token["special"] and split_special_tokens)]
    if any(token["single_word"] for token in matched):
        return "it has an added token with single_word"
    late = [token["content"] for token in matched if token["normalized"]]
    early = [token["content"] for token in matched if not token["normalized"]]
    if misses_late and any(content.strip(" ") for content in late):
        return "it has an added token that is matched after normalizing"
    if (
        _starts_inside(early, late)
        or _starts_inside(early + late, [token["content"] for token in ignored])
        or _starts_inside([DOCUMENT_END], early + late)
    ):
        return "its added tokens can overlap"
    return None


def _starts_inside(inner: Collection[str], outer: Collection[str]) -> bool:
    """Whether a text exists in which one of `inner` starts within one of `outer`.

    >>> _starts_inside(["bc"], ["ab"]), _starts_inside(["b"], ["abc"]), _starts_inside(["ab"], ["bc"])
    (True, True, False)
    """
    whole = set(inner)
    beginnings = {token[:stop] for token in whole for stop in range(1, len(token) + 1)}
    tails = {token[start:] for token in outer for start in range(len(token))}
    return any(tail in beginnings or any(tail[:stop] in whole for stop in range(1, len(tail))) for tail in tails)
