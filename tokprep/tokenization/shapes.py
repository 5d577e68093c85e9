"""The shapes of tokenizer.json that gigatoken is known to encode rightly.

gigatoken ignores the steps and flags that it does not know, so this is a list of what is allowed, not of what is not.
"""

from collections.abc import Collection
from typing import Any

from tokprep.tokenization.engines import DOCUMENT_END

Spec = dict[str, Any]

_SPACE_TO_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_LEGACY_LLAMA = [{"type": "Prepend", "prepend": "▁"}, _SPACE_TO_MARK]


def why_not_fast(spec: Spec, split_special_tokens: bool) -> str | None:
    model = spec["model"]
    if model["type"] != "BPE":
        return f"it is a {model['type']} model, and gigatoken takes only BPE"
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        return "its BPE marks the parts of words"
    normalizers, steps = _steps(spec["normalizer"], "normalizers"), _steps(spec["pre_tokenizer"], "pretokenizers")
    known = _known_byte_level(normalizers, steps) if is_byte_level(spec) else _known_llama(normalizers, steps, model)
    if not known:
        names = " + ".join(step["type"] for step in normalizers + steps) or "none"
        return f"its steps ({names}) are not a shape on which gigatoken is known to agree"
    return _why_not_added_tokens(spec, split_special_tokens, normalizes=bool(normalizers))


def is_byte_level(spec: Spec) -> bool:
    return not spec["model"]["byte_fallback"]


def byte_alphabet() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = iter(range(256, 512))
    return [chr(byte if byte in printable else next(others)) for byte in range(256)]


def _steps(step: Spec | None, key: str) -> list[Spec]:
    if step is None:
        return []
    return [inner for child in step[key] for inner in _steps(child, key)] if step["type"] == "Sequence" else [step]


def _known_byte_level(normalizers: list[Spec], steps: list[Spec]) -> bool:
    if normalizers not in ([], [{"type": "NFC"}]) or not steps or steps[-1]["type"] != "ByteLevel":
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


def _known_llama(normalizers: list[Spec], steps: list[Spec], model: Spec) -> bool:
    if model["ignore_merges"] or any(f"<0x{byte:02X}>" not in model["vocab"] for byte in range(256)):
        return False
    if not steps:
        return normalizers in (_LEGACY_LLAMA, [_SPACE_TO_MARK])
    return not normalizers and [(step["type"], step.get("replacement")) for step in steps] == [("Metaspace", "▁")]


def _why_not_added_tokens(spec: Spec, split_special_tokens: bool, *, normalizes: bool) -> str | None:
    ignored = [token for token in spec["added_tokens"] if token["special"] and split_special_tokens]
    matched = [token for token in spec["added_tokens"] if not (token["special"] and split_special_tokens)]
    if any(token["single_word"] for token in matched):
        return "it has an added token with single_word"
    # The reference finds raw tokens first, then normalizes, then finds the others. Byte-level gigatoken makes one pass.
    late = [token["content"] for token in matched if token["normalized"]]
    early = [token["content"] for token in matched if not token["normalized"]]
    if is_byte_level(spec) and normalizes and any(content.strip(" ") for content in late):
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
