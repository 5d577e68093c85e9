"""Finds the characters on which a fast engine and the reference engine differ.

The two know different versions of Unicode. One may take a new character for a letter while the other does not, and they
then split words at different positions. The resolver saves these characters, and `Encoder` gives each document that
has one to the reference engine.

The word cache differs for another reason. A normalizer may join a character with the space beside it, so that the text
cannot be cut there.
"""

import json
import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from tokprep.hashing import fingerprint
from tokprep.settings import cache_root
from tokprep.tokenization.engines import ReferenceEngine, tiktoken_encoder
from tokprep.tokenization.fast import LOADERS
from tokprep.tokenization.resolved import RESOLVER_VERSION, Resolved, library_versions
from tokprep.tokenization.shapes import Spec, byte_alphabet, is_byte_level, steps_of
from tokprep.tokenization.word_cache import WordCache

Ranges = list[tuple[int, int]]
"""Half-open ranges of code points."""

_PLANES_IN_USE = [(0x80, 0xD800), (0xE000, 0x40000), (0xE0000, 0xE1000)]
_EMPTY_OR_PRIVATE_PLANES = [(0x40000, 0xE0000), (0xE1000, 0x110000)]
_EMOJI = range(0x1F000, 0x1FB00)  # Unicode keeps the gaps in these blocks for new ones.
_HANGUL = range(0xAC00, 0xD7A4)  # These are most of the characters that decompose, and none does into a mark.
_GROUP_SIZE = 128  # This many characters are tried at once.

# What `_among_words` puts before and after a character.
_NEIGHBOURS_BEFORE = "a! "
_NEIGHBOURS_AFTER = "B?\n"


def word_cache_mismatches(resolved: Resolved, spec: Spec) -> Ranges:
    """Return the characters on which the word cache may differ from the reference, for a tokenizer that uses it."""
    subject = [resolved.facts.fast_engine, resolved.facts.hash]
    return _cached(subject, library_versions(), lambda: _try_between_words(resolved, spec))


def bpe_mismatches(resolved: Resolved, spec: Spec) -> Ranges:
    """Return the characters on which a tokenizer's engine, gigatoken or fastokens, may differ from the reference."""
    engine = resolved.facts.fast_engine
    pre_tokenizer = spec["pre_tokenizer"]
    if not is_byte_level(pre_tokenizer):
        return []  # A Llama-type tokenizer never looks up a character's properties.
    normalizer = spec["normalizer"] if steps_of(spec["normalizer"]) else None
    tiktoken_pattern = resolved.facts.pattern or None
    libraries = [engine, "tiktoken"] if tiktoken_pattern else [engine]
    shape = (engine, normalizer, pre_tokenizer, tiktoken_pattern)
    return _cached(shape, library_versions(*libraries), lambda: _try_all_characters(*shape))


def _cached(subject: Sequence[Any], versions: dict[str, str], run_trial: Callable[[], Ranges]) -> Ranges:
    """Return the result of a trial. It takes seconds, so it is saved under what was tried, and with which libraries."""
    key = fingerprint([*subject, [versions, unicodedata.unidata_version], RESOLVER_VERSION])
    path = cache_root() / "suspects" / f"{key}.json"
    with suppress(OSError, ValueError):
        return [(start, stop) for start, stop in json.loads(path.read_bytes())]

    ranges = run_trial()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(ranges))
    draft.replace(path)
    return ranges


def differs_on_emoji(engine: str, spec: Spec, tiktoken_pattern: str | None) -> bool:
    """Tell whether an engine splits any emoji from its neighbours otherwise than the reference does."""
    trial = _Trial(engine, None, spec["pre_tokenizer"], tiktoken_pattern)
    return bool(trial.differing("".join(map(chr, _EMOJI)), _in_runs))


def _characters_to_try() -> tuple[str, set[int]]:
    """Return the characters of the planes in use that are worth a trial, and the code points of the others."""
    code_points: set[int] = set()
    chars = ""
    for start, stop in _PLANES_IN_USE:
        for first in range(start, stop, _GROUP_SIZE):
            group = "".join(map(chr, range(first, first + _GROUP_SIZE)))
            if first not in _EMOJI and all(map(_is_unassigned, group)):
                code_points.update(map(ord, group))  # Text hardly ever has these, so they are not worth a trial.
            else:
                chars += group
    return chars, code_points


def _try_between_words(resolved: Resolved, spec: Spec) -> Ranges:
    """Find the characters beside which the word cache must not cut a text."""
    resolved = resolved.matching_special_tokens()  # The result has to hold for conversations too.
    word_cache = WordCache(resolved)
    reference = ReferenceEngine(resolved, trust_remote_code=False)
    stripping_tokens = [token["content"] for token in spec["added_tokens"] if token["lstrip"]]

    def differs(group: str) -> bool:
        text = "a" + "".join(f" {char} b{char}" for char in group) + " c"
        text += "".join(f"{char} {token}a" for char in filter(str.isspace, group) for token in stripping_tokens)
        return word_cache.encode([text.encode()]).ids[:-1].tolist() != reference.encode_one(text)

    chars, code_points = _characters_to_try()
    code_points.update(_differing(chars, differs))
    return sorted(_as_ranges(sorted(code_points)) + _EMPTY_OR_PRIVATE_PLANES)


