"""Finding the characters on which a fast engine and the reference disagree, as they know other versions of Unicode."""

import json
import os
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

import tokenizers

from tokprep.hashing import fingerprint
from tokprep.settings import cache_root
from tokprep.tokenization.engines import tiktoken_encoder
from tokprep.tokenization.fast import LOADERS
from tokprep.tokenization.resolved import RESOLVER_VERSION, library_versions
from tokprep.tokenization.shapes import Spec, byte_alphabet, is_byte_level, steps_of

Ranges = list[tuple[int, int]]

_PLANES = [(0x80, 0xD800), (0xE000, 0x40000), (0xE0000, 0xE1000)]
_EMPTY_OR_PRIVATE = [(0x40000, 0xE0000), (0xE1000, 0x110000)]
_EMOJI = range(0x1F000, 0x1FB00)  # Unicode keeps the gaps in these blocks for new ones
_HANGUL = range(0xAC00, 0xD7A4)  # most of the characters that decompose, and none into a mark
_BEFORE, _AFTER = "a! ", "B?\n"
_GROUP = 128


def suspect_ranges(engine: str, spec: Spec, tiktoken_pattern: str | None) -> Ranges:
    """Half-open ranges of code points. The trial takes seconds, so tokenizers of one shape share its result."""
    if not is_byte_level(spec["pre_tokenizer"]):
        return []  # a Llama-type tokenizer asks nothing about a character
    normalizer, pre_tokenizer = spec["normalizer"] if steps_of(spec["normalizer"]) else None, spec["pre_tokenizer"]
    versions = [library_versions(engine, *["tiktoken"] * bool(tiktoken_pattern)), unicodedata.unidata_version]
    key = fingerprint([engine, normalizer, pre_tokenizer, tiktoken_pattern, versions, RESOLVER_VERSION])
    path = cache_root() / "suspects" / f"{key}.json"
    with suppress(OSError, ValueError):
        return [(start, stop) for start, stop in json.loads(path.read_bytes())]
    # Text hardly has what lies in an empty row or plane, so that counts as suspect without a trial.
    rows = [range(first, first + _GROUP) for start, stop in _PLANES for first in range(start, stop, _GROUP)]
    empty = {row for row in rows if row[0] not in _EMOJI and all(map(_is_unassigned, map(chr, row)))}
    chars = "".join("".join(map(chr, row)) for row in rows if row not in empty)
    points = set(_Trial(engine, None, pre_tokenizer, tiktoken_pattern).differing(chars, _in_runs))
    points.update(*empty)
    if normalizer:
        points.update(_normalizer_suspects(_Trial(engine, normalizer, pre_tokenizer, None), chars))
    ranges = sorted(_as_ranges(sorted(points)) + _EMPTY_OR_PRIVATE)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(ranges))
    draft.replace(path)
    return ranges


def mistakes_emoji(engine: str, spec: Spec, tiktoken_pattern: str | None) -> bool:
    trial = _Trial(engine, None, spec["pre_tokenizer"], tiktoken_pattern)
    return bool(trial.differing("".join(map(chr, _EMOJI)), _in_runs))


def _among_words(chars: str) -> str:
    return "".join(f"a{char}B!{char}? {char}\n\n" for char in chars)


def _in_runs(chars: str) -> str:
    """A shorter text. In a run of one category, a character that an engine sets apart from the first shows as a cut."""
    runs = ("".join(run) for _, run in groupby(chars, unicodedata.category))
    return "".join(_among_words(run) if _is_unassigned(run[0]) else f"{_among_words(run[0])}a{run}B" for run in runs)


class _Trial:
    """A fast engine and the reference, with a tokenizer's steps and a vocabulary that shows where words end."""

    def __init__(self, engine: str, normalizer: Any, pre_tokenizer: Any, tiktoken_pattern: str | None) -> None:
        spec = {
            "normalizer": normalizer,
            "pre_tokenizer": pre_tokenizer,
            "added_tokens": [],
            "model": _revealing_model(),
        }
        self._fast = LOADERS[engine](spec)
        if tiktoken_pattern:
            self._reference = tiktoken_encoder(tiktoken_pattern, spec["model"]["vocab"])
        else:
            backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
            self._reference = lambda text: backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def differing(self, chars: str, text_of: Callable[[str], str]) -> list[int]:
        """The code points whose text gets other ids from the two engines."""

        def fails(group: str) -> bool:
            text = text_of(group)
            return self._fast(text.encode()).tolist() != self._reference(text)

        groups = (chars[start : start + _GROUP] for start in range(0, len(chars), _GROUP))
        return [ord(char) for group in filter(fails, groups) for char in filter(fails, group)]


def _normalizer_suspects(trial: _Trial, chars: str) -> Iterator[int]:
    changing = "".join(char for char in chars if _may_normalize(char) or ord(char) in _EMOJI)
    with_marks = "".join(char for char in changing if ord(char) not in _HANGUL)
    # Between a mark of the highest combining class and one of the lowest, any mark causes a reordering.
    yield from trial.differing(with_marks, lambda group: "".join(f"x\u0345{char}\u0334\n" for char in group))
    for point in trial.differing(changing, lambda group: _decompose("\n".join(group) + "\n")):
        yield from (ord(part) for part in _decompose(chr(point)) if not part.isascii())
    # What these compose with, Python's own tables cannot say. But emoji compose with nothing.
    yield from (ord(char) for char in chars if _is_unassigned(char) and ord(char) not in _EMOJI)


def _is_unassigned(char: str) -> bool:
    return unicodedata.category(char) == "Cn"


def _decompose(char: str) -> str:
    return unicodedata.normalize("NFD", char)


def _may_normalize(char: str) -> bool:
    return bool(unicodedata.combining(char)) or not unicodedata.is_normalized("NFD", char)


def _revealing_model() -> Spec:
    """A vocabulary whose ids show whether a character falls in one word with what is before or after it."""
    alphabet = byte_alphabet()
    merges = [(alphabet[ord(marker)], lead) for marker in _BEFORE for lead in alphabet[0xC2:0xF5]]
    after = [*(alphabet[ord(marker)] for marker in _AFTER), *alphabet[0xC2:0xF5]]
    merges += [(last, following) for following in after for last in alphabet[0x80:0xC0]]
    vocabulary = {token: number for number, token in enumerate(alphabet + ["".join(pair) for pair in merges])}
    return {"type": "BPE", "vocab": vocabulary, "merges": merges}


def _as_ranges(points: list[int]) -> Ranges:
    runs = ([point for _, point in run] for _, run in groupby(enumerate(points), lambda pair: pair[1] - pair[0]))
    return [(run[0], run[-1] + 1) for run in runs]
