"""Writing the steps that cut a text into words as one regular expression, which fastokens runs much faster.

The rules hold for patterns like GPT-2's, in which one alternative matches numerals and no other can.
"""

import re
from typing import Any

Step = dict[str, Any]

GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_TO_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_PUNCTUATION = r"\p{P}$+<=>\^`|~"  # as the step of that name has it
_ONE, _RUN, _THREE_DIGITS = r"\p{N}", r"\p{N}+", "[0-9][0-9][0-9]"
_NUMERAL_BYTES = "0123456789²³¹¼½¾"
_GROUP = r"\\p\{N\}(?:\+|\{1,\d\})?"
_ALTERNATIVE = re.compile(rf"\|( \?|)({_GROUP})\|")
_MATCHES_NO_NUMERAL = re.compile(
    r"""(?: \[\^(?:\\[rns]|\\p\{[LM]\})*\\p\{N\}\]  # a class that leaves them out
    | \[(?:\\[rn]|\\p\{[LM]\w?\}|[a-z/])+\]  # one that does not list them
    | \\p\{L\} | \\[rns] | \(\?!\\S\) | \(\?i?: | [a-z'\ |?*+)] )*""",
    re.VERBOSE,
)


def simplified(steps: list[Step]) -> list[Step]:
    """Steps that cut in the same places. fastokens has a short cut only for a ByteLevel that does no cutting itself."""
    if pattern := as_one_pattern(steps):
        return [_split(pattern), _TO_BYTES]
    return [*steps[:-1], _split(GPT2_PATTERN), _TO_BYTES] if steps[-1]["use_regex"] else steps


def as_one_pattern(steps: list[Step]) -> str | None:
    r"""A pattern that cuts where a byte-level tokenizer's steps cut one after the other, if the rules give one.

    >>> digits, words = {"type": "Digits", "individual_digits": True}, {"type": "ByteLevel", "use_regex": True}
    >>> print(as_one_pattern([digits, words]))
    's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+
    """
    # After ByteLevel, a step sees bytes. `stays_whole` answers for Digits, and ASCII digits are their own bytes.
    late = [_pattern_of(step) for step in _after_byte_level(steps) if step["type"] != "Digits"]
    cuts = [cut for step in steps[: len(steps) - len(_after_byte_level(steps))] if (cut := _pattern_of(step)) != ""]
    main = next((cut for cut in cuts if cut and _is_like_gpt2(cut)), None)
    if main is None or len(steps) == 1 or late not in ([], [_THREE_DIGITS]):
        return None
    before, after = cuts[: cuts.index(main)], cuts[cuts.index(main) + 1 :]
    head, space, group, tail = _ALTERNATIVE.split(main)
    cut_off = ""  # the characters at which an earlier step has ended the text
    if before[:1] == [_PUNCTUATION] and main == GPT2_PATTERN:
        before, cut_off = before[1:], _PUNCTUATION
        head, tail = f"[{cut_off}]+|{head}", tail.replace("[^", f"[^{cut_off}")
    if before or after:
        space, group, cut_off = "", _finest([*before, group, *after]), cut_off + _ONE * bool(before)
    if not group or (late and group != _RUN):
        return None
    numerals = f"{_THREE_DIGITS}|{space}(?:(?!{_THREE_DIGITS}){_ONE})+" if late else space + group
    pattern = f"{head}|{numerals}|{tail}"
    return pattern.replace(r"(?!\S)", rf"(?![^\s{cut_off}])") if cut_off else pattern


def stays_whole(token: str, steps: list[Step]) -> bool:
    """Whether Digits, placed after ByteLevel, leaves a token uncut. To drop the merges of the others is to cut there.

    Such a step takes some bytes for numerals, as the second of "ü", which the vocabulary spells "Ã¼".
    """
    numerals = sum(char in _NUMERAL_BYTES for char in token)
    digits = [step for step in _after_byte_level(steps) if step["type"] == "Digits"]
    return all(numerals in (0, 0 if step["individual_digits"] else len(token)) for step in digits)


def _split(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _after_byte_level(steps: list[Step]) -> list[Step]:
    return steps[[step["type"] for step in steps].index("ByteLevel") + 1 :]


def _pattern_of(step: Step) -> str | None:
    """What a step sets apart: "" if it cuts nowhere, and None if no pattern says it."""
    match step:
        case {"type": "ByteLevel"} if not step.get("add_prefix_space"):
            return GPT2_PATTERN if step["use_regex"] else ""
        case {"type": "Digits"}:
            return _ONE if step["individual_digits"] else _RUN
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return _PUNCTUATION
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return pattern
    return None


def _is_like_gpt2(pattern: str) -> bool:
    parts = _ALTERNATIVE.split(pattern)
    return (
        len(parts) == 4
        and pattern.endswith(r"|\s+")
        and r" ?[^\s\p{L}" in pattern
        and all(_MATCHES_NO_NUMERAL.fullmatch(part) and part.count("(") == part.count(")") for part in parts[::3])
    )


def _finest(groups: list[str | None]) -> str | None:
    """The pattern for numerals that each of these patterns has cut in turn."""
    limits = set(groups) - {_RUN}
    if not all(limit and re.fullmatch(_GROUP, limit) for limit in limits) or len(limits - {_ONE}) > 1:
        return None
    return _ONE if _ONE in limits else next(iter(limits), _RUN)