def _try_all_characters(engine: str, normalizer: Any, pre_tokenizer: Any, tiktoken_pattern: str | None) -> Ranges:
    chars, code_points = _characters_to_try()
    code_points.update(_Trial(engine, None, pre_tokenizer, tiktoken_pattern).differing(chars, _in_runs))
    if normalizer:
        code_points.update(_normalizer_mismatches(_Trial(engine, normalizer, pre_tokenizer, None), chars))
    return sorted(_as_ranges(sorted(code_points)) + _EMPTY_OR_PRIVATE_PLANES)


def _among_words(chars: str) -> str:
    """Make a test text that has each character between letters, between punctuation, and between white space."""
    return "".join(f"a{char}B!{char}? {char}\n\n" for char in chars)


def _in_runs(chars: str) -> str:
    """Make a shorter test text than `_among_words`, which finds the same characters.

    Only the first of each run of one Unicode category is put among words. If an engine takes a later one for another
    category, it splits the run there.
    """
    runs = ("".join(run) for _, run in groupby(chars, unicodedata.category))
    return "".join(_among_words(run) if _is_unassigned(run[0]) else f"{_among_words(run[0])}a{run}B" for run in runs)


class _Trial:
    """A fast engine and the reference, with a tokenizer's steps and a vocabulary that shows where words end."""

    def __init__(self, engine: str, normalizer: Any, pre_tokenizer: Any, tiktoken_pattern: str | None) -> None:
        model = _model_that_shows_splits()
        spec = {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "added_tokens": [], "model": model}
        self._fast = LOADERS[engine](spec)
        if tiktoken_pattern:
            self._reference = tiktoken_encoder(tiktoken_pattern, model["vocab"])
        else:
            import tokenizers

            backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
            self._reference = lambda text: backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def differing(self, chars: str, make_text: Callable[[str], str]) -> list[int]:
        """Return the code points whose test text gets other ids from the two engines."""

        def differs(group: str) -> bool:
            text = make_text(group)
            return self._fast(text.encode()).tolist() != self._reference(text)

        return _differing(chars, differs)


def _differing(chars: str, differs: Callable[[str], bool]) -> list[int]:
    """Return the code points for which `differs` holds. It is asked about groups, and then within those that differ."""
    groups = (chars[start : start + _GROUP_SIZE] for start in range(0, len(chars), _GROUP_SIZE))
    return [ord(char) for group in filter(differs, groups) for char in filter(differs, group)]


def _normalizer_mismatches(trial: _Trial, chars: str) -> Iterator[int]:
    """Yield the code points that the engines' NFC normalizers may reorder or compose differently."""
    changeable = "".join(char for char in chars if _may_normalize(char) or ord(char) in _EMOJI)
    with_marks = "".join(char for char in changeable if ord(char) not in _HANGUL)
    # Between a mark of the highest combining class and one of the lowest, any mark causes a reordering.
    yield from trial.differing(with_marks, lambda group: "".join(f"x\u0345{char}\u0334\n" for char in group))
    for code_point in trial.differing(changeable, lambda group: _decompose("\n".join(group) + "\n")):
        yield from (ord(part) for part in _decompose(chr(code_point)) if not part.isascii())
    # Python's own tables cannot say what an unassigned character composes with. But emoji compose with nothing.
    yield from (ord(char) for char in chars if _is_unassigned(char) and ord(char) not in _EMOJI)


def _is_unassigned(char: str) -> bool:
    return unicodedata.category(char) == "Cn"


def _decompose(text: str) -> str:
    return unicodedata.normalize("NFD", text)


def _may_normalize(char: str) -> bool:
    return bool(unicodedata.combining(char)) or not unicodedata.is_normalized("NFD", char)


def _model_that_shows_splits() -> Spec:
    """Make a BPE model that merges a character's outer bytes with its neighbours, unless a word ends between them."""
    alphabet = byte_alphabet()
    first_bytes = alphabet[0xC2:0xF5]  # Those with which a character above ASCII can start, in UTF-8.
    last_bytes = alphabet[0x80:0xC0]
    before = [alphabet[ord(char)] for char in _NEIGHBOURS_BEFORE]
    after = [alphabet[ord(char)] for char in _NEIGHBOURS_AFTER] + first_bytes
    merges = [(neighbour, first) for neighbour in before for first in first_bytes]
    merges += [(last, neighbour) for neighbour in after for last in last_bytes]
    tokens = alphabet + ["".join(pair) for pair in merges]
    return {"type": "BPE", "vocab": {token: token_id for token_id, token in enumerate(tokens)}, "merges": merges}


def _as_ranges(code_points: list[int]) -> Ranges:
    """Join sorted code points into ranges.

    >>> _as_ranges([3, 4, 5, 9])
    [(3, 6), (9, 10)]
    """
    ranges: Ranges = []
    for code_point in code_points:
        continues_last = bool(ranges) and ranges[-1][1] == code_point
        start = ranges.pop()[0] if continues_last else code_point
        ranges.append((start, code_point + 1))
    return ranges
