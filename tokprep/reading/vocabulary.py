"""Reads each token's length in bytes from a tokenizer.json, without a tokenizer library, which a trainer may lack.

Decoding each id by itself would not do: many tokens are only part of a character.
"""

import re
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from tokprep.errors import TokprepError
from tokprep.tables import Array
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.shapes import is_byte_level

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # A Unigram model lists its tokens in order, with their scores.
    byte_fallback: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool


class _TokenizerJson(msgspec.Struct):
    added_tokens: list[_AddedToken]
    pre_tokenizer: dict[str, Any] | None
    model: _Model


def token_lengths(tokenizer: Resolved) -> Array:
    """Return how many bytes of UTF-8 each id stands for. A special token, or an id without a token, has 0."""
    path = tokenizer.folder / "tokenizer.json"
    if not path.exists():
        raise TokprepError(
            f"{tokenizer.folder} is a Python tokenizer without a tokenizer.json, from which token_bytes is read. "
            "Load it with AutoTokenizer, and take the lengths from its vocabulary."
        )
    definition = msgspec.json.decode(path.read_bytes(), type=_TokenizerJson)
    vocabulary = definition.model.vocab
    if isinstance(vocabulary, list):
        vocabulary = {token: token_id for token_id, (token, _score) in enumerate(vocabulary)}
    lengths = np.zeros(tokenizer.facts.size, np.int64)
    lengths[list(vocabulary.values())] = list(map(_length_function(definition), vocabulary))
    for added in definition.added_tokens:
        if added.special:
            lengths[added.id] = 0
        elif added.content not in vocabulary or is_byte_level(definition.pre_tokenizer):
            lengths[added.id] = len(added.content.encode())  # It is written as plain text.
    return lengths


def _length_function(definition: _TokenizerJson) -> Callable[[str], int]:
    """Return a function from a token, as the vocabulary writes it, to the number of bytes that it stands for."""
    model = definition.model
    prefix = model.continuing_subword_prefix
    suffix = model.end_of_word_suffix
    each_character_is_a_byte = is_byte_level(definition.pre_tokenizer)

    def measure(token: str) -> int:
        if model.byte_fallback and _BYTE_TOKEN.fullmatch(token):
            return 1
        if prefix:  # In BERT, "##ing" stands for "ing". "sea" begins a word, and so stands for " sea".
            token = token.removeprefix(prefix) if token.startswith(prefix) else f" {token}"
        if suffix and token.endswith(suffix):  # In CLIP, "sea</w>" ends a word, and so stands for "sea ".
            token = f"{token.removesuffix(suffix)} "
        return len(token) if each_character_is_a_byte else len(token.replace("▁", " ").encode())

    return measure
