"""Merges the steps that split a text into words into one regular expression, which fastokens runs much faster.

A tokenizer's pre-tokenizer may have several steps, such as "split off each digit" and then GPT-2's pattern. Each step
splits the pieces that the one before has made. The rules here hold if the *main pattern* is like GPT-2's: one of its
alternatives matches numerals, and no other can.
"""

import re
from typing import Any

Step = dict[str, Any]
"""One step of a pre-tokenizer, as tokenizer.json has it."""

GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_TO_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_PUNCTUATION = r"\p{P}$+<=>\^`|~"  # The characters that the step called Punctuation splits off.
_ONE_NUMERAL = r"\p{N}"
_NUMERAL_RUN = r"\p{N}+"
_THREE_DIGITS = "[0-9][0-9][0-9]"
_NUMERAL_BYTES = "0123456789²³¹¼½¾"  # The numerals among the characters that stand for bytes.

# These three are matched against the text of a pattern.
_NUMERAL_GROUP = r"\\p\{N\}(?:\+|\{1,\d\})?"
_NUMERAL_ALTERNATIVE = re.compile(rf"\|( \?|)({_NUMERAL_GROUP})\|")
_MATCHES_NO_NUMERAL = re.compile(
    r"""(?: \[\^(?:\\[rns]|\\p\{[LM]\})*\\p\{N\}\]  # a class that leaves them out
    | \[(?:\\[rn]|\\p\{[LM]\w?\}|[a-z/])+\]  # one that does not list them
    | \\p\{L\} | \\[rns] | \(\?!\\S\) | \(\?i?: | [a-z'\ |?*+)] )*""",
    re.VERBOSE,
)


def simplified(steps: list[Step]) -> list[Step]:
    """Return steps that split at the same positions, in the form that fastokens is fastest on.

    It has a short cut only for a ByteLevel step that does no splitting itself.
    """
    if pattern := as_one_pattern(steps):
        return [_split(pattern), _TO_BYTES]
    return [*steps[:-1], _split(GPT2_PATTERN), _TO_BYTES] if steps[-1]["use_regex"] else steps


def as_one_pattern(steps: list[Step]) -> str | None:
    r"""Return a pattern that splits where a byte-level tokenizer's steps do, or None if the rules give none.

    Here, an earlier step has split off each digit. So a numeral stands alone, without a space before it, and white
    space before a numeral is at the end of its piece:

    >>> digits, words = {"type": "Digits", "individual_digits": True}, {"type": "ByteLevel", "use_regex": True}
    >>> print(as_one_pattern([digits, words]))
    's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+
    """
    # After ByteLevel, a step sees bytes. `stays_whole` deals with Digits there, and ASCII digits are their own bytes.
    byte_steps = _after_byte_level(steps)
    byte_patterns = [_pattern_of(step) for step in byte_steps if step["type"] != "Digits"]
    text_steps = steps[: len(steps) - len(byte_steps)]
    patterns = [pattern for pattern in map(_pattern_of, text_steps) if pattern != ""]
    main = next((pattern for pattern in patterns if pattern and _is_like_gpt2(pattern)), None)
    if main is None or len(steps) == 1 or byte_patterns not in ([], [_THREE_DIGITS]):
        return None
    before = patterns[: patterns.index(main)]
    after = patterns[patterns.index(main) + 1 :]

    # The main pattern is `head|space group|tail`, where `group` matches numerals.
    head, space, group, tail = _NUMERAL_ALTERNATIVE.split(main)
    split_earlier = ""  # The characters before which an earlier step has ended the piece.
    if before[:1] == [_PUNCTUATION] and main == GPT2_PATTERN:
        before = before[1:]
        split_earlier = _PUNCTUATION
        head = f"[{_PUNCTUATION}]+|{head}"
        tail = tail.replace("[^", f"[^{_PUNCTUATION}")
    if before or after:
        space = ""
        group = _finest_group([*before, group, *after])
    if before:
        split_earlier += _ONE_NUMERAL
    if not group or (byte_patterns and group != _NUMERAL_RUN):
        return None

    numerals = space + group
    if byte_patterns:
        numerals = f"{_THREE_DIGITS}|{space}(?:(?!{_THREE_DIGITS}){_ONE_NUMERAL})+"
    pattern = f"{head}|{numerals}|{tail}"
    return pattern.replace(r"(?!\S)", rf"(?![^\s{split_earlier}])") if split_earlier else pattern


def stays_whole(token: str, steps: list[Step]) -> bool:
    """Tell whether the Digits steps that come after ByteLevel leave a token unsplit.

    Dropping the merges of all other tokens has the same effect as such a step. The step sees the characters that stand
    for bytes, and some of those are numerals. For example, "ü" is written "Ã¼", and the step splits off the "¼".
    """
    numeral_count = sum(char in _NUMERAL_BYTES for char in token)
    if numeral_count == 0:
        return True
    digit_steps = [step for step in _after_byte_level(steps) if step["type"] == "Digits"]
    return all(numeral_count == len(token) and not step["individual_digits"] for step in digit_steps)


def _split(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _after_byte_level(steps: list[Step]) -> list[Step]:
    types = [step["type"] for step in steps]
    return steps[types.index("ByteLevel") + 1 :]


def _pattern_of(step: Step) -> str | None:
    """Return the pattern of what a step splits off: "" if it splits nowhere, and None if no pattern can say it."""
    match step:
        case {"type": "ByteLevel"} if not step.get("add_prefix_space"):
            return GPT2_PATTERN if step["use_regex"] else ""
        case {"type": "Digits"}:
            return _ONE_NUMERAL if step["individual_digits"] else _NUMERAL_RUN
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return _PUNCTUATION
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return pattern
    return None


def _is_like_gpt2(pattern: str) -> bool:
    parts = _NUMERAL_ALTERNATIVE.split(pattern)
    if len(parts) != 4:  # It has no alternative for numerals, or several.
        return False
    head, _, _, tail = parts
    matches_everything = pattern.endswith(r"|\s+") and r" ?[^\s\p{L}" in pattern
    return matches_everything and all(
        _MATCHES_NO_NUMERAL.fullmatch(part) and part.count("(") == part.count(")") for part in (head, tail)
    )


def _finest_group(groups: list[str | None]) -> str | None:
    """Return one pattern that splits numerals as all of these do in turn, or None if there is none."""
    limited = set(groups) - {_NUMERAL_RUN}
    all_are_for_numerals = all(group and re.fullmatch(_NUMERAL_GROUP, group) for group in limited)
    if not all_are_for_numerals or len(limited - {_ONE_NUMERAL}) > 1:
        return None
    return _ONE_NUMERAL if _ONE_NUMERAL in limited else next(iter(limited), _NUMERAL_RUN)
