"""Finding the characters on which the two engines disagree, because they know different versions of Unicode."""

import json
import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import gigatoken
import tokenizers

from tokprep.hashing import fingerprint
from tokprep.settings import cache_root
from tokprep.tokenization.resolved import RESOLVER_VERSION, library_versions
from tokprep.tokenization.shapes import byte_alphabet

Ranges = list[tuple[int, int]]

# The other planes are empty or private. Text hardly has them, so they count as suspect without a trial.
_TRIED = [(0x80, 0xD800), (0xE000, 0x40000), (0xE0000, 0xE1000)]
_UNTRIED = [(0x40000, 0xE0000), (0xE1000, 0x110000)]
_BEFORE, _AFTER = "a! ", "B?"
_GROUP = 128


def suspect_ranges(normalizer: Any, pre_tokenizer: Any) -> Ranges:
    """Half-open ranges of code points. The trial takes seconds, so tokenizers of one shape share its result."""
    key = fingerprint([normalizer, pre_tokenizer, library_versions(), unicodedata.unidata_version, RESOLVER_VERSION])
    path = cache_root() / "suspects" / f"{key}.json"
    with suppress(OSError, ValueError):
        return [(start, stop) for start, stop in json.loads(path.read_bytes())]
    points = set(_differing(None, pre_tokenizer, lambda char: f"a{char}B!{char}? {char}\n"))
    if normalizer:
        points.update(_normalizer_suspects(normalizer, pre_tokenizer))
    ranges = sorted(_as_ranges(sorted(points)) + _UNTRIED)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(ranges))
    draft.replace(path)
    return ranges


def _normalizer_suspects(normalizer: Any, pre_tokenizer: Any) -> Iterator[int]:
    # Between a mark of the highest combining class and one of the lowest, any mark causes a reordering.
    yield from _differing(normalizer, pre_tokenizer, lambda char: f"x\u0345{char}\u0334", _may_normalize)
    for point in _differing(normalizer, pre_tokenizer, _decompose, _may_normalize):
        yield from (ord(part) for part in _decompose(chr(point)) if not part.isascii())
    # What these compose with, Python's own tables cannot say.
    yield from (point for start, stop in _TRIED for point in range(start, stop) if _is_unassigned(chr(point)))


def _decompose(char: str) -> str:
    return unicodedata.normalize("NFD", char)


def _may_normalize(char: str) -> bool:
    return bool(unicodedata.combining(char)) or _decompose(char) != char


def _is_unassigned(char: str) -> bool:
    return unicodedata.category(char) == "Cn"


def _differing(
    normalizer: Any, pre_tokenizer: Any, context: Callable[[str], str], wanted: Callable[[str], bool] = bool
) -> list[int]:
    """The code points that, put in `context`, get other ids from the two engines."""
    spec = _revealing_tokenizer(normalizer, pre_tokenizer)
    reference, fast = tokenizers.Tokenizer.from_str(spec), gigatoken.Tokenizer.from_json(spec)

    def failing(groups: Sequence[str]) -> list[str]:
        texts = ["\n".join(map(context, group)) for group in groups]
        encodings = reference.encode_batch_fast(texts, add_special_tokens=False)
        trials = zip(groups, texts, encodings, strict=True)
        return [group for group, text, expected in trials if fast.encode(text).tolist() != expected.ids]

    chars = "".join(filter(wanted, (chr(point) for start, stop in _TRIED for point in range(start, stop))))
    groups = [chars[start : start + _GROUP] for start in range(0, len(chars), _GROUP)]
    failed = [group for start in range(0, len(groups), _GROUP) for group in failing(groups[start : start + _GROUP])]
    return [ord(char) for char in failing("".join(failed))]


def _revealing_tokenizer(normalizer: Any, pre_tokenizer: Any) -> str:
    """A vocabulary whose ids show whether a character falls in one word with the marker before or after it."""
    alphabet = byte_alphabet()
    merges = [(alphabet[ord(marker)], lead) for marker in _BEFORE for lead in alphabet[0xC2:0xF5]]
    merges += [(last, marker) for marker in _AFTER for last in alphabet[0x80:0xC0]]
    vocabulary = {token: number for number, token in enumerate(alphabet + ["".join(pair) for pair in merges])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    return json.dumps({"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "model": model})


def _as_ranges(points: list[int]) -> Ranges:
    runs = ([point for _, point in run] for _, run in groupby(enumerate(points), lambda pair: pair[1] - pair[0]))
    return [(run[0], run[-1] + 1) for run in runs]
